//! Tracks the leader, and decides when to call an election.
//!
//! openraft 0.9 has no pre-vote, and its leader does not step down when it loses its majority, so
//! the collectors' reports provide both. A leader advertises its lease only while a majority keeps
//! confirming it. A voter calls an election only if it reaches a majority and sees no lease, so a
//! partitioned voter does not inflate its term and unseat a healthy leader on its return.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::encoding::disk::has_free_space;
use anthill_protocol::rpc::request::ApiError;
use anthill_transport::mesh::{CollectorReport, ConsensusState};
use jiff::Timestamp;
use openraft::{BasicNode, Membership};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Consensus;
use super::network::{self, ConsensusRpc};
use crate::state::{Command, Proposal};
use crate::storage::MemberId;

const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);
const LEASE_DURATION: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A copy of the state that is this many entries behind the leader's is too stale to serve agents
/// well.
const MAX_LAG_ENTRIES: u64 = 1000;

/// The leader's proof that a majority recently confirmed it.
#[derive(Clone, Copy)]
pub(super) struct LeaderLease {
    term: u64,
    since: Instant,
    confirmed_at: Instant,
}

pub(super) type Members = Membership<MemberId, BasicNode>;

/// Returns the Raft members that the reports come from.
fn reporting(reports: &BTreeMap<Name, CollectorReport>) -> BTreeSet<MemberId> {
    reports.values().filter_map(|report| Some(report.vote?.member)).collect()
}

pub(super) fn is_majority(voters: &BTreeSet<MemberId>, of: &BTreeSet<MemberId>) -> bool {
    voters.intersection(of).count() > voters.len() / 2
}

impl Consensus {
    pub(super) fn members(&self) -> Members {
        self.raft.metrics().borrow().membership_config.membership().clone()
    }

    /// Returns the collectors that are voters. One that has rejoined as a new member is not a voter
    /// yet.
    pub fn voters(&self) -> BTreeSet<Name> {
        let members = self.members();
        let reports = self.mesh.reports();
        let named = members.voter_ids().filter_map(|id| {
            let name: Name = members.get_node(&id)?.addr.parse().ok()?;
            let vote = reports.get(&name).and_then(|report| report.vote);
            vote.is_none_or(|vote| vote.member == id).then_some(name)
        });
        named.collect()
    }

    /// Returns the current term if Raft considers this member the leader.
    pub(super) fn leader_term(&self) -> Option<u64> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow();
        metrics.state.is_leader().then_some(metrics.current_term)
    }

    fn lease(&self) -> Option<LeaderLease> {
        let lease = (*self.lease.lock())?;
        (lease.confirmed_at.elapsed() < LEASE_DURATION && self.leader_term() == Some(lease.term))
            .then_some(lease)
    }

    /// Returns since when this collector has held the leader lease, if it does now.
    pub fn leading_since(&self) -> Option<Instant> {
        self.lease().map(|lease| lease.since)
    }

    pub fn leader(&self) -> Option<Name> {
        self.leaders.borrow().clone()
    }

    pub fn leaders(&self) -> watch::Receiver<Option<Name>> {
        self.leaders.subscribe()
    }

    /// Whether this collector's copy of the state is keeping up with the leader's.
    pub fn is_current(&self) -> bool {
        let theirs =
            self.leader().and_then(|leader| self.mesh.reports().get(&leader)?.vote?.applied);
        self.applied().is_some_and(|ours| {
            theirs.is_none_or(|theirs| theirs.index < ours.index + MAX_LAG_ENTRIES)
        })
    }

    pub(super) fn reaches_majority(&self) -> bool {
        let members = self.members();
        let reporting = reporting(&self.mesh.reports());
        let groups = members.get_joint_config();
        !groups.is_empty() && groups.iter().all(|voters| is_majority(voters, &reporting))
    }

    pub fn quorum_error(&self) -> Option<ApiError> {
        self.leader().is_none().then(|| ApiError::NotNow(self.why_no_quorum()))
    }

    pub(super) fn why_no_quorum(&self) -> String {
        let members = self.members();
        let reports = self.mesh.reports();
        let all = members.voter_ids().count();
        let reporting = reporting(&reports);
        let missing = members.voter_ids().filter(|id| !reporting.contains(id));
        let mut missing: Vec<&str> =
            missing.filter_map(|id| Some(&*members.get_node(&id)?.addr)).collect();
        missing.sort_unstable();
        let trouble =
            reports.iter().find_map(|(name, report)| Some((name, report.problem.as_ref()?)));
        let why = match trouble {
            _ if all == 0 => format!(
                "{} has no copy of the queue, and has not heard from a leader yet",
                self.mesh.own_name()
            ),
            _ if !self.reaches_majority()
                && missing.iter().all(|name| reports.keys().any(|up| up.as_str() == *name)) =>
            {
                format!(
                    "{} lost the queue's log, and cannot vote; see `anthill recover`",
                    missing.join(" and ")
                )
            }
            _ if !self.reaches_majority() => format!(
                "{} reaches {} of the {all} voters, and cannot reach {}",
                self.mesh.own_name(),
                all - missing.len(),
                missing.join(" or ")
            ),
            Some((name, problem)) => format!("{name} cannot write, because {problem}"),
            None => "the collectors have not elected a leader yet".into(),
        };
        format!("the cluster has no quorum: {why}")
    }

    pub(super) async fn renew_lease(&self) -> Infallible {
        let mut roles = self.raft.server_metrics();
        loop {
            let asked_at = Instant::now();
            if let Some(term) = self.leader_term()
                && let Ok(true) = timeout(LEASE_DURATION, self.confirm_leadership()).await
            {
                let since = self.leading_since().unwrap_or_else(|| {
                    tracing::debug!(term, "acquired the leader lease");
                    asked_at
                });
                *self.lease.lock() = Some(LeaderLease { term, since, confirmed_at: asked_at });
                self.refresh_leader();
            }
            let pause = if self.lease().is_some() { LEASE_RENEWAL_INTERVAL } else { POLL_INTERVAL };
            let _ = timeout(pause, roles.changed()).await;
        }
    }

    /// Confirms leadership with a majority. A local cluster's leader also commits the membership
    /// that `anthill up` has set.
    async fn confirm_leadership(&self) -> bool {
        if !has_free_space(&self.dir, 0) || self.raft.ensure_linearizable().await.is_err() {
            tracing::debug!("cannot renew the leader lease: no majority, or a full disk");
            return false;
        }
        let static_membership = self
            .static_membership
            .clone()
            .filter(|_| self.state().static_membership != self.static_membership);
        let Some(command) = static_membership.map(Command::SetStaticMembership) else {
            return true;
        };
        self.raft
            .client_write(Proposal { at: Timestamp::now(), command, action: None })
            .await
            .is_ok()
    }

    /// Updates this collector's report, determines the leader from all reports, and enables or
    /// disables elections.
    fn refresh_leader(&self) {
        let applied = self.applied();
        let settings = self.mesh.settings().revision;
        let leads = self.lease().map(|lease| lease.term);
        self.mesh.update_report(|report| {
            report.vote = Some(ConsensusState { member: self.member, applied, settings, leads })
        });
        let claims = self
            .mesh
            .reports()
            .into_iter()
            .filter_map(|(name, report)| Some((report.vote?.leads?, name)));
        let leader = claims.max().map(|(_, name)| name);
        // A leader whose disk is full stops its heartbeats, so that another is elected.
        let switches = self.raft.runtime_config();
        let can_write = has_free_space(&self.dir, 0);
        switches.heartbeat(can_write);
        switches.elect(can_write && leader.is_none() && self.reaches_majority());
        if self.leaders.send_if_modified(|known| std::mem::replace(known, leader.clone()) != leader)
        {
            tracing::info!(
                leader = leader.as_ref().map_or("none", Name::as_str),
                "the leader has changed"
            );
        }
    }

    pub(super) async fn watch_leader(&self) -> Infallible {
        let mut roles = self.raft.server_metrics();
        let mut has_campaigned = false;
        loop {
            // A sole voter can elect itself at once.
            if !has_campaigned
                && self.members().voter_ids().eq([self.member])
                && self.leader_term().is_none()
            {
                tracing::debug!("calling an election as the only voter");
                has_campaigned = self.raft.trigger().elect().await.is_ok();
            }
            self.refresh_leader();
            let _ = timeout(POLL_INTERVAL, roles.changed()).await;
        }
    }

    /// Fetches newer settings from peers. A collector that was offline may not know the voters'
    /// addresses, and cannot learn them through Raft if the voters need its vote.
    pub(super) async fn fetch_newer_settings(&self) -> Infallible {
        loop {
            let theirs = self
                .mesh
                .reports()
                .into_iter()
                .filter_map(|(name, report)| Some((report.vote?.settings, name)));
            let newest = theirs.max();
            // Wait first, since Raft usually delivers the settings in the meantime.
            sleep(Duration::from_secs(1)).await;
            if let Some((_, peer)) =
                newest.filter(|(revision, _)| *revision > self.mesh.settings().revision)
                && let Ok(settings) =
                    network::call::<Settings>(&self.mesh, &peer, &ConsensusRpc::Settings).await
            {
                tracing::debug!(%peer, "fetched newer settings");
                self.update_settings(&settings);
            }
        }
    }
}
