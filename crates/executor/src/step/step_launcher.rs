//! Runs one step from start to finish: reserves its CPUs, starts its tasks, relays their I/O, and
//! reports the result.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::link;
use nix::libc::{SIGKILL, SIGPIPE};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::StepError;
use super::launch_request::{SrunContext, is_per_task_pattern};
use super::launcher_io::{LauncherEvent, read_input, read_node_messages, write_output};
use super::pmi::PmiServer;
use super::pmix::{PmixExchange, PmixOffer};
use super::route::JobRoute;
use super::running_step::{NodeTasks, RunningStep, StepResult};
use super::settings::StepSettings;
use super::wire::{
    DaemonRequest, FromDaemon, NodePlacement, SlotReply, StepExit, StepRequest, ToDaemon,
};
use crate::attempt::environment;
use crate::attempt::mpi_support::MpiSupport;
use crate::os::log_file::open_slurm_log;
use crate::os::terminal::WindowSize;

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
    /// The start-up protocols that the user chose for the ranks, if any.
    pub mpi: Option<MpiSupport>,
    /// Whether the other tasks continue when one fails.
    pub keeps_going: bool,
    /// Set for a step of `srun`. The program's I/O file names then apply, and the step's exit code
    /// is the highest of its tasks'.
    pub srun: Option<SrunContext>,
    pub settings: StepSettings,
}

/// An event in the command that runs the step, to be passed on to its tasks.
pub enum StepControl {
    Signal(i32),
    Resize(WindowSize),
    /// Ends the step as a failed task would.
    Stop(StepResult),
}

impl Step {
    /// Runs the step. `on_wait` is called if other steps hold the CPUs that it needs. A step
    /// launched from outside its job owns that job, and awaits `logged` before it ends the job, because
    /// the supervisor then reads the end of the log.
    pub async fn run(
        self,
        route: &JobRoute,
        controls: &mut mpsc::Receiver<StepControl>,
        on_wait: impl Fn(),
        logged: impl Future<Output = ()>,
    ) -> Result<StepResult, StepError> {
        super::raise_descriptor_limit();
        self.settings.check(&route.layout)?;
        let whole = NodePlacement::whole_node;
        let (request, share) = match &self.kind {
            StepKind::Helper(node) => {
                let placements = whole(route.share_of(node)?);
                return self.run_tasks(route, None, placements, controls).await;
            }
            StepKind::Single { .. } => {
                let named = self.settings.node.as_ref().map(|node| route.share_of(node));
                let here = route.here.as_ref().map_or(0, |here| here.1);
                (StepRequest::default(), Some(named.unwrap_or(Ok(here))?))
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
        for node in &request.on {
            route.share_of(node)?;
        }
        let mut settings = self.settings.clone();
        settings.name.get_or_insert_with(|| self.program_name());
        let owns = route.owns_job;
        let reserve = DaemonRequest::Reserve { want: request, owns, settings, only_share: share };
        let mut first = route.connect(0, &reserve).await?;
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
        if owns {
            logged.await;
        }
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
                *stream = Box::new(
                    open_slurm_log(&path, *appends).map_err(|error| refused(&path, error))?,
                );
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
        let offers_pmix = self.mpi_support(size) == MpiSupport::Pmix;
        let namespace = offers_pmix.then(PmixOffer::new_namespace).transpose()?;
        let mut next_rank = 0;
        let calls = placements.iter().enumerate().map(|(number, &NodePlacement { share, .. })| {
            let first_rank = next_rank;
            next_rank += counts[number];
            let start = self.start_request(route, step, &placements, number, namespace.as_deref());
            let running = start.tasks.len();
            async move {
                let (reader, connection) = tokio::io::split(
                    route.connect(share, &DaemonRequest::Start(start.into())).await?,
                );
                Ok::<_, StepError>((reader, NodeTasks { share, first_rank, running, connection }))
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
        let nodes = placements.iter().map(|placement| route.node(placement.share).to_string());
        let mut running = RunningStep {
            route,
            parts,
            pmi: PmiServer::new(name, &counts),
            pmix: PmixExchange::new(nodes.zip(counts).collect()),
            abort: None,
            is_ranked: matches!(kind, StepKind::Ranks(_)) && size > 1,
            keeps_going,
            takes_highest: srun.is_some(),
            exited_rank: None,
            failure: None,
            is_ending: false,
            kill_at: None,
        };
        while running.parts.iter().any(|part| part.running > 0) {
            tokio::select! {
                Some(event) = events.recv() => match event {
                    LauncherEvent::FromNode(_, Ok(FromDaemon::InputTaken)) => drop(taken.try_send(())),
                    LauncherEvent::FromNode(part, message) => running.on_message(part, message).await,
                    LauncherEvent::Input(bytes) => running.send(0, &ToDaemon::Input(bytes)).await,
                    LauncherEvent::OutputFailed(error) if error.kind() == ErrorKind::BrokenPipe => running.signal(SIGPIPE).await,
                    LauncherEvent::OutputFailed(error) => running.end(output_failure(&error)).await,
                },
                Some(control) = controls.recv() => match control {
                    StepControl::Signal(number) => running.signal(number).await,
                    StepControl::Resize(size) => running.send(0, &ToDaemon::Resize(size)).await,
                    StepControl::Stop(result) => running.end(result).await,
                },
                () = sleep_until(running.abort_at().unwrap_or_else(Instant::now)), if running.abort.is_some() => {
                    running.finish_abort().await;
                }
                () = sleep_until(running.kill_at.unwrap_or_else(Instant::now)), if running.kill_at.is_some() => {
                    running.kill_at = None;
                    running.signal(SIGKILL).await;
                }
            }
        }
        running.finish_abort().await;
        drop((listeners, output_sender, events));
        let unwritten =
            writer.await.ok().flatten().filter(|error| error.kind() != ErrorKind::BrokenPipe);
        Ok(running.failure.or(unwritten.as_ref().map(output_failure)).unwrap_or_default())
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
