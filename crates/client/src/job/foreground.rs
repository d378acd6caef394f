//! Runs a job in the foreground, for `run`, `shell` and `srun`, so that it behaves like a command
//! typed at the prompt.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_executor::attempt::foreground;
use anthill_executor::attempt::job_dir::JobDir;
use anthill_executor::step::{JobRoute, StepRequest, StepResult, StepSettings};
use anthill_protocol::api::view::JobView;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::job::{Foreground, JobState, Outcome, Program};
use anthill_protocol::rpc::request::{ApiError, JobAction, Request};
use anthill_protocol::{JobId, RandomId};
use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use nix::sys::signal::{Signal, raise};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::options::{JobOptions, StepOptions, SubmitOptions};
use super::relay::Relay;
use super::step::{self, DOUBLE_INTERRUPT_WINDOW, StepLaunch, StepRole};
use super::{submit, summary};
use crate::client::{Client, Deployment};
use crate::deployment::local::{LocalCluster, is_trusted};
use crate::terminal::output::note;

const DEADLINE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// How long to wait for the cluster's summary of a job, once its exit status is known.
pub const SUMMARY_TIMEOUT: Duration = Duration::from_secs(5);

/// Intercepts the signals that a terminal or a parent process would have sent to the command
/// itself, and delivers them on a channel.
pub fn intercept_signals() -> std::io::Result<mpsc::Receiver<Signal>> {
    // With a handler for SIGXFSZ, a log that reaches `ulimit -f` gives a write error instead of
    // killing this process.
    drop(signal(SignalKind::from_raw(Signal::SIGXFSZ as i32))?);
    let (sender, signals) = mpsc::channel(8);
    for kind in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGTSTP, Signal::SIGWINCH] {
        let mut arrivals = signal(SignalKind::from_raw(kind as i32))?;
        let sender = sender.clone();
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(kind).await.is_ok() {}
        });
    }
    Ok(signals)
}

/// Stops this process, and returns when the shell resumes it.
fn suspend() {
    let _ = raise(Signal::SIGSTOP);
}

/// Completes on a signal that would normally have terminated this process. It is used while there
/// is no job to forward signals to.
async fn termination_signal(signals: &mut mpsc::Receiver<Signal>) {
    loop {
        match signals.recv().await {
            Some(Signal::SIGWINCH) => {}
            Some(Signal::SIGTSTP) => suspend(),
            _ => return,
        }
    }
}

/// Runs `run` or `shell`: as a step when called inside a job, and otherwise as a new job.
pub async fn run(
    client: &Client,
    options: JobOptions,
    step: StepOptions,
    command: Vec<OsString>,
    role: StepRole,
) -> Result<ExitCode> {
    let launch = StepLaunch {
        program: submit::program_from_this_shell(command)?,
        options: step,
        role,
        srun: None,
        settings: StepSettings::default(),
    };
    if let Some(dir) = JobDir::current() {
        return step::run_inside_job(&JobRoute::from_inside(dir)?, options, launch).await;
    }
    run_in_foreground(client, SubmitOptions { job: options, ..SubmitOptions::default() }, launch)
        .await
}

/// Submits a job, stays attached to it until it ends, prints its summary and returns its exit
/// status.
pub async fn run_in_foreground(
    client: &Client,
    options: SubmitOptions,
    launch: StepLaunch,
) -> Result<ExitCode> {
    let (_lease, is_here) = match &client.deployment {
        Deployment::Local(cluster) => (cluster.acquire_lease().await?, true),
        Deployment::Enrolled(machine) => {
            (None, machine.node().is_some_and(|node| options.job.hosts() == [node].into()))
        }
    };
    let is_srun = launch.srun.is_some();
    let is_plain = options.job.resources().counted_tasks() == 1
        && options.job.nodes.is_none_or(|range| range.is_exact())
        && launch.role == StepRole::Tasks
        && !(launch.options.label || is_srun);
    let mut signals = intercept_signals()?;
    let (job, outcome, relayed) = match is_here && is_plain {
        true => run_with_handover(client, options, launch.program, &mut signals).await?,
        false => run_as_step(client, options, launch, &mut signals).await?,
    };

    let described = async {
        client.wait(job.id, |_| {}).await?;
        client.request::<Box<JobView>>(Request::Job(job.id)).await
    };
    let job = match outcome {
        None => tokio::select! {
            job = described => job?,
            () = termination_signal(&mut signals) => bail!("job {} has not ended yet; `anthill cancel` stops it", job.id),
        },
        Some(Outcome { state, exit_code, reason, started_at, ended_at, usage, .. }) => {
            match timeout(SUMMARY_TIMEOUT, described).await {
                Ok(Ok(job)) => job,
                _ => {
                    note(
                        "The cluster has not recorded the job's end yet; `anthill doctor` may say why.",
                    );
                    let elapsed_seconds =
                        started_at.map(|start| ended_at.duration_since(start).as_secs_f64());
                    JobView { state, exit_code, reason, elapsed_seconds, usage, ..*job }.into()
                }
            }
        }
    };
    match is_srun {
        true if job.reason.is_some() => {
            note(format_args!("srun: error: job {} {}", job.id, summary::state_phrase(&job)))
        }
        true => {}
        false => {
            let functions =
                timeout(SUMMARY_TIMEOUT, super::top_functions::describe(client, &job)).await;
            let will_stop = client.local().is_some_and(LocalCluster::is_temporary);
            summary::print_after_run(&job, &functions.unwrap_or_default(), will_stop)
        }
    }
    match relayed {
        Err(error) if job.state == JobState::Completed => return Err(error),
        Err(error) => note(format_args!("anthill: {error:#}")),
        Ok(()) => {}
    }
    Ok(exit_status(job.state, job.exit_code))
}

/// The job, its outcome if this process learned that directly, and whether its output was relayed.
type ForegroundResult = (Box<JobView>, Option<Outcome>, Result<()>);

/// Runs a single-task job on this machine, by passing this process's descriptors to the job's
/// supervisor.
async fn run_with_handover(
    client: &Client,
    options: SubmitOptions,
    program: Program,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<ForegroundResult> {
    let name = format!("anthill-run-{}", RandomId::generate());
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let keeps_whole_log = options.job.output.is_some();
    let program = Program { foreground: Some(Foreground::Handover(name)), ..program };
    let job = submit::submit_job(client, options, program).await?;
    let mut outcome = None;
    let mut relayed = Ok(());
    if let Some(supervisor) =
        until_started(client, &job, accept_supervisor(job.id, listener), signals).await?
    {
        let (relay, descriptors) = Relay::open(job.output.as_deref(), keeps_whole_log)?;
        foreground::hand_over(&supervisor, descriptors).with_context(|| {
            format!(
                "job {0} did not connect to this command's input and output; see `anthill job \
                 {0}`",
                job.id
            )
        })?;
        outcome = forward_signals(supervisor, signals).await;
        tokio::select! {
            finished = relay.finish() => relayed = finished,
            () = termination_signal(signals) => {}
        }
    }
    Ok((job, outcome, relayed))
}

/// Queues a job that runs only step daemons, and waits for it to start. The layout is `None` if the
/// job ended without starting.
pub async fn allocate(
    client: &Client,
    options: SubmitOptions,
    program: &Program,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<(Box<JobView>, Option<Layout>)> {
    // Each step carries its own environment, so the queue need not store one.
    let program = Program {
        foreground: Some(Foreground::Attached),
        environment: Vec::new(),
        errors: None,
        ..program.clone()
    };
    let job = submit::submit_job(client, options, program).await?;
    let begun = async {
        loop {
            match client.request::<Option<Layout>>(Request::Attach(job.id)).await {
                Ok(Some(layout)) => return Ok(layout),
                Ok(None) => {}
                Err(ApiError::Unavailable(_)) => {
                    tokio::time::sleep(Duration::from_millis(200)).await
                }
                Err(refusal) => return Err(refusal.into()),
            }
        }
    };
    let layout = until_started(client, &job, begun, signals).await?;
    Ok((job, layout))
}

/// Runs the program as a step of a new allocation, with this process as the step launcher. This
/// serves the jobs that `run_with_handover` cannot.
async fn run_as_step(
    client: &Client,
    options: SubmitOptions,
    launch: StepLaunch,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<ForegroundResult> {
    let keeps_whole_log = options.job.output.is_some();
    let (job, layout) = allocate(client, options, &launch.program, signals).await?;
    let Some(layout) = layout else { return Ok((job, None, Ok(()))) };
    let route = JobRoute::from_outside(layout)?;
    let log = job.output.as_deref().map(|path| (path, keeps_whole_log));
    let suspensions = async {
        while let Some(signal) = signals.recv().await {
            if signal == Signal::SIGTSTP {
                suspend();
            }
        }
    };
    let ended = tokio::select! {
        ended = step::run_step(&route, launch, StepRequest::default(), None, log) => ended,
        () = suspensions => Err(anyhow!("signals can no longer be received")),
    };
    let outcome = match &ended {
        Ok(StepResult { exit_code, reason }) => {
            let state = if *exit_code == 0 { JobState::Completed } else { JobState::Failed };
            Outcome {
                exit_code: Some(*exit_code),
                reason: reason.clone(),
                ..Outcome::unmeasured(state, "", Timestamp::now())
            }
        }
        Err(error) => {
            let _ =
                client.request::<Vec<JobView>>(Request::act(JobAction::Cancel, vec![job.id])).await;
            Outcome::unmeasured(JobState::Failed, error, Timestamp::now())
        }
    };
    Ok((job, Some(outcome), ended.map(drop)))
}

/// Returns the job's exit status, except that only a completed job gives zero.
fn exit_status(state: JobState, exit_code: Option<i32>) -> ExitCode {
    match exit_code.and_then(|code| u8::try_from(code).ok()) {
        Some(code @ 1..) => code.into(),
        _ if state == JobState::Completed => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Waits for `started`, and meanwhile prints why the job is pending. Returns `None` if the job
/// ended or was cancelled instead.
async fn until_started<T>(
    client: &Client,
    job: &JobView,
    started: impl Future<Output = Result<T>>,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<Option<T>> {
    let id = job.id;
    let mut last_reason = None;
    let ended = client.wait(id, |job| {
        if job.must_end_by.is_some() {
            return;
        }
        if let Some(reason) =
            job.reason.as_ref().filter(|&reason| last_reason.as_ref() != Some(reason))
        {
            note(format_args!("Job {id} {}", summary::state_phrase(job)));
            last_reason = Some(reason.clone());
        }
    });

    tokio::select! {
        started = started => {
            if started.is_ok() && job.requested.time_seconds.is_none() {
                note_deadline(client, id).await;
            }
            started.map(Some)
        }
        ended = ended => Ok(ended.map(|_| None)?),
        () = termination_signal(signals) => {
            client.request::<Vec<JobView>>(Request::act(JobAction::Cancel, vec![id])).await?;
            Ok(None)
        }
    }
}

/// Tells the user if a reservation will cut the job short. The request has a short timeout, so that
/// a slow collector does not delay the job.
async fn note_deadline(client: &Client, id: JobId) {
    let asked =
        timeout(DEADLINE_LOOKUP_TIMEOUT, client.request::<Box<JobView>>(Request::Record(id)));
    if let Ok(Ok(job)) = asked.await
        && job.must_end_by.is_some()
    {
        note(format_args!("Job {id} {}", summary::state_phrase(&job)));
    }
}

/// Accepts the connection from the job's supervisor. Anyone can connect to an abstract socket, so
/// the peer must be root or this user, and must name the job.
async fn accept_supervisor(id: JobId, listener: UnixListener) -> Result<UnixStream> {
    loop {
        let (mut caller, _) = listener.accept().await?;
        let trusted = is_trusted(caller.peer_cred()?.uid());
        if trusted && caller.read_u64().await.is_ok_and(|job| job == id.key()) {
            return Ok(caller);
        }
    }
}

/// Forwards signals to the supervisor until it disconnects, and returns the outcome that it sent.
async fn forward_signals(
    supervisor: UnixStream,
    signals: &mut mpsc::Receiver<Signal>,
) -> Option<Outcome> {
    let (mut from_supervisor, mut to_supervisor) = supervisor.into_split();
    let forward = async {
        let mut interrupted_at = None;
        while let Some(signal) = signals.recv().await {
            let is_second_interrupt = signal == Signal::SIGINT
                && interrupted_at
                    .replace(Instant::now())
                    .is_some_and(|at| at.elapsed() < DOUBLE_INTERRUPT_WINDOW);
            let _ = match signal {
                _ if signal == Signal::SIGTERM || is_second_interrupt => break,
                // Send SIGSTOP instead: the job has no job-control shell of its own, so the kernel
                // would discard a SIGTSTP.
                Signal::SIGTSTP => {
                    let _ = to_supervisor.write_u8(Signal::SIGSTOP as u8).await;
                    suspend();
                    to_supervisor.write_u8(Signal::SIGCONT as u8).await
                }
                _ => to_supervisor.write_u8(signal as u8).await,
            };
        }
        let _ = to_supervisor.shutdown().await;
        std::future::pending().await
    };
    let mut outcome = Vec::new();
    tokio::select! {
        _ = from_supervisor.read_to_end(&mut outcome) => {}
        () = forward => {}
    }
    codec::decode(&outcome).ok()
}
