//! Takes in finished jobs from another system's archive. Each gets an id from the queue, and goes
//! straight to history.

use anthill_protocol::import::{Imported, ImportedJob};
use anthill_protocol::job::{JobRecord, MAX_NAME_BYTES, Outcome, Share, Usage};
use anthill_protocol::request::Refusal;
use anthill_protocol::resources::Resources;
use anthill_protocol::{JobId, RandomId, Revision, User, codec};
use anthill_scheduler::Event;
use ring::digest;

use crate::state::Decision;
use crate::{Bridge, Caller};

/// What leaves room in the journal's largest record.
const MAX_BYTES: usize = 15 << 20;
const MAX_NODES: usize = 20_000;

fn record(id: JobId, revision: Revision, job: &ImportedJob) -> JobRecord {
    let all_cpus: f64 = job.nodes.iter().map(|(_, cpus)| f64::from(*cpus)).sum();
    let shares = job.nodes.iter().map(|(node, cpus)| {
        let usage = Usage {
            cpu_seconds: job
                .usage
                .cpu_seconds
                .map(|all| all * f64::from(*cpus) / all_cpus.max(1.0)),
            ..job.usage
        };
        let outcome =
            Outcome { reason: None, usage, ..Outcome::unmeasured(job.state, "", job.ended_at) };
        Share {
            node: node.clone(),
            tasks: 1,
            cpus: *cpus,
            memory_bytes: job.memory_bytes,
            outcome: Some(outcome.into()),
        }
    });
    let resources = Resources {
        nodes: Some(job.nodes.len() as u32),
        memory_bytes: job.memory_bytes,
        gpus: job.gpus,
        time_seconds: job.time_seconds,
        exclusive: job.is_exclusive,
        partition: job.partition.clone(),
        account: job.account.clone(),
        ..Resources::default()
    };
    JobRecord {
        id,
        revision,
        name: job.name[..job.name.floor_char_boundary(MAX_NAME_BYTES)].into(),
        // An archive has no uids.
        user: User { name: job.user.clone(), uid: u32::MAX },
        resources: resources.into(),
        command: String::new(),
        folder: String::new(),
        output: None,
        state: job.state,
        attempt: 1,
        shares: shares.collect(),
        cpus_per_task: job.nodes.iter().map(|(_, cpus)| *cpus).min().unwrap_or(0),
        array: None,
        containment: None,
        exit_code: None,
        reason: None,
        submitted_at: job.submitted_at.unwrap_or(job.started_at),
        started_at: Some(job.started_at),
        ended_at: Some(job.ended_at),
        suspended_ms: 0,
        usage: job.usage,
        events: Vec::new(),
        earlier: Vec::new(),
        origin: Some(job.origin.clone().into()),
    }
}

impl Bridge {
    /// The job of ours, or the task of an array, that this is an export of.
    async fn exported_from_here(&self, caller: &Caller, job: &ImportedJob) -> Option<JobId> {
        let number = job.origin.job;
        let ids = [number.to_string(), format!("{}_{}", number / 1_000_000, number % 1_000_000)];
        for id in ids.iter().filter_map(|id| id.parse().ok()) {
            if let Ok(ours) = self.record(caller, id).await
                && (&ours.user.name, &ours.name, &ours.origin) == (&job.user, &job.name, &None)
                && ours.started_at.is_some_and(|at| at.as_second() == job.started_at.as_second())
            {
                return Some(id);
            }
        }
        None
    }

    pub(crate) async fn import(
        &self,
        caller: &Caller,
        job: ImportedJob,
    ) -> Result<Imported, Refusal> {
        self.require_administration(caller)?;
        let names = [&job.user, &job.account, &job.partition, &job.origin.cluster];
        let is_sound = job.state.is_finished()
            && job.started_at <= job.ended_at
            && (1..=MAX_NODES).contains(&job.nodes.len())
            && names.iter().all(|name| name.len() <= MAX_NAME_BYTES)
            && codec::encode(&job).len() <= MAX_BYTES;
        if !is_sound {
            return Err(Refusal::Invalid(format!(
                "an imported job must have ended, on up to {MAX_NODES} nodes, with names of up to {MAX_NAME_BYTES} bytes and {MAX_BYTES} in all"
            )));
        }
        if let Some(id) = self.history.imported(job.origin.clone(), job.started_at).await? {
            return Ok(Imported { id, is_new: false });
        }
        if let Some(id) = self.exported_from_here(caller, &job).await {
            return Ok(Imported { id, is_new: false });
        }
        // Another collector may have taken it a moment ago, and the queue then gives the same id.
        let key = codec::encode(&(&job.origin.cluster, job.origin.job, job.started_at));
        let hash = digest::digest(&digest::SHA256, &key);
        let request = RandomId(hash.as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes));
        let action = caller
            .action(request, format!("imported job {} of {}", job.origin.job, job.origin.cluster));
        let decided =
            self.decisions.decide(Decision::Queue(Event::Number(request)), Some(action)).await?;
        let id = decided.job.ok_or_else(|| Refusal::Invalid("the queue gave no id".into()))?;
        match self
            .history
            .keep_import(record(id, decided.revision, &job), job.script, job.recording)
            .await
        {
            true => Ok(Imported { id, is_new: true }),
            false => Err(Refusal::Unavailable("too few collectors could store the job".into())),
        }
    }
}
