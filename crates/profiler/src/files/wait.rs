//! Decides what a thread in a system call is waiting for.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_protocol::job::stacks::Activity;
use nix::libc;

use super::arguments;
use super::counters::{READ, WRITE};
use super::process_files::ProcessFiles;
use super::target::{Target, is_unix_socket};
use crate::process::fd_cache;
use crate::syscall::{Operation, Syscall};

/// What a thread waits for.
#[derive(Debug, Clone, PartialEq)]
pub struct Wait {
    pub activity: Activity,
    /// The file or folder, if the activity is storage and the call names one.
    pub path: Option<Arc<str>>,
}

impl From<Activity> for Wait {
    fn from(activity: Activity) -> Self {
        Self { activity, path: None }
    }
}

/// The order of precedence for a call that watches several kinds of descriptor. The first kind that
/// is present is what the call waits for. Pipes and eventfds come last, since an event loop nearly
/// always watches one only so that it can be woken.
const PRECEDENCE: [Activity; 4] =
    [Activity::Gpu, Activity::Network, Activity::Processes, Activity::Threads];

/// The thread that is making a call.
pub(super) struct Caller<'a> {
    pub(super) pid: i32,
    pub(super) tid: i32,
    pub(super) memory: Option<&'a File>,
    pub(super) files: &'a mut ProcessFiles,
}

impl Caller<'_> {
    pub(super) fn wait(&mut self, call: Syscall) -> Wait {
        let [first, second, third] = call.arguments;
        let number = first as i32;
        let memory = self.memory;
        let vector_bytes = || arguments::vector_bytes(memory, second, third);
        match call.operation {
            Operation::Read => self.transfer(number, READ, Some(third)),
            Operation::Write => self.transfer(number, WRITE, Some(third)),
            Operation::ReadVector => self.transfer(number, READ, vector_bytes()),
            Operation::WriteVector => self.transfer(number, WRITE, vector_bytes()),
            Operation::OnDescriptor => self.on_descriptor(number),
            // Use the descriptor's last known target, since the kernel frees the number before it
            // flushes the file.
            Operation::Close => match self.files.last_target(number) {
                Some(file @ Target::File(_)) => self.on_target(Some(file), None),
                Some(_) => Activity::Computing.into(),
                None => Activity::Storage.into(),
            },
            Operation::Control => match second as i32 {
                libc::F_SETLK | libc::F_SETLKW | libc::F_OFD_SETLK | libc::F_OFD_SETLKW => {
                    self.on_descriptor(number)
                }
                _ => Activity::Computing.into(),
            },
            Operation::Splice => self.copy(number, third as i32),
            Operation::SendFile => self.copy(second as i32, number),
            Operation::Open => {
                self.files.wake();
                if self.is_in_named_pipe() {
                    Activity::Processes.into()
                } else {
                    self.on_path(call)
                }
            }
            Operation::OnPath => self.on_path(call),
            Operation::Storage => Activity::Storage.into(),
            Operation::Poll => self.watch(arguments::polled(memory, call.arguments)).into(),
            Operation::Select => self.watch(arguments::selected(memory, call.arguments)).into(),
            Operation::Epoll => self.epoll(number).into(),
            Operation::Futex => Activity::Threads.into(),
            Operation::Sleep => Activity::Sleep.into(),
            Operation::Processes => Activity::Processes.into(),
            // Only sleeps, futexes and `poll` are restarted through `restart_syscall`. The
            // registers still hold the original call's arguments.
            Operation::Restart => match self.kernel_function() {
                name if name.contains("futex") => Activity::Threads.into(),
                name if name.contains("poll") => {
                    self.wait(Syscall { operation: Operation::Poll, ..call })
                }
                _ => Activity::Sleep.into(),
            },
            Operation::Other => Activity::Computing.into(),
        }
    }

    /// The kernel function in which the thread is blocked.
    fn kernel_function(&self) -> String {
        let file = File::open(format!("/proc/{}/task/{}/wchan", self.pid, self.tid));
        file.ok().and_then(|file| fd_cache::read_start(&file)).unwrap_or_default()
    }

    /// Whether the thread is blocked on a named pipe. Such a pipe has a path like any file's, so
    /// only the kernel function that the thread is in reveals it.
    fn is_in_named_pipe(&self) -> bool {
        let function = self.kernel_function();
        ["pipe_read", "pipe_write", "pipe_wait", "fifo_open", "wait_for_partner"]
            .iter()
            .any(|name| function.contains(name))
    }

    /// A sample of a running thread is handled a little later, when a brief file is closed again.
    fn target(&mut self, number: i32) -> Option<Target> {
        self.files.look(number).or_else(|| self.files.last_target(number))
    }

    fn transfer(&mut self, number: i32, direction: usize, bytes: Option<u64>) -> Wait {
        let mut target = self.target(number);
        if self.files.may_be_named_pipe(number) && self.is_in_named_pipe() {
            self.files.mark_named_pipe(number);
            target = Some(Target::Pipe);
        }
        if let Some(bytes) = bytes {
            self.files.note_call(self.tid, number, direction, bytes);
        }
        self.on_target(target, Some(number))
    }

    /// What a copy between two descriptors waits for. If only one of them is a file, the copy is
    /// assumed to wait for the other.
    fn copy(&mut self, from: i32, to: i32) -> Wait {
        let source = self.on_descriptor(from);
        if source.activity == Activity::Storage { self.on_descriptor(to) } else { source }
    }

    fn on_descriptor(&mut self, number: i32) -> Wait {
        let target = self.target(number);
        self.on_target(target, Some(number))
    }

    fn on_path(&self, call: Syscall) -> Wait {
        match arguments::path(self.pid, self.memory, call.arguments) {
            Some(path) => self.on_target(Some(Target::of_name(&path)), None),
            None => Activity::Storage.into(),
        }
    }

    fn on_target(&self, target: Option<Target>, number: Option<i32>) -> Wait {
        let activity = match target {
            Some(Target::File(path)) => {
                return Wait { activity: Activity::Storage, path: Some(path) };
            }
            Some(Target::Socket) if number.is_some_and(|it| is_unix_socket(self.pid, it)) => {
                Activity::Processes
            }
            Some(Target::Socket | Target::Fabric) => Activity::Network,
            Some(Target::Pipe | Target::Terminal | Target::Notifier) => Activity::Processes,
            Some(Target::Gpu) => Activity::Gpu,
            Some(Target::Event) => Activity::Threads,
            Some(Target::Timer) => Activity::Sleep,
            Some(Target::Null | Target::Virtual) | None => Activity::Computing,
        };
        activity.into()
    }

    fn watch(&self, numbers: Option<Vec<i32>>) -> Activity {
        let Some(numbers) = numbers else { return Activity::Processes };
        let activity = |number| {
            match self.on_target(Target::of_descriptor(self.pid, number), Some(number)).activity {
                // A regular file is always ready, so a path that is being polled must be a named
                // pipe.
                Activity::Storage => Activity::Processes,
                other => other,
            }
        };
        let watched = Vec::from_iter(numbers.into_iter().map(activity));
        PRECEDENCE.into_iter().find(|it| watched.contains(it)).unwrap_or(Activity::Sleep)
    }

    /// What a call on an epoll instance waits for. The kernel can only list all of an instance's
    /// descriptors at once, so the answer is cached, and for longer if the list is long.
    fn epoll(&mut self, number: i32) -> Activity {
        let now = Instant::now();
        self.files.epolls.retain(|&(_, _, expiry)| expiry > now);
        if let Some(&(_, activity, _)) = self.files.epolls.iter().find(|it| it.0 == number) {
            return activity;
        }
        let (numbers, count) = arguments::epolled(self.pid, number).unzip();
        let activity = self.watch(numbers);
        let lifetime = Duration::from_millis(100 + 5 * count.unwrap_or(0) as u64);
        self.files.epolls.push((number, activity, now + lifetime));
        activity
    }
}
