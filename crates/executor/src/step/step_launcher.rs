//! Runs one step from start to finish: reserves its CPUs, starts its tasks, relays their I/O, and
//! reports the result.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use bytes::Bytes;
use nix::libc::{SIGKILL, SIGPIPE, SIGTERM};
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::StepError;
use super::launch_request::{SrunContext, is_per_task_pattern};
use super::pmi::{PmiResponse, PmiServer};
use super::route::JobRoute;
use super::wire::{
    DaemonRequest, FromDaemon, NodePlacement, SlotReply, StepConnection, StepExit, StepRequest,
    ToDaemon,
};
use crate::attempt::environment;
use crate::os::log_file::open_log;
use crate::os::signals;
use crate::os::terminal::WindowSize;

/// The time between SIGTERM and SIGKILL for the remaining tasks, after one has failed.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

pub enum StepKind {
    /// Each task has a rank, and can use PMI.
    Ranks(StepRequest),
    /// One process with all of the job's CPUs on a node: a shell, or a launcher that starts its own
    /// ranks.
    Single { terminal: Option<WindowSize> },
    /// One daemon of `mpirun`, on the named node.
    Helper(Name),
    /// Several daemons, which hold no CPUs and have no ranks.
    Daemons(StepRequest),
}

pub struct Step {
    pub kind: StepKind,
    pub program: Program,
    pub input: Box<dyn Read + Send>,
    pub output: Box<dyn Write + Send>,
    pub errors: Box<dyn Write + Send>,
    pub labels: bool,
    /// Whether the other tasks continue when one fails.
    pub keeps_going: bool,
    /// Set for a step of `srun`. The program's I/O file names then apply, and the step's exit code
    /// is the highest of its tasks'.
    pub srun: Option<SrunContext>,
}

/// An event in the command that runs the step, to be passed on to its tasks.
pub enum StepControl {
    Signal(i32),
    Resize(WindowSize),
    /// Ends the step as a failed task would.
    Stop(StepResult),
}

#[derive(Default)]
pub struct StepResult {
    pub exit_code: i32,
    pub reason: Option<String>,
}

enum LauncherEvent {
    FromNode(usize, Result<FromDaemon, LinkError>),
    Input(Bytes),
    OutputFailed(io::Error),
}

/// The step's tasks on one node.
struct NodeTasks {
    share: usize,
    first_rank: u32,
    running: usize,
    connection: WriteHalf<StepConnection>,
}

struct StepLauncher<'a> {
    route: &'a JobRoute,
    parts: Vec<NodeTasks>,
    pmi: PmiServer,
    is_ranked: bool,
    keeps_going: bool,
    takes_highest: bool,
    /// A rank that has exited without ending the step, and so will never reach a barrier.
    exited_rank: Option<(usize, u32)>,
    failure: Option<StepResult>,
    is_ending: bool,
    kill_at: Option<Instant>,
}

impl Step {
    /// Runs the step. `on_wait` is called if other steps hold the CPUs that it needs. A step
    /// launched from outside its job owns that job.
    pub async fn run(
        self,
        route: &JobRoute,
        controls: &mut mpsc::Receiver<StepControl>,
        on_wait: impl Fn(),
    ) -> Result<StepResult, StepError> {
        super::raise_descriptor_limit();
        let whole = |share| vec![NodePlacement { share, cpu_slots: vec![Vec::new()] }];
        let (request, share) = match &self.kind {
            StepKind::Helper(node) => {
                let placements = whole(route.share_of(node)?);
                return self.run_tasks(route, None, placements, controls).await;
            }
            StepKind::Single { .. } => {
                (StepRequest::default(), Some(route.here.as_ref().map_or(0, |here| here.1)))
            }
            StepKind::Daemons(request) => (StepRequest { overlaps: true, ..request.clone() }, None),
            // A step started inside a task must overlap, or it would wait for its own parent's
            // CPUs.
            StepKind::Ranks(request) => (
                StepRequest {
                    overlaps: request.overlaps || std::env::var_os(environment::STEP).is_some(),
                    ..request.clone()
                },
                None,
            ),
        };
        request.on.iter().try_for_each(|node| route.share_of(node).map(drop))?;
        let mut first = route
            .connect(0, &DaemonRequest::Reserve { want: request, owns: route.owns_job })
            .await?;
        let (step, placements) = loop {
            let reply = tokio::select! {
                reply = link::receive(&mut first, MAX_MESSAGE_BYTES) => reply.map_err(route.node_error(0))?,
                result = wait_for_abort(controls) => return Ok(result),
            };
            match reply {
                SlotReply::Waiting => on_wait(),
                SlotReply::Refused(why) => return Err(StepError::Refused(why)),
                SlotReply::Granted { step, places: placements } => {
                    break (step, share.map_or(placements, whole));
                }
            }
        };
        let ended = self.run_tasks(route, Some(step), placements, controls).await;
        let exit = match &ended {
            Ok(StepResult { exit_code, reason }) => {
                StepExit { exit_code: *exit_code, reason: reason.clone() }
            }
            Err(error) => StepExit { exit_code: 1, reason: Some(error.to_string()) },
        };
        // Ignore errors here, since the job may already be ending.
        if link::send(&mut first, &exit).await.is_ok() {
            let _ = link::receive::<()>(&mut first, MAX_MESSAGE_BYTES).await;
        }
        ended
    }

    /// Opens those of `srun`'s input and output files that all tasks share.
    fn open_files(&mut self, route: &JobRoute, step: Option<u64>) -> Result<(), StepError> {
        let Some(srun) = &self.srun else { return Ok(()) };
        let Program { input, output, errors, appends, .. } = &self.program;
        let [input, output, errors] = [input, output, errors].map(|name| {
            let name = name.as_ref().filter(|name| !is_per_task_pattern(name))?;
            Some(Path::new(&self.program.dir).join(srun.pattern_vars(route, step).expand(name)))
        });
        let refused = |path: &Path, error| {
            StepError::Refused(format!("cannot open {}: {error}", path.display()))
        };
        if let Some(path) = input {
            self.input = Box::new(File::open(&path).map_err(|error| refused(&path, error))?);
        }
        for (path, stream) in [(output, &mut self.output), (errors, &mut self.errors)] {
            if let Some(path) = path {
                *stream =
                    Box::new(open_log(&path, *appends).map_err(|error| refused(&path, error))?);
            }
        }
        Ok(())
    }

    async fn run_tasks(
        mut self,
        route: &JobRoute,
        step: Option<u64>,
        placements: Vec<NodePlacement>,
        controls: &mut mpsc::Receiver<StepControl>,
    ) -> Result<StepResult, StepError> {
        self.open_files(route, step)?;
        let counts: Vec<u32> =
            placements.iter().map(|placement| placement.cpu_slots.len() as u32).collect();
        let size = counts.iter().sum::<u32>() as usize;
        let mut next_rank = 0;
        let calls = placements.iter().enumerate().map(|(number, &NodePlacement { share, .. })| {
            let first_rank = next_rank;
            next_rank += counts[number];
            let start = self.start_request(route, step, &placements, number);
            let running = start.tasks.len();
            async move {
                let (reader, line) = tokio::io::split(
                    route.connect(share, &DaemonRequest::Start(start.into())).await?,
                );
                Ok::<_, StepError>((
                    reader,
                    NodeTasks { share, first_rank, running, connection: line },
                ))
            }
        });
        // If one node fails, the other connections close, and their supervisors kill the tasks
        // already started.
        let (readers, parts): (Vec<_>, _) =
            futures_util::future::try_join_all(calls).await?.into_iter().unzip();

        let (event_sender, mut events) = mpsc::channel(64);
        let (output_sender, output_receiver) = mpsc::channel(4);
        let Self { input, output, errors, keeps_going, kind, srun, .. } = self;
        let failed = event_sender.clone();
        let input_events = event_sender.clone();
        let writer = tokio::task::spawn_blocking(move || {
            write_output(output_receiver, [output, errors], &failed)
        });
        let (taken, input_acks) = std::sync::mpsc::sync_channel(1);
        std::thread::spawn(move || read_input(input, &input_events, &input_acks));
        let mut listeners = JoinSet::new();
        for (number, reader) in readers.into_iter().enumerate() {
            listeners.spawn(read_node_messages(
                number,
                reader,
                output_sender.clone(),
                event_sender.clone(),
            ));
        }

        let name = format!("anthill-{}-{}", route.layout.attempt, step.unwrap_or(0));
        let mut step_launcher = StepLauncher {
            route,
            parts,
            pmi: PmiServer::new(name, &counts),
            is_ranked: matches!(kind, StepKind::Ranks(_)) && size > 1,
            keeps_going,
            takes_highest: srun.is_some(),
            exited_rank: None,
            failure: None,
            is_ending: false,
            kill_at: None,
        };
        while step_launcher.parts.iter().any(|part| part.running > 0) {
            tokio::select! {
                Some(events) = events.recv() => match events {
                    LauncherEvent::FromNode(_, Ok(FromDaemon::InputTaken)) => drop(taken.try_send(())),
                    LauncherEvent::FromNode(part, up) => step_launcher.on_message(part, up).await,
                    LauncherEvent::Input(bytes) => step_launcher.send(0, &ToDaemon::Input(bytes)).await,
                    LauncherEvent::OutputFailed(error) if error.kind() == ErrorKind::BrokenPipe => step_launcher.signal(SIGPIPE).await,
                    LauncherEvent::OutputFailed(error) => step_launcher.end(output_failure(&error)).await,
                },
                Some(control) = controls.recv() => match control {
                    StepControl::Signal(number) => step_launcher.signal(number).await,
                    StepControl::Resize(size) => step_launcher.send(0, &ToDaemon::Resize(size)).await,
                    StepControl::Stop(result) => step_launcher.end(result).await,
                },
                () = sleep_until(step_launcher.kill_at.unwrap_or_else(Instant::now)), if step_launcher.kill_at.is_some() => {
                    step_launcher.kill_at = None;
                    step_launcher.signal(SIGKILL).await;
                }
            }
        }
        drop((listeners, output_sender, events));
        let unwritten =
            writer.await.ok().flatten().filter(|error| error.kind() != ErrorKind::BrokenPipe);
        Ok(step_launcher.failure.or(unwritten.as_ref().map(output_failure)).unwrap_or_default())
    }
}

fn output_failure(error: &io::Error) -> StepResult {
    StepResult {
        exit_code: 1,
        reason: Some(format!("the step's output cannot be written: {error}")),
    }
}

/// Completes on a signal or stop request that arrives before any task has started.
async fn wait_for_abort(controls: &mut mpsc::Receiver<StepControl>) -> StepResult {
    loop {
        match controls.recv().await {
            Some(StepControl::Signal(number)) => {
                return StepResult { exit_code: 128 + number, reason: None };
            }
            Some(StepControl::Stop(result)) => return result,
            Some(StepControl::Resize(_)) => {}
            None => std::future::pending().await,
        }
    }
}

/// Reads one node's messages. Output goes through its own channel, so that a slow reader of it
/// delays no signal.
async fn read_node_messages(
    part: usize,
    mut connection: ReadHalf<StepConnection>,
    output_sender: mpsc::Sender<(bool, Bytes)>,
    event_sender: mpsc::Sender<LauncherEvent>,
) {
    loop {
        let up = link::receive(&mut connection, MAX_MESSAGE_BYTES).await;
        let has_failed = up.is_err();
        let is_delivered = match up {
            Ok(FromDaemon::Output { is_error, bytes }) => {
                output_sender.send((is_error, bytes)).await.is_ok()
            }
            up => event_sender.send(LauncherEvent::FromNode(part, up)).await.is_ok(),
        };
        if has_failed || !is_delivered {
            return;
        }
    }
}

/// Writes the tasks' output. Returns the first error, after which that stream's output is dropped.
fn write_output(
    mut output_receiver: mpsc::Receiver<(bool, Bytes)>,
    outputs: [Box<dyn Write + Send>; 2],
    event_sender: &mpsc::Sender<LauncherEvent>,
) -> Option<io::Error> {
    let mut outputs = outputs.map(Some);
    let mut failure = None;
    while let Some((is_error, bytes)) = output_receiver.blocking_recv() {
        let output = &mut outputs[usize::from(is_error)];
        if let Some(Err(error)) =
            output.as_mut().map(|output| output.write_all(&bytes).and_then(|()| output.flush()))
        {
            *output = None;
            let _ = event_sender.blocking_send(LauncherEvent::OutputFailed(io::Error::new(
                error.kind(),
                error.to_string(),
            )));
            failure.get_or_insert(error);
        }
    }
    failure
}

fn read_input(
    mut input: impl Read,
    event_sender: &mpsc::Sender<LauncherEvent>,
    taken: &std::sync::mpsc::Receiver<()>,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = input.read(&mut buffer).unwrap_or(0);
        let is_sent = event_sender
            .blocking_send(LauncherEvent::Input(Bytes::copy_from_slice(&buffer[..length])))
            .is_ok();
        if length == 0 || !is_sent || taken.recv().is_err() {
            return;
        }
    }
}

impl StepLauncher<'_> {
    /// Sends a message to one node. A failed connection is reported by its reader instead.
    async fn send(&mut self, part: usize, down: &ToDaemon) {
        let _ = link::send(&mut self.parts[part].connection, down).await;
    }

    async fn signal(&mut self, number: i32) {
        for part in 0..self.parts.len() {
            self.send(part, &ToDaemon::Signal(number as u8)).await;
        }
    }

    /// Stops the tasks. The first failure becomes the step's result.
    async fn end(&mut self, result: StepResult) {
        self.failure.get_or_insert(result);
        if !std::mem::replace(&mut self.is_ending, true) {
            self.kill_at = Some(Instant::now() + GRACE_PERIOD);
            self.signal(SIGTERM).await;
        }
    }

    fn rank_failure(&self, part: usize, rank: u32, exit_code: i32, what: &str) -> StepResult {
        let node = self.route.node(self.parts[part].share);
        StepResult {
            exit_code,
            reason: self.is_ranked.then(|| format!("rank {rank} on {node} {what}")),
        }
    }

    async fn on_message(&mut self, part: usize, up: Result<FromDaemon, LinkError>) {
        let NodeTasks { share, first_rank, running, .. } = self.parts[part];
        match up {
            Ok(FromDaemon::Pmi { task, line }) => {
                self.on_pmi_request(part, first_rank + task as u32, &line).await
            }
            Ok(FromDaemon::Exit { task, status }) => {
                self.parts[part].running = running.saturating_sub(1);
                self.on_exit(part, first_rank + task as u32, ExitStatus::from_raw(status)).await;
            }
            Err(_) if running > 0 => {
                self.parts[part].running = 0;
                let reason = format!(
                    "the tasks on {} were lost, or the job has ended there",
                    self.route.node(share)
                );
                self.end(StepResult { exit_code: 1, reason: Some(reason) }).await;
            }
            _ => {}
        }
        if let Some((part, rank)) = self.exited_rank.filter(|_| self.pmi.is_waiting()) {
            self.end(self.rank_failure(
                part,
                rank,
                1,
                "exited while the others were waiting for it",
            ))
            .await;
        }
    }

    async fn on_exit(&mut self, part: usize, rank: u32, status: ExitStatus) {
        let failure = match (status.code(), status.signal()) {
            (_, Some(number)) => self.rank_failure(
                part,
                rank,
                128 + number,
                &format!("was killed by {}", signals::name(number)),
            ),
            (Some(code @ 1..), _) => {
                self.rank_failure(part, rank, code, &format!("exited with code {code}"))
            }
            _ if self.is_ranked && self.pmi.is_active(rank) => {
                self.rank_failure(part, rank, 1, "exited without calling MPI_Finalize")
            }
            _ => return self.exited_rank = Some((part, rank)),
        };
        if self.keeps_going && !self.pmi.is_active(rank) {
            self.exited_rank = Some((part, rank));
            let counts = self.takes_highest && !self.is_ending;
            self.failure.take_if(|first| counts && first.exit_code < failure.exit_code);
            self.failure.get_or_insert(failure);
        } else {
            self.end(failure).await;
        }
    }

    async fn on_pmi_request(&mut self, part: usize, rank: u32, line: &str) {
        match self.pmi.handle_request(rank, line) {
            PmiResponse::Answers(answers) => {
                for (rank, line) in answers {
                    let part = self.parts.partition_point(|part| part.first_rank <= rank) - 1;
                    let task = (rank - self.parts[part].first_rank) as usize;
                    self.send(part, &ToDaemon::Pmi { task, line }).await;
                }
            }
            PmiResponse::Abort { exit_code } => {
                let status = Some(exit_code & 0xff).filter(|&code| code > 0).unwrap_or(1);
                self.end(self.rank_failure(
                    part,
                    rank,
                    status,
                    &format!("called MPI_Abort with code {exit_code}"),
                ))
                .await;
            }
        }
    }
}
