//! Samples `stress.c` as fast as possible, and checks that it notices nothing.

use std::fs;
use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use tempfile::TempDir;

use super::stop::may_stop;
use super::{Interrupted, Interrupter, MAX_TRACERS};

const DEADLINE: Duration = Duration::from_secs(60);

struct Stress {
    child: Child,
    process: Process,
    interrupter: Interrupter,
    _directory: TempDir,
}

impl Stress {
    fn start(mode: &str) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let source = directory.path().join("stress.c");
        let program = directory.path().join("stress");
        fs::write(&source, include_str!("stress.c")).unwrap();
        assert!(
            Command::new("cc")
                .arg("-pthread")
                .arg(source)
                .arg("-o")
                .arg(&program)
                .status()
                .unwrap()
                .success()
        );
        let child = Command::new(program)
            .arg(mode)
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let process = Process::new(child.id() as i32).unwrap();
        let interrupter =
            Interrupter { pause_after_transfer: Duration::ZERO, ..Interrupter::default() };
        Self { child, process, interrupter, _directory: directory }
    }

    fn sample_all(&mut self) -> Vec<Interrupted> {
        for task in self.process.tasks().unwrap().flatten() {
            self.interrupter.request(task.pid, task.tid).unwrap();
        }
        std::iter::from_fn(|| self.interrupter.collect(Duration::from_millis(20))).collect()
    }

    /// Samples until the condition holds. The condition is also given the number of samples.
    fn sample_until(&mut self, mut condition: impl FnMut(&mut Self, usize) -> bool) {
        let started = Instant::now();
        let mut samples = 0;
        while !condition(self, samples) {
            assert!(started.elapsed() < DEADLINE, "{samples} samples, state {}", self.state());
            samples += self.sample_all().len();
        }
    }

    /// Returns the program's complaint, if it has one within this many samples.
    fn disturbance(mut self, wanted: usize) -> Option<String> {
        self.sample_until(|stress, samples| samples >= wanted || stress.has_ended());
        self.signal(Signal::SIGKILL);
        let complaint = std::io::read_to_string(self.child.stdout.take().unwrap()).unwrap();
        let status = self.wait();
        (status.signal() != Some(Signal::SIGKILL as i32)).then(|| format!("{status}: {complaint}"))
    }

    fn wait(&mut self) -> std::process::ExitStatus {
        self.sample_until(|stress, _| stress.has_ended());
        self.child.wait().unwrap()
    }

    fn state(&self) -> char {
        self.process.stat().map_or('?', |stat| stat.state)
    }

    fn has_ended(&self) -> bool {
        self.process.stat().is_ok_and(|stat| stat.state == 'Z' && stat.num_threads == 1)
    }

    fn is_attached(&self) -> bool {
        self.process.status().unwrap().tracerpid != 0
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.pid), signal).unwrap();
    }

    /// Reads the program's output until a write of its blocks while the tracer is completing it.
    /// Returns the number of bytes read.
    fn block_in_completion(&mut self) -> usize {
        let mut total = 0;
        self.sample_until(|stress, _| {
            if stress.state() != 'S' {
                return false;
            }
            if stress.interrupter.awaited == 0 && stress.is_attached() && stress.state() == 'S' {
                return true;
            }
            total += stress.child.stdout.as_mut().unwrap().read(&mut [0; 1 << 16]).unwrap();
            false
        });
        total
    }
}

impl Drop for Stress {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn assert_repaired(mode: &str) {
    assert_eq!(Stress::start(mode).disturbance(1000), None);
    let mut unrepaired = Stress::start(mode);
    unrepaired.interrupter.repairs_calls = false;
    let complaint = unrepaired.disturbance(usize::MAX).unwrap();
    assert!(complaint.starts_with("exit status: 1"), "{complaint}");
}

#[test]
fn waits_do_not_fail_with_eintr() {
    assert_repaired("wait");
}

#[test]
fn writes_to_a_pipe_are_not_cut_short() {
    assert_repaired("pipe");
}

#[test]
fn sends_and_receives_are_not_cut_short() {
    assert_repaired("socket");
}

#[test]
fn batches_of_datagrams_are_not_cut_short() {
    assert_repaired("batches");
}

#[test]
fn copies_within_the_kernel_are_not_cut_short() {
    assert_repaired("copies");
}

#[test]
fn reads_of_zeros_and_random_bytes_are_not_cut_short() {
    assert_repaired("devices");
}

#[test]
fn calls_that_are_short_by_nature_are_not_completed() {
    assert_eq!(Stress::start("short").disturbance(1000), None);
}

#[test]
fn no_signal_is_lost_or_added() {
    assert_eq!(Stress::start("signals").disturbance(2000), None);
}

#[test]
fn a_sample_has_the_registers_and_stack_and_leaves_the_thread_detached() {
    let mut stress = Stress::start("spin");
    let mut samples = Vec::new();
    stress.sample_until(|stress, _| {
        samples = stress.sample_all();
        !samples.is_empty() && !stress.interrupter.is_busy()
    });
    assert!(!stress.is_attached());
    let maps = stress.process.maps().unwrap();
    let mapping = |address| {
        maps.iter().find(|map| (map.address.0..map.address.1).contains(&address)).unwrap()
    };
    let Interrupted { registers, stack, .. } = &samples[0];
    assert!(mapping(registers.ip).perms.as_str().contains('x'));
    assert_eq!(stack.len() as u64, (mapping(registers.sp).address.1 - registers.sp).min(32 << 10));
}

#[test]
fn the_parent_gets_the_exit_status_after_execs_from_other_threads() {
    assert_eq!(Stress::start("++++").wait().code(), Some(7));
}

#[test]
fn a_stopped_process_stays_stopped_until_it_is_continued() {
    let mut stress = Stress::start("spin");
    for _ in 0..20 {
        stress.sample_until(|_, samples| samples > 0);
        stress.interrupter.request(stress.process.pid, stress.process.pid).unwrap();
        stress.signal(Signal::SIGSTOP);
        stress.sample_until(|stress, _| stress.state() == 'T' && !stress.interrupter.is_busy());
        assert!(stress.sample_all().is_empty());
        assert_eq!(stress.state(), 'T');
        stress.signal(Signal::SIGCONT);
    }
}

#[test]
fn a_thread_with_a_debugger_is_skipped() {
    let mut stress = Stress::start("spin");
    stress.sample_until(|stress, samples| samples > 0 && !stress.interrupter.is_busy());
    ptrace::seize(Pid::from_raw(stress.process.pid), ptrace::Options::empty()).unwrap();
    let mut interrupter = Interrupter::default();
    interrupter.request(stress.process.pid, stress.process.pid).unwrap();
    assert!(interrupter.collect(DEADLINE).is_none());
    assert!(!interrupter.is_refused());
}

#[test]
fn only_a_handled_signal_ends_a_completion_and_the_count_is_right() {
    let mut stress = Stress::start("output");
    let mut total = stress.block_in_completion();
    let switches = |stress: &Stress| stress.process.status().unwrap().voluntary_ctxt_switches;
    let before = switches(&stress);
    stress.signal(Signal::SIGWINCH);
    stress.sample_until(|stress, _| {
        switches(stress) > before && stress.state() == 'S' || stress.has_ended()
    });
    assert!(stress.is_attached());
    stress.signal(Signal::SIGUSR1);
    let count = std::io::read_to_string(stress.child.stderr.take().unwrap()).unwrap();
    total += stress.child.stdout.take().unwrap().read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(count, (total % (1 << 20)).to_string());
}

#[test]
fn a_thread_that_is_killed_while_attached_is_released() {
    let mut stress = Stress::start("output");
    stress.block_in_completion();
    stress.signal(Signal::SIGKILL);
    stress.sample_until(|stress, _| !stress.interrupter.is_busy());
    assert_eq!(stress.wait().signal(), Some(Signal::SIGKILL as i32));
}

#[test]
fn a_thread_is_left_alone_for_a_while_after_a_completion() {
    let mut stress = Stress::start("devices");
    stress.interrupter.pause_after_transfer = DEADLINE;
    stress.sample_until(|stress, _| !stress.interrupter.paused_until.is_empty());
    assert!(stress.sample_all().is_empty());
    stress.interrupter.paused_until.insert(stress.process.pid, Instant::now());
    stress.sample_until(|_, samples| samples > 0);
}

#[test]
fn only_running_threads_with_20_ms_of_cpu_time_are_stopped() {
    let mut stat = Process::myself().unwrap().stat().unwrap();
    for (state, ticks, expected) in [('R', 1, false), ('R', 2, true), ('S', 2, false)] {
        (stat.state, stat.utime, stat.stime) = (state, ticks, 0);
        assert_eq!(may_stop(&stat), expected);
    }
}

#[test]
fn requests_beyond_the_tracer_limit_are_dropped() {
    let mut interrupter = Interrupter::default();
    for tid in 1..=MAX_TRACERS as i32 + 1 {
        interrupter.request(0, tid).unwrap();
    }
    assert_eq!(interrupter.awaited, MAX_TRACERS);
    assert!(interrupter.collect(DEADLINE).is_none());
    assert!(!interrupter.is_busy());
}
