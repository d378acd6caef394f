//! Lets a root supervisor inspect a job's threads for the profiler process, which has no privileges.
//!
//! Root can sample time in the kernel, and is not bound by `kernel.perf_event_paranoid` or by Yama.
//! It grants only what the job's user could see with a debugger, and only within the job.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use anthill_profiler::process::{parse_field, read_kernel_file, status_ids, tree};
use anthill_profiler::sampling::{Inspector, OwnRights, PerfEvent};
use anthill_protocol::encoding::codec;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::os::descriptors;

/// How many ancestors are followed to find out whether a process is the job's.
const MAX_ANCESTORS: usize = 256;

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Request {
    OpenEvent(i32),
    OpenMemory(i32),
    ReadSyscall(i32),
}

/// The replies to requests to open something come with a descriptor.
#[derive(Serialize, Deserialize)]
enum Reply {
    Event { sees_kernel: bool },
    Memory,
    Syscall(String),
    Failed,
}

/// Whether the kernel would let `uid` trace the thread, leaving Yama aside.
fn is_traceable_by(tid: i32, uid: u32) -> bool {
    let status = read_kernel_file(format!("/proc/{tid}/status")).unwrap_or_default();
    // A process that has gained privileges is not dumpable, and root then owns its private files.
    let owner = fs::metadata(format!("/proc/{tid}/mem")).map(|file| file.uid());
    let has_capabilities = parse_field(&status, "CapPrm") != Some(0);
    status_ids(&status, "Uid:") == [uid; 4]
        && owner.is_ok_and(|owner| owner == uid)
        && (uid == 0 || !has_capabilities)
}

fn is_in_job(tid: i32, is_listed: impl Fn(i32) -> bool) -> bool {
    let process = read_kernel_file(format!("/proc/{tid}/status"))
        .and_then(|status| parse_field(&status, "Tgid")?.try_into().ok());
    std::iter::successors(process, |&pid| Some(tree::stat(pid)?.ppid))
        .take(MAX_ANCESTORS)
        .any(is_listed)
}

fn inspect(request: Request) -> nix::Result<(Reply, Option<OwnedFd>)> {
    Ok(match request {
        Request::OpenEvent(tid) => {
            let PerfEvent { descriptor, sees_kernel } = OwnRights.open_event(tid)?;
            (Reply::Event { sees_kernel }, Some(descriptor))
        }
        Request::OpenMemory(pid) => {
            (Reply::Memory, Some(OwnRights.open_memory(pid).ok_or(Errno::ESRCH)?.into()))
        }
        Request::ReadSyscall(tid) => {
            (Reply::Syscall(OwnRights.read_syscall(tid).ok_or(Errno::ESRCH)?), None)
        }
    })
}

/// Answers one waiting request from the profiler process of `uid`. `is_listed` says whether a
/// process and its descendants are the job's.
pub(super) fn serve(mut socket: &UnixStream, uid: u32, is_listed: impl Fn(i32) -> bool) {
    let mut bytes = [0; 64];
    let Some(request) =
        socket.read(&mut bytes).ok().and_then(|length| codec::decode(&bytes[..length]).ok())
    else {
        return;
    };
    let (Request::OpenEvent(tid) | Request::OpenMemory(tid) | Request::ReadSyscall(tid)) = request;
    let check = || {
        let is_allowed = tid > 0 && is_traceable_by(tid, uid) && is_in_job(tid, &is_listed);
        if is_allowed { Ok(()) } else { Err(Errno::EPERM) }
    };
    // Check both before and after, in case the thread runs a set-user-id program in between.
    // Running one later is harmless: the kernel then detaches the perf event, and the open memory
    // file still shows only the old program.
    let result = check().and_then(|()| inspect(request)).and_then(|found| check().map(|()| found));
    let (reply, descriptor) = result.unwrap_or((Reply::Failed, None));
    let descriptor = descriptor.as_ref().map(AsFd::as_fd);
    let _ = descriptors::send(socket, &codec::encode(&reply), descriptor.as_slice());
}

/// The profiler process's way of asking its supervisor.
pub(super) struct SupervisorRights(pub(super) UnixStream);

impl SupervisorRights {
    fn ask(&mut self, request: Request) -> Option<(Reply, Option<OwnedFd>)> {
        self.0.write_all(&codec::encode(&request)).ok()?;
        let mut bytes = [0; 512];
        let (length, mut descriptors) = descriptors::receive(&self.0, &mut bytes).ok()?;
        Some((codec::decode(&bytes[..length]).ok()?, descriptors.pop()))
    }
}

impl Inspector for SupervisorRights {
    fn open_event(&mut self, tid: i32) -> nix::Result<PerfEvent> {
        match self.ask(Request::OpenEvent(tid)) {
            Some((Reply::Event { sees_kernel }, Some(descriptor))) => {
                Ok(PerfEvent { descriptor, sees_kernel })
            }
            _ => OwnRights.open_event(tid),
        }
    }

    fn open_memory(&mut self, pid: i32) -> Option<File> {
        OwnRights.open_memory(pid).or_else(|| Some(self.ask(Request::OpenMemory(pid))?.1?.into()))
    }

    fn read_syscall(&mut self, tid: i32) -> Option<String> {
        match self.ask(Request::ReadSyscall(tid))?.0 {
            Reply::Syscall(text) => Some(text),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::CommandExt;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn root_opens_only_the_users_own_processes_within_the_job() {
        const USER: u32 = 61001;
        let sleep = |uid| std::process::Command::new("sleep").arg("60").uid(uid).spawn().unwrap();
        let mut children = [sleep(USER), sleep(USER), sleep(USER + 1), sleep(0)];
        let pids = children.each_ref().map(|child| child.id() as i32);
        let outside_job = pids[1];
        let is_opened = pids.map(|pid| {
            let (ours, theirs) = UnixStream::pair().unwrap();
            std::thread::spawn(move || {
                serve(&theirs, USER, |pid| pids.contains(&pid) && pid != outside_job)
            });
            SupervisorRights(ours).ask(Request::OpenMemory(pid)).unwrap().1.is_some()
        });
        for child in &mut children {
            child.kill().and_then(|()| child.wait()).unwrap();
        }
        assert_eq!(is_opened, [true, false, false, false]);
    }
}
