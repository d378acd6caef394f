//! The job index: every job in about 200 bytes of memory, so that a search or a usage report can
//! scan a million jobs quickly. It is loaded from the catalog when the collector starts.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anthill_protocol::api::search::{FilterFields, JobFilter};
use anthill_protocol::job::{JobRecord, JobState, NodeShare};
use anthill_protocol::{JobId, Revision, User};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use rustc_hash::FxHashMap;

use super::assessment::Assessment;
use super::assessment_index::{FindingFilter, IndexedAssessment};
use super::availability::Availability;
use super::catalog::Catalog;
use super::curves::UsageCurves;
use super::entry::JournalEntry;
use super::run_spans::BlockSpans;
use crate::error::Result;

/// The index of a string in the [`Interner`].
pub(crate) type Symbol = u32;

/// Stores each distinct name once.
#[derive(Default)]
pub(crate) struct Interner {
    texts: Vec<Arc<str>>,
    symbols: HashMap<Arc<str>, Symbol>,
}

impl Interner {
    pub(super) fn intern(&mut self, text: &str) -> Symbol {
        self.find(text).unwrap_or_else(|| {
            let text = Arc::<str>::from(text);
            let symbol = self.texts.len() as Symbol;
            self.texts.push(text.clone());
            *self.symbols.entry(text).or_insert(symbol)
        })
    }

    pub(crate) fn find(&self, text: &str) -> Option<Symbol> {
        self.symbols.get(text).copied()
    }

    pub(crate) fn count(&self) -> usize {
        self.texts.len()
    }

    pub(crate) fn text(&self, symbol: Symbol) -> &str {
        &self.texts[symbol as usize]
    }
}

/// One attempt on one node. Unknown figures are NaN rather than `None`, to save space.
#[derive(Clone, Copy)]
pub(crate) struct AttemptPart {
    pub(crate) node: Symbol,
    pub(crate) cpus: u32,
    pub(crate) start_ms: i64,
    /// When the attempt ended, or [`OPEN`] while it is running.
    pub(crate) end_ms: i64,
    pub(crate) suspended_ms: i64,
    pub(crate) cpu_seconds: f64,
    pub(crate) memory_bytes: f64,
    pub(crate) memory_peak_bytes: f64,
    pub(crate) energy_joules: f64,
}

pub(crate) const OPEN: i64 = i64::MAX;

/// One job in the index.
pub(crate) struct IndexedJob {
    revision: Revision,
    pub(crate) name: Symbol,
    pub(crate) user: Symbol,
    /// The uid as recorded; see [`IndexedJobs::owner_uid`].
    uid: u32,
    pub(crate) account: Symbol,
    pub(crate) partition: Symbol,
    pub(crate) state: JobState,
    pub(crate) is_imported: bool,
    /// GPUs per node.
    pub(crate) gpus: u32,
    /// The job's time limit, or zero if it has none.
    pub(crate) time_limit_seconds: u32,
    pub(crate) submitted_ms: i64,
    pub(crate) ended_ms: i64,
    /// When the current suspension began, or [`OPEN`] if the job is not suspended.
    pub(crate) suspended_at_ms: i64,
    /// The last attempt's recorded suspensions, in order. One that is in progress ends at [`OPEN`].
    pub(crate) suspensions_ms: Box<[Range<i64>]>,
    /// The job's part on each node in each attempt, with the earliest attempt first.
    pub(crate) parts: Box<[AttemptPart]>,
    /// The usage curve of a finished job's last attempt, once it has been looked up. `None` means
    /// even use.
    pub(crate) usage_curves: OnceLock<Option<Box<UsageCurves>>>,
    /// The assessment of a finished job's last attempt, once it has one.
    pub(crate) assessment: Option<Box<IndexedAssessment>>,
}

impl IndexedJob {
    /// The time from submission to the first start, if the job has started. An imported job's
    /// archive may not say when the job was submitted, so its wait of zero is unknown.
    pub(crate) fn wait_seconds(&self) -> Option<f64> {
        let wait_ms = (self.parts.first()?.start_ms - self.submitted_ms).max(0);
        (wait_ms > 0 || !self.is_imported).then_some(wait_ms as f64 / 1e3)
    }

    fn is_described_by(&self, assessment: &IndexedAssessment) -> bool {
        self.state.is_finished()
            && self.parts.last().is_some_and(|last| last.start_ms == assessment.start_ms)
    }

    /// Whether neither job has run and all their other indexed fields are equal, so that they can
    /// share an entry.
    fn is_interchangeable_with(&self, other: &Self) -> bool {
        // The pattern has no `..`, so a new field does not compile until it is compared.
        let Self {
            revision,
            name,
            user,
            uid,
            account,
            partition,
            state,
            is_imported,
            gpus,
            time_limit_seconds,
            submitted_ms,
            ended_ms,
            suspended_at_ms,
            suspensions_ms,
            parts,
            usage_curves: _,
            assessment: _,
        } = self;
        parts.is_empty()
            && other.parts.is_empty()
            && *suspensions_ms == other.suspensions_ms
            && (*revision, *state, *is_imported) == (other.revision, other.state, other.is_imported)
            && [*name, *user, *account, *partition]
                == [other.name, other.user, other.account, other.partition]
            && [*uid, *gpus, *time_limit_seconds]
                == [other.uid, other.gpus, other.time_limit_seconds]
            && [*submitted_ms, *ended_ms, *suspended_at_ms]
                == [other.submitted_ms, other.ended_ms, other.suspended_at_ms]
    }
}

/// The uid under which a job was submitted, with the time of that submission.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct UidUse {
    submitted_ms: i64,
    job: JobId,
    uid: u32,
}

#[derive(Default)]
pub(crate) struct IndexedJobs {
    /// The jobs by id. To save memory, an array's tasks share one entry if a single command ended
    /// them all before they ran.
    pub(crate) jobs: BTreeMap<JobId, Arc<IndexedJob>>,
    pub(crate) names: Interner,
    /// The names of functions and libraries, which only admins' reports read.
    pub(crate) code_names: Interner,
    /// The assessments that have arrived before the records that they describe.
    early_assessments: HashMap<JobId, Box<IndexedAssessment>>,
    /// For each user name, the earliest and the latest job that has a uid.
    uid_history: FxHashMap<Symbol, [UidUse; 2]>,
    /// For each node, the earliest start of a job that was not imported.
    first_starts_ms: FxHashMap<Symbol, i64>,
    pub(super) block_spans: BlockSpans,
    /// When the nodes were down. Reports read this together with the jobs, under one lock.
    pub(crate) availability: Availability,
}

impl IndexedJobs {
    fn insert(&mut self, job: &JobRecord) {
        if job.array.is_some()
            || self.jobs.get(&job.id).is_some_and(|known| known.revision > job.revision)
        {
            return;
        }
        let names = &mut self.names;
        let ended_ms = job.ended_at.map_or(OPEN, Timestamp::as_millisecond);
        let earlier = job.past_attempts.iter().map(|one| {
            (one.started_at, one.ended_at.as_millisecond(), one.suspended_ms, &one.shares)
        });
        let cpus: i64 = job.shares.iter().map(|share| i64::from(share.cpus)).sum();
        let uncounted_ms = job.suspended_ms + job.lent_cpu_ms.unwrap_or(0) / cpus.max(1);
        let last = job.started_at.map(|start| (start, ended_ms, uncounted_ms, &job.shares));
        let mut parts = Vec::new();
        for (start, end_ms, suspended_ms, shares) in earlier.chain(last) {
            let start_ms = start.as_millisecond();
            parts.extend(shares.iter().map(
                |share @ NodeShare { node, cpus, memory_bytes, .. }| AttemptPart {
                    node: names.intern(node.as_str()),
                    cpus: *cpus,
                    start_ms,
                    end_ms: end_ms.max(start_ms),
                    suspended_ms,
                    cpu_seconds: share.usage().cpu_seconds.unwrap_or(f64::NAN),
                    energy_joules: share.usage().energy_joules.unwrap_or(f64::NAN),
                    memory_bytes: memory_bytes.unwrap_or(0) as f64,
                    memory_peak_bytes:
                        share.usage().memory_peak_bytes.map_or(f64::NAN, |bytes| bytes as f64),
                },
            ));
        }
        let in_ms = |(from, until): (Timestamp, Option<Timestamp>)| {
            from.as_millisecond()..until.map_or(ended_ms, Timestamp::as_millisecond)
        };
        let mut entry = IndexedJob {
            revision: job.revision,
            name: names.intern(&job.name),
            user: names.intern(&job.user.name),
            uid: job.user.uid,
            account: names.intern(&job.resources.account),
            partition: names.intern(&job.resources.partition),
            state: job.state,
            is_imported: job.origin.is_some(),
            gpus: job.resources.gpus,
            time_limit_seconds: job.resources.time_seconds.unwrap_or(0).min(u32::MAX.into()) as u32,
            submitted_ms: job.submitted_at.as_millisecond(),
            ended_ms,
            suspended_at_ms: job.suspended_at().map_or(OPEN, Timestamp::as_millisecond),
            suspensions_ms: job.suspensions().into_iter().map(in_ms).collect(),
            parts: parts.into(),
            usage_curves: OnceLock::new(),
            assessment: None,
        };
        let known = self.early_assessments.remove(&job.id);
        if let Some(assessment) = known.or_else(|| self.jobs.get(&job.id)?.assessment.clone()) {
            if entry.is_described_by(&assessment) {
                entry.assessment = Some(assessment);
            } else {
                self.early_assessments.insert(job.id, assessment);
            }
        }
        if entry.uid < User::NO_ACCOUNT_UID {
            let seen = UidUse { submitted_ms: entry.submitted_ms, job: job.id, uid: entry.uid };
            let [first, last] = self.uid_history.entry(entry.user).or_insert([seen; 2]);
            *first = seen.min(*first);
            *last = seen.max(*last);
        }
        for part in entry.parts.iter().filter(|_| !entry.is_imported) {
            let first_ms = self.first_starts_ms.entry(part.node).or_insert(part.start_ms);
            *first_ms = part.start_ms.min(*first_ms);
        }
        self.block_spans.invalidate(job.id);
        let previous = self.jobs.range(..job.id).next_back().map(|(_, previous)| previous);
        let shared = previous.filter(|previous| previous.is_interchangeable_with(&entry)).cloned();
        self.jobs.insert(job.id, shared.unwrap_or_else(|| entry.into()));
    }

    fn assess(&mut self, stored: &Assessment) {
        let assessment = IndexedAssessment::new(stored, &mut self.names, &mut self.code_names);
        // Only jobs that never ran share an entry, and those have no assessment.
        match self.jobs.get_mut(&stored.job).and_then(Arc::get_mut) {
            Some(entry) if entry.is_described_by(&assessment) => {
                entry.assessment = Some(assessment.into());
                self.early_assessments.remove(&stored.job);
            }
            _ => drop(self.early_assessments.insert(stored.job, assessment.into())),
        }
    }

    /// When the node's first job started, in Unix milliseconds. Imported jobs do not count.
    pub(crate) fn first_start_on(&self, node: &str) -> Option<i64> {
        self.first_starts_ms.get(&self.names.find(node)?).copied()
    }

    /// The first uid that ran a job under this name.
    pub(crate) fn first_uid(&self, user: Symbol) -> Option<u32> {
        self.uid_history.get(&user).map(|[first, _]| first.uid)
    }

    /// The last uid that ran a job under this name.
    pub(crate) fn last_uid(&self, user: Symbol) -> Option<u32> {
        self.uid_history.get(&user).map(|[_, last]| last.uid)
    }

    /// The uid of the job's owner, if that user name has since been given to another uid.
    pub(crate) fn former_uid(&self, entry: &IndexedJob) -> Option<u32> {
        let [_, last] = self.uid_history.get(&entry.user)?;
        Some(self.owner_uid(entry)).filter(|uid| *uid != last.uid && *uid < User::NO_ACCOUNT_UID)
    }

    /// A job that was recorded without a uid belongs to the first uid seen under its user's name.
    pub(crate) fn owner_uid(&self, entry: &IndexedJob) -> u32 {
        match entry.uid {
            User::UNKNOWN_UID => self.first_uid(entry.user).unwrap_or(entry.uid),
            uid => uid,
        }
    }

    pub(crate) fn search(&self, filter: &JobFilter, known: &BTreeSet<JobId>) -> Vec<JobId> {
        let text = |symbol| self.names.text(symbol);
        let finding = FindingFilter::new(filter.finding.as_deref(), &self.names);
        let is_selected = |entry: &IndexedJob| {
            finding.matches(entry.assessment.as_deref())
                && filter.matches(FilterFields {
                    user: text(entry.user),
                    uid: self.owner_uid(entry),
                    account: text(entry.account),
                    partition: text(entry.partition),
                    name: text(entry.name),
                    state: entry.state,
                    nodes: entry.parts.iter().map(|part| text(part.node)),
                    submitted_ms: entry.submitted_ms,
                    ended_ms: Some(entry.ended_ms),
                })
        };
        let found = self
            .jobs
            .range(filter.ids())
            .rev()
            .filter(|(id, entry)| is_selected(entry) && !known.contains(id));
        filter.page(found.map(|(&id, _)| id), |&id| id).collect()
    }
}

pub(crate) struct JobIndex {
    catalog: Catalog,
    table: RwLock<IndexedJobs>,
    is_loaded: Mutex<bool>,
}

impl JobIndex {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self { catalog, table: RwLock::default(), is_loaded: Mutex::new(false) }
    }

    pub(crate) fn insert(&self, job: &JobRecord) {
        self.table.write().insert(job);
    }

    pub(crate) fn assess(&self, assessment: &Assessment) {
        self.table.write().assess(assessment);
    }

    pub(crate) fn add_availability(&self, entry: &JournalEntry) {
        let availability = &mut self.table.write().availability;
        match entry {
            JournalEntry::NodeStatus(change) => availability.add_change(change),
            JournalEntry::Maintenance(maintenance) => availability.add_maintenance(maintenance),
            _ => {}
        }
    }

    /// Locks the index for reading. The first call loads it, while new records can still be
    /// inserted.
    pub(crate) fn read(&self) -> Result<RwLockReadGuard<'_, IndexedJobs>> {
        let mut is_loaded = self.is_loaded.lock();
        if !*is_loaded {
            for job in self.catalog.all_jobs() {
                self.insert(&job?);
            }
            for assessment in self.catalog.all_assessments() {
                self.assess(&assessment?);
            }
            for entry in self.catalog.availability_entries() {
                self.add_availability(&entry?);
            }
            *is_loaded = true;
        }
        Ok(self.table.read())
    }

    /// Locks the index for a reader that would rather do without it than wait for it to load.
    pub(crate) fn read_if_loaded(&self) -> Option<RwLockReadGuard<'_, IndexedJobs>> {
        let is_loaded = *self.is_loaded.try_lock_for(Duration::from_millis(50))?;
        is_loaded.then(|| self.table.read())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_that_never_ran_share_an_entry_until_one_differs() {
        let array = JobId::new(1);
        let task = |index, state| {
            let user = User { name: "u1".into(), uid: 1000 };
            let new =
                JobRecord::new(array.task(index), user, Arc::default(), Timestamp::UNIX_EPOCH);
            JobRecord { state, ..new }
        };
        let mut index = IndexedJobs::default();
        for number in 1..=3 {
            index.insert(&task(number, JobState::Pending));
        }
        assert_eq!(Arc::strong_count(&index.jobs[&array.task(1)]), 3);

        index.insert(&task(2, JobState::Cancelled));
        let states = Vec::from_iter(index.jobs.values().map(|entry| entry.state));
        assert_eq!(states, [JobState::Pending, JobState::Cancelled, JobState::Pending]);
    }
}
