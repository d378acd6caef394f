//! The PMIx server: a process of the job's user that hosts libpmix for one step's ranks on one
//! node. Its standard input is a socket to the gateway, and it runs until that socket closes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, DirBuilder};
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use nix::sys::signal::SigSet;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc;

use super::messages::{FromServer, PmixOffer, PmixReply, PmixRequest};
use super::{SERVER_NAMESPACE, library};
use crate::os::libpmix::{Completion, Library, PmixError, Upcall, Value};
use crate::step::StepError;

/// The argument that makes the `anthill` binary run a server.
pub const COMMAND: &str = "pmix-server";

#[derive(Debug, thiserror::Error)]
enum ServerError {
    #[error("{0}; install libpmix on the node, or start the program with mpirun")]
    Missing(PmixError),
    #[error(transparent)]
    Library(#[from] PmixError),
    #[error("cannot create {}: {}", .0.display(), .1)]
    Directory(PathBuf, io::Error),
    #[error("libpmix does not listen on TCP")]
    NoAddress,
    #[error(transparent)]
    Link(#[from] LinkError),
}

pub async fn run() -> Result<(), StepError> {
    let _ = nix::sys::prctl::set_name(c"anthill-pmix");
    // The signals that end the ranks also reach this process, which must outlive the ranks to
    // remove their files.
    SigSet::all().thread_block().map_err(io::Error::from)?;
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (reader, writer) = UnixStream::from_std(socket)?.into_split();
    let mut server = Server { reader, writer };
    let dir = std::env::temp_dir().join(format!("pmix-{:016x}", fastrand::u64(..)));
    let served = server.serve(&dir).await;
    let _ = fs::remove_dir_all(&dir);
    match served {
        Ok(()) | Err(ServerError::Link(_)) => Ok(()),
        Err(error) => Ok(server.request(PmixRequest::Failed(error.to_string())).await?),
    }
}

fn text(text: &str) -> Value {
    Value::Text(CString::new(text).unwrap_or_default())
}

/// Each node's ranks, in the form `0,1;2,3`.
fn rank_map(nodes: &[(String, u32)]) -> String {
    let mut ranks = (0_u32..).map(|rank| rank.to_string());
    let lists = nodes
        .iter()
        .map(|(_, count)| Vec::from_iter(ranks.by_ref().take(*count as usize)).join(","));
    lists.collect::<Vec<_>>().join(";")
}

/// Tells libpmix the step's layout, from which it works out each rank's node and neighbours.
/// Returns the address at which libpmix listens.
fn register(
    library: &Library,
    nodes: &[(String, u32)],
    node: usize,
    dir: &str,
) -> Result<SocketAddr, ServerError> {
    let count = |nodes: &[(String, u32)]| nodes.iter().map(|(_, count)| count).sum::<u32>();
    let size = count(nodes);
    let ranks = count(&nodes[..node])..count(&nodes[..=node]);
    let names = Vec::from_iter(nodes.iter().map(|(name, _)| name.as_str())).join(",");
    let facts = [
        ("pmix.job.size", Value::Number(size)),
        ("pmix.univ.size", Value::Number(size)),
        ("pmix.max.size", Value::Number(size)),
        ("pmix.job.napps", Value::Number(1)),
        ("pmix.appnum", Value::Number(0)),
        ("pmix.local.size", Value::Number(nodes[node].1)),
        ("pmix.nmap", text(&library.encode_map(&names))),
        ("pmix.pmap", text(&library.encode_map(&rank_map(nodes)))),
        ("pmix.tmpdir", text(dir)),
        ("pmix.nsdir", text(dir)),
    ];
    library.register(&facts, ranks.clone())?;
    let variables = library.environment(ranks.start)?;
    let address = variables.iter().find_map(|line| line.split_once(";tcp4://")?.1.parse().ok());
    address.ok_or(ServerError::NoAddress)
}

/// The calls from libpmix that wait for the launcher.
#[derive(Default)]
struct Calls {
    last: usize,
    waiting: HashMap<usize, Completion>,
}

impl Calls {
    fn add(&mut self, completion: Completion) -> usize {
        self.last += 1;
        self.waiting.insert(self.last, completion);
        self.last
    }

    fn request_for(&mut self, upcall: Upcall) -> PmixRequest {
        match upcall {
            Upcall::Connected { rank } => PmixRequest::Connected { rank },
            Upcall::Finalized { rank, completion } => {
                PmixRequest::Finalized { call: self.add(completion), rank }
            }
            Upcall::Abort { rank, exit_code } => PmixRequest::Abort { rank, exit_code },
            Upcall::Fence { ranks, data, completion } => {
                PmixRequest::Fence { call: self.add(completion), ranks, data: data.into() }
            }
            Upcall::Fetch { rank, completion } => {
                PmixRequest::Fetch { call: self.add(completion), rank }
            }
            Upcall::Exported { token, data } => {
                PmixRequest::Exported { token, data: data.map(Into::into) }
            }
        }
    }
}

struct Server {
    reader: OwnedReadHalf,
    writer: OwnedWriteHalf,
}

impl Server {
    async fn request(&mut self, request: PmixRequest) -> Result<(), LinkError> {
        link::send(&mut self.writer, &FromServer::Request(request)).await
    }

    async fn serve(&mut self, dir: &Path) -> Result<(), ServerError> {
        let offer: PmixOffer = link::receive(&mut self.reader, MAX_MESSAGE_BYTES).await?;
        self.request(PmixRequest::Started).await?;
        let library = library::load(&offer.namespace).map_err(ServerError::Missing)?;
        let created = DirBuilder::new().mode(0o700).create(dir);
        created.map_err(|error| ServerError::Directory(dir.into(), error))?;
        let dir = dir.to_string_lossy();
        let settings = [
            ("pmix.srv.nspace", text(SERVER_NAMESPACE)),
            ("pmix.srv.rank", Value::Rank(0)),
            ("pmix.hname", text(&offer.node)),
            ("pmix.srvr.tmpdir", text(&dir)),
            ("pmix.sys.tmpdir", text(&dir)),
        ];
        // libpmix's thread must never wait for this one. The queue is bounded by the calls that the
        // step's ranks can have in progress.
        let (sender, upcalls) = mpsc::unbounded_channel();
        library.start(&settings, move |upcall| drop(sender.send(upcall)))?;
        let served = self.relay(&library, upcalls, &dir).await;
        library.finish();
        served
    }

    async fn relay(
        &mut self,
        library: &Library,
        mut upcalls: mpsc::UnboundedReceiver<Upcall>,
        dir: &str,
    ) -> Result<(), ServerError> {
        let Self { reader, writer } = self;
        let PmixReply::Layout { nodes, node } = link::receive(reader, MAX_MESSAGE_BYTES).await?
        else {
            return Err(LinkError::Closed.into());
        };
        link::send(writer, &FromServer::Ready(register(library, &nodes, node, dir)?)).await?;
        let calls = RefCell::new(Calls::default());
        let ask = async {
            while let Some(upcall) = upcalls.recv().await {
                let request = calls.borrow_mut().request_for(upcall);
                link::send(writer, &FromServer::Request(request)).await?;
            }
            Ok::<(), ServerError>(())
        };
        let answer = async {
            let mut data = Vec::new();
            loop {
                match link::receive(reader, MAX_MESSAGE_BYTES).await? {
                    PmixReply::Data(piece) => data.extend_from_slice(&piece),
                    PmixReply::Done { call, is_found } => {
                        let data = is_found.then_some(std::mem::take(&mut data));
                        if let Some(completion) = calls.borrow_mut().waiting.remove(&call) {
                            completion.finish(data);
                        }
                    }
                    PmixReply::Export { token, rank } => library.export(rank, token)?,
                    PmixReply::Layout { .. } => {}
                }
            }
        };
        tokio::select! {
            ended = ask => ended,
            ended = answer => ended,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_listed_node_by_node() {
        let nodes = [("a".into(), 3), ("b".into(), 1), ("c".into(), 2)];
        assert_eq!(rank_map(&nodes), "0,1,2;3;4,5");
    }
}
