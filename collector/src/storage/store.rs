//! One collector's local copy of history. Its methods block on the disk, so async code calls them
//! through [`Store::blocking`].

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::disk;
use anthill_protocol::job::JobRecord;
use anthill_protocol::{AttemptId, JobId};
use anthill_transport::blocking::run_blocking;

use super::cache_files::CacheFiles;
use super::catalog::Catalog;
use super::checkpoints::{CheckpointHeader, Checkpoints};
use super::decoded_block::BlockCache;
use super::disk_guard::DiskGuard;
use super::entry::{BlobKind, JournalEntry};
use super::journal::Journal;
use super::latest::LatestSamples;
use super::overviews::Overviews;
use super::remote_write_queue::RemoteWriteQueues;
use super::samples::SampleStore;
use super::segment::Resolution;
use super::watermarks::RetentionWatermarks;
use crate::error::Result;

/// A file that exists once every collector has been seen with a release that stores stacks.
const ALL_STORE_STACKS: &str = "all-store-stacks";

pub struct Store {
    pub(crate) dir: PathBuf,
    pub(crate) catalog: Catalog,
    pub(crate) journal: Journal,
    pub(crate) samples: SampleStore,
    pub(crate) overviews: Overviews,
    pub(crate) block_cache: BlockCache,
    pub(crate) checkpoints: Checkpoints,
    pub(crate) partial_summaries: CacheFiles,
    pub(crate) premerged_stacks: CacheFiles,
    /// Whether the checkpoints alone fill the room for stacks, as of the last pass of expiry.
    pub(crate) are_checkpoints_full: AtomicBool,
    /// The stacks cannot be over their limit until the journal is larger than this.
    pub(crate) count_stacks_at_bytes: AtomicU64,
    /// The limit on the stacks for which `count_stacks_at_bytes` was worked out.
    pub(crate) stack_limit_bytes: AtomicU64,
    have_all_stored_stacks: AtomicBool,
    pub(crate) latest: LatestSamples,
    pub(crate) remote_write_queues: RemoteWriteQueues,
    pub(crate) watermarks: RetentionWatermarks,
    pub(crate) disk_guard: Arc<DiskGuard>,
}

impl Store {
    /// Opens the history in `dir`, and brings the catalog up to date with the files.
    pub fn open(dir: &Path) -> Result<Self> {
        disk::create_dir(dir, 0o700)?;
        disk::ensure_format(dir)?;
        let catalog = Catalog::open(&dir.join("sled"))?;
        let disk_guard = Arc::new(DiskGuard::new(dir));
        let journal = Journal::open(dir.join("journal"), catalog.clone(), disk_guard.clone())?;
        let samples = SampleStore::open(dir, &catalog, disk_guard.clone())?;
        let are_all_upgraded = dir.join(ALL_STORE_STACKS).exists();
        if are_all_upgraded {
            // Write the format again at each start. Admins are told to delete a damaged `format`
            // file, and a new one begins at the first format.
            disk::raise_format(dir)?;
        }
        samples.may_store_decimals.store(are_all_upgraded, Ordering::Relaxed);
        let next_segment = catalog.next_segment(Resolution::Raw)?;
        Ok(Self {
            dir: dir.into(),
            journal,
            samples,
            overviews: Overviews::open(&dir.join("overviews"), next_segment)?,
            block_cache: BlockCache::default(),
            checkpoints: Checkpoints::open(dir.join("checkpoints"), disk_guard.clone())?,
            partial_summaries: CacheFiles::open(dir.join("summaries"))?,
            premerged_stacks: CacheFiles::open(dir.join("premerged"))?,
            stack_limit_bytes: AtomicU64::default(),
            are_checkpoints_full: AtomicBool::default(),
            count_stacks_at_bytes: AtomicU64::default(),
            have_all_stored_stacks: are_all_upgraded.into(),
            latest: LatestSamples::default(),
            remote_write_queues: RemoteWriteQueues::default(),
            watermarks: RetentionWatermarks::open(dir.join("floors")),
            catalog,
            disk_guard,
        })
    }

    /// Runs `work` off the async threads.
    pub(crate) async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> T {
        let store = self.clone();
        run_blocking(move || work(&store)).await
    }

    /// Why samples cannot be stored at the moment, or `None` if they can.
    pub fn problem(&self) -> Option<String> {
        self.disk_guard.problem()
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.catalog.job(id)
    }

    pub fn highest_job(&self) -> Result<Option<JobId>> {
        self.catalog.highest_job()
    }

    /// Whether every collector has, at some time, been seen with a release that stores stacks.
    pub(crate) fn have_all_stored_stacks(&self) -> bool {
        self.have_all_stored_stacks.load(Ordering::Relaxed)
    }

    pub(crate) fn note_that_all_store_stacks(&self) -> Result<()> {
        self.disk_guard.admit_records(0)?;
        disk::raise_format(&self.dir)?;
        disk::save(&self.dir.join(ALL_STORE_STACKS), &true)?;
        self.have_all_stored_stacks.store(true, Ordering::Relaxed);
        self.samples.may_store_decimals.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The rank of the attempt's archived stack profile, if this collector has one.
    pub(crate) fn stack_archive_rank(&self, attempt: AttemptId) -> Result<Option<u64>> {
        self.catalog.blob_rank(attempt.job, &BlobKind::Stacks(attempt.number))
    }

    /// Whether this collector should store a checkpoint. A checkpoint of an archived attempt is
    /// refused; otherwise collectors would keep copying back from each other what they had deleted.
    fn needs_checkpoint(&self, header: &CheckpointHeader) -> Result<bool> {
        Ok(self.checkpoints.is_newer(header) && self.stack_archive_rank(header.attempt)?.is_none())
    }

    pub(crate) fn missing_checkpoints(
        &self,
        headers: Vec<CheckpointHeader>,
    ) -> Result<Vec<CheckpointHeader>> {
        let keep =
            |header| self.needs_checkpoint(&header).map(|it| it.then_some(header)).transpose();
        headers.into_iter().filter_map(keep).collect()
    }

    /// Adds the actions to the admin log, skipping those that it already has.
    pub fn record_actions(&self, actions: Vec<AdminAction>) -> Result<()> {
        self.journal.merge(actions.into_iter().map(JournalEntry::Action).collect())
    }

    /// Seals everything, so that the next start has no log to replay.
    pub fn close(&self) -> Result<()> {
        if self.disk_guard.problem().is_none() {
            self.samples.seal(Duration::ZERO)?;
            self.watermarks.save()?;
            self.catalog.flush()?;
        }
        Ok(())
    }
}
