//! The Unix socket through which local users reach the cluster, served by an agent or a collector.
//! The kernel's peer credentials identify the caller.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_executor::os::paths::short_path;
use anthill_protocol::User;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::rpc::message::{MAX_MESSAGE_BYTES, RelayedRequest};
use anthill_protocol::rpc::request::{Answer, AnswerSize, ApiError};
use anthill_transport::answer_budget::AnswerBudget;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use anthill_transport::memory_budget::MemoryBudget;
use nix::unistd::{self, Uid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

const SOCKET_NAME: &str = "requests.sock";
/// The most requests that one user may have open at once, so that they cannot exhaust the daemon's
/// descriptors. Further connections are closed without a greeting.
const MAX_REQUESTS_PER_USER: usize = 128;
static REQUEST_BUDGET: MemoryBudget = MemoryBudget::new(MAX_MESSAGE_BYTES);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const IO_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn connect_to(dir: &Path, name: &str) -> io::Result<UnixStream> {
    let (_dir, path) = short_path(dir, name)?;
    UnixStream::connect(path).await
}

/// Connects to the daemon whose directory is `dir`. A connection carries one request.
///
/// The kernel accepts connections even for a frozen daemon, so this waits for a one-byte greeting.
/// Fails with `WouldBlock` if none comes, or with `ResourceBusy` if the daemon rejects the
/// connection.
pub async fn connect(dir: &Path) -> io::Result<UnixStream> {
    await_greeting(connect_to(dir, SOCKET_NAME).await?).await
}

async fn await_greeting(mut stream: UnixStream) -> io::Result<UnixStream> {
    match timeout(GREETING_TIMEOUT, stream.read_u8()).await {
        Ok(Ok(_)) => Ok(stream),
        // EOF means a rejection. A daemon that dies before it accepts resets the connection
        // instead.
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            format!(
                "one user may have at most {MAX_REQUESTS_PER_USER} requests in progress on \
                 this machine"
            ),
        )),
        _ => Err(io::ErrorKind::WouldBlock.into()),
    }
}

pub fn bind(dir: &Path) -> disk::Result<UnixListener> {
    bind_as(dir, SOCKET_NAME, mode())
}

/// The socket's permissions. Other users may connect only to a root daemon, since only root can run
/// jobs for them.
pub(crate) fn mode() -> u32 {
    if unistd::geteuid().is_root() { 0o666 } else { 0o600 }
}

pub fn bind_as(dir: &Path, name: &str, mode: u32) -> disk::Result<UnixListener> {
    let path = dir.join(name);
    let _ = fs::remove_file(&path);
    let (_dir, short) = short_path(dir, name).at(dir)?;
    let listener = UnixListener::bind(short).at(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(mode)).at(&path)?;
    Ok(listener)
}

pub async fn serve<Answering>(
    listener: UnixListener,
    handle: impl Fn(RelayedRequest) -> Answering + Clone + Send + 'static,
) where
    Answering: Future<Output = Answer> + Send + 'static,
{
    let budget = Arc::new(AnswerBudget::default());
    let handler = move |mut stream: UnixStream, caller: UCred| {
        let handle = handle.clone();
        let budget = budget.clone();
        async move {
            let _ = stream.write_u8(0).await;
            let received = receive_request(&mut stream, caller.uid()).await;
            let size =
                received.as_ref().map_or(AnswerSize::Exempt, |it| it.asked.request.answer_size());
            let answer = async move { handle(received?).await };
            let user = caller.uid().to_string();
            let _ = budget.send(&user, size, answer, &mut stream, IO_TIMEOUT).await;
        }
    };
    match accept_connections(listener, handler).await {}
}

pub(crate) async fn accept_connections<Handler: Future<Output: Send> + Send + 'static>(
    listener: UnixListener,
    handler: impl Fn(UnixStream, UCred) -> Handler,
) -> Infallible {
    let mut permits = HashMap::<u32, Arc<Semaphore>>::new();
    loop {
        let accepted = listener.accept().await;
        let (stream, caller) = match accepted.and_then(|(s, _)| s.peer_cred().map(|c| (s, c))) {
            Ok(call) => call,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a local request");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let permits = permits
            .entry(caller.uid())
            .or_insert_with(|| Semaphore::new(MAX_REQUESTS_PER_USER).into());
        let Ok(permit) = permits.clone().try_acquire_owned() else { continue };
        let handler = handler(stream, caller);
        tokio::spawn(async move { drop((handler.await, permit)) });
    }
}

async fn receive_request(stream: &mut UnixStream, uid: u32) -> Result<RelayedRequest, ApiError> {
    let receive = async {
        let size = stream.read_u32().await?;
        let _permit = REQUEST_BUDGET.reserve(&uid.to_string(), size as usize).await;
        link::receive(&mut size.to_be_bytes().chain(stream), MAX_MESSAGE_BYTES).await
    };
    // A command that was stopped just after it connected must be able to try again once it resumes.
    let too_late = |_| ApiError::NotNow("the request did not reach the daemon in time".into());
    let asked = timeout(IO_TIMEOUT, receive).await.map_err(too_late)?;
    let asked = asked.map_err(|error: LinkError| ApiError::Invalid(error.to_string()))?;
    Ok(RelayedRequest { user: look_up_user(uid).await?, asked })
}

pub async fn look_up_user(uid: u32) -> Result<User, ApiError> {
    let lookup = tokio::task::spawn_blocking(move || unistd::User::from_uid(Uid::from_raw(uid)));
    let Ok(Ok(entry)) = timeout(IO_TIMEOUT, lookup).await else {
        return Err(ApiError::NotNow("this machine's user lookup (NSS) does not answer".into()));
    };
    // Containers often run as a uid that has no name.
    let name = entry.ok().flatten().map_or_else(|| uid.to_string(), |entry| entry.name);
    Ok(User { name, uid })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_stalls_before_its_request_may_retry() {
        let (mut daemon, _client) = UnixStream::pair().unwrap();
        assert!(matches!(receive_request(&mut daemon, 0).await, Err(ApiError::NotNow(_))));
    }

    #[tokio::test]
    async fn a_daemon_that_dies_before_accepting_is_not_reported_as_busy() {
        let dir = tempfile::tempdir().unwrap();
        let listener = bind(dir.path()).unwrap();
        let waiting = connect_to(dir.path(), SOCKET_NAME).await.unwrap();
        drop(listener);
        assert_eq!(await_greeting(waiting).await.unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
