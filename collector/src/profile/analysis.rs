//! Combines a job's summary and attempt profiles into its analysis, and builds the facts that
//! finding scripts read.

use std::collections::BTreeMap;

use anthill_formats::clustercockpit::split_unit;
use anthill_plugins::{Facts, GpuFacts, NodeFacts, RankFacts, SeriesFacts};
use anthill_protocol::Name;
use anthill_protocol::api::import::ImportedMetrics;
use anthill_protocol::api::profile::Statistics;
use anthill_protocol::api::steps::{JobSteps, StepView};
use anthill_protocol::api::view::{Analysis, CommandUsage, JobView, RankView, TimeSpent};
use anthill_protocol::job::attempt_profile::{
    AttemptProfile, RankUsage, TimeBreakdown, TimelineEvent, TimelineEventKind,
};
use anthill_protocol::job::{JobRecord, NodeShare, Usage};
use anthill_protocol::telemetry::downsampled::{DownsampledSeries, Line, Track};
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::rounding::rounded;

use super::misweighted;
use super::summary::Summary;

const MAX_COMMANDS: usize = 10;
const MAX_TIMELINE_EVENTS: usize = 1000;
/// For a job with more ranks than this, scripts see only the extremes.
const MAX_RANKS_FOR_SCRIPTS: usize = 1024;
/// Anthill's and ClusterCockpit's GPU utilisation metrics, each with its value for a fully busy
/// GPU.
const GPU_METRICS: [(&str, f64); 2] =
    [(metric::GPU_UTILIZATION.name, 1.0), ("acc_utilization", 100.0)];

fn time_spent(breakdown: &TimeBreakdown) -> TimeSpent {
    let mut sampled = breakdown.sampled;
    for seconds in sampled.parts_mut() {
        *seconds = rounded(*seconds);
    }
    TimeSpent {
        sampled: Some(sampled).filter(|sampled| sampled.total() > 0.0),
        cpu_wait_seconds: Some(rounded(breakdown.cpu_wait_seconds)),
        io_wait_seconds: Some(rounded(breakdown.io_wait_seconds)),
    }
}

fn rank(node: &Name, usage: &RankUsage) -> RankView {
    let is_sampled = usage.mpi.is_some() && usage.breakdown.sampled.total() > 0.0;
    let is_work_known = is_sampled || usage.mpi.is_none();
    RankView {
        rank: usage.rank,
        node: node.clone(),
        cpu_seconds: Some(usage.cpu_seconds),
        mpi_fraction: is_sampled.then(|| rounded(usage.breakdown.mpi_fraction().unwrap_or(0.0))),
        // Every process has some memory, so zero means that the rank was never measured.
        memory_peak_bytes: Some(usage.memory_peak_bytes).filter(|bytes| *bytes > 0),
        work_seconds: is_work_known.then(|| rounded(usage.work_seconds())),
        time: time_spent(&usage.breakdown),
        wrong_launcher: usage.wrong_launcher,
    }
}

/// The ranks that the supervisors saw. A single-task job that started no ranks counts as one rank
/// itself.
fn ranks(
    job: &JobRecord,
    usage: &Usage,
    attempt_profiles: &[(Name, AttemptProfile)],
) -> Vec<RankView> {
    let seen = attempt_profiles.iter().flat_map(|(node, attempt_profile)| {
        // Cap each rank's peak at the job's peak on its node. A rank's figure can count mapped
        // files and shared pages, which the job's figure leaves out.
        let ceiling = attempt_profile.memory_peak_bytes.or(usage.memory_peak_bytes);
        attempt_profile.ranks.iter().map(move |one| {
            let memory_peak_bytes = one.memory_peak_bytes.min(ceiling.unwrap_or(u64::MAX));
            rank(node, &RankUsage { memory_peak_bytes, ..*one })
        })
    });
    let mut ranks: Vec<RankView> = seen.collect();
    if let ([], [NodeShare { node, tasks: 1, .. }], None) =
        (&ranks[..], &job.shares[..], &job.origin)
    {
        let (breakdown, mpi) = attempt_profiles
            .first()
            .map(|(_, attempt_profile)| (attempt_profile.breakdown, attempt_profile.mpi))
            .unwrap_or_default();
        let whole = rank(
            node,
            &RankUsage {
                cpu_seconds: usage.cpu_seconds.unwrap_or(0.0),
                breakdown,
                mpi,
                ..RankUsage::default()
            },
        );
        ranks.push(RankView {
            cpu_seconds: usage.cpu_seconds,
            memory_peak_bytes: usage.memory_peak_bytes,
            work_seconds: usage.cpu_seconds.and(whole.work_seconds),
            time: if attempt_profiles.is_empty() { TimeSpent::default() } else { whole.time },
            ..whole
        });
    }
    ranks.sort_by_key(|one| one.rank);
    ranks
}

fn commands(attempt_profiles: &[(Name, AttemptProfile)]) -> Vec<CommandUsage> {
    let mut seconds = BTreeMap::<&String, f64>::new();
    for (name, more) in
        attempt_profiles.iter().flat_map(|(_, attempt_profile)| &attempt_profile.commands)
    {
        *seconds.entry(name).or_default() += more;
    }
    let usage = |(name, seconds): (&String, f64)| CommandUsage {
        name: name.clone(),
        cpu_seconds: rounded(seconds),
    };
    let mut commands: Vec<CommandUsage> = seconds.into_iter().map(usage).collect();
    commands.sort_by(|a, b| b.cpu_seconds.total_cmp(&a.cpu_seconds));
    commands.truncate(MAX_COMMANDS);
    commands
}

/// Merges the job's events, annotations, steps and marks. A step appears once, however many nodes
/// it ran on.
pub(super) fn timeline(
    job: &JobRecord,
    attempt_profiles: &[(Name, AttemptProfile)],
    notes: Vec<TimelineEvent>,
) -> Vec<TimelineEvent> {
    let mut events = [job.events.clone(), notes].concat();
    let mut steps = BTreeMap::<&String, TimelineEvent>::new();
    for event in attempt_profiles.iter().flat_map(|(_, attempt_profile)| &attempt_profile.timeline)
    {
        if event.kind == TimelineEventKind::Step {
            let step = steps.entry(&event.label).or_insert_with(|| event.clone());
            step.at = step.at.min(event.at);
            step.until = step.until.zip(event.until).map(|(a, b)| a.max(b)).or(job.ended_at);
        } else {
            events.push(event.clone());
        }
    }
    events.extend(steps.into_values());
    // When truncating, keep the events that happened to a job in preference to its own steps and
    // marks.
    let is_jobs_own = |event: &TimelineEvent| {
        matches!(event.kind, TimelineEventKind::Step | TimelineEventKind::Mark)
    };
    events.sort_by_key(|event| (is_jobs_own(event), event.at));
    let omitted = events.split_off(events.len().min(MAX_TIMELINE_EVENTS));
    if let Some(&TimelineEvent { at, .. }) = omitted.first() {
        let label = format!("{} more after this point, not shown", omitted.len());
        events.push(TimelineEvent { kind: TimelineEventKind::Event, label, at, until: None });
    }
    events.sort_by_key(|event| event.at);
    events
}

/// Lists the job's steps in its analysis.
pub(super) fn add_steps(view: &mut JobView, JobSteps { mut steps, omitted, .. }: JobSteps) {
    // An empty command means that the viewer may not read it. Steps' names are just as private.
    if view.command.is_empty() {
        steps.iter_mut().for_each(StepView::redact);
    }
    let analysis = view.analysis.get_or_insert_default();
    analysis.steps = steps;
    analysis.omitted_steps = omitted;
}

/// Returns `view` with its analysis filled in, apart from the steps, the stacks and the findings.
pub(crate) fn analyse(
    job: &JobRecord,
    view: JobView,
    summary: &Summary,
    recording: Option<&ImportedMetrics>,
    (attempt_profiles, notes): (&mut [(Name, AttemptProfile)], Vec<TimelineEvent>),
) -> JobView {
    let is_withheld = misweighted::withhold_samples(job, attempt_profiles);
    let supervisors_peak = attempt_profiles
        .iter()
        .filter_map(|(_, attempt_profile)| attempt_profile.memory_peak_bytes)
        .max();
    let sampled = summary.usage();
    let usage = Usage {
        cpu_seconds: job.usage.cpu_seconds.or(sampled.cpu_seconds),
        memory_peak_bytes: job
            .usage
            .memory_peak_bytes
            .max(sampled.memory_peak_bytes)
            .max(supervisors_peak),
        read_bytes: job.usage.read_bytes.or(sampled.read_bytes),
        written_bytes: job.usage.written_bytes.or(sampled.written_bytes),
        energy_joules: job.usage.energy_joules.or(sampled.energy_joules),
    };
    let recorded = recording.into_iter().flat_map(|recording| &recording.0);
    let mut breakdown = TimeBreakdown::default();
    for (_, attempt_profile) in attempt_profiles.iter() {
        breakdown += attempt_profile.breakdown;
    }
    let metrics = summary
        .tallies
        .iter()
        .filter_map(|(name, tally)| Some((name.clone(), tally.statistics_of(name)?)));
    let unsampled = attempt_profiles.iter().find_map(|(node, attempt_profile)| {
        Some(format!("on {node}, {}", attempt_profile.unsampled.as_ref()?))
    });
    let killed_below_limit = attempt_profiles
        .iter()
        .filter(|(_, attempt_profile)| attempt_profile.was_killed_below_limit);
    let is_io_lower_bound = attempt_profiles.iter().any(|(_, one)| one.has_omitted_io);
    let analysis = Analysis {
        metrics: metrics
            .chain(recorded.clone().map(|(name, metric)| (name.clone(), metric.statistics)))
            .collect(),
        units: recorded.map(|(name, metric)| (name.clone(), metric.unit.clone())).collect(),
        ranks: ranks(job, &usage, attempt_profiles),
        time: if attempt_profiles.is_empty() {
            TimeSpent::default()
        } else {
            time_spent(&breakdown)
        },
        lost: super::slowdown::estimate(&view, summary, attempt_profiles),
        unsampled: is_withheld.then(|| misweighted::REASON.into()).or(unsampled),
        killed_below_limit_on: killed_below_limit.map(|(node, _)| node.clone()).collect(),
        mpi: attempt_profiles.iter().find_map(|(_, attempt_profile)| attempt_profile.mpi),
        commands: commands(attempt_profiles),
        timeline: timeline(job, attempt_profiles, notes),
        is_io_lower_bound,
        incomplete: super::summary::caveat_for(&summary.downsampled, is_io_lower_bound),
        ..Analysis::default()
    };
    JobView { usage, analysis: Some(analysis), ..view }
}

fn series(downsampled: &DownsampledSeries, points: usize) -> BTreeMap<String, SeriesFacts> {
    let bands = downsampled.tracks.iter().map(|(name, Track { min, median, max, .. })| {
        (
            name.clone(),
            Track {
                min: min.clone(),
                median: median.clone(),
                max: max.clone(),
                ..Track::default()
            },
        )
    });
    let mut downsampled =
        DownsampledSeries { tracks: bands.collect(), incomplete: None, ..*downsampled };
    while downsampled.points > points {
        downsampled.halve();
    }
    let timed = |line: &Line| {
        let known = line.iter().enumerate().filter_map(|(point, value)| Some((point, (*value)?)));
        known
            .map(|(point, value)| {
                (downsampled.second(point), f64::from(value), downsampled.interval_seconds)
            })
            .collect()
    };
    let facts = |Track { min, median, max, .. }: &Track| SeriesFacts {
        min: timed(min),
        median: timed(median),
        max: timed(max),
    };
    downsampled.tracks.iter().map(|(name, track)| (name.clone(), facts(track))).collect()
}

pub(crate) fn facts(view: &mut JobView, summary: &Summary, points: usize) -> Facts {
    let mut by_node = BTreeMap::<&Name, BTreeMap<_, _>>::new();
    for (metric, members) in &summary.members {
        for member in members.iter().filter(|member| member.label.is_none()) {
            by_node
                .entry(&member.node)
                .or_default()
                .extend(member.tally.statistics_of(metric).map(|all| (metric.clone(), all)));
        }
    }
    let nodes = view.allocation.iter().map(|share| NodeFacts {
        name: share.node.clone(),
        cpus: share.cpus,
        metrics: by_node.remove(&share.node).unwrap_or_default(),
    });
    let nodes = nodes.collect();
    let gpus = GPU_METRICS.iter().flat_map(|(metric, full)| {
        summary.members.get(*metric).into_iter().flatten().filter_map(move |member| {
            Some(GpuFacts {
                name: member.name(),
                node: member.node.clone(),
                utilization: member.tally.mean()? / full,
            })
        })
    });
    let all = &mut view.analysis.get_or_insert_default().ranks;
    let ranks = RankFacts::of(all);
    let hidden = if all.len() > MAX_RANKS_FOR_SCRIPTS { std::mem::take(all) } else { Vec::new() };
    // Scripts do not see the steps, of which there can be thousands.
    let steps = std::mem::take(&mut view.analysis.get_or_insert_default().steps);
    let job = view.clone();
    view.analysis.get_or_insert_default().steps = steps;
    view.analysis.get_or_insert_default().ranks.extend(hidden);
    let mut facts = Facts {
        nodes,
        ranks,
        gpus: gpus.collect(),
        series: series(&summary.downsampled, points),
        ..Facts::new(job)
    };
    if view.origin.is_some() {
        alias_imported_metrics(&mut facts);
    }
    facts
}

/// Also exposes an imported job's CPU and memory metrics to scripts under Anthill's names.
fn alias_imported_metrics(Facts { job, nodes, series, .. }: &mut Facts) {
    let all = job.analysis.get_or_insert_default();
    let cpus = nodes.first().map_or(0, |one| one.cpus);
    let bytes =
        all.units.get("mem_used").and_then(|unit| split_unit(unit).0).map_or(1.0, |unit| unit.1);
    let cpu = if cpus > 0 && all.metrics.contains_key("cpu_user") {
        ("cpu_user", f64::from(cpus) / 100.0)
    } else {
        ("cpu_load", 1.0)
    };
    for (ours, (theirs, factor)) in
        [(metric::CPU_USED, cpu), (metric::MEMORY_USED, ("mem_used", bytes))]
    {
        for metrics in nodes.iter_mut().map(|node| &mut node.metrics).chain([&mut all.metrics]) {
            if let Some(&Statistics { min, avg, max }) = metrics.get(theirs) {
                let [min, avg, max] = [min, avg, max].map(|value| value * factor);
                metrics.insert(ours.name.into(), Statistics { min, avg, max });
            }
        }
        if let Some(SeriesFacts { min, median, max }) = series.get(theirs) {
            let [min, median, max] = [min, median, max].map(|line| {
                line.iter()
                    .map(|&(second, value, length)| (second, value * factor, length))
                    .collect()
            });
            series.insert(ours.name.into(), SeriesFacts { min, median, max });
        }
    }
}
