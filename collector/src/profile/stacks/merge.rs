//! Merges the stack profiles of an attempt's nodes, and notes which are missing or out of date.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::{Arc, OnceLock};

use anthill_protocol::ids::hosts;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::{AttemptId, Name};
use anthill_stacks::StackProfile;
use bytes::Bytes;

use super::{JobStacks, NodeAnswers, StackProfiles, has_sent_final, is_lost, shares_of};
use crate::error::Result;
use crate::parallel;
use crate::query::clock_shifts::ClockShifts;
use crate::records::stack_profiles::StackArchive;
use crate::storage::store::Store;

/// What is wrong with a node's part of a merged profile.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Gap {
    NotAsked,
    Silent,
    NoEnd,
    Missing,
    Unreadable,
}

impl Gap {
    fn note(self, nodes: &mut [Name]) -> String {
        nodes.sort_by(|a, b| (a.as_str().len(), a).cmp(&(b.as_str().len(), b)));
        let nodes = hosts::abbreviate(nodes);
        let problem = match self {
            Self::NotAsked => "are from a checkpoint, which may be up to 15 minutes old",
            Self::Silent => "are from the last checkpoint, because no answer came",
            Self::NoEnd => "stop at the last checkpoint, because no final profile arrived",
            Self::Missing => return format!("No stacks have arrived from {nodes}."),
            Self::Unreadable => "could not be read",
        };
        format!("The stacks from {nodes} {problem}.")
    }
}

fn notes(gaps: BTreeMap<Name, Gap>) -> Vec<String> {
    let mut by_gap = BTreeMap::<Gap, Vec<Name>>::new();
    for (node, gap) in gaps {
        by_gap.entry(gap).or_default().push(node);
    }
    by_gap.into_iter().map(|(gap, mut nodes)| gap.note(&mut nodes)).collect()
}

/// Merges the nodes' encoded profiles, on the job's clock. Returns `None` if there are none, and otherwise the result
/// with the nodes whose profiles were unreadable. This blocks.
pub(super) fn merge_encoded(
    mut parts: impl Iterator<Item = (Name, Bytes)>,
    shifts: &ClockShifts,
) -> Option<(StackProfile, Vec<Name>)> {
    // A forged profile can take 22 MiB once it is decoded, so each thread decodes only one at a time.
    let batches = std::iter::from_fn(|| {
        let batch = Vec::from_iter(parts.by_ref().take(parallel::MAX_THREADS));
        let Ok(decoded) = parallel::flat_map_slow(&batch, |(node, profile)| {
            let mut decoded = StackProfile::decode_node(profile);
            if let Ok(profile) = &mut decoded {
                profile.correct_clock(shifts.of(node));
            }
            Ok::<_, Infallible>(vec![(node.clone(), decoded)])
        });
        (!decoded.is_empty()).then_some(decoded)
    });
    let mut decoded = batches.flatten().peekable();
    decoded.peek()?;
    let mut unreadable = Vec::new();
    let readable = decoded.filter_map(|(node, it)| it.inspect_err(|_| unreadable.push(node)).ok());
    Some((StackProfile::merge(readable), unreadable))
}

/// Where the profiles of an attempt's nodes are to be found.
struct Sources<'a> {
    store: &'a Store,
    attempt: AttemptId,
    shares: BTreeMap<&'a Name, &'a NodeShare>,
    is_finished: bool,
    shifts: ClockShifts,
    /// The answers of the attempt's nodes, or `None` if the nodes were not asked.
    answers: Option<NodeAnswers>,
}

impl Sources<'_> {
    /// Returns the node's answer, or else its checkpoint, with a [`Gap`] if that profile is missing
    /// or out of date.
    fn part_of(&self, node: &Name) -> Result<(Option<Bytes>, Option<Gap>)> {
        let answer = self.answers.as_ref().and_then(|answers| answers.get(node));
        if let Some(Some(profile)) = answer {
            return Ok((Some(profile.clone()), None));
        }
        let share = self.shares.get(node).copied();
        let is_running = !self.is_finished && share.is_some_and(|share| share.outcome.is_none());
        let Some(checkpoint) = self.store.checkpoints.read(self.attempt, node)? else {
            // A node that ran nothing, or only briefly, rightly has no profile.
            let is_silent = is_running && self.answers.is_some() && answer.is_none();
            let is_missing = is_silent || share.is_some_and(|it| is_lost(it) || has_sent_final(it));
            return Ok((None, is_missing.then_some(Gap::Missing)));
        };
        let gap = match (is_running, &self.answers) {
            (false, _) => Gap::NoEnd,
            (true, Some(_)) => Gap::Silent,
            (true, None) => Gap::NotAsked,
        };
        Ok((Some(checkpoint.profile), (!checkpoint.header.version.is_final).then_some(gap)))
    }

    fn merge(&self) -> Result<Option<JobStacks>> {
        let stored = self.store.checkpoints.of_attempt(self.attempt).into_iter().map(|it| it.node);
        let nodes: BTreeSet<Name> = stored.chain(self.shares.keys().copied().cloned()).collect();
        let mut gaps = BTreeMap::new();
        let mut failure = None;
        let parts = nodes.into_iter().filter_map(|node| {
            let (profile, gap) = self.part_of(&node).map_err(|error| failure = Some(error)).ok()?;
            gaps.extend(gap.map(|gap| (node.clone(), gap)));
            Some((node, profile?))
        });
        let stacks = merge_encoded(parts, &self.shifts).map(|(profile, unreadable)| {
            gaps.extend(unreadable.into_iter().map(|node| (node, Gap::Unreadable)));
            JobStacks::new(profile, notes(gaps))
        });
        failure.map_or(Ok(stacks), Err)
    }
}

impl JobStacks {
    pub(super) fn new(profile: StackProfile, notes: Vec<String>) -> Self {
        Self { size_bytes: profile.memory_bytes(), profile, notes, overview: OnceLock::new() }
    }

    pub(super) fn to_archive(&self) -> StackArchive {
        StackArchive {
            profile: self.profile.encode().into(),
            notes: self.notes.clone(),
            is_merged: true,
        }
    }

    pub(super) fn from_archive(
        StackArchive { profile, mut notes, is_merged }: StackArchive,
    ) -> Self {
        let decode = if is_merged { StackProfile::decode } else { StackProfile::decode_node };
        let profile = decode(&profile).unwrap_or_else(|error| {
            notes.push(format!("The job's stacks could not be read, because {error}."));
            StackProfile::merge([])
        });
        Self::new(profile, notes)
    }
}

impl StackProfiles {
    /// Merges the nodes' answers, if they were asked, with the checkpoints of the other nodes.
    pub(super) async fn merge(
        &self,
        job: &JobRecord,
        attempt: AttemptId,
        answers: Option<NodeAnswers>,
    ) -> Result<Option<Arc<JobStacks>>> {
        let store = self.store.clone();
        let shifts = self.queries.clock_shifts(job);
        let job = job.clone();
        let merge = move || {
            let shares = shares_of(&job, attempt).iter().map(|it| (&it.node, it)).collect();
            let is_finished = job.state.is_finished();
            Ok(Sources { store: &store, attempt, shares, is_finished, shifts, answers }
                .merge()?
                .map(Arc::new))
        };
        self.merges.run(merge).await
    }
}
