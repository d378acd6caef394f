//! Measures the memory of processes that have no cgroup. The kernel may have to walk their page
//! tables, which takes seconds for large processes.

use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::{Duration, Instant};

use anthill_profiler::process::MemoryUsage;

use super::job_meter::run_throttled;

/// After a scan that takes longer than this, a caller that must not wait scans on another thread.
const MAX_QUICK_SCAN: Duration = Duration::from_millis(250);

struct Scan {
    memory: MemoryUsage,
    took: Duration,
    next_at: Instant,
}

impl Scan {
    fn run(measure: impl FnOnce() -> MemoryUsage) -> Self {
        let since = Instant::now();
        let (memory, next_at) = run_throttled(measure);
        Self { memory, took: since.elapsed(), next_at }
    }
}

/// Repeats a scan as often as its CPU budget allows, and remembers the last result.
#[derive(Default)]
pub(super) struct MemoryScanner {
    last: Option<Scan>,
    pending: Option<Receiver<Scan>>,
}

impl MemoryScanner {
    fn is_due(&self) -> bool {
        self.last.as_ref().is_none_or(|scan| Instant::now() >= scan.next_at)
    }

    fn last_result(&self) -> Option<MemoryUsage> {
        self.last.as_ref().map(|scan| scan.memory)
    }

    /// Scans on the caller's thread. A supervisor uses this, because it forks and so has no threads.
    pub(super) fn scan(&mut self, measure: impl FnOnce() -> MemoryUsage) -> Option<MemoryUsage> {
        if self.is_due() {
            self.last = Some(Scan::run(measure));
        }
        self.last_result()
    }

    /// Like [`Self::scan`], but while scans are slow it returns the last result at once. The agent
    /// uses this, so that one job's scans do not make the node skip samples.
    pub(super) fn scan_promptly(
        &mut self,
        measure: impl FnOnce() -> MemoryUsage + Send + 'static,
    ) -> Option<MemoryUsage> {
        match self.pending.as_ref().map(Receiver::try_recv) {
            Some(Err(TryRecvError::Empty)) => return self.last_result(),
            Some(Ok(scan)) => self.last = Some(scan),
            Some(Err(TryRecvError::Disconnected)) | None => {}
        }
        self.pending = None;
        if self.last.as_ref().is_none_or(|scan| scan.took <= MAX_QUICK_SCAN) {
            return self.scan(measure);
        }
        if self.is_due() {
            let (result, pending) = mpsc::sync_channel(1);
            // If no thread can be started, the channel closes and the next call tries again.
            let _ = thread::Builder::new().spawn(move || result.send(Scan::run(measure)).is_ok());
            self.pending = Some(pending);
        }
        self.last_result()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn using(anon: u64) -> MemoryUsage {
        MemoryUsage { anon, ..MemoryUsage::default() }
    }

    fn after_a_scan_of(milliseconds: u64) -> MemoryScanner {
        let took = Duration::from_millis(milliseconds);
        let last = Some(Scan { memory: using(1), took, next_at: Instant::now() });
        MemoryScanner { last, pending: None }
    }

    #[test]
    fn sampling_does_not_wait_for_a_memory_scan_after_one_of_over_250_ms() {
        assert_eq!(after_a_scan_of(250).scan_promptly(|| using(2)).unwrap().anon, 2);

        let mut scanner = after_a_scan_of(251);
        let (finish, finished) = mpsc::channel();
        let slow = move || using(finished.recv().unwrap());
        assert_eq!(scanner.scan_promptly(slow).unwrap().anon, 1);
        assert_eq!(scanner.scan_promptly(|| using(3)).unwrap().anon, 1);
        finish.send(2).unwrap();
        let deadline = Instant::now() + Duration::from_secs(60);
        while scanner.scan_promptly(|| using(2)).unwrap().anon != 2 {
            assert!(Instant::now() < deadline, "the scan's result never arrived");
            thread::yield_now();
        }
    }
}
