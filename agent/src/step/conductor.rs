//! Runs one step from its start to its end, and says how it went.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::MAX_MESSAGE_BYTES;
use bytes::Bytes;
use nix::libc::{SIGKILL, SIGPIPE, SIGTERM};
use tokio::io::{ReadHalf, WriteHalf};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::opening::{Srun, is_scattered};
use super::pmi::{Pmi, Reaction};
use super::wire::{Call, Down, Farewell, Line, Place, Seating, Up, Want, WindowSize};
use super::{Route, StepError};
use crate::{open_log, sys, variables};

/// Between SIGTERM and SIGKILL, for the tasks that are left when one has failed.
const GRACE: Duration = Duration::from_secs(2);

pub enum Kind {
    /// Each task has a rank, and can use PMI.
    Ranks(Want),
    /// One process with all of a node's CPUs: a shell, or a launcher that makes its own ranks.
    Lone { terminal: Option<WindowSize> },
    /// One of `mpirun`'s daemons.
    Helper(Name),
    /// Several, which hold no CPUs and have no ranks.
    Daemons(Want),
}

pub struct Step {
    pub kind: Kind,
    pub program: Program,
    pub input: Box<dyn Read + Send>,
    pub output: Box<dyn Write + Send>,
    pub errors: Box<dyn Write + Send>,
    pub labels: bool,
    /// Whether the other tasks go on when one fails.
    pub keeps_going: bool,
    /// With it, the program's files count, and the step's exit code is its tasks' highest.
    pub srun: Option<Srun>,
}

/// What may happen to the command that runs the step.
pub enum Steer {
    Signal(i32),
    Resize(WindowSize),
    /// Ends the step as a failed task would.
    Stop(Ending),
}

#[derive(Default)]
pub struct Ending {
    pub exit_code: i32,
    pub reason: Option<String>,
}

enum News {
    From(usize, Result<Up, LinkError>),
    Input(Bytes),
    Unwritable(io::Error),
}

/// The step's tasks on one node.
struct Part {
    share: usize,
    first_rank: u32,
    running: usize,
    line: WriteHalf<Line>,
}

struct Conductor<'a> {
    route: &'a Route,
    parts: Vec<Part>,
    pmi: Pmi,
    is_ranked: bool,
    keeps_going: bool,
    takes_highest: bool,
    /// A rank that has ended well, and so will never reach a barrier.
    departed: Option<(usize, u32)>,
    failure: Option<Ending>,
    is_ending: bool,
    kill_at: Option<Instant>,
}

impl Step {
    /// `on_wait` is called if other steps hold the CPUs. From outside, the step owns its job.
    pub async fn run(
        self,
        route: &Route,
        steers: &mut mpsc::Receiver<Steer>,
        on_wait: impl Fn(),
    ) -> Result<Ending, StepError> {
        super::raise_descriptor_limit();
        let whole = |share| vec![Place { share, seats: vec![Vec::new()] }];
        let (want, share) = match &self.kind {
            Kind::Helper(node) => {
                let places = whole(route.share_of(node)?);
                return self.conduct(route, None, places, steers).await;
            }
            Kind::Lone { .. } => {
                (Want::default(), Some(route.here.as_ref().map_or(0, |here| here.1)))
            }
            Kind::Daemons(want) => (Want { overlaps: true, ..want.clone() }, None),
            // A step within a task would wait for its own parent.
            Kind::Ranks(want) => (
                Want {
                    overlaps: want.overlaps || std::env::var_os(variables::STEP).is_some(),
                    ..want.clone()
                },
                None,
            ),
        };
        want.on.iter().try_for_each(|node| route.share_of(node).map(drop))?;
        let mut first = route.call(0, &Call::Reserve { want, owns: route.owns }).await?;
        let (step, places) = loop {
            let seating = tokio::select! {
                seating = link::receive(&mut first, MAX_MESSAGE_BYTES) => seating.map_err(route.lost(0))?,
                ending = given_up(steers) => return Ok(ending),
            };
            match seating {
                Seating::Waiting => on_wait(),
                Seating::Refused(why) => return Err(StepError::Refused(why)),
                Seating::Granted { step, places } => break (step, share.map_or(places, whole)),
            }
        };
        let ended = self.conduct(route, Some(step), places, steers).await;
        let farewell = match &ended {
            Ok(Ending { exit_code, reason }) => {
                Farewell { exit_code: *exit_code, reason: reason.clone() }
            }
            Err(error) => Farewell { exit_code: 1, reason: Some(error.to_string()) },
        };
        // The job may be ending already.
        if link::send(&mut first, &farewell).await.is_ok() {
            let _ = link::receive::<()>(&mut first, MAX_MESSAGE_BYTES).await;
        }
        ended
    }

    /// Those of `srun`'s files that all tasks share.
    fn open_files(&mut self, route: &Route, step: Option<u64>) -> Result<(), StepError> {
        let Some(srun) = &self.srun else { return Ok(()) };
        let Program { input, output, errors, appends, .. } = &self.program;
        let [input, output, errors] = [input, output, errors].map(|name| {
            let name = name.as_ref().filter(|name| !is_scattered(name))?;
            Some(Path::new(&self.program.folder).join(srun.blanks(route, step).fill(name)))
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

    async fn conduct(
        mut self,
        route: &Route,
        step: Option<u64>,
        places: Vec<Place>,
        steers: &mut mpsc::Receiver<Steer>,
    ) -> Result<Ending, StepError> {
        self.open_files(route, step)?;
        let counts: Vec<u32> = places.iter().map(|place| place.seats.len() as u32).collect();
        let (size, mut next_rank) = (counts.iter().sum::<u32>() as usize, 0);
        let calls = places.iter().enumerate().map(|(number, &Place { share, .. })| {
            let first_rank = next_rank;
            next_rank += counts[number];
            let start = self.start_on(route, step, &places, number);
            let running = start.tasks.len();
            async move {
                let (reader, line) =
                    tokio::io::split(route.call(share, &Call::Start(start.into())).await?);
                Ok::<_, StepError>((reader, Part { share, first_rank, running, line }))
            }
        });
        // If one fails, the other lines close, and their keepers kill what they have started.
        let (readers, parts): (Vec<_>, _) =
            futures_util::future::try_join_all(calls).await?.into_iter().unzip();

        let ((tell, mut news), (show, shown)) = (mpsc::channel(64), mpsc::channel(4));
        let Self { input, output, errors, keeps_going, kind, srun, .. } = self;
        let (failed, typed) = (tell.clone(), tell.clone());
        let writer =
            tokio::task::spawn_blocking(move || write_out(shown, [output, errors], &failed));
        let (taken, takens) = std::sync::mpsc::sync_channel(1);
        std::thread::spawn(move || read_in(input, &typed, &takens));
        let mut listeners = JoinSet::new();
        for (number, reader) in readers.into_iter().enumerate() {
            listeners.spawn(listen(number, reader, show.clone(), tell.clone()));
        }

        let name = format!("anthill-{}-{}", route.layout.attempt, step.unwrap_or(0));
        let mut conductor = Conductor {
            route,
            parts,
            pmi: Pmi::new(name, &counts),
            is_ranked: matches!(kind, Kind::Ranks(_)) && size > 1,
            keeps_going,
            takes_highest: srun.is_some(),
            departed: None,
            failure: None,
            is_ending: false,
            kill_at: None,
        };
        while conductor.parts.iter().any(|part| part.running > 0) {
            tokio::select! {
                Some(news) = news.recv() => match news {
                    News::From(_, Ok(Up::InputTaken)) => drop(taken.try_send(())),
                    News::From(part, up) => conductor.hear(part, up).await,
                    News::Input(bytes) => conductor.send(0, &Down::Input(bytes)).await,
                    News::Unwritable(error) if error.kind() == ErrorKind::BrokenPipe => conductor.signal(SIGPIPE).await,
                    News::Unwritable(error) => conductor.end(unwritable(&error)).await,
                },
                Some(steer) = steers.recv() => match steer {
                    Steer::Signal(number) => conductor.signal(number).await,
                    Steer::Resize(size) => conductor.send(0, &Down::Resize(size)).await,
                    Steer::Stop(ending) => conductor.end(ending).await,
                },
                () = sleep_until(conductor.kill_at.unwrap_or_else(Instant::now)), if conductor.kill_at.is_some() => {
                    conductor.kill_at = None;
                    conductor.signal(SIGKILL).await;
                }
            }
        }
        drop((listeners, show, news));
        let unwritten =
            writer.await.ok().flatten().filter(|error| error.kind() != ErrorKind::BrokenPipe);
        Ok(conductor.failure.or(unwritten.as_ref().map(unwritable)).unwrap_or_default())
    }
}

fn unwritable(error: &io::Error) -> Ending {
    Ending { exit_code: 1, reason: Some(format!("the step's output cannot be written: {error}")) }
}

/// While there are no tasks to pass signals to, completes on one that would have ended them.
async fn given_up(steers: &mut mpsc::Receiver<Steer>) -> Ending {
    loop {
        match steers.recv().await {
            Some(Steer::Signal(number)) => return Ending { exit_code: 128 + number, reason: None },
            Some(Steer::Stop(ending)) => return ending,
            Some(Steer::Resize(_)) => {}
            None => std::future::pending().await,
        }
    }
}

/// Output takes its own way, so that a slow reader of it holds up no signal.
async fn listen(
    part: usize,
    mut line: ReadHalf<Line>,
    show: mpsc::Sender<(bool, Bytes)>,
    tell: mpsc::Sender<News>,
) {
    loop {
        let up = link::receive(&mut line, MAX_MESSAGE_BYTES).await;
        let has_failed = up.is_err();
        let is_heard = match up {
            Ok(Up::Output { is_error, bytes }) => show.send((is_error, bytes)).await.is_ok(),
            up => tell.send(News::From(part, up)).await.is_ok(),
        };
        if has_failed || !is_heard {
            return;
        }
    }
}

/// Returns the first error, after which that stream's output is dropped.
fn write_out(
    mut shown: mpsc::Receiver<(bool, Bytes)>,
    outputs: [Box<dyn Write + Send>; 2],
    tell: &mpsc::Sender<News>,
) -> Option<io::Error> {
    let (mut outputs, mut failure) = (outputs.map(Some), None);
    while let Some((is_error, bytes)) = shown.blocking_recv() {
        let output = &mut outputs[usize::from(is_error)];
        if let Some(Err(error)) =
            output.as_mut().map(|output| output.write_all(&bytes).and_then(|()| output.flush()))
        {
            *output = None;
            let _ = tell
                .blocking_send(News::Unwritable(io::Error::new(error.kind(), error.to_string())));
            failure.get_or_insert(error);
        }
    }
    failure
}

fn read_in(mut input: impl Read, tell: &mpsc::Sender<News>, taken: &std::sync::mpsc::Receiver<()>) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = input.read(&mut buffer).unwrap_or(0);
        let is_sent =
            tell.blocking_send(News::Input(Bytes::copy_from_slice(&buffer[..length]))).is_ok();
        if length == 0 || !is_sent || taken.recv().is_err() {
            return;
        }
    }
}

impl Conductor<'_> {
    /// A line that has failed says so to its listener.
    async fn send(&mut self, part: usize, down: &Down) {
        let _ = link::send(&mut self.parts[part].line, down).await;
    }

    async fn signal(&mut self, number: i32) {
        for part in 0..self.parts.len() {
            self.send(part, &Down::Signal(number as u8)).await;
        }
    }

    /// The first failure is the step's.
    async fn end(&mut self, ending: Ending) {
        self.failure.get_or_insert(ending);
        if !std::mem::replace(&mut self.is_ending, true) {
            self.kill_at = Some(Instant::now() + GRACE);
            self.signal(SIGTERM).await;
        }
    }

    fn blame(&self, part: usize, rank: u32, exit_code: i32, what: &str) -> Ending {
        let node = self.route.node(self.parts[part].share);
        Ending {
            exit_code,
            reason: self.is_ranked.then(|| format!("rank {rank} on {node} {what}")),
        }
    }

    async fn hear(&mut self, part: usize, up: Result<Up, LinkError>) {
        let Part { share, first_rank, running, .. } = self.parts[part];
        match up {
            Ok(Up::Pmi { task, line }) => {
                self.hear_pmi(part, first_rank + task as u32, &line).await
            }
            Ok(Up::Exit { task, status }) => {
                self.parts[part].running = running.saturating_sub(1);
                self.hear_exit(part, first_rank + task as u32, ExitStatus::from_raw(status)).await;
            }
            Err(_) if running > 0 => {
                self.parts[part].running = 0;
                let reason = format!(
                    "the tasks on {} were lost, or the job has ended there",
                    self.route.node(share)
                );
                self.end(Ending { exit_code: 1, reason: Some(reason) }).await;
            }
            _ => {}
        }
        if let Some((part, rank)) = self.departed.filter(|_| self.pmi.is_waiting()) {
            self.end(self.blame(part, rank, 1, "exited while the others were waiting for it"))
                .await;
        }
    }

    async fn hear_exit(&mut self, part: usize, rank: u32, status: ExitStatus) {
        let failure = match (status.code(), status.signal()) {
            (_, Some(number)) => self.blame(
                part,
                rank,
                128 + number,
                &format!("was killed by {}", sys::signal_name(number)),
            ),
            (Some(code @ 1..), _) => {
                self.blame(part, rank, code, &format!("exited with code {code}"))
            }
            _ if self.is_ranked && self.pmi.is_active(rank) => {
                self.blame(part, rank, 1, "exited without calling MPI_Finalize")
            }
            _ => return self.departed = Some((part, rank)),
        };
        if self.keeps_going && !self.pmi.is_active(rank) {
            self.departed = Some((part, rank));
            let counts = self.takes_highest && !self.is_ending;
            self.failure.take_if(|first| counts && first.exit_code < failure.exit_code);
            self.failure.get_or_insert(failure);
        } else {
            self.end(failure).await;
        }
    }

    async fn hear_pmi(&mut self, part: usize, rank: u32, line: &str) {
        match self.pmi.hear(rank, line) {
            Reaction::Answers(answers) => {
                for (rank, line) in answers {
                    let part = self.parts.partition_point(|part| part.first_rank <= rank) - 1;
                    let task = (rank - self.parts[part].first_rank) as usize;
                    self.send(part, &Down::Pmi { task, line }).await;
                }
            }
            Reaction::Abort { exit_code } => {
                let status = Some(exit_code & 0xff).filter(|&code| code > 0).unwrap_or(1);
                self.end(self.blame(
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
