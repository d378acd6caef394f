//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::Signal;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::{ForkResult, Pid};
use procfs::FromRead;
use procfs::process::Stat;
use tokio::io::unix::AsyncFd;

use crate::step::WindowSize;

/// The kernel still counts a thread for a moment after it has been joined. Polls are 1 ms apart.
const THREAD_EXIT_POLLS: u32 = 1000;
/// What a Rust program exits with after a panic.
const PANIC_STATUS: i32 = 101;

/// Makes `command` start in a session of its own, out of reach of our terminal's signals.
pub fn detach(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe and touches no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
}

/// Keeps the descriptors that we inherited, other than 0 to 2, from the programs that we start.
pub fn seal_descriptors() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        if let Some(descriptor @ 3..) = number {
            // SAFETY: this only sets a flag, and fails harmlessly on a closed descriptor.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Fails unless the caller is this process's only thread. Nobody else can then start another.
fn ensure_single_thread() -> io::Result<()> {
    let mut polls = 0;
    loop {
        let threads = Stat::from_file("/proc/self/stat").map_err(io::Error::other)?.num_threads;
        if threads == 1 {
            return Ok(());
        }
        if polls == THREAD_EXIT_POLLS {
            let why = format!("a process with {threads} threads cannot fork safely");
            return Err(io::Error::other(why));
        }
        polls += 1;
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn checked_fork() -> io::Result<ForkResult> {
    ensure_single_thread()?;
    // SAFETY: with one thread, no other can hold a lock or be halfway through a change, so the
    // child may run any code.
    Ok(unsafe { nix::unistd::fork() }?)
}

/// Exits without running destructors or exit handlers, which belong to the other process.
fn exit_now(status: i32) -> ! {
    // SAFETY: the call takes only a number, and does not return.
    unsafe { libc::_exit(status) }
}

/// Runs `child` in a new process, which exits with what it returns. Fails if there are other
/// threads.
pub(crate) fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    match checked_fork()? {
        ForkResult::Parent { child } => Ok(child),
        // A panic must not unwind into the frames that the child has copied from its parent.
        ForkResult::Child => match catch_unwind(AssertUnwindSafe(child)) {
            Ok(status) => exit_now(status),
            Err(_payload) => exit_now(PANIC_STATUS),
        },
    }
}

/// Undoes any signal being ignored, which would otherwise last through `exec`.
pub(crate) fn default_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Has the kernel reap our children.
pub(crate) fn disown_children() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Sets our niceness, if we may.
pub(crate) fn set_nice(nice: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}

/// Leaves this process to a copy of itself, whose children have used nothing yet.
/// Fails if there are other threads.
pub(crate) fn start_afresh() -> io::Result<()> {
    match checked_fork()? {
        ForkResult::Parent { .. } => exit_now(0),
        ForkResult::Child => Ok(()),
    }
}

/// How many bytes wait in a pipe. Either end can ask.
pub(crate) fn unread_bytes(pipe: &File) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}

/// A dead child, with what it and those that it reaped used.
pub(crate) struct Reaped {
    pub(crate) pid: Pid,
    pub(crate) status: ExitStatus,
    pub(crate) cpu_seconds: f64,
    /// The highest resident size of any one of them.
    pub(crate) mark_bytes: u64,
}

/// Collects one dead child, if any. `ECHILD` means that we have no children at all.
/// nix's `waitpid` would lose the status of a child that a real-time signal killed.
pub(crate) fn reap() -> nix::Result<Option<Reaped>> {
    // SAFETY: `rusage` is only numbers.
    let (mut status, mut used) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both are valid for the writes.
    let pid = Errno::result(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) })?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((pid > 0).then(|| Reaped {
        pid: Pid::from_raw(pid),
        status: ExitStatus::from_raw(status),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        mark_bytes: (used.ru_maxrss as u64) << 10,
    }))
}

/// For a child that has not been reaped. Unlike nix's, this takes real-time signals.
pub(crate) fn signal(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(child.as_raw(), number) };
}

/// The same for the child's process group, or until it has made one, for the child.
pub(crate) fn signal_group(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    if unsafe { libc::killpg(child.as_raw(), number) } != 0 {
        signal(child, number);
    }
}

pub(crate) fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

/// Becomes readable when the process dies. Linux has these from 5.3.
pub(crate) fn pidfd(pid: i32) -> Option<OwnedFd> {
    // SAFETY: the call takes only numbers, and nothing else holds the descriptor that it makes.
    unsafe {
        let made = libc::syscall(libc::SYS_pidfd_open, pid, 0);
        (made >= 0).then(|| OwnedFd::from_raw_fd(made as RawFd))
    }
}

pub(crate) fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as it is held.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Makes standard input the controlling terminal of the session that we lead.
pub(crate) fn take_terminal() -> nix::Result<()> {
    // SAFETY: this request takes a number, and no memory.
    Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map(drop)
}

/// Of the terminal that is standard input, if it is one.
pub fn window_size() -> Option<WindowSize> {
    let mut size = libc::winsize { ws_row: 0, ws_col: 0, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request writes one `winsize`.
    let is_known = unsafe { libc::ioctl(0, libc::TIOCGWINSZ, &mut size) } == 0;
    is_known.then_some(WindowSize { rows: size.ws_row, columns: size.ws_col })
}

pub(crate) fn resize(terminal: &OwnedFd, WindowSize { rows, columns }: WindowSize) {
    let size = libc::winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 };
    // SAFETY: this request reads one `winsize`.
    unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCSWINSZ, &size) };
}

/// Has the kernel ask a BPF program whenever a process in the v2 cgroup opens a device.
pub(crate) fn filter_devices(cgroup: &File, program: &[[u8; 8]]) -> io::Result<()> {
    const PROG_LOAD: u32 = 5;
    const PROG_ATTACH: u32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    /// Those of parents, such as systemd's, then still count.
    const ALLOW_MULTI: u32 = 2;
    /// The kernel takes the rest of `union bpf_attr` to be zero.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);

    let (instructions, licence) = (program.as_ptr() as u64, c"".as_ptr() as u64);
    let load = Load(TYPE_CGROUP_DEVICE, program.len() as u32, instructions, licence);
    // SAFETY: the kernel only reads `load` and what it points to, which outlive the call.
    let loaded = Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of_val(&load))
    })?;
    // SAFETY: the kernel has just made this descriptor, and nothing else holds it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as RawFd) };
    let attach =
        [cgroup.as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads `attach`.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach))
    })?;
    Ok(())
}

/// Receives some bytes, and the descriptors sent with them.
pub(crate) fn receive_descriptors(
    socket: &UnixStream,
    bytes: &mut [u8],
) -> io::Result<(usize, Vec<OwnedFd>)> {
    // Room for the most that one message can bring, so that none stays open unseen.
    let (mut space, mut buffers) = (nix::cmsg_space!([RawFd; 253]), [IoSliceMut::new(bytes)]);
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    let mut owned = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just made these descriptors, and nothing else holds them.
            owned.extend(received.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    Ok((message.bytes, owned))
}

/// Counts an event of `perf_event_open` on one CPU. A read gives the count, and for how long it has
/// been enabled and counting.
pub(crate) fn count_on_cpu(kind: u32, event: u32, cpu: i32) -> nix::Result<File> {
    use perf_event_open_sys::bindings as perf;
    let mut wanted =
        perf::perf_event_attr { size: perf::PERF_ATTR_SIZE_VER5, ..Default::default() };
    (wanted.type_, wanted.config) = (kind, event.into());
    wanted.read_format =
        (perf::PERF_FORMAT_TOTAL_TIME_ENABLED | perf::PERF_FORMAT_TOTAL_TIME_RUNNING).into();
    // SAFETY: the kernel reads `wanted`, and nothing else holds the descriptor that it makes.
    unsafe {
        let made = perf_event_open_sys::perf_event_open(
            &mut wanted,
            -1,
            cpu,
            -1,
            perf::PERF_FLAG_FD_CLOEXEC.into(),
        );
        Ok(File::from_raw_fd(Errno::result(made)?))
    }
}

/// Gives a thread only the CPU time that nothing else wants, or makes it ordinary again.
pub(crate) fn set_idle(thread: i32, is_idle: bool) {
    let policy = if is_idle { libc::SCHED_IDLE } else { libc::SCHED_OTHER };
    // SAFETY: the parameters are plain numbers, for which zero is valid, and are only read.
    unsafe { libc::sched_setscheduler(thread, policy, &std::mem::zeroed()) };
}

/// Gives this process only the disk time that nothing else wants, under a scheduler that cares.
pub(crate) fn set_io_idle() {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, CLASS_IDLE) };
}

/// Has this thread run as soon as it wakes, even on a busy CPU, or again only in its turn. Its
/// children do not inherit that.
pub(crate) fn set_punctual(is_punctual: bool) {
    let set = |policy: libc::c_int, sched_priority, sched_runtime| {
        let wanted = libc::sched_attr {
            size: size_of::<libc::sched_attr>() as u32,
            sched_policy: policy as u32,
            sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64,
            sched_nice: 0,
            sched_priority,
            sched_runtime,
            sched_deadline: 0,
            sched_period: 0,
        };
        // SAFETY: the kernel only reads `wanted`.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &wanted, 0) == 0 }
    };
    // Real time takes root. From Linux 6.12, a short slice at least goes ahead of long ones.
    let _ = is_punctual && (set(libc::SCHED_FIFO, 1, 0) || set(libc::SCHED_OTHER, 0, 200_000))
        || set(libc::SCHED_OTHER, 0, 0);
}

/// Unmaps the pages of our own binary. Those that are needed again come back from the cache.
pub(crate) fn release_code() {
    use procfs::process::{MMPermissions, MMapPath, Process};
    let Ok(us) = Process::myself() else { return };
    let (Ok(binary), Ok(maps)) = (us.exe(), us.smaps()) else { return };
    for map in maps {
        let is_as_on_disk =
            ["Anonymous", "Swap"].iter().all(|name| map.extension.map.get(*name) == Some(&0));
        if matches!(&map.pathname, MMapPath::Path(path) if *path == binary)
            && !map.perms.contains(MMPermissions::WRITE)
            && is_as_on_disk
        {
            let (start, end) = map.address;
            // SAFETY: nothing has written or can write to the range, so it will read as it does now.
            unsafe { libc::madvise(start as *mut _, (end - start) as usize, libc::MADV_DONTNEED) };
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};

    use super::*;

    fn exit_status(pid: Pid) -> i32 {
        match waitpid(pid, None) {
            Ok(WaitStatus::Exited(_, status)) => status,
            _ => -1,
        }
    }

    /// Runs `test` in a process that starts with one thread, and returns its exit status.
    fn in_own_process(test: fn() -> i32) -> i32 {
        // SAFETY: the child takes only locks that the C library resets after a fork.
        match unsafe { nix::unistd::fork() }.unwrap() {
            ForkResult::Parent { child } => exit_status(child),
            ForkResult::Child => exit_now(catch_unwind(test).unwrap_or(-2)),
        }
    }

    #[test]
    fn a_process_with_another_thread_may_not_fork() {
        let (_keep_waiting, wait) = std::sync::mpsc::channel::<()>();
        std::thread::spawn(move || wait.recv());
        let refusal = fork(|| 0).unwrap_err().to_string();
        assert!(refusal.contains("threads cannot fork"), "{refusal}");
        assert!(start_afresh().is_err());
    }

    #[test]
    fn a_panic_ends_the_child_before_it_reaches_the_parents_frames() {
        let status = in_own_process(|| {
            fork(|| std::panic::resume_unwind(Box::new(()))).map_or(-3, exit_status)
        });
        assert_eq!(status, PANIC_STATUS);
        assert_eq!(in_own_process(|| fork(|| 7).map_or(-3, exit_status)), 7);
    }
}
