//! A simulated UDP network, which can delay, reorder, lose and block packets.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};

/// The most packets queued for a host, like the kernel's receive buffer for a frozen process.
const INBOX_PACKETS: usize = 200;

pub(crate) fn address(host: usize) -> SocketAddr {
    ([10, 0, 0, host as u8 + 1], 7070).into()
}

fn host(address: SocketAddr) -> usize {
    (0..255).find(|&host| self::address(host) == address).unwrap()
}

#[derive(Debug, Default)]
struct Inbox {
    packets: VecDeque<(usize, Vec<u8>)>,
    reader: Option<Waker>,
}

#[derive(Debug)]
pub(crate) struct Network {
    /// The blocked (from, to) pairs of hosts. Each blocks one direction only.
    pub(crate) blocked: BTreeSet<(usize, usize)>,
    pub(crate) loss: f64,
    pub(crate) longest_delay_ms: u64,
    pub(crate) sent: u64,
    now_ms: u64,
    random: fastrand::Rng,
    /// Keyed by arrival time, and then by sequence number.
    in_flight: BTreeMap<(u64, u64), (usize, usize, Vec<u8>)>,
    inboxes: BTreeMap<usize, Inbox>,
}

impl Network {
    pub(crate) fn new(seed: u64) -> Self {
        let (blocked, in_flight, inboxes) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self {
            blocked,
            loss: 0.0,
            longest_delay_ms: 0,
            sent: 0,
            now_ms: 0,
            random,
            in_flight,
            inboxes,
        }
    }

    pub(crate) fn heal(&mut self) {
        (self.blocked, self.loss, self.longest_delay_ms) = Default::default();
    }

    pub(crate) fn unplug(&mut self, host: usize) {
        self.inboxes.remove(&host);
    }

    pub(crate) fn deliver(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        while let Some(packet) =
            self.in_flight.first_entry().filter(|packet| packet.key().0 <= now_ms)
        {
            let (from, to, bytes) = packet.remove();
            if let Some(inbox) =
                self.inboxes.get_mut(&to).filter(|inbox| inbox.packets.len() < INBOX_PACKETS)
            {
                inbox.packets.push_back((from, bytes));
                inbox.reader.take().into_iter().for_each(Waker::wake);
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct SimSocket(usize, Arc<Mutex<Network>>);

impl SimSocket {
    pub(crate) fn plug_in(host: usize, network: &Arc<Mutex<Network>>) -> Arc<Self> {
        network.lock().inboxes.insert(host, Inbox::default());
        Arc::new(Self(host, network.clone()))
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl AsyncUdpSocket for SimSocket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    fn try_send(&self, packet: &Transmit) -> io::Result<()> {
        let network = &mut *self.1.lock();
        let to = host(packet.destination);
        network.sent += 1;
        if !network.blocked.contains(&(self.0, to)) && network.random.f64() >= network.loss {
            let due = network.now_ms + network.random.u64(..=network.longest_delay_ms);
            network.in_flight.insert((due, network.sent), (self.0, to, packet.contents.into()));
        }
        Ok(())
    }

    fn poll_recv(
        &self,
        context: &mut Context,
        buffers: &mut [IoSliceMut],
        metas: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let mut network = self.1.lock();
        let inbox = network.inboxes.entry(self.0).or_default();
        let Some((from, bytes)) = inbox.packets.pop_front() else {
            inbox.reader = Some(context.waker().clone());
            return Poll::Pending;
        };
        buffers[0][..bytes.len()].copy_from_slice(&bytes);
        metas[0] = RecvMeta {
            addr: address(from),
            len: bytes.len(),
            stride: bytes.len(),
            ecn: None,
            dst_ip: None,
        };
        Poll::Ready(Ok(1))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(address(self.0))
    }
}
