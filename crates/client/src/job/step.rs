//! The terminal's side of a step: `run` and `shell` inside a job or attached to one, and the remote
//! shell that `mpirun` calls.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_executor::attempt::job_dir::JobDir;
use anthill_executor::step::{
    JobRoute, MpiSupport, SrunContext, Step, StepControl, StepKind, StepRequest, StepResult,
    StepSettings,
};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::Program;
use anthill_protocol::job::attempt_profile::MAX_LABEL_BYTES;
use anthill_protocol::job::pattern::PatternVars;
use anthill_protocol::job::slurm::MPI_LAUNCHERS;
use anthill_protocol::job::steps::STEP_TIME_LIMIT;
use anthill_protocol::units::format_duration;
use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use super::options::{JobOptions, StepOptions};
use super::relay::{BlockingFile, Relay};
use super::submit::program_from_this_shell;
use crate::terminal::output::note;

/// A second Ctrl-C within this time cancels a job that handled the first.
pub(super) const DOUBLE_INTERRUPT_WINDOW: Duration = Duration::from_secs(2);
const WRAPPERS: [&str; 6] = ["time", "env", "nice", "nohup", "stdbuf", "timeout"];
/// The names that Open MPI's releases have given to the library that all Open MPI programs link.
/// MPICH names its library `libmpi.so.12`.
const OPEN_MPI_LIBRARIES: [&[u8]; 4] =
    [b"libmpi.so.40", b"libmpi.so.20", b"libmpi.so.80", b"libmpi_mpifh.so"];
/// How much of a program to search for library names, which are near its start.
const HEAD_BYTES: u64 = 16 << 20;

/// A program to launch, either as a step or as a new job.
pub struct StepLaunch {
    pub program: Program,
    pub options: StepOptions,
    pub role: StepRole,
    pub srun: Option<SrunContext>,
    pub settings: StepSettings,
}

/// What a step's processes are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StepRole {
    Tasks,
    Shell,
    /// The helper daemons that `mpirun` starts through `srun`.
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

/// Keeps the terminal in raw mode, so that every key is passed on, until it is dropped.
pub struct RawTerminal(Termios);

impl RawTerminal {
    pub fn enter() -> nix::Result<Self> {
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

/// Turns the signals that this process receives, and the step's time limit, into commands for the
/// step's tasks.
fn control_channel(
    time_seconds: Option<u64>,
    has_terminal: bool,
) -> io::Result<mpsc::Receiver<StepControl>> {
    let (sender, receiver) = mpsc::channel(8);
    let stop = |signal: Signal, reason: String| {
        StepControl::Stop(StepResult { exit_code: 128 + signal as i32, reason: Some(reason) })
    };
    for kind in [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH] {
        let mut arrivals = signal(SignalKind::from_raw(kind as i32))?;
        let sender = sender.clone();
        let mut last = None;
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() {
                let is_repeat = last
                    .replace(Instant::now())
                    .is_some_and(|at| at.elapsed() < DOUBLE_INTERRUPT_WINDOW);
                let command = match kind {
                    SIGWINCH => {
                        anthill_executor::os::terminal::window_size().map(StepControl::Resize)
                    }
                    SIGINT if is_repeat => Some(stop(kind, "interrupted".into())),
                    // Send SIGHUP instead, because an interactive shell ignores SIGTERM.
                    SIGTERM if has_terminal => Some(StepControl::Signal(SIGHUP as i32)),
                    _ => Some(StepControl::Signal(kind as i32)),
                };
                if let Some(command) = command {
                    let _ = sender.send(command).await;
                }
            }
        });
    }
    if let Some(seconds) = time_seconds {
        tokio::spawn(async move {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let reason = format!("{STEP_TIME_LIMIT} of {}", format_duration(seconds as f64));
            sender.send(stop(SIGTERM, reason)).await
        });
    }
    Ok(receiver)
}

/// Runs a step and relays its input and output. `log` gives a file that also receives the output,
/// and whether to keep all of it or apply the default size limit.
pub async fn run_step(
    route: &JobRoute,
    launch: StepLaunch,
    want: StepRequest,
    time_seconds: Option<u64>,
    log: Option<(&str, bool)>,
) -> Result<StepResult> {
    let StepLaunch { program, options, role, srun, mut settings } = launch;
    let is_shell = role == StepRole::Shell;
    settings.time_seconds = time_seconds;
    settings.node = want.on.first().filter(|_| is_shell).cloned();
    let terminal = anthill_executor::os::terminal::window_size()
        .filter(|_| is_shell && io::stdout().is_terminal());
    let command = &program.arguments[0];
    let kind = if role == StepRole::Daemons {
        StepKind::Daemons(want)
    } else if is_shell || is_launcher(&program.arguments) {
        if !is_shell && srun.is_none() && want.tasks.or(want.nodes).is_some() {
            note(
                "anthill: warning: mpirun counts its own ranks, so give it -n instead of --tasks or --nodes",
            );
        }
        StepKind::Single { terminal }
    } else {
        if options.mpi.is_some_and(|mpi| mpi != MpiSupport::Pmix)
            && want.tasks.or(want.nodes).unwrap_or(route.tasks()) > 1
            && uses_open_mpi(command)
        {
            note(format_args!(
                "anthill: warning: {} uses Open MPI, whose ranks cannot find each other without --mpi=pmix",
                command.display()
            ));
        }
        StepKind::Ranks(want)
    };
    let (relay, [input, output, errors]) =
        Relay::open(log.map(|(path, _)| path), log.is_some_and(|(_, is_whole)| is_whole))?;
    let step = Step {
        kind,
        program,
        input: Box::new(BlockingFile(input.into())),
        output: Box::new(BlockingFile(output.into())),
        errors: Box::new(BlockingFile(errors.into())),
        labels: options.label,
        mpi: options.mpi,
        keeps_going: options.keep_going,
        srun,
        settings,
    };
    let mut controls = control_channel(time_seconds, terminal.is_some())?;
    let _raw = terminal.map(|_| RawTerminal::enter()).transpose()?;
    let on_wait = || {
        note(
            "This step is waiting for CPUs that other steps hold; with --overlap it would \
             share those CPUs.",
        )
    };
    let ending = step.run(route, &mut controls, on_wait, relay.drained()).await;
    relay.finish().await?;
    Ok(ending?)
}

fn exit_code_of(StepResult { exit_code, reason }: StepResult) -> ExitCode {
    if let Some(reason) = reason {
        note(format_args!("anthill: {reason}"));
    }
    ExitCode::from(exit_code as u8)
}

/// Runs a step of a job that is already running.
pub(super) async fn run_inside_job(
    route: &JobRoute,
    job: JobOptions,
    mut launch: StepLaunch,
) -> Result<ExitCode> {
    let job_only_options = [
        ("--gpus", job.gpus.is_some()),
        ("--features", !job.features.is_empty()),
        ("--exclusive", job.exclusive),
        ("--partition", job.partition.is_some()),
        ("--account", job.account.is_some()),
        ("--qos", job.qos.is_some()),
        ("--licenses", job.licenses.is_some()),
        ("--tmp", job.tmp.is_some()),
        ("--priority", job.priority.is_some()),
        ("--after", !job.after.is_empty()),
        ("--signal", job.signal.is_some()),
        ("a range of --cpus", job.cpus.is_some_and(|(_, most)| most.is_some())),
    ];
    if let Some((option, _)) = job_only_options.iter().find(|(_, is_given)| *is_given) {
        bail!(
            "inside a job, this runs a step, which inherits its job's resources; leave out \
             {option}, or use `anthill submit`"
        );
    }
    // These options apply only to a new job. Giving one for a step causes a warning instead of an
    // error. The step gets the same resources either way, and existing scripts do give these
    // options.
    let ignored_options = [
        ("--reservation", job.reservation.is_some()),
        ("--mail", job.mail.is_some()),
        ("--kind", job.kind.is_some()),
        ("--workstations", job.workstations),
        ("--prefer-nodes", job.prefer_nodes.is_some()),
        ("--prefer-wait", job.prefer_wait.is_some()),
        ("--near", job.near.is_some()),
    ];
    for (option, _) in ignored_options.iter().filter(|(_, is_given)| *is_given) {
        note(format_args!(
            "anthill: warning: {option} is ignored, because inside a job this command runs a step \
             and not a new job"
        ));
    }
    let usable = (route.layout().shares.len() as u32).min(job.tasks.unwrap_or(u32::MAX));
    let want = StepRequest {
        nodes: job.nodes.map(|range| range.best_within(usable)),
        tasks: job.tasks,
        cpus: job.cpus.map(|(cpus, _)| cpus),
        on: job.hosts(),
        overlaps: launch.options.overlap,
        spreads: false,
    };
    launch.settings.name = job.name;
    launch.settings.memory_bytes = job.mem;
    launch.settings.memory_per_cpu_bytes = job.mem_per_cpu;
    let log = job.output.map(|pattern| PatternVars::for_job(route.job()).expand(&pattern));
    Ok(exit_code_of(
        run_step(route, launch, want, job.time, log.as_deref().map(|path| (path, true))).await?,
    ))
}

pub fn mark(label: &str) -> Result<()> {
    let dir = JobDir::current()
        .context("`anthill mark` labels a job's timeline, so it must be run inside a job")?;
    ensure!(label.len() <= MAX_LABEL_BYTES, "a label may have at most {MAX_LABEL_BYTES} bytes");
    dir.mark(label).context("the job's supervisor cannot be reached")
}

/// Acts as `rsh` for `mpirun`. The arguments are options, a host, and the words of a shell command.
pub async fn remote_shell(arguments: Vec<OsString>) -> Result<ExitCode> {
    let route = JobRoute::from_inside(
        JobDir::current().context("this command is only for mpirun to call, inside a job")?,
    )?;
    let mut words =
        arguments.into_iter().skip_while(|word| word.as_encoded_bytes().starts_with(b"-"));
    let node =
        hosts::machine_name(&words.next().context("name a node and a command")?.to_string_lossy())?;
    let command = words.collect::<Vec<_>>().join(OsStr::new(" "));
    let step = Step {
        kind: StepKind::Helper(node),
        program: program_from_this_shell(vec!["/bin/sh".into(), "-c".into(), command])?,
        input: Box::new(io::stdin()),
        output: Box::new(io::stdout()),
        errors: Box::new(io::stderr()),
        labels: false,
        mpi: None,
        keeps_going: false,
        srun: None,
        settings: StepSettings::default(),
    };
    Ok(exit_code_of(step.run(&route, &mut control_channel(None, false)?, || {}, async {}).await?))
}
