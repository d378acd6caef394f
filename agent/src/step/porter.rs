//! The porter: a job's own process on each of its nodes, through which steps reach that node.

use std::convert::Infallible;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use anthill_protocol::codec;
use anthill_protocol::link::{self, LinkError, StepLink};
use anthill_protocol::message::MAX_MESSAGE_BYTES;
use anthill_protocol::settings::TokenRef;
use bytes::Bytes;
use jiff::Timestamp;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::StepError;
use super::seats::Seats;
use super::task::{Files, Task};
use super::wire::{Call, Down, Farewell, Line, Seating, Start, Up, Want};
use crate::job_dir::{Errand, JobDir};
use crate::sys;

/// Anyone can connect, so those who have yet to show the credential are few and get little time.
const MAX_HANDSHAKES: usize = 256;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(20);
/// How long an attached job waits for the command that submitted it.
const OWNER_PATIENCE: Duration = Duration::from_secs(60);
const MAX_REASON_CHARS: usize = 1000;
const CHECK_TOKEN_EVERY: Duration = Duration::from_secs(1);

/// A connection whose credential was got with a token, and ends with it.
struct TokenSession {
    token: TokenRef,
    /// A second descriptor for the connection, by which it can be cut while it is being served.
    socket: std::net::TcpStream,
}

impl TokenSession {
    fn check(&self, dir: &JobDir) -> Result<(), LinkError> {
        if Timestamp::now().as_second() >= self.token.expires || dir.is_revoked(&self.token)? {
            return Err(LinkError::Stranger);
        }
        Ok(())
    }

    /// An expired token starts nothing more. Only revocation cuts what has begun, so that a token's
    /// last day does not cost its user a long run.
    async fn serve(self, mut line: Line, dir: JobDir) -> Result<Option<i32>, LinkError> {
        let serving = async {
            let call = link::receive(&mut line, MAX_MESSAGE_BYTES).await?;
            self.check(&dir)?;
            answer(call, line, &dir).await
        };
        tokio::select! {
            served = serving => served,
            never = self.cut_when_revoked(&dir) => match never {},
        }
    }

    /// The connection then fails as if its peer had gone, which kills its tasks, and cancels a job
    /// that was attached to it.
    async fn cut_when_revoked(&self, dir: &JobDir) -> Infallible {
        // A failure to read, as when descriptors run short, must not kill a step.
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
) -> Result<(Line, Option<TokenSession>), LinkError> {
    let (stream, token) = link.accept(stream).await?;
    let Some(token) = token else { return Ok((Box::new(stream), None)) };
    let socket = stream.get_ref().0.as_fd().try_clone_to_owned()?.into();
    Ok((Box::new(stream), Some(TokenSession { token, socket })))
}

/// Serves the listening socket that is its standard input, and returns its exit code. With
/// `awaits_owner`, it is the first process of an attached job.
pub async fn run(dir: JobDir, awaits_owner: bool) -> Result<i32, StepError> {
    // It is among the job's commands, where it would show as "exe".
    let _ = nix::sys::prctl::set_name(c"anthill-porter");
    super::raise_descriptor_limit();
    let link = StepLink::new(&dir.layout()?.0.credential.unwrap_or_default())?;
    let listener = std::net::TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let (listener, mut terminate) =
        (TcpListener::from_std(listener)?, signal(SignalKind::terminate())?);
    let (mut handshakes, mut lines) = (JoinSet::new(), JoinSet::new());
    let (mut is_unclaimed, mut is_stopping) = (awaits_owner, false);
    let mut patience = std::pin::pin!(sleep(OWNER_PATIENCE));
    // When the job is being stopped, its tasks' last words are still carried.
    while !(is_stopping && lines.is_empty()) {
        tokio::select! {
            biased;
            _ = terminate.recv() => is_stopping = true,
            Some(ended) = lines.join_next() => {
                if let Ok(Ok(Some(exit_code))) = ended {
                    return Ok(exit_code);
                }
            }
            Some(greeted) = handshakes.join_next() => {
                if let Ok(Ok(Ok(greeted))) = greeted {
                    let (line, session): (Line, Option<TokenSession>) = greeted;
                    // A caller whose token has ended will be refused, so it cannot be the owner.
                    is_unclaimed &= session.as_ref().is_some_and(|one| one.check(&dir).is_err());
                    match session {
                        Some(session) => lines.spawn(session.serve(line, dir.clone())),
                        None => lines.spawn(serve(line, dir.clone())),
                    };
                }
            }
            called = listener.accept(), if handshakes.len() < MAX_HANDSHAKES => match called {
                Ok((stream, _)) => {
                    handshakes.spawn(timeout(HANDSHAKE_DEADLINE, handshake(link.clone(), stream)));
                }
                Err(_) => sleep(Duration::from_millis(100)).await,
            },
            () = &mut patience, if is_unclaimed && handshakes.is_empty() => {
                is_unclaimed = false;
                tell_keeper(&dir, &Errand::Abandon).await?;
            }
        }
    }
    Ok(128 + nix::libc::SIGTERM)
}

/// Returns once the keeper has heard.
async fn tell_keeper(dir: &JobDir, errand: &Errand) -> io::Result<()> {
    let mut keeper = dir.call_keeper()?;
    keeper.write_all(&codec::encode(errand)).and_then(|()| keeper.set_nonblocking(true))?;
    tokio::net::UnixStream::from_std(keeper)?.read(&mut [0]).await.map(drop)
}

/// Returns the job's exit code, if the caller owned the job and has ended it.
pub(super) async fn serve(mut line: Line, dir: JobDir) -> Result<Option<i32>, LinkError> {
    let call = link::receive(&mut line, MAX_MESSAGE_BYTES).await?;
    answer(call, line, &dir).await
}

async fn answer(call: Call, mut line: Line, dir: &JobDir) -> Result<Option<i32>, LinkError> {
    match call {
        Call::Start(start) => carry(line, dir, &start).await.map(|()| None),
        Call::Reserve { want, owns: false } => {
            hold_seats(&mut line, dir, &want).await.map(|_| None)
        }
        Call::Reserve { want, .. } => as_owner(dir, hold_seats(&mut line, dir, &want).await).await,
        Call::Own => {
            let held = async {
                link::send(&mut line, &()).await?;
                let Farewell { exit_code, .. } =
                    link::receive(&mut line, MAX_MESSAGE_BYTES).await?;
                link::send(&mut line, &()).await.map(|()| exit_code)
            };
            as_owner(dir, held.await).await
        }
    }
}

async fn as_owner(dir: &JobDir, ended: Result<i32, LinkError>) -> Result<Option<i32>, LinkError> {
    if ended.is_err() {
        tell_keeper(dir, &Errand::Abandon).await?;
    }
    ended.map(Some)
}

async fn hold_seats(line: &mut Line, dir: &JobDir, want: &Want) -> Result<i32, LinkError> {
    let (seats, mut has_waited) = (Seats::open(dir)?, false);
    loop {
        let seating = seats.try_take(want).await?;
        let is_waiting = matches!(seating, Seating::Waiting);
        if !(is_waiting && has_waited) {
            link::send(line, &seating).await?;
        }
        if !is_waiting {
            break;
        }
        has_waited = true;
        if timeout(Duration::from_millis(fastrand::u64(20..100)), line.read_u8()).await.is_ok() {
            return Err(LinkError::Closed);
        }
    }
    let Farewell { exit_code, reason } = link::receive(line, MAX_MESSAGE_BYTES).await?;
    if let Some(reason) = reason {
        tell_keeper(
            dir,
            &Errand::Blame { exit_code, reason: format!("{reason:.MAX_REASON_CHARS$}") },
        )
        .await?;
    }
    drop(seats);
    link::send(line, &()).await.map(|()| exit_code)
}

/// Starts the tasks and stays with them. If the line fails, the keeper kills them.
async fn carry(line: Line, dir: &JobDir, start: &Start) -> Result<(), LinkError> {
    let ((mut from_conductor, mut to_conductor), (up, mut news)) =
        (tokio::io::split(line), mpsc::channel(4));
    let (mut tasks, mut handles) = (JoinSet::new(), Vec::new());
    let mut files = Files::default();
    for number in 0..start.tasks.len() {
        match Task::start(dir, start, number, &mut files) {
            Ok((task, handle)) => {
                tasks.spawn(task.attend(up.clone()));
                handles.push(handle);
            }
            Err(error) => {
                let bytes = format!("anthill: cannot start a task: {error}\n").into();
                link::send(&mut to_conductor, &Up::Output { is_error: true, bytes }).await?;
                return Err(error.into());
            }
        }
    }
    let input = handles.first_mut().and_then(|first| first.input.take());
    let (terminal, (typed, mut to_type)) =
        (input.clone().filter(|_| start.terminal.is_some()), mpsc::channel::<Bytes>(1));
    tasks.spawn(async move {
        while let (Some(bytes), Some(input)) =
            (to_type.recv().await.filter(|bytes| !bytes.is_empty()), &input)
            && input.write_all(&bytes).await.is_ok()
        {
            let _ = up.send(Up::InputTaken).await;
        }
    });
    let obey = async {
        loop {
            // A task that has ended needs none of these.
            match link::receive(&mut from_conductor, MAX_MESSAGE_BYTES).await? {
                Down::Input(bytes) => drop(typed.try_send(bytes)),
                Down::Resize(size) => {
                    terminal.iter().for_each(|one| sys::resize(one.descriptor(), size))
                }
                Down::Signal(number) => {
                    for handle in &mut handles {
                        let _ = handle.keeper.write_u8(number).await;
                    }
                }
                Down::Pmi { task, line } => {
                    if let Some(pmi) = handles.get_mut(task).and_then(|handle| handle.pmi.as_mut())
                    {
                        let _ = pmi.write_all(line.as_bytes()).await;
                    }
                }
            }
        }
    };
    let report = async {
        while let Some(news) = news.recv().await {
            link::send(&mut to_conductor, &news).await?;
        }
        std::future::pending().await
    };
    // It is for the conductor to hang up, or what we sent last could be lost to a reset.
    tokio::select! {
        ended = obey => ended,
        ended = report => ended,
    }
}
