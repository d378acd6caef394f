//! Tells a kill at the job's own memory limit from one for lack of memory around it.
//!
//! A cgroup's `oom_kill` counts the victims of every OOM killer: its own, an ancestor's and the
//! node's.

use std::path::Path;
use std::time::{Duration, Instant};

use anthill_protocol::Name;
use anthill_protocol::job::NODE_OUT_OF_MEMORY;
use anthill_protocol::units::format_size;

use crate::containment::{Cgroup, read};

/// The charge that fails at a limit can be of several pages, so the peak may stop short of it.
const LIMIT_SLACK_BYTES: u64 = 1 << 20;
/// Page cache also brings a job to its limit, harmlessly. A kill that comes later than this after
/// the last failed charge has another cause.
const KILL_FOLLOWS_WITHIN: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::keeper) enum OomCause {
    OwnLimit,
    /// The node ran out, or a cgroup above the job's did.
    Node,
}

impl OomCause {
    /// The job's `reason`. `victim` is the rank that was killed, in a job with ranks.
    pub(in crate::keeper) fn explain(
        self,
        node: &Name,
        victim: Option<u32>,
        limit: Option<u64>,
    ) -> String {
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
pub(super) struct OomWatch {
    /// In v1, the count of charges that failed at the limit, and when it was seen to rise.
    failed_charges: Option<(u64, Instant)>,
}

fn event_count(events: &str, name: &str) -> u64 {
    let count = events.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    count.and_then(|count| count.parse().ok()).unwrap_or(0)
}

fn number(dir: &Path, file: &str) -> u64 {
    read(dir.join(file)).and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

impl OomWatch {
    /// `None` while no process of the job has been killed for memory.
    pub(super) fn check(&mut self, cgroup: &Cgroup, now: Instant) -> Option<OomCause> {
        let is_at_own_limit = match cgroup {
            Cgroup::V2 { dir, .. } => check_v2(dir),
            Cgroup::V1 { memory, .. } => self.check_v1(memory, now),
        };
        Some(if is_at_own_limit? { OomCause::OwnLimit } else { OomCause::Node })
    }

    /// v1 has no count of the cgroup's own OOMs, so the evidence is its peak.
    fn check_v1(&mut self, dir: &Path, now: Instant) -> Option<bool> {
        let kills = event_count(&read(dir.join("memory.oom_control"))?, "oom_kill");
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
        // Some kernels do not count the failures of the limit that includes swap.
        let is_recent = self.failed_charges.is_none_or(|(_, at)| now - at <= KILL_FOLLOWS_WITHIN);
        Some(has_reached_limit && is_recent)
    }
}

/// `oom` counts only the times that this cgroup, or one beneath it, ran out at its own limit.
fn check_v2(dir: &Path) -> Option<bool> {
    let events = read(dir.join("memory.events"))?;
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
    fn in_v1_a_kill_is_at_the_jobs_limit_only_if_it_has_just_reached_that() {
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
            let mut watch = OomWatch::default();
            assert_eq!(watch.check_v1(dir.path(), start), None);
            write("memory.oom_control", control(1));
            watch.check_v1(dir.path(), start + kill_after).unwrap()
        };
        let later = KILL_FOLLOWS_WITHIN + Duration::from_secs(1);
        assert!(cause(LIMIT - LIMIT_SLACK_BYTES, 9, KILL_FOLLOWS_WITHIN));
        assert!(cause(LIMIT, 0, later), "failures are not counted");
        assert!(!cause(LIMIT - LIMIT_SLACK_BYTES - 1, 0, Duration::ZERO));
        assert!(!cause(LIMIT, 9, later), "page cache filled it long before");
    }
}
