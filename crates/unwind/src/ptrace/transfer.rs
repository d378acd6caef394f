//! Completes a transfer that a stop has cut short.
//!
//! A blocking write to a pipe normally returns only when it is complete, and many programs rely on
//! that. A stop ends it early, as a signal would. The tracer then makes the thread issue calls for
//! the remainder, and gives it back its registers with the total as the result.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use nix::NixPath;
use nix::libc::{self, user_regs_struct};
use procfs::FromRead;
use procfs::process::Status;

use super::stop::ERESTARTNOHAND;
use super::tracee::{Stop, Tracee};

/// The kernel moves no more than this in one call.
const MAX_TRANSFER_BYTES: u64 = 0x7fff_f000;
const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
const ERESTARTSYS: i64 = 512;
const IO_EVENT_BYTES: u64 = 32;
const MESSAGE_HEADER_BYTES: u64 = size_of::<libc::mmsghdr>() as u64;
/// The major number of `/dev/zero` and `/dev/urandom`.
const MEMORY_DEVICES: u32 = 1;

/// A system call that has done only part of its work.
pub(super) struct Transfer {
    /// The registers as the call returned.
    original: user_regs_struct,
    remainder: Remainder,
}

/// How to ask for the rest of a transfer.
enum Remainder {
    /// One call of `number` for each buffer. A buffer is an address and a length.
    Buffers {
        number: i64,
        buffers: Vec<(u64, u64)>,
        flags: u64,
    },
    Random,
    /// The same call with a lower count in this argument. The kernel has advanced the offsets.
    Count {
        argument: usize,
    },
    Events,
    /// A `splice` of whatever is still in the pipe.
    PipeContents,
    /// The later messages of a `sendmmsg` or `recvmmsg`.
    Messages,
}

#[derive(Clone, Copy, PartialEq)]
enum Descriptor {
    Pipe,
    Socket,
    Terminal,
    MemoryDevice,
    File,
}

impl Transfer {
    /// Recognises a call that returned less than it would have without a stop. Calls that may come
    /// back short anyway, such as a read from a pipe, are left as they are.
    pub(super) fn cut_short(tid: i32, original: user_regs_struct, memory: &File) -> Option<Self> {
        if original.rax as i64 <= 0 {
            return None;
        }
        let mut transfer = Self { original, remainder: Remainder::of(&original, memory)? };
        transfer.next_call(original.rax)?;
        let descriptor = Descriptor::of(tid, original.rdi as i32);
        // A write to a socket raises no SIGPIPE once it has sent something. The calls for the
        // remainder must therefore not raise one either.
        if let Remainder::Buffers {
            number: number @ (libc::SYS_write | libc::SYS_sendto),
            flags,
            ..
        } = &mut transfer.remainder
            && descriptor == Some(Descriptor::Socket)
        {
            *number = libc::SYS_sendto;
            *flags |= libc::MSG_NOSIGNAL as u64;
        }
        transfer.waits_for_all(tid, descriptor).then_some(transfer)
    }

    /// Runs the rest of the transfer, however long it blocks, and detaches the thread. A signal
    /// that the program would notice ends the transfer early, as it does without a tracer.
    pub(super) fn complete(self, mut tracee: Tracee, mut stop: Stop) -> nix::Result<()> {
        let mut done = self.original.rax;
        while is_unnoticed(stop, tracee.tid())
            && let Some(call) = self.next_call(done)
        {
            tracee.set_registers(call)?;
            stop = tracee.run_to_syscall()?;
            if stop != Stop::Syscall {
                continue;
            }
            stop = tracee.run_to_syscall()?;
            match tracee.registers()?.rax as i64 {
                moved if moved > 0 => done += moved as u64,
                // A signal interrupted the call. Carry on, since that signal will stop the thread
                // before it makes the next call.
                error if [ERESTARTSYS, ERESTARTNOHAND, libc::EINTR.into()].contains(&-error) => {}
                _ => break,
            }
        }
        tracee.set_registers(user_regs_struct { rax: done, ..self.original })?;
        tracee.detach(stop)
    }

    /// The registers with which the thread continues after `done` units, if any are left.
    fn next_call(&self, done: u64) -> Option<user_regs_struct> {
        let left =
            |total: u64| total.min(MAX_TRANSFER_BYTES).checked_sub(done).filter(|left| *left > 0);
        let mut number = self.original.orig_rax;
        let mut arguments = arguments(&self.original);
        match &self.remainder {
            Remainder::Buffers { number: piecewise, buffers, flags } => {
                let mut end = 0u64;
                let (address, length) = buffers.iter().find(|(_, length)| {
                    end = end.saturating_add(*length);
                    end > done
                })?;
                number = *piecewise as u64;
                arguments =
                    [arguments[0], address + (length - (end - done)), left(end)?, *flags, 0, 0];
            }
            Remainder::Random => {
                arguments[0] += done;
                arguments[1] = left(arguments[1])?;
            }
            Remainder::Count { argument } => arguments[*argument] = left(arguments[*argument])?,
            Remainder::PipeContents => {
                arguments[4] = left(arguments[4])?;
                arguments[5] |= u64::from(libc::SPLICE_F_NONBLOCK);
            }
            Remainder::Messages => {
                arguments[1] += done * MESSAGE_HEADER_BYTES;
                arguments[2] = left(u64::from(arguments[2] as u32).min(libc::UIO_MAXIOV as u64))?;
            }
            Remainder::Events => {
                arguments[1] = left(arguments[1])?;
                arguments[2] = left(arguments[2])?;
                arguments[3] += done * IO_EVENT_BYTES;
            }
        }
        let [rdi, rsi, rdx, r10, r8, r9] = arguments;
        let rip = self.original.rip - SYSCALL_INSTRUCTION_BYTES;
        // With no current call in `orig_rax`, the kernel applies no restart of its own.
        let orig_rax = u64::MAX;
        Some(user_regs_struct {
            rip,
            orig_rax,
            rax: number,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..self.original
        })
    }

    /// Whether the call, on its kind of descriptor, returns only when it is complete.
    fn waits_for_all(&self, tid: i32, kind: Option<Descriptor>) -> bool {
        use Descriptor::{File, MemoryDevice, Pipe, Socket, Terminal};
        let descriptor = self.original.rdi as i32;
        let is_one_of = |kinds: &[Descriptor]| {
            kind.is_some_and(|kind| {
                kinds.contains(&kind)
                    && (matches!(kind, MemoryDevice | File) || is_blocking(tid, descriptor))
            })
        };
        match self.remainder {
            Remainder::Random | Remainder::Events => true,
            Remainder::Count { .. } => is_one_of(&[Socket, File]),
            Remainder::PipeContents => kind == Some(Pipe),
            // On a stream, the last message that was counted may itself be incomplete.
            Remainder::Messages => is_one_of(&[Socket]) && !is_stream(tid, descriptor),
            Remainder::Buffers { number: libc::SYS_read, .. } => is_one_of(&[MemoryDevice]),
            // A datagram that is shorter than the buffer is complete.
            Remainder::Buffers { number: libc::SYS_recvfrom, .. } => {
                is_one_of(&[Socket]) && is_stream(tid, descriptor)
            }
            Remainder::Buffers { .. } => is_one_of(&[Pipe, Socket, Terminal, MemoryDevice]),
        }
    }
}

impl Remainder {
    fn of(registers: &user_regs_struct, memory: &File) -> Option<Self> {
        let [_, address, length, flags, timeout, vector_flags] = arguments(registers);
        let buffers = |number, buffers, flags| Some(Self::Buffers { number, buffers, flags });
        let has_any = |flags: u64, any: i32| flags as i32 & any != 0;
        let sends_all =
            |flags| !has_any(flags, libc::MSG_DONTWAIT | libc::MSG_ZEROCOPY | libc::MSG_FASTOPEN);
        let receives_all = |flags| {
            has_any(flags, libc::MSG_WAITALL)
                && !has_any(
                    flags,
                    libc::MSG_DONTWAIT | libc::MSG_PEEK | libc::MSG_OOB | libc::MSG_ERRQUEUE,
                )
        };
        let single = vec![(address, length)];
        match registers.orig_rax as i64 {
            libc::SYS_write => buffers(libc::SYS_write, single, 0),
            libc::SYS_writev => buffers(libc::SYS_write, read_pairs(memory, address, length)?, 0),
            libc::SYS_pwritev2 if vector_flags as i32 == 0 => {
                buffers(libc::SYS_write, read_pairs(memory, address, length)?, 0)
            }
            libc::SYS_read | libc::SYS_pread64 => buffers(libc::SYS_read, single, 0),
            libc::SYS_readv | libc::SYS_preadv | libc::SYS_preadv2 => {
                buffers(libc::SYS_read, read_pairs(memory, address, length)?, 0)
            }
            libc::SYS_sendto if sends_all(flags) => buffers(libc::SYS_sendto, single, flags),
            libc::SYS_recvfrom if receives_all(flags) => buffers(libc::SYS_recvfrom, single, flags),
            // These two take their flags third. A `msghdr` begins with three addresses and lengths:
            // the peer's name, the buffers, and the control data.
            libc::SYS_sendmsg if sends_all(length) => {
                let (list, count) = read_pairs(memory, address, 3)?[1];
                buffers(libc::SYS_sendto, read_pairs(memory, list, count)?, length)
            }
            libc::SYS_recvmsg if receives_all(length) => {
                let [_, (list, count), (_, 0)] = read_pairs(memory, address, 3)?[..] else {
                    // A receive that gets control data returns early even without a stop, so leave
                    // it as it is.
                    return None;
                };
                buffers(libc::SYS_recvfrom, read_pairs(memory, list, count)?, length)
            }
            libc::SYS_getrandom => Some(Self::Random),
            libc::SYS_sendfile => Some(Self::Count { argument: 3 }),
            libc::SYS_copy_file_range => Some(Self::Count { argument: 4 }),
            libc::SYS_splice => Some(Self::PipeContents),
            libc::SYS_sendmmsg if sends_all(flags) => Some(Self::Messages),
            // The kernel writes back the time that is left, which is zero if the call timed out.
            libc::SYS_recvmmsg
                if !has_any(
                    flags,
                    libc::MSG_DONTWAIT | libc::MSG_WAITFORONE | libc::MSG_ERRQUEUE,
                ) && (timeout == 0 || read_pairs(memory, timeout, 1)? != [(0, 0)]) =>
            {
                Some(Self::Messages)
            }
            libc::SYS_io_getevents => Some(Self::Events),
            _ => None,
        }
    }
}

impl Descriptor {
    fn of(tid: i32, descriptor: i32) -> Option<Self> {
        // `fs::metadata` could hang on a file in a container, as `files::Metadata` explains.
        let file = nix::sys::stat::stat(format!("/proc/{tid}/fd/{descriptor}").as_str()).ok()?;
        match (file.st_mode & libc::S_IFMT, libc::major(file.st_rdev)) {
            (libc::S_IFIFO, _) => Some(Self::Pipe),
            (libc::S_IFSOCK, _) => Some(Self::Socket),
            (libc::S_IFREG, _) => Some(Self::File),
            (libc::S_IFCHR, MEMORY_DEVICES) => Some(Self::MemoryDevice),
            (libc::S_IFCHR, 4 | 5 | 136..=143) => Some(Self::Terminal),
            _ => None,
        }
    }
}

fn arguments(registers: &user_regs_struct) -> [u64; 6] {
    [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9]
}

/// Reads an array of addresses with lengths, such as `iovec`s.
fn read_pairs(memory: &File, address: u64, count: u64) -> Option<Vec<(u64, u64)>> {
    let mut bytes = vec![0; count.min(libc::UIO_MAXIOV as u64) as usize * 16];
    memory.read_exact_at(&mut bytes, address).ok()?;
    let pairs = bytes.as_chunks::<8>().0.as_chunks::<2>().0;
    Some(
        pairs
            .iter()
            .map(|[first, second]| (u64::from_ne_bytes(*first), u64::from_ne_bytes(*second)))
            .collect(),
    )
}

fn is_blocking(tid: i32, descriptor: i32) -> bool {
    let text = fs::read_to_string(format!("/proc/{tid}/fdinfo/{descriptor}")).unwrap_or_default();
    let flags = text
        .lines()
        .find_map(|line| i32::from_str_radix(line.strip_prefix("flags:")?.trim(), 8).ok());
    flags.is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
}

/// Whether a socket is a TCP socket or a Unix stream.
#[allow(unsafe_code)]
fn is_stream(tid: i32, descriptor: i32) -> bool {
    let path = format!("/proc/{tid}/fd/{descriptor}");
    let mut name = [0; 32];
    let attribute = c"system.sockprotoname";
    // SAFETY: Both strings end in a zero, and the kernel writes at most `name.len()` bytes.
    let length = path.as_str().with_nix_path(|path| unsafe {
        libc::getxattr(path.as_ptr(), attribute.as_ptr(), name.as_mut_ptr().cast(), name.len())
    });
    match name[..length.unwrap_or(0).max(0) as usize].strip_suffix(b"\0") {
        Some(b"TCP" | b"TCPv6" | b"UNIX-STREAM") => true,
        // Before Linux 5.15, Unix sockets of every type have this name.
        Some(b"UNIX") => fs::metadata(&path).is_ok_and(|socket| is_unix_stream(tid, socket.ino())),
        _ => false,
    }
}

fn is_unix_stream(tid: i32, inode: u64) -> bool {
    let sockets = procfs::process::Process::new(tid).and_then(|process| process.unix());
    sockets.is_ok_and(|sockets| {
        sockets.iter().any(|socket| {
            socket.inode == inode && i32::from(socket.socket_type) == libc::SOCK_STREAM
        })
    })
}

/// Whether the program would know nothing of this stop without a tracer. The kernel discards an
/// ignored signal when it is sent, except to a thread that is traced.
fn is_unnoticed(stop: Stop, tid: i32) -> bool {
    match stop {
        Stop::Interrupt | Stop::Syscall => true,
        Stop::Group => false,
        Stop::Signal(signal) => {
            Status::from_file(format!("/proc/{tid}/status")).is_ok_and(|status| {
                let bit = 1 << (signal - 1);
                let is_harmless =
                    matches!(signal, libc::SIGCHLD | libc::SIGCONT | libc::SIGURG | libc::SIGWINCH);
                status.sigign & bit != 0 || (is_harmless && status.sigcgt & bit == 0)
            })
        }
    }
}
