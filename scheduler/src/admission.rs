//! Which jobs may join the queue.

use std::collections::BTreeMap;

use anthill_protocol::job::{JobSpec, MAX_ARGUMENT_BYTES, MAX_NAME_BYTES, MAX_SCRIPT_BYTES};
use anthill_protocol::request::Refusal;
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::{Name, User};

use crate::Node;

const MAX_UNFINISHED_JOBS: usize = 200_000;
const MAX_PATH_BYTES: usize = 4096;
const MAX_LIST_BYTES: usize = 256 << 10;
/// Less cannot hold a shell, and a job that dies before it starts teaches its owner nothing.
const MIN_MEMORY_BYTES: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
enum Rejection {
    #[error("the job has no command")]
    NoCommand,
    #[error("the job must ask for at least one CPU")]
    NoCpus,
    #[error("the job must ask for at least {} of memory", format_size(MIN_MEMORY_BYTES))]
    TooLittleMemory,
    #[error("the job's {part} is over the limit of {}", format_size(*limit as u64))]
    TooLarge { part: &'static str, limit: usize },
    #[error("the queue is full, with {MAX_UNFINISHED_JOBS} jobs")]
    QueueFull,
    #[error("the cluster has no nodes yet")]
    NoNodes,
    #[error("root's jobs run only on managed nodes with `allow_root_jobs = true` in anthill.toml")]
    Root,
    #[error("the cluster has only workstations, which run only jobs that name them with --on")]
    OnlyWorkstations,
    #[error("the job needs {wanted}, but the largest node that it may use has {largest}")]
    NeverFits { wanted: String, largest: String },
}

impl From<Rejection> for Refusal {
    fn from(rejection: Rejection) -> Self {
        Self::Invalid(rejection.to_string())
    }
}

pub(crate) fn check(
    user: &User,
    spec: &JobSpec,
    nodes: &BTreeMap<Name, Node>,
    unfinished_jobs: usize,
) -> Result<(), Refusal> {
    check_sizes(spec)?;
    if unfinished_jobs >= MAX_UNFINISHED_JOBS {
        return Err(Rejection::QueueFull.into());
    }
    let wanted = &spec.resources;
    if let Some(unknown) = wanted.on.iter().find(|name| !nodes.contains_key(name)) {
        return Err(Refusal::NoSuchNode(unknown.clone()));
    }
    let offers = nodes
        .iter()
        .filter(|(name, node)| node.is_allowed(name, user, wanted))
        .map(|(_, node)| (node.inventory.offered_cpus, node.inventory.offered_memory_bytes));
    let none = match user.uid {
        _ if nodes.is_empty() => Rejection::NoNodes,
        0 => Rejection::Root,
        _ => Rejection::OnlyWorkstations,
    };
    let most_cpus = offers.clone().map(|(cpus, _)| cpus).max().ok_or(none)?;
    let wide_enough = offers.filter(|&(cpus, _)| cpus >= wanted.counted_cpus());
    match (wide_enough.map(|(_, memory)| memory).max(), wanted.memory_bytes) {
        (None, _) => Err(Rejection::NeverFits {
            wanted: format_count(wanted.counted_cpus(), "CPU"),
            largest: most_cpus.to_string(),
        })?,
        (Some(largest), Some(memory)) if memory > largest => Err(Rejection::NeverFits {
            wanted: format!("{} of memory", format_size(memory)),
            largest: format_size(largest),
        })?,
        _ => Ok(()),
    }
}

fn check_sizes(spec: &JobSpec) -> Result<(), Rejection> {
    let program = &spec.program;
    if program.arguments.is_empty() {
        return Err(Rejection::NoCommand);
    }
    if spec.resources.cpus == Some(0) {
        return Err(Rejection::NoCpus);
    }
    if spec.resources.memory_bytes.is_some_and(|bytes| bytes < MIN_MEMORY_BYTES) {
        return Err(Rejection::TooLittleMemory);
    }
    let variables = program.environment.iter().flat_map(|(name, value)| [name, value]);
    let arguments = program.arguments.iter().chain(variables).map(|text| text.len() + 1).sum();
    let sizes = [
        ("name", spec.name.len(), MAX_NAME_BYTES),
        ("script", program.script.as_ref().map_or(0, |script| script.len()), MAX_SCRIPT_BYTES),
        ("command with its environment", arguments, MAX_ARGUMENT_BYTES),
        (
            "list of nodes",
            spec.resources.on.iter().map(|n| n.as_str().len() + 1).sum(),
            MAX_LIST_BYTES,
        ),
        ("folder's path", program.folder.len(), MAX_PATH_BYTES),
        ("output path", program.output.as_ref().map_or(0, String::len), MAX_PATH_BYTES),
    ];
    match sizes.into_iter().find(|(_, size, limit)| size > limit) {
        Some((part, _, limit)) => Err(Rejection::TooLarge { part, limit }),
        None => Ok(()),
    }
}
