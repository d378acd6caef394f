//! Tells files from pipes, sockets and devices by their names, since `stat` can hang on a dead file
//! server.

use std::ffi::CString;
use std::path::Path;
use std::sync::Arc;

use nix::libc;

use crate::process::descriptor;

/// What a descriptor or a path refers to.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Target {
    /// A regular file, a folder or a block device.
    File(Arc<str>),
    /// A socket of any family. [`is_unix_socket`] tells them apart.
    Socket,
    /// An RDMA device.
    Fabric,
    Pipe,
    Terminal,
    Gpu,
    /// An eventfd, with which one thread wakes another.
    Event,
    Timer,
    /// Another source of notifications, such as a pidfd or an inotify instance.
    Notifier,
    Null,
    /// Data that the kernel makes up or keeps in memory, as in `/proc` and `/dev/zero`.
    Virtual,
}

impl Target {
    pub(super) fn of_descriptor(pid: i32, number: i32) -> Option<Self> {
        Some(Self::of_name(&descriptor::link(pid, number)?.to_string_lossy()))
    }

    pub(super) fn of_name(name: &str) -> Self {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        match name {
            "/dev/null" => Self::Null,
            "/proc" | "/sys" => Self::Virtual,
            "anon_inode:[eventfd]" => Self::Event,
            "anon_inode:[timerfd]" => Self::Timer,
            _ if starts(&["socket:"]) => Self::Socket,
            _ if starts(&["pipe:"]) => Self::Pipe,
            _ if starts(&["/dev/infiniband/", "anon_inode:[infiniband"]) => Self::Fabric,
            _ if !starts(&["/"]) => Self::Notifier,
            _ if starts(&["/proc/", "/sys/", "/memfd:"]) => Self::Virtual,
            _ if starts(&["/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg"]) => Self::Gpu,
            _ if starts(&["/dev/pts/", "/dev/tty", "/dev/ptmx", "/dev/console"]) => Self::Terminal,
            _ if name.strip_prefix("/dev/").is_some_and(|device| !holds_data(device)) => {
                Self::Virtual
            }
            _ => Self::File(name.strip_suffix(" (deleted)").unwrap_or(name).into()),
        }
    }

    /// Whether bulk data that is not a file's can be read from this, and written to it.
    pub(super) fn carries_other_traffic(&self) -> [bool; 2] {
        match self {
            Self::Socket | Self::Pipe | Self::Virtual => [true, true],
            Self::Terminal | Self::Null => [false, true],
            _ => [false, false],
        }
    }
}

/// Whether a name below `/dev` is a block device or a file in shared memory.
fn holds_data(device: &str) -> bool {
    device.starts_with("shm/") || Path::new("/sys/class/block").join(device).exists()
}

/// Asks the socket for its protocol, which is much cheaper than searching `/proc/net/unix`.
#[allow(unsafe_code)]
pub(super) fn is_unix_socket(pid: i32, number: i32) -> bool {
    let Ok(path) = CString::new(format!("/proc/{pid}/fd/{number}")) else { return false };
    let mut protocol = [0u8; 32];
    let name = c"system.sockprotoname";
    // SAFETY: both strings end in a NUL, and the kernel writes at most `protocol.len()` bytes.
    unsafe {
        libc::getxattr(path.as_ptr(), name.as_ptr(), protocol.as_mut_ptr().cast(), protocol.len())
    };
    protocol.starts_with(b"UNIX")
}
