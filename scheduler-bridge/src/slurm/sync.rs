//! The leader's polling loop for Slurm: runs the pending requests, lists jobs and nodes, and
//! commits what changed. A round is safe to repeat, so a new leader simply starts again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::Records;
use anthill_consensus::raft::Consensus;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::resources::Array;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name, Revision};
use anthill_scheduler::{Event, SlurmMirror, SlurmUpdate};
use anthill_slurm::row::dates::DateOrder;
use anthill_slurm::row::{Phase, SlurmRow};
use anthill_transport::mesh::Mesh;
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, timeout_at};

use super::SlurmConfig;
use super::commands::{SlurmError, Table};
use crate::jobs::records::JobLookup;

const DEFAULT_POLL_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after a round is at least this many times the round's duration. That limits the share
/// of its time that Slurm's controller spends answering Anthill.
const COST_MULTIPLE: u32 = 10;
/// When this long has passed since the last complete listing, `sacct` is asked for jobs that the
/// controller may have forgotten. By default it remembers a finished job for five minutes.
const ACCOUNTING_INTERVAL: SignedDuration = SignedDuration::from_mins(2);
/// How far `sacct` queries overlap, to allow for jobs that reach accounting late and for clock
/// skew.
const ACCOUNTING_OVERLAP: SignedDuration = SignedDuration::from_mins(1);
/// How long a job that has left Slurm's queue waits for its real end while `sacct` is failing.
const ACCOUNTING_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_JOBS_PER_ENTRY: usize = 500;
const SCRIPTS_PER_ROUND: usize = 20;
/// How many rounds try to fetch a job's script. The limit is low, because a job from `srun` or
/// `salloc` has no script and so fails every time.
const MAX_SCRIPT_TRIES: u32 = 3;
const REQUESTS_PER_ROUND: usize = 100;
const FORGOTTEN_REASON: &str = "Slurm had forgotten it before its end was seen";

/// What the current leader remembers between rounds.
#[derive(Default)]
struct SyncState {
    /// Each job's record as last committed, or as last found not to need committing.
    listed: HashMap<JobId, JobRecord>,
    /// Slurm's jobs whose ids are already used by built-in jobs.
    id_conflicts: BTreeSet<JobId>,
    slurm_node_names: BTreeMap<Name, String>,
    /// The jobs whose scripts are still to be fetched, each with the number of failed tries.
    unread_scripts: BTreeMap<JobId, u32>,
    accounting_fails_since: Option<Instant>,
}

impl SyncState {
    /// Records a failure of `sacct`, and returns whether to keep waiting for it to recover.
    fn awaits_accounting(&mut self, now: Instant) -> bool {
        now - *self.accounting_fails_since.get_or_insert(now) < ACCOUNTING_TIMEOUT
    }
}

/// Slurm's jobs by id, with `None` for a job that is between two states.
type SlurmJobs = BTreeMap<JobId, Option<JobRecord>>;

fn parse_jobs(Table { columns, rows }: Table, problem: &mut Option<String>) -> SlurmJobs {
    let jobs = rows.into_iter().filter_map(|cells| {
        let date_order = DateOrder::default();
        let row = SlurmRow { columns: &columns, cells, zone: &TimeZone::UTC, date_order };
        let id = JobId::new(row.number().ok()?);
        let record = row.phase().and_then(|phase| match phase {
            Phase::In(state) => row.record(state).map(Some),
            Phase::Requeued => row.record(JobState::Pending).map(Some),
            Phase::Transitional => Ok(None),
        });
        let unread = |why| *problem = Some(format!("Slurm's job {id} cannot be read: {why}"));
        Some((id, record.map_err(unread).ok().flatten()))
    });
    jobs.collect()
}

/// Returns the tasks in each row such as `12_[3,5-9%2]`, by array id.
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

/// Parses `squeue`'s output. `tasks` has the id and the alias of each unfinished array task.
///
/// `squeue` folds a requeued task back into the row of its array's waiting tasks, although the task
/// keeps its own id. Such a task gets a copy of that row.
fn parse_queue(queue: Table, tasks: &[(JobId, JobId)], problem: &mut Option<String>) -> SlurmJobs {
    let arrays = tasks.iter().map(|(_, alias)| alias.submission()).collect();
    let waiting = waiting_tasks(&queue, &arrays);
    let mut jobs = parse_jobs(queue, problem);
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

/// Mirrors Slurm's queue, while this collector is the leader.
pub(crate) struct SlurmSync {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
    pub(crate) lookup: Arc<JobLookup>,
    pub(crate) slurm: SlurmConfig,
}

impl SlurmSync {
    fn slurm_mirror(&self) -> Option<SlurmMirror> {
        self.consensus.scheduler().slurm_mirror().cloned()
    }

    pub(crate) async fn sync_with_slurm(&self) -> Infallible {
        let mut sync_state = SyncState::default();
        let mut changes = self.consensus.changes();
        loop {
            let since = Instant::now();
            let mut has_failed = false;
            match self.slurm_mirror().filter(|_| self.consensus.leading_since().is_some()) {
                Some(slurm_mirror) => {
                    has_failed = !self.slurm_round(slurm_mirror, &mut sync_state).await
                }
                None => sync_state = SyncState::default(),
            }
            let next = since
                + self
                    .slurm
                    .interval
                    .unwrap_or(DEFAULT_POLL_INTERVAL)
                    .max(since.elapsed() * COST_MULTIPLE);
            let has_requests = |_: &_| {
                !has_failed
                    && self.consensus.leading_since().is_some()
                    && self
                        .consensus
                        .scheduler()
                        .slurm_mirror()
                        .is_some_and(|it| !it.requests.is_empty())
            };
            let _ = timeout_at(next, changes.wait_for(has_requests)).await;
        }
    }

    /// Runs one round. Returns whether Slurm answered and the result was committed.
    async fn slurm_round(&self, slurm_mirror: SlurmMirror, sync_state: &mut SyncState) -> bool {
        let listed = self.poll_slurm(&slurm_mirror, sync_state).await;
        let commit = async |update: SlurmUpdate| {
            self.consensus.commit(Event::SlurmUpdate(update.into())).await.is_ok()
        };
        let mut update = match listed {
            Ok(update) => update,
            // Listing Slurm's jobs failed. Keep the requests pending, since whatever broke the
            // listing may have made them fail too.
            Err(why) => {
                let problem = Some(format!("on {}, {why}", self.mesh.own_name()));
                if problem != slurm_mirror.problem {
                    commit(SlurmUpdate { problem, ..SlurmUpdate::default() }).await;
                }
                return false;
            }
        };
        tracing::debug!(changed_jobs = update.jobs.len(), "polled Slurm");
        let mut is_done = true;
        while update.jobs.len() > MAX_JOBS_PER_ENTRY && is_done {
            let jobs = update.jobs.drain(..MAX_JOBS_PER_ENTRY).collect();
            is_done = commit(SlurmUpdate {
                jobs,
                problem: update.problem.clone(),
                ..SlurmUpdate::default()
            })
            .await;
        }
        let unchanged = SlurmUpdate { problem: slurm_mirror.problem, ..SlurmUpdate::default() };
        if !(is_done && (update == unchanged || commit(update).await)) {
            *sync_state = SyncState::default();
            return false;
        }
        self.fetch_scripts(&mut sync_state.unread_scripts).await;
        true
    }

    /// Copies unread scripts to history, the least tried and then the newest first. A script that
    /// cannot be fetched is left for a later round.
    async fn fetch_scripts(&self, unread: &mut BTreeMap<JobId, u32>) {
        let mut batch =
            Vec::from_iter(unread.iter().rev().map(|(&job, &failures)| (job, failures)));
        batch.sort_by_key(|&(_, failures)| failures);
        batch.truncate(SCRIPTS_PER_ROUND);
        for (job, failures) in batch {
            unread.remove(&job);
            match self.slurm.script(job).await {
                Ok(script) => {
                    let _ = self.history.store_script(job, script.as_bytes()).await;
                }
                Err(error) => {
                    tracing::debug!(%job, %error, "cannot fetch a script from Slurm");
                    if failures + 1 < MAX_SCRIPT_TRIES {
                        unread.insert(job, failures + 1);
                    }
                }
            }
        }
    }

    async fn poll_slurm(
        &self,
        slurm_mirror: &SlurmMirror,
        sync_state: &mut SyncState,
    ) -> Result<SlurmUpdate, SlurmError> {
        let slurm = &self.slurm;
        let mut update = SlurmUpdate::default();
        // Run all the requests from one log entry together, since they are marked done by its
        // revision.
        let last = slurm_mirror.requests.iter().take(REQUESTS_PER_ROUND).next_back();
        update.done = last.map_or(Revision::default(), |(asked, _)| *asked);
        for (asked, request) in
            slurm_mirror.requests.iter().filter(|(asked, _)| *asked <= update.done)
        {
            let slurm_name = |node: &Name| {
                sync_state.slurm_node_names.get(node).cloned().unwrap_or(node.to_string())
            };
            if let Err(error) = slurm.execute(request, slurm_name).await {
                update.failures.push((*asked, error.to_string()));
            }
        }
        let now = Timestamp::now();
        let queue = slurm.queue().await?;
        let tasks: Vec<(JobId, JobId)> = {
            let scheduler = self.consensus.scheduler();
            let jobs = scheduler.jobs().values().filter(|job| !job.record.state.is_finished());
            jobs.filter_map(|job| Some((job.record.id, job.record.alias()?))).collect()
        };
        let mut jobs = parse_queue(queue, &tasks, &mut update.problem);
        for (slurm_name, drain_state) in slurm.nodes().await? {
            let Ok(name) = hosts::machine_name(&slurm_name.replace('_', "-")) else { continue };
            let scheduler = self.consensus.scheduler();
            let has_changed =
                scheduler.nodes().get(&name).is_some_and(|node| node.drain_state != drain_state);
            if has_changed {
                update.drain_states.push((name.clone(), drain_state));
            }
            sync_state.slurm_node_names.insert(name, slurm_name);
        }
        let mut missing: Vec<JobRecord> = {
            let scheduler = self.consensus.scheduler();
            let open = scheduler.jobs().values().filter(|job| !job.is_over_in_slurm());
            open.filter(|job| !jobs.contains_key(&job.record.id))
                .map(|job| job.record.clone())
                .collect()
        };
        let since = slurm_mirror.complete_at.unwrap_or(now);
        if now.duration_since(since) > ACCOUNTING_INTERVAL || !missing.is_empty() {
            update.complete_at = Some(now);
            match slurm.accounting(since.checked_sub(ACCOUNTING_OVERLAP).unwrap_or(since)).await {
                Ok(table) => {
                    sync_state.accounting_fails_since = None;
                    // Without accounting, the ends of jobs that the controller has forgotten are
                    // lost.
                    let ended =
                        table.map(|it| parse_jobs(it, &mut update.problem)).unwrap_or_default();
                    for (id, job) in ended {
                        if job.as_ref().is_some_and(|job| job.state.is_finished()) {
                            jobs.entry(id).or_insert(job);
                        }
                    }
                }
                Err(why) if sync_state.awaits_accounting(Instant::now()) => {
                    update.problem = Some(format!("on {}, {why}", self.mesh.own_name()));
                    update.complete_at = None;
                    missing.clear();
                }
                Err(_) => {}
            }
        }
        for known in missing {
            let state = JobState::NodeFail;
            let reason = Some(FORGOTTEN_REASON.into());
            jobs.entry(known.id).or_insert(Some(JobRecord {
                state,
                reason,
                ended_at: Some(now),
                ..known
            }));
        }
        sync_state.listed.retain(|id, _| jobs.contains_key(id));
        sync_state.id_conflicts.retain(|id| jobs.contains_key(id));
        for job in jobs.into_values().flatten() {
            if sync_state.listed.get(&job.id) != Some(&job) {
                let changed = self.changed_record(job.clone(), sync_state).await?;
                update.jobs.extend(changed);
                sync_state.listed.insert(job.id, job);
            }
        }
        if let Some(id) = sync_state.id_conflicts.last() {
            update.problem = Some(format!(
                "Slurm's job {id} is not followed, because a job of Anthill's own has that id; \
                 raise FirstJobId in slurm.conf past those"
            ));
        }
        Ok(update)
    }

    /// Returns the record to commit for a job, with its earlier attempts from history, or `None` if
    /// nothing has changed.
    async fn changed_record(
        &self,
        mut job: JobRecord,
        sync_state: &mut SyncState,
    ) -> Result<Option<JobRecord>, ApiError> {
        match self.lookup.find_record(job.id).await? {
            None => {
                sync_state.unread_scripts.insert(job.id, 0);
            }
            Some(known) if !known.is_slurm_job() => {
                sync_state.id_conflicts.insert(job.id);
                return Ok(None);
            }
            Some(known) if !known.state.is_finished() => {}
            Some(known) if job.state.is_finished() && known.started_at == job.started_at => {
                return Ok(None);
            }
            // This is a different job: Slurm's ids wrap around after 67 million.
            Some(known) if known.user != job.user => {
                sync_state.unread_scripts.insert(job.id, 0);
            }
            Some(known) => {
                job.attempt = known.attempt;
                job.past_attempts = known.all_attempts();
            }
        }
        Ok(Some(job))
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::SchedulerMode;
    use anthill_protocol::rpc::request::JobAction;
    use anthill_scheduler::SlurmRequest;
    use anthill_test_support::futures::timed;

    use super::*;
    use crate::slurm::await_slurm_requests;
    use crate::slurm::commands::{OutputError, QUEUE_FIELDS, table};
    use crate::tests::LoneLeader;

    const JOB: &str = "12|9_3|RUNNING|u1|1000|solve|main|lab|n[1-2]|cpu=4,mem=8G,node=2|1-02:00:00|\
        2026-03-01T10:00:00|2026-03-01T10:00:05|2026-03-02T12:00:05|/home/u1|None|0|4|job.sh|OK||\
        N/A|N/A|N/A|N/A|*|";

    fn parse(text: &str) -> Result<Table, OutputError> {
        table(QUEUE_FIELDS.iter().map(|(name, _)| *name), text, "|")
    }

    /// Builds a queue of one job, with the given columns changed.
    fn queue(changes: &[(&str, &str)]) -> Table {
        let mut queue = parse(JOB).unwrap();
        for (column, value) in changes {
            let place = QUEUE_FIELDS.iter().position(|(name, _)| name == column).unwrap();
            queue.rows[0][place] = value.to_string();
        }
        queue
    }

    fn job(changes: &[(&str, &str)]) -> JobRecord {
        parse_jobs(queue(changes), &mut None).pop_first().unwrap().1.unwrap()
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
        let jobs = parse_queue(queue(&row), &tasks, &mut None);
        assert_eq!(Vec::from_iter(jobs.keys().map(|id| id.number())), [9, 12]);
        let task = jobs[&JobId::new(12)].as_ref().unwrap();
        assert_eq!((task.state, task.alias()), (JobState::Pending, Some(tasks[0].1)));
    }

    #[test]
    fn a_failing_sacct_is_awaited_for_an_hour() {
        let mut sync_state = SyncState::default();
        let start = Instant::now();
        let after = [0, 3599, 3600].map(|seconds| start + Duration::from_secs(seconds));
        assert_eq!(after.map(|now| sync_state.awaits_accounting(now)), [true, true, false]);
    }

    #[test]
    fn a_fuzzed_queue_is_read_or_refused() {
        let with_gpus = JOB.replace("RUNNING", "PENDING").replace("N/A", "gres/gpu:a:2");
        anthill_fuzz::fuzz_text(&[JOB, &JOB.replace("RUNNING", "FAILED"), &with_gpus], |text| {
            parse(text)
                .is_ok_and(|table| parse_jobs(table, &mut None).values().any(Option::is_some))
        });
    }

    /// Installs stand-ins for Slurm's commands, which note each call. `squeue` lists `jobs` jobs.
    async fn beside_slurm(jobs: u64) -> LoneLeader {
        let lone = LoneLeader::start().await;
        let rows = (1..=jobs).map(|id| JOB.replace("12|9_3", &format!("{id}|{id}")) + "\n");
        std::fs::write(lone.dir.path().join("rows"), String::from_iter(rows)).unwrap();
        let script = r#"#!/bin/sh
        cd "${0%/*}"
        echo "${0##*/}" >>calls
        if [ "${0##*/}" = squeue ]; then sed "s/|/${SQUEUE_FORMAT2##*:}/g" rows; fi"#;
        // A child process writes the scripts. If another test forked while this process had one
        // open for writing, it could not be executed.
        let install = r#"for name in squeue sinfo sacct scontrol scancel; do echo "$0" >$name; chmod +x $name; done"#;
        let mut shell = std::process::Command::new("sh");
        assert!(
            shell.args(["-c", install, script]).current_dir(&lone.dir).status().unwrap().success()
        );
        lone.leading(lone.bridge.consensus.commit(Event::Scheduling(SchedulerMode::Slurm)))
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
            let mut slurm_mirror = SlurmMirror::default();
            slurm_mirror.complete_at = Some(Timestamp::now() - SignedDuration::from_secs(seconds));
            let update = lone
                .bridge
                .slurm_sync
                .poll_slurm(&slurm_mirror, &mut SyncState::default())
                .await
                .unwrap();
            assert_eq!(
                (calls_of(&lone, "sacct"), update.complete_at.is_some()),
                (calls, calls == 1)
            );
        }
    }

    #[tokio::test]
    async fn a_round_passes_on_100_requests_and_marks_only_those_as_done() {
        for count in [100, 101] {
            let lone = beside_slurm(0).await;
            let request = |index| {
                (Revision { epoch: 0, index }, SlurmRequest::Act("1".into(), JobAction::Cancel))
            };
            let mut slurm_mirror = SlurmMirror::default();
            slurm_mirror.requests.extend((1..=count).map(request));
            let update = lone
                .bridge
                .slurm_sync
                .poll_slurm(&slurm_mirror, &mut SyncState::default())
                .await
                .unwrap();
            assert_eq!((calls_of(&lone, "scancel"), update.done.index), (100, 100));
        }
    }

    #[tokio::test]
    async fn a_log_entry_has_500_of_slurms_jobs_and_a_round_reads_20_scripts() {
        for (jobs, expected_entries, unread) in
            [(20, 1, 0), (21, 1, 1), (500, 1, 480), (501, 2, 481)]
        {
            let lone = beside_slurm(jobs).await;
            let sync = &lone.bridge.slurm_sync;
            let before = lone.applied().index;
            let mut sync_state = SyncState::default();
            assert!(
                lone.leading(sync.slurm_round(sync.slurm_mirror().unwrap(), &mut sync_state)).await
            );
            assert_eq!(sync.consensus.scheduler().jobs().len() as u64, jobs);
            assert_eq!(lone.applied().index - before, expected_entries);
            assert_eq!(
                (calls_of(&lone, "scontrol"), sync_state.unread_scripts.len()),
                (20, unread)
            );
        }
    }

    #[tokio::test]
    async fn a_script_that_cannot_be_fetched_is_tried_in_3_rounds() {
        let lone = beside_slurm(0).await;
        let scontrol = lone.dir.path().join("scontrol");
        let moved = lone.dir.path().join("moved");
        let sync = &lone.bridge.slurm_sync;
        let mut unread = BTreeMap::from([(JobId::new(1), 0)]);
        std::fs::rename(&scontrol, &moved).unwrap();
        for left in [1, 1, 0] {
            sync.fetch_scripts(&mut unread).await;
            assert_eq!(unread.len(), left);
        }
        unread.insert(JobId::new(2), 0);
        sync.fetch_scripts(&mut unread).await;
        std::fs::rename(&moved, &scontrol).unwrap();
        sync.fetch_scripts(&mut unread).await;
        assert_eq!((calls_of(&lone, "scontrol"), unread.len()), (1, 0));
    }

    #[tokio::test]
    async fn an_untried_script_is_fetched_before_newer_jobs_are_tried_again() {
        let lone = beside_slurm(0).await;
        let mut unread =
            BTreeMap::from_iter((1..=21).map(|id| (JobId::new(id), u32::from(id > 1))));
        lone.bridge.slurm_sync.fetch_scripts(&mut unread).await;
        assert_eq!(unread, BTreeMap::from([(JobId::new(2), 1)]));
    }

    #[tokio::test]
    async fn a_user_waits_15_s_for_slurm_to_take_a_request() {
        let lone = beside_slurm(0).await;
        let done = lone.applied();
        let pending = Revision { index: done.index + 1, ..done };
        tokio::time::pause();
        assert!(matches!(
            timed(await_slurm_requests(&lone.bridge.consensus, done)).await,
            (Ok(()), 0)
        ));
        assert!(matches!(
            timed(await_slurm_requests(&lone.bridge.consensus, pending)).await,
            (Err(ApiError::Unavailable(_)), 150)
        ));
    }
}
