//! Supplies the series about jobs and allocations, whose history is worked out from the job index.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;

use anthill_formats::prometheus::figures::{self, Family};
use anthill_promql::{Error, Labels, METRIC_NAME, Selector, Sink};
use anthill_protocol::JobId;
use anthill_protocol::api::search::Viewer;
use anthill_protocol::job::JobState;

use super::source::ClusterSource;
use super::steps::StepTimes;
use crate::storage::job_index::{IndexedJob, IndexedJobs, OPEN};

/// The metrics that this file supplies.
pub(super) const FAMILIES: [Family; 6] = [
    figures::JOB_INFO,
    figures::JOBS,
    figures::NODE_CPUS,
    figures::NODE_CPUS_ALLOCATED,
    figures::NODE_GPUS,
    figures::NODE_GPUS_ALLOCATED,
];

/// The states of an unfinished job, in the order of [`figures::JOB_STATES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Pending,
    Running,
    Suspended,
}

fn attempts(job: &IndexedJob) -> impl Iterator<Item = Range<i64>> {
    job.parts.chunk_by(|a, b| a.start_ms == b.start_ms).map(|same| same[0].start_ms..same[0].end_ms)
}

/// The job's recorded suspensions within an attempt. A job's record has those of its last attempt.
pub(super) fn suspensions(
    job: &IndexedJob,
    attempt: Range<i64>,
) -> impl Iterator<Item = Range<i64>> + Clone {
    let clipped = move |one: &Range<i64>| one.start.max(attempt.start)..one.end.min(attempt.end);
    job.suspensions_ms.iter().map(clipped).filter(|one| !one.is_empty())
}

/// When an attempt held its CPUs. A suspended job has given them up.
pub(super) fn held(job: &IndexedJob, attempt: Range<i64>) -> impl Iterator<Item = Range<i64>> {
    let gaps = suspensions(job, attempt.clone());
    let starts = std::iter::once(attempt.start).chain(gaps.clone().map(|gap| gap.end));
    let ends = gaps.map(|gap| gap.start).chain([attempt.end]);
    starts.zip(ends).map(|(start, end)| start..end).filter(|period| !period.is_empty())
}

/// Calls `visit` with each period of the job's life.
pub(super) fn for_each_phase(job: &IndexedJob, mut visit: impl FnMut(Phase, Range<i64>)) {
    let mut visit = |phase, period: Range<i64>| {
        if !period.is_empty() {
            visit(phase, period);
        }
    };
    let mut waiting_since_ms = job.submitted_ms;
    for Range { start, end } in attempts(job) {
        visit(Phase::Pending, waiting_since_ms..start);
        held(job, start..end).for_each(|period| visit(Phase::Running, period));
        suspensions(job, start..end).for_each(|period| visit(Phase::Suspended, period));
        waiting_since_ms = end;
    }
    if job.ended_ms != OPEN || job.state == JobState::Pending {
        visit(Phase::Pending, waiting_since_ms..job.ended_ms);
    }
}

pub(super) fn is_visible(viewer: Option<&Viewer>, index: &IndexedJobs, job: &IndexedJob) -> bool {
    viewer.is_none_or(|viewer| {
        viewer.sees(index.names.text(job.user), index.owner_uid(job), index.names.text(job.account))
    })
}

/// Every job, but not the records of reservations.
pub(super) fn queued_jobs(index: &IndexedJobs) -> impl Iterator<Item = &IndexedJob> {
    index.jobs.range(..JobId::reservation(0)).map(|(_, job)| &**job)
}

fn labelled<'a>((name, _): Family, labels: impl IntoIterator<Item = (&'a str, &'a str)>) -> Labels {
    labels.into_iter().chain([(METRIC_NAME, name)]).collect()
}

fn add_period(changes: &mut Vec<(i64, f64)>, period: Range<i64>, amount: f64) {
    changes.extend([(period.start, amount), (period.end, -amount)]);
}

impl ClusterSource {
    /// Runs `work` on the job index, and releases the index before any sink is called.
    fn with_index<T>(&self, work: impl FnOnce(&IndexedJobs) -> T) -> Result<T, Error> {
        Ok(work(&*self.engine.store.journal.job_index.read()?))
    }

    /// A job that the index does not have yet is hidden from those who may not see every job.
    pub(super) fn may_see(&self, id: JobId) -> Result<bool, Error> {
        let Some(viewer) = &self.cluster.viewer else { return Ok(true) };
        self.with_index(|index| {
            index.jobs.get(&id).is_some_and(|job| is_visible(Some(viewer), index, job))
        })
    }

    /// A hidden job has no nodes. Otherwise, a warning about one of them would show where it ran.
    pub(super) fn nodes_of(&self, id: JobId) -> Result<HashSet<String>, Error> {
        if !self.may_see(id)? {
            return Ok(HashSet::new());
        }
        self.with_index(|index| {
            let parts = index.jobs.get(&id).into_iter().flat_map(|job| job.parts.iter());
            parts.map(|part| index.names.text(part.node).to_owned()).collect()
        })
    }

    pub(super) fn select_from_queue(
        &self,
        selector: &Selector,
        times: &StepTimes,
        sink: &Sink,
    ) -> Result<(), Error> {
        let wants = |(name, _): Family| selector.accepts(METRIC_NAME, name);
        if wants(figures::JOB_INFO) {
            self.job_info(selector, times, sink)?;
        }
        if wants(figures::JOBS) {
            self.job_counts(selector, times, sink)?;
        }
        for (is_gpus, offered, allocated) in [
            (false, figures::NODE_CPUS, figures::NODE_CPUS_ALLOCATED),
            (true, figures::NODE_GPUS, figures::NODE_GPUS_ALLOCATED),
        ] {
            let mut changes = match wants(allocated) {
                true => self.allocations(times, is_gpus)?,
                false if wants(offered) => HashMap::new(),
                false => continue,
            };
            for (node, offer) in &self.cluster.nodes {
                let amount = if is_gpus { offer.gpus } else { offer.cpus };
                let changes = changes.remove(node.as_str()).unwrap_or_default();
                let constant = vec![(i64::MIN, amount.into())];
                for (family, changes) in [(offered, constant), (allocated, changes)] {
                    let labels = labelled(family, [("node", node.as_str())]);
                    times.emit(selector, labels, offer.joined_ms..OPEN, changes, sink)?;
                }
            }
        }
        Ok(())
    }

    fn job_info(&self, selector: &Selector, times: &StepTimes, sink: &Sink) -> Result<(), Error> {
        /// How many jobs are described before the index is released and they are supplied.
        const PAGE: usize = 10_000;
        let only = selector.required_value("job_id").and_then(|id| id.parse::<JobId>().ok());
        let mut first = only.unwrap_or(JobId::new(0));
        loop {
            let page = self.with_index(|index| {
                let viewer = self.cluster.viewer.as_ref();
                let all = index.jobs.range(first..=only.unwrap_or(JobId::LAST));
                let shown = all.filter(|(id, job)| {
                    !id.is_reservation()
                        && attempts(job).any(|period| times.touch(&period))
                        && is_visible(viewer, index, job)
                });
                let described = shown.take(PAGE).map(|(&id, job)| {
                    let id_text = id.to_string();
                    let [name, user, account, partition] =
                        [job.name, job.user, job.account, job.partition]
                            .map(|it| index.names.text(it));
                    let values = [&*id_text, name, user, account, partition];
                    let labels = figures::JOB_INFO_LABELS.into_iter().zip(values);
                    (id, labelled(figures::JOB_INFO, labels), Vec::from_iter(attempts(job)))
                });
                Vec::from_iter(described)
            })?;
            let last = page.get(PAGE - 1).map(|(id, ..)| *id);
            for (_, labels, periods) in page {
                times.emit_periods(selector, labels, &periods, vec![(i64::MIN, 1.0)], sink)?;
            }
            let Some(last) = last else { return Ok(()) };
            first = JobId::from_key(last.key() + 1);
        }
    }

    fn job_counts(&self, selector: &Selector, times: &StepTimes, sink: &Sink) -> Result<(), Error> {
        let by_partition = self.with_index(|index| {
            let mut all = BTreeMap::<&str, [Vec<(i64, f64)>; 3]>::new();
            all.extend(self.cluster.partitions.iter().map(|name| (&**name, Default::default())));
            for job in queued_jobs(index) {
                for_each_phase(job, |phase, period| {
                    if times.touch(&period) && is_visible(self.cluster.viewer.as_ref(), index, job)
                    {
                        let of_partition = all.entry(index.names.text(job.partition)).or_default();
                        add_period(&mut of_partition[phase as usize], period, 1.0);
                    }
                });
            }
            Vec::from_iter(all.into_iter().map(|(name, changes)| (name.to_owned(), changes)))
        })?;
        let since_ms = self.cluster.nodes.values().map(|node| node.joined_ms).min().unwrap_or(0);
        for (partition, by_state) in by_partition {
            for (state, changes) in figures::JOB_STATES.into_iter().zip(by_state) {
                let labels =
                    labelled(figures::JOBS, [("partition", &*partition), ("state", state)]);
                let first_ms = changes.iter().map(|&(time_ms, _)| time_ms).fold(since_ms, i64::min);
                times.emit(selector, labels, first_ms..OPEN, changes, sink)?;
            }
        }
        Ok(())
    }

    /// The changes in each node's allocated CPUs or GPUs. Every user may see these totals.
    fn allocations(
        &self,
        times: &StepTimes,
        is_gpus: bool,
    ) -> Result<HashMap<String, Vec<(i64, f64)>>, Error> {
        self.with_index(|index| {
            let mut all = HashMap::<_, Vec<_>>::new();
            for job in queued_jobs(index) {
                for part in job.parts.iter() {
                    let mut add = |period: Range<i64>, amount: u32| {
                        if amount > 0 && times.touch(&period) {
                            add_period(all.entry(part.node).or_default(), period, amount.into());
                        }
                    };
                    let run = part.start_ms..part.end_ms;
                    // A suspended job keeps its GPUs.
                    if is_gpus {
                        add(run, job.gpus);
                    } else {
                        held(job, run).for_each(|period| add(period, part.cpus));
                    }
                }
            }
            all.into_iter().map(|(node, all)| (index.names.text(node).to_owned(), all)).collect()
        })
    }
}
