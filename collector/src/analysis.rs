//! Lays a job's summary and dossiers over its view, and sets out the facts that findings go by.

use std::collections::BTreeMap;

use anthill_plugins::{Facts, Gpu, NodeFacts, Ranks, SeriesFacts};
use anthill_protocol::Name;
use anthill_protocol::dossier::{Dossier, Effort, Moment, MomentKind, RankUsage};
use anthill_protocol::import::Recording;
use anthill_protocol::job::{JobRecord, Share, Usage};
use anthill_protocol::metric;
use anthill_protocol::profile::Statistics;
use anthill_protocol::sketch::{Line, Sketch, Track};
use anthill_protocol::view::{Analysis, CommandUsage, JobView, Rank, Spent};

use crate::clustercockpit::split_unit;
use crate::misweighted;
use crate::query::rounded;
use crate::summary::Summary;

const SHOWN_COMMANDS: usize = 10;
const SHOWN_MOMENTS: usize = 1000;
/// Scripts see a wider job's ranks only through their extremes.
const MAX_RANKS_FOR_SCRIPTS: usize = 1024;
/// Ours and ClusterCockpit's, each with its value for a GPU that is always busy.
const GPU_METRICS: [(&str, f64); 2] =
    [(metric::GPU_UTILIZATION.name, 1.0), ("acc_utilization", 100.0)];

fn spent(effort: &Effort) -> Spent {
    let mut sampled = effort.sampled;
    sampled.parts_mut().into_iter().for_each(|seconds| *seconds = rounded(*seconds));
    Spent {
        sampled: Some(sampled).filter(|sampled| sampled.total() > 0.0),
        cpu_wait_seconds: Some(rounded(effort.cpu_wait_seconds)),
        io_wait_seconds: Some(rounded(effort.io_wait_seconds)),
    }
}

fn rank(node: &Name, usage: &RankUsage) -> Rank {
    let is_sampled = usage.mpi.is_some() && usage.effort.sampled.total() > 0.0;
    let is_work_known = is_sampled || usage.mpi.is_none();
    Rank {
        rank: usage.rank,
        node: node.clone(),
        cpu_seconds: Some(usage.cpu_seconds),
        mpi_fraction: is_sampled.then(|| rounded(usage.effort.mpi_fraction().unwrap_or(0.0))),
        memory_peak_bytes: Some(usage.memory_peak_bytes),
        work_seconds: is_work_known.then(|| rounded(usage.work_seconds())),
        time: spent(&usage.effort),
        wrong_launcher: usage.wrong_launcher,
    }
}

/// Those that the keepers saw. A job that started no ranks is one itself.
fn ranks(job: &JobRecord, usage: &Usage, dossiers: &[(Name, Dossier)]) -> Vec<Rank> {
    let seen =
        dossiers.iter().flat_map(|(node, dossier)| dossier.ranks.iter().map(|one| rank(node, one)));
    let mut ranks: Vec<Rank> = seen.collect();
    if let ([], [Share { node, tasks: 1, .. }], None) = (&ranks[..], &job.shares[..], &job.origin) {
        let (effort, mpi) =
            dossiers.first().map(|(_, dossier)| (dossier.effort, dossier.mpi)).unwrap_or_default();
        let whole = rank(
            node,
            &RankUsage {
                cpu_seconds: usage.cpu_seconds.unwrap_or(0.0),
                effort,
                mpi,
                ..RankUsage::default()
            },
        );
        ranks.push(Rank {
            cpu_seconds: usage.cpu_seconds,
            memory_peak_bytes: usage.memory_peak_bytes,
            work_seconds: usage.cpu_seconds.and(whole.work_seconds),
            time: if dossiers.is_empty() { Spent::default() } else { whole.time },
            ..whole
        });
    }
    ranks.sort_by_key(|one| one.rank);
    ranks
}

fn commands(dossiers: &[(Name, Dossier)]) -> Vec<CommandUsage> {
    let mut seconds = BTreeMap::<&String, f64>::new();
    for (name, more) in dossiers.iter().flat_map(|(_, dossier)| &dossier.commands) {
        *seconds.entry(name).or_default() += more;
    }
    let usage = |(name, seconds): (&String, f64)| CommandUsage {
        name: name.clone(),
        cpu_seconds: rounded(seconds),
    };
    let mut commands: Vec<CommandUsage> = seconds.into_iter().map(usage).collect();
    commands.sort_by(|a, b| b.cpu_seconds.total_cmp(&a.cpu_seconds));
    commands.truncate(SHOWN_COMMANDS);
    commands
}

/// A step is on it once, however many nodes it was on.
fn timeline(job: &JobRecord, dossiers: &[(Name, Dossier)], notes: Vec<Moment>) -> Vec<Moment> {
    let (mut moments, mut steps) =
        ([job.events.clone(), notes].concat(), BTreeMap::<&String, Moment>::new());
    for moment in dossiers.iter().flat_map(|(_, dossier)| &dossier.moments) {
        if moment.kind == MomentKind::Step {
            let step = steps.entry(&moment.label).or_insert_with(|| moment.clone());
            step.at = step.at.min(moment.at);
            step.until = step.until.zip(moment.until).map(|(a, b)| a.max(b)).or(job.ended_at);
        } else {
            moments.push(moment.clone());
        }
    }
    moments.extend(steps.into_values());
    // A wide job's own marks must not crowd out what was done to it.
    let is_jobs_own = |moment: &Moment| matches!(moment.kind, MomentKind::Step | MomentKind::Mark);
    moments.sort_by_key(|moment| (is_jobs_own(moment), moment.at));
    let omitted = moments.split_off(moments.len().min(SHOWN_MOMENTS));
    if let Some(&Moment { at, .. }) = omitted.first() {
        let label = format!("{} more from here on, not shown", omitted.len());
        moments.push(Moment { kind: MomentKind::Event, label, at, until: None });
    }
    moments.sort_by_key(|moment| moment.at);
    moments
}

/// The view with an analysis, which has no findings yet.
pub(crate) fn of(
    job: &JobRecord,
    view: JobView,
    summary: &Summary,
    recording: Option<&Recording>,
    (dossiers, notes): (&mut [(Name, Dossier)], Vec<Moment>),
) -> JobView {
    let is_withheld = misweighted::withhold_samples(job, dossiers);
    let keepers_peak = dossiers.iter().filter_map(|(_, dossier)| dossier.memory_peak_bytes).max();
    let sampled = summary.usage();
    let usage = Usage {
        cpu_seconds: job.usage.cpu_seconds.or(sampled.cpu_seconds),
        memory_peak_bytes: job
            .usage
            .memory_peak_bytes
            .max(sampled.memory_peak_bytes)
            .max(keepers_peak),
        read_bytes: job.usage.read_bytes.or(sampled.read_bytes),
        written_bytes: job.usage.written_bytes.or(sampled.written_bytes),
        energy_joules: job.usage.energy_joules.or(sampled.energy_joules),
    };
    let (recorded, mut effort) =
        (recording.into_iter().flat_map(|recording| &recording.0), Effort::default());
    dossiers.iter().for_each(|(_, dossier)| effort += dossier.effort);
    let metrics = summary
        .tallies
        .iter()
        .filter_map(|(name, tally)| Some((name.clone(), tally.statistics_of(name)?)));
    let unsampled = dossiers
        .iter()
        .find_map(|(node, dossier)| Some(format!("on {node}, {}", dossier.unsampled.as_ref()?)));
    let killed_below_limit = dossiers.iter().filter(|(_, dossier)| dossier.was_killed_below_limit);
    let analysis = Analysis {
        metrics: metrics
            .chain(recorded.clone().map(|(name, metric)| (name.clone(), metric.statistics)))
            .collect(),
        units: recorded.map(|(name, metric)| (name.clone(), metric.unit.clone())).collect(),
        ranks: ranks(job, &usage, dossiers),
        time: if dossiers.is_empty() { Spent::default() } else { spent(&effort) },
        lost: crate::losses::of(&view, summary, dossiers),
        unsampled: is_withheld.then(|| misweighted::REASON.into()).or(unsampled),
        killed_below_limit_on: killed_below_limit.map(|(node, _)| node.clone()).collect(),
        mpi: dossiers.iter().find_map(|(_, dossier)| dossier.mpi),
        commands: commands(dossiers),
        timeline: timeline(job, dossiers, notes),
        findings: Vec::new(),
        incomplete: summary.caveat_for(&summary.sketch),
    };
    JobView { usage, analysis: Some(analysis), ..view }
}

fn series(sketch: &Sketch, points: usize) -> BTreeMap<String, SeriesFacts> {
    let bands = sketch.tracks.iter().map(|(name, Track { min, median, max, .. })| {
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
    let mut sketch = Sketch { tracks: bands.collect(), incomplete: None, ..*sketch };
    while sketch.points > points {
        sketch.halve();
    }
    let timed = |line: &Line| {
        let known = line.iter().enumerate().filter_map(|(point, value)| Some((point, (*value)?)));
        known
            .map(|(point, value)| (sketch.second(point), f64::from(value), sketch.interval_seconds))
            .collect()
    };
    let facts = |Track { min, median, max, .. }: &Track| SeriesFacts {
        min: timed(min),
        median: timed(median),
        max: timed(max),
    };
    sketch.tracks.iter().map(|(name, track)| (name.clone(), facts(track))).collect()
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
            Some(Gpu {
                name: member.name(),
                node: member.node.clone(),
                utilization: member.tally.mean()? / full,
            })
        })
    });
    let all = &mut view.analysis.get_or_insert_default().ranks;
    let ranks = Ranks::of(all);
    let hidden = if all.len() > MAX_RANKS_FOR_SCRIPTS { std::mem::take(all) } else { Vec::new() };
    let job = view.clone();
    view.analysis.get_or_insert_default().ranks.extend(hidden);
    let mut facts =
        Facts { job, nodes, ranks, gpus: gpus.collect(), series: series(&summary.sketch, points) };
    if view.origin.is_some() {
        translate(&mut facts);
    }
    facts
}

/// Gives scripts an imported job's CPU and memory under our names too.
fn translate(Facts { job, nodes, series, .. }: &mut Facts) {
    let (all, cpus) =
        (job.analysis.get_or_insert_default(), nodes.first().map_or(0, |one| one.cpus));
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
