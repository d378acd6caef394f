//! Distinguishes an out-of-memory kill at the job's own limit from one caused by a shortage outside
//! the job.
//!
//! A cgroup's `oom_kill` counter is not enough, since it counts the victims of every OOM killer:
//! its own, an ancestor's and the node's.

use std::path::Path;
use std::time::{Duration, Instant};

use anthill_profiler::process::read_kernel_file;
use anthill_protocol::Name;
use anthill_protocol::job::NODE_OUT_OF_MEMORY;
use anthill_protocol::units::format_size;

use crate::containment::Cgroup;

/// How far below the memory limit a cgroup's peak may be, and still count as having reached it. The
/// allocation that fails can be of several pages.
const LIMIT_SLACK_BYTES: u64 = 1 << 20;
/// The longest time from an allocation failing at the job's limit to a kill that is blamed on that
/// limit. An older failure proves nothing, since page cache also brings a job to its limit,
/// harmlessly.
const MAX_KILL_DELAY: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum OomCause {
    OwnLimit,
    /// The node, or a cgroup above the job's, ran out of memory.
    Node,
}

impl OomCause {
    /// Builds the job's failure reason. `victim` is the rank that was killed, in a job with ranks.
    pub(crate) fn explain(self, node: &Name, victim: Option<u32>, limit: Option<u64>) -> String {
        let killed = victim.map_or("killed".into(), |rank| format!("rank {rank} was killed"));
        match (self, victim, limit.map(format_size)) {
            (Self::OwnLimit, Some(rank), Some(limit)) => {
                format!("rank {rank} on {node} was killed at the job's memory limit of {limit}")
            }
            (Self::OwnLimit, None, Some(limit)) => format!("killed at its memory limit of {limit}"),
            (Self::Node, _, Some(limit)) => format!(
                "{killed} because {node} {NODE_OUT_OF_MEMORY}, though the job was below its limit of {limit}"
            ),
            (_, _, None) => format!("{killed} because {node} {NODE_OUT_OF_MEMORY}"),
        }
    }
}

#[derive(Default)]
pub(super) struct OomDetector {
    /// In v1, the count of charges that failed at the limit, and when it was seen to rise.
    failed_charges: Option<(u64, Instant)>,
}

fn event_count(events: &str, name: &str) -> u64 {
    let count = events.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}

fn number(dir: &Path, file: &str) -> u64 {
    read_kernel_file(dir.join(file)).and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

impl OomDetector {
    /// Returns the cause of a kill, or `None` if no process of the job has been killed for memory.
    pub(super) fn check(&mut self, cgroup: &Cgroup, now: Instant) -> Option<OomCause> {
        let is_at_own_limit = match cgroup {
            Cgroup::V2 { dir, .. } => check_v2(dir),
            Cgroup::V1 { memory, .. } => self.check_v1(memory, now),
        };
        Some(if is_at_own_limit? { OomCause::OwnLimit } else { OomCause::Node })
    }

    /// Returns whether an OOM kill was caused by the cgroup's own limit, rather than by the node
    /// running out of memory. cgroup v1 does not count the two apart, so this compares the cgroup's
    /// peak memory with its limit.
    fn check_v1(&mut self, dir: &Path, now: Instant) -> Option<bool> {
        let kills = event_count(&read_kernel_file(dir.join("memory.oom_control"))?, "oom_kill");
        let failed = number(dir, "memory.failcnt") + number(dir, "memory.memsw.failcnt");
        if failed > self.failed_charges.map_or(0, |(count, _)| count) {
            self.failed_charges = Some((failed, now));
        }
        if kills == 0 {
            return None;
        }
        let peak = number(dir, "memory.max_usage_in_bytes")
            .max(number(dir, "memory.memsw.max_usage_in_bytes"));
        let has_reached_limit = peak + LIMIT_SLACK_BYTES >= number(dir, "memory.limit_in_bytes");
        // If no failure has been counted, rely on the peak alone. Some kernels do not count
        // failures at the limit that includes swap.
        let is_recent = self.failed_charges.is_none_or(|(_, at)| now - at <= MAX_KILL_DELAY);
        Some(has_reached_limit && is_recent)
    }
}

/// Returns whether a kill was at the cgroup's own limit. The `oom` event counts only the times that
/// this cgroup, or one beneath it, ran out at its own limit.
fn check_v2(dir: &Path) -> Option<bool> {
    let events = read_kernel_file(dir.join("memory.events"))?;
    (event_count(&events, "oom_kill") > 0).then(|| event_count(&events, "oom") > 0)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn in_v2_a_kill_is_at_the_jobs_limit_only_with_an_oom_event() {
        let dir = tempfile::tempdir().unwrap();
        for (oom, kills, at_limit) in [(1, 0, None), (0, 1, Some(false)), (1, 1, Some(true))] {
            let events = format!("low 0\nmax 35\noom {oom}\noom_kill {kills}\noom_group_kill 0\n");
            fs::write(dir.path().join("memory.events"), events).unwrap();
            assert_eq!(check_v2(dir.path()), at_limit);
        }
    }

    #[test]
    fn in_v1_a_kill_is_at_the_jobs_limit_only_if_the_limit_was_just_reached() {
        const LIMIT: u64 = 64 << 20;
        let cause = |peak: u64, failed_charges: u64, kill_after: Duration| {
            let dir = tempfile::tempdir().unwrap();
            let write = |file, text: String| fs::write(dir.path().join(file), text).unwrap();
            let control = |kills| format!("oom_kill_disable 0\nunder_oom 0\noom_kill {kills}\n");
            write("memory.limit_in_bytes", format!("{LIMIT}\n"));
            write("memory.max_usage_in_bytes", format!("{peak}\n"));
            write("memory.failcnt", format!("{failed_charges}\n"));
            write("memory.oom_control", control(0));
            let start = Instant::now();
            let mut watch = OomDetector::default();
            assert_eq!(watch.check_v1(dir.path(), start), None);
            write("memory.oom_control", control(1));
            watch.check_v1(dir.path(), start + kill_after).unwrap()
        };
        let later = MAX_KILL_DELAY + Duration::from_secs(1);
        assert!(cause(LIMIT - LIMIT_SLACK_BYTES, 9, MAX_KILL_DELAY));
        assert!(cause(LIMIT, 0, later), "failures are not counted");
        assert!(!cause(LIMIT - LIMIT_SLACK_BYTES - 1, 0, Duration::ZERO));
        assert!(!cause(LIMIT, 9, later), "page cache filled it long before");
    }
}
