//! What the keeper's child does between `fork` and `exec`.
//!
//! Nothing that the job's user named is touched until privileges have been dropped.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::net::TcpListener;
use std::os::fd::{IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anthill_protocol::codec;
use anthill_protocol::job::Program;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};

use super::account::Account;
use super::tail;
use crate::attempt_dir::Brief;
use crate::foreground::Handover;
use crate::job_dir::Spawn;
use crate::{containment, files, inherit, sys, variables};

const NOTHING: &str = "/dev/null";

pub(super) enum Child {
    /// It writes why it could not start, if so, to the pipe, and offers its log on the socket.
    Script(Option<Handover>, PipeWriter, UnixStream),
    Porter(TcpListener),
    /// With the descriptors of its errand.
    Task(Spawn, Vec<OwnedFd>),
}

/// Starts the processes of one attempt.
pub(super) struct Starter<'a> {
    pub(super) brief: &'a Brief,
    pub(super) account: &'a Account,
    pub(super) hides_gpus: bool,
}

/// The status that a shell would give, and why.
type Failure = (i32, String);

fn failed<E: Into<io::Error>>(to: impl std::fmt::Display) -> impl FnOnce(E) -> Failure {
    move |error| (1, format!("cannot {:.500}: {}", to.to_string(), error.into()))
}

impl Starter<'_> {
    pub(super) fn fork(&self, child: Child) -> io::Result<Pid> {
        sys::fork(move || {
            let (Err((status, why)), mut complain): (_, Box<dyn Write>) = match child {
                Child::Script(handover, complain, line) => {
                    (self.become_script(handover, &line), Box::new(complain))
                }
                Child::Porter(listener) => (self.become_porter(listener), Box::new(io::sink())),
                Child::Task(spawn, descriptors) => {
                    let node = &self.brief.launch.own_share().node;
                    let failure = self.become_task(&spawn, descriptors);
                    (
                        failure.map_err(|(status, why)| {
                            (status, format!("anthill: on {node}, {why}\n"))
                        }),
                        Box::new(io::stderr()),
                    )
                }
            };
            let _ = complain.write_all(why.as_bytes());
            status
        })
    }

    /// Enters the job's containment, and becomes its user. `seats` are places among its CPUs.
    fn enter(&self, seats: &[u32], handover: Option<&Handover>) -> Result<(), Failure> {
        let Brief { launch, traces, grant, .. } = self.brief;
        // Otherwise a log named /dev/stderr would be the agent's own.
        File::open(NOTHING)
            .and_then(|null| Ok(unistd::dup2_stdin(&null).and(unistd::dup2_stderr(&null))?))
            .map_err(failed("let go of the keeper's input and output"))?;
        if let Some(cgroup) = &traces.cgroup {
            cgroup.join().map_err(|error| (1, format!("cannot join the job's cgroup: {error}")))?;
        }
        unistd::setsid().map_err(failed("start a session"))?;
        sys::default_signals();
        sys::seal_descriptors().map_err(failed("close the keeper's descriptors"))?;
        if let Some(Handover { priority: Some(priority), .. }) = handover {
            priority.assume();
        }
        self.brief.is_guest.then(containment::priority::go_last);
        let mut cpus = CpuSet::new();
        let own =
            (0..).zip(&grant.cpus).filter(|(seat, _)| seats.is_empty() || seats.contains(seat));
        if own.filter(|(_, cpu)| cpus.set(**cpu as usize).is_ok()).count() > 0 {
            sched_setaffinity(Pid::from_raw(0), &cpus).map_err(failed("keep to the job's CPUs"))?;
        }
        inherit::lift_memory_lock();
        self.account.assume().map_err(failed(format_args!("become {}", launch.user.name)))?;
        // A change of user clears this, so it comes after.
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)
            .map_err(failed("tie the job to its keeper"))?;
        SigSet::empty().thread_set_mask().map_err(failed("unblock signals"))
    }

    fn become_script(
        &self,
        handover: Option<Handover>,
        line: &UnixStream,
    ) -> Result<Never, Failure> {
        let launch = &self.brief.launch;
        self.enter(&[], handover.as_ref())?;
        settle_in(&launch.program)?;
        let Program { input, output, errors, appends, .. } = &*launch.program;
        let [input, path, errors] =
            [input, output, errors].map(|name| Some(launch.blanks().fill(name.as_ref()?)));
        connect(match handover {
            Some(handover) => handover.descriptors,
            None => {
                let write = |path: &str| {
                    // A job that is run again adds to its log.
                    files::open_log(Path::new(path), *appends || launch.has_run)
                        .map_err(failed(format_args!("write the job's output to {path}")))
                };
                let (input, log) = (
                    input.as_deref().unwrap_or(NOTHING),
                    write(path.as_deref().unwrap_or(NOTHING))?,
                );
                let errors = match errors.filter(|errors| Some(errors) != path.as_ref()) {
                    Some(path) => write(&path)?,
                    None => log.try_clone().map_err(failed("share the job's log"))?,
                };
                let input = File::open(input).map_err(failed(format_args!("read {input}")))?;
                [input, log, errors].map(Into::into)
            }
        })?;
        path.iter().for_each(|path| tail::offer(line, path));
        let mut words = launch.program.arguments.clone();
        if let Some(script) = &launch.program.script {
            let path = self.brief.traces.dir.script().into_os_string();
            words.splice(..words.len().min(1), interpreter(script).into_iter().chain([path]));
        }
        let mut command = self.command(&launch.program, words);
        command.envs(variables::slurm::of_script(launch));
        exec(command, &launch.program)
    }

    fn become_porter(&self, listener: TcpListener) -> Result<Never, Failure> {
        let launch = &self.brief.launch;
        self.enter(&[], None)?;
        unistd::dup2_stdin(listener).map_err(failed("pass on the porter's socket"))?;
        // This path still works after the binary has been replaced.
        let mut command =
            self.command(&Program::default(), vec!["/proc/self/exe".into(), "porter".into()]);
        command
            .arg0("anthill")
            .args((launch.share == 0 && launch.program.is_attached()).then_some("--awaits-owner"));
        exec(command, &Program::default())
    }

    fn become_task(&self, spawn: &Spawn, descriptors: Vec<OwnedFd>) -> Result<Never, Failure> {
        let mut descriptors = descriptors.into_iter();
        let [Some(file), Some(input), Some(output), Some(errors), pmi] =
            [(); 5].map(|()| descriptors.next())
        else {
            return Err((1, "the task came without its input and output".into()));
        };
        self.enter(&spawn.seats, None)?;
        connect([input, output, errors])?;
        if spawn.has_terminal {
            sys::take_terminal().map_err(failed("take the terminal"))?;
        }
        let mut bytes = Vec::new();
        File::from(file).read_to_end(&mut bytes).map_err(failed("read the task"))?;
        let program: Program =
            codec::decode(&bytes).map_err(io::Error::other).map_err(failed("read the task"))?;
        settle_in(&program)?;
        let mut command = self.command(&program, program.arguments.clone());
        // These are the step's own, where a step has fewer nodes than its job.
        let own = ["ANTHILL_FIRST_NODE", "ANTHILL_FIRST_ADDRESS", "ANTHILL_NODE_COUNT"];
        command.envs(
            program
                .environment
                .iter()
                .filter(|(name, _)| spawn.rank.is_some() && own.iter().any(|own| name == own))
                .cloned(),
        );
        command
            .envs(program.environment.iter().filter(|(name, _)| name == variables::CUDA).cloned());
        command.envs(
            (!spawn.seats.is_empty()).then(|| (variables::CPUS, spawn.seats.len().to_string())),
        );
        if let Some(pmi) = pmi {
            fcntl(&pmi, FcntlArg::F_SETFD(FdFlag::empty()))
                .map_err(failed("pass on PMI's socket"))?;
            command.env("PMI_FD", pmi.into_raw_fd().to_string());
        }
        exec(command, &program)
    }

    fn command(&self, program: &Program, words: Vec<OsString>) -> Command {
        let mut words = words.into_iter();
        let mut command = Command::new(words.next().unwrap_or_default());
        command
            .args(words)
            .env_clear()
            .envs(variables::defaults(self.brief))
            .envs(program.environment.iter().cloned())
            .envs(variables::of_job(self.brief, self.hides_gpus))
            .envs(variables::slurm::of_job(self.brief, program));
        command
    }
}

type Never = std::convert::Infallible;

fn settle_in(program: &Program) -> Result<(), Failure> {
    umask(Mode::from_bits_truncate(program.umask));
    let folder = Path::new(&program.folder);
    std::env::set_current_dir(folder).map_err(failed(format_args!("enter {}", folder.display())))
}

fn connect([input, output, errors]: [OwnedFd; 3]) -> Result<(), Failure> {
    unistd::dup2_stdin(input)
        .and_then(|()| unistd::dup2_stdout(output))
        .and_then(|()| unistd::dup2_stderr(errors))
        .map_err(failed("connect the job's input and output"))
}

fn exec(mut command: Command, program: &Program) -> Result<Never, Failure> {
    let name = command.get_program().display().to_string();
    // Last, since a tight limit could stop what came before.
    inherit::set_limits(&program.limits);
    Err(match command.exec() {
        error if error.kind() == ErrorKind::NotFound || is_off_the_path(&command) => {
            (127, format!("the command {name:.200} was not found"))
        }
        error => (126, format!("the command {name:.200} cannot be run: {error}")),
    })
}

/// A search of `PATH` reports any folder that it could not enter, where a shell would say that the
/// command was not found.
fn is_off_the_path(command: &Command) -> bool {
    let name = command.get_program();
    let path =
        command.get_envs().find_map(|(variable, value)| value.filter(|_| variable == "PATH"));
    let is_missing = |path| !std::env::split_paths(path).any(|dir| dir.join(name).exists());
    !name.as_bytes().contains(&b'/') && path.is_some_and(is_missing)
}

/// The interpreter and its optional argument, split as the kernel would. Doing it here lets a
/// script run from a `noexec` file system, and lets an error name the missing interpreter.
fn interpreter(script: &[u8]) -> Vec<OsString> {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let line =
        first_line.strip_prefix(b"#!").map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let words = line.unwrap_or(b"/bin/sh").splitn(2, u8::is_ascii_whitespace);
    words.map(|word| OsStr::from_bytes(word.trim_ascii()).to_owned()).collect()
}
