//! The samples queued in memory for each remote write receiver, and how far each node's samples
//! have been sent.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::{Name, RandomId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::latest::Keys;

pub(crate) const DEFAULT_INTERVAL_SECONDS: i64 = 10;
/// The most values in a queue. Each takes 16 bytes.
pub(crate) const MAX_QUEUED_VALUES: usize = 8_000_000;
/// A node's samples are sent only once they have arrived in order for this long. An agent that has
/// just connected sends its backlog alongside its live samples, and its previous collector may
/// still be sending.
pub(crate) const SETTLE_TIME: Duration = Duration::from_secs(3);
/// A live sample this far before its node's cursor shows that the node's clock was set back.
pub(crate) const CLOCK_STEP_SECONDS: i64 = 60;

pub(crate) struct Sample {
    pub(crate) second: i64,
    pub(crate) keys: Keys,
    pub(crate) values: Vec<Option<i64>>,
}

/// How a sample reached the collector.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) second: i64,
    /// False if the sample is part of an agent's backlog.
    pub(crate) is_live: bool,
    /// Whether the sample can be read from history later.
    pub(crate) is_stored: bool,
}

/// How far a node's samples have been sent. Of two collectors' cursors, the greater wins.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Cursor {
    /// How many times the node's clock has been set back.
    clock_steps: u32,
    pub(crate) second: i64,
    /// Whether stale markers have been sent after the sample at `second`.
    pub(crate) is_stale: bool,
}

/// A queue's id, and the number of changes that it has made to its cursors.
pub(crate) type CursorVersion = (RandomId, u64);
pub(crate) type CursorChanges = (CursorVersion, Vec<(Name, Cursor)>);

/// One step of a node's series. Series that are only in `previous` get a stale marker.
#[derive(Clone)]
pub(crate) struct Update {
    pub(crate) node: Name,
    pub(crate) previous: Option<Arc<Sample>>,
    /// The sample to send, or `None` for a node that has gone silent.
    pub(crate) sample: Option<Arc<Sample>>,
    pub(crate) timestamp_ms: i64,
    /// The node's cursor after this update is sent.
    pub(crate) cursor: Cursor,
}

/// A node's cursor, with the samples around it that are in memory.
pub(crate) struct NodeProgress {
    pub(crate) cursor: Cursor,
    /// The sample at the cursor, if it is in memory and its series are not stale.
    pub(crate) previous: Option<Arc<Sample>>,
    /// The oldest queued samples, up to the first gap.
    pub(crate) queued: Vec<Arc<Sample>>,
}

struct NodeQueue {
    samples: BTreeMap<i64, Arc<Sample>>,
    last_sent: Option<Arc<Sample>>,
    newest_second: i64,
    received_at: Instant,
    in_order_since: Instant,
}

impl NodeQueue {
    fn new(now: Instant) -> Self {
        Self {
            samples: BTreeMap::new(),
            last_sent: None,
            newest_second: i64::MIN,
            received_at: now,
            in_order_since: now,
        }
    }
}

pub(crate) struct Queue {
    pub(crate) interval_seconds: i64,
    nodes: HashMap<Name, NodeQueue>,
    /// Each node's cursor, with the change count at which this queue last changed it.
    cursors: BTreeMap<Name, (Cursor, u64)>,
    version: CursorVersion,
    values: usize,
    pub(crate) sent: u64,
    pub(crate) lost: u64,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            interval_seconds: DEFAULT_INTERVAL_SECONDS,
            nodes: HashMap::new(),
            cursors: BTreeMap::new(),
            version: (RandomId::generate(), 0),
            values: 0,
            sent: 0,
            lost: 0,
        }
    }
}

impl Queue {
    pub(crate) fn offer(
        &mut self,
        node: &Name,
        Arrival { second, is_live, is_stored }: Arrival,
        now: Instant,
        sample: impl FnOnce() -> Arc<Sample>,
    ) {
        if let Some(cursor) = self.cursor(node)
            && is_live
            && second < cursor.second.saturating_sub(CLOCK_STEP_SECONDS)
        {
            let clock_steps = cursor.clock_steps + 1;
            self.advance(node, Cursor { clock_steps, second: second - 1, is_stale: true });
            self.drop_through(node, i64::MAX);
            self.nodes.remove(node);
        }
        let is_sent = self.cursor(node).is_some_and(|cursor| second <= cursor.second);
        let queue = self.nodes.entry(node.clone()).or_insert_with(|| NodeQueue::new(now));
        if second <= queue.newest_second || now > queue.received_at + SETTLE_TIME {
            queue.in_order_since = now;
        }
        queue.received_at = now;
        queue.newest_second = if is_live { second } else { queue.newest_second.max(second) };
        if second % self.interval_seconds != 0 || is_sent || queue.samples.contains_key(&second) {
            return;
        }
        if self.values >= MAX_QUEUED_VALUES {
            self.lost += u64::from(!is_stored);
            return;
        }
        let sample = sample();
        self.values += sample.values.len();
        queue.samples.insert(second, sample);
    }

    pub(crate) fn waiting(&self) -> usize {
        self.nodes.values().map(|queue| queue.samples.len()).sum()
    }

    /// Drops the node's queued samples up to and including `second`.
    pub(crate) fn drop_through(&mut self, node: &Name, second: i64) {
        if let Some(queue) = self.nodes.get_mut(node) {
            for (_, sample) in queue.samples.extract_if(..=second, |_, _| true) {
                self.values -= sample.values.len();
            }
        }
    }

    fn cursor(&self, node: &Name) -> Option<Cursor> {
        self.cursors.get(node).map(|(cursor, _)| *cursor)
    }

    fn advance(&mut self, node: &Name, cursor: Cursor) {
        if self.cursor(node) < Some(cursor) {
            self.version.1 += 1;
            self.cursors.insert(node.clone(), (cursor, self.version.1));
        }
    }

    pub(crate) fn version(&self) -> CursorVersion {
        self.version
    }

    /// The cursors that this queue has changed since `since`, or all of them if that version
    /// belongs to another queue.
    pub(crate) fn cursors_since(&self, since: Option<CursorVersion>) -> CursorChanges {
        let since = since.filter(|(queue, _)| *queue == self.version.0).map(|(_, count)| count);
        let changed = self.cursors.iter().filter(|(_, (_, count))| Some(*count) > since);
        (self.version, changed.map(|(node, (cursor, _))| (node.clone(), *cursor)).collect())
    }

    /// Merges cursors from a peer or from the file.
    pub(crate) fn merge_cursors(&mut self, cursors: Vec<(Name, Cursor)>) {
        for (node, theirs) in cursors {
            let (ours, _) = self.cursors.entry(node).or_insert((theirs, 0));
            *ours = theirs.max(*ours);
        }
    }

    /// Gives each new node a cursor just before its oldest sample, forgets nodes that have left the
    /// cluster, and returns the rest.
    pub(crate) fn update_nodes(&mut self, is_enrolled: impl Fn(&Name) -> bool) -> Vec<Name> {
        let new = self.nodes.iter().filter(|(node, _)| !self.cursors.contains_key(*node));
        let new =
            new.filter_map(|(node, queue)| Some((node.clone(), *queue.samples.keys().next()?)));
        for (node, oldest) in Vec::from_iter(new) {
            self.advance(&node, Cursor { second: oldest - 1, ..Cursor::default() });
        }
        self.cursors.retain(|node, (cursor, _)| {
            let has_samples = self.nodes.get(node).is_some_and(|queue| !queue.samples.is_empty());
            let is_kept = !cursor.is_stale || has_samples || is_enrolled(node);
            if !is_kept {
                self.nodes.remove(node);
            }
            is_kept
        });
        self.cursors.keys().cloned().collect()
    }

    /// The first second after `second` whose sample the receiver wants.
    pub(crate) fn next_due(&self, second: i64) -> i64 {
        (second.div_euclid(self.interval_seconds) + 1) * self.interval_seconds
    }

    /// Returns what can be sent for a node, or `None` while it must wait; see [`SETTLE_TIME`].
    pub(crate) fn progress(
        &mut self,
        node: &Name,
        now: Instant,
        max_values: usize,
    ) -> Option<NodeProgress> {
        let cursor = self.cursor(node)?;
        self.drop_through(node, cursor.second);
        let mut progress = NodeProgress { cursor, previous: None, queued: Vec::new() };
        let Some(queue) = self.nodes.get(node) else { return Some(progress) };
        if now < queue.in_order_since + SETTLE_TIME {
            return None;
        }
        let last_sent = queue.last_sent.clone();
        progress.previous =
            last_sent.filter(|last| last.second == cursor.second && !cursor.is_stale);
        let mut values = 0;
        for sample in queue.samples.values() {
            let last = progress.queued.last();
            if values >= max_values
                || last.is_some_and(|last| self.next_due(last.second) != sample.second)
            {
                break;
            }
            values += sample.values.len();
            progress.queued.push(sample.clone());
        }
        Some(progress)
    }

    /// Advances past updates that the receiver has accepted, or has rejected permanently.
    pub(crate) fn finish(&mut self, updates: &[Update], were_accepted: bool, now: Instant) {
        for Update { node, sample, cursor, .. } in updates {
            self.advance(node, *cursor);
            self.drop_through(node, cursor.second);
            let queue = self.nodes.entry(node.clone()).or_insert_with(|| NodeQueue::new(now));
            queue.last_sent = sample.clone();
            let count = if were_accepted { &mut self.sent } else { &mut self.lost };
            *count += u64::from(sample.is_some());
        }
    }
}

impl NodeProgress {
    /// The updates for `samples`, which must follow the cursor in order.
    pub(crate) fn updates(mut self, node: &Name, samples: Vec<Arc<Sample>>) -> Vec<Update> {
        let update = |sample: Arc<Sample>| Update {
            node: node.clone(),
            timestamp_ms: sample.second.saturating_mul(1000),
            cursor: Cursor { second: sample.second, is_stale: false, ..self.cursor },
            previous: self.previous.replace(sample.clone()),
            sample: Some(sample),
        };
        samples.into_iter().map(update).collect()
    }

    /// Ends all of a silent node's series. The markers are timestamped just before the next sample
    /// that is due, so the node's backlog can still follow them in order.
    pub(crate) fn stale_markers(self, node: &Name, next_due: i64) -> Update {
        Update {
            node: node.clone(),
            previous: self.previous,
            sample: None,
            timestamp_ms: next_due.saturating_mul(1000) - 1,
            cursor: Cursor { is_stale: true, ..self.cursor },
        }
    }
}

/// Each receiver's queue, by the receiver's name.
#[derive(Default)]
pub(crate) struct RemoteWriteQueues(pub(crate) Mutex<BTreeMap<String, Arc<Mutex<Queue>>>>);

impl RemoteWriteQueues {
    /// Offers a node's sample to every receiver. `sample` is called only if some receiver wants
    /// this second.
    pub(crate) fn offer(&self, node: &Name, arrival: Arrival, sample: impl FnOnce() -> Sample) {
        let shared = LazyCell::new(|| Arc::new(sample()));
        for queue in self.0.lock().values() {
            queue.lock().offer(node, arrival, Instant::now(), || Arc::clone(&shared));
        }
    }

    /// A receiver's cursors that have changed since a version, or `None` if this collector has no
    /// such receiver.
    pub(crate) fn cursors(
        &self,
        receiver: &str,
        since: Option<CursorVersion>,
    ) -> Option<CursorChanges> {
        Some(self.0.lock().get(receiver)?.lock().cursors_since(since))
    }
}
