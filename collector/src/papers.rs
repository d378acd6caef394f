//! What is kept of a job besides its record, and may be large: its script, its keepers' dossiers,
//! its summary, and an imported job's recording.

use anthill_protocol::blocking::off_thread;
use anthill_protocol::dossier::Dossier;
use anthill_protocol::import::{Origin, Recording};
use anthill_protocol::job::JobRecord;
use anthill_protocol::{AttemptId, JobId, Name, codec};
use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::calls::Call;
use crate::journal::Entry;
use crate::{History, Result};

/// Of a longer script, only the start is kept.
const MAX_SCRIPT_BYTES: usize = 256 << 10;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Topic {
    Script,
    Summary,
    Recording,
    /// Of this attempt, on this node.
    Dossier(u32, Name),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Paper {
    pub(crate) job: JobId,
    pub(crate) topic: Topic,
    /// Of two papers on one topic, the higher counts.
    pub(crate) rank: u64,
    /// MessagePack in a zstd frame.
    body: Bytes,
}

impl Paper {
    pub(crate) fn entry(job: JobId, topic: Topic, rank: u64, content: &impl Serialize) -> Entry {
        let body =
            zstd::bulk::compress(&codec::encode(content), 3).expect("memory takes any write");
        Entry::Paper(Self { job, topic, rank, body: body.into() })
    }

    fn content<T: DeserializeOwned>(&self) -> Option<T> {
        codec::decode(&zstd::decode_all(&self.body[..]).ok()?).ok()
    }
}

/// As much of a script as is kept and shown.
pub fn shown_script(script: &[u8]) -> String {
    let shown = String::from_utf8_lossy(&script[..script.len().min(MAX_SCRIPT_BYTES)]);
    format!("{shown}{}", if script.len() > MAX_SCRIPT_BYTES { "…" } else { "" })
}

impl History {
    /// Those of the papers that we have, or with `asks_peers`, that any collector in reach has.
    pub(crate) async fn papers<T>(
        &self,
        job: JobId,
        topics: Vec<Topic>,
        asks_peers: bool,
    ) -> Result<Vec<(Topic, T)>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let wanted = topics.clone();
        let mut papers = self.with_store(move |store| store.journal.papers(job, &topics)).await?;
        for peer in self.mesh.reachable().into_iter().filter(|_| asks_peers) {
            if papers.len() < wanted.len() {
                let missing =
                    wanted.iter().filter(|topic| papers.iter().all(|paper| paper.topic != **topic));
                let call = Call::Papers(job, missing.cloned().collect());
                papers.extend(self.ask::<Vec<Paper>>(&peer, &call).await.unwrap_or_default());
            }
        }
        let read = |paper: Paper| paper.content().map(|content| (paper.topic, content));
        Ok(off_thread(move || papers.into_iter().filter_map(read).collect()).await)
    }

    pub async fn keep_script(&self, job: JobId, script: &[u8]) -> Result<()> {
        let entry = Paper::entry(job, Topic::Script, 0, &shown_script(script));
        self.with_store(|store| store.journal.merge(vec![entry])).await
    }

    pub async fn script(&self, job: JobId) -> Result<Option<String>> {
        Ok(self
            .papers(job.submission(), vec![Topic::Script], true)
            .await?
            .pop()
            .map(|(_, text)| text))
    }

    /// Returns whether they are now safe.
    pub async fn keep_dossiers(
        &self,
        node: &Name,
        dossiers: Vec<(AttemptId, Box<Dossier>)>,
    ) -> bool {
        let entry = |(attempt, dossier): &(AttemptId, _)| {
            Paper::entry(attempt.job, Topic::Dossier(attempt.number, node.clone()), 0, dossier)
        };
        dossiers.is_empty() || self.spread(dossiers.iter().map(entry).collect()).await
    }

    /// From those of the job's first so many nodes on which it has ended.
    pub async fn dossiers(&self, job: &JobRecord, nodes: usize) -> Result<Vec<(Name, Dossier)>> {
        let shares = job.shares.iter().take(nodes);
        let left = shares.filter(|share| share.outcome.as_ref().is_some_and(|end| end.has_dossier));
        let topics = left.map(|share| Topic::Dossier(job.attempt, share.node.clone()));
        let found = self.papers(job.id, topics.collect(), true).await?.into_iter();
        let named = found.filter_map(|(topic, dossier)| match topic {
            Topic::Dossier(_, node) => Some((node, dossier)),
            _ => None,
        });
        Ok(named.collect())
    }

    pub async fn imported(&self, jobs: Vec<(Origin, Timestamp)>) -> Result<Vec<Option<JobId>>> {
        self.with_store(move |store| {
            jobs.iter().map(|(origin, start)| store.catalog.imported(origin, *start)).collect()
        })
        .await
    }

    /// Each with its script. Returns whether they are now safe.
    pub async fn keep_imports(&self, jobs: Vec<(JobRecord, Option<String>, Recording)>) -> bool {
        let entries = off_thread(move || {
            let each = jobs.into_iter().flat_map(|(job, script, recording)| {
                let script = script.map(|text| shown_script(text.as_bytes()));
                let script = script.map(|text| Paper::entry(job.id, Topic::Script, 0, &text));
                let recording = (!recording.0.is_empty())
                    .then(|| Paper::entry(job.id, Topic::Recording, 0, &recording));
                recording.into_iter().chain([Entry::Job(job.into())]).chain(script)
            });
            each.collect()
        });
        self.spread(entries.await).await
    }

    pub(crate) async fn recording(&self, job: JobId) -> Result<Recording> {
        let mut found = self.papers(job, vec![Topic::Recording], true).await?;
        Ok(found.pop().map(|(_, recording)| recording).unwrap_or_default())
    }
}
