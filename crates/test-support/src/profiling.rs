//! Runs the real applications in `tests/applications` as jobs, and reads their profiles.

use std::fs;
use std::process::Command;

use crate::harness::{Cluster, REPOSITORY, eventually, succeeded, text};

const PROFILER_NAME: &str = "anthill-profile";

impl Cluster {
    /// Builds an application and its input in a folder of its own. Returns the shell command that
    /// runs it for about `seconds`, and writes its pid to `NAME/pid`.
    pub fn prepare_application(&self, name: &str, seconds: u32) -> String {
        let folder = self.path(name);
        fs::create_dir_all(&folder).unwrap();
        let script = format!("{REPOSITORY}/tests/applications/run");
        let mut prepare = Command::new(&script);
        prepare.args(["prepare", name, &seconds.to_string()]).current_dir(&folder);
        succeeded(prepare.output().unwrap());
        format!("cd {name}; echo $$ >pid; exec '{script}' start {name} {seconds}")
    }

    /// Returns each of a job's stacks, from its command inwards, with its share of the CPU time.
    pub fn folded_stacks(&self, id: &str) -> Vec<(Vec<String>, f64)> {
        parse_folded(&self.ok(&["profile", id, "--format", "folded"]))
    }
}

/// Parses folded stacks, and scales their weights to add up to 1.
pub fn parse_folded(folded: &str) -> Vec<(Vec<String>, f64)> {
    let lines = folded.lines().filter_map(|line| line.rsplit_once(' '));
    let stacks = Vec::from_iter(lines.map(|(frames, weight)| {
        (Vec::from_iter(frames.split(';').map(String::from)), weight.parse::<f64>().unwrap())
    }));
    let total: f64 = stacks.iter().map(|(_, weight)| weight).sum();
    stacks.into_iter().map(|(frames, weight)| (frames, weight / total)).collect()
}

/// The share of `stacks` that have a frame of this name.
pub fn share_with_frame(stacks: &[(Vec<String>, f64)], name: &str) -> f64 {
    let matching = stacks.iter().filter(|(frames, _)| frames.iter().any(|frame| frame == name));
    matching.fold(0.0, |sum, (_, share)| sum + share)
}

/// The ids of one job's supervisor and profiler process.
pub struct JobProcesses {
    pub supervisor: u32,
    pub profiler: u32,
}

impl JobProcesses {
    /// Finds both processes from the pid of the job's script.
    pub fn of(script: u32) -> Self {
        let mut found = None;
        eventually("the profiler has started", || {
            found = Self::find(script);
            found.is_some()
        });
        found.unwrap()
    }

    fn find(script: u32) -> Option<Self> {
        let above = std::iter::successors(parent(script), |&pid| parent(pid));
        // Stop below the cluster's own processes, so as never to find another test's.
        let ancestors = Vec::from_iter(above.take_while(|&pid| name(pid).starts_with("anthill")));
        let mut nearby = ancestors.iter().flat_map(|&pid| [vec![pid], children(pid)].concat());
        Some(Self {
            profiler: nearby.find(|&pid| name(pid) == PROFILER_NAME)?,
            supervisor: *ancestors.iter().find(|&&pid| name(pid) != PROFILER_NAME)?,
        })
    }
}

fn read(path: String) -> String {
    text(&fs::read(path).unwrap_or_default())
}

fn name(pid: u32) -> String {
    read(format!("/proc/{pid}/comm")).trim().into()
}

/// The first number in a line of a process's `status` file.
pub fn status_field(pid: u32, field: &str) -> Option<u64> {
    let status = read(format!("/proc/{pid}/status"));
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

fn parent(pid: u32) -> Option<u32> {
    status_field(pid, "PPid").map(|parent| parent as u32)
}

fn children(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = threads.map(|thread| read(format!("{}/children", thread.path().display())));
    lists.collect::<String>().split_whitespace().map(|child| child.parse().unwrap()).collect()
}
