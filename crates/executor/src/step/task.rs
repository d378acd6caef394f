//! The step daemon's side of one task. The supervisor starts the task, and the daemon relays its
//! input and output.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anthill_protocol::encoding::codec;
use anthill_protocol::job::Program;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::stat::{Mode, umask};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{mpsc, watch};

use super::channel::Channel;
use super::output_pump::{OutputPump, pause_after_end};
use super::pmi;
use super::pmix::PmixGateway;
use super::wire::{FromDaemon, StartRequest};
use crate::attempt::job_dir::{JobDir, SupervisorRequest};
use crate::attempt::mpi_support::MpiSupport;
use crate::os::log_file::open_slurm_log;
use crate::os::{descriptors, terminal};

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
            let file = open_slurm_log(&Path::new(&program.dir).join(name), program.appends);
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
        pmix: Option<&PmixGateway>,
    ) -> io::Result<(Self, TaskHandle)> {
        let spawn = &start.tasks[number];
        let mut program = start.program.clone();
        let has_pmi = spawn.rank.is_some() && spawn.mpi != MpiSupport::None;
        if let Some(rank) = spawn.rank {
            let own = [("ANTHILL_RANK", rank), ("ANTHILL_LOCAL_RANK", number as u32)];
            let own = own.into_iter().chain(has_pmi.then_some(("PMI_RANK", rank)));
            program
                .environment
                .extend(own.map(|(name, value)| (name.into(), value.to_string().into())));
            program.environment.extend(pmix.into_iter().flat_map(|pmix| pmix.variables(rank)));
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
            if start.has_input && number == 0 {
                input = Some(Channel::new(writer)?);
            } else {
                drop(writer);
            }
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
        if has_pmi {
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
    pub(super) async fn relay(self, to_launcher: mpsc::Sender<FromDaemon>) {
        let Self { number: task, mut supervisor, outputs: [output, errors], pmi, by_lines, label } =
            self;
        let ended = watch::Sender::new(false);
        let pump = |source, is_error| {
            OutputPump {
                source,
                is_error,
                by_lines,
                label: label.as_deref(),
                to_launcher: &to_launcher,
            }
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
            let Some(pmi) = pmi else { return };
            let mut has_ended = ended.subscribe();
            let mut pmi = BufReader::new(pmi);
            loop {
                let mut line = String::new();
                let mut limited = (&mut pmi).take(pmi::MAX_LINE_BYTES as u64);
                tokio::select! {
                    biased;
                    read = limited.read_line(&mut line) => {
                        if !matches!(read, Ok(1..)) || to_launcher.send(FromDaemon::Pmi { task, line }).await.is_err() {
                            return;
                        }
                    }
                    () = pause_after_end(&mut has_ended) => return,
                }
            }
        };
        let (status, ..) = tokio::join!(end, pump(output, false), pump(errors, true), requests);
        let _ = to_launcher.send(FromDaemon::Exit { task, status }).await;
    }
}
