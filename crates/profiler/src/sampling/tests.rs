//! Runs the profiler against real processes.

use std::process::{Child, Command};

use super::cpu_samplers::{MAX_EVENTS, MAX_LARGE_BUFFERS};
use super::thread::Sampling;
use super::*;

const BUSY_LOOP: &str = "while :; do :; done";

struct Job {
    child: Child,
    profiler: Profiler,
}

impl Job {
    /// Starts a script, for a profiler that believes the job to be `age` old and has not seen it yet.
    fn unlisted(script: &str, age: Duration) -> Self {
        let child = Command::new("sh").args(["-c", script]).spawn().unwrap();
        let started_at = Timestamp::now() - age;
        let subject =
            Subject { node: "node-1".parse().unwrap(), job_nodes: 1, started_at, ancestor: None };
        Self { child, profiler: Profiler::new(subject, Box::new(OwnRights)).unwrap() }
    }

    fn list(&mut self) {
        let pid = self.child.id() as i32;
        let listed = ListedProcess { pid, is_topmost: true, membership: Membership::default() };
        self.profiler.set_processes(vec![listed], Instant::now());
    }

    fn running(script: &str) -> Self {
        let mut job = Self::unlisted(script, Duration::ZERO);
        std::thread::sleep(MIN_WATCHED_AGE * 2);
        job.list();
        job
    }

    /// How the job's one thread is sampled, after a look at it.
    fn sampling(&mut self) -> &'static str {
        self.profiler.end_interval(None, None, Instant::now());
        let mut threads =
            self.profiler.processes.values().flat_map(|process| process.threads.values());
        match threads.next().map(|thread| &thread.sampling) {
            None => "unwatched",
            Some(Sampling::NotStarted) => "watched",
            Some(Sampling::Perf(sampler)) if sampler.has_small_buffer() => "small buffer",
            Some(Sampling::Perf(_)) => "large buffer",
            Some(Sampling::Ptrace) => "ptrace",
        }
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
    let slow = pacing::FAST_PHASE;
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

#[test]
fn a_doze_becomes_an_interval_that_ends_a_second_before_the_job_wakes() {
    let mut job = Job::running("exec sleep 600");
    while !job.profiler.is_dozing {
        std::thread::sleep(Duration::from_millis(5));
        job.profiler.end_interval(None, None, Instant::now());
        job.profiler.doze();
    }
    let began_at = job.profiler.interval_began_at;
    let mut interval_seconds_after = |seconds| {
        job.profiler.doze();
        job.profiler.end_doze(began_at + Duration::from_secs(seconds));
        (job.profiler.interval_began_at - began_at).as_secs()
    };
    assert_eq!([2, 15].map(&mut interval_seconds_after), [0, 14]);
}

#[test]
fn a_process_is_watched_from_40_ms_and_sampled_from_5_ms_of_cpu_time() {
    let is_unwatched_while_young = (0..100).any(|_| {
        let mut job = Job::unlisted("exec sleep 600", Duration::ZERO);
        job.list();
        job.profiler.processes.is_empty()
    });
    assert!(is_unwatched_while_young);
    assert_eq!(Job::running("exec sleep 600").sampling(), "watched");
    let mut busy = Job::running(BUSY_LOOP);
    busy.await_more_cpu(0.03);
    assert!(["large buffer", "small buffer", "ptrace"].contains(&busy.sampling()));
}

#[test]
#[ignore = "needs perf_event_open"]
fn threads_past_the_limits_get_a_small_buffer_then_ptrace_then_only_a_count() {
    let sampling_beside = |others| {
        let mut job = Job::unlisted(BUSY_LOOP, Duration::ZERO);
        job.profiler.shared.samplers.events = MAX_EVENTS.min(others);
        job.profiler.shared.thread_count = others;
        job.await_more_cpu(0.06);
        job.list();
        job.sampling()
    };
    let limits = [MAX_LARGE_BUFFERS, MAX_EVENTS, process::MAX_THREADS];
    assert_eq!(
        limits.map(|limit| [limit - 1, limit].map(sampling_beside)),
        [["large buffer", "small buffer"], ["small buffer", "ptrace"], ["ptrace", "unwatched"]]
    );
}

#[test]
fn time_before_the_profiler_started_counts_only_up_to_5_s() {
    let counted_seconds = |age_seconds| {
        let mut job = Job::unlisted("exec sleep 600", Duration::from_secs(age_seconds));
        job.profiler.shared.short_lived.add_sighting(&Membership::default(), "cc1", 1.0);
        job.profiler.end_interval(Some(3.0), None, Instant::now());
        job.profiler.totals().commands.get("cc1").copied()
    };
    assert_eq!([3, 6].map(counted_seconds), [Some(3.0), None]);
}
