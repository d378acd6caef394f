//! The watcher: a supervisor for a Slurm job or a reservation's users. A watcher only observes, but
//! writes an attempt profile and totals as any supervisor does.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_profiler::sampling::Subject;
use anthill_protocol::encoding::disk::{FileError, PathContext};
use anthill_protocol::job::{JobState, Outcome, Usage};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use procfs::process::Stat;

use super::log_tail::LogTail;
use super::peak_memory::PeakMemory;
use super::profile_recorder::{ProfileRecorder, Profilers, Work};
use crate::attempt::attempt_dir::{AttemptDir, SupervisorCommand};
use crate::containment::{Cgroup, delegated_cgroup};
use crate::os::process;
use crate::usage::job_meter::run_throttled;
use crate::usage::usage_meter::{UsageMeter, WatchSpec};

/// The check interval is the job's age divided by this, within the bounds below. A check also
/// follows the end of any task. Checks must be frequent because Slurm removes the counters with the
/// job, so any usage after the last check is missed.
const CHECK_AGE_DIVISOR: u32 = 50;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a node that does not run the script waits for another step. The wait starts again
/// whenever the agent says that the job is still running, and ends when a collector says that it is
/// over.
const NEXT_STEP_TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_TASKS: usize = 512;
/// What Slurm calls its copy of a job's script.
const SLURM_SCRIPT_NAME: &str = "slurm_script";

struct Watcher<'a> {
    usage_meter: UsageMeter,
    recorder: ProfileRecorder<'a>,
    tail: LogTail,
    peak: PeakMemory,
    max_peak_rss: u64,
    /// The processes that Slurm started directly, each with a pidfd that becomes readable when it
    /// dies.
    tasks: HashMap<i32, Option<OwnedFd>>,
    processes: Vec<Stat>,
    has_script: bool,
}

/// Opens one of the script's descriptors, if it writes to a regular file that its user owns.
fn open_script_log(script: i32, descriptor: i32) -> Option<File> {
    // The order of these checks prevents a race. A user can open any file with O_PATH, and can then
    // make the process root's by running sudo as far as its prompt. But from then on they cannot
    // change its descriptors, so the uid is read first and the descriptor afterwards.
    let uid = tree::real_uid(script)?;
    let path = format!("/proc/{script}/fd/{descriptor}");
    let is_for_writing = std::fs::symlink_metadata(&path).ok()?.mode() & 0o200 != 0;
    let path_only = File::options().read(true).custom_flags(nix::libc::O_PATH).open(path).ok()?;
    let found = path_only.metadata().ok()?;
    if !(is_for_writing && found.is_file() && found.uid() == uid) {
        return None;
    }
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&path_only));
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).ok()
}

/// The processes that Slurm has started since the last scan, up to the limit on watched tasks.
fn new_tasks<'a>(
    processes: &'a [Stat],
    by_pid: &HashMap<i32, &Stat>,
    known: &HashMap<i32, Option<OwnedFd>>,
) -> Vec<&'a Stat> {
    let is_new_task =
        |process: &&Stat| !by_pid.contains_key(&process.ppid) && !known.contains_key(&process.pid);
    processes.iter().filter(is_new_task).take(MAX_TASKS.saturating_sub(known.len())).collect()
}

/// Whether a job that has had no process on this node for this long is assumed to start no more
/// steps.
fn expects_no_more_steps(has_script: bool, idle: Duration) -> bool {
    has_script || idle > NEXT_STEP_TIMEOUT
}

impl Watcher<'_> {
    fn scan(&mut self) {
        self.processes = self.usage_meter.scan();
        let by_pid: HashMap<i32, &Stat> = self.processes.iter().map(|one| (one.pid, one)).collect();
        for (pid, _) in self.tasks.extract_if(|pid, _| !by_pid.contains_key(pid)) {
            self.recorder.task_ended(Pid::from_raw(pid));
        }
        for process in &self.processes {
            let rss = tree::peak_rss(process.pid).map_or(0, |rss| rss.bytes);
            self.max_peak_rss = self.max_peak_rss.max(rss);
        }
        for process in new_tasks(&self.processes, &by_pid, &self.tasks) {
            let pid = process.pid;
            self.tasks.insert(pid, tree::pidfd(pid));
            let step = tree::env_number(pid, &[("SLURM_STEP_ID", ())]);
            let label = step.map(|(number, ())| format!("{number}: {}", process.comm));
            self.recorder.task_started(Pid::from_raw(pid), None, label.as_deref());
            let slurm_cgroups =
                self.usage_meter.process_set.slurm_cgroups().filter(|_| !self.has_script);
            if slurm_cgroups
                .is_some_and(|slurm_cgroups| slurm_cgroups.members.join("step_batch").exists())
            {
                self.has_script =
                    process.comm == SLURM_SCRIPT_NAME || step.is_none() && process.comm != "sleep";
                if self.has_script {
                    self.tail.set_logs([1, 2].map(|descriptor| open_script_log(pid, descriptor)));
                }
            }
        }
        if let Some(cgroup) = self.usage_meter.process_set.counters() {
            self.recorder.check_oom(cgroup);
        }
        if !self.processes.is_empty() {
            // As in `UsageTotals::check_memory`, the charged peak must be read first.
            let counters = self.usage_meter.process_set.counters();
            let charged_peak = counters.and_then(Cgroup::charged_peak_bytes);
            self.peak.observe(self.usage_meter.memory(&self.processes), charged_peak);
        }
    }

    /// Waits up to `pause`. Returns whether a task has ended, and the commands that arrived.
    fn wait_for_events(&mut self, pause: Duration) -> (bool, Vec<u8>) {
        let control = io::stdin();
        let mut commands = vec![0; 64];
        let watched: Vec<_> =
            self.tasks.iter().filter_map(|(&pid, fd)| Some((pid, fd.as_ref()?))).collect();
        let sources = [control.as_fd()]
            .into_iter()
            .chain(watched.iter().map(|(_, fd)| fd.as_fd()))
            .chain(self.recorder.descriptors());
        let mut polled: Vec<PollFd> =
            sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut polled, PollTimeout::try_from(pause).unwrap_or(PollTimeout::MAX));
        let is_ready = |one: &PollFd| one.any() == Some(true);
        let ended = watched.iter().zip(&polled[1..]).filter(|(_, one)| is_ready(one));
        let ended: Vec<i32> = ended.map(|((pid, _), _)| *pid).collect();
        let count = is_ready(&polled[0]).then(|| nix::unistd::read(&control, &mut commands).ok());
        commands.truncate(count.flatten().unwrap_or(0));
        if polled[1 + watched.len()..].iter().any(is_ready) {
            self.recorder.receive();
        }
        for &pid in &ended {
            self.tasks.insert(pid, None);
        }
        (!ended.is_empty(), commands)
    }
}

/// Watches the external job in `dir` until it ends. Standard input is the directory's control FIFO.
pub(super) fn run(dir: &AttemptDir) -> Result<(), FileError> {
    let spec: WatchSpec = dir.read_spec()?;
    let attempt = dir.0.file_name().and_then(|name| name.to_str()?.parse().ok());
    let _span = attempt.map(|attempt| crate::attempt::span(attempt).entered());
    tracing::debug!(pid = std::process::id(), "watcher started");
    let started_at = spec.started_at;
    let is_slurm_job = spec.process_set.slurm_cgroups().is_some();
    let _ = nix::sys::prctl::set_name(c"anthill-shadow");
    delegated_cgroup::join_cgroups(&spec.supervisor_cgroups)?;
    let node = spec.node.clone().ok_or_else(|| FileError::damaged(&dir.0, "it names no node"))?;
    let subject = Subject { node, job_nodes: 1, started_at, ancestor: None };
    let work = if is_slurm_job { Work::SlurmJob } else { Work::Reservation };
    let mut watcher = Watcher {
        usage_meter: UsageMeter::new(&spec),
        recorder: ProfileRecorder::new(dir, Profilers::new(work, subject, None)),
        tail: LogTail::new().at(&dir.0)?.0,
        peak: PeakMemory::default(),
        max_peak_rss: 0,
        tasks: HashMap::new(),
        processes: Vec::new(),
        has_script: false,
    };
    let began = Instant::now();
    let mut next_scan_at = Instant::now();
    let mut seen = (began, Timestamp::now());
    let mut confirmed_at = began;
    let mut has_task_ended = true;
    loop {
        let cpu_usec = watcher.usage_meter.cpu_usec();
        if has_task_ended || Instant::now() >= next_scan_at {
            next_scan_at = run_throttled(|| watcher.scan()).1;
        }
        let peak_bytes = watcher.peak.bytes(watcher.max_peak_rss, None);
        watcher
            .recorder
            .check_processes(|| (watcher.processes.clone(), cpu_usec), |_, _| peak_bytes);
        watcher.recorder.ranks.end_check();
        if has_task_ended || !watcher.processes.is_empty() {
            seen = (Instant::now(), Timestamp::now());
        }
        let is_over = expects_no_more_steps(watcher.has_script, seen.0.max(confirmed_at).elapsed());
        if is_slurm_job && is_over && watcher.processes.is_empty() {
            break;
        }
        let pause =
            (began.elapsed() / CHECK_AGE_DIVISOR).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
        let pause = if is_slurm_job { pause } else { Duration::from_secs(1) };
        let due = watcher.recorder.next_check_at().saturating_duration_since(Instant::now());
        let until = Instant::now() + pause.min(due);
        let mut commands = Vec::new();
        has_task_ended = false;
        // A message from the profiler also ends a wait, but calls for no check, so keep waiting.
        while !has_task_ended && commands.is_empty() && Instant::now() <= until {
            let left = until.saturating_duration_since(Instant::now());
            (has_task_ended, commands) = watcher.wait_for_events(left + Duration::from_millis(1));
        }
        while let Ok(Some(reader)) = process::reap() {
            watcher.tail.note_reaped(reader.pid);
        }
        if commands.contains(&(SupervisorCommand::Stop as u8)) {
            break;
        }
        if commands.contains(&(SupervisorCommand::KeepWatching as u8)) {
            confirmed_at = Instant::now();
        }
        if commands.contains(&(SupervisorCommand::WriteLogTail as u8)) {
            watcher.tail.write_for_agent(dir);
        }
        if commands.contains(&(SupervisorCommand::SaveStacks as u8)) {
            watcher.recorder.save_stacks();
        }
    }
    let Watcher { mut usage_meter, mut recorder, tail, peak, max_peak_rss, .. } = watcher;
    let counted = usage_meter.io_bytes();
    let uncounted = recorder.uncounted_io_bytes();
    let [read_bytes, written_bytes] = [0, 1].map(|n| Some(counted[n] + uncounted[n]));
    let usage = Usage {
        cpu_seconds: Some(usage_meter.cpu_usec() as f64 / 1e6),
        memory_peak_bytes: Some(peak.bytes(max_peak_rss, None)),
        read_bytes,
        written_bytes,
        energy_joules: None,
    };
    recorder.stop_sampling(&usage);
    let started_at = Some(started_at);
    let has_attempt_profile = recorder.finish(&usage, tail.finish());
    let end = Outcome::unmeasured(JobState::Completed, "", seen.1);
    dir.save_outcome(&Outcome { started_at, usage, has_attempt_profile, ..end })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_the_script_could_write_is_its_log() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let path_only =
            File::options().read(true).custom_flags(nix::libc::O_PATH).open(&file).unwrap();
        let found = [file.reopen().unwrap(), path_only].map(|output| {
            let mut script =
                std::process::Command::new("sleep").arg("60").stdout(output).spawn().unwrap();
            let log = open_script_log(script.id() as i32, 1);
            script.kill().and_then(|()| script.wait()).unwrap();
            log.is_some()
        });
        assert_eq!(found, [true, false]);
    }

    #[test]
    fn up_to_512_of_slurms_tasks_are_watched() {
        let own = tree::stat(std::process::id() as i32).unwrap();
        let processes = [(1001, 1), (1002, 1001), (1003, 1)].map(|(pid, ppid)| {
            let mut process = own.clone();
            process.pid = pid;
            process.ppid = ppid;
            process
        });
        let by_pid = processes.iter().map(|process| (process.pid, process)).collect();
        let new_beside = |count| {
            let known = (0..count).map(|pid| (pid, None)).collect();
            Vec::from_iter(new_tasks(&processes, &by_pid, &known).iter().map(|task| task.pid))
        };
        assert_eq!([510, 511, 512].map(new_beside), [vec![1001, 1003], vec![1001], vec![]]);
    }

    #[test]
    fn a_node_without_the_script_waits_an_hour_for_another_step() {
        let is_over = |seconds| expects_no_more_steps(false, Duration::from_secs(seconds));
        assert_eq!([3600, 3601].map(is_over), [false, true]);
        assert!(expects_no_more_steps(true, Duration::ZERO));
    }
}
