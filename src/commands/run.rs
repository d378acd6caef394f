//! `run`: a job in the foreground, as if the command had been typed alone.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anthill_protocol::job::{JobState, Outcome, Program};
use anthill_protocol::request::Request;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, codec};
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, raise};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::relay::Relay;
use super::{submit, summary};
use crate::cli::JobOptions;
use crate::client::{Client, Site};
use crate::local::{LocalCluster, is_trusted};
use crate::output::note;

/// How long to wait for the cluster's summary, once the keeper has given the exit status.
const SUMMARY_PATIENCE: Duration = Duration::from_secs(5);
/// Two Ctrl-Cs this close together cancel a job that handled the first.
const DOUBLE_INTERRUPT: Duration = Duration::from_secs(2);

/// Takes over the signals that a terminal or a supervisor would have sent the command itself.
fn take_signals() -> std::io::Result<mpsc::Receiver<Signal>> {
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
    mut options: JobOptions,
    command: Vec<OsString>,
) -> Result<ExitCode> {
    let name = format!("anthill-run-{}", RandomId::generate());
    let program =
        Program { foreground: Some(name.clone()), ..submit::as_from_this_shell(command)? };
    let _lease = match &client.site {
        Site::Local(cluster) => cluster.borrow().await?,
        // The job is handed our own descriptors.
        Site::Enrolled(machine) => {
            let here =
                machine.node().filter(|node| options.on.is_empty() || options.on.contains(node));
            options.on = vec![here.context(
                "`run` starts its job on the node that you are on; for another, use `submit`",
            )?];
            None
        }
    };
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let mut signals = take_signals()?;

    let keeps_whole_log = options.output.is_some();
    let job = submit::queue(client, options, false, program).await?;
    let (mut outcome, mut relayed) = (None, Ok(()));
    if let Some(keeper) = until_started(client, job.id, listener, &mut signals).await? {
        let relay = Relay::hand_over(&keeper, job.output.as_deref(), keeps_whole_log)?;
        outcome = attend(keeper, &mut signals).await;
        tokio::select! {
            finished = relay.finish() => relayed = finished,
            () = given_up(&mut signals) => {}
        }
    }

    let described = async {
        client.wait(job.id, |_| {}).await?;
        client.ask::<Box<JobView>>(Request::Job(job.id)).await
    };
    let job = match outcome {
        None => described.await?,
        Some(Outcome { state, exit_code, reason, started_at, ended_at, usage }) => {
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
    summary::after_run(&job, client.local().is_some_and(LocalCluster::is_borrowed));
    match relayed {
        Err(error) if job.state == JobState::Completed => return Err(error),
        Err(error) => note(format_args!("anthill: {error:#}")),
        Ok(()) => {}
    }
    Ok(exit_status(job.state, job.exit_code))
}

/// The job's own, except that only a completed job gives zero.
fn exit_status(state: JobState, exit_code: Option<i32>) -> ExitCode {
    match exit_code.and_then(|code| u8::try_from(code).ok()) {
        Some(code @ 1..) => code.into(),
        _ if state == JobState::Completed => ExitCode::SUCCESS,
        _ => ExitCode::FAILURE,
    }
}

/// Waits for the keeper's call. `None` means that the job ended without one.
async fn until_started(
    client: &Client,
    id: JobId,
    listener: UnixListener,
    signals: &mut mpsc::Receiver<Signal>,
) -> Result<Option<UnixStream>> {
    let mut told = None;
    let ended = client.wait(id, |job| {
        if let Some(reason) = job.reason.as_ref().filter(|&reason| told.as_ref() != Some(reason)) {
            note(format_args!("Job {id} {}", summary::news(job)));
            told = Some(reason.clone());
        }
    });

    tokio::select! {
        keeper = keeper_of(id, &listener) => Ok(Some(keeper?)),
        ended = ended => Ok(ended.map(|_| None)?),
        () = given_up(signals) => {
            client.ask::<Vec<JobView>>(Request::Cancel(vec![id])).await?;
            Ok(None)
        }
    }
}

/// Anyone can call an abstract socket, so the caller must be root or us, and name our job.
async fn keeper_of(id: JobId, listener: &UnixListener) -> std::io::Result<UnixStream> {
    loop {
        let (mut caller, _) = listener.accept().await?;
        let trusted = is_trusted(caller.peer_cred()?.uid());
        if trusted && caller.read_u64().await.is_ok_and(|job| job == id.0) {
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
