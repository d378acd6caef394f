//! Runs PromQL over the whole cluster's history. The language itself is in `anthill_promql`.
//!
//! - `answers` answers each question of the HTTP API from a `source`.
//! - The source reads the series that agents have `sampled`, and joins their blocks into `samples`.
//!   It works out those of the `queue` from the job index, at the query's `steps`.
//! - `precision` says when overviews or rollups make an answer inexact.
//! - `timeline` gives the cluster's load over time, and `totals` precomputes its sums over nodes.

mod answers;
mod precision;
mod queue;
pub(crate) mod sampled;
mod samples;
mod source;
mod steps;
mod timeline;
mod totals;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anthill_formats::prometheus::figures::Figures;
use anthill_promql::Error;
use anthill_protocol::Name;
use anthill_protocol::api::promql::{PromqlError, PromqlOutcome, PromqlRequest};
use anthill_protocol::api::search::Viewer;
use anthill_protocol::units::format_duration;
use anthill_transport::blocking::run_blocking;
use jiff::Timestamp;
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::query::QueryEngine;
use crate::storage::availability::NodeStatus;
use crate::storage::store::Store;
use source::ClusterSource;
use totals::Totals;

/// The longest that a query may take, including the time that it waits for other queries.
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// How many queries a collector evaluates at once. This bounds their memory in all.
const MAX_RUNNING_QUERIES: usize = 4;

/// What a node offers to jobs.
#[derive(Clone, Copy)]
pub struct NodeOffer {
    pub cpus: u32,
    pub gpus: u32,
    pub memory_bytes: u64,
    /// When the node joined, in Unix milliseconds, or zero if that is not known.
    pub joined_ms: i64,
}

impl NodeOffer {
    pub(crate) fn status(&self) -> NodeStatus {
        let Self { cpus, gpus, memory_bytes, .. } = *self;
        NodeStatus { cpus, gpus, memory_bytes, is_down: false }
    }
}

/// What a query needs to know that only the scheduler does.
#[derive(Default)]
pub struct ClusterFacts {
    pub nodes: BTreeMap<Name, NodeOffer>,
    pub partitions: Vec<String>,
    /// Whose jobs the caller may see, or `None` if that is everyone's.
    pub viewer: Option<Viewer>,
}

/// Evaluates PromQL, and builds the cluster's timeline with it.
pub struct PromqlEngine {
    store: Arc<Store>,
    queries: Arc<QueryEngine>,
    turns: Arc<Semaphore>,
    totals: Totals,
}

/// Tells a query that is running on another thread that its caller has stopped waiting.
struct AbandonOnDrop(Arc<AtomicBool>);

impl Drop for AbandonOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl PromqlEngine {
    pub(crate) fn new(store: Arc<Store>, queries: Arc<QueryEngine>) -> Self {
        let totals = Totals::new(store.dir.join("cluster-totals"));
        Self { store, queries, turns: Semaphore::new(MAX_RUNNING_QUERIES).into(), totals }
    }

    /// Answers a request. `figures` gives the series that have no history, and is awaited only if
    /// the request needs them.
    pub async fn answer(
        self: &Arc<Self>,
        request: PromqlRequest,
        cluster: ClusterFacts,
        figures: impl Future<Output = Figures>,
    ) -> PromqlOutcome {
        let time_limit =
            request.timeout_ms.map_or(TIME_LIMIT, Duration::from_millis).min(TIME_LIMIT);
        self.run(request, cluster.into(), figures, time_limit, true).await
    }

    async fn run(
        self: &Arc<Self>,
        PromqlRequest { question, limit, .. }: PromqlRequest,
        cluster: Arc<ClusterFacts>,
        figures: impl Future<Output = Figures>,
        time_limit: Duration,
        is_cached: bool,
    ) -> PromqlOutcome {
        let caller = AbandonOnDrop(Arc::default());
        let (ask, mut asked) = mpsc::channel::<oneshot::Sender<Figures>>(1);
        let source = ClusterSource {
            engine: self.clone(),
            cluster,
            runtime: Handle::current(),
            now_ms: Timestamp::now().as_millisecond(),
            deadline: Instant::now() + time_limit,
            is_abandoned: caller.0.clone(),
            is_cached,
            fetch_figures: Box::new(move || {
                let (reply, replied) = oneshot::channel();
                let _ = ask.try_send(reply);
                replied.blocking_recv().unwrap_or_default()
            }),
            figures: Default::default(),
            warnings: Default::default(),
            stalled_peers: Default::default(),
        };
        let evaluation = async {
            let turn = self.turns.clone().acquire_owned().await;
            run_blocking(move || {
                let _held_until_the_work_ends = turn;
                source.answer(question, limit)
            })
            .await
        };
        let supply_figures = async {
            if let Some(reply) = asked.recv().await {
                let _ = reply.send(figures.await);
            }
            std::future::pending().await
        };
        let answer = tokio::select! {
            answer = evaluation => answer,
            never = supply_figures => never,
            () = tokio::time::sleep(time_limit) => Err(Error::Timeout),
        };
        answer.map_err(|error| match error {
            Error::Invalid(why) => PromqlError::BadData(why),
            Error::Execution(why) => PromqlError::Execution(why),
            Error::Source(why) => PromqlError::Unavailable(why),
            Error::Timeout => PromqlError::Timeout(format!(
                "query timed out after {}; select fewer series or use a longer step",
                format_duration(time_limit.as_secs_f64())
            )),
        })
    }
}
