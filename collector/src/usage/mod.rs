//! Usage statistics, computed in one pass over the job index.
//!
//! A job that crosses the edge of a period is split according to its usage `curves`, which
//! `splitting` finds. Where no supervisor measured a job's end, `unmeasured` fills in its usage
//! from samples. `lost_end` then corrects the end itself. `keys` assigns jobs to rows, and
//! `hotspots` totals the same jobs by function and library.

mod calendar;
mod capacity;
mod curves;
mod hotspots;
mod keys;
mod lost_end;
mod splitting;
mod sum;
mod unmeasured;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_protocol::api::search::Viewer;
use anthill_protocol::api::usage::{
    Grouping, JobColumns, UsageOrder, UsageQuery, UsageReport, UsageRow,
};
use anthill_protocol::job::Usage;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name, User, units};
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;

use crate::profile::Profiles;
use crate::query::QueryEngine;
use crate::records::Records;
use crate::replication::Replicas;
use crate::storage::assessment_index::FindingFilter;
use crate::storage::curves::UsageCurves;
use crate::storage::job_index::{AttemptPart, IndexedJob, IndexedJobs, OPEN, Symbol};
use crate::storage::store::Store;
use calendar::Calendar;
use capacity::{Capacities, Capacity};
use keys::Key;
use splitting::{Crossing, EdgeCache, SampledCurves};
use sum::UsageSum;

/// The most rows in one answer. A longer report by job is paginated.
const MAX_ROWS: usize = 50_000;
const DEFAULT_TOP_JOBS: usize = 100;
const MOST_WASTEFUL_ROWS: usize = 5;
const MAX_GROUPED_ROWS: usize = 400_000;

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

struct UsagePass<'a> {
    index: &'a IndexedJobs,
    query: &'a UsageQuery,
    live: &'a LiveUsage,
    node_cpus: BTreeMap<Symbol, u64>,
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

/// When the first job started, when the first job that was not imported started, and when the last
/// job ended.
#[derive(Clone, Copy)]
struct HistorySpan {
    first_ms: i64,
    first_own_ms: i64,
    last_ms: i64,
    now_ms: i64,
}

impl HistorySpan {
    fn of(index: &IndexedJobs, now: Timestamp) -> Self {
        let now_ms = now.as_millisecond();
        let mut span = Self { first_ms: now_ms, first_own_ms: now_ms, last_ms: now_ms, now_ms };
        for entry in index.jobs.values() {
            let Some((first, last)) = entry.parts.first().zip(entry.parts.last()) else { continue };
            span.first_ms = span.first_ms.min(first.start_ms);
            if !entry.is_imported {
                span.first_own_ms = span.first_own_ms.min(first.start_ms);
            }
            span.last_ms =
                span.last_ms.max(if last.end_ms == OPEN { last.start_ms } else { last.end_ms });
        }
        span
    }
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
        self.with_curves(query, live, now, |pass, sampled| pass.run(sampled)).await
    }

    /// Finds the curves that the query needs, and then does `work` with them.
    async fn with_curves<T: Send + 'static>(
        &self,
        query: UsageQuery,
        live: LiveUsage,
        now: Timestamp,
        work: fn(&UsagePass, &SampledCurves) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let span = self.store.blocking(move |store| {
            store.journal.job_index.read().map(|index| HistorySpan::of(&index, now))
        });
        let asked = Arc::new((query, live, span.await?));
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
        asked: &Arc<(UsageQuery, LiveUsage, HistorySpan)>,
        work: impl FnOnce(&UsagePass) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let asked = asked.clone();
        self.store
            .blocking(move |store| {
                let (query, live, span) = &*asked;
                work(&begin_pass(&*store.journal.job_index.read()?, query, live, *span)?)
            })
            .await
    }
}

fn begin_pass<'a>(
    index: &'a IndexedJobs,
    query: &'a UsageQuery,
    live: &'a LiveUsage,
    HistorySpan { first_ms, first_own_ms, last_ms, now_ms }: HistorySpan,
) -> Result<UsagePass<'a>, ApiError> {
    let zone = units::parse_zone(query.zone.as_deref())
        .map_err(|error| ApiError::Invalid(error.to_string()))?;
    if query.from.zip(query.to).is_some_and(|(from, to)| from > to) {
        return Err(ApiError::Invalid("the period ends before it starts".into()));
    }
    let from_ms = query.from.map_or(first_ms, Timestamp::as_millisecond);
    let to_ms = query.to.map_or(last_ms + 1, Timestamp::as_millisecond);
    let nodes = live
        .nodes
        .iter()
        .filter_map(|(name, &cpus)| Some((index.names.find(name.as_str())?, cpus)));
    let wanted = [&query.user, &query.account, &query.partition];
    Ok(UsagePass {
        index,
        query,
        live,
        node_cpus: nodes.collect(),
        calendar: Calendar::new(from_ms, to_ms, query.every, &zone)?,
        lifetime_ms: (first_own_ms, now_ms),
        zone: zone.iana_name().or(query.zone.as_deref()).unwrap_or("local time").into(),
        wanted: wanted.map(|name| name.as_ref().map(|name| index.names.find(name))),
        finding: FindingFilter::new(query.finding.as_deref(), &index.names),
    })
}

impl UsagePass<'_> {
    /// The jobs that the query's filters select.
    fn jobs(&self) -> impl Iterator<Item = (JobId, &IndexedJob)> {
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
        let jobs = self.index.jobs.range(self.query.resume_at.unwrap_or(JobId::new(0))..);
        jobs.filter(move |(_, entry)| is_selected(entry)).map(|(&id, entry)| (id, &**entry))
    }

    /// Finds the jobs that cross the edge of a period and have no usage curves in memory. Returns
    /// the attempts whose curves may be read from samples, and the jobs whose curves may be derived
    /// from a summary or from imported metrics.
    fn missing_curves(&self) -> (Vec<Crossing>, Vec<JobId>) {
        let mut crossings = Vec::new();
        let mut finished = Vec::new();
        for (job, entry) in self.jobs() {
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

    fn run(&self, sampled: &SampledCurves) -> Result<UsageReport, ApiError> {
        let is_by_job = self.query.groupings().contains(Grouping::Job);
        let by_default =
            (is_by_job && self.query.sort != UsageOrder::Key).then_some(DEFAULT_TOP_JOBS);
        let top = self.query.top.or(by_default).map(|top| top.min(MAX_ROWS));
        let mut totals = vec![UsageSum::NONE; self.calendar.labels.len()];
        let mut groups = HashMap::new();
        let mut rows = Vec::<(Key, UsageSum)>::new();
        let mut pieces = Vec::new();
        let mut next = None;
        let mut omitted_rows = 0;
        let mut wasteful = Vec::new();
        let mut note_waste = |row: (Key, UsageSum)| {
            if self.query.lists_most_wasteful {
                wasteful.push(row);
            }
            if wasteful.len() > 1000 {
                self.keep_first(&mut wasteful, MOST_WASTEFUL_ROWS, UsageOrder::Wasted);
            }
        };
        for (id, entry) in self.jobs() {
            if top.is_none() && rows.len() >= MAX_ROWS {
                next = Some(id);
                break;
            }
            self.split(id, entry, sampled, &mut pieces);
            let first = entry.parts.first().map_or(0, |part| part.start_ms);
            let began_in = self.calendar.period_of(first);
            let wait = entry.wait_seconds().unwrap_or(f64::NAN);
            for in_period in pieces.chunk_by(|a, b| a.0.0 == b.0.0) {
                let period = in_period[0].0.0;
                let whole = |pieces: &[(Key, UsageSum)]| {
                    let mut sum = UsageSum::NONE;
                    for (_, piece) in pieces.iter() {
                        sum.add(piece);
                    }
                    sum.as_one_job((began_in == Some(period)).then_some(wait))
                };
                totals[period].add(&whole(in_period));
                for alike in in_period.chunk_by(|a, b| a.0 == b.0) {
                    let (key, sum) = (alike[0].0, whole(alike));
                    if is_by_job {
                        rows.push((key, sum));
                        note_waste((key, sum));
                    } else {
                        groups.entry(key).or_insert(UsageSum::NONE).add(&sum);
                    }
                }
            }
            if groups.len() > MAX_GROUPED_ROWS {
                return Err(ApiError::Invalid(format!(
                    "the report would have over {MAX_GROUPED_ROWS} rows; ask for fewer periods, fewer keys \
                     or a shorter range"
                )));
            }
            if let Some(top) = top.filter(|top| rows.len() > 2 * top + 1000) {
                omitted_rows += self.keep_first(&mut rows, top, self.query.sort);
            }
        }
        rows.extend(groups.into_iter().inspect(|row| note_waste(*row)));
        self.keep_first(&mut wasteful, MOST_WASTEFUL_ROWS, UsageOrder::Wasted);
        omitted_rows += self.keep_first(&mut rows, top.unwrap_or(usize::MAX), self.query.sort);
        rows.sort_by_key(|((period, _), _)| *period);

        let capacities = Capacities::new(self.live, self.index, self.lifetime_ms.0);
        let totals = totals
            .iter()
            .enumerate()
            .map(|(period, sum)| self.row("total".into(), period, sum, Some(&capacities.cluster)));
        let keyed = |(key, sum): &(Key, UsageSum)| self.keyed_row(*key, sum, &capacities);
        Ok(UsageReport {
            rows: rows.iter().map(keyed).collect(),
            most_wasteful: wasteful.iter().map(keyed).collect(),
            totals: totals.collect(),
            zone: self.zone.clone(),
            cpus: self.live.nodes.values().sum(),
            next,
            is_restricted: false,
            omitted_rows,
            extra_tables: Vec::new(),
        })
    }

    /// Fills `pieces` with the job's contribution to each row, sorted by key.
    fn split(
        &self,
        id: JobId,
        entry: &IndexedJob,
        sampled: &SampledCurves,
        pieces: &mut Vec<(Key, UsageSum)>,
    ) {
        pieces.clear();
        let even = UsageCurves::default();
        for part in entry.parts.iter().filter_map(|part| self.as_of_now(id, part)) {
            let seconds = (part.end_ms - part.start_ms - part.suspended_ms).max(0) as f64 / 1e3;
            let is_here = !entry.is_imported && self.node_cpus.contains_key(&part.node);
            let key = self.key_of(id, entry, &part);
            let assessment = entry.assessment.as_ref().filter(|it| it.start_ms == part.start_ms);
            let deadlocked = assessment.map_or(f64::NAN, |it| f64::from(it.deadlocked_fraction));
            let curves = match entry.usage_curves.get().filter(|_| entry.is_last_attempt(&part)) {
                Some(stored) => stored.as_deref(),
                None => sampled.get(&(id, part.start_ms, part.node)),
            };
            let curves = curves.unwrap_or(&even);
            pieces.extend(self.calendar.shares(part.start_ms, part.end_ms).map(
                |(period, time)| {
                    let share = curves.held.fraction_in(&time);
                    let allocated = f64::from(part.cpus) * seconds * share;
                    // A deadlock lasts until the job ends, so it takes the last of the CPU time.
                    let before_deadlock =
                        |time: f64| curves.cpu.fraction_in(&(0.0..time)).min(1.0 - deadlocked);
                    let spent = part.cpu_seconds * curves.cpu.fraction_in(&time);
                    let used = if deadlocked > 0.0 {
                        part.cpu_seconds * (before_deadlock(time.end) - before_deadlock(time.start))
                    } else {
                        spent
                    };
                    let sum = UsageSum {
                        allocated,
                        allocated_here: if is_here { allocated } else { 0.0 },
                        used,
                        deadlocked: if deadlocked.is_nan() {
                            f64::NAN
                        } else {
                            (spent - used).max(0.0)
                        },
                        measured: if part.cpu_seconds.is_nan() { f64::NAN } else { allocated },
                        memory: part.memory_bytes * seconds * share,
                        memory_peak: part.memory_peak_bytes,
                        energy: part.energy_joules * curves.energy.fraction_in(&time),
                        gpus: f64::from(entry.gpus) * seconds * share,
                        ..UsageSum::NONE
                    };
                    ((period, key), sum)
                },
            ));
        }
        pieces.sort_by_key(|(key, _)| *key);
    }

    /// Brings a running part up to the present. Returns `None` if the queue does not have the job
    /// running.
    fn as_of_now(&self, id: JobId, part: &AttemptPart) -> Option<AttemptPart> {
        if part.end_ms != OPEN {
            return Some(*part);
        }
        let node = self.index.names.text(part.node);
        let so_far = self.live.running.get(&id)?.iter().find(|(name, _)| name.as_str() == node);
        let usage = so_far.map(|(_, usage)| *usage).unwrap_or_default();
        Some(AttemptPart {
            end_ms: self
                .lifetime_ms
                .1
                .min(self.index.jobs.get(&id)?.suspended_at_ms)
                .max(part.start_ms),
            cpu_seconds: usage.cpu_seconds.unwrap_or(part.cpu_seconds),
            energy_joules: usage.energy_joules.unwrap_or(part.energy_joules),
            memory_peak_bytes: usage
                .memory_peak_bytes
                .map_or(part.memory_peak_bytes, |bytes| bytes as f64),
            ..*part
        })
    }

    /// Sorts the rows and keeps the first `count`. Returns how many were dropped.
    fn keep_first(&self, rows: &mut Vec<(Key, UsageSum)>, count: usize, sort: UsageOrder) -> u64 {
        let weight = |sum: &UsageSum| sum.weight(sort);
        let order = |(a, ours): &(Key, UsageSum), (b, theirs): &(Key, UsageSum)| {
            weight(theirs).total_cmp(&weight(ours)).then_with(|| self.compare_keys(a, b))
        };
        let dropped = rows.len().saturating_sub(count);
        if dropped > 0 {
            rows.select_nth_unstable_by(count, order);
            rows.truncate(count);
        }
        rows.sort_unstable_by(order);
        dropped as u64
    }

    fn row(
        &self,
        key: String,
        period: usize,
        sum: &UsageSum,
        capacity: Option<&Capacity>,
    ) -> UsageRow {
        let (from_ms, to_ms) = self.calendar.bounds_ms(period);
        let until_now = (from_ms, to_ms.min(self.lifetime_ms.1));
        let offered = capacity.map_or(0.0, |capacity| capacity.cpu_seconds(until_now));
        sum.row(key, self.calendar.labels[period].clone(), offered)
    }

    fn keyed_row(
        &self,
        (period, values): Key,
        sum: &UsageSum,
        capacities: &Capacities,
    ) -> UsageRow {
        let keys = Vec::from_iter(self.query.groupings().iter().zip(values));
        let value_of = |wanted| keys.iter().find(|(by, _)| *by == wanted).map(|(_, value)| *value);
        let name_of = |by| value_of(by).map(|value| self.index.names.text(value as Symbol));
        let capacity = match (name_of(Grouping::Node), name_of(Grouping::Partition)) {
            (Some(node), _) => capacities.nodes.get(node),
            (None, Some(partition)) => capacities.partitions.get(partition),
            (None, None) => Some(&capacities.cluster),
        };
        let labels = Vec::from_iter(keys.iter().map(|&(by, value)| self.label(by, value)));
        let mut row = self.row(labels.join("/"), period, sum, capacity);
        row.job = value_of(Grouping::Job).and_then(|key| self.job_columns(JobId::from_key(key)));
        if keys.len() > 1 {
            row.keys = keys.iter().map(|(by, _)| by.to_string()).zip(labels).collect();
        }
        row
    }

    fn job_columns(&self, id: JobId) -> Option<JobColumns> {
        let entry = self.index.jobs.get(&id)?;
        let text = |symbol| self.index.names.text(symbol).to_owned();
        let last = entry.parts.iter().rev().find_map(|part| self.as_of_now(id, part))?;
        let with_it = entry.parts.iter().filter(|part| part.start_ms == last.start_ms);
        Some(JobColumns {
            name: text(entry.name),
            user: text(entry.user),
            account: text(entry.account),
            partition: text(entry.partition),
            state: entry.state,
            submitted_at: Timestamp::from_millisecond(entry.submitted_ms).ok()?,
            started_at: Timestamp::from_millisecond(last.start_ms).ok()?,
            elapsed_seconds: (last.end_ms - last.start_ms - last.suspended_ms).max(0) as f64 / 1e3,
            cpus: with_it.map(|part| u64::from(part.cpus)).sum(),
            time_limit_seconds: (entry.time_limit_seconds > 0)
                .then_some(entry.time_limit_seconds.into()),
        })
    }
}
