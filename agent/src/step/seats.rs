//! Deals a job's CPUs out to its steps.
//!
//! Each CPU is a byte of a file on the job's first node, which a step holds by locking it. So no
//! process has to keep the books, and the kernel frees the seats of a step that dies.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use anthill_protocol::launch::Layout;
use anthill_protocol::units::format_count;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

use super::wire::{Place, Seating, Want};
use crate::job_dir::JobDir;

/// Held while seats are chosen.
const TURN: u64 = 0;
/// Shared by all steps that are running.
const RUNNING: u64 = 1;
const FIRST_SEAT: u64 = 2;
const MAX_TASKS_PER_NODE: u32 = 4096;

fn byte(kind: i32, at: u64) -> libc::flock {
    libc::flock {
        l_type: kind as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: at as i64,
        l_len: 1,
        l_pid: 0,
    }
}

fn lock(file: &File, kind: i32, at: u64) -> io::Result<()> {
    Ok(fcntl(file, FcntlArg::F_OFD_SETLK(&byte(kind, at))).map(drop)?)
}

fn is_free(file: &File, at: u64) -> bool {
    let mut found = byte(F_WRLCK, at);
    fcntl(file, FcntlArg::F_OFD_GETLK(&mut found)).is_err() || found.l_type == F_UNLCK as i16
}

pub(crate) fn any_step_runs(dir: &JobDir) -> bool {
    // The file is the user's, who could hold up the keeper with a lease on it.
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(dir.seats());
    file.is_ok_and(|file| !is_free(&file, RUNNING))
}

fn seats_on(layout: &Layout, share: usize) -> u32 {
    let share = &layout.shares[share];
    share.cpus.max(share.tasks * layout.cpus_per_task)
}

/// `free` has each usable share with its free seats.
fn arrange(
    free: &[(usize, Vec<u32>)],
    nodes: Option<u32>,
    tasks: u32,
    cpus: u32,
) -> Option<Vec<Place>> {
    let (mut places, mut left) = (Vec::new(), tasks);
    for (share, seats) in free {
        let fit = seats.len() as u32 / cpus;
        let count = match nodes.map(|nodes| nodes - places.len() as u32) {
            Some(0) => break,
            Some(nodes_left) if fit < left / nodes_left => 0,
            Some(nodes_left) => fit.min(left.div_ceil(nodes_left)),
            None => fit.min(left),
        };
        let seats = seats.chunks(cpus as usize).take(count as usize).map(Vec::from).collect();
        places.extend((count > 0).then_some(Place { share: *share, seats }));
        left -= count;
    }
    (left == 0).then_some(places)
}

/// `Ok(None)` while other steps are in the way.
fn choose(
    layout: &Layout,
    want: &Want,
    is_free: impl Fn(usize, u32) -> bool,
) -> Result<Option<Vec<Place>>, String> {
    let shares = (0..layout.shares.len())
        .filter(|&n| want.on.is_empty() || want.on.contains(&layout.shares[n].node));
    let all: Vec<(usize, Vec<u32>)> =
        shares.map(|n| (n, (0..seats_on(layout, n)).collect())).collect();
    if want.nodes.or(want.tasks).or(want.cpus).is_none() {
        let own = all.iter().map(|one| {
            let tasks = layout.shares[one.0].tasks;
            arrange(std::slice::from_ref(one), None, tasks, one.1.len() as u32 / tasks)
        });
        return Ok(Some(own.flatten().flatten().collect()));
    }
    let total: u32 = all.iter().map(|(_, seats)| seats.len() as u32).sum();
    let own_tasks = || all.iter().map(|(n, _)| layout.shares[*n].tasks).sum();
    let tasks = want.tasks.or(want.nodes).unwrap_or_else(own_tasks).max(1);
    let nodes = want.nodes.unwrap_or(all.len() as u32).max(1);
    if want.nodes.is_some_and(|nodes| nodes > tasks) {
        return Err("a step must have at least one task for each node".into());
    } else if nodes as usize > all.len() {
        return Err(format!(
            "the step needs {nodes} nodes, but has {} of the job's to use",
            all.len()
        ));
    }
    let widest = all.iter().map(|(_, seats)| seats.len() as u32).max().filter(|_| want.spreads);
    let sizes =
        want.cpus.map_or(1..=widest.unwrap_or(layout.cpus_per_task), |cpus| cpus.max(1)..=cpus);
    let Some(cpus) = sizes.rev().find(|&cpus| arrange(&all, want.nodes, tasks, cpus).is_some())
    else {
        if tasks.div_ceil(nodes) > MAX_TASKS_PER_NODE {
            return Err(format!(
                "at most {MAX_TASKS_PER_NODE} tasks of a step may share a node's CPUs"
            ));
        } else if !want.overlaps {
            return Err(format!(
                "{} of {} do not fit in the job's {} on {}; ask for fewer, or add --overlap",
                format_count(tasks, "task"),
                format_count(want.cpus.unwrap_or(1), "CPU"),
                format_count(total, "CPU"),
                format_count(all.len() as u64, "node"),
            ));
        }
        let crowded = (0..nodes.min(tasks)).zip(&all).map(|(n, (share, _))| {
            let count = tasks / nodes + u32::from(n < tasks % nodes);
            Place { share: *share, seats: vec![Vec::new(); count as usize] }
        });
        return Ok(Some(crowded.collect()));
    };
    let mut free = all.clone();
    free.iter_mut().for_each(|(share, seats)| seats.retain(|&seat| is_free(*share, seat)));
    Ok(arrange(&free, want.nodes, tasks, cpus)
        .or_else(|| arrange(&all, want.nodes, tasks, cpus).filter(|_| want.overlaps)))
}

/// One step's hold on its seats, until it is dropped.
pub(super) struct Seats {
    file: File,
    layout: Layout,
    /// The byte of each share's first seat.
    starts: Vec<u64>,
}

impl Seats {
    pub(super) fn open(dir: &JobDir) -> io::Result<Self> {
        let (layout, _) = dir.layout().map_err(io::Error::other)?;
        let starts = (0..layout.shares.len()).scan(FIRST_SEAT, |next, share| {
            Some(std::mem::replace(next, *next + u64::from(seats_on(&layout, share))))
        });
        let (starts, file) =
            (starts.collect(), File::options().read(true).write(true).open(dir.seats())?);
        Ok(Self { file, layout, starts })
    }

    pub(super) async fn try_take(&self, want: &Want) -> io::Result<Seating> {
        while lock(&self.file, F_WRLCK, TURN).is_err() {
            tokio::time::sleep(Duration::from_millis(fastrand::u64(1..10))).await;
        }
        let at = |share: usize, seat: u32| self.starts[share] + u64::from(seat);
        let seating = match choose(&self.layout, want, |share, seat| {
            is_free(&self.file, at(share, seat))
        }) {
            Err(why) => Seating::Refused(why),
            Ok(None) => Seating::Waiting,
            Ok(Some(places)) => {
                // A step of the job's own shape holds none, so that a pipeline of them cannot deadlock.
                let is_sized = want.nodes.or(want.tasks).or(want.cpus).is_some();
                for Place { share, seats } in places.iter().filter(|_| is_sized && !want.overlaps) {
                    seats
                        .iter()
                        .flatten()
                        .try_for_each(|&seat| lock(&self.file, F_WRLCK, at(*share, seat)))?;
                }
                let mut count = [0; 8];
                let _ = self.file.read_at(&mut count, 0)?;
                let step = u64::from_le_bytes(count);
                self.file.write_all_at(&step.wrapping_add(1).to_le_bytes(), 0)?;
                lock(&self.file, F_RDLCK, RUNNING)?;
                Seating::Granted { step, places }
            }
        };
        lock(&self.file, F_UNLCK, TURN).map(|()| seating)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::Share;
    use anthill_protocol::{AttemptId, JobId};

    use super::*;

    #[test]
    fn an_overlapping_step_is_refused_once_any_node_would_have_too_many_tasks() {
        let share = |node: &str| Share {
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
            let want = Want { tasks: Some(tasks), overlaps: true, ..Want::default() };
            let places = choose(&layout, &want, |_, _| true)?.unwrap();
            Ok::<_, String>(Vec::from_iter(places.iter().map(|place| place.seats.len())))
        };
        assert_eq!(counts(8192), Ok(vec![4096, 4096]));
        assert!(counts(8193).unwrap_err().contains("at most 4096"));
    }
}
