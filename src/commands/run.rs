//! `run`: a job in the foreground, as if the command had been typed alone.

use std::ffi::OsString;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anthill_agent::foreground;
use anthill_protocol::job::{JobState, Outcome, Program};
use anthill_protocol::request::Request;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, codec};
use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use super::relay::Relay;
use super::{submit, summary};
use crate::cli::JobOptions;
use crate::local::LocalCluster;
use crate::output::note;

/// How long to wait for the cluster's summary, once the keeper has given the exit status.
const SUMMARY_PATIENCE: Duration = Duration::from_secs(15);

struct Signals {
    interrupt: Signal,
    terminate: Signal,
}

impl Signals {
    /// Waits for one, and tells whether it was Ctrl-C.
    async fn next(&mut self) -> bool {
        tokio::select! {
            _ = self.interrupt.recv() => true,
            _ = self.terminate.recv() => false,
        }
    }
}

pub(super) async fn run(
    cluster: &LocalCluster,
    options: JobOptions,
    command: Vec<OsString>,
) -> Result<ExitCode> {
    let name = format!("anthill-run-{}", RandomId::generate());
    let program =
        Program { foreground: Some(name.clone()), ..submit::as_from_this_shell(command)? };
    let _lease = cluster.borrow().await?;
    let listener =
        std::os::unix::net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    let listener = UnixListener::from_std(listener)?;
    let mut signals = Signals {
        interrupt: signal(SignalKind::interrupt())?,
        terminate: signal(SignalKind::terminate())?,
    };

    let keeps_whole_log = options.output.is_some();
    let job = submit::queue(cluster, options, program).await?;
    let mut outcome = None;
    if let Some(keeper) = until_started(cluster, job.id, listener, &mut signals).await? {
        let relay = Relay::hand_over(&keeper, job.output.as_deref(), keeps_whole_log)?;
        outcome = attend(keeper, &mut signals).await;
        relay.finish().await?;
    }

    let described = async {
        cluster.wait(job.id, |_| {}).await?;
        cluster.ask::<Box<JobView>>(Request::Job(job.id)).await
    };
    let Some(Outcome { state, exit_code, .. }) = outcome else {
        let job = described.await?;
        summary::after_run(&job, cluster.is_borrowed());
        return Ok(exit_status(job.state, job.exit_code));
    };
    match timeout(SUMMARY_PATIENCE, described).await {
        Ok(Ok(job)) => summary::after_run(&job, cluster.is_borrowed()),
        _ => note(format_args!(
            "Job {} ended as {state}. The cluster is unreachable; its profile will be at {}",
            job.id, job.url
        )),
    }
    Ok(exit_status(state, exit_code))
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
    cluster: &LocalCluster,
    id: JobId,
    listener: UnixListener,
    signals: &mut Signals,
) -> Result<Option<UnixStream>> {
    let mut told = None;
    let ended = cluster.wait(id, |job| {
        if let Some(reason) = job.reason.as_ref().filter(|&reason| told.as_ref() != Some(reason)) {
            note(format_args!("Job {id} {}", summary::news(job)));
            told = Some(reason.clone());
        }
    });
    tokio::select! {
        keeper = keeper_of(id, &listener) => Ok(Some(keeper?)),
        ended = ended => Ok(ended.map(|_| None)?),
        _ = signals.next() => {
            cluster.ask::<Vec<JobView>>(Request::Cancel(vec![id])).await?;
            Ok(None)
        }
    }
}

/// Anyone can call an abstract socket, so the caller must be root or us, and name our job.
async fn keeper_of(id: JobId, listener: &UnixListener) -> std::io::Result<UnixStream> {
    loop {
        let (mut caller, _) = listener.accept().await?;
        let trusted = [0, nix::unistd::geteuid().as_raw()].contains(&caller.peer_cred()?.uid());
        if trusted && caller.read_u64().await.is_ok_and(|job| job == id.0) {
            return Ok(caller);
        }
    }
}

/// Passes signals on until the keeper hangs up. The first Ctrl-C is the job's to handle, and
/// the second stops it.
async fn attend(keeper: UnixStream, signals: &mut Signals) -> Option<Outcome> {
    let (mut from_keeper, mut to_keeper) = keeper.into_split();
    let forward = async {
        if signals.next().await {
            let _ = to_keeper.write_u8(foreground::INTERRUPT).await;
            signals.next().await;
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
