//! Job blobs: the potentially large data stored with a job's record. These are its script, its
//! attempt profiles, checkpoints of its steps, its summary, and an imported job's metrics.

use anthill_protocol::api::import::ImportedMetrics;
use anthill_protocol::api::steps::JobSteps;
use anthill_protocol::job::attempt_profile::AttemptProfile;
use anthill_protocol::job::record::Origin;
use anthill_protocol::job::steps::StepLog;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::{AttemptId, JobId, Name};
use anthill_transport::blocking::run_blocking;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::Records;
use crate::error::Result;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::entry::{BlobKind, EXPIRED_RANK, JobBlob, JournalEntry};

/// A longer script is truncated to this size.
const MAX_STORED_SCRIPT_BYTES: usize = 256 << 10;

/// A script as it is stored and shown, truncated if it is too long.
pub fn truncated_script(script: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&script[..script.len().min(MAX_STORED_SCRIPT_BYTES)]);
    format!("{shown}{}", if script.len() > MAX_STORED_SCRIPT_BYTES { "…" } else { "" })
}

impl Records {
    /// Reads and decodes a job's blobs of the given kinds. With `asks_peers`, missing ones are
    /// fetched from reachable collectors.
    pub(crate) async fn blobs<T>(
        &self,
        job: JobId,
        kinds: Vec<BlobKind>,
        asks_peers: bool,
    ) -> Result<Vec<(BlobKind, T)>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let wanted = kinds.clone();
        let mut blobs = self.store.blocking(move |store| store.journal.blobs(job, &kinds)).await?;
        for peer in self.mesh.reachable() {
            if asks_peers && blobs.len() < wanted.len() {
                let missing =
                    wanted.iter().filter(|kind| blobs.iter().all(|blob| blob.kind != **kind));
                let call = PeerCall::JobBlobs(job, missing.cloned().collect());
                blobs.extend(
                    self.replicas.call_peer::<Vec<JobBlob>>(&peer, &call).await.unwrap_or_default(),
                );
            }
        }
        let read = |blob: JobBlob| blob.content().map(|content| (blob.kind, content));
        Ok(run_blocking(move || blobs.into_iter().filter_map(read).collect()).await)
    }

    pub async fn store_script(&self, job: JobId, script: &[u8]) -> Result<()> {
        let entry = JobBlob::entry(job, BlobKind::Script, 0, &truncated_script(script));
        self.store.blocking(|store| store.journal.merge(vec![entry])).await
    }

    pub async fn script(&self, job: JobId) -> Result<Option<String>> {
        Ok(self
            .blobs(job.submission(), vec![BlobKind::Script], true)
            .await?
            .pop()
            .map(|(_, text)| text))
    }

    /// Stores and replicates attempt profiles. Returns whether they are now safe.
    pub async fn store_attempt_profiles(
        &self,
        node: &Name,
        attempt_profiles: Vec<(AttemptId, Box<AttemptProfile>)>,
    ) -> bool {
        let entry = |(attempt, attempt_profile): &(AttemptId, _)| {
            JobBlob::entry(
                attempt.job,
                BlobKind::AttemptProfile(attempt.number, node.clone()),
                0,
                attempt_profile,
            )
        };
        attempt_profiles.is_empty()
            || self.replicate(attempt_profiles.iter().map(entry).collect()).await
    }

    /// The attempt profiles from those of the job's first `nodes` nodes on which it has ended.
    pub async fn attempt_profiles(
        &self,
        job: &JobRecord,
        nodes: usize,
    ) -> Result<Vec<(Name, AttemptProfile)>> {
        let shares = job.shares.iter().take(nodes);
        let left = shares
            .filter(|share| share.outcome.as_ref().is_some_and(|end| end.has_attempt_profile));
        let kinds = left.map(|share| BlobKind::AttemptProfile(job.attempt, share.node.clone()));
        let found = self.blobs(job.id, kinds.collect(), true).await?.into_iter();
        let named = found.filter_map(|(kind, attempt_profile)| match kind {
            BlobKind::AttemptProfile(_, node) => Some((node, attempt_profile)),
            _ => None,
        });
        Ok(named.collect())
    }

    /// Stores and replicates a running attempt's steps so far. Returns whether they are now safe.
    pub async fn store_step_checkpoint(&self, attempt: AttemptId, steps: &StepLog) -> bool {
        let kind = BlobKind::Steps(attempt.number);
        let rank = steps.progress().min(EXPIRED_RANK - 1);
        // Release 0.1 cannot decode the blob's kind.
        self.replicas.are_all_upgraded()
            && self.replicate(vec![JobBlob::entry(attempt.job, kind, rank, steps)]).await
    }

    /// The steps that the job's first node last sent, for when that node is lost or does not answer.
    /// `others` has the attempt profiles of the job's other nodes.
    pub async fn checkpointed_steps(
        &self,
        job: &JobRecord,
        others: &[(Name, AttemptProfile)],
    ) -> Result<Option<JobSteps>> {
        let mut found = self.blobs(job.id, vec![BlobKind::Steps(job.attempt)], true).await?;
        let Some((first, (_, steps))) = job.shares.first().zip(found.pop()) else {
            return Ok(None);
        };
        if first.outcome.is_some() {
            return Ok(JobSteps::from_checkpoint(job, steps, others));
        }
        // The node may yet return, so its running steps have not failed.
        let mut profiles =
            vec![(first.node.clone(), AttemptProfile { steps, ..Default::default() })];
        profiles.extend(others.iter().filter(|(node, _)| *node != first.node).cloned());
        Ok(JobSteps::combine(job, &profiles).map(|mut sent| {
            for step in sent.steps.iter_mut().filter(|step| !step.state.is_finished()) {
                step.state = JobState::Unreachable;
            }
            JobSteps { are_missing: true, ..sent }
        }))
    }

    pub async fn imported(&self, jobs: Vec<(Origin, Timestamp)>) -> Result<Vec<Option<JobId>>> {
        self.store
            .blocking(move |store| {
                jobs.iter().map(|(origin, start)| store.catalog.imported(origin, *start)).collect()
            })
            .await
    }

    /// Stores and replicates imported jobs with their scripts and metrics. Returns whether they are
    /// now safe.
    pub async fn store_imports(
        &self,
        jobs: Vec<(JobRecord, Option<String>, ImportedMetrics)>,
    ) -> bool {
        let entries = run_blocking(move || {
            let each = jobs.into_iter().flat_map(|(job, script, imported_metrics)| {
                let script = script.map(|text| truncated_script(text.as_bytes()));
                let script = script.map(|text| JobBlob::entry(job.id, BlobKind::Script, 0, &text));
                let imported_metrics = (!imported_metrics.0.is_empty())
                    .then(|| JobBlob::entry(job.id, BlobKind::Recording, 0, &imported_metrics));
                imported_metrics.into_iter().chain([JournalEntry::Job(job.into())]).chain(script)
            });
            each.collect()
        });
        self.replicate(entries.await).await
    }

    pub(crate) async fn imported_metrics(&self, job: JobId) -> Result<ImportedMetrics> {
        let mut found = self.blobs(job, vec![BlobKind::Recording], true).await?;
        Ok(found.pop().map(|(_, imported_metrics)| imported_metrics).unwrap_or_default())
    }
}
