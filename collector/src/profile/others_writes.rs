//! Estimates how much the other processes on a job's node wrote.
//!
//! Subtracting the job's writes from the disks' does not work. A job's write is counted when it is
//! made, but reaches a disk later or never. A synced write also makes the file system write its
//! journal and metadata, often several times as much, which the kernel charges to no process.

/// The most that a file system is assumed to write for each byte that a job syncs.
const MAX_AMPLIFICATION: f64 = 32.0;
/// Journal and metadata writes are small, so they account for at most this much of each disk
/// request.
const OVERHEAD_BYTES_PER_REQUEST: f64 = (32 << 10) as f64;

/// Rates over one interval, in bytes per second, except for `disk_requests`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Writes {
    pub(crate) by_job: f64,
    pub(crate) to_disks: f64,
    pub(crate) disk_requests: f64,
    /// The rates into and out of the page cache. The first release did not record these.
    pub(crate) dirtied_and_flushed: Option<(f64, f64)>,
}

/// The estimator, which must be given one node's intervals in order.
#[derive(Default)]
pub(crate) struct OthersWrites {
    /// Bytes that the job has written but that the node's counters do not show yet.
    pending: f64,
}

impl OthersWrites {
    pub(crate) fn next(&mut self, writes: Writes) -> f64 {
        let (dirtied, flushed) = writes.dirtied_and_flushed.unwrap_or_default();
        let overhead = (MAX_AMPLIFICATION * writes.by_job)
            .min(OVERHEAD_BYTES_PER_REQUEST * writes.disk_requests);
        // Direct I/O and the file system's own writes do not pass through the page cache.
        let direct = (writes.to_disks - flushed).max(0.0);
        let unexplained = dirtied + direct - writes.by_job;
        let rest = unexplained - self.pending;
        // The page cache's counters lag only by the moment between two reads, whereas the disks'
        // lag by half a minute.
        let lagging = if writes.dirtied_and_flushed.is_some() { unexplained } else { rest };
        self.pending = (-lagging).max(0.0);
        (rest - overhead.min(direct)).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each interval is the job's writes, the node's dirtied, flushed and disk writes, all in MB,
    /// and its disk requests.
    fn others_mb(intervals: &[[f64; 5]], has_page_cache: bool) -> Vec<f64> {
        let mut others = OthersWrites::default();
        let each = intervals.iter().map(|&[job, dirtied, flushed, disks, disk_requests]| {
            let bytes = others.next(Writes {
                by_job: job * 1e6,
                to_disks: disks * 1e6,
                disk_requests,
                dirtied_and_flushed: has_page_cache.then_some((dirtied * 1e6, flushed * 1e6)),
            });
            (bytes / 1e6).round()
        });
        each.collect()
    }

    #[test]
    fn a_jobs_synced_and_delayed_writes_are_not_others() {
        let synced = [[4.0, 4.0, 4.0, 20.0, 3000.0]];
        let delayed = [[500.0, 500.0, 0.0, 0.0, 0.0], [0.0; 5], [0.0, 0.0, 500.0, 500.0, 500.0]];
        for has_page_cache in [true, false] {
            assert_eq!(others_mb(&synced, has_page_cache), [0.0]);
            assert_eq!(others_mb(&delayed, has_page_cache), [0.0; 3]);
        }
        assert_eq!(others_mb(&delayed[2..], true), [0.0], "in a zoom that begins after the write");
    }

    #[test]
    fn a_neighbour_shows_whatever_the_job_writes() {
        assert_eq!(others_mb(&[[4.0, 9.0, 9.0, 45.0, 6000.0]], true), [5.0], "both sync");
        assert_eq!(others_mb(&[[0.0, 0.0, 0.0, 40.0, 9000.0]], true), [40.0], "small and direct");
        assert_eq!(
            others_mb(&[[50.0, 50.0, 50.0, 550.0, 550.0]], true),
            [482.0],
            "large and direct"
        );
        let after_deleted = [[500.0, 500.0, 0.0, 0.0, 0.0], [0.0, 80.0, 80.0, 80.0, 80.0]];
        assert_eq!(others_mb(&after_deleted, true), [0.0, 80.0]);
    }
}
