//! Reads the end of a job's log. The job's first process opens the log as its user and sends the
//! supervisor the descriptor, so that root never follows a path that the user chose.
//!
//! A read can hang on a file server, so the supervisor reads only in a child process or another
//! thread.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use nix::unistd::Pid;

use crate::attempt::attempt_dir::AttemptDir;
use crate::os::{descriptors, process};

const TAIL_BYTES: u64 = 8 << 10;
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct LogTail {
    socket: UnixStream,
    log: Option<File>,
    reader: Option<Pid>,
}

/// Opens the log and sends its descriptor to the supervisor. Call this in the job's first process,
/// after dropping privileges.
pub(super) fn send_log_descriptor(socket: &UnixStream, path: &str) {
    let log = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY)
        .open(path);
    if let Some(log) = log.ok().filter(|log| log.metadata().is_ok_and(|found| found.is_file())) {
        let _ = descriptors::send(socket, &[0], &[log.as_fd()]);
    }
}

/// Reads the end of the log. If that is not the whole log, the partial first line is dropped.
fn read_tail(log: &File) -> io::Result<String> {
    // Files in procfs and sysfs can show more to root than to the user who opened them.
    if [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fstatfs(log)?.filesystem_type()) {
        return Ok(String::new());
    }
    let start = log.metadata()?.len().saturating_sub(TAIL_BYTES);
    let mut bytes = vec![0; TAIL_BYTES as usize];
    let length = log.read_at(&mut bytes, start)?;
    let text = String::from_utf8_lossy(&bytes[..length]);
    let whole_lines = text.split_once('\n').filter(|(_, rest)| start > 0 && !rest.is_empty());
    Ok(whole_lines.map_or(&*text, |(_, rest)| rest).into())
}

impl LogTail {
    /// Returns a `LogTail` that has no log yet, and the socket to pass to [`send_log_descriptor`].
    pub(super) fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        Ok((Self { socket, log: None, reader: None }, theirs))
    }

    /// Sets the log directly, for an external job.
    pub(super) fn set_log(&mut self, log: File) {
        self.log = Some(log);
    }

    fn receive(&mut self) {
        if let Ok((_, mut sent)) = descriptors::receive(&self.socket, &mut [0]) {
            self.log = self.log.take().or(sent.pop().map(File::from));
        }
    }

    /// Forks a child that writes the end of the log to the attempt's directory, for the agent.
    pub(super) fn write_for_agent(&mut self, dir: &AttemptDir) {
        self.receive();
        let path = dir.log_tail_path();
        let draft = dir.log_tail_path().with_extension("draft");
        let publish =
            |text: String| fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        match &self.log {
            None => drop(publish(String::new())),
            Some(_) if self.reader.is_some() => {}
            Some(log) => {
                self.reader =
                    process::fork(|| read_tail(log).and_then(publish).is_err().into()).ok()
            }
        }
    }

    pub(super) fn note_reaped(&mut self, pid: Pid) {
        self.reader.take_if(|reader| *reader == pid);
    }

    /// Reads the end of the log on a new thread. Call this only when the supervisor will not fork
    /// again.
    pub(super) fn finish(mut self) -> Option<String> {
        self.receive();
        let log = self.log?;
        read_with_deadline(move || read_tail(&log))
    }
}

/// Reads on another thread, which is abandoned if the file server hangs.
fn read_with_deadline(
    read_tail: impl FnOnce() -> io::Result<String> + Send + 'static,
) -> Option<String> {
    let (tell, receiver) = mpsc::sync_channel(1);
    std::thread::Builder::new().spawn(move || tell.send(read_tail())).ok()?;
    receiver.recv_timeout(READ_TIMEOUT).ok()?.ok().filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_whole_up_to_the_limit_and_then_begins_at_a_line() {
        let tail_of = |text: &str| {
            let log = tempfile::NamedTempFile::new().unwrap();
            fs::write(&log, text).unwrap();
            read_tail(log.as_file()).unwrap()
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
        // A plain file stands in for the supervisor's FIFO.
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
                    fs::write(&draft, "end")
                        .and_then(|()| fs::rename(&draft, dir.log_tail_path()))
                        .unwrap();
                });
                let since = std::time::Instant::now();
                (dir.request_log_tail(), since.elapsed())
            })
        };
        assert_eq!(after(100).0.as_deref(), Some("end"));
        let (tail, waited) = after(3000);
        assert!(tail.is_none() && waited >= Duration::from_millis(500), "{tail:?} {waited:?}");
    }
}
