//! Every job in about 200 bytes of memory, so that a search or a usage report can go through a
//! million in a moment. It is read from the catalog when the collector starts.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use anthill_protocol::job::{JobRecord, JobState, Share};
use anthill_protocol::search::{Candidate, JobFilter};
use anthill_protocol::{JobId, Revision, User};
use jiff::Timestamp;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::Result;
use crate::catalog::Catalog;
use crate::usage::Shape;

/// A place among the [`Words`].
pub(crate) type Word = u32;

/// Each name once.
#[derive(Default)]
pub(crate) struct Words {
    texts: Vec<Arc<str>>,
    places: HashMap<Arc<str>, Word>,
}

impl Words {
    fn enter(&mut self, text: &str) -> Word {
        self.find(text).unwrap_or_else(|| {
            let (text, place) = (Arc::<str>::from(text), self.texts.len() as Word);
            self.texts.push(text.clone());
            *self.places.entry(text).or_insert(place)
        })
    }

    pub(crate) fn find(&self, text: &str) -> Option<Word> {
        self.places.get(text).copied()
    }

    pub(crate) fn text(&self, word: Word) -> &str {
        &self.texts[word as usize]
    }
}

/// One attempt on one node. An unknown figure is NaN, which keeps this small.
#[derive(Clone, Copy)]
pub(crate) struct Part {
    pub(crate) node: Word,
    pub(crate) cpus: u32,
    pub(crate) start_ms: i64,
    /// [`OPEN`] while it runs.
    pub(crate) end_ms: i64,
    pub(crate) suspended_ms: i64,
    pub(crate) cpu_seconds: f64,
    pub(crate) memory_bytes: f64,
    pub(crate) memory_peak_bytes: f64,
    pub(crate) energy_joules: f64,
}

pub(crate) const OPEN: i64 = i64::MAX;

pub(crate) struct Line {
    revision: Revision,
    pub(crate) name: Word,
    pub(crate) user: Word,
    /// As recorded; see [`Lines::owner_uid`].
    uid: u32,
    pub(crate) account: Word,
    pub(crate) partition: Word,
    pub(crate) state: JobState,
    pub(crate) is_imported: bool,
    /// On each node.
    pub(crate) gpus: u32,
    /// Zero for none.
    pub(crate) time_limit_seconds: u32,
    pub(crate) submitted_ms: i64,
    ended_ms: i64,
    /// [`OPEN`] unless it is suspended now.
    pub(crate) suspended_at_ms: i64,
    /// The earliest attempt's first.
    pub(crate) parts: Box<[Part]>,
    /// Of a finished job's last attempt, once it has been looked up. `None` stands for even use.
    pub(crate) shape: OnceLock<Option<Box<Shape>>>,
}

impl Line {
    /// Whether neither job has run, and all else that is listed of them is the same.
    fn is_interchangeable_with(&self, other: &Self) -> bool {
        // There is no `..`, so a new field does not compile until it is compared.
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
            parts,
            shape: _,
        } = self;
        parts.is_empty()
            && other.parts.is_empty()
            && (*revision, *state, *is_imported) == (other.revision, other.state, other.is_imported)
            && [*name, *user, *account, *partition]
                == [other.name, other.user, other.account, other.partition]
            && [*uid, *gpus, *time_limit_seconds]
                == [other.uid, other.gpus, other.time_limit_seconds]
            && [*submitted_ms, *ended_ms, *suspended_at_ms]
                == [other.submitted_ms, other.ended_ms, other.suspended_at_ms]
    }
}

/// Ordered by when the job was submitted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct UidSighting {
    submitted_ms: i64,
    job: JobId,
    uid: u32,
}

#[derive(Default)]
pub(crate) struct Lines {
    /// The tasks of an array that one decision ended before they ran share one line.
    pub(crate) jobs: BTreeMap<JobId, Arc<Line>>,
    pub(crate) words: Words,
    /// For each user name, the earliest and the latest job that has a uid.
    uid_history: HashMap<Word, [UidSighting; 2]>,
}

impl Lines {
    fn enter(&mut self, job: &JobRecord) {
        if job.array.is_some()
            || self.jobs.get(&job.id).is_some_and(|known| known.revision > job.revision)
        {
            return;
        }
        let (words, ended_ms) =
            (&mut self.words, job.ended_at.map_or(OPEN, Timestamp::as_millisecond));
        let earlier = job.earlier.iter().map(|one| {
            (one.started_at, one.ended_at.as_millisecond(), one.suspended_ms, &one.shares)
        });
        let cpus: i64 = job.shares.iter().map(|share| i64::from(share.cpus)).sum();
        let uncounted_ms = job.suspended_ms + job.lent_cpu_ms.unwrap_or(0) / cpus.max(1);
        let last = job.started_at.map(|start| (start, ended_ms, uncounted_ms, &job.shares));
        let mut parts = Vec::new();
        for (start, end_ms, suspended_ms, shares) in earlier.chain(last) {
            let start_ms = start.as_millisecond();
            parts.extend(shares.iter().map(|share @ Share { node, cpus, memory_bytes, .. }| {
                Part {
                    node: words.enter(node.as_str()),
                    cpus: *cpus,
                    start_ms,
                    end_ms: end_ms.max(start_ms),
                    suspended_ms,
                    cpu_seconds: share.usage().cpu_seconds.unwrap_or(f64::NAN),
                    energy_joules: share.usage().energy_joules.unwrap_or(f64::NAN),
                    memory_bytes: memory_bytes.unwrap_or(0) as f64,
                    memory_peak_bytes: share
                        .usage()
                        .memory_peak_bytes
                        .map_or(f64::NAN, |bytes| bytes as f64),
                }
            }));
        }
        let line = Line {
            revision: job.revision,
            name: words.enter(&job.name),
            user: words.enter(&job.user.name),
            uid: job.user.uid,
            account: words.enter(&job.resources.account),
            partition: words.enter(&job.resources.partition),
            state: job.state,
            is_imported: job.origin.is_some(),
            gpus: job.resources.gpus,
            time_limit_seconds: job.resources.time_seconds.unwrap_or(0).min(u32::MAX.into()) as u32,
            submitted_ms: job.submitted_at.as_millisecond(),
            ended_ms,
            suspended_at_ms: job.suspended_at().map_or(OPEN, Timestamp::as_millisecond),
            parts: parts.into(),
            shape: OnceLock::new(),
        };
        if line.uid < User::NO_ACCOUNT_UID {
            let seen = UidSighting { submitted_ms: line.submitted_ms, job: job.id, uid: line.uid };
            let [first, last] = self.uid_history.entry(line.user).or_insert([seen; 2]);
            *first = seen.min(*first);
            *last = seen.max(*last);
        }
        let previous = self.jobs.range(..job.id).next_back().map(|(_, previous)| previous);
        let shared = previous.filter(|previous| previous.is_interchangeable_with(&line)).cloned();
        self.jobs.insert(job.id, shared.unwrap_or_else(|| line.into()));
    }

    /// The first uid that ran a job under this name.
    pub(crate) fn first_uid(&self, user: Word) -> Option<u32> {
        self.uid_history.get(&user).map(|[first, _]| first.uid)
    }

    /// The uid of the job's owner, if its name has since gone to another uid.
    pub(crate) fn former_uid(&self, line: &Line) -> Option<u32> {
        let [_, last] = self.uid_history.get(&line.user)?;
        Some(self.owner_uid(line)).filter(|uid| *uid != last.uid && *uid < User::NO_ACCOUNT_UID)
    }

    /// A job that was recorded without a uid belongs to the first uid seen under its user's name.
    pub(crate) fn owner_uid(&self, line: &Line) -> u32 {
        match line.uid {
            User::UNKNOWN_UID => self.first_uid(line.user).unwrap_or(line.uid),
            uid => uid,
        }
    }

    pub(crate) fn search(&self, filter: &JobFilter, known: &BTreeSet<JobId>) -> Vec<JobId> {
        let text = |word| self.words.text(word);
        let is_selected = |line: &Line| {
            filter.selects(Candidate {
                user: text(line.user),
                uid: self.owner_uid(line),
                account: text(line.account),
                partition: text(line.partition),
                name: text(line.name),
                state: line.state,
                nodes: line.parts.iter().map(|part| text(part.node)),
                submitted_ms: line.submitted_ms,
                ended_ms: Some(line.ended_ms),
            })
        };
        let found = self
            .jobs
            .range(filter.ids())
            .rev()
            .filter(|(id, line)| is_selected(line) && !known.contains(id));
        filter.page(found.map(|(&id, _)| id), |&id| id).collect()
    }
}

pub(crate) struct Roll {
    catalog: Catalog,
    lines: RwLock<Lines>,
    is_loaded: Mutex<bool>,
}

impl Roll {
    pub(crate) fn new(catalog: Catalog) -> Self {
        Self { catalog, lines: RwLock::default(), is_loaded: Mutex::new(false) }
    }

    pub(crate) fn enter<'a>(&self, jobs: impl Iterator<Item = &'a JobRecord>) {
        jobs.for_each(|job| self.lines.write().enter(job));
    }

    /// The first call loads it, while new records go on being entered.
    pub(crate) fn read(&self) -> Result<RwLockReadGuard<'_, Lines>> {
        let mut is_loaded = self.is_loaded.lock();
        if !*is_loaded {
            self.catalog
                .all_jobs()
                .try_for_each(|job| job.map(|job| self.lines.write().enter(&job)))?;
            *is_loaded = true;
        }
        Ok(self.lines.read())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_that_never_ran_share_a_line_until_one_differs() {
        let array = JobId::new(1);
        let task = |index, state| {
            let user = User { name: "u1".into(), uid: 1000 };
            let new =
                JobRecord::new(array.task(index), user, Arc::default(), Timestamp::UNIX_EPOCH);
            JobRecord { state, ..new }
        };
        let mut lines = Lines::default();
        for index in 1..=3 {
            lines.enter(&task(index, JobState::Pending));
        }
        assert_eq!(Arc::strong_count(&lines.jobs[&array.task(1)]), 3);

        lines.enter(&task(2, JobState::Cancelled));
        let states = Vec::from_iter(lines.jobs.values().map(|line| line.state));
        assert_eq!(states, [JobState::Pending, JobState::Cancelled, JobState::Pending]);
    }
}
