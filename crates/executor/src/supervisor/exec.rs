//! Sets up the supervisor's child between `fork` and `exec`.
//!
//! No path that the job's user named is touched until privileges have been dropped.

use std::cell::Cell;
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

use anthill_protocol::encoding::codec;
use anthill_protocol::job::Program;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, Pid};

use super::credentials::JobCredentials;
use super::log_tail;
use crate::attempt::attempt_dir::AttemptSpec;
use crate::attempt::environment;
use crate::attempt::foreground::Handover;
use crate::attempt::job_dir::SpawnRequest;
use crate::os::{descriptors, log_file, process, rlimits, signals, terminal};

const DEV_NULL: &str = "/dev/null";

pub(super) enum ChildKind {
    /// The job's script. The child writes any start-up error to the pipe.
    Script(Option<Handover>, PipeWriter),
    StepDaemon(TcpListener),
    /// A task of a step, with the descriptors that came with the request.
    Task(SpawnRequest, Vec<OwnedFd>),
}

/// Starts the processes of one attempt.
pub(super) struct Spawner<'a> {
    pub(super) spec: &'a AttemptSpec,
    pub(super) credentials: &'a JobCredentials,
    pub(super) hides_gpus: bool,
    /// The socket on which the first script or task sends the descriptors of the job's logs.
    pub(super) log_socket: Cell<Option<UnixStream>>,
}

/// The exit status that a shell would give, and the error message.
type ExecFailure = (i32, String);

fn failed<E: Into<io::Error>>(to: impl std::fmt::Display) -> impl FnOnce(E) -> ExecFailure {
    move |error| (1, format!("cannot {:.500}: {}", to.to_string(), error.into()))
}

impl Spawner<'_> {
    pub(super) fn fork(&self, child: ChildKind) -> io::Result<Pid> {
        // An attached job has no script. Its command creates the log before it starts any task.
        let log_socket = match child {
            ChildKind::Script(..) | ChildKind::Task(..) if self.spec.launch.share == 0 => {
                self.log_socket.take()
            }
            _ => None,
        };
        process::fork(move || {
            let (Err((status, why)), mut error_writer): (_, Box<dyn Write>) = match child {
                ChildKind::Script(handover, error_writer) => {
                    (self.exec_script(handover, log_socket), Box::new(error_writer))
                }
                ChildKind::StepDaemon(listener) => {
                    (self.exec_step_daemon(listener), Box::new(io::sink()))
                }
                ChildKind::Task(spawn, descriptors) => {
                    let node = &self.spec.launch.own_share().node;
                    let failure = self.exec_task(&spawn, descriptors, log_socket);
                    (
                        failure.map_err(|(status, why)| {
                            (status, format!("anthill: on {node}, {why}\n"))
                        }),
                        Box::new(io::stderr()),
                    )
                }
            };
            let _ = error_writer.write_all(why.as_bytes());
            status
        })
    }

    /// Joins the job's cgroup and switches to its user. `cpu_slots` are indices into the job's
    /// CPUs.
    fn enter_job(&self, cpu_slots: &[u32], handover: Option<&Handover>) -> Result<(), ExecFailure> {
        let AttemptSpec { launch, node_resources, grant, .. } = self.spec;
        // Detach from the agent's streams first, or a log named /dev/stderr would be the agent's
        // own log.
        File::open(DEV_NULL)
            .and_then(|null| Ok(unistd::dup2_stdin(&null).and(unistd::dup2_stderr(&null))?))
            .map_err(failed("detach from the supervisor's standard streams"))?;
        if let Some(cgroup) = &node_resources.cgroup {
            cgroup.join().map_err(|error| (1, format!("cannot join the job's cgroup: {error}")))?;
        }
        unistd::setsid().map_err(failed("start a session"))?;
        signals::reset_handlers();
        descriptors::set_cloexec_on_all().map_err(failed("close the supervisor's descriptors"))?;
        if let Some(Handover { priority: Some(priority), .. }) = handover {
            priority.apply();
        }
        if self.spec.is_guest {
            crate::containment::priority::set_idle_priority();
        }
        let mut cpus = CpuSet::new();
        let own = (0..)
            .zip(&grant.cpus)
            .filter(|(slot, _)| cpu_slots.is_empty() || cpu_slots.contains(slot));
        if own.filter(|(_, cpu)| cpus.set(**cpu as usize).is_ok()).count() > 0 {
            sched_setaffinity(Pid::from_raw(0), &cpus)
                .map_err(failed("set the job's CPU affinity"))?;
        }
        rlimits::lift_memory_lock();
        self.credentials
            .drop_privileges()
            .map_err(failed(format_args!("become {}", launch.user.name)))?;
        // A change of user clears the parent-death signal, so set it afterwards.
        nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)
            .map_err(failed("set the job's parent-death signal"))?;
        SigSet::empty().thread_set_mask().map_err(failed("unblock signals"))
    }

    /// Lets the supervisor read the job's logs. Call this only after [`Self::enter_job`].
    fn send_logs(&self, socket: Option<UnixStream>) {
        let Some(socket) = socket else { return };
        let launch = &self.spec.launch;
        let Program { dir, output, errors, .. } = &*launch.program;
        let paths = [output, errors]
            .map(|name| Some(Path::new(dir).join(launch.pattern_vars().expand(name.as_ref()?))));
        log_tail::send_log_descriptors(&socket, paths.each_ref().map(Option::as_deref));
    }

    fn exec_script(
        &self,
        handover: Option<Handover>,
        log_socket: Option<UnixStream>,
    ) -> Result<Never, ExecFailure> {
        let launch = &self.spec.launch;
        self.enter_job(&[], handover.as_ref())?;
        set_umask_and_cwd(&launch.program)?;
        let Program { input, output, errors, appends, .. } = &*launch.program;
        let [input, path, errors] =
            [input, output, errors].map(|name| Some(launch.pattern_vars().expand(name.as_ref()?)));
        redirect_stdio(match handover {
            Some(handover) => handover.descriptors,
            None => {
                let open = match launch.resources.slurm {
                    Some(_) => log_file::open_slurm_log,
                    None => log_file::open_log,
                };
                let write = |path: &str| {
                    // A job that is being run again always appends to its log.
                    open(Path::new(path), *appends || launch.has_run)
                        .map_err(failed(format_args!("write the job's output to {path}")))
                };
                let input = input.as_deref().unwrap_or(DEV_NULL);
                let log = write(path.as_deref().unwrap_or(DEV_NULL))?;
                let errors = match errors.filter(|errors| Some(errors) != path.as_ref()) {
                    Some(path) => write(&path)?,
                    None => log.try_clone().map_err(failed("share the job's log"))?,
                };
                let input = File::open(input).map_err(failed(format_args!("read {input}")))?;
                [input, log, errors].map(Into::into)
            }
        })?;
        self.send_logs(log_socket);
        let mut words = launch.program.arguments.clone();
        if let Some(script) = &launch.program.script {
            let path = self.spec.node_resources.dir.script().into_os_string();
            words.splice(..words.len().min(1), interpreter(script).into_iter().chain([path]));
        }
        let mut command = self.command(&launch.program, words);
        command.envs(crate::attempt::environment::slurm::for_script(launch));
        exec(command, &launch.program)
    }

    fn exec_step_daemon(&self, listener: TcpListener) -> Result<Never, ExecFailure> {
        let launch = &self.spec.launch;
        self.enter_job(&[], None)?;
        unistd::dup2_stdin(listener).map_err(failed("pass on the step daemon's socket"))?;
        // `/proc/self/exe` still works after the binary has been replaced.
        let mut command =
            self.command(&Program::default(), vec!["/proc/self/exe".into(), "porter".into()]);
        command
            .arg0("anthill")
            .args((launch.share == 0 && launch.program.is_attached()).then_some("--awaits-owner"));
        exec(command, &Program::default())
    }

    fn exec_task(
        &self,
        spawn: &SpawnRequest,
        descriptors: Vec<OwnedFd>,
        log_socket: Option<UnixStream>,
    ) -> Result<Never, ExecFailure> {
        let mut descriptors = descriptors.into_iter();
        let [Some(file), Some(input), Some(output), Some(errors), pmi] =
            [(); 5].map(|()| descriptors.next())
        else {
            return Err((1, "the task was sent without its standard streams".into()));
        };
        self.enter_job(&spawn.cpu_slots, None)?;
        redirect_stdio([input, output, errors])?;
        self.send_logs(log_socket);
        if spawn.has_terminal {
            terminal::set_controlling_terminal().map_err(failed("set the controlling terminal"))?;
        }
        let mut bytes = Vec::new();
        File::from(file).read_to_end(&mut bytes).map_err(failed("read the task"))?;
        let program: Program =
            codec::decode(&bytes).map_err(io::Error::other).map_err(failed("read the task"))?;
        set_umask_and_cwd(&program)?;
        let mut command = self.command(&program, program.arguments.clone());
        // The step's values of these variables override the job's, since a step may have fewer
        // nodes than its job.
        let own = ["ANTHILL_FIRST_NODE", "ANTHILL_FIRST_ADDRESS", "ANTHILL_NODE_COUNT"];
        command.envs(
            program
                .environment
                .iter()
                .filter(|(name, _)| spawn.rank.is_some() && own.iter().any(|own| name == own))
                .cloned(),
        );
        command.envs(
            program.environment.iter().filter(|(name, _)| name == environment::CUDA).cloned(),
        );
        command.envs(
            (!spawn.cpu_slots.is_empty())
                .then(|| (environment::CPUS, spawn.cpu_slots.len().to_string())),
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
            .envs(environment::defaults(self.spec))
            .envs(program.environment.iter().cloned())
            .envs(environment::for_job(self.spec, self.hides_gpus))
            .envs(crate::attempt::environment::slurm::for_job(self.spec, program));
        command
    }
}

type Never = std::convert::Infallible;

fn set_umask_and_cwd(program: &Program) -> Result<(), ExecFailure> {
    umask(Mode::from_bits_truncate(program.umask));
    let dir = Path::new(&program.dir);
    std::env::set_current_dir(dir).map_err(failed(format_args!("enter {}", dir.display())))
}

fn redirect_stdio([input, output, errors]: [OwnedFd; 3]) -> Result<(), ExecFailure> {
    unistd::dup2_stdin(input)
        .and_then(|()| unistd::dup2_stdout(output))
        .and_then(|()| unistd::dup2_stderr(errors))
        .map_err(failed("connect the job's input and output"))
}

fn exec(mut command: Command, program: &Program) -> Result<Never, ExecFailure> {
    let name = command.get_program().display().to_string();
    // Set limits last, since a tight one could break the earlier setup.
    rlimits::set_limits(&program.limits);
    Err(match command.exec() {
        error if error.kind() == ErrorKind::NotFound || is_missing_from_path(&command) => {
            (127, format!("the command {name:.200} was not found"))
        }
        error => (126, format!("the command {name:.200} cannot be run: {error}")),
    })
}

/// Whether the command is in no directory of `PATH`. This is needed because a failed `exec` reports
/// "permission denied" if it could not enter one of those directories, whereas a shell would report
/// that the command was not found.
fn is_missing_from_path(command: &Command) -> bool {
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
