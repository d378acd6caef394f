//! A job's summary and profile. Each costs what the job's own samples cost.

use std::collections::BTreeMap;

use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::metric;
use anthill_protocol::profile::{Profile, Statistics, Summary};
use anthill_protocol::request::Refusal;
use anthill_protocol::view::{Analysis, JobView, Rank};

use crate::journal::Entry;
use crate::query::{Grid, Tally, rounded, run_of, trim_unfinished};
use crate::rates::Selection;
use crate::{History, Result};

const CHART_POINTS: u64 = 1200;
const SUMMARIES_PER_PASS: usize = 1000;

fn job_metrics() -> Vec<&'static str> {
    let names = metric::OF_JOBS.iter().map(|metric| metric.name);
    names.filter(|name| ![metric::ELAPSED.name, metric::SAMPLES.name].contains(name)).collect()
}

impl History {
    /// Fills in what history knows of a job: its metrics, its usage so far, and its findings.
    pub fn describe(&self, job: &JobRecord, view: &mut JobView) -> Result<()> {
        let Summary { metrics, usage: sampled } = match self.catalog.summary(job.id)? {
            Some(summary) => summary,
            None => self.summarise(job)?,
        };

        view.usage = Usage {
            cpu_seconds: job.usage.cpu_seconds.or(sampled.cpu_seconds),
            memory_peak_bytes: job.usage.memory_peak_bytes.max(sampled.memory_peak_bytes),
            read_bytes: job.usage.read_bytes.or(sampled.read_bytes),
            written_bytes: job.usage.written_bytes.or(sampled.written_bytes),
        };
        let Usage { cpu_seconds, memory_peak_bytes, .. } = view.usage;
        let ranks = (0..).zip(job.nodes.iter().cloned());
        let ranks = ranks
            .map(|(rank, node)| Rank {
                rank,
                node,
                cpu_seconds,
                mpi_fraction: None,
                memory_peak_bytes,
            })
            .collect();
        // The scripts read the metrics from the view.
        view.analysis = Some(Analysis { metrics, ranks, findings: Vec::new() });
        let found = self.findings.examine(view).into_iter();
        if let Some(Analysis { findings, .. }) = &mut view.analysis {
            findings.extend(
                found.filter_map(|one| one.inspect_err(|error| tracing::warn!(%error)).ok()),
            );
            findings.sort_by_key(|finding| finding.severity);
        }
        Ok(())
    }

    pub fn profile(&self, job: &JobRecord, mut view: JobView) -> Result<Profile, Refusal> {
        self.describe(job, &mut view)?;
        let grid = Grid { keeps_peaks: true, ..Grid::fitting(run_of(job), CHART_POINTS) };
        let node_metrics = [metric::CPU_USED, metric::NETWORK_RECEIVED, metric::NETWORK_SENT];
        let mut series = self.series(&job.nodes, Some(job), &job_metrics(), &grid)?;
        let mut node_series =
            self.series(&job.nodes, None, &node_metrics.map(|m| m.name), &grid)?;
        series.iter_mut().chain(&mut node_series).for_each(trim_unfinished);
        Ok(Profile { job: view, interval_seconds: grid.interval, series, node_series })
    }

    fn summarise(&self, job: &JobRecord) -> Result<Summary> {
        // For each metric, its readings and the highest value stored.
        let mut tallies = BTreeMap::<String, (Tally, f64)>::new();
        let metrics = job_metrics();
        for node in &job.nodes {
            let selection =
                Selection { node, job: Some(job), metrics: &metrics, seconds: run_of(job) };
            selection.read(&self.samples, |key, readings| {
                let (tally, highest) =
                    tallies.entry(key.metric.to_string()).or_insert((Tally::EMPTY, 0.0));
                for reading in readings {
                    tally.add(reading);
                    *highest = highest.max(reading.raw);
                }
            })?;
        }
        let highest =
            |metric: metric::Metric| tallies.get(metric.name).map(|&(_, highest)| highest);
        let bytes = |metric| highest(metric).map(|bytes| bytes as u64);
        let usage = Usage {
            cpu_seconds: highest(metric::CPU_USED),
            memory_peak_bytes: bytes(metric::MEMORY_USED),
            read_bytes: bytes(metric::IO_READ),
            written_bytes: bytes(metric::IO_WRITTEN),
        };
        let metrics = tallies.into_iter().filter_map(|(name, (tally, _))| {
            let [min, avg, max] = [tally.min, tally.mean()?, tally.max].map(rounded);
            Some((name, Statistics { min, avg, max }))
        });
        Ok(Summary { metrics: metrics.collect(), usage })
    }

    /// Stores the summaries of finished jobs whose nodes have nothing more to send about them.
    pub(crate) fn summarise_finished(&self) -> Result<()> {
        let mut entries = Vec::new();
        for id in self.catalog.awaiting_summary()? {
            let Some(job) = self.catalog.job(id)? else { continue };
            let has_sent_all = |node| {
                self.live
                    .sighting(node)
                    .is_some_and(|seen| seen.digest.safe_before >= run_of(&job).end)
            };
            if job.nodes.iter().all(has_sent_all) {
                entries.push(Entry::Summary(id, self.summarise(&job)?));
            }
            if entries.len() == SUMMARIES_PER_PASS {
                break;
            }
        }
        self.journal.append(entries)
    }
}
