//! Shows a reaction the stored samples, second by second, as if they were live.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anthill_plugins::reactions::{
    Fact, JobFacts, JobNow, NodeNow, Reaction, Rehearsal, World, facts,
};
use anthill_protocol::alert::{Alert, Replay};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobRecord;
use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::readings::Readings;
use anthill_protocol::request::Refusal;
use anthill_protocol::units::format_duration;
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;

use crate::gather::{Gathered, Wanted};
use crate::segment::Grain;
use crate::{History, block};

const DEFAULT_SPAN_SECONDS: i64 = 24 * 3600;
const MAX_NODE_SECONDS: i64 = 10_000_000;
/// So many are in memory at once.
const SLICE_NODE_SECONDS: i64 = 200_000;
const MAX_ALERTS: usize = 10_000;

/// A node's samples in some seconds, by the second.
fn unpack(gathered: &Gathered, seconds: &Range<i64>) -> BTreeMap<i64, Readings> {
    let mut samples = BTreeMap::new();
    for (_, bytes) in gathered.blocks.iter().filter(|(extent, _)| extent.grain == Grain::Raw) {
        let Ok(columns) = block::decode(bytes, |_| true) else { continue };
        let keys: Arc<[SeriesKey]> = columns.series.iter().map(|(key, _)| key.clone()).collect();
        for (row, (second, &clock_ms)) in columns.seconds.iter().zip(&columns.clocks_ms).enumerate()
        {
            let value = |(key, values): &(SeriesKey, Vec<Option<i64>>)| {
                values.get(row).copied().flatten().map_or(f64::NAN, |stored| key.value(stored))
            };
            if seconds.contains(second) {
                samples.insert(
                    *second,
                    Readings {
                        clock_ms,
                        keys: keys.clone(),
                        values: columns.series.iter().map(value).collect(),
                    },
                );
            }
        }
    }
    samples
}

fn jobs_in(sample: &Readings) -> impl Iterator<Item = JobId> {
    sample
        .known()
        .filter(|(key, _)| key.metric == metric::ELAPSED.name)
        .filter_map(|(key, _)| key.job)
}

struct Stage {
    rehearsal: Rehearsal,
    nodes: Vec<Name>,
    /// Each node's last sample so far, with its second.
    last: Vec<Option<(i64, Readings)>>,
}

impl Stage {
    /// Returns how many alerts there have been.
    fn play(
        &mut self,
        seconds: Range<i64>,
        mut samples: Vec<BTreeMap<i64, Readings>>,
        jobs: HashMap<JobId, JobRecord>,
    ) -> usize {
        let known: HashMap<_, _> = jobs
            .iter()
            .map(|(id, job)| (*id, (Arc::new(JobFacts::of(job)), job.suspensions())))
            .collect();
        let mut alerts = 0;
        for second in seconds {
            let (at, mut places) = (
                Timestamp::from_second(second).unwrap_or_default(),
                BTreeMap::<JobId, Vec<usize>>::new(),
            );
            let nodes = self.nodes.iter().zip(&mut self.last).zip(&mut samples).enumerate().map(
                |(place, ((name, last), samples))| {
                    *last = samples.remove(&second).map(|sample| (second, sample)).or(last.take());
                    let silent = last.as_ref().map(|(then, _)| second - then);
                    let jobs: Vec<JobId> =
                        last.iter().flat_map(|(_, sample)| jobs_in(sample)).collect();
                    jobs.iter().for_each(|job| places.entry(*job).or_default().push(place));
                    let facts = facts(
                        second,
                        [
                            (Fact::SilentSeconds, silent.map(|seconds| seconds as f64)),
                            (Fact::Jobs, Some(jobs.len() as f64)),
                        ],
                    );
                    let samples = last
                        .as_ref()
                        .filter(|(then, _)| second - then <= 2)
                        .map(|(_, sample)| sample.clone());
                    NodeNow { name: name.clone(), samples, facts: Some(facts), jobs }
                },
            );
            let nodes = nodes.collect();
            let jobs = places.into_iter().filter_map(|(id, nodes)| {
                let (facts, suspensions) =
                    known.get(&id).filter(|_| jobs[&id].ended_at.is_none_or(|end| at <= end))?;
                let is_suspended =
                    suspensions.iter().any(|(from, to)| *from <= at && to.is_none_or(|to| at < to));
                Some(JobNow { facts: facts.clone(), nodes, is_suspended })
            });
            alerts = self
                .rehearsal
                .step(&World { at, second, nodes, jobs: jobs.collect(), ..World::default() }, true);
            if alerts > MAX_ALERTS {
                break;
            }
        }
        alerts
    }
}

impl History {
    /// Over the samples that are still at full resolution. `replay` names the nodes.
    pub async fn replay(
        &self,
        Replay { name, source, nodes, from, to }: Replay,
    ) -> Result<Vec<Alert>, Refusal> {
        let invalid = |why: String| Err(Refusal::Invalid(why));
        let reaction =
            Reaction::check(&name, &source).map_err(|error| Refusal::Invalid(error.to_string()))?;
        let (nodes, now): (Vec<Name>, _) = (nodes.into_iter().collect(), Timestamp::now());
        let (longest, to) =
            (MAX_NODE_SECONDS / nodes.len().max(1) as i64, to.unwrap_or(now).min(now).as_second());
        let from = from.map_or(to - DEFAULT_SPAN_SECONDS, Timestamp::as_second);
        if from >= to {
            return invalid("the range ends before it starts, or has yet to begin".into());
        } else if to - from > longest {
            return invalid(format!(
                "a replay on these nodes may cover {}, so name fewer or a shorter range",
                format_duration(longest as f64)
            ));
        } else if from < self.highest_floor() {
            return invalid("that goes back to where only rollups are left, so start later".into());
        }
        let wanted = Wanted::of_everyone(
            reaction.metrics().into_iter().chain([metric::ELAPSED.name.into()]).collect(),
        );
        let slice = (SLICE_NODE_SECONDS / nodes.len().max(1) as i64).clamp(60, 3600);
        let mut stage = Stage {
            rehearsal: Rehearsal::new(&name, &source),
            last: vec![None; nodes.len()],
            nodes,
        };
        for start in (from..to).step_by(slice as usize) {
            let seconds = start..to.min(start + slice);
            let gathered = self.gather(&stage.nodes, &wanted, &seconds).await?;
            if let Some(caveat) = gathered.iter().find_map(|node| node.caveat.clone()) {
                return Err(Refusal::NotNow(caveat));
            }
            let span = seconds.clone();
            let samples: Vec<_> =
                off_thread(move || gathered.iter().map(|node| unpack(node, &span)).collect()).await;
            let last = stage.last.iter().flatten().map(|(_, sample)| sample);
            let ids: BTreeSet<JobId> =
                samples.iter().flat_map(BTreeMap::values).chain(last).flat_map(jobs_in).collect();
            let mut jobs = HashMap::new();
            for id in ids {
                jobs.extend(self.job(id).await?.map(|job| (id, job)));
            }
            let alerts;
            (alerts, stage) = off_thread(move || (stage.play(seconds, samples, jobs), stage)).await;
            if alerts > MAX_ALERTS {
                return invalid(format!("it would have raised over {MAX_ALERTS} alerts"));
            }
        }
        Ok(stage.rehearsal.alerts())
    }
}
