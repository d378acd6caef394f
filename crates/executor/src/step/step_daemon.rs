//! The step daemon: a process inside the job on each of its nodes, through which steps start tasks
//! on that node.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use anthill_protocol::config::settings::TokenRef;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, StepLink};
use bytes::Bytes;
use jiff::Timestamp;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::StepError;
use super::cpu_slots::CpuSlotLease;
use super::pmix::PmixGateway;
use super::settings::{OpenRecord, StepSettings};
use super::task::{OutputFiles, Task};
use super::wire::{
    DaemonRequest, FromDaemon, NodePlacement, SlotReply, StartRequest, StepConnection, StepExit,
    StepRequest, ToDaemon,
};
use crate::attempt::job_dir::{JobDir, SupervisorRequest};
use crate::os::terminal;

/// The most connections that may be waiting to authenticate. Anyone can connect, so such
/// connections are limited both in number and in time.
pub(super) const MAX_HANDSHAKES: usize = 256;
pub(super) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);
/// How long an attached job waits for the command that submitted it.
const OWNER_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REASON_CHARS: usize = 1000;
const CHECK_TOKEN_EVERY: Duration = Duration::from_secs(1);

/// A connection whose credential was obtained with an API token, and is valid only as long as that
/// token.
struct TokenSession {
    token: TokenRef,
    /// A second descriptor for the connection, used to shut it down while it is being served.
    socket: std::net::TcpStream,
}

impl TokenSession {
    fn check(&self, dir: &JobDir) -> Result<(), LinkError> {
        if Timestamp::now().as_second() >= self.token.expires || dir.is_revoked(&self.token)? {
            return Err(LinkError::UnknownPeer);
        }
        Ok(())
    }

    /// Serves the connection. An expired token cannot start anything new, but only revocation stops
    /// running tasks, so that a long run survives its token's expiry.
    async fn serve(
        self,
        mut connection: StepConnection,
        dir: JobDir,
    ) -> Result<Option<i32>, LinkError> {
        let serving = async {
            let call = link::receive(&mut connection, MAX_MESSAGE_BYTES).await?;
            self.check(&dir)?;
            answer(call, connection, &dir).await
        };
        tokio::select! {
            served = serving => served,
            never = self.cut_when_revoked(&dir) => match never {},
        }
    }

    /// Shuts the connection down once its token is revoked. As when the peer disconnects, this
    /// kills the connection's tasks and cancels a job that was attached to it.
    async fn cut_when_revoked(&self, dir: &JobDir) -> Infallible {
        // Treat a failed read, as when descriptors run short, as not revoked. Such a failure must
        // not kill a step.
        while !dir.is_revoked(&self.token).unwrap_or(false) {
            sleep(CHECK_TOKEN_EVERY).await;
        }
        let _ = self.socket.shutdown(Shutdown::Both);
        std::future::pending().await
    }
}

async fn handshake(
    link: StepLink,
    stream: TcpStream,
) -> Result<(StepConnection, Option<TokenSession>), LinkError> {
    let (stream, token) = link.accept(stream).await?;
    let Some(token) = token else { return Ok((Box::new(stream), None)) };
    let socket = stream.get_ref().0.as_fd().try_clone_to_owned()?.into();
    Ok((Box::new(stream), Some(TokenSession { token, socket })))
}

/// Serves the listening socket on standard input, and returns the daemon's exit code.
/// `awaits_owner` is set when the daemon is the main process of an attached job.
pub async fn run(dir: JobDir, awaits_owner: bool) -> Result<i32, StepError> {
    // Set the name, or the daemon would appear as "exe" among the job's commands.
    let _ = nix::sys::prctl::set_name(c"anthill-porter");
    super::raise_descriptor_limit();
    let link = StepLink::new(&dir.layout()?.0.credential.unwrap_or_default())?;
    let listener = std::net::TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut handshakes = JoinSet::new();
    let mut connections = JoinSet::new();
    let mut is_unclaimed = awaits_owner;
    let mut is_stopping = false;
    let mut owner_deadline = std::pin::pin!(sleep(OWNER_TIMEOUT));
    // While the job is being stopped, keep relaying its tasks' final output.
    while !(is_stopping && connections.is_empty()) {
        tokio::select! {
            biased;
            _ = terminate.recv() => is_stopping = true,
            Some(ended) = connections.join_next() => {
                if let Ok(Ok(Some(exit_code))) = ended {
                    return Ok(exit_code);
                }
            }
            Some(greeted) = handshakes.join_next() => {
                if let Ok(Ok(Ok(greeted))) = greeted {
                    let (connection, session): (StepConnection, Option<TokenSession>) = greeted;
                    // A caller whose token has expired or been revoked will be rejected, so it
                    // cannot claim the job.
                    is_unclaimed &= session.as_ref().is_some_and(|one| one.check(&dir).is_err());
                    match session {
                        Some(session) => connections.spawn(session.serve(connection, dir.clone())),
                        None => connections.spawn(serve(connection, dir.clone())),
                    };
                }
            }
            called = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => match called {
                Ok((stream, _)) => {
                    handshakes.spawn(timeout(HANDSHAKE_TIMEOUT, handshake(link.clone(), stream)));
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            () = &mut owner_deadline, if is_unclaimed && handshakes.is_empty() => {
                is_unclaimed = false;
                notify_supervisor(&dir, &SupervisorRequest::Abandon).await?;
            }
        }
    }
    Ok(128 + nix::libc::SIGTERM)
}

/// Sends a request to the supervisor, and waits until it has been received.
async fn notify_supervisor(dir: &JobDir, request: &SupervisorRequest) -> io::Result<()> {
    let mut supervisor = dir.connect_to_supervisor()?;
    supervisor
        .write_all(&codec::encode(request))
        .and_then(|()| supervisor.set_nonblocking(true))?;
    tokio::net::UnixStream::from_std(supervisor)?.read(&mut [0]).await.map(drop)
}

/// Serves one launcher's connection. Returns the job's exit code if the launcher owned the job and
/// has ended it.
pub(super) async fn serve(
    mut connection: StepConnection,
    dir: JobDir,
) -> Result<Option<i32>, LinkError> {
    let call = link::receive(&mut connection, MAX_MESSAGE_BYTES).await?;
    answer(call, connection, &dir).await
}

async fn answer(
    call: DaemonRequest,
    mut line: StepConnection,
    dir: &JobDir,
) -> Result<Option<i32>, LinkError> {
    match call {
        DaemonRequest::Start(start) => run_tasks(line, dir, &start).await.map(|()| None),
        DaemonRequest::Reserve { want, owns, settings, only_share } => {
            let ended = hold_cpu_slots(&mut line, dir, &want, &settings, only_share).await;
            if owns { finish_as_owner(dir, ended).await } else { ended.map(|_| None) }
        }
        DaemonRequest::Own => {
            let held = async {
                link::send(&mut line, &()).await?;
                let StepExit { exit_code, .. } =
                    link::receive(&mut line, MAX_MESSAGE_BYTES).await?;
                link::send(&mut line, &()).await.map(|()| exit_code)
            };
            finish_as_owner(dir, held.await).await
        }
    }
}

async fn finish_as_owner(
    dir: &JobDir,
    ended: Result<i32, LinkError>,
) -> Result<Option<i32>, LinkError> {
    if ended.is_err() {
        notify_supervisor(dir, &SupervisorRequest::Abandon).await?;
    }
    ended.map(Some)
}

async fn hold_cpu_slots(
    connection: &mut StepConnection,
    dir: &JobDir,
    want: &StepRequest,
    settings: &StepSettings,
    only_share: Option<usize>,
) -> Result<i32, LinkError> {
    let slot_lease = CpuSlotLease::open(dir)?;
    let mut has_waited = false;
    let mut record = None;
    loop {
        let reply = slot_lease.try_take(want).await?;
        if let SlotReply::Granted { step, places } = &reply {
            if settings.is_visitor {
                slot_lease.hide()?;
            }
            let single = only_share.map(NodePlacement::whole_node);
            let start =
                settings.start(&slot_lease.layout, *step, single.as_ref().unwrap_or(places));
            // A step runs even if it cannot be recorded, as under an earlier release's supervisor.
            record = OpenRecord::begin(dir, start).await.ok();
        }
        let is_waiting = matches!(reply, SlotReply::Waiting);
        if !(is_waiting && has_waited) {
            link::send(connection, &reply).await?;
        }
        if !is_waiting {
            break;
        }
        has_waited = true;
        if timeout(Duration::from_millis(fastrand::u64(20..100)), connection.read_u8())
            .await
            .is_ok()
        {
            return Err(LinkError::Closed);
        }
    }
    let StepExit { exit_code, reason } = link::receive(connection, MAX_MESSAGE_BYTES).await?;
    if let Some(record) = record {
        record.end(exit_code, reason.as_deref()).await;
    }
    if let Some(reason) = reason {
        notify_supervisor(
            dir,
            &SupervisorRequest::Blame { exit_code, reason: format!("{reason:.MAX_REASON_CHARS$}") },
        )
        .await?;
    }
    drop(slot_lease);
    link::send(connection, &()).await.map(|()| exit_code)
}

/// Starts the tasks and relays their I/O. If the connection fails, the supervisor kills them.
async fn run_tasks(
    connection: StepConnection,
    dir: &JobDir,
    start: &StartRequest,
) -> Result<(), LinkError> {
    let (mut from_step_launcher, mut to_step_launcher) = tokio::io::split(connection);
    let (up, mut events) = mpsc::channel(4);
    let mut tasks = JoinSet::new();
    let mut handles = Vec::new();
    let mut files = OutputFiles::default();
    // A node that cannot listen on loopback can still run steps that are not MPI.
    let pmix = match &start.pmix {
        Some(offer) => PmixGateway::open(offer, &start.program, up.clone()).await.ok(),
        None => None,
    };
    for number in 0..start.tasks.len() {
        match Task::start(dir, start, number, &mut files, pmix.as_ref()) {
            Ok((task, handle)) => {
                tasks.spawn(task.relay(up.clone()));
                handles.push(handle);
            }
            Err(error) => {
                let bytes = format!("anthill: cannot start a task: {error}\n").into();
                link::send(&mut to_step_launcher, &FromDaemon::Output { is_error: true, bytes })
                    .await?;
                return Err(error.into());
            }
        }
    }
    let input = handles.first_mut().and_then(|first| first.input.take());
    let terminal = input.clone().filter(|_| start.terminal.is_some());
    let (input_sender, mut input_receiver) = mpsc::channel::<Bytes>(1);
    tasks.spawn(async move {
        while let (Some(bytes), Some(input)) =
            (input_receiver.recv().await.filter(|bytes| !bytes.is_empty()), &input)
            && input.write_all(&bytes).await.is_ok()
        {
            let _ = up.send(FromDaemon::InputTaken).await;
        }
    });
    let receive_commands = async {
        loop {
            // Errors are ignored, since the task may have ended.
            match link::receive(&mut from_step_launcher, MAX_MESSAGE_BYTES).await? {
                ToDaemon::Input(bytes) => drop(input_sender.try_send(bytes)),
                ToDaemon::Resize(size) => {
                    if let Some(terminal) = &terminal {
                        terminal::resize(terminal.descriptor(), size);
                    }
                }
                ToDaemon::Signal(number) => {
                    for handle in &mut handles {
                        let _ = handle.supervisor.write_u8(number).await;
                    }
                }
                ToDaemon::Pmix(reply) => {
                    if let Some(pmix) = &pmix {
                        pmix.send(reply);
                    }
                }
                ToDaemon::Pmi { task, line: connection } => {
                    if let Some(pmi) = handles.get_mut(task).and_then(|handle| handle.pmi.as_mut())
                    {
                        let _ = pmi.write_all(connection.as_bytes()).await;
                    }
                }
            }
        }
    };
    let report = async {
        let mut running = start.tasks.len();
        while let Some(event) = events.recv().await {
            if matches!(event, FromDaemon::Exit { .. }) {
                running -= 1;
                // The last exit may end the job, so PMIx's server must remove its files first.
                if let Some(pmix) = pmix.as_ref().filter(|_| running == 0) {
                    pmix.stop().await;
                }
            }
            link::send(&mut to_step_launcher, &event).await?;
        }
        std::future::pending().await
    };
    // Let the launcher close the connection, or a reset could discard the last messages sent to it.
    tokio::select! {
        ended = receive_commands => ended,
        ended = report => ended,
    }
}
