//! What a system call means, from its number or from the name of its C library wrapper.

use nix::libc::{self, c_long};

/// A thread that is not running, as `/proc/PID/task/TID/syscall` describes it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct BlockedThread {
    /// `None` if the thread is blocked outside a system call, as in a page fault.
    pub call: Option<Syscall>,
    pub sp: u64,
    pub ip: u64,
}

impl BlockedThread {
    /// Returns `None` for a running thread.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace();
        let number: c_long = words.next()?.parse().ok()?;
        let mut next = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        let mut call = None;
        if number >= 0 {
            let [a, b, c, ..] = [next()?, next()?, next()?, next()?, next()?, next()?];
            call = Some(Syscall::from_number(number, [a, b, c]));
        }
        Some(Self { call, sp: next()?, ip: next()? })
    }
}

/// A system call, with its first three arguments.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Syscall {
    pub(crate) operation: Operation,
    pub(crate) arguments: [u64; 3],
}

/// A group of system calls that wait for the same thing, and name it in the same arguments.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Operation {
    /// Takes a descriptor, a buffer and a size.
    Read,
    Write,
    /// Takes a descriptor, an array of buffers and its length.
    ReadVector,
    WriteVector,
    /// Any other call whose first argument is a descriptor.
    OnDescriptor,
    Close,
    /// `fcntl`, of which only the locking commands wait.
    Control,
    /// Copies from the descriptor in the first argument to that in the third.
    Splice,
    /// Copies from the descriptor in the second argument to that in the first.
    SendFile,
    /// Takes a path, or a folder's descriptor and a path.
    Open,
    OnPath,
    /// Waits for storage without naming a file.
    Storage,
    Poll,
    Select,
    Epoll,
    Futex,
    Sleep,
    /// Waits for a child, a signal or another process's message.
    Processes,
    /// Continues a timed wait after the thread was stopped.
    Restart,
    Other,
}

impl Syscall {
    pub fn from_number(number: c_long, arguments: [u64; 3]) -> Self {
        Self { operation: operation_of_number(number), arguments }
    }

    /// The call that a function of the C library makes, given the registers of the system call.
    /// Returns `None` for a function that is not a known wrapper.
    pub fn from_wrapper(libc_function: &str, arguments: [u64; 3]) -> Option<Self> {
        let mut name = libc_function.split('@').next()?;
        for prefix in ["GI_", "libc_"] {
            name = name.trim_start_matches('_').trim_start_matches(prefix);
        }
        let name = name.trim_start_matches('_').trim_end_matches("_nocancel");
        Some(Self { operation: operation_of_wrapper(name.trim_end_matches("64"))?, arguments })
    }
}

// The libc crate lacks these for some targets.
const SYS_IO_PGETEVENTS: c_long = if cfg!(target_arch = "x86_64") { 333 } else { 292 };
const SYS_SENDFILE: c_long = if cfg!(target_arch = "x86_64") { 40 } else { 71 };

#[rustfmt::skip]
#[allow(non_upper_case_globals)]
fn operation_of_number(number: c_long) -> Operation {
    use libc::*;
    match number {
        SYS_read | SYS_pread64 => Operation::Read,
        SYS_write | SYS_pwrite64 => Operation::Write,
        SYS_readv | SYS_preadv | SYS_preadv2 => Operation::ReadVector,
        SYS_writev | SYS_pwritev | SYS_pwritev2 => Operation::WriteVector,
        SYS_fsync | SYS_fdatasync | SYS_sync_file_range | SYS_syncfs | SYS_fstat | SYS_fstatfs
        | SYS_ftruncate | SYS_fallocate | SYS_flock | SYS_getdents64 | SYS_lseek | SYS_readahead
        | SYS_fchmod | SYS_fchown | SYS_fgetxattr | SYS_fsetxattr | SYS_ioctl | SYS_vmsplice
        | SYS_tee | SYS_accept | SYS_accept4 | SYS_connect | SYS_recvfrom | SYS_recvmsg
        | SYS_recvmmsg | SYS_sendto | SYS_sendmsg | SYS_sendmmsg => Operation::OnDescriptor,
        SYS_close => Operation::Close,
        SYS_fcntl => Operation::Control,
        SYS_splice | SYS_copy_file_range => Operation::Splice,
        SYS_SENDFILE => Operation::SendFile,
        SYS_openat | SYS_openat2 => Operation::Open,
        SYS_newfstatat | SYS_statx | SYS_statfs | SYS_faccessat | SYS_faccessat2 | SYS_readlinkat
        | SYS_renameat | SYS_renameat2 | SYS_unlinkat | SYS_mkdirat | SYS_mknodat | SYS_linkat
        | SYS_truncate | SYS_chdir | SYS_fchmodat | SYS_fchownat | SYS_utimensat | SYS_getxattr
        | SYS_lgetxattr | SYS_setxattr | SYS_listxattr | SYS_llistxattr => Operation::OnPath,
        SYS_sync | SYS_msync | SYS_symlinkat | SYS_io_submit | SYS_io_getevents
        | SYS_IO_PGETEVENTS | SYS_io_uring_enter => Operation::Storage,
        SYS_ppoll => Operation::Poll,
        SYS_pselect6 => Operation::Select,
        SYS_epoll_pwait | SYS_epoll_pwait2 => Operation::Epoll,
        SYS_futex | SYS_futex_waitv => Operation::Futex,
        SYS_nanosleep | SYS_clock_nanosleep => Operation::Sleep,
        // A shell waits for its children in `sigsuspend`, and `clone` waits for a vfork child.
        SYS_wait4 | SYS_waitid | SYS_rt_sigsuspend | SYS_rt_sigtimedwait | SYS_clone | SYS_clone3
        | SYS_semop | SYS_semtimedop | SYS_msgrcv | SYS_msgsnd | SYS_mq_timedreceive
        | SYS_mq_timedsend => Operation::Processes,
        SYS_restart_syscall => Operation::Restart,
        _ => operation_of_legacy_number(number),
    }
}

/// The calls that newer architectures have replaced with more general ones.
#[cfg(target_arch = "x86_64")]
#[rustfmt::skip]
#[allow(non_upper_case_globals)]
fn operation_of_legacy_number(number: c_long) -> Operation {
    use libc::*;
    match number {
        SYS_getdents => Operation::OnDescriptor,
        SYS_open | SYS_creat => Operation::Open,
        SYS_stat | SYS_lstat | SYS_access | SYS_readlink | SYS_rename | SYS_unlink | SYS_mkdir
        | SYS_rmdir | SYS_link | SYS_chmod | SYS_chown | SYS_lchown => Operation::OnPath,
        SYS_symlink => Operation::Storage,
        SYS_poll => Operation::Poll,
        SYS_select => Operation::Select,
        SYS_epoll_wait => Operation::Epoll,
        SYS_pause => Operation::Sleep,
        SYS_vfork => Operation::Processes,
        _ => Operation::Other,
    }
}

#[cfg(not(target_arch = "x86_64"))]
fn operation_of_legacy_number(_: c_long) -> Operation {
    Operation::Other
}

fn operation_of_wrapper(name: &str) -> Option<Operation> {
    Some(match name {
        "read" | "pread" => Operation::Read,
        "write" | "pwrite" => Operation::Write,
        "readv" | "preadv" | "preadv2" | "preadv64v2" => Operation::ReadVector,
        "writev" | "pwritev" | "pwritev2" | "pwritev64v2" => Operation::WriteVector,
        "fsync" | "fdatasync" | "sync_file_range" | "syncfs" | "fstat" | "fxstat" | "ftruncate"
        | "fallocate" | "posix_fallocate" | "posix_fadvise" | "flock" | "getdents" | "lseek"
        | "llseek" | "ioctl" | "accept" | "accept4" | "connect" | "recv" | "recvfrom"
        | "recvmsg" | "send" | "sendto" | "sendmsg" => Operation::OnDescriptor,
        "close" => Operation::Close,
        "fcntl" => Operation::Control,
        "splice" | "copy_file_range" => Operation::Splice,
        "sendfile" => Operation::SendFile,
        "open" | "openat" | "creat" => Operation::Open,
        "stat" | "lstat" | "xstat" | "lxstat" | "fstatat" | "fxstatat" | "statx" | "access"
        | "faccessat" | "readlink" | "readlinkat" | "rename" | "renameat" | "renameat2"
        | "unlink" | "unlinkat" | "mkdir" | "mkdirat" | "rmdir" | "truncate" | "chmod"
        | "utimensat" => Operation::OnPath,
        "sync" | "msync" => Operation::Storage,
        "poll" | "ppoll" => Operation::Poll,
        "select" | "pselect" => Operation::Select,
        "epoll_wait" | "epoll_pwait" | "epoll_pwait2" => Operation::Epoll,
        "nanosleep" | "clock_nanosleep" => Operation::Sleep,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_s_three_forms_are_parsed() {
        let text = format!("{} 0x3 0x7f00 0x200 0x0 0x0 0x0 0x7ffc10 0x4010\n", libc::SYS_write);
        let call = Some(Syscall { operation: Operation::Write, arguments: [3, 0x7f00, 512] });
        let blocked = |call| Some(BlockedThread { call, sp: 0x7ffc10, ip: 0x4010 });
        assert_eq!(BlockedThread::parse(&text), blocked(call));
        assert_eq!(BlockedThread::parse("-1 0x7ffc10 0x4010\n"), blocked(None));
        for other in ["running\n", "", "1 0x3 0x7ffc10 0x4010"] {
            assert_eq!(BlockedThread::parse(other), None);
        }
    }

    #[test]
    fn a_wrapper_is_known_by_any_of_its_aliases() {
        let operation = |name| Syscall::from_wrapper(name, [0; 3]).map(|call| call.operation);
        for name in ["read", "__GI___libc_read", "__pread64_nocancel", "pread64@@GLIBC_2.2.5"] {
            assert_eq!(operation(name), Some(Operation::Read), "{name}");
        }
        assert_eq!(operation("fread"), None);
    }
}
