//! The leader's round with Slurm: it runs the errands, asks what is there, and commits what has
//! changed. A round can be repeated, so a new leader just begins again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::request::Refusal;
use anthill_protocol::{JobId, Name, Revision, hosts};
use anthill_scheduler::{Event, Following, Listing};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, timeout, timeout_at};

use super::commands::Table;
use super::row::{Phase, Row};
use crate::Bridge;

const INTERVAL: Duration = Duration::from_secs(5);
/// Slurm's controller may spend one part in this many of its time on us.
const COST_SHARE: u32 = 10;
/// By default it remembers a finished job for five minutes. After a longer pause than this, and
/// at times in any case, its accounts are asked for what it may have forgotten.
const CATCH_UP_AFTER: SignedDuration = SignedDuration::from_mins(2);
/// For jobs that reach its accounts late, and for clocks that differ.
const OVERLAP: SignedDuration = SignedDuration::from_mins(1);
const JOBS_PER_DECISION: usize = 500;
const SCRIPTS_PER_ROUND: usize = 20;
const ERRANDS_PER_ROUND: usize = 100;
const ERRAND_PATIENCE: Duration = Duration::from_secs(15);
const FORGOTTEN: &str = "Slurm had forgotten it before its end was seen";

/// What this leader has learned.
#[derive(Default)]
struct Memory {
    /// As last committed, or found not to need it.
    listed: HashMap<JobId, JobRecord>,
    /// Those whose ids are taken.
    clashes: BTreeSet<JobId>,
    spellings: BTreeMap<Name, String>,
    unread_scripts: BTreeSet<JobId>,
}

/// With `None` for a job that is between two states.
type Jobs = BTreeMap<JobId, Option<JobRecord>>;

fn read(Table { columns, rows }: Table, problem: &mut Option<String>) -> Jobs {
    let jobs = rows.into_iter().filter_map(|cells| {
        let row = Row { columns: &columns, cells, zone: &TimeZone::UTC };
        let id = JobId::new(row.number().ok()?);
        let record = row.phase().and_then(|phase| match phase {
            Phase::In(state) => row.record(state).map(Some),
            Phase::Requeued => row.record(JobState::Pending).map(Some),
            Phase::Passing => Ok(None),
        });
        let unread = |why| *problem = Some(format!("Slurm's job {id} cannot be read: {why}"));
        Some((id, record.map_err(unread).ok().flatten()))
    });
    jobs.collect()
}

impl Bridge {
    fn following(&self) -> Option<Following> {
        self.decisions.scheduler().following().cloned()
    }

    pub(crate) async fn follow_slurm(&self) -> Infallible {
        let (mut memory, mut changes) = (Memory::default(), self.decisions.changes());
        loop {
            let (since, mut has_failed) = (Instant::now(), false);
            match self.following().filter(|_| self.decisions.leading_since().is_some()) {
                Some(following) => has_failed = !self.slurm_round(following, &mut memory).await,
                None => memory = Memory::default(),
            }
            let next = since
                + self.config.slurm.interval.unwrap_or(INTERVAL).max(since.elapsed() * COST_SHARE);
            let has_errands = |_: &_| {
                !has_failed
                    && self.decisions.leading_since().is_some()
                    && self
                        .decisions
                        .scheduler()
                        .following()
                        .is_some_and(|it| !it.errands.is_empty())
            };
            let _ = timeout_at(next, changes.wait_for(has_errands)).await;
        }
    }

    /// Returns whether Slurm answered, and what it said has been committed.
    async fn slurm_round(&self, following: Following, memory: &mut Memory) -> bool {
        let (listed, commit) = (self.list(&following, memory).await, async |listing: Listing| {
            self.decisions.commit(Event::Listing(listing.into())).await.is_ok()
        });
        let mut listing = match listed {
            Ok(listing) => listing,
            // The errands stay, since they may have failed for the same reason.
            Err(why) => {
                let problem = Some(format!("on {}, {why}", self.us()));
                let _ = problem == following.problem
                    || commit(Listing { problem, ..Listing::default() }).await;
                return false;
            }
        };
        let mut is_done = true;
        while listing.jobs.len() > JOBS_PER_DECISION && is_done {
            let jobs = listing.jobs.drain(..JOBS_PER_DECISION).collect();
            is_done =
                commit(Listing { jobs, problem: listing.problem.clone(), ..Listing::default() })
                    .await;
        }
        let unchanged = Listing { problem: following.problem, ..Listing::default() };
        if !(is_done && (listing == unchanged || commit(listing).await)) {
            *memory = Memory::default();
            return false;
        }
        for job in std::iter::from_fn(|| memory.unread_scripts.pop_last()).take(SCRIPTS_PER_ROUND) {
            // One that `srun` or `salloc` made has none.
            if let Ok(script) = self.config.slurm.script(job).await {
                let _ = self.history.keep_script(job, script.as_bytes()).await;
            }
        }
        true
    }

    async fn list(&self, following: &Following, memory: &mut Memory) -> Result<Listing, String> {
        let (slurm, mut listing) = (&self.config.slurm, Listing::default());
        // One decision's errands go together, since they are marked done by it.
        let last = following.errands.iter().take(ERRANDS_PER_ROUND).next_back();
        listing.done = last.map_or(Revision::default(), |(asked, _)| *asked);
        for (asked, errand) in following.errands.iter().filter(|(asked, _)| *asked <= listing.done)
        {
            let spelling =
                |node: &Name| memory.spellings.get(node).cloned().unwrap_or(node.to_string());
            listing
                .failures
                .extend(slurm.carry_out(errand, spelling).await.err().map(|why| (*asked, why)));
        }
        let now = Timestamp::now();
        let mut jobs = read(slurm.queue().await?, &mut listing.problem);
        for (spelling, closure) in slurm.nodes().await? {
            let Ok(name) = hosts::name_of(&spelling.replace('_', "-")) else { continue };
            let scheduler = self.decisions.scheduler();
            let has_changed =
                scheduler.nodes().get(&name).is_some_and(|node| node.closure != closure);
            listing.closures.extend(has_changed.then(|| (name.clone(), closure)));
            memory.spellings.insert(name, spelling);
        }
        let missing: Vec<JobRecord> = {
            let scheduler = self.decisions.scheduler();
            let open = scheduler.jobs().values().filter(|job| !job.is_over_in_slurm());
            open.filter(|job| !jobs.contains_key(&job.record.id))
                .map(|job| job.record.clone())
                .collect()
        };
        let since = following.complete_at.unwrap_or(now);
        if now.duration_since(since) > CATCH_UP_AFTER || !missing.is_empty() {
            listing.complete_at = Some(now);
            // Many sites keep no accounts, and then what the controller has forgotten is lost.
            if let Ok(table) = slurm.accounts(since.checked_sub(OVERLAP).unwrap_or(since)).await {
                for (id, job) in read(table, &mut listing.problem) {
                    if job.as_ref().is_some_and(|job| job.state.is_finished()) {
                        jobs.entry(id).or_insert(job);
                    }
                }
            }
        }
        for known in missing {
            let (state, reason) = (JobState::NodeFail, Some(FORGOTTEN.into()));
            jobs.entry(known.id).or_insert(Some(JobRecord {
                state,
                reason,
                ended_at: Some(now),
                ..known
            }));
        }
        memory.listed.retain(|id, _| jobs.contains_key(id));
        memory.clashes.retain(|id| jobs.contains_key(id));
        for job in jobs.into_values().flatten() {
            if memory.listed.get(&job.id) != Some(&job) {
                let news =
                    self.news_of(job.clone(), memory).await.map_err(|why| why.to_string())?;
                listing.jobs.extend(news);
                memory.listed.insert(job.id, job);
            }
        }
        if let Some(id) = memory.clashes.last() {
            listing.problem = Some(format!(
                "Slurm's job {id} is not followed, because a job of Anthill's own has that id; \
                 raise FirstJobId in slurm.conf past those"
            ));
        }
        Ok(listing)
    }

    /// Nothing if history has it as it is, and otherwise with what history knows of its past.
    async fn news_of(
        &self,
        mut job: JobRecord,
        memory: &mut Memory,
    ) -> Result<Option<JobRecord>, Refusal> {
        match self.find(job.id).await? {
            None => drop(memory.unread_scripts.insert(job.id)),
            Some(known) if !known.is_followed() => {
                memory.clashes.insert(job.id);
                return Ok(None);
            }
            Some(known) if !known.state.is_finished() => {}
            Some(known) if job.state.is_finished() && known.started_at == job.started_at => {
                return Ok(None);
            }
            // Slurm's ids start again after 67 million.
            Some(known) if known.user != job.user => drop(memory.unread_scripts.insert(job.id)),
            Some(known) => (job.attempt, job.earlier) = (known.attempt, known.stints()),
        }
        Ok(Some(job))
    }

    /// Waits for Slurm's answer, if the decision had anything passed on to it.
    pub(crate) async fn await_errands(&self, asked: Revision) -> Result<(), Refusal> {
        if self.decisions.scheduler().following().is_none() {
            return Ok(());
        }
        let is_done = |applied: &Option<Revision>| {
            let scheduler = self.decisions.scheduler();
            let mut errands = scheduler.following().into_iter().flat_map(|all| &all.errands);
            *applied >= Some(asked) && errands.all(|(one, _)| *one != asked)
        };
        let mut changes = self.decisions.changes();
        let is_late = timeout(ERRAND_PATIENCE, changes.wait_for(is_done)).await.is_err();
        let Following { failures, problem, .. } = self.following().unwrap_or_default();
        if is_late {
            let why = problem.unwrap_or("Slurm has yet to answer".into());
            return Err(Refusal::Unavailable(format!("it will be passed on to Slurm, but {why}")));
        }
        let failure = failures.into_iter().find(|(one, _)| *one == asked);
        failure.map_or(Ok(()), |(_, why)| Err(Refusal::Invalid(why)))
    }

    /// Makes the ids that Slurm's users know, such as `12_3`, those of our records.
    pub(crate) async fn resolve_aliases(&self, ids: &mut [JobId]) -> Result<(), Refusal> {
        for id in ids.iter_mut().filter(|id| id.index().is_some()) {
            let current = {
                let scheduler = self.decisions.scheduler();
                if scheduler.jobs().contains_key(id) {
                    continue;
                }
                let followed = scheduler.following().map(|_| scheduler.jobs().values());
                let mut records = followed.into_iter().flatten().map(|job| &job.record);
                records.find(|job| job.alias() == Some(*id)).map(|job| job.id)
            };
            *id = current.or(self.history.aliased(*id).await?).unwrap_or(*id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::super::commands::{COLUMNS, table};
    use super::*;

    #[test]
    fn a_fuzzed_queue_is_read_or_refused() {
        let job = "12|9_3|RUNNING|u1|1000|solve|main|lab|n[1-2]|cpu=4,mem=8G,node=2,gres/gpu=2|1-02:00:00|\
            2026-03-01T10:00:00|2026-03-01T10:00:05|2026-03-02T12:00:05|/home/u1|None|0:0|cpu=4|0|4|job.sh|OK|";
        let seeds = [job, &job.replace("RUNNING", "FAILED"), &job.replace("RUNNING", "PENDING")];
        crate::mutation::fuzz_text(&seeds, |text| {
            let table = table(COLUMNS.iter().map(|(name, _)| *name), text, "|");
            read(table, &mut None).values().any(Option::is_some)
        });
    }
}
