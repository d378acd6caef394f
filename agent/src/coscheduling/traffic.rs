//! Observes a job's TCP connections from outside the job, through `sock_diag(7)`.
//!
//! Reading `/proc/net/tcp` walks the kernel's whole table, so it is done only when the job's
//! sockets have changed. Each poll queries the connections by their addresses.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::libc;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use procfs::net::TcpState;
use procfs::process::{FDTarget, Process, Stat};

use super::implicit::SocketActivity;

/// The most connections polled for one job. Each costs a few microseconds per poll.
const MAX_CONNECTIONS: usize = 32;
/// After this many silent polls, a connection is queried only once in [`DORMANT_POLL_STRIDE`]
/// polls. Most connections carry only a launcher's commands.
const DORMANT_AFTER_POLLS: u32 = 200;
const DORMANT_POLL_STRIDE: u32 = 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_INFO: u16 = 2;
/// Byte offsets: of `idiag_rqueue` and of the attributes in a reply, and of `tcpi_bytes_received`
/// in `tcp_info`.
const UNREAD_OFFSET: usize = 72;
const ATTRIBUTES_OFFSET: usize = 88;
const BYTES_RECEIVED_OFFSET: usize = 128;

pub(super) struct SockDiag(OwnedFd);

/// Encodes a netlink header and an `inet_diag_req_v2` for one connection.
fn diag_request(local: SocketAddr, remote: SocketAddr) -> Vec<u8> {
    let address = |at: SocketAddr| match at.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let family = if local.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let parts: [&[u8]; 12] = [
        &72_u32.to_ne_bytes(),
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        &[family as u8, libc::IPPROTO_TCP as u8, 1 << (INET_DIAG_INFO - 1), 0],
        &u32::MAX.to_ne_bytes(),
        &local.port().to_be_bytes(),
        &remote.port().to_be_bytes(),
        &address(local),
        &address(remote),
        &[0; 4],
        &[0xff; 8],
    ];
    parts.concat()
}

fn at<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

impl SockDiag {
    pub(super) fn open() -> Option<Self> {
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let diag = SockProtocol::NetlinkSockDiag;
        socket::socket(AddressFamily::Netlink, SockType::Datagram, flags, diag).ok().map(Self)
    }

    /// Returns a connection's unread bytes, and the total that it has received.
    fn query(&self, diag_request: &[u8]) -> Option<(u32, u64)> {
        let mut answer = [0; 1024];
        socket::send(self.0.as_raw_fd(), diag_request, MsgFlags::empty()).ok()?;
        let length = socket::recv(self.0.as_raw_fd(), &mut answer, MsgFlags::empty()).ok()?;
        let answer = &answer[..length];
        let mut offset = ATTRIBUTES_OFFSET;
        (u16::from_ne_bytes(at(answer, 4)?) == SOCK_DIAG_BY_FAMILY).then_some(())?;
        while u16::from_ne_bytes(at(answer, offset + 2)?) != INET_DIAG_INFO {
            offset +=
                usize::from(u16::from_ne_bytes(at(answer, offset)?)).max(4).next_multiple_of(4);
        }
        let received = u64::from_ne_bytes(at(answer, offset + 4 + BYTES_RECEIVED_OFFSET)?);
        Some((u32::from_ne_bytes(at(answer, UNREAD_OFFSET)?), received))
    }
}

struct PolledConnection {
    diag_request: Vec<u8>,
    received_bytes: Option<u64>,
    silent_polls: u32,
}

#[derive(Default)]
pub(super) struct JobSockets {
    inodes: BTreeSet<u64>,
    connections: Vec<PolledConnection>,
}

impl JobSockets {
    pub(super) fn find(&mut self, processes: &[Stat]) {
        let open = processes.iter().filter_map(|one| Process::new(one.pid).ok()?.fd().ok());
        let inodes = open.flatten().filter_map(|file| match file.ok()?.target {
            FDTarget::Socket(inode) => Some(inode),
            _ => None,
        });
        let inodes = inodes.collect();
        if self.inodes != inodes {
            let all = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
            let own = all.filter(|it| it.state != TcpState::Listen && inodes.contains(&it.inode));
            let mut own: Vec<_> = own.map(|it| (it.local_address, it.remote_address)).collect();
            // Prefer connections to other hosts. The rest are kept too, since a local cluster has
            // no others.
            own.sort_by_key(|(local, remote)| local.ip() == remote.ip());
            own.truncate(MAX_CONNECTIONS);
            let watch = |(local, remote)| PolledConnection {
                diag_request: diag_request(local, remote),
                received_bytes: None,
                silent_polls: 0,
            };
            self.connections = own.into_iter().map(watch).collect();
            self.inodes = inodes;
        }
    }

    pub(super) fn read(&mut self, probe: Option<&SockDiag>) -> SocketActivity {
        let mut activity = SocketActivity::default();
        for PolledConnection { diag_request, received_bytes, silent_polls } in &mut self.connections
        {
            *silent_polls = silent_polls.wrapping_add(1);
            let is_due = *silent_polls < DORMANT_AFTER_POLLS
                || silent_polls.is_multiple_of(DORMANT_POLL_STRIDE);
            let Some((unread, received)) =
                probe.filter(|_| is_due).and_then(|it| it.query(diag_request))
            else {
                continue;
            };
            activity.has_unread |= unread > 0;
            if received_bytes.replace(received).is_some_and(|before| before != received) {
                activity.has_received = true;
                *silent_polls = 0;
            }
        }
        activity
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_message_shows_as_received_once_and_as_unread_until_it_is_read() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut sender = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut receiver = listener.accept().unwrap().0;
        let probe = SockDiag::open();
        let mut sockets = JobSockets::default();
        sockets.find(&[Process::myself().unwrap().stat().unwrap()]);
        let mut look =
            || Some(sockets.read(probe.as_ref())).map(|it| (it.has_received, it.has_unread));
        look();
        sender.write_all(b"ping").unwrap();
        receiver.peek(&mut [0]).unwrap();
        assert_eq!([look(), look()], [Some((true, true)), Some((false, true))]);
        receiver.read_exact(&mut [0; 4]).unwrap();
        assert_eq!(look(), Some((false, false)));

        for _ in 0..DORMANT_AFTER_POLLS {
            look();
        }
        sender.write_all(b"ping").unwrap();
        receiver.peek(&mut [0]).unwrap();
        let polls = (1..=DORMANT_POLL_STRIDE).find(|_| look() == Some((true, true)));
        assert!(polls > Some(1), "a dormant connection is asked less often: {polls:?}");
        assert_eq!(look(), Some((false, true)), "a message wakes it");
    }

    #[test]
    fn up_to_32_connections_are_watched() {
        use std::process::{Command, Stdio};

        // A child process holds the connections, so that they do not crowd out those of other
        // tests.
        let watched = |count| {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let port = listener.local_addr().unwrap().port();
            let script = format!(
                "for n in $(seq {count}); do exec {{fd}}<>/dev/tcp/127.0.0.1/{port}; done; echo; read"
            );
            let mut job = Command::new("bash")
                .args(["-c", &script])
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            job.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            let mut sockets = JobSockets::default();
            sockets.find(&[Process::new(job.id() as i32).unwrap().stat().unwrap()]);
            job.wait().unwrap();
            sockets.connections.len()
        };
        assert_eq!([31, 32, 33].map(watched), [31, 32, 32]);
    }
}
