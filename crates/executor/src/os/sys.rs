//! Safe wrappers for the system calls that have none in `std` or `nix`.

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
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

/// How often to check, 1 ms apart, that other threads have exited. The kernel still counts a thread
/// for a moment after it has been joined.
const THREAD_EXIT_POLLS: u32 = 1000;
/// What a Rust program exits with after a panic.
const PANIC_STATUS: i32 = 101;

/// Makes `command` start in its own session, so that signals from this terminal do not reach it.
pub fn detach(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe and touches no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
}

/// Marks every open descriptor other than 0 to 2 as close-on-exec, so that child programs do not
/// inherit it.
pub fn set_cloexec_on_all() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        if let Some(descriptor @ 3..) = number {
            // SAFETY: this only sets a flag, and fails harmlessly on a closed descriptor.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Fails unless the caller is this process's only thread, in which case nothing else can start
/// another.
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

/// Runs `child` in a new process, which exits with the status that it returns. Fails if there are
/// other threads.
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

/// Resets every signal to its default action. An ignored signal would otherwise stay ignored after
/// `exec`.
pub(crate) fn reset_signal_handlers() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Ignores SIGCHLD, so that the kernel reaps this process's children.
pub(crate) fn auto_reap_children() {
    // SAFETY: ignoring a signal runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

/// Sets this process's niceness, ignoring failure.
pub(crate) fn set_nice(nice: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}

/// Forks and continues in the child, whose counters of children's usage start at zero. The parent
/// exits. Fails if there are other threads.
pub(crate) fn continue_in_child() -> io::Result<()> {
    match checked_fork()? {
        ForkResult::Parent { .. } => exit_now(0),
        ForkResult::Child => Ok(()),
    }
}

/// How many bytes wait in a pipe. Either end can ask.
pub fn unread_bytes(pipe: &File) -> io::Result<usize> {
    let mut count: libc::c_int = 0;
    // SAFETY: this request writes one `int`.
    Errno::result(unsafe { libc::ioctl(pipe.as_raw_fd(), libc::FIONREAD, &mut count) })?;
    Ok(count as usize)
}

/// A reaped child, with the usage of it and of the children that it reaped.
pub(crate) struct ReapedChild {
    pub(crate) pid: Pid,
    pub(crate) status: ExitStatus,
    pub(crate) cpu_seconds: f64,
    /// The peak resident size of any one of those processes.
    pub(crate) peak_rss_bytes: u64,
}

/// Reaps one exited child, if any. `ECHILD` means that there are no children at all.
///
/// nix's `waitpid` would lose the status of a child that a real-time signal killed.
pub(crate) fn reap() -> nix::Result<Option<ReapedChild>> {
    let mut status = 0;
    // SAFETY: `rusage` is only numbers.
    let mut used = unsafe { std::mem::zeroed::<libc::rusage>() };
    // SAFETY: both are valid for the writes.
    let pid = Errno::result(unsafe { libc::wait4(-1, &mut status, libc::WNOHANG, &mut used) })?;
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    Ok((pid > 0).then(|| ReapedChild {
        pid: Pid::from_raw(pid),
        status: ExitStatus::from_raw(status),
        cpu_seconds: seconds(used.ru_utime) + seconds(used.ru_stime),
        peak_rss_bytes: (used.ru_maxrss as u64) << 10,
    }))
}

/// Signals a child that has not been reaped. Unlike nix's `kill`, this accepts real-time signals.
pub(crate) fn signal(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::kill(child.as_raw(), number) };
}

/// Signals the child's process group, or the child itself if it has not created one yet.
pub(crate) fn signal_group(child: Pid, number: i32) {
    // SAFETY: the call takes only numbers.
    if unsafe { libc::killpg(child.as_raw(), number) } != 0 {
        signal(child, number);
    }
}

pub(crate) fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

/// Opens a descriptor that becomes readable when the process dies. This needs Linux 5.3.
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

/// Makes standard input the controlling terminal of the session that this process leads.
pub(crate) fn set_controlling_terminal() -> nix::Result<()> {
    // SAFETY: this request takes a number, and no memory.
    Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map(drop)
}

/// The size of the terminal on standard input, if it is one.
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

/// Attaches a BPF program that the kernel consults whenever a process in the v2 cgroup opens a
/// device.
pub(crate) fn filter_devices(cgroup: &File, program: &[[u8; 8]]) -> io::Result<()> {
    const PROG_LOAD: u32 = 5;
    const PROG_ATTACH: u32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    /// Keeps the programs of parent cgroups, such as systemd's, in effect.
    const ALLOW_MULTI: u32 = 2;
    /// The start of `union bpf_attr`. The kernel treats the rest as zero.
    #[repr(C)]
    struct Load(u32, u32, u64, u64);

    let instructions = program.as_ptr() as u64;
    let licence = c"".as_ptr() as u64;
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
    // Leave room for the most descriptors that one message can carry, so that none stays open
    // unnoticed.
    let mut space = nix::cmsg_space!([RawFd; 253]);
    let mut buffers = [IoSliceMut::new(bytes)];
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

/// Opens a `perf_event_open` counter on one CPU. A read gives the count, the time enabled and the
/// time running.
pub fn open_cpu_counter(kind: u32, event: u32, cpu: i32) -> nix::Result<File> {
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

/// Moves a thread to `SCHED_IDLE`, or back to the normal scheduling policy.
pub fn set_idle(thread: i32, is_idle: bool) {
    let policy = if is_idle { libc::SCHED_IDLE } else { libc::SCHED_OTHER };
    // SAFETY: the parameters are plain numbers, for which zero is valid, and are only read.
    unsafe { libc::sched_setscheduler(thread, policy, &std::mem::zeroed()) };
}

/// Gives this process the idle I/O class, which only some I/O schedulers honour.
pub(crate) fn set_io_idle() {
    const WHO_PROCESS: libc::c_int = 1;
    const CLASS_IDLE: libc::c_int = 3 << 13;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, CLASS_IDLE) };
}

/// Makes this thread run as soon as it wakes, even on a busy CPU, or restores normal scheduling.
/// Children do not inherit this.
pub fn set_low_latency(is_low_latency: bool) {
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
    // Real-time priority needs root. From Linux 6.12, a short time slice at least runs ahead of
    // long ones.
    let _ = is_low_latency && (set(libc::SCHED_FIFO, 1, 0) || set(libc::SCHED_OTHER, 0, 200_000))
        || set(libc::SCHED_OTHER, 0, 0);
}

/// Drops this binary's resident pages. Those that are needed again are reloaded from the page
/// cache.
pub fn release_code() {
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

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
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
        assert!(continue_in_child().is_err());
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
