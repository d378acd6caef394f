//! The step daemon's side of one task. The supervisor starts the task, and the daemon relays its
//! input and output.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::job::Program;
use bytes::Bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, umask};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::pmi;
use super::wire::{FromDaemon, StartRequest};
use crate::attempt::job_dir::{JobDir, SupervisorRequest};
use crate::os::log_file::open_log;
use crate::os::{descriptors, terminal};

const CHUNK_BYTES: usize = 1 << 16;
/// How long a partial line is held back while waiting for its end.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_millis(200);
/// A background process may keep a task's output open. After the task has ended, output is read
/// only until it pauses for this long, or for [`LAST_OUTPUT_CHUNKS`] reads.
const LAST_OUTPUT_PAUSE: Duration = Duration::from_millis(100);
const LAST_OUTPUT_CHUNKS: u32 = 512;

/// The daemon's end of a pipe or a terminal.
#[derive(Clone)]
pub(super) struct Channel(Arc<AsyncFd<OwnedFd>>);

impl Channel {
    fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = descriptor.into();
        fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self(descriptors::register(descriptor)?.into()))
    }

    /// Returns 0 at the end of input, which a terminal signals with an error and a pipe with an
    /// empty read.
    async fn read(&self, buffer: &mut [u8]) -> usize {
        self.0
            .async_io(Interest::READABLE, |fd| Ok(nix::unistd::read(fd, buffer)?))
            .await
            .unwrap_or(0)
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            bytes = &bytes[self
                .0
                .async_io(Interest::WRITABLE, |fd| Ok(nix::unistd::write(fd, bytes)?))
                .await?..];
        }
        Ok(())
    }

    pub(super) fn descriptor(&self) -> &OwnedFd {
        self.0.get_ref()
    }
}

/// The writing ends of a task's connections.
pub(super) struct TaskHandle {
    pub(super) supervisor: OwnedWriteHalf,
    pub(super) input: Option<Channel>,
    pub(super) pmi: Option<OwnedWriteHalf>,
}

/// The output files of a step's tasks on this node. Each is opened, and so truncated, only once.
#[derive(Default)]
pub(super) struct OutputFiles(HashMap<String, File>);

impl OutputFiles {
    fn open(&mut self, name: &str, program: &Program) -> io::Result<File> {
        if !self.0.contains_key(name) {
            umask(Mode::from_bits_truncate(program.umask));
            let file = open_log(&Path::new(&program.dir).join(name), program.appends);
            let named = |error: io::Error| io::Error::new(error.kind(), format!("{name}: {error}"));
            self.0.insert(name.into(), file.map_err(named)?);
        }
        self.0[name].try_clone()
    }
}

pub(super) struct Task {
    number: usize,
    supervisor: OwnedReadHalf,
    outputs: [Option<Channel>; 2],
    pmi: Option<OwnedReadHalf>,
    by_lines: bool,
    label: Option<String>,
}

fn into_async(
    stream: std::os::unix::net::UnixStream,
) -> io::Result<(OwnedReadHalf, OwnedWriteHalf)> {
    stream.set_nonblocking(true)?;
    Ok(UnixStream::from_std(stream)?.into_split())
}

impl Task {
    pub(super) fn start(
        dir: &JobDir,
        start: &StartRequest,
        number: usize,
        files: &mut OutputFiles,
    ) -> io::Result<(Self, TaskHandle)> {
        let spawn = &start.tasks[number];
        let mut program = start.program.clone();
        if let Some(rank) = spawn.rank {
            let own =
                [("ANTHILL_RANK", rank), ("PMI_RANK", rank), ("ANTHILL_LOCAL_RANK", number as u32)];
            program
                .environment
                .extend(own.map(|(name, value)| (name.into(), value.to_string().into())));
        }
        if let Some(first) = start.first_number {
            let own = [("SLURM_PROCID", first + number as u32), ("SLURM_LOCALID", number as u32)];
            program.environment.extend(own.map(|(name, n)| (name.into(), n.to_string().into())));
        }
        let mut file = File::from(memfd_create(c"program", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(&codec::encode(&program)).and_then(|()| file.rewind())?;

        let mut theirs: Vec<OwnedFd> = vec![file.into()];
        let mut input = None;
        let mut outputs = [None, None];
        if let Some(size) = start.terminal {
            let terminal = nix::pty::openpty(None, None)?;
            terminal::resize(&terminal.master, size);
            theirs.extend([
                terminal.slave.try_clone()?,
                terminal.slave.try_clone()?,
                terminal.slave,
            ]);
            input = Some(Channel::new(terminal.master)?);
            outputs[0] = input.clone();
        } else {
            let (reader, writer) = io::pipe()?;
            theirs.push(reader.into());
            input = input
                .or((start.has_input && number == 0).then(|| Channel::new(writer)).transpose()?);
            for (output, path) in
                outputs.iter_mut().zip(start.files.get(number).unwrap_or(&[None, None]))
            {
                if let Some(path) = path {
                    theirs.push(files.open(path, &program)?.into());
                    continue;
                }
                let (reader, writer) = io::pipe()?;
                theirs.push(writer.into());
                *output = Some(Channel::new(reader)?);
            }
        }
        let mut pmi = None;
        if spawn.rank.is_some() {
            let (ours, its) = std::os::unix::net::UnixStream::pair()?;
            theirs.push(its.into());
            pmi = Some(into_async(ours)?);
        }
        let supervisor = dir.connect_to_supervisor()?;
        let descriptors: Vec<_> = theirs.iter().map(AsFd::as_fd).collect();
        descriptors::send(
            &supervisor,
            &codec::encode(&SupervisorRequest::Spawn(spawn.clone())),
            &descriptors,
        )?;
        let (from_supervisor, supervisor) = into_async(supervisor)?;
        let (from_pmi, pmi) = pmi.unzip();
        let rank = spawn.rank.or(start.first_number.map(|first| first + number as u32));
        let label =
            rank.filter(|_| start.labels).map(|rank| format!("{rank:0$}: ", start.label_width));
        let task = Self {
            number,
            supervisor: from_supervisor,
            outputs,
            pmi: from_pmi,
            by_lines: start.by_lines,
            label,
        };
        Ok((task, TaskHandle { supervisor, input, pmi }))
    }

    /// Forwards all of the task's output and PMI requests, and then its exit status.
    pub(super) async fn relay(self, up: mpsc::Sender<FromDaemon>) {
        let Self { number: task, mut supervisor, outputs: [output, errors], pmi, by_lines, label } =
            self;
        let ended = watch::Sender::new(false);
        let pump = |source, is_error| {
            OutputPump { source, is_error, by_lines, label: label.as_deref(), up: &up }
                .run(ended.subscribe())
        };
        let end = async {
            // The supervisor disconnects without a status only when it kills the job or cannot
            // fork.
            let status = supervisor.read_i32().await.unwrap_or(nix::libc::SIGKILL);
            ended.send_replace(true);
            status
        };
        let requests = async {
            let (Some(pmi), mut has_ended) = (pmi, ended.subscribe()) else { return };
            let mut pmi = BufReader::new(pmi);
            loop {
                let mut line = String::new();
                let mut limited = (&mut pmi).take(pmi::MAX_LINE_BYTES as u64);
                tokio::select! {
                    biased;
                    read = limited.read_line(&mut line) => {
                        if !matches!(read, Ok(1..)) || up.send(FromDaemon::Pmi { task, line }).await.is_err() {
                            return;
                        }
                    }
                    () = pause_after_end(&mut has_ended) => return,
                }
            }
        };
        let (status, ..) = tokio::join!(end, pump(output, false), pump(errors, true), requests);
        let _ = up.send(FromDaemon::Exit { task, status }).await;
    }
}

async fn pause_after_end(has_ended: &mut watch::Receiver<bool>) {
    let _ = has_ended.wait_for(|has_ended| *has_ended).await.map(drop);
    sleep(LAST_OUTPUT_PAUSE).await;
}

struct OutputPump<'a> {
    source: Option<Channel>,
    is_error: bool,
    by_lines: bool,
    label: Option<&'a str>,
    up: &'a mpsc::Sender<FromDaemon>,
}

impl OutputPump<'_> {
    async fn run(self, mut has_ended: watch::Receiver<bool>) {
        let Some(source) = &self.source else { return };
        let mut buffer = vec![0; 4096];
        let mut held = Vec::new();
        let mut chunks_left = LAST_OUTPUT_CHUNKS;
        let mut is_at_line_start = true;
        loop {
            let length = tokio::select! {
                biased;
                length = source.read(&mut buffer) => Some(length),
                () = pause_after_end(&mut has_ended) => Some(0),
                () = sleep(PARTIAL_LINE_TIMEOUT), if !held.is_empty() => None,
            };
            held.extend(&buffer[..length.unwrap_or(0)]);
            // Grow the buffer only when needed. A node may have hundreds of quiet tasks, in a job
            // with a memory limit.
            if length == Some(buffer.len()) {
                buffer.resize(CHUNK_BYTES, 0);
            }
            chunks_left -= u32::from(*has_ended.borrow());
            let is_last = length == Some(0) || chunks_left == 0;
            let ready = match held.iter().rposition(|&byte| byte == b'\n') {
                _ if !self.by_lines || is_last || length.is_none() => held.len(),
                None if held.len() >= CHUNK_BYTES => held.len(),
                end => end.map_or(0, |end| end + 1),
            };
            let mut bytes = Vec::new();
            for line in held.drain(..ready).as_slice().split_inclusive(|&byte| byte == b'\n') {
                bytes
                    .extend(self.label.filter(|_| is_at_line_start).unwrap_or_default().as_bytes());
                bytes.extend(line);
                is_at_line_start = line.ends_with(b"\n");
            }
            let output = (ready > 0)
                .then(|| FromDaemon::Output { is_error: self.is_error, bytes: Bytes::from(bytes) });
            if let Some(output) = output
                && self.up.send(output).await.is_err()
            {
                return;
            }
            if is_last {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a labelling pump alongside `task`, which gets the pipe's writing end and the forwarded
    /// messages.
    async fn pump_beside<T>(
        has_ended: bool,
        task: impl AsyncFnOnce(Channel, mpsc::Receiver<FromDaemon>) -> T,
    ) -> T {
        let (reader, writer) = io::pipe().unwrap();
        let (up, forwarded) = mpsc::channel(1);
        let ended = watch::Sender::new(has_ended);
        let source = Some(Channel::new(reader).unwrap());
        let pump = async move {
            let pump =
                OutputPump { source, is_error: false, by_lines: true, label: Some("0: "), up: &up };
            pump.run(ended.subscribe()).await;
        };
        tokio::join!(pump, task(Channel::new(writer).unwrap(), forwarded)).1
    }

    async fn output(forwarded: &mut mpsc::Receiver<FromDaemon>) -> Option<Bytes> {
        let FromDaemon::Output { bytes, .. } = forwarded.recv().await? else { return None };
        Some(bytes)
    }

    #[tokio::test]
    async fn a_line_that_is_long_or_slow_goes_out_in_pieces_with_one_label() {
        let long = format!("{}\n", "x".repeat(3 * CHUNK_BYTES));
        let pieces = pump_beside(false, async |pipe, mut forwarded| {
            pipe.write_all(b"whole\nslow").await.unwrap();
            assert_eq!(output(&mut forwarded).await.unwrap(), "0: whole\n");
            assert_eq!(output(&mut forwarded).await.unwrap(), "0: slow");
            let rest = format!("ly\n{long}");
            let write = async move { pipe.write_all(rest.as_bytes()).await.unwrap() };
            let read = async {
                let mut pieces = Vec::new();
                while let Some(piece) = output(&mut forwarded).await {
                    pieces.push(piece);
                }
                pieces
            };
            tokio::join!(write, read).1
        });
        let pieces = pieces.await;
        assert!(pieces.concat() == format!("ly\n0: {long}").as_bytes());
        assert!(pieces.iter().all(|piece| piece.len() <= 2 * CHUNK_BYTES + 3));
    }

    #[tokio::test]
    async fn output_after_a_task_ends_is_read_until_a_pause_or_the_chunk_limit() {
        for (lines, expected) in [(3, 3), (2 * LAST_OUTPUT_CHUNKS, LAST_OUTPUT_CHUNKS)] {
            let count = pump_beside(true, async |pipe, mut forwarded| {
                let mut count = 0;
                loop {
                    if count < lines {
                        // This fails once the pump has stopped.
                        let _ = pipe.write_all(b"line\n").await;
                    }
                    if output(&mut forwarded).await.is_none() {
                        return count;
                    }
                    count += 1;
                }
            });
            assert_eq!(count.await, expected);
        }
    }
}
