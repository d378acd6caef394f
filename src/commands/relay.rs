//! A foreground job's input and output.
//!
//! The job gets our input, and any terminal that we write to, as they are: it keeps its colours,
//! its pager and its prompts. Other output passes through here, to be copied to the job's log.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{getpgrp, tcgetpgrp};
use tokio::task::JoinSet;

use crate::output::note;

/// Output may be data on its way through a pipe, so a log that nobody asked for stops here.
const DEFAULT_LOG_BYTES: u64 = 16 << 20;

/// The file, and how much more it may take.
type Log = Arc<Mutex<Option<(File, u64)>>>;

pub(super) struct Relay {
    pumps: JoinSet<io::Result<()>>,
    log: Log,
    keeps_whole_log: bool,
}

/// Whether a log that nobody asked for would stay empty.
pub(super) fn is_all_on_terminal() -> bool {
    io::stdout().is_terminal() && io::stderr().is_terminal()
}

impl Relay {
    /// Also returns the job's input, output and errors.
    pub(super) fn open(log: Option<&str>, keeps_whole_log: bool) -> Result<(Self, [OwnedFd; 3])> {
        let log = log.and_then(|path| {
            let created = File::create(path);
            created
                .inspect_err(|error| note(format_args!("Not keeping a log in {path}: {error}")))
                .ok()
        });
        let room = if keeps_whole_log { u64::MAX } else { DEFAULT_LOG_BYTES };
        let log = Log::new(Mutex::new(log.map(|file| (file, room))));
        let mut relay = Self { pumps: JoinSet::new(), log, keeps_whole_log };

        // The kernel would not stop the job from reading a terminal that is now the shell's.
        let in_background = tcgetpgrp(io::stdin()).is_ok_and(|group| group != getpgrp());
        let input = if in_background { File::open("/dev/null")? } else { duplicate(io::stdin())? };
        let (output, errors) = (duplicate(io::stdout())?, duplicate(io::stderr())?);
        // Sharing one channel keeps the order of lines that go to one place.
        let place = |file: &File| file.metadata().map(|found| (found.dev(), found.ino()));
        let together = place(&output)? == place(&errors)?;
        let output = relay.channel(output)?;
        let errors = if together { output.try_clone()? } else { relay.channel(errors)? };
        Ok((relay, [input.into(), output, errors]))
    }

    /// Returns the job's end of a channel to `destination`.
    fn channel(&mut self, destination: File) -> io::Result<OwnedFd> {
        if destination.is_terminal() && !self.keeps_whole_log {
            return Ok(destination.into());
        }
        let ((source, jobs), log) = (io::pipe()?, self.log.clone());
        self.pumps.spawn_blocking(move || pump(source, Patient(destination), &log));
        Ok(jobs.into())
    }

    /// Waits until all that the job wrote has been passed on.
    pub(super) async fn finish(self) -> Result<()> {
        let passed: io::Result<()> = self.pumps.join_all().await.into_iter().collect();
        passed.context("cannot pass on the job's output")
    }
}

fn duplicate(stream: impl AsFd) -> io::Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from)
}

/// Waits for room or for input, even if someone who shares the file has made it non-blocking.
pub(super) struct Patient(pub(super) File);

impl Patient {
    fn persist(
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

impl Read for Patient {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.persist(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for Patient {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.persist(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// When the destination closes, so does the source, and the job gets its SIGPIPE.
fn pump(mut source: impl Read, mut destination: impl Write, log: &Log) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let length @ 1.. = source.read(&mut buffer)? {
        let bytes = &buffer[..length];
        if let Ok(mut log) = log.lock() {
            log.take_if(|(file, room)| match append(file, room, bytes) {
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

/// Returns whether the log had room.
fn append(log: &mut File, room: &mut u64, bytes: &[u8]) -> io::Result<bool> {
    let Some(left) = room.checked_sub(bytes.len() as u64) else {
        log.write_all(b"\n[The log stops here. To keep it all, use --output.]\n")?;
        return Ok(false);
    };
    *room = left;
    log.write_all(bytes)?;
    Ok(true)
}
