//! Starts jobs, and reads the CPU time of a job and of the processes that profile it.

use std::env;
use std::time::Instant;

use anthill_test_support::harness::Cluster;
use anthill_test_support::profiling::JobProcesses;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;

/// Returns `seconds` multiplied by `ANTHILL_BENCH_SCALE`, in whole seconds.
pub(crate) fn scaled(seconds: u32) -> u32 {
    let scale = env::var("ANTHILL_BENCH_SCALE").map_or(1.0, |text| text.parse().unwrap());
    (f64::from(seconds) * scale).ceil() as u32
}

/// The CPU seconds that each process has used.
#[derive(Clone, Copy, Default)]
pub(crate) struct CpuTimes {
    pub(crate) job: f64,
    pub(crate) profiler: f64,
    pub(crate) supervisor: f64,
}

impl CpuTimes {
    /// Describes Anthill's CPU time since `before`, as a share of the job's.
    pub(crate) fn share_since(self, before: Self) -> String {
        let percent = |seconds: f64| 100.0 * seconds / (self.job - before.job);
        let profiler = percent(self.profiler - before.profiler);
        let supervisor = percent(self.supervisor - before.supervisor);
        let both = profiler + supervisor;
        format!("{both:.2}% (profiler {profiler:.2}%, supervisor {supervisor:.2}%)")
    }
}

/// A running job of one process.
pub(crate) struct Job {
    pub(crate) id: String,
    pub(crate) pid: u32,
    pub(crate) processes: JobProcesses,
    pub(crate) started_at: Instant,
}

impl Job {
    /// Submits a script that writes its pid to `pid_file`, and then becomes the program.
    pub(crate) fn start(cluster: &Cluster, script: &str, pid_file: &str) -> Self {
        let id = cluster.submit(&[], script);
        let pid = cluster.pid_in(pid_file);
        Self { id, pid, started_at: Instant::now(), processes: JobProcesses::of(pid) }
    }

    /// Returns the CPU times so far, or `None` once the job has ended.
    pub(crate) fn cpu_times(&self) -> Option<CpuTimes> {
        let seconds = |pid: u32| {
            let time = clock_gettime(clock_getcpuclockid(Pid::from_raw(pid as i32)).ok()?).ok()?;
            Some(std::time::Duration::from(time).as_secs_f64())
        };
        Some(CpuTimes {
            job: seconds(self.pid)?,
            profiler: seconds(self.processes.profiler)?,
            supervisor: seconds(self.processes.supervisor)?,
        })
    }

    /// Waits until the job has run for `seconds`.
    pub(crate) fn cpu_times_at(&self, seconds: u32) -> CpuTimes {
        let age = std::time::Duration::from_secs(seconds.into());
        std::thread::sleep(age.saturating_sub(self.started_at.elapsed()));
        self.cpu_times().expect("the job or its profiler ended early")
    }

    pub(crate) fn finish(&self, cluster: &Cluster) {
        let job = cluster.finished(&self.id);
        assert_eq!(job["state"], "completed", "{}", cluster.ok(&["logs", &self.id]));
    }
}
