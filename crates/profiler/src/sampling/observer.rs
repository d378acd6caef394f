//! Makes an [`Observation`] of a running or blocked thread: unwinds its stack, names the frames, and
//! decides what the thread was doing.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use anthill_protocol::job::attempt_profile::MpiFamily;
use anthill_protocol::job::slurm::{MPI_DAEMONS, MPI_LAUNCHERS};
use anthill_protocol::job::stacks::Activity;
use anthill_stacks::{FrameId, Recorder};
use anthill_unwind::{Location, Registers, Target, Unwound};
use nix::unistd::geteuid;
use procfs::process::Stat;

use super::inspector::Inspector;
use super::perf_event::{CpuSample, SLOW_PERIOD, SLOW_PYTHON_PERIOD};
use super::roles;
use super::stack::{self, NamedStack, Observation, StackNamer};
use crate::files::{FileTracker, Wait};
use crate::process::tree;
use crate::syscall::{BlockedThread, Syscall};

/// The program that a process is running, until its next `exec`.
pub(super) struct Image {
    pub(super) pid: i32,
    pub(super) command: String,
    command_frame: FrameId,
    /// The addresses of the stack and the environment, which tell one image from the next.
    layout: (u64, Option<u64>),
    /// Whether the program only starts other processes and waits for them. Its stacks would tell the
    /// user nothing, so they are not unwound.
    pub(super) is_launcher: bool,
    /// `None` until the first stack is needed, and `Some(None)` if the process cannot be read.
    target: Option<Option<Target>>,
    pub(super) mpi: Option<MpiFamily>,
    pub(super) is_python: bool,
}

fn is_launcher(Stat { pid, comm, .. }: &Stat) -> bool {
    let identity = |path: &str| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let is_anthill = || identity(&format!("/proc/{pid}/exe")) == identity("/proc/self/exe");
    MPI_DAEMONS.iter().chain(&MPI_LAUNCHERS).any(|name| comm.starts_with(name))
        || comm == "srun"
        || comm.starts_with("anthill") && is_anthill()
}

impl Image {
    pub(super) fn new(stat: &Stat, recorder: &mut Recorder) -> Self {
        Self {
            pid: stat.pid,
            command: stat.comm.clone(),
            command_frame: stack::command_frame(recorder, &stat.comm),
            layout: (stat.startstack, stat.env_end),
            is_launcher: is_launcher(stat),
            target: None,
            mpi: None,
            is_python: false,
        }
    }

    /// Whether `stat` shows another program. A process that is exiting shows none.
    pub(super) fn is_replaced(&self, stat: &Stat) -> bool {
        stat.vsize > 0
            && (self.command != stat.comm || self.layout != (stat.startstack, stat.env_end))
    }

    fn target(&self) -> Option<&Target> {
        self.target.as_ref()?.as_ref()
    }

    /// The sampling period after the job's fast phase.
    pub(super) fn slow_period(&self) -> Duration {
        if self.is_python { SLOW_PYTHON_PERIOD } else { SLOW_PERIOD }
    }

    pub(super) fn memory(&self) -> Option<&File> {
        self.target()?.memory()
    }

    /// Looks for MPI and Python, which may have been loaded since the last look.
    pub(super) fn detect_libraries(&mut self) {
        self.is_python = self.target().is_some_and(Target::is_python);
        self.mpi = self.target().and_then(|it| roles::mpi_family(it.module_names())).or(self.mpi);
    }
}

/// The tools that all of a job's threads share.
pub(super) struct Observer {
    pub(super) recorder: Recorder,
    pub(super) namer: StackNamer,
    pub(super) files: FileTracker,
    pub(super) inspector: Box<dyn Inspector>,
    locations: Vec<Location>,
}

impl Observer {
    pub(super) fn new(mut recorder: Recorder, inspector: Box<dyn Inspector>) -> Self {
        let namer = StackNamer::new(&mut recorder);
        Self { recorder, namer, files: FileTracker::default(), inspector, locations: Vec::new() }
    }

    /// An observation of a command's thread whose stack is unknown.
    pub(super) fn without_stack(&self, command_frame: FrameId, activity: Activity) -> Observation {
        let frames = [command_frame, self.namer.notes.not_sampled].into();
        Observation { frames, activity, file: None, code: None, is_in_syscall: false }
    }

    pub(super) fn unsampled(&self, image: &Image, activity: Activity) -> Observation {
        self.without_stack(image.command_frame, activity)
    }

    /// Opens the process's memory and reads its mappings, unless that has been done. This cannot be
    /// done once the process has exited.
    pub(super) fn attach(&mut self, image: &mut Image) {
        if image.target.is_none() && !image.is_launcher {
            // A job of root's has a profiler that runs as root. Such a job can start another user's
            // program, which the profiler must not parse.
            let may_parse = !geteuid().is_root() || tree::real_uid(image.pid) == Some(0);
            let attach =
                || self.namer.unwinder.attach(image.pid, self.inspector.open_memory(image.pid));
            image.target = Some(may_parse.then(attach).flatten());
            image.detect_libraries();
        }
    }

    fn unwind(
        &mut self,
        image: &mut Image,
        tid: i32,
        registers: Registers,
        copied: &[u8],
    ) -> Option<(NamedStack, Unwound)> {
        self.attach(image);
        let target = image.target.as_mut()?.as_mut()?;
        let unwound =
            self.namer.unwinder.unwind(target, tid, registers, copied, &mut self.locations);
        if self.locations.is_empty() {
            return None;
        }
        let locations = (&self.locations[..], unwound.reached_root);
        let has_mpi = image.mpi.is_some();
        let stack = self.namer.name(&mut self.recorder, image.command_frame, locations, has_mpi);
        Some((stack, unwound))
    }

    /// Makes an observation from a CPU sample. Also returns whether the stack was deeper than the
    /// sample's copy of it.
    pub(super) fn observe_running(
        &mut self,
        image: &mut Image,
        tid: i32,
        sample: &CpuSample,
    ) -> (Observation, bool) {
        let Some((mut stack, unwound)) = self.unwind(image, tid, sample.registers, sample.stack)
        else {
            return (self.unsampled(image, Activity::Computing), false);
        };
        // Use the arguments only if the thread is just past a system call instruction. Before that,
        // the registers may not hold them yet.
        let arguments = sample.arguments.filter(|_| unwound.is_after_syscall);
        let call = stack.c_functions.iter().find_map(|&frame| {
            Syscall::from_wrapper(
                &self.recorder.get(frame).name,
                arguments.unwrap_or([u64::MAX; 3]),
            )
        });
        let wait = call.filter(|_| arguments.is_some());
        let wait = wait.map(|call| self.files.classify(image.pid, tid, image.memory(), call));
        // Copying data to a pipe, or setting up a sleep, is work and not a wait.
        let wait =
            wait.filter(|wait| !matches!(wait.activity, Activity::Processes | Activity::Sleep));
        let (activity, file) = match (stack.implied, wait) {
            (_, Some(Wait { activity: Activity::Storage, path })) => (Activity::Storage, path),
            (Some(implied), _) => (implied, None),
            (None, Some(Wait { activity, path })) => (activity, path),
            (None, None) => (Activity::Computing, None),
        };
        if sample.is_in_kernel && !unwound.is_after_syscall && activity == Activity::Computing {
            stack.frames.push(self.namer.notes.page_faults);
        }
        let observation = Observation {
            frames: stack.frames.into(),
            activity,
            file,
            code: (!sample.is_in_kernel).then_some(stack.code),
            is_in_syscall: unwound.is_after_syscall || call.is_some(),
        };
        (observation, unwound.read_live_memory)
    }

    pub(super) fn observe_blocked(
        &mut self,
        image: &mut Image,
        tid: i32,
        blocked: BlockedThread,
    ) -> Observation {
        if image.is_launcher {
            return self.unsampled(image, Activity::Processes);
        }
        let registers = Registers { ip: blocked.ip, sp: blocked.sp, fp: None, lr: None };
        let stack = self.unwind(image, tid, registers, &[]).map(|(stack, _)| stack);
        let Wait { mut activity, path } = match blocked.call {
            Some(call) => self.files.classify(image.pid, tid, image.memory(), call),
            None => Wait { activity: Activity::Storage, path: None },
        };
        let Some(mut stack) = stack else {
            return Observation { file: path, ..self.unsampled(image, activity) };
        };
        if blocked.call.is_none() {
            stack.frames.push(self.namer.notes.page_faults);
        }
        // Use the activity that the frames imply only if the program made the call. MPI and GPU
        // drivers have threads of their own, which sleep without holding anything up.
        if let Some(implied) = stack.implied
            && stack.is_called_by_program
            && activity != Activity::Storage
        {
            activity = implied;
        }
        let is_in_syscall = blocked.call.is_some();
        Observation { frames: stack.frames.into(), activity, file: path, code: None, is_in_syscall }
    }
}
