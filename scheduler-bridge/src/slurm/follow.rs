//! The leader's round with Slurm: it runs the errands, asks what is there, and commits what has
//! changed. A round can be repeated, so a new leader just begins again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::request::Refusal;
use anthill_protocol::resources::Array;
use anthill_protocol::{JobId, Name, Revision, hosts};
use anthill_scheduler::{Event, Following, Listing};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, timeout, timeout_at};

use super::commands::Table;
use super::dates::DateOrder;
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
/// While `sacct` fails, a job that has left the queue waits this long for its true end.
const ACCOUNTING_PATIENCE: Duration = Duration::from_secs(3600);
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
    accounting_fails_since: Option<Instant>,
}

impl Memory {
    /// Notes a failure of `sacct`, and returns whether to wait for it to recover.
    fn awaits_accounting(&mut self, now: Instant) -> bool {
        now - *self.accounting_fails_since.get_or_insert(now) < ACCOUNTING_PATIENCE
    }
}

/// With `None` for a job that is between two states.
type Jobs = BTreeMap<JobId, Option<JobRecord>>;

fn read(Table { columns, rows }: Table, problem: &mut Option<String>) -> Jobs {
    let jobs = rows.into_iter().filter_map(|cells| {
        let date_order = DateOrder::default();
        let row = Row { columns: &columns, cells, zone: &TimeZone::UTC, date_order };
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

/// The tasks in each row such as `12_[3,5-9%2]`, by the array's id.
fn waiting_tasks(queue: &Table, arrays: &BTreeSet<JobId>) -> BTreeMap<JobId, Array> {
    let Some(place) = queue.columns.iter().position(|column| column == "jobid") else {
        return BTreeMap::new();
    };
    let rows = queue.rows.iter().filter_map(|row| {
        let (array, tasks) = row[place].trim().strip_suffix(']')?.split_once("_[")?;
        let array = array.parse().ok().filter(|array| arrays.contains(array))?;
        Some((array, tasks.parse().ok()?))
    });
    rows.collect()
}

/// Reads `squeue`'s output, given the id and the alias of each unfinished task of an array.
///
/// `squeue` folds a requeued task back into the row of its array's waiting tasks, although the
/// task keeps its own id. Such a task gets a copy of that row.
fn read_queue(queue: Table, tasks: &[(JobId, JobId)], problem: &mut Option<String>) -> Jobs {
    let arrays = tasks.iter().map(|(_, alias)| alias.submission()).collect();
    let waiting = waiting_tasks(&queue, &arrays);
    let mut jobs = read(queue, problem);
    for &(id, alias) in tasks {
        let row = waiting.get(&alias.submission()).zip(alias.index());
        let is_folded = row.is_some_and(|(row, index)| row.indexes.contains(&index));
        if is_folded && !jobs.contains_key(&id) {
            let array = jobs.get(&alias.submission()).cloned().flatten();
            let slurm_id = Some(alias.to_string());
            jobs.insert(id, array.map(|array| JobRecord { id, slurm_id, ..array }));
        }
    }
    jobs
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
        let queue = slurm.queue().await?;
        let tasks: Vec<(JobId, JobId)> = {
            let scheduler = self.decisions.scheduler();
            let jobs = scheduler.jobs().values().filter(|job| !job.record.state.is_finished());
            jobs.filter_map(|job| Some((job.record.id, job.record.alias()?))).collect()
        };
        let mut jobs = read_queue(queue, &tasks, &mut listing.problem);
        for (spelling, closure) in slurm.nodes().await? {
            let Ok(name) = hosts::name_of(&spelling.replace('_', "-")) else { continue };
            let scheduler = self.decisions.scheduler();
            let has_changed =
                scheduler.nodes().get(&name).is_some_and(|node| node.closure != closure);
            listing.closures.extend(has_changed.then(|| (name.clone(), closure)));
            memory.spellings.insert(name, spelling);
        }
        let mut missing: Vec<JobRecord> = {
            let scheduler = self.decisions.scheduler();
            let open = scheduler.jobs().values().filter(|job| !job.is_over_in_slurm());
            open.filter(|job| !jobs.contains_key(&job.record.id))
                .map(|job| job.record.clone())
                .collect()
        };
        let since = following.complete_at.unwrap_or(now);
        if now.duration_since(since) > CATCH_UP_AFTER || !missing.is_empty() {
            listing.complete_at = Some(now);
            match slurm.accounts(since.checked_sub(OVERLAP).unwrap_or(since)).await {
                Ok(table) => {
                    memory.accounting_fails_since = None;
                    // Where there are no accounts, what the controller has forgotten is lost.
                    let ended = table.map(|it| read(it, &mut listing.problem)).unwrap_or_default();
                    for (id, job) in ended {
                        if job.as_ref().is_some_and(|job| job.state.is_finished()) {
                            jobs.entry(id).or_insert(job);
                        }
                    }
                }
                Err(why) if memory.awaits_accounting(Instant::now()) => {
                    listing.problem = Some(format!("on {}, {why}", self.us()));
                    listing.complete_at = None;
                    missing.clear();
                }
                Err(_) => {}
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
    use anthill_protocol::request::Action;
    use anthill_protocol::settings::Scheduling;
    use anthill_scheduler::Errand;

    use super::super::commands::{QUEUE_FIELDS, table};
    use super::*;
    use crate::raft::threshold_tests::{LoneLeader, timed};

    const JOB: &str = "12|9_3|RUNNING|u1|1000|solve|main|lab|n[1-2]|cpu=4,mem=8G,node=2|1-02:00:00|\
        2026-03-01T10:00:00|2026-03-01T10:00:05|2026-03-02T12:00:05|/home/u1|None|0|4|job.sh|OK||\
        N/A|N/A|N/A|N/A|*|";

    fn parse(text: &str) -> Result<Table, String> {
        table(QUEUE_FIELDS.iter().map(|(name, _)| *name), text, "|")
    }

    /// A queue of one job, with the given columns changed.
    fn queue(changes: &[(&str, &str)]) -> Table {
        let mut queue = parse(JOB).unwrap();
        for (column, value) in changes {
            let place = QUEUE_FIELDS.iter().position(|(name, _)| name == column).unwrap();
            queue.rows[0][place] = value.to_string();
        }
        queue
    }

    fn job(changes: &[(&str, &str)]) -> JobRecord {
        read(queue(changes), &mut None).pop_first().unwrap().1.unwrap()
    }

    #[test]
    fn an_exit_code_is_read_in_both_of_squeues_forms() {
        for (printed, code) in [("768", 3), ("3:0", 3), ("9", 137), ("0:9", 137), ("0:0", 0)] {
            let job = job(&[("State", "FAILED"), ("WaitStatus", printed)]);
            assert_eq!(job.exit_code, Some(code), "{printed}");
        }
    }

    #[test]
    fn oversubscribe_means_exclusive_only_where_there_is_no_field_for_that() {
        for (oversubscribe, exclusive, expected) in [
            ("NO", "", true),
            ("OK", "", false),
            ("NO", "NO", false),
            ("NO", "USER", false),
            ("NO", "NODE", true),
        ] {
            let job = job(&[("OverSubscribe", oversubscribe), ("Exclusive", exclusive)]);
            assert_eq!(job.resources.exclusive, expected, "{oversubscribe} {exclusive}");
        }
    }

    #[test]
    fn gpus_come_from_the_request_where_the_allocation_lists_none() {
        let gpus = |changes: &[(&str, &str)]| job(changes).resources.gpus;
        assert_eq!(gpus(&[]), 0);
        assert_eq!(gpus(&[("TresPerNode", "gres:gpu:a100:3")]), 3);
        assert_eq!(gpus(&[("TresPerJob", "gres/gpu:8")]), 4);
        assert_eq!(gpus(&[("TresPerTask", "cpu=1,gres/gpu=1")]), 2);
        assert_eq!(gpus(&[("TresPerSocket", "gres/gpu:3"), ("Sockets", "2")]), 6);
        assert_eq!(gpus(&[("AllocTRES", "cpu=4,gres/gpu=8"), ("TresPerNode", "gres/gpu:1")]), 4);
    }

    #[test]
    fn a_task_that_is_folded_into_its_arrays_row_is_waiting() {
        let row = [("JobIDRaw", "9"), ("JobID", "9_[3,5-8%2]"), ("State", "PENDING")];
        let tasks = [(12, 3), (13, 4)].map(|(id, n)| (JobId::new(id), JobId::new(9).task(n)));
        let jobs = read_queue(queue(&row), &tasks, &mut None);
        assert_eq!(Vec::from_iter(jobs.keys().map(|id| id.number())), [9, 12]);
        let task = jobs[&JobId::new(12)].as_ref().unwrap();
        assert_eq!((task.state, task.alias()), (JobState::Pending, Some(tasks[0].1)));
    }

    #[test]
    fn a_failing_sacct_is_awaited_for_an_hour() {
        let mut memory = Memory::default();
        let start = Instant::now();
        let after = [0, 3599, 3600].map(|seconds| start + Duration::from_secs(seconds));
        assert_eq!(after.map(|now| memory.awaits_accounting(now)), [true, true, false]);
    }

    #[test]
    fn a_fuzzed_queue_is_read_or_refused() {
        let with_gpus = JOB.replace("RUNNING", "PENDING").replace("N/A", "gres/gpu:a:2");
        crate::mutation::fuzz_text(&[JOB, &JOB.replace("RUNNING", "FAILED"), &with_gpus], |text| {
            parse(text).is_ok_and(|table| read(table, &mut None).values().any(Option::is_some))
        });
    }

    /// Installs stand-ins for Slurm's commands, which note each call. `squeue` lists so many jobs.
    async fn beside_slurm(jobs: u64) -> LoneLeader {
        let lone = LoneLeader::start().await;
        let rows = (1..=jobs).map(|id| JOB.replace("12|9_3", &format!("{id}|{id}")) + "\n");
        std::fs::write(lone.dir.path().join("rows"), String::from_iter(rows)).unwrap();
        let script = r#"#!/bin/sh
        cd "${0%/*}"
        echo "${0##*/}" >>calls
        if [ "${0##*/}" = squeue ]; then sed "s/|/${SQUEUE_FORMAT2##*:}/g" rows; fi"#;
        // Another process writes them, since a file that we had open at a fork could not be run.
        let install = r#"for name in squeue sinfo sacct scontrol scancel; do echo "$0" >$name; chmod +x $name; done"#;
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell.args(["-c", install, script]).current_dir(&lone.dir).status().unwrap().success()
        );
        lone.leading(lone.bridge.decisions.commit(Event::Scheduling(Scheduling::Slurm)))
            .await
            .unwrap();
        lone
    }

    fn calls_of(lone: &LoneLeader, command: &str) -> usize {
        std::fs::read_to_string(lone.dir.path().join("calls")).unwrap().matches(command).count()
    }

    #[tokio::test]
    async fn sacct_fills_a_gap_of_over_2_minutes() {
        let lone = beside_slurm(0).await;
        for (seconds, calls) in [(110, 0), (121, 1)] {
            let mut following = Following::default();
            following.complete_at = Some(Timestamp::now() - SignedDuration::from_secs(seconds));
            let listing = lone.bridge.list(&following, &mut Memory::default()).await.unwrap();
            assert_eq!(
                (calls_of(&lone, "sacct"), listing.complete_at.is_some()),
                (calls, calls == 1)
            );
        }
    }

    #[tokio::test]
    async fn a_round_passes_on_100_requests_and_marks_only_those_as_done() {
        for count in [100, 101] {
            let lone = beside_slurm(0).await;
            let errand =
                |index| (Revision { epoch: 0, index }, Errand::Act("1".into(), Action::Cancel));
            let mut following = Following::default();
            following.errands.extend((1..=count).map(errand));
            let listing = lone.bridge.list(&following, &mut Memory::default()).await.unwrap();
            assert_eq!((calls_of(&lone, "scancel"), listing.done.index), (100, 100));
        }
    }

    #[tokio::test]
    async fn a_decision_has_500_of_slurms_jobs_and_a_round_reads_20_scripts() {
        for (jobs, expected_decisions, unread) in
            [(20, 1, 0), (21, 1, 1), (500, 1, 480), (501, 2, 481)]
        {
            let lone = beside_slurm(jobs).await;
            let bridge = &lone.bridge;
            let before = lone.applied().index;
            let mut memory = Memory::default();
            assert!(
                lone.leading(bridge.slurm_round(bridge.following().unwrap(), &mut memory)).await
            );
            assert_eq!(bridge.decisions.scheduler().jobs().len() as u64, jobs);
            assert_eq!(lone.applied().index - before, expected_decisions);
            assert_eq!((calls_of(&lone, "scontrol"), memory.unread_scripts.len()), (20, unread));
        }
    }

    #[tokio::test]
    async fn a_user_waits_15_s_for_slurm_to_take_a_request() {
        let lone = beside_slurm(0).await;
        let done = lone.applied();
        let pending = Revision { index: done.index + 1, ..done };
        tokio::time::pause();
        assert!(matches!(timed(lone.bridge.await_errands(done)).await, (Ok(()), 0)));
        assert!(matches!(
            timed(lone.bridge.await_errands(pending)).await,
            (Err(Refusal::Unavailable(_)), 150)
        ));
    }
}
