//! Reads the end of a job's log. The job's first process opens the log as its user and sends the
//! supervisor the descriptor, so that root never follows a path that the user chose.
//!
//! A read can hang on a file server, so the supervisor reads only in a child process or another
//! thread.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use anthill_protocol::job::log_text::plain_text;
use nix::sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, fstatfs};
use nix::unistd::Pid;

use crate::attempt::attempt_dir::AttemptDir;
use crate::os::{descriptors, process};

const TAIL_BYTES: u64 = 8 << 10;
/// More is read than is kept, since the redraws of one progress bar can fill many kilobytes.
const READ_BYTES: u64 = 256 << 10;
const ERRORS_HEADING: &str = "==> standard error <==";
const READ_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct LogTail {
    socket: UnixStream,
    logs: Logs,
    reader: Option<Pid>,
}

/// The job's output file and error file, if it has them.
type Logs = [Option<File>; 2];

/// Opens the output and error files, and sends their descriptors to the supervisor. Call this in the
/// job's first process, after dropping privileges.
pub(super) fn send_log_descriptors(socket: &UnixStream, paths: [Option<&Path>; 2]) {
    for (stream, path) in (0..).zip(paths) {
        let flags = nix::libc::O_NONBLOCK | nix::libc::O_NOCTTY;
        let log =
            path.and_then(|path| File::options().read(true).custom_flags(flags).open(path).ok());
        if let Some(log) = log.filter(|log| log.metadata().is_ok_and(|found| found.is_file())) {
            let _ = descriptors::send(socket, &[stream], &[log.as_fd()]);
        }
    }
}

/// Drops the first line, whose start is missing, unless it is the only one.
fn without_partial_line(text: &str) -> &str {
    text.split_once('\n').filter(|(_, rest)| !rest.is_empty()).map_or(text, |(_, rest)| rest)
}

/// Reads the end of a log as plain text. If that is not the whole log, it begins at a line.
fn read_tail(log: &File) -> io::Result<String> {
    // Files in procfs and sysfs can show more to root than to the user who opened them.
    if [PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&fstatfs(log)?.filesystem_type()) {
        return Ok(String::new());
    }
    let start = log.metadata()?.len().saturating_sub(READ_BYTES);
    let mut bytes = vec![0; READ_BYTES as usize];
    let length = log.read_at(&mut bytes, start)?;
    let output = String::from_utf8_lossy(&bytes[..length]);
    let text = plain_text(if start > 0 { without_partial_line(&output) } else { &output });
    Ok(match text.len().saturating_sub(TAIL_BYTES as usize) {
        0 => text,
        excess => without_partial_line(&text[text.ceil_char_boundary(excess)..]).into(),
    })
}

/// Reads the end of the output, followed by the end of the error file under a heading.
fn read_tails([output, errors]: &Logs) -> io::Result<String> {
    let identity = |log: &File| log.metadata().ok().map(|found| (found.dev(), found.ino()));
    let errors = errors.as_ref().filter(|log| identity(log) != output.as_ref().and_then(identity));
    let output = output.as_ref().map(read_tail).transpose()?.unwrap_or_default();
    let errors = errors.map(read_tail).transpose()?.unwrap_or_default();
    Ok(match (output.trim_end(), &*errors) {
        (_, "") => output,
        ("", _) => format!("{ERRORS_HEADING}\n{errors}"),
        (output, _) => format!("{output}\n\n{ERRORS_HEADING}\n{errors}"),
    })
}

impl LogTail {
    /// Returns a `LogTail` that has no log yet, and the socket to pass to [`send_log_descriptors`].
    pub(super) fn new() -> io::Result<(Self, UnixStream)> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        Ok((Self { socket, logs: Logs::default(), reader: None }, theirs))
    }

    /// Sets the logs directly, for an external job.
    pub(super) fn set_logs(&mut self, logs: Logs) {
        self.logs = logs;
    }

    fn receive(&mut self) {
        let mut stream = [0];
        while let Ok((1, mut sent)) = descriptors::receive(&self.socket, &mut stream)
            && let Some(log @ None) = self.logs.get_mut(usize::from(stream[0]))
        {
            *log = sent.pop().map(File::from);
        }
    }

    /// Forks a child that writes the end of the log to the attempt's directory, for the agent.
    pub(super) fn write_for_agent(&mut self, dir: &AttemptDir) {
        self.receive();
        let path = dir.log_tail_path();
        let draft = dir.log_tail_path().with_extension("draft");
        let publish =
            |text: String| fs::write(&draft, text).and_then(|()| fs::rename(&draft, &path));
        match &self.logs {
            [None, None] => drop(publish(String::new())),
            _ if self.reader.is_some() => {}
            logs => {
                self.reader =
                    process::fork(|| read_tails(logs).and_then(publish).is_err().into()).ok()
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
        let logs = Some(self.logs).filter(|logs| logs.iter().any(Option::is_some))?;
        read_with_deadline(move || read_tails(&logs))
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

    fn log_of(text: &str) -> File {
        let log = tempfile::tempfile().unwrap();
        log.write_all_at(text.as_bytes(), 0).unwrap();
        log
    }

    fn tail_of(text: &str) -> String {
        read_tail(&log_of(text)).unwrap()
    }

    #[test]
    fn a_progress_bar_hides_earlier_lines_only_past_256_kib() {
        let log = |bytes: u64| format!("first\n{}100%\n", "\r".repeat(bytes as usize - 11));
        assert_eq!(tail_of(&log(READ_BYTES)), "first\n100%\n");
        assert_eq!(tail_of(&log(READ_BYTES + 1)), "100%\n");
    }

    #[test]
    fn the_error_file_follows_the_output_unless_it_is_empty_or_the_same_file() {
        let tails = |output, errors| read_tails(&[output, errors]).unwrap();
        let [output, errors] = ["out\n", "err\n"].map(|text| move || Some(log_of(text)));
        assert_eq!(tails(output(), errors()), "out\n\n==> standard error <==\nerr\n");
        assert_eq!(tails(None, errors()), "==> standard error <==\nerr\n");
        assert_eq!(tails(output(), Some(log_of(""))), "out\n");
        let shared = log_of("both\n");
        assert_eq!(tails(shared.try_clone().ok(), Some(shared)), "both\n");
    }

    #[test]
    fn a_log_is_whole_up_to_the_limit_and_then_begins_at_a_line() {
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
