//! Who leads, and when to challenge them.
//!
//! openraft 0.9 has neither a pre-vote nor a leader that steps down on losing its majority, so the
//! collectors' reports stand in for both. A leader claims to lead only while a majority keeps
//! confirming it. A voter stands only if it reaches a majority and hears no such claim, so one
//! that is cut off does not run up its term and unseat a good leader on its return.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::{Report, Vote, has_room};
use anthill_protocol::Name;
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::Settings;
use jiff::Timestamp;
use openraft::{BasicNode, Membership};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::network::{self, Call};
use super::{Decisions, MemberId};
use crate::state::{Decision, Proposal};

const CONFIRM_EVERY: Duration = Duration::from_millis(500);
const MANDATE_LASTS: Duration = Duration::from_secs(2);
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// A copy of the state that is so many decisions behind the leader's cannot serve agents well.
const CURRENT_WITHIN: u64 = 1000;

#[derive(Clone, Copy)]
pub(super) struct Mandate {
    term: u64,
    since: Instant,
    confirmed_at: Instant,
}

pub(super) type Members = Membership<MemberId, BasicNode>;

/// The members that the reports come from.
fn reporting(reports: &BTreeMap<Name, Report>) -> BTreeSet<MemberId> {
    reports.values().filter_map(|report| Some(report.vote?.member)).collect()
}

pub(super) fn is_majority(voters: &BTreeSet<MemberId>, of: &BTreeSet<MemberId>) -> bool {
    voters.intersection(of).count() > voters.len() / 2
}

impl Decisions {
    pub(super) fn members(&self) -> Members {
        self.raft.metrics().borrow().membership_config.membership().clone()
    }

    /// The collectors that vote. One that has come back as another member does not yet.
    pub(crate) fn voters(&self) -> BTreeSet<Name> {
        let (members, reports) = (self.members(), self.mesh.reports());
        let named = members.voter_ids().filter_map(|id| {
            let name: Name = members.get_node(&id)?.addr.parse().ok()?;
            let vote = reports.get(&name).and_then(|report| report.vote);
            vote.is_none_or(|vote| vote.member == id).then_some(name)
        });
        named.collect()
    }

    /// Our term, if Raft has us as the leader.
    pub(super) fn term_led(&self) -> Option<u64> {
        let metrics = self.raft.metrics();
        let metrics = metrics.borrow();
        metrics.state.is_leader().then_some(metrics.current_term)
    }

    fn mandate(&self) -> Option<Mandate> {
        let mandate = (*self.mandate.lock())?;
        (mandate.confirmed_at.elapsed() < MANDATE_LASTS && self.term_led() == Some(mandate.term))
            .then_some(mandate)
    }

    pub(crate) fn leading_since(&self) -> Option<Instant> {
        self.mandate().map(|mandate| mandate.since)
    }

    pub(crate) fn leader(&self) -> Option<Name> {
        self.leaders.borrow().clone()
    }

    pub(crate) fn leaders(&self) -> watch::Receiver<Option<Name>> {
        self.leaders.subscribe()
    }

    /// Whether our copy of the state keeps up with the leader's.
    pub(crate) fn is_current(&self) -> bool {
        let theirs =
            self.leader().and_then(|leader| self.mesh.reports().get(&leader)?.vote?.applied);
        self.applied().is_some_and(|ours| {
            theirs.is_none_or(|theirs| theirs.index < ours.index + CURRENT_WITHIN)
        })
    }

    pub(super) fn reaches_majority(&self) -> bool {
        let (members, reporting) = (self.members(), reporting(&self.mesh.reports()));
        let groups = members.get_joint_config();
        !groups.is_empty() && groups.iter().all(|voters| is_majority(voters, &reporting))
    }

    pub(crate) fn lack_of_quorum(&self) -> Option<Refusal> {
        self.leader().is_none().then(|| Refusal::NotNow(self.why_no_quorum()))
    }

    pub(super) fn why_no_quorum(&self) -> String {
        let (members, reports) = (self.members(), self.mesh.reports());
        let (all, reporting) = (members.voter_ids().count(), reporting(&reports));
        let missing = members.voter_ids().filter(|id| !reporting.contains(id));
        let mut missing: Vec<&str> =
            missing.filter_map(|id| Some(&*members.get_node(&id)?.addr)).collect();
        missing.sort_unstable();
        let trouble =
            reports.iter().find_map(|(name, report)| Some((name, report.problem.as_ref()?)));
        let why = match trouble {
            _ if all == 0 => format!(
                "{} has no copy of the queue, and has yet to hear from a leader",
                self.mesh.us()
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
                "{} reaches {} of the {all} voters, and not {}",
                self.mesh.us(),
                all - missing.len(),
                missing.join(" or ")
            ),
            Some((name, problem)) => format!("{name} cannot write, because {problem}"),
            None => "the voters have yet to elect a leader".into(),
        };
        format!("the cluster has no quorum: {why}")
    }

    pub(super) async fn renew_mandate(&self) -> Infallible {
        let mut roles = self.raft.server_metrics();
        loop {
            let asked_at = Instant::now();
            if let Some(term) = self.term_led()
                && let Ok(true) = timeout(MANDATE_LASTS, self.confirm()).await
            {
                let since = self.leading_since().unwrap_or(asked_at);
                *self.mandate.lock() = Some(Mandate { term, since, confirmed_at: asked_at });
                self.look();
            }
            let pause = if self.mandate().is_some() { CONFIRM_EVERY } else { LOOK_EVERY };
            let _ = timeout(pause, roles.changed()).await;
        }
    }

    /// A local cluster's leader first commits what `anthill up` has declared.
    async fn confirm(&self) -> bool {
        if !has_room(&self.dir, 0) || self.raft.ensure_linearizable().await.is_err() {
            return false;
        }
        let declared = self.declared.clone().filter(|_| self.state().declared != self.declared);
        let Some(decision) = declared.map(Decision::Declare) else { return true };
        self.raft
            .client_write(Proposal { at: Timestamp::now(), decision, action: None })
            .await
            .is_ok()
    }

    /// Updates our report, and what we make of the others'.
    fn look(&self) {
        let (applied, settings) = (self.applied(), self.mesh.settings().revision);
        let leads = self.mandate().map(|mandate| mandate.term);
        self.mesh.amend_report(|report| {
            report.vote = Some(Vote { member: self.member, applied, settings, leads })
        });
        let claims = self
            .mesh
            .reports()
            .into_iter()
            .filter_map(|(name, report)| Some((report.vote?.leads?, name)));
        let leader = claims.max().map(|(_, name)| name);
        // A leader whose disk is full falls silent, so that another is elected.
        let (switches, can_write) = (self.raft.runtime_config(), has_room(&self.dir, 0));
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
        let (mut roles, mut has_stood) = (self.raft.server_metrics(), false);
        loop {
            // A lone voter has nobody to wait for.
            if !has_stood
                && self.members().voter_ids().eq([self.member])
                && self.term_led().is_none()
            {
                has_stood = self.raft.trigger().elect().await.is_ok();
            }
            self.look();
            let _ = timeout(LOOK_EVERY, roles.changed()).await;
        }
    }

    /// A collector that was away may not know the voters' addresses, and cannot learn them through
    /// Raft if they need its vote.
    pub(super) async fn fetch_newer_settings(&self) -> Infallible {
        loop {
            let theirs = self
                .mesh
                .reports()
                .into_iter()
                .filter_map(|(name, report)| Some((report.vote?.settings, name)));
            let newest = theirs.max();
            // Raft usually brings them meanwhile.
            sleep(Duration::from_secs(1)).await;
            if let Some((_, peer)) =
                newest.filter(|(revision, _)| *revision > self.mesh.settings().revision)
                && let Ok(settings) =
                    network::call::<Settings>(&self.mesh, &peer, &Call::Settings).await
            {
                self.learn(&settings);
            }
        }
    }
}
