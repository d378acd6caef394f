//! The series that describe Anthill and its queue, as opposed to those that agents sample.

/// A metric's name and its description.
pub type Family = (&'static str, &'static str);

pub const JOB_INFO: Family =
    ("anthill_job_info", "A running job's name, user, account and partition, as labels.");
pub const JOB_INFO_LABELS: [&str; 5] = ["job_id", "name", "user", "account", "partition"];
pub const JOBS: Family = ("anthill_jobs", "Unfinished jobs, by partition and state.");
/// The states that [`JOBS`] has for every partition, even when no job is in them.
pub const JOB_STATES: [&str; 3] = ["pending", "running", "suspended"];
pub const NODE_STATE: Family = ("anthill_node_state", "The node's state, as a label.");
pub const NODE_CPUS: Family = ("anthill_node_cpus", "CPUs that the node offers to jobs.");
pub const NODE_CPUS_ALLOCATED: Family = ("anthill_node_cpus_allocated", "CPUs allocated to jobs.");
pub const NODE_GPUS: Family = ("anthill_node_gpus", "GPUs that the node offers to jobs.");
pub const NODE_GPUS_ALLOCATED: Family = ("anthill_node_gpus_allocated", "GPUs allocated to jobs.");
/// This is only in PromQL. A Prometheus that scrapes Anthill makes its own.
pub const UP: Family = ("up", "Whether the node has sent a sample within the last minute.");

/// One series' current value.
pub struct Figure {
    pub family: Family,
    pub labels: Vec<(&'static str, String)>,
    pub value: f64,
}

#[derive(Default)]
pub struct Figures(pub Vec<Figure>);

impl Figures {
    pub fn add<'a>(
        &mut self,
        family: Family,
        labels: impl IntoIterator<Item = (&'static str, &'a str)>,
        value: f64,
    ) {
        let labels = labels.into_iter().map(|(name, value)| (name, value.into())).collect();
        self.0.push(Figure { family, labels, value });
    }
}
