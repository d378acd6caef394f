//! Keeps Raft's membership in line with the collectors in the settings. The leader does this one
//! step at a time.
//!
//! Each step depends only on the current state, so a new leader simply continues.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::config::settings::{Departure, Settings};
use anthill_transport::mesh::CollectorReport;
use openraft::{BasicNode, ChangeMembers};
use tokio::time::{sleep, timeout};

use super::Consensus;
use super::election::{Members, is_majority};
use crate::state::Command;
use crate::state::settings_change::SettingsCommand;
use crate::storage::MemberId;

const STEP_INTERVAL: Duration = Duration::from_millis(100);
const STEP_TIMEOUT: Duration = Duration::from_secs(10);
/// A learner within this many entries of the end of the log may become a voter.
const MAX_LEARNER_LAG_ENTRIES: u64 = 100;

#[derive(Debug)]
enum MembershipStep {
    Members(ChangeMembers<MemberId, BasicNode>),
    Left(Name),
}

/// Returns how many collectors should vote. An even number tolerates no more failures than one
/// fewer, and more than five only slow commits down.
fn voter_count(collectors: usize) -> usize {
    match collectors {
        ..3 => 1,
        3..5 => 3,
        _ => 5,
    }
}

/// Whether a learner that has the log up to `matched_index` is close enough to its end to become a
/// voter.
fn may_vote(matched_index: u64, last_log_index: Option<u64>) -> bool {
    Some(matched_index + MAX_LEARNER_LAG_ENTRIES) >= last_log_index
}

impl Consensus {
    pub(super) async fn reconcile_membership(&self) -> Infallible {
        loop {
            let Some(step) = self.leading_since().and_then(|_| self.next_step()) else {
                sleep(STEP_INTERVAL).await;
                continue;
            };
            tracing::info!(?step, "changing the collectors");
            let take = async {
                match step {
                    MembershipStep::Members(change) => {
                        // A leader that loses its vote must be removed, because it would not step
                        // down as a learner.
                        let retains_old_voters = !matches!(&change, ChangeMembers::ReplaceAllVoters(all) if !all.contains(&self.member));
                        self.raft.change_membership(change, retains_old_voters).await.is_ok()
                    }
                    MembershipStep::Left(name) => self
                        .propose(Command::Settings(SettingsCommand::Left(name)), None)
                        .await
                        .is_ok(),
                }
            };
            let is_taken = timeout(STEP_TIMEOUT, take).await.unwrap_or(false);
            sleep(if is_taken { STEP_INTERVAL / 10 } else { 10 * STEP_INTERVAL }).await;
        }
    }

    fn next_step(&self) -> Option<MembershipStep> {
        let settings = self.mesh.settings();
        let reports = self.mesh.reports();
        let members = self.members();
        let reported = |name: &Name| Some(reports.get(name)?.vote?.member);
        // Each collector's current member id, as far as this leader knows.
        let current: BTreeMap<MemberId, &Name> = (members.nodes())
            .filter_map(|(&id, node)| {
                let name = settings.collectors.keys().find(|name| name.as_str() == node.addr)?;
                reported(name).is_none_or(|member| member == id).then_some((id, name))
            })
            .collect();

        let newcomers = settings
            .active_collectors()
            .filter_map(|name| Some((reported(name)?, BasicNode::new(name))));
        let newcomers: BTreeMap<_, _> =
            newcomers.filter(|(id, _)| !current.contains_key(id)).collect();
        let gone: BTreeSet<_> =
            members.learner_ids().filter(|id| !current.contains_key(id)).collect();
        if !newcomers.is_empty() {
            return Some(MembershipStep::Members(ChangeMembers::AddNodes(newcomers)));
        }
        if let Some(voters) = self.best_voters(&settings, &reports, &members, &current)
            && *members.get_joint_config() != [voters.clone()]
        {
            return Some(MembershipStep::Members(ChangeMembers::ReplaceAllVoters(voters)));
        }
        if !gone.is_empty() {
            return Some(MembershipStep::Members(ChangeMembers::RemoveNodes(gone)));
        }

        let votes = |name: &Name| members.voter_ids().any(|id| current.get(&id) == Some(&name));
        let has_handed_over = |leaver: &Name| {
            let has_copied = |report: &CollectorReport| {
                report.links.contains(leaver)
                    && report.lag_ms.is_some_and(|(under, _)| under == settings.placement_hash())
            };
            settings.collectors[leaver].leaving == Some(Departure::Dead)
                || settings
                    .active_collectors()
                    .all(|name| reports.get(name).is_some_and(has_copied))
        };
        let mut leavers =
            settings.collectors.iter().filter(|(_, collector)| collector.leaving.is_some());
        leavers
            .find(|(name, _)| !votes(name) && has_handed_over(name))
            .map(|(name, _)| MembershipStep::Left(name.clone()))
    }

    /// Chooses the voters. A voter keeps its place while it is alive and can write; otherwise a
    /// learner replaces it.
    fn best_voters(
        &self,
        settings: &Settings,
        reports: &BTreeMap<Name, CollectorReport>,
        members: &Members,
        current: &BTreeMap<MemberId, &Name>,
    ) -> Option<BTreeSet<MemberId>> {
        let metrics = self.raft.metrics().borrow().clone();
        let is_voter = |id: MemberId| members.voter_ids().any(|voter| voter == id);
        let is_caught_up = |id: MemberId| {
            let matched = metrics.replication.as_ref().and_then(|all| *all.get(&id)?);
            matched.is_some_and(|matched| may_vote(matched.index, metrics.last_log_index))
        };
        let can_write =
            |name: &Name| reports.get(name).is_some_and(|report| report.problem.is_none());
        let mut candidates: Vec<_> = (current.iter())
            .filter(|&(&id, name)| {
                settings.collectors[*name].leaving.is_none()
                    && (is_voter(id) || is_caught_up(id) && can_write(name))
            })
            .map(|(&id, name)| {
                let is_out =
                    !self.mesh.is_alive(name) || reports.contains_key(*name) && !can_write(name);
                (is_out, id != self.member, !is_voter(id), !is_caught_up(id), name, id)
            })
            .collect();
        candidates.sort_unstable();
        // A collector that has not started yet must not prevent the others from becoming voters.
        let wanted = voter_count(settings.active_collectors().count());
        let count = voter_count(candidates.len()).max(wanted.min(members.voter_ids().count()));
        let voters = candidates.get(..count)?.iter().map(|&(.., id)| id).collect();
        let able = current.iter().filter(|(_, name)| can_write(name)).map(|(&id, _)| id);
        is_majority(&voters, &able.collect()).then_some(voters)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_learner_gets_a_vote_only_within_100_entries_of_the_end() {
        assert_eq!([900, 899].map(|matched| may_vote(matched, Some(1000))), [true, false]);
    }
}
