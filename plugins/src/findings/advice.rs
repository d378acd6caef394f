//! Turns the changes that findings propose to a job's options into advice that can be followed.
//!
//! A script declares the change that it wants as an [`OptionChange`]. The change is advised only if
//! it alters the job's request, only as far as the cluster would accept it, and only if no earlier
//! finding has advised on the same option. The cluster would accept each piece of advice alone, and
//! also together with all the others.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::api::view::JobView;
use anthill_protocol::job::resources::Resources;
use serde::Deserialize;

use super::options::{Dialect, JobOption};

/// The word in a sentence that the advised options replace.
const PLACEHOLDER: &str = "{option}";
/// The most sentences in one finding's advice. Later ones are ignored, since each may cost many
/// queries to the scheduler.
const MAX_SENTENCES: usize = 8;
const UNKNOWN_LIMITS: &str = "Check that the cluster's limits allow that.";
/// Advice leaves a job this many times the memory that it needed.
const MEMORY_MARGIN: f64 = 1.25;

/// Tells whether the cluster would accept a request from a job's user.
pub type Admission = Arc<dyn Fn(&Resources) -> bool + Send + Sync>;

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "advice must be a string, or a list of strings and of maps with `say` and either \
                 `raise` or `lower`"
)]
pub(super) enum Advice {
    Text(String),
    Sentences(Vec<Sentence>),
}

#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Sentence {
    Text(String),
    OptionChange(OptionChange),
}

/// A change that a script would like to advise. Memory is in bytes for each node.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OptionChange {
    #[serde(default)]
    raise: BTreeMap<JobOption, f64>,
    #[serde(default)]
    lower: BTreeMap<JobOption, f64>,
    say: String,
    /// What to say if the change is impossible, or would change nothing.
    otherwise: Option<String>,
}

/// New values for some of a job's options.
type Changes = BTreeMap<JobOption, u64>;

fn changed(request: &Resources, changes: &Changes) -> Resources {
    let mut request = request.clone();
    for (option, &value) in changes {
        option.set(&mut request, value);
    }
    request
}

/// Writes the advice for one job's findings. Pass it the findings in order of importance, since the
/// first to advise on an option wins.
pub(super) struct Advisor<'a> {
    job: &'a JobView,
    request: Resources,
    /// Checks requests against the cluster's limits. This is `None` if the cluster would not accept
    /// even the job's own request, as when the job was imported or its partition is gone. The
    /// limits that apply to the job are then unknown.
    admission: Option<&'a Admission>,
    advised: Changes,
}

impl<'a> Advisor<'a> {
    pub(super) fn new(
        job: &'a JobView,
        request: &Resources,
        admission: Option<&'a Admission>,
    ) -> Self {
        let mut request = request.clone();
        if request.max_cpus.is_some() {
            JobOption::Cpus.set(&mut request, job.requested.cpus_per_task.into());
        }
        let admission = admission.filter(|accepts| accepts(&request));
        Self { job, request, admission, advised: Changes::new() }
    }

    /// Returns the text of a finding's advice, or `None` if none of its sentences is left.
    pub(super) fn word(&mut self, advice: Advice) -> Option<String> {
        let sentences = match advice {
            Advice::Text(text) => return Some(text),
            Advice::Sentences(sentences) => sentences,
        };
        let texts = sentences.into_iter().take(MAX_SENTENCES).filter_map(|one| match one {
            Sentence::Text(text) => Some(text),
            Sentence::OptionChange(change) => self.word_change(change),
        });
        let texts: Vec<String> = texts.filter(|text| !text.is_empty()).collect();
        (!texts.is_empty()).then(|| texts.join(" "))
    }

    fn word_change(&mut self, change: OptionChange) -> Option<String> {
        let is_settled = |option: &JobOption| self.is_settled(*option);
        // Say nothing for a reservation, which is not submitted with a job's options, or about an
        // option that earlier advice has settled.
        if self.job.id.is_reservation()
            || change.raise.keys().chain(change.lower.keys()).any(is_settled)
        {
            return None;
        }
        let Some(changes) = self.nearest_possible(self.real_changes(&change)) else {
            return change.otherwise;
        };
        let dialect = Dialect::of(self.job);
        let options = changes.iter().map(|(one, &value)| one.text(value, &self.request, dialect));
        let text = change.say.replacen(PLACEHOLDER, &options.collect::<Vec<_>>().join(" "), 1);
        // For a job that ran under Slurm, Anthill knows the nodes' sizes but not the partitions'
        // time limits, so advice on time is unchecked.
        let is_unchecked = |option: &JobOption| {
            self.admission.is_none() || *option == JobOption::Time && self.job.slurm_id.is_some()
        };
        let has_caveat = change.raise.keys().any(is_unchecked);
        self.advised.extend(changes);
        Some(if has_caveat { format!("{text} {UNKNOWN_LIMITS}") } else { text })
    }

    /// Whether earlier advice rules out further advice on this option. Advice to hold fewer CPUs
    /// also rules out `--exclusive`, which would undo it.
    fn is_settled(&self, option: JobOption) -> bool {
        let cpus = |request: &Resources| {
            u64::from(request.counted_tasks()) * u64::from(request.counted_cpus())
        };
        self.advised.contains_key(&option)
            || option == JobOption::Exclusive
                && cpus(&changed(&self.request, &self.advised)) < cpus(&self.request)
    }

    fn current(&self, option: JobOption, request: &Resources) -> Option<u64> {
        let used = (option == JobOption::Nodes).then_some(self.job.requested.nodes.into());
        option.get(request).or(used)
    }

    /// Rounds the proposed values, and keeps those that really raise or lower their option as the
    /// script intended.
    fn real_changes(&self, change: &OptionChange) -> Changes {
        let mut changes = Changes::new();
        for (wanted, is_raise) in [(&change.lower, false), (&change.raise, true)] {
            for (&option, &amount) in wanted {
                let value = match option {
                    JobOption::Memory => self.memory_value(amount, &self.advised),
                    _ => option.round_up(amount),
                };
                let current = self.current(option, &changed(&self.request, &changes));
                if current.is_none_or(|now| if is_raise { value > now } else { value < now }) {
                    changes.insert(option, value);
                }
            }
        }
        changes
    }

    /// The most CPUs that `request` would hold on one node.
    fn cpus_on_node(&self, request: &Resources) -> u64 {
        let tasks = request.counted_tasks();
        let placed = self.job.allocation.iter().map(|share| share.tasks).max().unwrap_or(tasks);
        let on_node = request.nodes.map_or(placed.min(tasks), |nodes| tasks.div_ceil(nodes.max(1)));
        (u64::from(on_node) * u64::from(request.counted_cpus())).max(1)
    }

    /// The value of the memory option that gives a node `bytes`, with or without `changes`.
    fn memory_value(&self, bytes: f64, changes: &Changes) -> u64 {
        if self.request.memory_per_cpu_bytes.is_none() {
            return JobOption::Memory.round_up(bytes);
        }
        let after = changed(&self.request, changes);
        let cpus = self.cpus_on_node(&after).min(self.cpus_on_node(&self.request));
        JobOption::Memory.round_up(bytes / cpus as f64)
    }

    /// Adds any further changes that `changes` make necessary. Returns them all if they can be
    /// advised.
    fn complete(&self, mut changes: Changes) -> Option<Changes> {
        let alone = changed(&self.request, &changes);
        if alone.nodes.is_some_and(|nodes| nodes > alone.counted_tasks()) {
            changes.insert(JobOption::Nodes, alone.counted_tasks().into());
        }
        // If memory is requested per CPU, fewer CPUs also mean less memory. Raise the memory per
        // CPU where needed, or the job would be killed.
        let alone = changed(&self.request, &changes);
        if let Some(each) = self.request.memory_per_cpu_bytes
            && self.cpus_on_node(&alone) < self.cpus_on_node(&self.request)
        {
            let had = each as f64 * self.cpus_on_node(&self.request) as f64;
            let peak = self.job.usage.memory_peak_bytes.map(|peak| MEMORY_MARGIN * peak as f64);
            let mut all = self.advised.clone();
            all.extend(&changes);
            let needed = self.memory_value(peak.unwrap_or(had).min(had), &all);
            if needed > each || self.advised.contains_key(&JobOption::Memory) {
                changes.insert(JobOption::Memory, needed);
            }
        }
        if changes.keys().any(|option| self.advised.contains_key(option)) {
            return None;
        }
        let alone = changed(&self.request, &changes);
        let together = changed(&alone, &self.advised);
        let is_accepted =
            self.admission.is_none_or(|accepts| accepts(&alone) && accepts(&together));
        is_accepted.then_some(changes)
    }

    /// Returns `changes` if they are possible. Otherwise, a change to one option is moved back
    /// towards the job's own value until it is.
    fn nearest_possible(&self, changes: Changes) -> Option<Changes> {
        let (&option, &wanted) = changes.first_key_value()?;
        let is_single = changes.len() == 1;
        let whole = self.complete(changes);
        if whole.is_some() || !is_single {
            return whole;
        }
        let used = self.job.usage.memory_peak_bytes.filter(|_| option == JobOption::Memory);
        let current = self.current(option, &self.request).or(used)?;
        // `sbatch` rounds a time limit up to whole minutes.
        let is_in_minutes = option == JobOption::Time && Dialect::of(self.job) == Dialect::Slurm;
        let step = if is_in_minutes { 60 } else { option.step() };
        // Search by bisection. `refused` and `accepted` count steps from the wanted value back
        // towards the current one.
        let mut refused = 0;
        let mut accepted = wanted.abs_diff(current).div_ceil(step);
        let mut best = None;
        while refused + 1 < accepted {
            let middle = refused.midpoint(accepted);
            let back = middle * step;
            let value = if wanted > current { wanted - back } else { wanted + back };
            match self.complete([(option, value)].into()) {
                Some(changes) => {
                    accepted = middle;
                    best = Some(changes);
                }
                None => refused = middle,
            }
        }
        best
    }
}
