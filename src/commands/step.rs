//! Steps, as this terminal has them: `run` and `shell` inside a job or attached to one, and
//! `mpirun`'s remote shell.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_agent::JobDir;
use anthill_agent::step::{Ending, Kind, Route, Srun, Steer, Step, Want};
use anthill_protocol::dossier::MAX_LABEL_BYTES;
use anthill_protocol::hosts;
use anthill_protocol::job::Program;
use anthill_protocol::pattern::Blanks;
use anthill_protocol::slurm::MPI_LAUNCHERS;
use anthill_protocol::units::format_duration;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal::{
    self, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::relay::{Patient, Relay};
use super::run::DOUBLE_INTERRUPT;
use super::submit::as_from_this_shell;
use crate::cli::job::{JobOptions, StepOptions};
use crate::output::note;

const WRAPPERS: [&str; 6] = ["time", "env", "nice", "nohup", "stdbuf", "timeout"];
/// Open MPI's C library, which every program of its needs, as its releases have named it. MPICH's is `.so.12`.
const OPEN_MPI_LIBRARIES: [&[u8]; 4] =
    [b"libmpi.so.40", b"libmpi.so.20", b"libmpi.so.80", b"libmpi_mpifh.so"];
/// The names of a program's libraries are near its start.
const HEAD_BYTES: u64 = 16 << 20;

/// What is to be run, wherever that is.
pub(super) struct Errand {
    pub(super) program: Program,
    pub(super) options: StepOptions,
    pub(super) role: Role,
    pub(super) srun: Option<Srun>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Tasks,
    Shell,
    /// `mpirun`'s, through `srun`.
    Daemons,
}

fn is_launcher(words: &[OsString]) -> bool {
    let is_among = |word: &OsStr, names: &[&str]| {
        Path::new(word).file_stem().is_some_and(|stem| names.iter().any(|name| stem == *name))
    };
    let Some(first) = words.first() else { return false };
    let reach = if is_among(first, &WRAPPERS) { words.len() } else { 1 };
    words[..reach].iter().any(|word| is_among(word, &MPI_LAUNCHERS))
}

fn uses_open_mpi(command: &OsStr) -> bool {
    let path = std::env::var_os("PATH").filter(|_| !command.as_encoded_bytes().contains(&b'/'));
    let mut places =
        std::env::split_paths(path.as_deref().unwrap_or_default()).map(|dir| dir.join(command));
    let mut head = Vec::new();
    let file = places.find(|place| place.is_file()).and_then(|place| File::open(place).ok());
    let _ = file.map(|file| file.take(HEAD_BYTES).read_to_end(&mut head));
    let is_named = |name: &[u8]| OPEN_MPI_LIBRARIES.iter().any(|library| name.starts_with(library));
    head.starts_with(b"\x7fELF") && head.split(|&byte| byte == 0).any(is_named)
}

/// Our terminal passes on every key as it is, until this is dropped.
pub(super) struct RawTerminal(Termios);

impl RawTerminal {
    pub(super) fn enter() -> nix::Result<Self> {
        let before = tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw).map(|()| Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}

/// Turns the signals that we get, and the step's time limit, into what its tasks get.
fn steers(time_seconds: Option<u64>, has_terminal: bool) -> io::Result<mpsc::Receiver<Steer>> {
    let (steer, steers) = mpsc::channel(8);
    let stop = |signal: Signal, reason: String| {
        Steer::Stop(Ending { exit_code: 128 + signal as i32, reason: Some(reason) })
    };
    for kind in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH] {
        let (mut arrivals, steer, mut last) =
            (signal(SignalKind::from_raw(kind as i32))?, steer.clone(), None);
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                let is_repeat =
                    last.replace(Instant::now()).is_some_and(|at| at.elapsed() < DOUBLE_INTERRUPT);
                let news = match kind {
                    SIGWINCH => anthill_agent::window_size().map(Steer::Resize),
                    SIGINT if is_repeat => Some(stop(kind, "interrupted".into())),
                    // An interactive shell would ignore it.
                    SIGTERM if has_terminal => Some(Steer::Signal(SIGHUP as i32)),
                    _ => Some(Steer::Signal(kind as i32)),
                };
                if let Some(news) = news {
                    let _ = steer.send(news).await;
                }
            }
        });
    }
    if let Some(seconds) = time_seconds {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let reason =
                format!("the step reached its time limit of {}", format_duration(seconds as f64));
            steer.send(stop(SIGTERM, reason)).await
        });
    }
    Ok(steers)
}

/// `log` also gets the output: all of it, or with false, as much as a log that nobody asked for.
pub(super) async fn conduct(
    route: &Route,
    errand: Errand,
    want: Want,
    time_seconds: Option<u64>,
    log: Option<(&str, bool)>,
) -> Result<Ending> {
    let Errand { program, options, role, srun } = errand;
    let is_shell = role == Role::Shell;
    let terminal = anthill_agent::window_size().filter(|_| is_shell && io::stdout().is_terminal());
    let command = &program.arguments[0];
    let kind = if role == Role::Daemons {
        Kind::Daemons(want)
    } else if is_shell || is_launcher(&program.arguments) {
        if !is_shell && srun.is_none() && want.tasks.or(want.nodes).is_some() {
            note(
                "anthill: warning: mpirun counts its own ranks, so give it -n instead of --tasks or --nodes",
            );
        }
        Kind::Lone { terminal }
    } else {
        if want.tasks.or(want.nodes).unwrap_or(route.tasks()) > 1 && uses_open_mpi(command) {
            note(format_args!(
                "anthill: warning: {0} uses Open MPI, so each task will run alone, as rank 0 of 1; start it with `mpirun {0}` instead",
                command.display()
            ));
        }
        Kind::Ranks(want)
    };
    let (relay, [input, output, errors]) =
        Relay::open(log.map(|(path, _)| path), log.is_some_and(|(_, is_whole)| is_whole))?;
    let step = Step {
        kind,
        program,
        input: Box::new(Patient(input.into())),
        output: Box::new(Patient(output.into())),
        errors: Box::new(Patient(errors.into())),
        labels: options.label,
        keeps_going: options.keep_going,
        srun,
    };
    let mut steers = steers(time_seconds, terminal.is_some())?;
    let _raw = terminal.map(|_| RawTerminal::enter()).transpose()?;
    let on_wait = || {
        note(
            "This step is waiting for CPUs that other steps hold; with --overlap it would share them.",
        )
    };
    let ending = step.run(route, &mut steers, on_wait).await;
    relay.finish().await?;
    Ok(ending?)
}

fn exit(Ending { exit_code, reason }: Ending) -> ExitCode {
    reason.into_iter().for_each(|reason| note(format_args!("anthill: {reason}")));
    ExitCode::from(exit_code as u8)
}

pub(super) async fn inside(dir: JobDir, job: JobOptions, errand: Errand) -> Result<ExitCode> {
    let of_jobs = [
        ("--mem", job.mem.or(job.mem_per_cpu).is_some()),
        ("--gpus", job.gpus.is_some()),
        ("--features", !job.features.is_empty()),
        ("--exclusive", job.exclusive),
        ("--partition", job.partition.is_some()),
        ("--account", job.account.is_some()),
        ("--priority", job.priority.is_some()),
        ("--after", !job.after.is_empty()),
        ("--signal", job.signal.is_some()),
        ("a range of --cpus", job.cpus.is_some_and(|(_, most)| most.is_some())),
    ];
    if let Some((option, _)) = of_jobs.iter().find(|(_, is_given)| *is_given) {
        bail!(
            "inside a job, this is a step, which has what its job has; leave out {option}, or use `anthill submit`"
        );
    }
    let (nodes, tasks, cpus) = (job.nodes, job.tasks, job.cpus.map(|(cpus, _)| cpus));
    let want = Want {
        nodes,
        tasks,
        cpus,
        on: job.hosts(),
        overlaps: errand.options.overlap,
        spreads: false,
    };
    let route = Route::from_inside(dir)?;
    let log = job.output.map(|pattern| Blanks::of(route.job()).fill(&pattern));
    Ok(exit(
        conduct(&route, errand, want, job.time, log.as_deref().map(|path| (path, true))).await?,
    ))
}

pub(super) fn mark(label: &str) -> Result<()> {
    let dir = JobDir::current()
        .context("a mark goes on a job's timeline, so make it from inside a job")?;
    ensure!(label.len() <= MAX_LABEL_BYTES, "a label may have {MAX_LABEL_BYTES} bytes");
    dir.mark(label).context("the job's keeper cannot be reached")
}

/// Takes what rsh would: options, a host, and the words of a command for its shell.
pub(crate) async fn remote_shell(arguments: Vec<OsString>) -> Result<ExitCode> {
    let route = Route::from_inside(JobDir::current().context("this is for mpirun, inside a job")?)?;
    let mut words =
        arguments.into_iter().skip_while(|word| word.as_encoded_bytes().starts_with(b"-"));
    let node =
        hosts::name_of(&words.next().context("name a node and a command")?.to_string_lossy())?;
    let command = words.collect::<Vec<_>>().join(OsStr::new(" "));
    let step = Step {
        kind: Kind::Helper(node),
        program: as_from_this_shell(vec!["/bin/sh".into(), "-c".into(), command])?,
        input: Box::new(io::stdin()),
        output: Box::new(io::stdout()),
        errors: Box::new(io::stderr()),
        labels: false,
        keeps_going: false,
        srun: None,
    };
    Ok(exit(step.run(&route, &mut steers(None, false)?, || {}).await?))
}
