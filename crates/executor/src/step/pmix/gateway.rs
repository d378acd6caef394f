//! The step daemon's part in PMIx: it listens for the ranks, starts the server process when the
//! first one connects, and relays between the ranks, that process and the launcher.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anthill_protocol::job::Program;
use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::messages::{FromServer, PmixOffer, PmixReply, PmixRequest};
use super::{NAMESPACE_VARIABLE, SERVER_NAMESPACE, server};
use crate::step::step_daemon::{HANDSHAKE_TIMEOUT, MAX_HANDSHAKES};
use crate::step::wire::FromDaemon;

/// A rank names its namespace within this many bytes of connecting.
const MAX_GREETING_BYTES: u64 = 4096;
/// How long the server has to remove its files, once the tasks have ended.
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// The bound on the queue of replies to the server. It is more than a server can have asked for, so
/// only a server that has hung fills the queue.
const MAX_REPLIES: usize = 1 << 20;
/// The versions of the wire protocol that ranks may use. Each takes the highest that it knows.
const PROTOCOL_VERSIONS: [&str; 5] = ["41", "4", "3", "21", "2"];
/// The prefixes of the step's variables that say where libpmix is, or configure it.
const SERVER_VARIABLES: [&str; 4] =
    ["LD_LIBRARY_PATH", "PMIX_MCA_", "PMIX_PREFIX", "PMIX_INSTALL_PREFIX"];

/// Serves PMIx to one step's ranks on this node, until it is stopped or dropped.
pub(in crate::step) struct PmixGateway {
    offer: PmixOffer,
    address: SocketAddr,
    replies: mpsc::Sender<PmixReply>,
    /// The gateway's task holds the receiver until it has finished.
    stop: watch::Sender<()>,
}

impl PmixGateway {
    pub(in crate::step) async fn open(
        offer: &PmixOffer,
        program: &Program,
        to_launcher: mpsc::Sender<FromDaemon>,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let (replies, from_launcher) = mpsc::channel(MAX_REPLIES);
        let (stop, stopped) = watch::channel(());
        let environment = program.environment.iter().filter(|(name, _)| {
            SERVER_VARIABLES
                .iter()
                .any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()))
        });
        let relay = Relay {
            offer: offer.clone(),
            environment: environment.cloned().collect(),
            from_launcher,
            to_launcher,
            server: None,
        };
        let callers =
            Callers { listener, namespace: offer.namespace.clone(), greetings: JoinSet::new() };
        tokio::spawn(relay.run(callers, stopped));
        Ok(Self { offer: offer.clone(), address, replies, stop })
    }

    /// The variables through which a rank finds its server. libpmix could supply them, but only
    /// once it has been loaded.
    pub(in crate::step) fn variables(&self, rank: u32) -> Vec<(OsString, OsString)> {
        let uri = format!("{SERVER_NAMESPACE}.0;tcp4://{}", self.address);
        let uris = PROTOCOL_VERSIONS
            .map(|version| (format!("PMIX_SERVER_URI{version}").into(), (&uri).into()));
        let rank = rank.to_string();
        let others = [
            (NAMESPACE_VARIABLE, self.offer.namespace.as_str()),
            ("PMIX_RANK", rank.as_str()),
            ("PMIX_HOSTNAME", self.offer.node.as_str()),
            ("PMIX_SECURITY_MODE", "native"),
            ("PMIX_GDS_MODULE", "hash"),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
            // These two plugins of Open MPI 4 would conclude that the rank is running alone.
            ("OMPI_MCA_schizo", "^orte,slurm"),
            // MPICH 5 refuses to choose when it finds the variables of both protocols.
            ("MPIR_CVAR_PMI_VERSION", "1"),
        ];
        others.into_iter().map(|(name, value)| (name.into(), value.into())).chain(uris).collect()
    }

    pub(in crate::step) fn send(&self, reply: PmixReply) {
        let _ = self.replies.try_send(reply);
    }

    /// Stops the server, if one was started, and waits until it has removed its files.
    pub(in crate::step) async fn stop(&self) {
        self.stop.send_replace(());
        self.stop.closed().await;
    }
}

/// Reads until `namespace` has appeared, and returns what was read.
async fn read_greeting(caller: impl AsyncRead + Unpin, namespace: &str) -> Option<Vec<u8>> {
    let mut caller = caller.take(MAX_GREETING_BYTES);
    let mut greeting = Vec::new();
    while !greeting.windows(namespace.len()).any(|window| window == namespace.as_bytes()) {
        caller.read_buf(&mut greeting).await.ok().filter(|&length| length > 0)?;
    }
    Some(greeting)
}

/// A rank's connection, with the bytes that have been read from it.
type Caller = (TcpStream, Vec<u8>);

/// Accepts the step's ranks. Any user of the node can connect, but a caller that does not know the
/// namespace neither starts the server nor is passed on to it.
struct Callers {
    listener: TcpListener,
    namespace: String,
    greetings: JoinSet<Option<Caller>>,
}

impl Callers {
    async fn next(&mut self) -> Caller {
        loop {
            tokio::select! {
                Some(greeted) = self.greetings.join_next() => {
                    if let Ok(Some(caller)) = greeted {
                        return caller;
                    }
                }
                called = self.listener.accept(), if self.greetings.len() < MAX_HANDSHAKES => {
                    match called {
                        Ok((stream, _)) => self.greet(stream),
                        Err(_) => sleep(Duration::from_millis(100)).await,
                    }
                }
            }
        }
    }

    fn greet(&mut self, mut stream: TcpStream) {
        let namespace = self.namespace.clone();
        self.greetings.spawn(async move {
            let greeting = timeout(HANDSHAKE_TIMEOUT, read_greeting(&mut stream, &namespace)).await;
            Some((stream, greeting.ok()??))
        });
    }

    /// Joins `first`, and each later rank, to libpmix's own socket.
    async fn connect_to(mut self, server: SocketAddr, first: Caller) -> Infallible {
        let mut connections = JoinSet::new();
        connections.spawn(connect(first, server));
        loop {
            connections.spawn(connect(self.next().await, server));
            while connections.try_join_next().is_some() {}
        }
    }
}

async fn connect((mut rank, greeting): Caller, server: SocketAddr) -> io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    rank.set_nodelay(true)?;
    server.set_nodelay(true)?;
    server.write_all(&greeting).await?;
    tokio::io::copy_bidirectional(&mut rank, &mut server).await.map(drop)
}

/// Waits for the server, which exits once its connection has closed.
async fn reap(server: Option<&mut Child>) -> Option<ExitStatus> {
    let server = server?;
    let exited = timeout(STOP_TIMEOUT, server.wait()).await;
    if exited.is_err() {
        let _ = server.start_kill();
    }
    exited.ok()?.ok()
}

struct Relay {
    offer: PmixOffer,
    environment: Vec<(OsString, OsString)>,
    from_launcher: mpsc::Receiver<PmixReply>,
    to_launcher: mpsc::Sender<FromDaemon>,
    server: Option<Child>,
}

impl Relay {
    async fn run(mut self, callers: Callers, mut stopped: watch::Receiver<()>) {
        let serve = async {
            let Err(error) = self.serve(callers).await;
            let reason = match reap(self.server.as_mut()).await {
                Some(status) if !status.success() => format!("its server ended with {status}"),
                _ => error.to_string(),
            };
            let _ = self.to_launcher.send(FromDaemon::Pmix(PmixRequest::Failed(reason))).await;
        };
        tokio::select! {
            () = serve => {}
            _ = stopped.changed() => {}
        }
        reap(self.server.as_mut()).await;
    }

    fn start_server(&mut self) -> io::Result<UnixStream> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // `/proc/self/exe` still works after the binary has been replaced.
        let server = Command::new("/proc/self/exe")
            .arg0("anthill")
            .arg(server::COMMAND)
            .env_clear()
            .envs(self.environment.iter().cloned())
            .env("TMPDIR", std::env::temp_dir())
            // These must match what the ranks were told. They also need neither munge nor shared
            // files, which a rank in a container could not reach.
            .envs([("PMIX_MCA_psec", "native"), ("PMIX_MCA_gds", "hash")])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        self.server = Some(server);
        ours.set_nonblocking(true)?;
        UnixStream::from_std(ours)
    }

    async fn serve(&mut self, mut callers: Callers) -> Result<Infallible, LinkError> {
        let first = callers.next().await;
        let (mut from_server, mut to_server) = self.start_server()?.into_split();
        let Self { offer, from_launcher, to_launcher, .. } = self;
        let (ready, mut address) = mpsc::channel(1);
        let read = async {
            loop {
                match link::receive(&mut from_server, MAX_MESSAGE_BYTES).await? {
                    FromServer::Ready(address) => drop(ready.try_send(address)),
                    FromServer::Request(request) => {
                        drop(to_launcher.send(FromDaemon::Pmix(request)).await)
                    }
                }
            }
        };
        // A failure to write is left to `read`, which may yet receive the server's own description
        // of the error.
        let write = async {
            let _ = link::send(&mut to_server, offer).await;
            while let Some(reply) = from_launcher.recv().await {
                let _ = link::send(&mut to_server, &reply).await;
            }
            std::future::pending::<Infallible>().await
        };
        let accept = async {
            match address.recv().await {
                Some(address) => callers.connect_to(address, first).await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            failed = read => failed,
            never = write => match never {},
            never = accept => match never {},
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_caller_must_name_the_namespace_in_its_first_4_kib() {
        let mut accepted = Vec::new();
        for (padding, name) in [(4090, "secret"), (4091, "secret"), (0, "secreT")] {
            let greeting = format!("{}{name}", " ".repeat(padding));
            accepted.push(read_greeting(greeting.as_bytes(), "secret").await.is_some());
        }
        assert_eq!(accepted, [true, false, false]);
    }

    #[tokio::test]
    async fn a_server_has_5_s_to_exit() {
        let mut server = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        // Waiting would otherwise close the input, and so end the process.
        let _input = server.stdin.take();
        tokio::time::pause();
        let start = tokio::time::Instant::now();
        assert_eq!(reap(Some(&mut server)).await, None);
        assert_eq!(start.elapsed().as_secs(), 5);
        tokio::time::resume();
        assert!(!server.wait().await.unwrap().success());
    }
}
