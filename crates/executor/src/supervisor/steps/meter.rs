//! Measures the tasks of each step on this node, and enforces a step's memory limit.
//!
//! A step's processes are its tasks with their descendants, and the orphans that remain in a task's
//! session. Steps share the job's cgroup, so their limits are enforced by polling.

use std::collections::{BTreeMap, HashMap};
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use anthill_profiler::process::{MemoryUsage, tree};
use anthill_protocol::job::steps::StepUsage;
use nix::libc::SIGKILL;
use nix::unistd::Pid;
use procfs::process::Stat;

use super::history::History;
use crate::attempt::job_dir::{ENDS_STEP, OUT_OF_MEMORY, StepMember};
use crate::os::process::ReapedChild;
use crate::os::signals;
use crate::supervisor::memory_spikes::MemorySpikes;
use crate::usage::job_meter::run_throttled;

/// The longest pause between checks while a step with a memory limit is running.
const LIMIT_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// How much a task may grow beyond the supervisor's size between `fork` and `exec`.
const FORK_GROWTH_BYTES: u64 = 4 << 20;
/// The kernel's flag for a process that has not called `exec` since it was forked.
const PF_FORKNOEXEC: u32 = 0x40;

#[derive(Default)]
struct Task {
    cpu_seconds: f64,
    /// Zero until the task's memory has been measured.
    peak_bytes: u64,
    spikes: MemorySpikes,
    /// The flags to add to the task's wait status.
    flags: i32,
}

impl Task {
    fn add_to(&self, usage: &mut StepUsage) {
        usage.tasks = usage.tasks.saturating_add(1);
        usage.tasks_without_peak =
            usage.tasks_without_peak.saturating_add(u32::from(self.peak_bytes == 0));
        usage.cpu_seconds += self.cpu_seconds;
        usage.memory_peak_bytes = usage.memory_peak_bytes.max(self.peak_bytes);
        usage.task_peak_bytes = usage.task_peak_bytes.max(self.peak_bytes);
        usage.task_peaks_sum_bytes = usage.task_peaks_sum_bytes.saturating_add(self.peak_bytes);
    }
}

/// Each task's processes by the task's pid, and under `None` those that belong to no step.
type Families = HashMap<Option<i32>, Vec<Stat>>;

fn family(families: &Families, task: i32) -> &[Stat] {
    families.get(&Some(task)).map_or(&[][..], Vec::as_slice)
}

/// The current memory of `processes`, and the most that they are known to have had.
fn memory_and_peak(processes: &[Stat], spikes: &mut MemorySpikes) -> (MemoryUsage, u64) {
    let memory = tree::memory(processes);
    spikes.observe(processes.iter().filter_map(|it| Some((it.pid, tree::peak_rss(it.pid)?))));
    (memory, spikes.highest_bytes.max(memory.unreclaimable()))
}

/// A step that has tasks on this node, or had some at the last check.
struct LiveStep {
    member: StepMember,
    tasks: HashMap<i32, Task>,
    /// The usage of the tasks that have ended, and the peak of all tasks together.
    usage: StepUsage,
    has_failed: bool,
    /// Whether SIGKILL has ended a task, or was seen ending one of its processes, since the last check.
    was_just_killed: bool,
}

impl LiveStep {
    fn usage_so_far(&self) -> StepUsage {
        let mut usage = self.usage.clone();
        for task in self.tasks.values() {
            task.add_to(&mut usage);
        }
        usage
    }

    /// Updates the step's usage, and enforces its memory limit.
    fn measure(&mut self, families: &Families) {
        let mut together = MemoryUsage::default();
        for (&pid, task) in &mut self.tasks {
            let processes = family(families, pid);
            if processes.first().is_some_and(|it| it.pid == pid && it.flags & PF_FORKNOEXEC != 0) {
                // The task's memory is still a copy of the supervisor's.
                continue;
            }
            self.was_just_killed |= processes.iter().any(tree::is_being_killed);
            let (memory, peak_bytes) = memory_and_peak(processes, &mut task.spikes);
            task.cpu_seconds = task.cpu_seconds.max(tree::cpu_usec_of(processes) as f64 / 1e6);
            task.peak_bytes = task.peak_bytes.max(peak_bytes);
            // Tasks cannot share anonymous pages, but often map the same shared memory. Dividing
            // that among them exactly would walk the page tables of every rank.
            together.anon += memory.anon;
            together.shmem = together.shmem.max(memory.shmem);
        }
        self.usage.memory_peak_bytes = self.usage.memory_peak_bytes.max(together.unreclaimable());
        if self.member.memory_bytes.is_some_and(|limit| together.unreclaimable() > limit) {
            self.kill_for_memory(families);
        }
    }

    fn kill_for_memory(&mut self, families: &Families) {
        let processes = self
            .tasks
            .keys()
            .flat_map(|&task| family(families, task).iter().map(move |process| (task, process)));
        let size = |process: &Stat| tree::memory(std::slice::from_ref(process)).unreclaimable();
        let Some((task, largest)) = processes.max_by_key(|(_, process)| size(process)) else {
            return;
        };
        signals::send(Pid::from_raw(largest.pid), SIGKILL);
        self.usage.ran_out_of_memory = true;
        self.has_failed = true;
        self.tasks.entry(task).and_modify(|task| task.flags |= OUT_OF_MEMORY);
        if self.member.oom_kills_step {
            self.kill_all(families, OUT_OF_MEMORY | ENDS_STEP);
        }
    }

    fn kill_all(&mut self, families: &Families, flags: i32) {
        for (&pid, task) in &mut self.tasks {
            task.flags |= flags;
            signals::send_to_group(Pid::from_raw(pid), SIGKILL);
            for process in family(families, pid) {
                signals::send(Pid::from_raw(process.pid), SIGKILL);
            }
        }
    }
}

pub(crate) struct StepMeter {
    live: BTreeMap<u64, LiveStep>,
    /// The step of each running task, by pid.
    step_of: HashMap<i32, u64>,
    ended: History<StepUsage>,
    /// The CPU time of all the tasks that have ended.
    ended_cpu_seconds: f64,
    /// Whether any step has had a task here. Until then, the script is the whole job.
    has_had_tasks: bool,
    script_peak_bytes: Option<u64>,
    script_spikes: MemorySpikes,
    /// The earliest time at which another check of the limits fits in the CPU budget.
    next_limit_check: Instant,
}

fn job_processes() -> Vec<Stat> {
    tree::descendants(std::process::id() as i32)
}

/// The most resident memory that a task can have had before it called `exec`.
pub(in crate::supervisor) fn forked_size_bytes() -> u64 {
    tree::peak_rss(std::process::id() as i32).map_or(0, |own| own.bytes + FORK_GROWTH_BYTES)
}

impl StepMeter {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            live: BTreeMap::new(),
            step_of: HashMap::new(),
            ended: History::new(capacity),
            ended_cpu_seconds: 0.0,
            has_had_tasks: false,
            script_peak_bytes: None,
            script_spikes: MemorySpikes::default(),
            next_limit_check: Instant::now(),
        }
    }

    pub(super) fn add_task(&mut self, pid: Pid, member: StepMember) {
        let number = member.step;
        let step = self.live.entry(number).or_insert_with(|| {
            // A step's first tasks can end before its other tasks have started. The step has then
            // been counted as ended, so move it back to the running steps.
            let earlier = self.ended.take(|usage| usage.number == number);
            let (usage, has_failed) =
                earlier.unwrap_or((StepUsage { number, ..StepUsage::default() }, false));
            LiveStep { member, tasks: HashMap::new(), usage, has_failed, was_just_killed: false }
        });
        step.tasks.insert(pid.as_raw(), Task::default());
        self.step_of.insert(pid.as_raw(), number);
        self.has_had_tasks = true;
    }

    /// Records the final usage of a reaped process, if it was a task, and returns the flags for its
    /// wait status. `mapped_files` is the most that the job has been seen to map.
    pub(crate) fn note_reaped(&mut self, reaped: &ReapedChild, mapped_files: u64) -> i32 {
        let pid = reaped.pid.as_raw();
        let step = self.step_of.remove(&pid).and_then(|number| self.live.get_mut(&number));
        let Some(step) = step else { return 0 };
        let mut task = step.tasks.remove(&pid).unwrap_or_default();
        task.cpu_seconds = task.cpu_seconds.max(reaped.cpu_seconds);
        // The kernel's peak survives `exec`, so a small peak may date from when the task was still
        // a fork of the supervisor.
        if reaped.peak_rss_bytes > forked_size_bytes() {
            let mapped_files = mapped_files.max(task.spikes.most_mapped_bytes);
            let peak_bytes = reaped.peak_rss_bytes.saturating_sub(mapped_files);
            task.peak_bytes = task.peak_bytes.max(peak_bytes);
        }
        task.add_to(&mut step.usage);
        self.ended_cpu_seconds += task.cpu_seconds;
        let status = reaped.status;
        let new_signal = status.signal().filter(|signal| !step.usage.signals.contains(signal));
        step.usage.signals.extend(new_signal);
        step.has_failed |= !status.success();
        step.was_just_killed |=
            status.signal() == Some(SIGKILL) || status.code() == Some(128 + SIGKILL);
        task.flags
    }

    /// Groups the job's processes, which must be listed with parents before their children.
    fn families<'p>(&self, processes: impl IntoIterator<Item = &'p Stat>) -> Families {
        let mut task_of = HashMap::<i32, i32>::new();
        let mut families = Families::new();
        let if_task = |pid: i32| self.step_of.contains_key(&pid).then_some(pid);
        for process in processes {
            let parents = task_of.get(&process.ppid).copied();
            let task = if_task(process.pid).or(parents).or(if_task(process.session));
            task_of.extend(task.map(|task| (process.pid, task)));
            families.entry(task).or_default().push(process.clone());
        }
        families
    }

    /// Measures the steps and the script from a scan of all the job's processes.
    pub(crate) fn scan(&mut self, processes: &[&Stat], job_peak_bytes: u64) {
        if !self.has_had_tasks {
            self.script_peak_bytes = Some(job_peak_bytes);
            return;
        }
        let families = self.families(processes.iter().copied());
        for step in self.live.values_mut() {
            step.measure(&families);
        }
        let script_peak =
            families.get(&None).map(|script| memory_and_peak(script, &mut self.script_spikes).1);
        self.script_peak_bytes = self.script_peak_bytes.max(script_peak);
    }

    fn has_limits(&self) -> bool {
        self.live.values().any(|step| step.member.memory_bytes.is_some())
    }

    /// The longest time that may pass between calls of [`Self::enforce_limits`].
    pub(crate) fn check_interval(&self) -> Duration {
        if self.has_limits() { LIMIT_CHECK_INTERVAL } else { Duration::MAX }
    }

    /// Measures the steps that have a memory limit. The scans of the whole job are too rare to
    /// enforce those limits.
    pub(crate) fn enforce_limits(&mut self) {
        if !self.has_limits() || Instant::now() < self.next_limit_check {
            return;
        }
        let ((), next_check) = run_throttled(|| {
            let families = self.families(&job_processes());
            for step in self.live.values_mut().filter(|step| step.member.memory_bytes.is_some()) {
                step.measure(&families);
            }
        });
        self.next_limit_check = next_check;
    }

    /// Marks the step that most likely made the whole job run out of memory: one whose task has just
    /// been killed, or else one that used over half of the job's limit.
    pub(crate) fn blame_for_job_oom(&mut self, job_limit_bytes: Option<u64>) {
        let evidence =
            |step: &LiveStep| (step.was_just_killed, step.usage_so_far().memory_peak_bytes);
        let threshold = (false, job_limit_bytes.map_or(u64::MAX, |limit| limit / 2));
        let suspect = self.live.values_mut().max_by_key(|step| evidence(step));
        if let Some(step) = suspect.filter(|step| evidence(step) > threshold) {
            step.usage.ran_out_of_memory = true;
            step.has_failed = true;
        }
    }

    /// Ends a check, by moving the steps that have no task left to the history.
    pub(crate) fn retire_ended(&mut self) {
        for (_, step) in self.live.extract_if(.., |_, step| step.tasks.is_empty()) {
            self.ended.push(step.usage, step.has_failed);
        }
        for step in self.live.values_mut() {
            step.was_just_killed = false;
        }
    }

    pub(super) fn has_tasks(&self, step: u64) -> bool {
        self.live.get(&step).is_some_and(|step| !step.tasks.is_empty())
    }

    pub(super) fn signal(&self, step: u64, number: i32) {
        for &pid in self.live.get(&step).into_iter().flat_map(|step| step.tasks.keys()) {
            signals::send(Pid::from_raw(pid), number);
        }
    }

    pub(super) fn cancel(&mut self, step: u64) {
        if !self.has_tasks(step) {
            return;
        }
        let families = self.families(&job_processes());
        self.live.entry(step).and_modify(|step| step.kill_all(&families, ENDS_STEP));
    }

    pub(super) fn all(&self) -> Vec<StepUsage> {
        self.ended.iter().cloned().chain(self.live.values().map(LiveStep::usage_so_far)).collect()
    }

    pub(super) fn cpu_seconds(&self) -> f64 {
        let running = self.live.values().flat_map(|step| step.tasks.values());
        self.ended_cpu_seconds + running.map(|task| task.cpu_seconds).sum::<f64>()
    }

    pub(super) fn script_peak_bytes(&self) -> Option<u64> {
        self.script_peak_bytes
    }
}

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use super::*;

    /// Far more than this process's own size.
    const TIB: u64 = 1 << 40;

    /// Runs a task that ends with `status`. It is never signalled, so its pid does not matter.
    fn run(meter: &mut StepMeter, step: u64, status: i32, peak_rss_bytes: u64) {
        let pid = Pid::this();
        meter.add_task(pid, StepMember { step, memory_bytes: None, oom_kills_step: false });
        let status = ExitStatus::from_raw(status);
        meter.note_reaped(&ReapedChild { pid, status, cpu_seconds: 1.0, peak_rss_bytes }, 0);
    }

    #[test]
    fn tasks_of_one_step_are_added_up_even_if_the_first_ends_before_the_second_starts() {
        let mut meter = StepMeter::new(10);
        for peak in [30 * TIB, 10 * TIB] {
            run(&mut meter, 4, 0, peak);
            meter.retire_ended();
        }
        let expected = StepUsage {
            number: 4,
            tasks: 2,
            cpu_seconds: 2.0,
            memory_peak_bytes: 30 * TIB,
            task_peak_bytes: 30 * TIB,
            task_peaks_sum_bytes: 40 * TIB,
            ..StepUsage::default()
        };
        assert_eq!(meter.all(), [expected]);
    }

    #[test]
    fn a_scanned_tasks_final_peak_counts_only_above_the_supervisors_size() {
        let recorded = |peak_rss_bytes| {
            let mut meter = StepMeter::new(10);
            let pid = Pid::this();
            meter.add_task(pid, StepMember { step: 0, memory_bytes: None, oom_kills_step: false });
            for task in meter.live.values_mut().flat_map(|step| step.tasks.values_mut()) {
                task.peak_bytes = 5;
            }
            let status = ExitStatus::from_raw(0);
            meter.note_reaped(&ReapedChild { pid, status, cpu_seconds: 0.0, peak_rss_bytes }, 0);
            meter.all()[0].memory_peak_bytes
        };
        assert_eq!([forked_size_bytes() / 2, 1 << 50].map(recorded), [5, 1 << 50]);
    }

    #[test]
    fn a_small_task_that_no_scan_saw_has_no_peak() {
        let mut meter = StepMeter::new(10);
        run(&mut meter, 0, 0, forked_size_bytes() / 2);
        let usage = meter.all().remove(0);
        assert_eq!((usage.tasks_without_peak, usage.memory_peak_bytes), (1, 0));
    }

    #[test]
    fn a_jobs_lack_of_memory_is_put_down_to_a_killed_step_or_one_with_over_half_of_it() {
        let blamed = |steps: [(i32, u64); 2]| {
            let mut meter = StepMeter::new(10);
            for (step, (status, peak)) in (0..).zip(steps) {
                run(&mut meter, step, status, peak * TIB);
            }
            meter.blame_for_job_oom(Some(100 * TIB));
            meter.all().iter().position(|usage| usage.ran_out_of_memory)
        };
        assert_eq!(blamed([(SIGKILL, 10), (0, 60)]), Some(0));
        assert_eq!(blamed([(0, 10), (0, 51)]), Some(1));
        assert_eq!(blamed([(0, 10), (0, 50)]), None);
    }
}
