//! A step's name and limits, and the connection on which the step's start and end are reported to
//! the supervisor on the job's first node.

use std::io::{self, Write};

use anthill_protocol::Name;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::job::steps::StepStart;
use anthill_protocol::units::format_size;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::StepError;
use super::wire::NodePlacement;
use crate::attempt::job_dir::{JobDir, MAX_STEP_TEXT_BYTES, StepEnd, SupervisorRequest};

/// What the user has chosen for a step, apart from its size.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct StepSettings {
    /// The default is the name of the step's program.
    pub name: Option<String>,
    /// The memory limit on each node.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// Whether all of the step's tasks are killed when it goes over its memory limit on a node.
    /// Otherwise only the largest process is.
    pub oom_kills_step: bool,
    pub time_seconds: Option<u64>,
    /// The node for a step of one process, such as a shell.
    pub node: Option<Name>,
    /// Whether the step is a shell that a user opened to inspect the job. Signals to the job are
    /// delivered as if this step did not exist.
    pub is_visitor: bool,
}

/// The CPUs that a step has on one node. Tasks without slots of their own share all of the job's.
fn cpus_of(layout: &Layout, placement: &NodePlacement) -> u32 {
    match placement.cpu_slots.iter().map(Vec::len).sum::<usize>() {
        0 => layout.shares.get(placement.share).map_or(0, |share| share.cpus),
        slots => slots as u32,
    }
}

impl StepSettings {
    /// Refuses a memory limit that is above the job's on every node.
    pub(super) fn check(&self, layout: &Layout) -> Result<(), StepError> {
        let limits = layout.shares.iter().map(|share| share.memory_bytes.unwrap_or(u64::MAX));
        match self.memory_bytes.zip(limits.max()) {
            Some((wanted, limit)) if wanted > limit => Err(StepError::Refused(format!(
                "the step asks for {} of memory on each node, but its job has only {}",
                format_size(wanted),
                format_size(limit)
            ))),
            _ => Ok(()),
        }
    }

    pub(super) fn memory_limit(&self, layout: &Layout, placement: &NodePlacement) -> Option<u64> {
        let cpus = u64::from(cpus_of(layout, placement).max(1));
        self.memory_bytes.or(self.memory_per_cpu_bytes.map(|each| each.saturating_mul(cpus)))
    }

    pub(super) fn start(&self, layout: &Layout, number: u64, on: &[NodePlacement]) -> StepStart {
        StepStart {
            number,
            name: format!("{:.MAX_STEP_TEXT_BYTES$}", self.name.as_deref().unwrap_or_default()),
            nodes: on.len() as u32,
            tasks: on.iter().map(|placement| placement.cpu_slots.len() as u32).sum(),
            cpus: on.iter().map(|placement| cpus_of(layout, placement)).sum(),
            memory_bytes: on.iter().filter_map(|it| self.memory_limit(layout, it)).max(),
            time_seconds: self.time_seconds,
        }
    }
}

/// The connection that keeps a step's record open. If it closes without [`Self::end`], the
/// supervisor records that the launcher was lost.
pub(super) struct OpenRecord(UnixStream);

impl OpenRecord {
    /// Waits until the supervisor has the record, so that the start and the end are never read as
    /// one message. Fails if the supervisor keeps no record of the step.
    pub(super) async fn begin(dir: &JobDir, start: StepStart) -> io::Result<Self> {
        let mut supervisor = dir.connect_to_supervisor()?;
        supervisor.write_all(&codec::encode(&SupervisorRequest::BeginStep(start)))?;
        supervisor.set_nonblocking(true)?;
        let mut supervisor = UnixStream::from_std(supervisor)?;
        supervisor.read_u8().await?;
        Ok(Self(supervisor))
    }

    /// Reports the step's result, and waits until the supervisor has it.
    pub(super) async fn end(mut self, exit_code: i32, reason: Option<&str>) {
        let reason = reason.map(|reason| format!("{reason:.MAX_STEP_TEXT_BYTES$}"));
        if self.0.write_all(&codec::encode(&StepEnd { exit_code, reason })).await.is_ok() {
            let _ = self.0.read_u8().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::NodeShare;
    use anthill_protocol::{AttemptId, JobId};

    use super::*;

    fn layout() -> Layout {
        let node = "a".parse().unwrap();
        let share = NodeShare { node, tasks: 1, cpus: 4, memory_bytes: Some(100), outcome: None };
        Layout {
            attempt: AttemptId { job: JobId::new(1), number: 1 },
            cpus_per_task: 4,
            shares: vec![share],
            addresses: Vec::new(),
            credential: None,
        }
    }

    #[test]
    fn a_step_may_ask_for_all_of_its_jobs_memory_but_no_more() {
        let fits = |bytes| {
            let settings = StepSettings { memory_bytes: Some(bytes), ..StepSettings::default() };
            settings.check(&layout()).is_ok()
        };
        assert_eq!([100, 101].map(fits), [true, false]);
    }

    #[test]
    fn memory_per_cpu_is_multiplied_by_the_steps_own_cpus() {
        let settings = StepSettings { memory_per_cpu_bytes: Some(10), ..StepSettings::default() };
        let limit =
            |cpu_slots| settings.memory_limit(&layout(), &NodePlacement { share: 0, cpu_slots });
        assert_eq!([vec![vec![0], vec![1]], vec![Vec::new()]].map(limit), [Some(20), Some(40)]);
    }
}
