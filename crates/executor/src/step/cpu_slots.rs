//! Divides a job's CPUs among its steps.
//!
//! Each CPU is one byte of a file on the job's first node, and a step holds it by locking that
//! byte. So no process has to track allocations, and the kernel frees the slots of a step that
//! dies.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::time::Duration;

use anthill_protocol::job::launch::Layout;
use anthill_protocol::units::format_count;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

use super::wire::{NodePlacement, SlotReply, StepRequest};
use crate::attempt::job_dir::JobDir;

/// The byte that is locked while slots are being chosen.
const ALLOCATION_LOCK_BYTE: u64 = 0;
/// The byte on which every running step holds a shared lock.
const RUNNING_LOCK_BYTE: u64 = 1;
const FIRST_SLOT_BYTE: u64 = 2;
const MAX_TASKS_PER_NODE: u32 = 4096;

/// Why a step can never run in its job's allocation.
#[derive(Debug, PartialEq, thiserror::Error)]
enum PlacementError {
    #[error("a step must have at least one task for each node")]
    TooFewTasks,
    #[error("the step needs {wanted} nodes, but can use only {usable} of the job's nodes")]
    TooManyNodes { wanted: u32, usable: usize },
    #[error("at most {MAX_TASKS_PER_NODE} tasks of a step may share a node's CPUs")]
    TooManyTasks,
    #[error(
        "{} of {} do not fit in the job's {} on {}; ask for fewer, or add --overlap",
        format_count(*tasks, "task"),
        format_count(*cpus_per_task, "CPU"),
        format_count(*job_cpus, "CPU"),
        format_count(*nodes, "node")
    )]
    DoesNotFit { tasks: u32, cpus_per_task: u32, job_cpus: u32, nodes: u64 },
}

fn byte_lock(kind: i32, at: u64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: at as i64,
        l_len: 1,
        l_pid: 0,
    }
}

fn lock(file: &File, kind: i32, at: u64) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&byte_lock(kind, at))).map(drop)?)
}

fn is_free(file: &File, at: u64) -> bool {
    let mut found = byte_lock(F_WRLCK, at);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).is_err() || found.l_type == F_UNLCK as i16
}

pub(crate) fn is_any_step_running(dir: &JobDir) -> bool {
    // Open without blocking: the user owns the file, and could stall the supervisor with a lease on
    // it.
    let file =
        File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(dir.cpu_slots_file());
    file.is_ok_and(|file| !is_free(&file, RUNNING_LOCK_BYTE))
}

fn slots_on(layout: &Layout, share: usize) -> u32 {
    let share = &layout.shares[share];
    share.cpus.max(share.tasks * layout.cpus_per_task)
}

/// Places `tasks` of `cpus` CPUs each. `free` lists each usable node's index with its free slots.
fn arrange(
    free: &[(usize, Vec<u32>)],
    nodes: Option<u32>,
    tasks: u32,
    cpus: u32,
) -> Option<Vec<NodePlacement>> {
    let mut placements = Vec::new();
    let mut left = tasks;
    for (share, slots) in free {
        let fit = slots.len() as u32 / cpus;
        let count = match nodes.map(|nodes| nodes - placements.len() as u32) {
            Some(0) => break,
            Some(nodes_left) if fit < left / nodes_left => 0,
            Some(nodes_left) => fit.min(left.div_ceil(nodes_left)),
            None => fit.min(left),
        };
        let slots = slots.chunks(cpus as usize).take(count as usize).map(Vec::from).collect();
        placements.extend((count > 0).then_some(NodePlacement { share: *share, cpu_slots: slots }));
        left -= count;
    }
    (left == 0).then_some(placements)
}

/// Chooses slots for a step. Returns `Ok(None)` while other steps hold the ones that it needs.
fn choose(
    layout: &Layout,
    request: &StepRequest,
    is_free: impl Fn(usize, u32) -> bool,
) -> Result<Option<Vec<NodePlacement>>, PlacementError> {
    let shares = (0..layout.shares.len())
        .filter(|&n| request.on.is_empty() || request.on.contains(&layout.shares[n].node));
    let all: Vec<(usize, Vec<u32>)> =
        shares.map(|n| (n, (0..slots_on(layout, n)).collect())).collect();
    if request.nodes.or(request.tasks).or(request.cpus).is_none() {
        let own = all.iter().map(|one| {
            let tasks = layout.shares[one.0].tasks;
            arrange(std::slice::from_ref(one), None, tasks, one.1.len() as u32 / tasks)
        });
        return Ok(Some(own.flatten().flatten().collect()));
    }
    let total: u32 = all.iter().map(|(_, slots)| slots.len() as u32).sum();
    let own_tasks = || all.iter().map(|(n, _)| layout.shares[*n].tasks).sum();
    let tasks = request.tasks.or(request.nodes).unwrap_or_else(own_tasks).max(1);
    let nodes = request.nodes.unwrap_or(all.len() as u32).max(1);
    if request.nodes.is_some_and(|nodes| nodes > tasks) {
        return Err(PlacementError::TooFewTasks);
    } else if nodes as usize > all.len() {
        return Err(PlacementError::TooManyNodes { wanted: nodes, usable: all.len() });
    }
    let widest = all.iter().map(|(_, slots)| slots.len() as u32).max().filter(|_| request.spreads);
    let sizes =
        request.cpus.map_or(1..=widest.unwrap_or(layout.cpus_per_task), |cpus| cpus.max(1)..=cpus);
    let Some(cpus) = sizes.rev().find(|&cpus| arrange(&all, request.nodes, tasks, cpus).is_some())
    else {
        if tasks.div_ceil(nodes) > MAX_TASKS_PER_NODE {
            return Err(PlacementError::TooManyTasks);
        } else if !request.overlaps {
            return Err(PlacementError::DoesNotFit {
                tasks,
                cpus_per_task: request.cpus.unwrap_or(1),
                job_cpus: total,
                nodes: all.len() as u64,
            });
        }
        let crowded = (0..nodes.min(tasks)).zip(&all).map(|(n, (share, _))| {
            let count = tasks / nodes + u32::from(n < tasks % nodes);
            NodePlacement { share: *share, cpu_slots: vec![Vec::new(); count as usize] }
        });
        return Ok(Some(crowded.collect()));
    };
    let mut free = all.clone();
    for (share, slots) in free.iter_mut() {
        slots.retain(|&slot| is_free(*share, slot));
    }
    Ok(arrange(&free, request.nodes, tasks, cpus)
        .or_else(|| arrange(&all, request.nodes, tasks, cpus).filter(|_| request.overlaps)))
}

/// One step's locks on its CPU slots, which are released when this is dropped.
pub(super) struct CpuSlotLease {
    file: File,
    pub(super) layout: Layout,
    /// The offset of each node's first slot in the file.
    starts: Vec<u64>,
}

impl CpuSlotLease {
    pub(super) fn open(dir: &JobDir) -> io::Result<Self> {
        let (layout, _) = dir.layout().map_err(io::Error::other)?;
        let starts = (0..layout.shares.len()).scan(FIRST_SLOT_BYTE, |next, share| {
            Some(std::mem::replace(next, *next + u64::from(slots_on(&layout, share))))
        });
        let starts = starts.collect();
        let file = File::options().read(true).write(true).open(dir.cpu_slots_file())?;
        Ok(Self { file, layout, starts })
    }

    /// Hides the step from [`is_any_step_running`].
    pub(super) fn hide(&self) -> io::Result<()> {
        lock(&self.file, F_UNLCK, RUNNING_LOCK_BYTE)
    }

    pub(super) async fn try_take(&self, request: &StepRequest) -> io::Result<SlotReply> {
        while lock(&self.file, F_WRLCK, ALLOCATION_LOCK_BYTE).is_err() {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..10))).await;
        }
        let at = |share: usize, slot: u32| self.starts[share] + u64::from(slot);
        let reply =
            match choose(&self.layout, request, |share, slot| is_free(&self.file, at(share, slot)))
            {
                Err(why) => SlotReply::Refused(why.to_string()),
                Ok(None) => SlotReply::Waiting,
                Ok(Some(placements)) => {
                    // A step that uses the job's own layout locks no slots, so that a shell
                    // pipeline of such steps cannot deadlock.
                    let is_sized = request.nodes.or(request.tasks).or(request.cpus).is_some();
                    for NodePlacement { share, cpu_slots: slots } in
                        placements.iter().filter(|_| is_sized && !request.overlaps)
                    {
                        for &slot in slots.iter().flatten() {
                            lock(&self.file, F_WRLCK, at(*share, slot))?;
                        }
                    }
                    let mut count = [0; 8];
                    let _ = self.file.read_at(&mut count, 0)?;
                    let step = u64::from_le_bytes(count);
                    self.file.write_all_at(&step.wrapping_add(1).to_le_bytes(), 0)?;
                    lock(&self.file, F_RDLCK, RUNNING_LOCK_BYTE)?;
                    SlotReply::Granted { step, places: placements }
                }
            };
        lock(&self.file, F_UNLCK, ALLOCATION_LOCK_BYTE).map(|()| reply)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::NodeShare;
    use anthill_protocol::{AttemptId, JobId};

    use super::*;

    #[test]
    fn an_overlapping_step_is_refused_once_any_node_would_have_too_many_tasks() {
        let share = |node: &str| NodeShare {
            node: node.parse().unwrap(),
            tasks: 1,
            cpus: 1,
            memory_bytes: None,
            outcome: None,
        };
        let layout = Layout {
            attempt: AttemptId { job: JobId::new(1), number: 1 },
            cpus_per_task: 1,
            shares: vec![share("a"), share("b")],
            addresses: Vec::new(),
            credential: None,
        };
        let counts = |tasks| {
            let request =
                StepRequest { tasks: Some(tasks), overlaps: true, ..StepRequest::default() };
            let placements = choose(&layout, &request, |_, _| true)?.unwrap();
            Ok::<_, PlacementError>(Vec::from_iter(
                placements.iter().map(|placement| placement.cpu_slots.len()),
            ))
        };
        assert_eq!(counts(8192), Ok(vec![4096, 4096]));
        assert!(counts(8193).unwrap_err().to_string().contains("at most 4096"));
    }
}
