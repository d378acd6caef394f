//! The end of a job's log. The job's first process opens that as its user, and sends us the
//! descriptor, so that root never follows a path that the user chose.
//!
//! A read can hang on a file server, so the keeper never does one itself.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use nix::unistd::Pid;

use crate::attempt_dir::AttemptDir;
use crate::{foreground, sys};

const TAIL_BYTES: u64 = 8 << 10;
const DEADLINE: Duration = Duration::from_secs(2);

pub(super) struct Tail {
    line: UnixStream,
    log: Option<File>,
    reader: Option<Pid>,
}

/// In the job's first process, once it is the user's.
pub(super) fn offer(line: &UnixStream, path: &str) {
    let log = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY)
        .open(path);
    if let Some(log) = log.ok().filter(|log| log.metadata().is_ok_and(|found| found.is_file())) {
        let _ = foreground::send_descriptors(line, &[0], &[log.as_fd()]);
    }
}

/// From the start of a line, if it is not the whole.
fn read(log: &File) -> io::Result<String> {
    // The kernel's own files show more to root than to whoever opened them.
    if [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fstatfs(log)?.filesystem_type()) {
        return Ok(String::new());
    }
    let (start, mut bytes) =
        (log.metadata()?.len().saturating_sub(TAIL_BYTES), vec![0; TAIL_BYTES as usize]);
    let length = log.read_at(&mut bytes, start)?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let whole_lines = text.split_once('\n').filter(|(_, rest)| start > 0 && !rest.is_empty());
    Ok(whole_lines.map_or(&*text, |(_, rest)| rest).into())
}

impl Tail {
    /// With the line on which to [`offer`] the log.
    pub(super) fn new() -> io::Result<(Self, UnixStream)> {
        let (line, theirs) = UnixStream::pair()?;
        line.set_nonblocking(true)?;
        Ok((Self { line, log: None, reader: None }, theirs))
    }

    /// For a job that we did not start.
    pub(super) fn keep(&mut self, log: File) {
        self.log = Some(log);
    }

    fn receive(&mut self) {
        if let Ok((_, mut sent)) = sys::receive_descriptors(&self.line, &mut [0]) {
            self.log = self.log.take().or(sent.pop().map(File::from));
        }
    }

    /// Has a child leave it for the agent.
    pub(super) fn tell(&mut self, dir: &AttemptDir) {
        self.receive();
        let (path, draft) = (dir.tail(), dir.tail().with_extension("draft"));
        let leave = |text: String| fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        match &self.log {
            None => drop(leave(String::new())),
            Some(_) if self.reader.is_some() => {}
            Some(log) => self.reader = sys::fork(|| read(log).and_then(leave).is_err().into()).ok(),
        }
    }

    pub(super) fn note_reaped(&mut self, pid: Pid) {
        self.reader.take_if(|reader| *reader == pid);
    }

    /// For when the keeper has no more forking to do.
    pub(super) fn finish(mut self) -> Option<String> {
        self.receive();
        let log = self.log?;
        read_with_deadline(move || read(&log))
    }
}

/// Reads on another thread, which is left behind if the file server hangs.
fn read_with_deadline(
    read: impl FnOnce() -> io::Result<String> + Send + 'static,
) -> Option<String> {
    let (tell, told) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || tell.send(read())).ok()?;
    told.recv_timeout(DEADLINE).ok()?.ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_whole_up_to_the_limit_and_then_begins_at_a_line() {
        let tail_of = |text: &str| {
            let log = tempfile::NamedTempFile::new().unwrap();
            fs::write(&log, text).unwrap();
            read(log.as_file()).unwrap()
        };
        let rest = format!("{}\n", "x".repeat(TAIL_BYTES as usize - 7));
        assert_eq!(tail_of(&format!("first\n{rest}")), format!("first\n{rest}"));
        assert_eq!(tail_of(&format!("second\n{rest}")), rest);
        let one_line = format!("{}\n", "x".repeat(2 * TAIL_BYTES as usize));
        assert_eq!(tail_of(&one_line).len(), TAIL_BYTES as usize);
    }

    #[test]
    fn a_finished_jobs_log_is_awaited_for_2_s() {
        let after = |ms| {
            read_with_deadline(move || {
                std::thread::sleep(Duration::from_millis(ms));
                Ok("end".into())
            })
        };
        assert_eq!(after(500).as_deref(), Some("end"));
        let since = std::time::Instant::now();
        assert_eq!(after(5000), None);
        assert!(since.elapsed() >= Duration::from_secs(2));
    }

    #[test]
    fn a_running_jobs_log_is_awaited_for_half_a_second() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = AttemptDir(scratch.path().into());
        // A plain file stands in for the keeper's FIFO.
        let control = scratch.path().join("control");
        let after = |ms| {
            fs::write(&control, "").unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    while fs::read(&control).unwrap().is_empty() {
                        std::thread::sleep(Duration::from_millis(1));
                    }
                    std::thread::sleep(Duration::from_millis(ms));
                    let draft = scratch.path().join("draft");
                    fs::write(&draft, "end").and_then(|()| fs::rename(&draft, dir.tail())).unwrap();
                });
                let since = std::time::Instant::now();
                (dir.ask_for_tail(), since.elapsed())
            })
        };
        assert_eq!(after(100).0.as_deref(), Some("end"));
        let (tail, waited) = after(3000);
        assert!(tail.is_none() && waited >= Duration::from_millis(500), "{tail:?} {waited:?}");
    }
}
