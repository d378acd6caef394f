//! A keeper for a job that Slurm runs, or for a reservation's people. It only watches, and leaves a
//! dossier and totals as any does.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, Instant};

use anthill_protocol::disk::{At, FileError};
use anthill_protocol::job::{JobState, Outcome, Usage};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::Pid;
use procfs::process::Stat;

use super::observer::Observer;
use super::peak::Peak;
use super::tail::Tail;
use crate::attempt_dir::{AttemptDir, Nudge};
use crate::containment::{Cgroup, shelter, sparingly, tree};
use crate::shadows::{Gauge, Vigil};
use crate::sys;

/// Slurm removes the counters with the job, so what it uses after our last look is missed. We look
/// as soon as a task ends, and otherwise every fiftieth of the job's age, within these bounds.
const CHECK_SHARE: u32 = 50;
const FASTEST_CHECK: Duration = Duration::from_millis(20);
const SLOWEST_CHECK: Duration = Duration::from_millis(250);
/// How long a node without the script waits for another step, if no collector says that it is over.
const BETWEEN_STEPS: Duration = Duration::from_secs(3600);
const MAX_TASKS: usize = 512;
/// What Slurm calls its copy of a job's script.
const SCRIPT: &str = "slurm_script";

struct Shadow<'a> {
    gauge: Gauge,
    observer: Observer<'a>,
    tail: Tail,
    peak: Peak,
    highest_mark: u64,
    /// The processes that Slurm started itself, each with what is readable once it has died.
    tasks: HashMap<i32, Option<OwnedFd>>,
    processes: Vec<Stat>,
    has_script: bool,
}

/// The file that the script writes to, if that is its user's own.
fn log_of(script: i32) -> Option<File> {
    // A user can name any file with O_PATH, and then become root by way of sudo's prompt. From
    // there they cannot change their descriptors, so the order of these checks leaves them no race.
    let (uid, path) = (tree::real_uid(script)?, format!("/proc/{script}/fd/1"));
    let is_for_writing = std::fs::symlink_metadata(&path).ok()?.mode() & 0o200 != 0;
    let only_named = File::options().read(true).custom_flags(nix::libc::O_PATH).open(path).ok()?;
    let found = only_named.metadata().ok()?;
    (is_for_writing && found.is_file() && found.uid() == uid).then_some(())?;
    let path = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&only_named));
    File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).ok()
}

/// The processes that Slurm has started since the last scan, as far as there is room to watch them.
fn new_tasks<'a>(
    processes: &'a [Stat],
    by_pid: &HashMap<i32, &Stat>,
    known: &HashMap<i32, Option<OwnedFd>>,
) -> Vec<&'a Stat> {
    let is_new_task =
        |process: &&Stat| !by_pid.contains_key(&process.ppid) && !known.contains_key(&process.pid);
    processes.iter().filter(is_new_task).take(MAX_TASKS.saturating_sub(known.len())).collect()
}

/// Whether a job that has had no process on this node for so long will start no other.
fn expects_no_more_steps(has_script: bool, idle: Duration) -> bool {
    has_script || idle > BETWEEN_STEPS
}

impl Shadow<'_> {
    fn scan(&mut self) {
        self.processes = self.gauge.scan();
        let by_pid: HashMap<i32, &Stat> = self.processes.iter().map(|one| (one.pid, one)).collect();
        for (pid, _) in self.tasks.extract_if(|pid, _| !by_pid.contains_key(pid)) {
            self.observer.task_ended(Pid::from_raw(pid));
        }
        for process in &self.processes {
            let mark = tree::high_water(process.pid).map_or(0, |mark| mark.bytes);
            self.highest_mark = self.highest_mark.max(mark);
        }
        for process in new_tasks(&self.processes, &by_pid, &self.tasks) {
            let pid = process.pid;
            self.tasks.insert(pid, sys::pidfd(pid));
            let step = tree::variable(pid, &[("SLURM_STEP_ID", ())]);
            let label = step.map(|(number, ())| format!("{number}: {}", process.comm));
            self.observer.task_started(Pid::from_raw(pid), None, label.as_deref());
            let quarters = self.gauge.quarry.quarters().filter(|_| !self.has_script);
            if quarters.is_some_and(|quarters| quarters.members.join("step_batch").exists()) {
                self.has_script =
                    process.comm == SCRIPT || step.is_none() && process.comm != "sleep";
                log_of(pid)
                    .filter(|_| self.has_script)
                    .into_iter()
                    .for_each(|log| self.tail.keep(log));
            }
        }
        if let Some(cgroup) = self.gauge.quarry.counters() {
            self.observer.check_oom(cgroup);
        }
        if !self.processes.is_empty() {
            self.peak.observe(
                self.gauge.memory(&self.processes),
                self.gauge.quarry.counters().and_then(Cgroup::charged_peak_bytes),
            );
        }
    }

    /// Returns whether a task has ended, and the nudges that came.
    fn listen(&mut self, pause: Duration) -> (bool, Vec<u8>) {
        let (control, mut nudges) = (io::stdin(), vec![0; 64]);
        let watched: Vec<_> =
            self.tasks.iter().filter_map(|(&pid, fd)| Some((pid, fd.as_ref()?))).collect();
        let sources = [control.as_fd()].into_iter().chain(watched.iter().map(|(_, fd)| fd.as_fd()));
        let mut polled: Vec<PollFd> =
            sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let _ = poll(&mut polled, PollTimeout::try_from(pause).unwrap_or(PollTimeout::MAX));
        let is_ready = |one: &PollFd| one.any() == Some(true);
        let ended = watched.iter().zip(&polled[1..]).filter(|(_, one)| is_ready(one));
        let ended: Vec<i32> = ended.map(|((pid, _), _)| *pid).collect();
        let count = is_ready(&polled[0]).then(|| nix::unistd::read(&control, &mut nudges).ok());
        nudges.truncate(count.flatten().unwrap_or(0));
        ended.iter().for_each(|&pid| drop(self.tasks.insert(pid, None)));
        (!ended.is_empty(), nudges)
    }
}

/// Standard input is the folder's control FIFO.
pub(super) fn run(dir: &AttemptDir) -> Result<(), FileError> {
    let vigil: Vigil = dir.read_brief()?;
    let (started_at, is_slurms) = (vigil.started_at, vigil.quarry.quarters().is_some());
    let _ = nix::sys::prctl::set_name(c"anthill-shadow");
    shelter::enter(&vigil.shelter)?;
    let mut shadow = Shadow {
        gauge: Gauge::new(&vigil),
        observer: Observer::of_slurms(dir),
        tail: Tail::new().at(&dir.0)?.0,
        peak: Peak::default(),
        highest_mark: 0,
        tasks: HashMap::new(),
        processes: Vec::new(),
        has_script: false,
    };
    let (began, mut rests_until) = (Instant::now(), Instant::now());
    let (mut seen, mut has_news) = ((began, Timestamp::now()), true);
    loop {
        shadow.gauge.cpu_usec();
        if has_news || Instant::now() >= rests_until {
            rests_until = sparingly(|| shadow.scan()).1;
        }
        let peak_bytes = shadow.peak.bytes(shadow.highest_mark, None);
        shadow.observer.check_among(|| shadow.processes.clone(), |_, _| peak_bytes);
        shadow.observer.ranks.end_check();
        if has_news || !shadow.processes.is_empty() {
            seen = (Instant::now(), Timestamp::now());
        }
        let is_over = expects_no_more_steps(shadow.has_script, seen.0.elapsed());
        if is_slurms && is_over && shadow.processes.is_empty() {
            break;
        }
        let pause = (began.elapsed() / CHECK_SHARE).clamp(FASTEST_CHECK, SLOWEST_CHECK);
        let pause = if is_slurms { pause } else { Duration::from_secs(1) };
        let due = shadow.observer.due().saturating_duration_since(Instant::now());
        let nudges;
        (has_news, nudges) = shadow.listen(pause.min(due) + Duration::from_millis(1));
        while let Ok(Some(reader)) = sys::reap() {
            shadow.tail.note_reaped(reader.pid);
        }
        if nudges.contains(&(Nudge::Stop as u8)) {
            break;
        } else if nudges.contains(&(Nudge::Tail as u8)) {
            shadow.tail.tell(dir);
        }
    }
    let Shadow { mut gauge, observer, tail, peak, highest_mark, .. } = shadow;
    let counted = gauge.io_bytes();
    let uncounted = observer.uncounted_io_bytes();
    let [read_bytes, written_bytes] = [0, 1].map(|n| Some(counted[n] + uncounted[n]));
    let usage = Usage {
        cpu_seconds: Some(gauge.cpu_usec() as f64 / 1e6),
        memory_peak_bytes: Some(peak.bytes(highest_mark, None)),
        read_bytes,
        written_bytes,
        energy_joules: None,
    };
    let (started_at, has_dossier) = (Some(started_at), observer.finish(&usage, tail.finish()));
    let end = Outcome::unmeasured(JobState::Completed, "", seen.1);
    dir.save_outcome(&Outcome { started_at, usage, has_dossier, ..end })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_file_that_the_script_could_write_is_its_log() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let only_named =
            File::options().read(true).custom_flags(nix::libc::O_PATH).open(&file).unwrap();
        let found = [file.reopen().unwrap(), only_named].map(|output| {
            let mut script =
                std::process::Command::new("sleep").arg("60").stdout(output).spawn().unwrap();
            let log = log_of(script.id() as i32);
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
