//! Usage statistics: one pass over the roll of jobs.
//!
//! A job that crosses the edge of a period is split by its `shape`, which `splitting` finds. Where no
//! keeper measured a job's end, `unmeasured` fills in its usage from samples.

mod calendar;
mod shape;
mod splitting;
mod sum;
mod unmeasured;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_protocol::job::Usage;
use anthill_protocol::request::Refusal;
use anthill_protocol::usage::{Grouping, JobFacts, Ranking, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::{JobId, Name, User, units};
use jiff::Timestamp;

use self::calendar::Calendar;
pub(crate) use self::shape::Shape;
pub(crate) use self::splitting::EdgeCache;
use self::splitting::{Crossing, SampledShapes};
use self::sum::Sum;
pub(crate) use self::unmeasured::{Unmeasured, measured_rank};
use crate::History;
use crate::roll::{Line, Lines, OPEN, Part, Word};

/// In one answer. Rows by job come in several.
const MAX_ROWS: usize = 50_000;
const SORTED_JOBS: usize = 100;
const MAX_GROUPED_ROWS: usize = 400_000;

/// What only the queue and the nodes know.
#[derive(Default)]
pub struct Present {
    /// The CPUs that each node and each partition offers.
    pub nodes: BTreeMap<Name, u64>,
    pub partitions: BTreeMap<String, u64>,
    /// Each running job, with what it has used so far on the nodes that say.
    pub running: HashMap<JobId, Vec<(Name, Usage)>>,
}

/// A period, and a word or a job's id.
type Key = (usize, u64);

struct Pass<'a> {
    lines: &'a Lines,
    query: &'a UsageQuery,
    present: &'a Present,
    node_cpus: BTreeMap<Word, u64>,
    calendar: Calendar,
    /// From the cluster's first job until now, outside which it had nothing to offer.
    lifetime_ms: (i64, i64),
    zone: String,
    /// The user, account and partition that are asked for, each if any job has had that name.
    wanted: [Option<Option<Word>>; 3],
}

/// When the first job started, the first that was not imported, and the last ended.
#[derive(Clone, Copy)]
struct HistorySpan {
    first_ms: i64,
    first_own_ms: i64,
    last_ms: i64,
    now_ms: i64,
}

impl HistorySpan {
    fn of(lines: &Lines, now: Timestamp) -> Self {
        let now_ms = now.as_millisecond();
        let mut span = Self { first_ms: now_ms, first_own_ms: now_ms, last_ms: now_ms, now_ms };
        for line in lines.jobs.values() {
            let Some((first, last)) = line.parts.first().zip(line.parts.last()) else { continue };
            span.first_ms = span.first_ms.min(first.start_ms);
            if !line.is_imported {
                span.first_own_ms = span.first_own_ms.min(first.start_ms);
            }
            span.last_ms =
                span.last_ms.max(if last.end_ms == OPEN { last.start_ms } else { last.end_ms });
        }
        span
    }
}

impl History {
    pub async fn usage(&self, query: UsageQuery, present: Present) -> Result<UsageReport, Refusal> {
        // On a full disk, the report goes without the newest of those figures.
        let _ = self.fill_in_unmeasured().await;
        self.usage_at(query, present, Timestamp::now()).await
    }

    pub(crate) async fn usage_at(
        &self,
        query: UsageQuery,
        present: Present,
        now: Timestamp,
    ) -> Result<UsageReport, Refusal> {
        let span = self.with_store(move |store| {
            store.journal.roll.read().map(|lines| HistorySpan::of(&lines, now))
        });
        let asked = Arc::new((query, present, span.await?));
        let (mut crossings, underived) =
            self.with_pass(&asked, |pass| Ok(pass.lacking_shapes())).await?;
        if !underived.is_empty() {
            self.find_shapes(&underived).await?;
            crossings = self.with_pass(&asked, |pass| Ok(pass.lacking_shapes().0)).await?;
        }
        let sampled = self.sample_shapes(crossings).await?;
        self.with_pass(&asked, move |pass| pass.run(&sampled)).await
    }

    async fn with_pass<T: Send + 'static>(
        &self,
        asked: &Arc<(UsageQuery, Present, HistorySpan)>,
        work: impl FnOnce(&Pass) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let asked = asked.clone();
        self.with_store(move |store| {
            let (query, present, span) = &*asked;
            work(&begin_pass(&*store.journal.roll.read()?, query, present, *span)?)
        })
        .await
    }
}

fn begin_pass<'a>(
    lines: &'a Lines,
    query: &'a UsageQuery,
    present: &'a Present,
    HistorySpan { first_ms, first_own_ms, last_ms, now_ms }: HistorySpan,
) -> Result<Pass<'a>, Refusal> {
    let zone = units::parse_zone(query.zone.as_deref())
        .map_err(|error| Refusal::Invalid(error.to_string()))?;
    if query.from.zip(query.to).is_some_and(|(from, to)| from > to) {
        return Err(Refusal::Invalid("the period ends before it starts".into()));
    }
    let from_ms = query.from.map_or(first_ms, Timestamp::as_millisecond);
    let to_ms = query.to.map_or(last_ms + 1, Timestamp::as_millisecond);
    let nodes = present
        .nodes
        .iter()
        .filter_map(|(name, &cpus)| Some((lines.words.find(name.as_str())?, cpus)));
    let wanted = [&query.user, &query.account, &query.partition];
    Ok(Pass {
        lines,
        query,
        present,
        node_cpus: nodes.collect(),
        calendar: Calendar::new(from_ms, to_ms, query.every, &zone)?,
        lifetime_ms: (first_own_ms, now_ms),
        zone: zone.iana_name().or(query.zone.as_deref()).unwrap_or("local time").into(),
        wanted: wanted.map(|name| name.as_ref().map(|name| lines.words.find(name))),
    })
}

impl Pass<'_> {
    /// The jobs that the query's filters select.
    fn jobs(&self) -> impl Iterator<Item = (JobId, &Line)> {
        let is_selected = |line: &Line| {
            let mut owners = self.wanted.iter().zip([line.user, line.account, line.partition]);
            owners.all(|(wanted, own)| wanted.is_none_or(|word| word == Some(own)))
                && self
                    .query
                    .uid
                    .is_none_or(|uid| User::uid_matches(uid, self.lines.owner_uid(line)))
        };
        let jobs = self.lines.jobs.range(self.query.resume_at.unwrap_or(JobId::new(0))..);
        jobs.filter(move |(_, line)| is_selected(line)).map(|(&id, line)| (id, &**line))
    }

    /// Of what crosses an edge and has no shape in memory: the parts that may have samples, and the
    /// jobs that may have a summary or a recording.
    fn lacking_shapes(&self) -> (Vec<Crossing>, Vec<JobId>) {
        let (mut crossings, mut finished) = (Vec::new(), Vec::new());
        for (job, line) in self.jobs() {
            let unshaped = line.parts.iter().filter(|part| !line.has_shape_for(part));
            for part in unshaped.filter_map(|part| self.as_of_now(job, part)) {
                let edges_ms = self.calendar.edges_within(part.start_ms, part.end_ms);
                if edges_ms.is_empty() {
                    continue;
                }
                if line.is_last_attempt(&part) && finished.last() != Some(&job) {
                    finished.push(job);
                }
                if !line.is_imported
                    && let Ok(node) = self.lines.words.text(part.node).parse()
                {
                    crossings.push(Crossing { job, node, part, edges_ms: edges_ms.into() });
                }
            }
        }
        (crossings, finished)
    }

    fn run(&self, sampled: &SampledShapes) -> Result<UsageReport, Refusal> {
        let UsageQuery { by, sort, .. } = self.query;
        let by_default = (*by == Grouping::Job && *sort != Ranking::Key).then_some(SORTED_JOBS);
        let top = self.query.top.or(by_default).map(|top| top.min(MAX_ROWS));
        let (mut totals, mut groups) =
            (vec![Sum::NONE; self.calendar.labels.len()], HashMap::new());
        let (mut rows, mut pieces, mut next) = (Vec::<(Key, Sum)>::new(), Vec::new(), None);
        for (id, line) in self.jobs() {
            if top.is_none() && rows.len() >= MAX_ROWS {
                next = Some(id);
                break;
            }
            self.split(id, line, sampled, &mut pieces);
            let first = line.parts.first().map_or(0, |part| part.start_ms);
            let (began_in, wait) =
                (self.calendar.period_of(first), (first - line.submitted_ms).max(0) as f64 / 1e3);
            // An archive need not say when a job was submitted.
            let wait = if line.is_imported && wait == 0.0 { f64::NAN } else { wait };
            for in_period in pieces.chunk_by(|a, b| a.0.0 == b.0.0) {
                let period = in_period[0].0.0;
                let whole = |pieces: &[(Key, Sum)]| {
                    let mut sum = Sum::NONE;
                    pieces.iter().for_each(|(_, piece)| sum.add(piece));
                    sum.as_one_job((began_in == Some(period)).then_some(wait))
                };
                totals[period].add(&whole(in_period));
                for alike in in_period.chunk_by(|a, b| a.0 == b.0) {
                    match by {
                        Grouping::Job => rows.push((alike[0].0, whole(alike))),
                        _ => groups.entry(alike[0].0).or_insert(Sum::NONE).add(&whole(alike)),
                    }
                }
            }
            if groups.len() > MAX_GROUPED_ROWS {
                return Err(Refusal::Invalid(format!(
                    "that is over {MAX_GROUPED_ROWS} rows, so ask for fewer periods"
                )));
            }
            if let Some(top) = top.filter(|top| rows.len() > 2 * top + 1000) {
                self.keep_first(&mut rows, top);
            }
        }
        rows.extend(groups);
        self.keep_first(&mut rows, top.unwrap_or(usize::MAX));
        rows.sort_by_key(|((period, _), _)| *period);

        let cpus = self.present.nodes.values().sum();
        let totals = totals
            .iter()
            .enumerate()
            .map(|(period, sum)| self.row("total".into(), period, sum, cpus));
        let rows = rows.iter().map(|(key, sum)| self.keyed_row(*key, sum, cpus));
        Ok(UsageReport {
            rows: rows.collect(),
            totals: totals.collect(),
            zone: self.zone.clone(),
            cpus,
            next,
        })
    }

    /// Fills `pieces` with what the job adds under each key, in their order.
    fn split(&self, id: JobId, line: &Line, sampled: &SampledShapes, pieces: &mut Vec<(Key, Sum)>) {
        pieces.clear();
        let even = Shape::default();
        for part in line.parts.iter().filter_map(|part| self.as_of_now(id, part)) {
            let seconds = (part.end_ms - part.start_ms - part.suspended_ms).max(0) as f64 / 1e3;
            let is_here = !line.is_imported && self.node_cpus.contains_key(&part.node);
            let key = match self.query.by {
                // A name's former holder has a row apart, with the uid plus one in the high half.
                Grouping::User => {
                    let former = self.lines.former_uid(line).map_or(0, |uid| u64::from(uid) + 1);
                    former << Word::BITS | u64::from(line.user)
                }
                Grouping::Account => line.account.into(),
                Grouping::Partition => line.partition.into(),
                Grouping::Node => part.node.into(),
                Grouping::Job => id.key(),
            };
            let shape = match line.shape.get().filter(|_| line.is_last_attempt(&part)) {
                Some(stored) => stored.as_deref(),
                None => sampled.get(&(id, part.start_ms, part.node)),
            };
            let shape = shape.unwrap_or(&even);
            pieces.extend(self.calendar.shares(part.start_ms, part.end_ms).map(
                |(period, time)| {
                    let share = shape.held.part_in(&time);
                    let allocated = f64::from(part.cpus) * seconds * share;
                    let sum = Sum {
                        allocated,
                        allocated_here: if is_here { allocated } else { 0.0 },
                        used: part.cpu_seconds * shape.cpu.part_in(&time),
                        measured: if part.cpu_seconds.is_nan() { f64::NAN } else { allocated },
                        memory: part.memory_bytes * seconds * share,
                        memory_peak: part.memory_peak_bytes,
                        energy: part.energy_joules * shape.energy.part_in(&time),
                        gpus: f64::from(line.gpus) * seconds * share,
                        ..Sum::NONE
                    };
                    ((period, key), sum)
                },
            ));
        }
        pieces.sort_by_key(|(key, _)| *key);
    }

    /// A part that is open counts only if the queue has its job running.
    fn as_of_now(&self, id: JobId, part: &Part) -> Option<Part> {
        if part.end_ms != OPEN {
            return Some(*part);
        }
        let node = self.lines.words.text(part.node);
        let so_far = self.present.running.get(&id)?.iter().find(|(name, _)| name.as_str() == node);
        let usage = so_far.map(|(_, usage)| *usage).unwrap_or_default();
        Some(Part {
            end_ms: self
                .lifetime_ms
                .1
                .min(self.lines.jobs.get(&id)?.suspended_at_ms)
                .max(part.start_ms),
            cpu_seconds: usage.cpu_seconds.unwrap_or(part.cpu_seconds),
            energy_joules: usage.energy_joules.unwrap_or(part.energy_joules),
            memory_peak_bytes: usage
                .memory_peak_bytes
                .map_or(part.memory_peak_bytes, |bytes| bytes as f64),
            ..*part
        })
    }

    fn keep_first(&self, rows: &mut Vec<(Key, Sum)>, count: usize) {
        let name = |&(_, key): &Key| match self.query.by {
            Grouping::Job => ("", key),
            _ => (self.lines.words.text(key as Word), key >> Word::BITS),
        };
        let weight = |sum: &Sum| sum.weight(self.query.sort);
        rows.sort_by(|(a, ours), (b, theirs)| {
            weight(theirs).total_cmp(&weight(ours)).then_with(|| name(a).cmp(&name(b)))
        });
        rows.truncate(count);
    }

    fn row(&self, key: String, period: usize, sum: &Sum, cpus: u64) -> UsageRow {
        let offered = cpus as f64 * self.calendar.seconds(period, self.lifetime_ms);
        sum.row(key, self.calendar.labels[period].clone(), offered)
    }

    fn keyed_row(&self, (period, key): Key, sum: &Sum, all_cpus: u64) -> UsageRow {
        if self.query.by == Grouping::Job {
            let id = JobId::from_key(key);
            return UsageRow {
                job: self.facts(id),
                ..self.row(id.to_string(), period, sum, all_cpus)
            };
        }
        let name = self.lines.words.text(key as Word);
        let cpus = match self.query.by {
            Grouping::Node => self.node_cpus.get(&(key as Word)).copied(),
            Grouping::Partition => self.present.partitions.get(name).copied(),
            _ => Some(all_cpus),
        };
        let label = match (key >> Word::BITS).checked_sub(1) {
            Some(uid) => format!("{name} (uid {uid})"),
            None => name.into(),
        };
        self.row(label, period, sum, cpus.unwrap_or(0))
    }

    fn facts(&self, id: JobId) -> Option<JobFacts> {
        let (line, text) =
            (self.lines.jobs.get(&id)?, |word| self.lines.words.text(word).to_owned());
        let last = line.parts.iter().rev().find_map(|part| self.as_of_now(id, part))?;
        let with_it = line.parts.iter().filter(|part| part.start_ms == last.start_ms);
        Some(JobFacts {
            name: text(line.name),
            user: text(line.user),
            account: text(line.account),
            partition: text(line.partition),
            state: line.state,
            submitted_at: Timestamp::from_millisecond(line.submitted_ms).ok()?,
            started_at: Timestamp::from_millisecond(last.start_ms).ok()?,
            elapsed_seconds: (last.end_ms - last.start_ms - last.suspended_ms).max(0) as f64 / 1e3,
            cpus: with_it.map(|part| u64::from(part.cpus)).sum(),
            time_limit_seconds: (line.time_limit_seconds > 0)
                .then_some(line.time_limit_seconds.into()),
        })
    }
}
