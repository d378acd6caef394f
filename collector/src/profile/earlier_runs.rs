//! Finds the same user's earlier runs of a job, to tell how long it usually takes.

use anthill_plugins::UsualRun;
use anthill_protocol::job::{JobRecord, JobState, program_name};
use anthill_protocol::{JobId, User};
use jiff::Timestamp;

use super::Profiles;
use crate::error::Result;
use crate::storage::job_index::{IndexedJob, IndexedJobs};

/// The most jobs that are searched for earlier runs, going back from the job itself. The search
/// must be short, because findings are computed each time that a job is viewed.
const MAX_SEARCHED_JOBS: usize = 200_000;
/// The most runs of the same name and size whose records are read.
const MAX_CANDIDATES: usize = 30;
const MAX_RUNS: usize = 10;
/// The job must have taken this many times as long as some candidate run before any candidate's
/// record is read.
const MIN_SLOWDOWN: f64 = 1.25;
/// The job names that scripts without a file are given. Such a name says nothing about what the job
/// runs.
const ANONYMOUS_SCRIPTS: [&str; 4] = ["job", "wrap", "sbatch", "stdin"];

/// The completed jobs with the same owner, name and size that had ended when `job` started, newest
/// first, each with its run time.
fn candidates(index: &IndexedJobs, job: &JobRecord) -> Option<Vec<(JobId, f64)>> {
    let started_ms = job.started_at?.as_millisecond();
    let user = index.names.find(&job.user.name)?;
    let name = index.names.find(&job.name)?;
    let cpus: u64 = job.shares.iter().map(|share| u64::from(share.cpus)).sum();
    let run_seconds = |entry: &IndexedJob| {
        let is_same_job = (entry.user, entry.name) == (user, name)
            && entry.state == JobState::Completed
            && entry.is_imported == job.origin.is_some()
            && User::uid_matches(job.user.uid, index.owner_uid(entry));
        let part = entry.parts.first().filter(|_| is_same_job)?;
        // This comparison also leaves out requeued jobs, which have more parts than nodes. Their
        // run times would mislead, since a last attempt may have done only the remaining work.
        let is_same_size = entry.parts.len() == job.shares.len()
            && entry.parts.iter().map(|part| u64::from(part.cpus)).sum::<u64>() == cpus
            && entry.gpus == job.resources.gpus;
        (is_same_size && part.end_ms <= started_ms)
            .then(|| (part.end_ms - part.start_ms - part.suspended_ms) as f64 / 1000.0)
    };
    let earlier = index.jobs.range(..job.id).rev().take(MAX_SEARCHED_JOBS);
    // The tasks of one array do different work, so a task is compared only with tasks of the same
    // index.
    let alike = earlier.filter(|(id, _)| id.index() == job.id.index());
    let runs = alike.filter_map(|(&id, entry)| Some((id, run_seconds(entry)?)));
    Some(runs.take(MAX_CANDIDATES).collect())
}

/// Whether the job is only named after its command or script, as `python` or `run.sh` is.
fn has_default_name(job: &JobRecord) -> bool {
    let first_word = job.command.split(' ').next().unwrap_or_default().trim_matches('\'');
    job.name == program_name(first_word) || ANONYMOUS_SCRIPTS.contains(&&*job.name)
}

struct EarlierRun {
    record: JobRecord,
    seconds: f64,
    is_same_command: bool,
}

impl Profiles {
    async fn earlier_runs(&self, job: &JobRecord) -> Result<Vec<EarlierRun>> {
        let elapsed = job.elapsed_seconds(Timestamp::now()).unwrap_or(0.0);
        let wanted = job.clone();
        let found = self.store.blocking(move |store| -> Result<_> {
            let index = store.journal.job_index.read_if_loaded();
            let found = index.and_then(|index| candidates(&index, &wanted)).unwrap_or_default();
            let may_be_slow = found.iter().any(|(_, seconds)| elapsed >= MIN_SLOWDOWN * seconds);
            let mut records = Vec::new();
            for (id, seconds) in found.into_iter().filter(|_| may_be_slow) {
                records.extend(store.job(id)?.map(|record| (record, seconds)));
            }
            Ok(records)
        });
        let found = found.await?;
        let is_anonymous = !found.is_empty() && ANONYMOUS_SCRIPTS.contains(&&*job.name);
        let script = if is_anonymous { self.records.script(job.id).await? } else { None };
        let mut runs = Vec::new();
        for (record, seconds) in found {
            let is_same_command = record.command == job.command
                && record.dir == job.dir
                && (!is_anonymous
                    || script.is_some() && self.records.script(record.id).await? == script);
            let is_comparable = record.cpus_per_task == job.cpus_per_task
                && record.resources.cpus.is_some() == job.resources.cpus.is_some()
                && (is_same_command || !has_default_name(job));
            if is_comparable {
                runs.push(EarlierRun { record, seconds, is_same_command });
            }
        }
        // Runs of exactly the same command compare best, so use only those if there are at least
        // two.
        if runs.iter().filter(|run| run.is_same_command).count() > 1 {
            runs.retain(|run| run.is_same_command);
        }
        runs.truncate(MAX_RUNS);
        Ok(runs)
    }

    /// Describes the job's earlier runs, and gives the record of the median one. Returns `None` if
    /// there are none, or if the job has not taken clearly longer than that one.
    pub(crate) async fn usual_run(&self, job: &JobRecord) -> Result<Option<(UsualRun, JobRecord)>> {
        if job.id.is_reservation() {
            return Ok(None);
        }
        let mut runs = self.earlier_runs(job).await?;
        runs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        let elapsed = job.elapsed_seconds(Timestamp::now()).unwrap_or(0.0);
        let median = runs.get(runs.len() / 2).filter(|run| elapsed >= MIN_SLOWDOWN * run.seconds);
        Ok(median.map(|median| {
            let usual = UsualRun {
                runs: runs.len(),
                job: median.record.id,
                seconds: median.seconds,
                high_seconds: runs[runs.len() * 3 / 4].seconds,
                is_same_command: runs.iter().all(|run| run.is_same_command),
                growth: None,
            };
            (usual, median.record.clone())
        }))
    }
}
