//! A job's summary and profile. Each costs what the job's own samples cost.

use std::collections::BTreeMap;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::{JobRecord, Share, Usage};
use anthill_protocol::profile::{Profile, Statistics, Summary};
use anthill_protocol::request::Refusal;
use anthill_protocol::view::{Analysis, JobView, Rank};
use anthill_protocol::{Name, metric};

use crate::gather::{Gathered, Wanted};
use crate::journal::Entry;
use crate::query::{Grid, rounded, run_of, trim_unfinished};
use crate::rates::{Selection, Stay, Tally};
use crate::{History, Result};

const CHART_POINTS: u64 = 1200;
const SUMMARIES_PER_PASS: usize = 1000;
const PATIENCE_SECONDS: i64 = 7 * 24 * 3600;

fn job_metrics() -> Vec<&'static str> {
    let names = metric::OF_JOBS.iter().map(|metric| metric.name);
    names.filter(|name| ![metric::ELAPSED.name, metric::SAMPLES.name].contains(name)).collect()
}

impl History {
    /// Fills in what history knows of a job: its metrics, its usage so far, and its findings.
    pub async fn describe(&self, job: &JobRecord, mut view: JobView) -> Result<JobView> {
        let id = job.id;
        let stored = self.with_store(move |store| store.catalog.summary(id)).await?;
        let (Summary { metrics, usage: sampled, .. }, gathered) = match stored {
            Some(summary) => (summary, Vec::new()),
            None => self.summarise(job).await?,
        };
        let incomplete = gathered.into_iter().find_map(|node| node.caveat);

        view.usage = Usage {
            cpu_seconds: job.usage.cpu_seconds.or(sampled.cpu_seconds),
            memory_peak_bytes: job.usage.memory_peak_bytes.max(sampled.memory_peak_bytes),
            read_bytes: job.usage.read_bytes.or(sampled.read_bytes),
            written_bytes: job.usage.written_bytes.or(sampled.written_bytes),
        };
        let ranks = ranks(job, &view.usage);
        // The scripts read the metrics from the view.
        view.analysis = Some(Analysis { metrics, ranks, findings: Vec::new(), incomplete });
        let scripts = self.findings.clone();
        let (found, mut view) =
            off_thread(move || (scripts.examine(&view).into_iter(), view)).await;
        if let Some(Analysis { findings, .. }) = &mut view.analysis {
            findings.extend(
                found.filter_map(|one| one.inspect_err(|error| tracing::warn!(%error)).ok()),
            );
            findings.sort_by_key(|finding| finding.severity);
        }
        Ok(view)
    }

    pub async fn profile(&self, job: &JobRecord, view: JobView) -> Result<Profile, Refusal> {
        let view = self.describe(job, view).await?;
        let grid = Grid { keeps_peaks: true, ..Grid::fitting(run_of(job), CHART_POINTS) };
        let grid = grid.over_rollups(self.highest_floor());
        let node_metrics = [metric::CPU_USED, metric::NETWORK_RECEIVED, metric::NETWORK_SENT];
        let nodes = job.nodes();
        let mut series = self.series(&nodes, Some(job), &job_metrics(), &grid).await?;
        let mut node_series =
            self.series(&nodes, None, &node_metrics.map(|m| m.name), &grid).await?;
        series.iter_mut().chain(&mut node_series).for_each(trim_unfinished);
        Ok(Profile { job: view, interval_seconds: grid.interval, series, node_series })
    }

    /// Also gives what was gathered, without its blocks.
    async fn summarise(&self, job: &JobRecord) -> Result<(Summary, Vec<Gathered>)> {
        let wanted = Wanted::new(Some(job), &[job_metrics(), vec![metric::SAMPLES.name]].concat());
        let (seconds, job) = (run_of(job), job.clone());
        let mut gathered = self.gather(&job.nodes(), &wanted, &seconds).await?;
        Ok(off_thread(move || {
            let mut tallies = Tallies::new();
            for node in &mut gathered {
                let (job, mut highest) = (Some(Stay::of(&job, &node.node)), BTreeMap::new());
                let selection = Selection { wanted: Some(&wanted), job, seconds: seconds.clone() };
                selection.read(&std::mem::take(&mut node.blocks), |key, readings| {
                    let (tally, _) =
                        tallies.entry(key.metric.to_string()).or_insert((Tally::EMPTY, None));
                    readings.iter().for_each(|reading| tally.add(reading));
                    let total: &mut Option<f64> =
                        highest.entry(key.metric.to_string()).or_default();
                    *total =
                        readings.iter().filter_map(|one| one.total).chain(*total).reduce(f64::max);
                });
                for (metric, (_, sum)) in &mut tallies {
                    let total = highest.remove(metric).flatten();
                    *sum = sum.iter().copied().chain(total).reduce(|a, b| a + b);
                }
            }
            (summary(tallies), gathered)
        })
        .await)
    }

    /// Stores the summaries of the finished jobs that fall to us, once all their samples are in.
    pub(crate) async fn summarise_finished(&self) -> Result<()> {
        let (settings, now) = (self.mesh.settings(), self.trusted_now());
        let mut entries = Vec::new();
        for job in self.with_store(|store| store.catalog.awaiting_summary()).await? {
            let (end, nodes) = (run_of(&job).end, job.nodes());
            let has_sent_all = |node| {
                self.live().sighting(node).is_some_and(|seen| seen.digest.safe_before >= end)
            };
            // The node may never return, or some collector.
            let is_overdue =
                now - end > PATIENCE_SECONDS.min(settings.policy.retention_seconds as i64);
            let ranked = nodes.first().map(|node| settings.homes(node)).unwrap_or_default();
            let falls_to_us =
                ranked.into_iter().find(|home| self.mesh.is_alive(home)) == Some(self.mesh.us());
            let all_answer = self.mesh.reachable().len() + 1 >= settings.collectors.len();
            if falls_to_us && (is_overdue || all_answer && nodes.iter().all(has_sent_all)) {
                let (summary, gathered) = self.summarise(&job).await?;
                if gathered
                    .iter()
                    .all(|one| one.is_from_everyone || is_overdue && one.caveat.is_none())
                {
                    entries.push(Entry::Summary(job.id, summary));
                }
            }
            if entries.len() == SUMMARIES_PER_PASS {
                break;
            }
        }
        self.with_store(|store| store.journal.merge(entries)).await
    }
}

/// Those that the keepers saw. A job that started no ranks is one itself.
fn ranks(job: &JobRecord, usage: &Usage) -> Vec<Rank> {
    let rank = |rank, node: &Name, cpu_seconds, memory_peak_bytes| Rank {
        rank,
        node: node.clone(),
        cpu_seconds,
        mpi_fraction: None,
        memory_peak_bytes,
    };
    let seen = job.shares.iter().flat_map(|Share { node, outcome, .. }| {
        let all = outcome.iter().flat_map(|outcome| &outcome.ranks);
        all.map(move |one| rank(one.rank, node, Some(one.cpu_seconds), Some(one.memory_peak_bytes)))
    });
    let mut ranks: Vec<Rank> = seen.collect();
    if let ([], [Share { node, tasks: 1, .. }]) = (&ranks[..], &job.shares[..]) {
        ranks.push(rank(0, node, usage.cpu_seconds, usage.memory_peak_bytes));
    }
    ranks.sort_by_key(|one| one.rank);
    ranks
}

/// For each metric, its readings and the totals that a counter reached, summed over the nodes.
type Tallies = BTreeMap<String, (Tally, Option<f64>)>;

fn summary(mut tallies: Tallies) -> Summary {
    let samples = tallies.remove(metric::SAMPLES.name).map_or(0, |(tally, _)| tally.weight as u64);
    let total = |metric: metric::Metric| tallies.get(metric.name)?.1;
    let bytes = |metric| total(metric).map(|bytes| bytes as u64);
    let usage = Usage {
        cpu_seconds: total(metric::CPU_USED),
        memory_peak_bytes: tallies.get(metric::MEMORY_USED.name).map(|(tally, _)| tally.max as u64),
        read_bytes: bytes(metric::IO_READ),
        written_bytes: bytes(metric::IO_WRITTEN),
    };
    let metrics = tallies.into_iter().filter_map(|(name, (tally, _))| {
        let [min, avg, max] = [tally.min, tally.mean()?, tally.max].map(rounded);
        Some((name, Statistics { min, avg, max }))
    });
    Summary { metrics: metrics.collect(), usage, samples }
}
