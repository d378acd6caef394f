//! Runs the profiler against real processes.

use std::process::{Child, Command};

use super::*;

const BUSY_LOOP: &str = "while :; do :; done";

struct Job {
    child: Child,
    profiler: Profiler,
}

impl Job {
    fn running(script: &str) -> Self {
        let child = Command::new("sh").args(["-c", script]).spawn().unwrap();
        let subject = Subject {
            node: "node-1".parse().unwrap(),
            job_nodes: 1,
            started_at: Timestamp::now(),
            ancestor: None,
        };
        let mut profiler = Profiler::new(subject, Box::new(OwnRights)).unwrap();
        std::thread::sleep(MIN_WATCHED_AGE * 2);
        let listed = ListedProcess {
            pid: child.id() as i32,
            is_topmost: true,
            membership: Membership::default(),
        };
        profiler.set_processes(vec![listed], Instant::now());
        Self { child, profiler }
    }

    fn cpu_seconds(&self) -> f64 {
        tree::cpu_usec_of(&[tree::stat(self.child.id() as i32).unwrap()]) as f64 / 1e6
    }

    fn await_more_cpu(&self, seconds: f64) {
        let until = self.cpu_seconds() + seconds;
        while self.cpu_seconds() < until {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    fn sampled_seconds(&self) -> f64 {
        self.profiler.totals().all.breakdown.sampled.total()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

#[test]
#[ignore = "needs perf_event_open"]
fn sampled_time_is_cpu_time_at_both_rates_and_when_the_buffer_overflows() {
    let mut job = Job::running(BUSY_LOOP);
    job.await_more_cpu(0.03);
    let start = Instant::now();
    job.profiler.end_interval(None, None, start);
    let second = Duration::from_secs(1);
    let slow = thread::FAST_PHASE;
    for (work_seconds, age) in
        [(0.05, second), (0.9, slow - second), (0.1, slow), (0.5, slow + second)]
    {
        let before = job.cpu_seconds() - job.sampled_seconds();
        job.await_more_cpu(work_seconds);
        job.profiler.end_interval(None, None, start + age);
        let missed = job.cpu_seconds() - job.sampled_seconds() - before;
        assert!(missed.abs() < 0.15, "{missed} s of {work_seconds} s missed at {age:?}");
    }
}

#[test]
fn a_sleeping_job_needs_no_ticks_and_a_busy_one_does() {
    for (script, needs_ticks) in [("exec sleep 600", false), (BUSY_LOOP, true)] {
        let mut job = Job::running(script);
        let settles = (0..200).any(|_| {
            std::thread::sleep(Duration::from_millis(5));
            job.profiler.end_interval(None, None, Instant::now());
            job.profiler.next_tick().is_none()
        });
        assert_eq!(!settles, needs_ticks, "{script}");
    }
}
