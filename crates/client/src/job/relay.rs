//! Relays a foreground job's input and output.
//!
//! The job inherits this process's standard input, and any output that is a terminal, so colours,
//! pagers and prompts keep working. Other output passes through this process, which copies it to
//! the job's log.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::terminal::output::note;

/// The size limit of a log that the user did not ask for. A limit is needed because the output may
/// be bulk data on its way through a pipe.
const DEFAULT_LOG_BYTES: u64 = 16 << 20;
/// A reader that has paused, such as a pager, must not keep the job's allocation.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// The log file, and how many more bytes it may take.
type Log = Arc<Mutex<Option<(File, u64)>>>;

pub(super) struct Relay {
    pumps: JoinSet<io::Result<()>>,
    log: Log,
    /// Each pump holds a receiver until it ends.
    running: watch::Sender<()>,
    keeps_whole_log: bool,
}

/// Returns whether both outputs are terminals, in which case a default log would stay empty.
pub(super) fn is_all_on_terminal() -> bool {
    io::stdout().is_terminal() && io::stderr().is_terminal()
}

impl Relay {
    /// Starts a relay. Also returns the descriptors for the job's standard input, output and error.
    pub(super) fn open(log: Option<&str>, keeps_whole_log: bool) -> Result<(Self, [OwnedFd; 3])> {
        let log = log.and_then(|path| {
            let created = File::create(path);
            created
                .inspect_err(|error| note(format_args!("Not keeping a log in {path}: {error}")))
                .ok()
        });
        let remaining_bytes = if keeps_whole_log { u64::MAX } else { DEFAULT_LOG_BYTES };
        let log = Log::new(Mutex::new(log.map(|file| (file, remaining_bytes))));
        let mut relay =
            Self { pumps: JoinSet::new(), log, running: watch::Sender::new(()), keeps_whole_log };

        // If this command runs in the background, give the job no input. The terminal then belongs
        // to the shell, and the kernel would not stop the job from reading it.
        let in_background = tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp());
        let input = if in_background { File::open("/dev/null")? } else { duplicate(io::stdin())? };
        let output = duplicate(io::stdout())?;
        let errors = duplicate(io::stderr())?;
        // If both outputs go to the same file, share one channel so that their lines stay in order.
        let file_id = |file: &File| file.metadata().map(|found| (found.dev(), found.ino()));
        let together = file_id(&output)? == file_id(&errors)?;
        let output = relay.channel(output)?;
        let errors = if together { output.try_clone()? } else { relay.channel(errors)? };
        Ok((relay, [input.into(), output, errors]))
    }

    /// Returns the job's end of a channel to `destination`.
    fn channel(&mut self, destination: File) -> io::Result<OwnedFd> {
        if destination.is_terminal() && !self.keeps_whole_log {
            return Ok(destination.into());
        }
        let (source, job_end) = io::pipe()?;
        let log = self.log.clone();
        let running = self.running.subscribe();
        self.pumps.spawn_blocking(move || {
            let _held_until_the_pump_ends = running;
            pump(source, BlockingFile(destination), &log)
        });
        Ok(job_end.into())
    }

    /// Waits up to [`DRAIN_TIMEOUT`] for the last of the job's output to reach the log.
    pub(super) async fn drained(&self) {
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.running.closed()).await;
    }

    /// Waits until all of the job's output has been relayed.
    pub(super) async fn finish(self) -> Result<()> {
        let passed: io::Result<()> = self.pumps.join_all().await.into_iter().collect();
        passed.context("cannot pass on the job's output")
    }
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// A file whose reads and writes block, even if another process that shares it has made it
/// non-blocking.
pub(super) struct BlockingFile(pub(super) File);

impl BlockingFile {
    fn retry_until_ready(
        &self,
        until: PollFlags,
        mut call: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            match call(&self.0) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let _ = poll(&mut [PollFd::new(self.0.as_fd(), until)], PollTimeout::NONE);
                }
                done => return done,
            }
        }
    }
}

impl Read for BlockingFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry_until_ready(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for BlockingFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_until_ready(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Copies `source` to `destination` and to the log. When the destination closes, the source is
/// closed too, so the job gets SIGPIPE.
fn pump(mut source: impl Read, mut destination: impl Write, log: &Log) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = source.read(&mut buffer)? {
        let bytes = &buffer[..length];
        if let Ok(mut log) = log.lock() {
            log.take_if(|(file, remaining_bytes)| match append(file, remaining_bytes, bytes) {
                Ok(has_room) => !has_room,
                Err(error) => {
                    note(format_args!(
                        "The job's log stops here, since it cannot be written: {error}"
                    ));
                    true
                }
            });
        }
        match destination.write_all(bytes) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => break,
            other => other?,
        }
    }
    Ok(())
}

/// Appends to the log, or writes a truncation notice if the bytes do not fit. Returns whether they
/// did.
fn append(log: &mut File, remaining_bytes: &mut u64, bytes: &[u8]) -> io::Result<bool> {
    let Some(left) = remaining_bytes.checked_sub(bytes.len() as u64) else {
        log.write_all(b"\n[The log stops here. To keep it all, use --output.]\n")?;
        return Ok(false);
    };
    *remaining_bytes = left;
    log.write_all(bytes)?;
    Ok(true)
}
