//! Usage statistics, computed in one pass over those jobs in the index that ran in a period.
//!
//! A `report` divides each job into `pieces`, and adds those to each `table`, in the rows that
//! `keys` assigns. `hotspots` totals the same pieces by function and library, `job_sizes` by the
//! size of their jobs, and `utilization` for the whole cluster.
//!
//! A job that crosses the edge of a period is split according to its usage `curves`, which
//! `splitting` finds. Where no supervisor measured a job's end, `unmeasured` fills in its usage
//! from samples. `lost_end` then corrects the end itself.

mod calendar;
mod capacity;
mod curves;
mod hotspots;
mod job_sizes;
mod keys;
mod lost_end;
mod pieces;
mod report;
mod splitting;
mod sum;
mod table;
mod top_list;
mod unmeasured;
mod utilization;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_protocol::api::search::Viewer;
use anthill_protocol::api::usage::{UsageQuery, UsageReport};
use anthill_protocol::job::Usage;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name, User, units};
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::profile::Profiles;
use crate::query::QueryEngine;
use crate::records::Records;
use crate::replication::Replicas;
use crate::storage::assessment_index::FindingFilter;
use crate::storage::job_index::{IndexedJob, IndexedJobs, Symbol};
use crate::storage::run_spans::RunSpan;
use crate::storage::store::Store;
use calendar::Calendar;
use splitting::{Crossing, EdgeCache, SampledCurves};

/// The current state that a report needs, which only the queue and the nodes know.
#[derive(Clone, Default)]
pub struct LiveUsage {
    /// The CPUs that each node offers.
    pub nodes: BTreeMap<Name, u64>,
    /// When each node joined the cluster, where that is known.
    pub joined_at: BTreeMap<Name, Timestamp>,
    /// The nodes of each partition.
    pub partitions: BTreeMap<String, Vec<Name>>,
    /// Each running job, with its usage so far on the nodes that reported it.
    pub running: HashMap<JobId, Vec<(Name, Usage)>>,
}

/// What stays the same between the search for missing curves and the pass that uses them.
struct PassInput {
    query: UsageQuery,
    live: LiveUsage,
    /// When all the jobs ran, which is the default period.
    history: RunSpan,
    now: Timestamp,
}

struct UsagePass<'a> {
    index: &'a IndexedJobs,
    query: &'a UsageQuery,
    live: &'a LiveUsage,
    /// The nodes that the cluster has today.
    nodes: FxHashSet<Symbol>,
    /// What each running job has used on each node that reported it.
    usage_so_far: FxHashMap<(JobId, Symbol), Usage>,
    calendar: Calendar,
    /// The span from the cluster's first job until now. The cluster is counted as having no
    /// capacity outside this span.
    lifetime_ms: (i64, i64),
    zone: String,
    /// The user, account and partition filters. The inner `None` means that no job has had that
    /// name.
    wanted: [Option<Option<Symbol>>; 3],
    finding: FindingFilter,
}

/// Computes usage reports, and prepares in the background what they need.
pub struct UsageReporter {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) records: Arc<Records>,
    pub(crate) queries: Arc<QueryEngine>,
    pub(crate) profiles: Arc<Profiles>,
    pub(crate) edge_cache: EdgeCache,
    /// Whether the unmeasured jobs from before this process started have been found. The lock is
    /// also held while unmeasured jobs are filled in.
    pub(crate) has_scanned: tokio::sync::Mutex<bool>,
}

impl UsageReporter {
    pub async fn report(
        &self,
        query: UsageQuery,
        live: LiveUsage,
    ) -> Result<UsageReport, ApiError> {
        // If the disk is full, the report does without the newest filled-in figures.
        let _ = self.fill_in_unmeasured().await;
        self.report_at(query, live, Timestamp::now()).await
    }

    pub(crate) async fn report_at(
        &self,
        query: UsageQuery,
        live: LiveUsage,
        now: Timestamp,
    ) -> Result<UsageReport, ApiError> {
        self.with_curves(query, live, now, |pass, sampled| pass.report(sampled)).await
    }

    /// Finds the curves that the query needs, and then does `work` with them.
    async fn with_curves<T: Send + 'static>(
        &self,
        query: UsageQuery,
        live: LiveUsage,
        now: Timestamp,
        work: impl FnOnce(&UsagePass, &SampledCurves) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let span = self
            .store
            .blocking(|store| store.journal.job_index.read().map(|index| index.run_span()));
        let asked = Arc::new(PassInput { query, live, history: span.await?, now });
        let (mut crossings, underived) =
            self.with_pass(&asked, |pass| Ok(pass.missing_curves())).await?;
        if !underived.is_empty() {
            self.find_curves(&underived).await?;
            crossings = self.with_pass(&asked, |pass| Ok(pass.missing_curves().0)).await?;
        }
        let sampled = self.curves_from_samples(crossings).await?;
        self.with_pass(&asked, move |pass| work(pass, &sampled)).await
    }

    async fn with_pass<T: Send + 'static>(
        &self,
        asked: &Arc<PassInput>,
        work: impl FnOnce(&UsagePass) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let asked = asked.clone();
        self.store
            .blocking(move |store| work(&begin_pass(&*store.journal.job_index.read()?, &asked)?))
            .await
    }
}

fn begin_pass<'a>(
    index: &'a IndexedJobs,
    PassInput { query, live, history, now }: &'a PassInput,
) -> Result<UsagePass<'a>, ApiError> {
    let zone = units::parse_zone(query.zone.as_deref())
        .map_err(|error| ApiError::Invalid(error.to_string()))?;
    if query.from.zip(query.to).is_some_and(|(from, to)| from > to) {
        return Err(ApiError::Invalid("the period ends before it starts".into()));
    }
    let now_ms = now.as_millisecond();
    let from_ms = query.from.map_or(history.first_ms.min(now_ms), Timestamp::as_millisecond);
    let to_ms = query.to.map_or(history.last_ms.max(now_ms) + 1, Timestamp::as_millisecond);
    let symbol = |node: &Name| index.names.find(node.as_str());
    let usage_so_far = live.running.iter().flat_map(|(&job, nodes)| {
        nodes.iter().filter_map(move |(node, usage)| Some(((job, symbol(node)?), *usage)))
    });
    let wanted = [&query.user, &query.account, &query.partition];
    Ok(UsagePass {
        index,
        query,
        live,
        nodes: live.nodes.keys().filter_map(symbol).collect(),
        usage_so_far: usage_so_far.collect(),
        calendar: Calendar::new(from_ms, to_ms, query.every, &zone)?,
        lifetime_ms: (history.first_own_ms.min(now_ms), now_ms),
        zone: zone.iana_name().or(query.zone.as_deref()).unwrap_or("local time").into(),
        wanted: wanted.map(|name| name.as_ref().map(|name| index.names.find(name))),
        finding: FindingFilter::new(query.finding.as_deref(), &index.names),
    })
}

impl UsagePass<'_> {
    /// The selected jobs that ran in the report's period, and some others.
    fn jobs(&self) -> impl Iterator<Item = (JobId, &IndexedJob)> {
        self.jobs_in_blocks(|span| self.calendar.overlaps(span.first_ms, span.end_ms))
    }

    /// The jobs that the query's filters select, in the wanted blocks of the index.
    fn jobs_in_blocks(
        &self,
        is_wanted: impl Fn(&RunSpan) -> bool,
    ) -> impl Iterator<Item = (JobId, &IndexedJob)> {
        let is_selected = |entry: &IndexedJob| {
            let text = |symbol| self.index.names.text(symbol);
            let is_visible = |viewer: &Viewer| {
                viewer.sees(text(entry.user), self.index.owner_uid(entry), text(entry.account))
            };
            let mut owners = self.wanted.iter().zip([entry.user, entry.account, entry.partition]);
            owners.all(|(wanted, own)| wanted.is_none_or(|symbol| symbol == Some(own)))
                && self.finding.matches(entry.assessment.as_deref())
                && self.query.viewer.as_ref().is_none_or(is_visible)
                && self
                    .query
                    .uid
                    .is_none_or(|uid| User::uid_matches(uid, self.index.owner_uid(entry)))
        };
        let first = self.query.resume_at.unwrap_or(JobId::new(0));
        self.index.jobs_in_blocks(first, is_wanted).filter(move |(_, entry)| is_selected(entry))
    }

    /// Finds the jobs that cross the edge of a period and have no usage curves in memory. Returns
    /// the attempts whose curves may be read from samples, and the jobs whose curves may be derived
    /// from a summary or from imported metrics.
    fn missing_curves(&self) -> (Vec<Crossing>, Vec<JobId>) {
        let mut crossings = Vec::new();
        let mut finished = Vec::new();
        let has_edge =
            |span: &RunSpan| !self.calendar.edges_within(span.first_ms, span.end_ms).is_empty();
        for (job, entry) in self.jobs_in_blocks(has_edge) {
            let without_curves = entry.parts.iter().filter(|part| !entry.has_curves_for(part));
            for part in without_curves.filter_map(|part| self.as_of_now(job, part)) {
                let edges_ms = self.calendar.edges_within(part.start_ms, part.end_ms);
                if edges_ms.is_empty() {
                    continue;
                }
                if entry.is_last_attempt(&part) && finished.last() != Some(&job) {
                    finished.push(job);
                }
                if !entry.is_imported
                    && let Ok(node) = self.index.names.text(part.node).parse()
                {
                    crossings.push(Crossing { job, node, part, edges_ms: edges_ms.into() });
                }
            }
        }
        (crossings, finished)
    }
}
