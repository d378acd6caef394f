//! Carries a foreground job's output to ours, and keeps a copy as its log.
//!
//! The job reads our input directly. Where our output is a terminal, the job writes to one too, so
//! that it keeps its colours and does not buffer its lines.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use anthill_agent::foreground;
use anyhow::{Context, Result};
use nix::sys::termios::{self, OutputFlags};
use tokio::net::UnixStream;
use tokio::task::JoinSet;

use crate::output::note;

/// Output may be data on its way through a pipe, so a log that nobody asked for stops here.
const DEFAULT_LOG_BYTES: u64 = 16 << 20;

/// The file, and how much more it may take.
type Log = Arc<Mutex<Option<(File, u64)>>>;

pub(super) struct Relay(JoinSet<io::Result<()>>);

impl Relay {
    pub(super) fn hand_over(
        keeper: &UnixStream,
        log: Option<&str>,
        keeps_whole_log: bool,
    ) -> Result<Self> {
        let log = log.and_then(|path| {
            let created = File::create(path);
            created
                .inspect_err(|error| note(format_args!("Not keeping a log in {path}: {error}")))
                .ok()
        });
        let room = if keeps_whole_log { u64::MAX } else { DEFAULT_LOG_BYTES };
        let log = Log::new(Mutex::new(log.map(|file| (file, room))));

        let mut relay = Self(JoinSet::new());
        let (output, errors) = (duplicate(io::stdout().as_fd())?, duplicate(io::stderr().as_fd())?);
        // Sharing one channel keeps the order of lines that go to one place.
        let place = |file: &File| file.metadata().map(|found| (found.dev(), found.ino()));
        let together = place(&output)? == place(&errors)?;
        let jobs_output = relay.channel(output, log.clone())?;
        let jobs_errors =
            if together { jobs_output.try_clone()? } else { relay.channel(errors, log)? };
        foreground::hand_over(
            keeper,
            [io::stdin().as_fd(), jobs_output.as_fd(), jobs_errors.as_fd()],
        )?;
        Ok(relay)
    }

    /// Returns the job's end of a channel to `destination`.
    fn channel(&mut self, destination: File, log: Log) -> Result<OwnedFd> {
        let (ours, jobs): (OwnedFd, OwnedFd) = if destination.is_terminal() {
            let mut settings = termios::tcgetattr(&destination)?;
            // Our own terminal will process the output.
            settings.output_flags.remove(OutputFlags::OPOST);
            let terminal = nix::pty::openpty(window_size(&destination).as_ref(), &settings)?;
            (terminal.master, terminal.slave)
        } else {
            let (reader, writer) = io::pipe()?;
            (reader.into(), writer.into())
        };
        self.0.spawn_blocking(move || pump(ours.into(), destination, &log));
        Ok(jobs)
    }

    /// Waits until all that the job wrote has been passed on.
    pub(super) async fn finish(self) -> Result<()> {
        let passed: io::Result<()> = self.0.join_all().await.into_iter().collect();
        passed.context("cannot pass on the job's output")
    }
}

fn duplicate(descriptor: BorrowedFd) -> io::Result<File> {
    descriptor.try_clone_to_owned().map(File::from)
}

fn window_size(terminal: &File) -> Option<nix::pty::Winsize> {
    let (width, height) = terminal_size::terminal_size_of(terminal)?;
    Some(nix::pty::Winsize { ws_row: height.0, ws_col: width.0, ws_xpixel: 0, ws_ypixel: 0 })
}

/// When the destination closes, so does the source, and the job gets its SIGPIPE.
fn pump(mut source: File, mut destination: File, log: &Log) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        let bytes = &buffer[..length];
        if let Ok(mut log) = log.lock() {
            log.take_if(|(file, room)| append(file, room, bytes).is_err());
        }
        match destination.write_all(bytes) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            other => other?,
        }
    }
    Ok(())
}

fn append(log: &mut File, room: &mut u64, bytes: &[u8]) -> io::Result<()> {
    let Some(left) = room.checked_sub(bytes.len() as u64) else {
        log.write_all(b"\n[The log stops here. To keep it all, use --output.]\n")?;
        return Err(io::ErrorKind::FileTooLarge.into());
    };
    *room = left;
    log.write_all(bytes)
}
