//! The leader keeps Raft's members in line with the settings' collectors, a step at a time.
//!
//! Each step follows from the present state alone, so a new leader simply carries on.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::Report;
use anthill_protocol::Name;
use anthill_protocol::settings::{Leaving, Settings};
use openraft::{BasicNode, ChangeMembers};
use tokio::time::{sleep, timeout};

use super::election::{Members, is_majority};
use super::{Decisions, MemberId};
use crate::amendment::Amendment;
use crate::state::Decision;

const STEP_EVERY: Duration = Duration::from_millis(100);
const STEP_DEADLINE: Duration = Duration::from_secs(10);
/// A learner that is within so many entries of the end of the log may vote.
const CAUGHT_UP_WITHIN: u64 = 100;

#[derive(Debug)]
enum Step {
    Members(ChangeMembers<MemberId, BasicNode>),
    Left(Name),
}

/// An even number survives no more failures than one fewer, and more than five only slow it down.
fn voter_count(collectors: usize) -> usize {
    match collectors {
        ..3 => 1,
        3..5 => 3,
        _ => 5,
    }
}

/// Whether a learner that has the log up to `matched_index` is near enough to its end.
fn may_vote(matched_index: u64, last_log_index: Option<u64>) -> bool {
    Some(matched_index + CAUGHT_UP_WITHIN) >= last_log_index
}

impl Decisions {
    pub(super) async fn steer(&self) -> Infallible {
        loop {
            let Some(step) = self.leading_since().and_then(|_| self.next_step()) else {
                sleep(STEP_EVERY).await;
                continue;
            };
            tracing::info!(?step, "changing the collectors");
            let take = async {
                match step {
                    Step::Members(change) => {
                        // A leader that stayed on as a learner would not step down.
                        let keeps = !matches!(&change, ChangeMembers::ReplaceAllVoters(all) if !all.contains(&self.member));
                        self.raft.change_membership(change, keeps).await.is_ok()
                    }
                    Step::Left(name) => {
                        self.decide(Decision::Amend(Amendment::Left(name)), None).await.is_ok()
                    }
                }
            };
            let is_taken = timeout(STEP_DEADLINE, take).await.unwrap_or(false);
            sleep(if is_taken { STEP_EVERY / 10 } else { 10 * STEP_EVERY }).await;
        }
    }

    fn next_step(&self) -> Option<Step> {
        let (settings, reports, members) =
            (self.mesh.settings(), self.mesh.reports(), self.members());
        let reported = |name: &Name| Some(reports.get(name)?.vote?.member);
        // The member that each collector is now, as far as we know.
        let current: BTreeMap<MemberId, &Name> = (members.nodes())
            .filter_map(|(&id, node)| {
                let name = settings.collectors.keys().find(|name| name.as_str() == node.addr)?;
                reported(name).is_none_or(|member| member == id).then_some((id, name))
            })
            .collect();

        let newcomers =
            settings.staying().filter_map(|name| Some((reported(name)?, BasicNode::new(name))));
        let newcomers: BTreeMap<_, _> =
            newcomers.filter(|(id, _)| !current.contains_key(id)).collect();
        let gone: BTreeSet<_> =
            members.learner_ids().filter(|id| !current.contains_key(id)).collect();
        if !newcomers.is_empty() {
            return Some(Step::Members(ChangeMembers::AddNodes(newcomers)));
        }
        if let Some(voters) = self.best_voters(&settings, &reports, &members, &current)
            && *members.get_joint_config() != [voters.clone()]
        {
            return Some(Step::Members(ChangeMembers::ReplaceAllVoters(voters)));
        }
        if !gone.is_empty() {
            return Some(Step::Members(ChangeMembers::RemoveNodes(gone)));
        }

        let votes = |name: &Name| members.voter_ids().any(|id| current.get(&id) == Some(&name));
        let has_handed_over = |leaver: &Name| {
            let has_copied = |report: &Report| {
                report.links.contains(leaver)
                    && report.lag_ms.is_some_and(|(under, _)| under == settings.placement())
            };
            settings.collectors[leaver].leaving == Some(Leaving::Dead)
                || settings.staying().all(|name| reports.get(name).is_some_and(has_copied))
        };
        let mut leavers =
            settings.collectors.iter().filter(|(_, collector)| collector.leaving.is_some());
        leavers
            .find(|(name, _)| !votes(name) && has_handed_over(name))
            .map(|(name, _)| Step::Left(name.clone()))
    }

    /// Voters stay voters while they live and can write. If not, a learner takes their place.
    fn best_voters(
        &self,
        settings: &Settings,
        reports: &BTreeMap<Name, Report>,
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
        // A collector that has yet to start must not keep the others from sharing the vote.
        let wanted = voter_count(settings.staying().count());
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
    fn a_learner_gets_a_vote_only_within_100_decisions_of_the_end() {
        assert_eq!([900, 899].map(|matched| may_vote(matched, Some(1000))), [true, false]);
    }
}
