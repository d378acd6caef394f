//! `run` and `shell`: a job in the foreground, as if the command had been typed alone.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_agent::step::{Ending, Route, Want};
use anthill_agent::{JobDir, foreground};
use anthill_protocol::job::{Foreground, JobState, Outcome, Program};
use anthill_protocol::launch::Layout;
use anthill_protocol::request::{Action, Refusal, Request};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, codec};
use anyhow::{Context, Result, anyhow, bail};
use jiff::Timestamp;
use nix::sys::signal::{Signal, raise};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::relay::Relay;
use super::step::{self, Errand, Role};
use super::{submit, summary};
use crate::cli::job::{JobOptions, StepOptions, SubmitOptions};
use crate::client::{Client, Site};
use crate::local::{LocalCluster, is_trusted};
use crate::output::note;

const DEADLINE_PATIENCE: Duration = Duration::from_secs(1);
/// How long to wait for the cluster's summary, once the keeper has given the exit status.
pub(super) const SUMMARY_PATIENCE: Duration = Duration::from_secs(5);
/// Two Ctrl-Cs this close together cancel a job that handled the first.
pub(super) const DOUBLE_INTERRUPT: Duration = Duration::from_secs(2);

/// Takes over the signals that a terminal or a supervisor would have sent the command itself.
pub(super) fn take_signals() -> std::io::Result<mpsc::Receiver<Signal>> {
    // With a handler, a log that reaches `ulimit -f` ends with an error instead of killing us.
    drop(signal(SignalKind::from_raw(Signal::SIGXFSZ as i32))?);
    let (sender, signals) = mpsc::channel(8);
    for kind in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGTSTP, Signal::SIGWINCH] {
        let (mut arrivals, sender) = (signal(SignalKind::from_raw(kind as i32))?, sender.clone());
        tokio::spawn(async move {
            while arrivals.recv().await.is_some() && sender.send(kind).await.is_ok() {}
        });
    }
    Ok(signals)
}

/// Returns when the shell lets us go on.
fn suspend() {
    let _ = raise(Signal::SIGSTOP);
}

/// While there is no job to pass signals to, completes on one that would have ended us.
async fn given_up(signals: &mut mpsc::Receiver<Signal>) {
    loop {
        match signals.recv().await {
            Some(Signal::SIGWINCH) => {}
            Some(Signal::SIGTSTP) => suspend(),
            _ => return,
        }
    }
}

pub(super) async fn run(
    client: &Client,
    options: JobOptions,
    step: StepOptions,
    command: Vec<OsString>,
    role: Role,
) -> Result<ExitCode> {
    let errand =
        Errand { program: submit::as_from_this_shell(command)?, options: step, role, srun: None };
    if let Some(dir) = JobDir::current() {
        return step::inside(dir, options, errand).await;
    }
    foreground(client, SubmitOptions { job: options, ..SubmitOptions::default() }, errand).await
}

pub(super) async fn foreground(
    client: &Client,
    options: SubmitOptions,
    errand: Errand,
) -> Result<ExitCode> {
    let (_lease, is_here) = match &client.site {
        Site::Local(cluster) => (cluster.borrow().await?, true),
        Site::Enrolled(machine) => {
            (None, machine.node().is_some_and(|node| options.job.hosts() == [node].into()))
        }
    };
    let is_srun = errand.srun.is_some();
    let is_plain = options.job.resources().counted_tasks() == 1
        && errand.role == Role::Tasks
        && !(errand.options.label || is_srun);
    let mut signals = take_signals()?;
    let (job, outcome, relayed) = match is_here && is_plain {
        true => hand_over(client, options, errand.program, &mut signals).await?,
        false => attach(client, options, errand, &mut signals).await?,
    };

    let described = async {
        client.wait(job.id, |_| {}).await?;
        client.ask::<Box<JobView>>(Request::Job(job.id)).await
    };
    let job = match outcome {
        None => tokio::select! {
            job = described => job?,
            () = given_up(&mut signals) => bail!("job {} has yet to end; `anthill cancel` stops it", job.id),
        },
        Some(Outcome { state, exit_code, reason, started_at, ended_at, usage, .. }) => {
            match timeout(SUMMARY_PATIENCE, described).await {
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
            note(format_args!("srun: error: job {} {}", job.id, summary::news(&job)))
        }
        true => {}
        false => summary::after_run(&job, client.local().is_some_and(LocalCluster::is_borrowed)),
    }
    match relayed {
        Err(error) if job.state == JobState::Completed => return Err(error),
        Err(error) => note(format_args!("anthill: {error:#}")),
        Ok(()) => {}
    }
    Ok(exit_status(job.state, job.exit_code))
}

/// The job, how it ended if we heard that ourselves, and whether its output could be passed on.
type Attended = (Box<JobView>, Option<Outcome>, Result<()>);

/// On this machine, the job is handed our own descriptors.
async fn hand_over(
    client: &Client,
    options: SubmitOptions,
    program: Program,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<Attended> {
    let name = format!("anthill-run-{}", RandomId::generate());
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    listener.set_nonblocking(true)?;
    let (listener, keeps_whole_log) =
        (UnixListener::from_std(listener)?, options.job.output.is_some());
    let program = Program { foreground: Some(Foreground::Handover(name)), ..program };
    let job = submit::queue(client, options, program).await?;
    let (mut outcome, mut relayed) = (None, Ok(()));
    if let Some(keeper) = until_started(client, &job, keeper_of(job.id, listener), signals).await? {
        let (relay, descriptors) = Relay::open(job.output.as_deref(), keeps_whole_log)?;
        foreground::hand_over(&keeper, descriptors).with_context(|| {
            format!(
                "job {0} did not take this command's input and output; see `anthill job {0}`",
                job.id
            )
        })?;
        outcome = attend(keeper, signals).await;
        tokio::select! {
            finished = relay.finish() => relayed = finished,
            () = given_up(signals) => {}
        }
    }
    Ok((job, outcome, relayed))
}

/// Queues a job that has only porters. Without a layout, it has ended instead of beginning.
pub(super) async fn allocate(
    client: &Client,
    options: SubmitOptions,
    program: &Program,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<(Box<JobView>, Option<Layout>)> {
    // Its steps take the environment along, so the queue need not keep it.
    let program = Program {
        foreground: Some(Foreground::Attached),
        environment: Vec::new(),
        errors: None,
        ..program.clone()
    };
    let job = submit::queue(client, options, program).await?;
    let begun = async {
        loop {
            match client.ask::<Option<Layout>>(Request::Attach(job.id)).await {
                Ok(Some(layout)) => return Ok(layout),
                Ok(None) => {}
                Err(Refusal::Unavailable(_)) => {
                    tokio::time::sleep(Duration::from_millis(200)).await
                }
                Err(refusal) => return Err(refusal.into()),
            }
        }
    };
    let layout = until_started(client, &job, begun, signals).await?;
    Ok((job, layout))
}

/// Anywhere else, the program is a step that we conduct.
async fn attach(
    client: &Client,
    options: SubmitOptions,
    errand: Errand,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<Attended> {
    let keeps_whole_log = options.job.output.is_some();
    let (job, layout) = allocate(client, options, &errand.program, signals).await?;
    let Some(layout) = layout else { return Ok((job, None, Ok(()))) };
    let (route, log) =
        (Route::from_outside(layout)?, job.output.as_deref().map(|path| (path, keeps_whole_log)));
    let suspensions = async {
        while let Some(signal) = signals.recv().await {
            (signal == Signal::SIGTSTP).then(suspend);
        }
    };
    let ended = tokio::select! {
        ended = step::conduct(&route, errand, Want::default(), None, log) => ended,
        () = suspensions => Err(anyhow!("signals can no longer be taken")),
    };
    let outcome = match &ended {
        Ok(Ending { exit_code, reason }) => {
            let state = if *exit_code == 0 { JobState::Completed } else { JobState::Failed };
            Outcome {
                exit_code: Some(*exit_code),
                reason: reason.clone(),
                ..Outcome::unmeasured(state, "", Timestamp::now())
            }
        }
        Err(error) => {
            let _ = client.ask::<Vec<JobView>>(Request::act(Action::Cancel, vec![job.id])).await;
            Outcome::unmeasured(JobState::Failed, error, Timestamp::now())
        }
    };
    Ok((job, Some(outcome), ended.map(drop)))
}

/// The job's own, except that only a completed job gives zero.
fn exit_status(state: JobState, exit_code: Option<i32>) -> ExitCode {
    match exit_code.and_then(|code| u8::try_from(code).ok()) {
        Some(code @ 1..) => code.into(),
        _ if state == JobState::Completed => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Says why the job waits, until it has `started`. `None` means that it ended instead.
async fn until_started<T>(
    client: &Client,
    job: &JobView,
    started: impl Future<Output = Result<T>>,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<Option<T>> {
    let id = job.id;
    let mut told = None;
    let ended = client.wait(id, |job| {
        if job.must_end_by.is_some() {
            return;
        }
        if let Some(reason) = job.reason.as_ref().filter(|&reason| told.as_ref() != Some(reason)) {
            note(format_args!("Job {id} {}", summary::news(job)));
            told = Some(reason.clone());
        }
    });

    tokio::select! {
        started = started => {
            if started.is_ok() && job.requested.time_seconds.is_none() {
                tell_deadline(client, id).await;
            }
            started.map(Some)
        }
        ended = ended => Ok(ended.map(|_| None)?),
        () = given_up(signals) => {
            client.ask::<Vec<JobView>>(Request::act(Action::Cancel, vec![id])).await?;
            Ok(None)
        }
    }
}

/// Says so if a reservation will cut the job short. A slow collector must not hold the job up.
async fn tell_deadline(client: &Client, id: JobId) {
    let asked = timeout(DEADLINE_PATIENCE, client.ask::<Box<JobView>>(Request::Record(id)));
    if let Ok(Ok(job)) = asked.await
        && job.must_end_by.is_some()
    {
        note(format_args!("Job {id} {}", summary::news(&job)));
    }
}

/// Anyone can call an abstract socket, so the caller must be root or us, and name our job.
async fn keeper_of(id: JobId, listener: UnixListener) -> Result<UnixStream> {
    loop {
        let (mut caller, _) = listener.accept().await?;
        let trusted = is_trusted(caller.peer_cred()?.uid());
        if trusted && caller.read_u64().await.is_ok_and(|job| job == id.key()) {
            return Ok(caller);
        }
    }
}

/// Passes signals on until the keeper hangs up.
async fn attend(keeper: UnixStream, signals: &mut mpsc::Receiver<Signal>) -> Option<Outcome> {
    let (mut from_keeper, mut to_keeper) = keeper.into_split();
    let forward = async {
        let mut interrupted_at = None;
        while let Some(signal) = signals.recv().await {
            let is_second_interrupt = signal == Signal::SIGINT
                && interrupted_at
                    .replace(Instant::now())
                    .is_some_and(|at| at.elapsed() < DOUBLE_INTERRUPT);
            let _ = match signal {
                _ if signal == Signal::SIGTERM || is_second_interrupt => break,
                // The job has no shell of its own, so the kernel would discard a SIGTSTP.
                Signal::SIGTSTP => {
                    let _ = to_keeper.write_u8(Signal::SIGSTOP as u8).await;
                    suspend();
                    to_keeper.write_u8(Signal::SIGCONT as u8).await
                }
                _ => to_keeper.write_u8(signal as u8).await,
            };
        }
        let _ = to_keeper.shutdown().await;
        std::future::pending().await
    };
    let mut outcome = Vec::new();
    tokio::select! {
        _ = from_keeper.read_to_end(&mut outcome) => {}
        () = forward => {}
    }
    codec::decode(&outcome).ok()
}
