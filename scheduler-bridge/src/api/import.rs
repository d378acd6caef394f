//! Imports finished jobs from another system's archive. Each gets an id from the scheduler and is
//! written straight to history.

use std::collections::BTreeMap;

use anthill_consensus::state::Command;
use anthill_protocol::api::import::{ImportOutcome, ImportedJob, MAX_BATCH, MAX_IMPORTED_NODES};
use anthill_protocol::encoding::codec;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, MAX_NAME_BYTES, NodeShare, Outcome, Usage};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, RandomId, Revision, User};
use anthill_scheduler::Event;
use ring::digest;

use super::Api;
use crate::auth::caller::Caller;

/// The size limit of a batch, which keeps it below the journal's largest record.
const MAX_BATCH_BYTES: usize = 15 << 20;

fn imported_record(id: JobId, revision: Revision, job: &ImportedJob, uid: u32) -> JobRecord {
    let all_cpus: f64 = job.nodes.iter().map(|(_, cpus)| f64::from(*cpus)).sum();
    let shares = job.nodes.iter().map(|(node, cpus)| {
        let part = |all: f64| all * f64::from(*cpus) / all_cpus.max(1.0);
        let usage = Usage {
            cpu_seconds: job.usage.cpu_seconds.map(part),
            energy_joules: job.usage.energy_joules.map(part),
            ..job.usage
        };
        let outcome =
            Outcome { reason: None, usage, ..Outcome::unmeasured(job.state, "", job.ended_at) };
        NodeShare {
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
    let user = User { name: job.user.clone(), uid };
    let submitted_at = job.submitted_at.unwrap_or(job.started_at);
    JobRecord {
        revision,
        name: job.name[..job.name.floor_char_boundary(MAX_NAME_BYTES)].into(),
        state: job.state,
        attempt: 1,
        shares: shares.collect(),
        cpus_per_task: job.nodes.iter().map(|(_, cpus)| *cpus).min().unwrap_or(0),
        exit_code: job.exit_code,
        started_at: Some(job.started_at),
        ended_at: Some(job.ended_at),
        suspended_ms: job.suspended_seconds.min(u32::MAX.into()) as i64 * 1000,
        usage: job.usage,
        origin: Some(job.origin.clone().into()),
        ..JobRecord::new(id, user, resources.into(), submitted_at)
    }
}

fn is_valid(job: &ImportedJob) -> bool {
    let names = [&job.user, &job.account, &job.partition, &job.origin.cluster];
    job.state.is_finished()
        && job.started_at <= job.ended_at
        && (1..=MAX_IMPORTED_NODES).contains(&job.nodes.len())
        && names.iter().all(|name| name.len() <= MAX_NAME_BYTES)
}

fn is_sound_batch(jobs: &[ImportedJob]) -> bool {
    jobs.iter().all(is_valid)
        && jobs.len() <= MAX_BATCH
        && codec::encode(&jobs).len() <= MAX_BATCH_BYTES
}

impl Api {
    /// If the job was exported from this cluster, returns the id of the original job or array task.
    async fn exported_from_here(&self, job: &ImportedJob) -> Result<Option<JobId>, ApiError> {
        let number = job.origin.job;
        let ids = [number.to_string(), format!("{}_{}", number / 1_000_000, number % 1_000_000)];
        let mut ids: Vec<JobId> = ids.iter().filter_map(|id| id.parse().ok()).collect();
        self.lookup.resolve_aliases(&mut ids).await?;
        for id in ids {
            if let Some(ours) = self.consensus.record(id).or(self.history.job(id).await?)
                && (&ours.user.name, &ours.name, &ours.origin) == (&job.user, &job.name, &None)
                && (ours.past_attempts.iter().map(|run| run.started_at).chain(ours.started_at))
                    .any(|at| at.as_second() == job.started_at.as_second())
            {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    pub(crate) async fn import(
        &self,
        caller: &Caller,
        jobs: Vec<ImportedJob>,
    ) -> Result<Vec<ImportOutcome>, ApiError> {
        if !is_sound_batch(&jobs) {
            return Err(ApiError::Invalid(format!(
                "an imported job must have ended, on up to {MAX_IMPORTED_NODES} nodes, with names of up to {MAX_NAME_BYTES} bytes and {MAX_BATCH_BYTES} in all"
            )));
        }
        let key = |job: &ImportedJob| (job.origin.cluster.clone(), job.origin.job, job.started_at);
        let origins = jobs.iter().map(|job| (job.origin.clone(), job.started_at)).collect();
        let mut ids = BTreeMap::new();
        let mut new = Vec::new();
        let keys = Vec::from_iter(jobs.iter().map(key));
        for (job, known) in jobs.into_iter().zip(self.history.imported(origins).await?) {
            let known = if known.is_some() { known } else { self.exported_from_here(&job).await? };
            let is_first = ids
                .insert(key(&job), known.map(|id| ImportOutcome { id, is_new: false }))
                .is_none();
            if is_first && known.is_none() {
                new.push(job);
            }
        }
        let mut uids = BTreeMap::new();
        for job in &new {
            if !uids.contains_key(&job.user) {
                uids.insert(job.user.clone(), self.history.uid_for_import(&job.user).await?);
            }
        }
        if let Some(ImportedJob { origin, .. }) = new.first() {
            // Derive the request id from the jobs, so that they get the same ids if another
            // collector has just imported them.
            let hash = digest::digest(
                &digest::SHA256,
                &codec::encode(&Vec::from_iter(new.iter().map(key))),
            );
            let request =
                RandomId(hash.as_ref().first_chunk().copied().map_or(0, u64::from_le_bytes));
            let more =
                if new.len() > 1 { format!(" and {} more", new.len() - 1) } else { String::new() };
            let action = caller.admin_action(
                request,
                format!("imported job {} of {}{more}", origin.job, origin.cluster),
            );
            let numbers = Command::Queue(Event::AllocateIds(request, new.len() as u32));
            let applied = self.consensus.propose(numbers, Some(action)).await?;
            let first = applied
                .job
                .ok_or_else(|| ApiError::Invalid("the queue did not assign a job id".into()))?;
            let records = (first.number()..).map(JobId::new).zip(new).map(|(id, job)| {
                ids.insert(key(&job), Some(ImportOutcome { id, is_new: true }));
                (
                    imported_record(id, applied.revision, &job, uids[&job.user]),
                    job.script,
                    job.recording,
                )
            });
            if !self.history.store_imports(records.collect()).await {
                return Err(ApiError::Unavailable("too few collectors could store the job".into()));
            }
        }
        // A job that appears twice in the batch is reported as new only once.
        let answers = keys.iter().filter_map(|key| {
            let known = ids.get_mut(key)?.as_mut()?;
            Some(std::mem::replace(known, ImportOutcome { is_new: false, ..*known }))
        });
        Ok(answers.collect())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::api::import::ImportedMetrics;
    use anthill_protocol::job::JobState;
    use anthill_protocol::job::record::Origin;
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn an_import_may_have_15_mib() {
        let padded = |bytes| {
            vec![ImportedJob {
                origin: Origin { cluster: "old".into(), sub_cluster: None, job: 1 },
                name: "solve".into(),
                user: "u1".into(),
                account: String::new(),
                partition: String::new(),
                state: JobState::Completed,
                exit_code: None,
                suspended_seconds: 0,
                submitted_at: None,
                started_at: Timestamp::UNIX_EPOCH,
                ended_at: Timestamp::UNIX_EPOCH,
                nodes: vec![("n1".parse().unwrap(), 1)],
                is_exclusive: false,
                gpus: 0,
                memory_bytes: None,
                time_seconds: None,
                usage: Usage::default(),
                script: Some("x".repeat(bytes)),
                recording: ImportedMetrics::default(),
            }]
        };
        let overhead = codec::encode(&padded(1 << 20)).len() - (1 << 20);
        let is_taken = |bytes: usize| is_sound_batch(&padded(bytes - overhead));
        assert_eq!([15 << 20, (15 << 20) + 1].map(is_taken), [true, false]);
    }
}
