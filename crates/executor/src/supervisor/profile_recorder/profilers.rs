//! Keeps the profiler processes of one attempt: one for a job, and one for each user of a reservation.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;

use anthill_profiler::process::tree;
use anthill_profiler::sampling::{ListedProcess, Membership, Subject, Totals};
use jiff::Timestamp;
use procfs::process::Stat;

use crate::attempt::attempt_dir::AttemptDir;
use crate::supervisor::credentials::JobCredentials;
use crate::supervisor::profiler_process::{Command, ProfilerHandle};

/// The most users whose processes are sampled in one reservation, on one node.
const MAX_USERS: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::supervisor) enum Work {
    /// A job that the supervisor started.
    OwnJob,
    SlurmJob,
    /// The processes of a reservation's users. Their stacks are not kept, since the reservation's owner
    /// could read them.
    Reservation,
}

pub(in crate::supervisor) struct Profilers {
    work: Work,
    subject: Subject,
    handles: Vec<ProfilerHandle>,
    has_lost_samples: bool,
    /// When Slurm will stop the job, in Unix seconds, until a snapshot has been taken for that.
    slurm_end_time: Option<u32>,
}

/// Whether a process in a Slurm job's cgroup is the user's, and not one that Slurm runs there as root.
fn is_slurm_users(pid: i32, uid: u32) -> bool {
    uid != 0 || tree::env_number(pid, &[("SLURM_JOB_UID", ())]) == Some((0, ()))
}

impl Profilers {
    pub(in crate::supervisor) fn new(
        work: Work,
        subject: Subject,
        handle: Option<ProfilerHandle>,
    ) -> Self {
        Self {
            work,
            subject,
            handles: Vec::from_iter(handle),
            has_lost_samples: false,
            slurm_end_time: None,
        }
    }

    pub(super) fn work(&self) -> Work {
        self.work
    }

    /// Starts a profiler process for the user of `pid`, if that user needs one and has none.
    fn start_for(&mut self, pid: i32, uid: u32) {
        let is_wanted = match self.work {
            Work::OwnJob => false,
            Work::SlurmJob => self.handles.is_empty() && is_slurm_users(pid, uid),
            Work::Reservation => {
                self.handles.len() < MAX_USERS && self.handles.iter().all(|it| it.uid != uid)
            }
        };
        let Some(credentials) = is_wanted.then(|| JobCredentials::of_process(pid, uid)).flatten()
        else {
            return;
        };
        if let Some((nodes, ())) = tree::env_number(pid, &[("SLURM_JOB_NUM_NODES", ())]) {
            self.subject.job_nodes = nodes.max(1) as usize;
        }
        if self.work == Work::SlurmJob {
            self.slurm_end_time =
                tree::env_number(pid, &[("SLURM_JOB_END_TIME", ())]).map(|it| it.0);
        }
        self.handles.extend(ProfilerHandle::fork_child(&credentials).ok());
    }

    /// Passes on the list of the processes, with parents before their children.
    pub(super) fn set_processes(&mut self, processes: Vec<(&Stat, Membership)>) {
        let owners = Vec::from_iter(processes.iter().map(|(process, _)| {
            let uid = (self.work != Work::OwnJob).then(|| tree::real_uid(process.pid))??;
            self.start_for(process.pid, uid);
            Some(uid)
        }));
        for handle in &mut self.handles {
            let mut pids = HashSet::new();
            let is_theirs =
                |owner: Option<u32>| self.work == Work::OwnJob || owner == Some(handle.uid);
            let theirs = processes.iter().zip(&owners).filter(|(_, owner)| is_theirs(**owner));
            let listed = theirs.map(|((process, membership), _)| {
                pids.insert(process.pid);
                let is_topmost = !pids.contains(&process.ppid);
                ListedProcess { pid: process.pid, is_topmost, membership: membership.clone() }
            });
            let listed = listed.collect();
            handle.start(&self.subject);
            handle.set_processes(listed);
        }
    }

    /// Returns true, once, in the last second before Slurm's time limit. Slurm gives no other warning.
    pub(super) fn take_slurm_timeout(&mut self, now: Timestamp) -> bool {
        self.slurm_end_time.take_if(|end| now.as_second() + 1 >= i64::from(*end)).is_some()
    }

    pub(super) fn send(&mut self, command: &Command) {
        for handle in &mut self.handles {
            handle.send(command);
        }
    }

    /// Returns the job's CPU time if a single profiler process watches all the processes that used
    /// it. That is not so for a reservation, which has a profiler for each user.
    pub(super) fn attributable(&self, cpu_seconds: Option<f64>) -> Option<f64> {
        cpu_seconds.filter(|_| self.work != Work::Reservation)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.handles.iter().flat_map(ProfilerHandle::descriptors)
    }

    /// Where the stacks are saved, unless this kind of work keeps none.
    fn dir_for_stacks<'a>(&self, dir: &'a AttemptDir) -> Option<&'a AttemptDir> {
        (self.work != Work::Reservation).then_some(dir)
    }

    /// Handles the processes' messages. Returns whether the totals have changed.
    pub(super) fn receive(&mut self, dir: &AttemptDir) -> bool {
        let dir = self.dir_for_stacks(dir);
        let mut has_new_totals = false;
        for handle in &mut self.handles {
            has_new_totals |= handle.receive(dir);
            self.has_lost_samples |= handle.has_failed();
        }
        has_new_totals
    }

    pub(super) fn finish(&mut self, cpu_seconds: Option<f64>, dir: &AttemptDir) {
        let cpu_seconds = self.attributable(cpu_seconds);
        let dir = self.dir_for_stacks(dir);
        for handle in &mut self.handles {
            self.has_lost_samples |= !handle.finish(cpu_seconds, dir);
        }
    }

    pub(super) fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for handle in &self.handles {
            totals.merge(&handle.totals);
        }
        if self.has_lost_samples {
            totals.unsampled =
                Some("the profiler's process was stopped or killed before the job ended".into());
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slurm_job_gets_one_snapshot_in_the_last_second_of_its_time_limit() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let node = "node-1".parse().unwrap();
        let subject = Subject { node, job_nodes: 1, started_at: at(0), ancestor: None };
        let mut profilers = Profilers::new(Work::SlurmJob, subject, None);
        profilers.slurm_end_time = Some(60);
        let is_taken = [58, 59, 60].map(|second| profilers.take_slurm_timeout(at(second)));
        assert_eq!(is_taken, [false, true, false]);
    }
}
