//! The launcher's part in PMIx: it joins the nodes' fences, routes requests for a remote rank's
//! data, and knows which ranks are inside MPI. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use bytes::Bytes;

use super::messages::{PmixReply, PmixRequest};

/// The most data that unfinished fences may hold.
const MAX_FENCE_BYTES: usize = 256 << 20;
const PIECE_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq)]
pub(in crate::step) enum PmixOutcome {
    /// Messages to send, each with the index of the node that it is for.
    Replies(Vec<(usize, PmixReply)>),
    Abort {
        rank: u32,
        exit_code: i32,
    },
    Failed(String),
}

/// The calls of the nodes that have reached the fences of one set of ranks. A node may run ahead of
/// the others by several fences, which finish in order.
type Arrivals = BTreeMap<usize, VecDeque<(usize, Bytes)>>;

pub(in crate::step) struct PmixExchange {
    nodes: Vec<(String, u32)>,
    /// For each node, the rank after its last.
    ends: Vec<u32>,
    /// For each node whose server has not started, the messages that wait for it.
    postponed: Vec<Option<Vec<PmixReply>>>,
    /// The unfinished fences, by their sorted ranks. The key for all ranks is empty.
    fences: HashMap<Vec<u32>, Arrivals>,
    fence_bytes: usize,
    /// The ranks that have ever connected.
    joined: BTreeSet<u32>,
    /// The ranks that have connected but not yet finalized.
    active: BTreeSet<u32>,
}

/// The messages that finish a call. `None` says that the data does not exist.
fn answer(node: usize, call: usize, data: Option<Bytes>) -> Vec<(usize, PmixReply)> {
    let done = PmixReply::Done { call, is_found: data.is_some() };
    let data = data.unwrap_or_default();
    let pieces = data.chunks(PIECE_BYTES).map(|piece| PmixReply::Data(data.slice_ref(piece)));
    pieces.chain([done]).map(|reply| (node, reply)).collect()
}

impl PmixExchange {
    /// Ranks are numbered node by node, and `nodes` has each node's name and count.
    pub(in crate::step) fn new(nodes: Vec<(String, u32)>) -> Self {
        let ends = nodes.iter().scan(0, |end, (_, count)| {
            *end += count;
            Some(*end)
        });
        Self {
            ends: ends.collect(),
            postponed: vec![Some(Vec::new()); nodes.len()],
            nodes,
            fences: HashMap::new(),
            fence_bytes: 0,
            joined: BTreeSet::new(),
            active: BTreeSet::new(),
        }
    }

    pub(in crate::step) fn is_active(&self, rank: u32) -> bool {
        self.active.contains(&rank)
    }

    /// Whether other ranks would wait forever for this one, if it has exited. libpmix reports a
    /// fence only once all of a node's members are in it, so the others can be waiting for a rank
    /// that never joined although no fence has been reported.
    pub(in crate::step) fn is_waiting_for(&self, rank: u32) -> bool {
        let is_missed = !self.active.is_empty() && !self.joined.contains(&rank);
        is_missed
            || self
                .fences
                .keys()
                .any(|ranks| ranks.is_empty() || ranks.binary_search(&rank).is_ok())
    }

    fn node_of(&self, rank: u32) -> Option<usize> {
        Some(self.ends.partition_point(|&end| end <= rank)).filter(|&node| node < self.ends.len())
    }

    pub(in crate::step) fn handle_request(
        &mut self,
        node: usize,
        request: PmixRequest,
    ) -> PmixOutcome {
        PmixOutcome::Replies(match request {
            PmixRequest::Started => {
                let layout = PmixReply::Layout { nodes: self.nodes.clone(), node };
                let postponed = self.postponed[node].take().unwrap_or_default();
                [layout].into_iter().chain(postponed).map(|reply| (node, reply)).collect()
            }
            PmixRequest::Failed(reason) => return PmixOutcome::Failed(reason),
            PmixRequest::Connected { rank } => {
                self.joined.insert(rank);
                self.active.insert(rank);
                Vec::new()
            }
            PmixRequest::Finalized { call, rank } => {
                self.active.remove(&rank);
                answer(node, call, Some(Bytes::new()))
            }
            PmixRequest::Abort { rank, exit_code } => {
                return PmixOutcome::Abort { rank, exit_code };
            }
            PmixRequest::Fence { call, ranks, data } => {
                self.fence_bytes += data.len();
                if self.fence_bytes > MAX_FENCE_BYTES {
                    let limit = MAX_FENCE_BYTES >> 20;
                    return PmixOutcome::Failed(format!("the ranks' data is over {limit} MiB"));
                }
                self.join_fence(node, call, ranks, data)
            }
            PmixRequest::Fetch { call, rank } => self.fetch(node, call, rank),
            PmixRequest::Exported { token, data } => {
                answer(token % self.nodes.len(), token / self.nodes.len(), data)
            }
        })
    }

    fn join_fence(
        &mut self,
        node: usize,
        call: usize,
        mut ranks: Vec<u32>,
        data: Bytes,
    ) -> Vec<(usize, PmixReply)> {
        ranks.sort_unstable();
        ranks.dedup();
        let members: BTreeSet<usize> =
            ranks.iter().filter_map(|&rank| self.node_of(rank)).collect();
        let expected = if ranks.is_empty() { self.nodes.len() } else { members.len() };
        let mut arrivals = self.fences.remove(&ranks).unwrap_or_default();
        arrivals.entry(node).or_default().push_back((call, data));
        let mut calls = Vec::new();
        let mut joined = Vec::new();
        if arrivals.len() >= expected {
            arrivals.retain(|&node, queue| {
                if let Some((call, data)) = queue.pop_front() {
                    calls.push((node, call));
                    joined.extend_from_slice(&data);
                }
                !queue.is_empty()
            });
        }
        if !arrivals.is_empty() {
            self.fences.insert(ranks, arrivals);
        }
        self.fence_bytes -= joined.len();
        let joined = Bytes::from(joined);
        calls
            .into_iter()
            .flat_map(|(node, call)| answer(node, call, Some(joined.clone())))
            .collect()
    }

    fn fetch(&mut self, node: usize, call: usize, rank: u32) -> Vec<(usize, PmixReply)> {
        let Some(owner) = self.node_of(rank) else { return answer(node, call, None) };
        // The token names the caller, so that nothing needs to be remembered until the answer.
        let token = call.wrapping_mul(self.nodes.len()).wrapping_add(node);
        let export = PmixReply::Export { token, rank };
        match &mut self.postponed[owner] {
            Some(postponed) => {
                postponed.push(export);
                Vec::new()
            }
            None => vec![(owner, export)],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Ranks 0 and 1 are on the first node, rank 2 on the second, and rank 3 on the third.
    fn exchange() -> PmixExchange {
        PmixExchange::new(vec![("a".into(), 2), ("b".into(), 1), ("c".into(), 1)])
    }

    fn fence(call: usize, ranks: &[u32], data: impl Into<Bytes>) -> PmixRequest {
        PmixRequest::Fence { call, ranks: ranks.into(), data: data.into() }
    }

    fn replies(outcome: PmixOutcome) -> Vec<(usize, PmixReply)> {
        let PmixOutcome::Replies(replies) = outcome else { panic!("{outcome:?}") };
        replies
    }

    /// Describes each finished call as `NODE.CALL=DATA`.
    fn finished(outcome: PmixOutcome) -> Vec<String> {
        let mut data = String::new();
        let calls = replies(outcome).into_iter().filter_map(|(node, reply)| match reply {
            PmixReply::Data(piece) => {
                data += std::str::from_utf8(&piece).unwrap();
                None
            }
            PmixReply::Done { call, is_found: true } => {
                Some(format!("{node}.{call}={}", std::mem::take(&mut data)))
            }
            other => Some(format!("{node}: {other:?}")),
        });
        calls.collect()
    }

    #[test]
    fn fences_finish_in_order_once_the_nodes_of_their_ranks_have_arrived() {
        let mut exchange = exchange();
        let mut say = |node, request| finished(exchange.handle_request(node, request));
        assert!(say(2, fence(7, &[], "C")).is_empty());
        assert!(say(2, fence(8, &[], "c")).is_empty());
        assert!(say(0, fence(1, &[], "A")).is_empty());
        assert!(say(0, fence(2, &[2, 1], "x")).is_empty());
        assert_eq!(say(1, fence(3, &[1, 2], "y")), ["0.2=xy", "1.3=xy"]);
        assert_eq!(say(1, fence(4, &[], "B")), ["0.1=ABC", "1.4=ABC", "2.7=ABC"]);
        assert!(say(1, fence(5, &[], "b")).is_empty());
        assert_eq!(say(0, fence(6, &[], "")), ["0.6=bc", "1.5=bc", "2.8=bc"]);
        assert!(exchange.fences.is_empty() && exchange.fence_bytes == 0);
    }

    #[test]
    fn a_remote_ranks_data_is_fetched_once_its_server_has_started() {
        let mut exchange = exchange();
        let mut say = |node, request| exchange.handle_request(node, request);
        assert!(replies(say(1, PmixRequest::Fetch { call: 9, rank: 3 })).is_empty());
        let started = replies(say(2, PmixRequest::Started));
        let [(2, PmixReply::Layout { node: 2, .. }), (2, PmixReply::Export { token, rank: 3 })] =
            started[..]
        else {
            panic!("{started:?}")
        };
        let data = Some("address".into());
        assert_eq!(finished(say(2, PmixRequest::Exported { token, data })), ["1.9=address"]);
        assert_eq!(replies(say(0, PmixRequest::Fetch { call: 1, rank: 3 }))[0].0, 2);
        assert_eq!(
            replies(say(0, PmixRequest::Fetch { call: 2, rank: 4 })),
            [(0, PmixReply::Done { call: 2, is_found: false })]
        );
    }

    #[test]
    fn a_rank_is_waited_for_if_it_never_joined_or_is_missing_from_its_fence() {
        let mut exchange = exchange();
        let waited = |exchange: &PmixExchange| [1, 2, 3].map(|rank| exchange.is_waiting_for(rank));
        assert_eq!(waited(&exchange), [false; 3]);
        for (node, rank) in [(0, 0), (0, 1), (1, 2)] {
            exchange.handle_request(node, PmixRequest::Connected { rank });
        }
        exchange.handle_request(1, PmixRequest::Finalized { call: 1, rank: 2 });
        assert!(exchange.is_active(1) && !exchange.is_active(2));
        assert_eq!(waited(&exchange), [false, false, true]);
        exchange.handle_request(0, fence(1, &[0, 2], ""));
        assert_eq!(waited(&exchange), [false, true, true]);
    }

    #[test]
    fn fences_hold_up_to_256_mib_and_are_answered_in_pieces() {
        let mut exchange = exchange();
        let large = exchange.handle_request(1, fence(1, &[2], vec![0; PIECE_BYTES + 1]));
        assert_eq!(replies(large).len(), 3);
        let piece = Bytes::from(vec![0; PIECE_BYTES]);
        for call in 0..256 {
            assert!(
                replies(exchange.handle_request(0, fence(call, &[], piece.clone()))).is_empty()
            );
        }
        assert!(matches!(exchange.handle_request(0, fence(256, &[], "x")), PmixOutcome::Failed(_)));
    }
}
