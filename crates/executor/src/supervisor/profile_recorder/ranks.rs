//! Tracks the CPU time and memory of each of a job's ranks on this node.
//!
//! A rank is a process with all its descendants. The process is either a task that the supervisor
//! started, whose CPU time is exact once it is reaped, or one that `mpirun` gave a rank in its
//! environment, whose CPU time is as of the last scan.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;

use anthill_profiler::process::tree;
use anthill_protocol::job::attempt_profile::{MpiFamily, RankUsage};
use anthill_protocol::job::slurm::{MPI_DAEMONS, MPI_LAUNCHERS};
use procfs::process::Stat;

use crate::attempt::mpi_support::MpiSupport;
use crate::os::process::ReapedChild;
use crate::supervisor::memory_spikes::MemorySpikes;
use crate::supervisor::steps::meter::forked_size_bytes;

/// The environment variables that hold a rank, each with the MPI family whose launcher sets it.
const RANK_VARIABLES: [(&str, MpiFamily); 3] = [
    ("OMPI_COMM_WORLD_RANK", MpiFamily::OpenMpi),
    ("PMIX_RANK", MpiFamily::OpenMpi),
    ("PMI_RANK", MpiFamily::Mpich),
];
const MAX_RANKS: usize = 4096;

/// Identifies a process and the program that it is running: pid, start time, name, and the end
/// address of its environment. The address is needed because `exec` changes the name before it sets
/// up the environment.
type ProcessImage = (i32, u64, String, Option<u64>);

fn image(process: &Stat) -> ProcessImage {
    (process.pid, process.starttime, process.comm.clone(), process.env_end)
}

/// The topmost process of a rank.
struct RankRoot {
    usage: RankUsage,
    /// The process's start time. For the supervisor's own task this is unknown until the first
    /// scan, which is safe because the pid cannot be reused until the supervisor reaps it.
    started: Option<u64>,
    is_task: bool,
    /// Whether SIGKILL was ending one of the rank's processes at the last scan.
    is_being_killed: bool,
    /// A pidfd that becomes readable when the process dies. This distinguishes an out-of-memory
    /// victim from the ranks that `mpirun` kills next.
    pidfd: Option<OwnedFd>,
}

impl RankRoot {
    fn new(rank: u32) -> Self {
        let usage = RankUsage { rank, ..RankUsage::default() };
        Self { usage, started: None, is_task: false, is_being_killed: false, pidfd: None }
    }
}

#[derive(Default)]
pub(crate) struct RankTracker {
    roots: HashMap<i32, RankRoot>,
    /// Processes that were found to have no rank.
    unranked: HashSet<ProcessImage>,
    ended: BTreeMap<u32, RankUsage>,
    pub(super) spikes: HashMap<u32, MemorySpikes>,
    /// The ranks that have died since the last check, each with whether SIGKILL killed it.
    just_ended: Vec<(bool, RankUsage)>,
    /// For each rank, whether an MPICH launcher and whether an Open MPI launcher has started it.
    launchers: HashMap<u32, [bool; 2]>,
    /// Whether Slurm's own `srun` starts the tasks, in which case the supervisor is not told about
    /// them.
    is_slurm_job: bool,
}

impl RankTracker {
    pub(super) fn for_slurm_job() -> Self {
        Self { is_slurm_job: true, ..Self::default() }
    }

    /// Reads a process's rank from its environment, with the MPI family of its launcher if there is
    /// one.
    fn rank_of(&self, Stat { pid, comm, .. }: &Stat) -> Option<(u32, Option<MpiFamily>)> {
        let is_launcher =
            MPI_DAEMONS.iter().chain(&MPI_LAUNCHERS).any(|name| comm.starts_with(name));
        if self.is_slurm_job && is_launcher {
            return None;
        }
        let by_mpi =
            tree::env_number(*pid, &RANK_VARIABLES).map(|(rank, family)| (rank, Some(family)));
        by_mpi.or_else(|| {
            // A batch script also has `SLURM_PROCID`, but has no step id.
            self.is_slurm_job.then(|| tree::env_number(*pid, &[("SLURM_STEP_ID", ())]))??;
            tree::env_number(*pid, &[("SLURM_PROCID", None)])
        })
    }

    pub(super) fn add_task(&mut self, pid: i32, rank: u32, mpi: MpiSupport) {
        self.roots.insert(pid, RankRoot { is_task: true, ..RankRoot::new(rank) });
        self.note_launcher(rank, |family| mpi.serves(family));
    }

    fn note_launcher(&mut self, rank: u32, serves: impl Fn(MpiFamily) -> bool) {
        if self.launchers.len() < MAX_RANKS || self.launchers.contains_key(&rank) {
            let served = self.launchers.entry(rank).or_default();
            for family in [MpiFamily::Mpich, MpiFamily::OpenMpi] {
                served[family as usize] |= serves(family);
            }
        }
    }

    /// The MPI family of the rank's launcher, if none of its launchers matches the program's
    /// family.
    pub(super) fn wrong_launcher(&self, rank: u32, program: MpiFamily) -> Option<MpiFamily> {
        let other = if program == MpiFamily::Mpich { MpiFamily::OpenMpi } else { MpiFamily::Mpich };
        (!self.launchers.get(&rank)?[program as usize]).then_some(other)
    }

    pub(crate) fn pidfds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.roots.values().filter_map(|root| root.pidfd.as_ref().map(AsFd::as_fd))
    }

    fn retire(&mut self, usage: RankUsage, was_killed: bool) {
        self.just_ended.push((was_killed, usage));
        add(&mut self.ended, usage);
    }

    /// Records the final usage of a reaped task. `mapped_files` is the most that the job has been
    /// seen to map, and is subtracted from the peak resident size.
    pub(crate) fn note_reaped(&mut self, reaped: &ReapedChild, mapped_files: u64) {
        let Some(RankRoot { mut usage, .. }) = self.roots.remove(&reaped.pid.as_raw()) else {
            return;
        };
        usage.cpu_seconds = usage.cpu_seconds.max(reaped.cpu_seconds);
        // The kernel's peak survives `exec`, so a small peak may date from when the process was
        // still a fork of the supervisor. Such a peak is used only if no scan has seen the rank.
        if usage.memory_peak_bytes == 0 || reaped.peak_rss_bytes > forked_size_bytes() {
            let own_files = self.spikes.get(&usage.rank).map_or(0, |it| it.most_mapped_bytes);
            let peak_bytes = reaped.peak_rss_bytes.saturating_sub(mapped_files.max(own_files));
            usage.memory_peak_bytes = usage.memory_peak_bytes.max(peak_bytes);
        }
        self.retire(usage, reaped.status.signal() == Some(9) || reaped.status.code() == Some(137));
    }

    /// Updates each rank's usage, and returns all of the job's processes, each with its rank.
    pub(super) fn scan(&mut self, processes: Vec<Stat>) -> Vec<(Stat, Option<u32>)> {
        let mut root_of = HashMap::<i32, i32>::new();
        let mut members = HashMap::<i32, Vec<Stat>>::new();
        let known = std::mem::take(&mut self.unranked);
        for process in &processes {
            let pid = process.pid;
            let key = image(process);
            let is_root = self
                .roots
                .get_mut(&pid)
                .is_some_and(|root| *root.started.get_or_insert(key.1) == key.1);
            let root = match root_of.get(&process.ppid) {
                _ if is_root => pid,
                Some(&root) => root,
                // A root whose pid has been reused is retired below, and the new process is
                // examined in the next scan.
                None if self.roots.contains_key(&pid) || process.state == 'Z' => continue,
                None => {
                    let rank = (!known.contains(&key)).then(|| self.rank_of(process)).flatten();
                    let Some((rank, launcher)) = rank.filter(|_| self.roots.len() < MAX_RANKS)
                    else {
                        self.unranked.insert(key);
                        continue;
                    };
                    self.note_launcher(rank, |one| launcher.is_none_or(|known| known == one));
                    let pidfd = tree::pidfd(pid);
                    self.roots.insert(
                        pid,
                        RankRoot { started: Some(key.1), pidfd, ..RankRoot::new(rank) },
                    );
                    pid
                }
            };
            root_of.insert(pid, root);
            members.entry(root).or_default().push(process.clone());
        }
        let rank = |pid| {
            Some(self.roots.get(root_of.get(&pid)?)?.usage.rank)
                .filter(|rank| self.launchers.contains_key(rank))
        };
        let ranked = processes.into_iter().map(|process| (rank(process.pid), process));
        let ranked = ranked.map(|(rank, process)| (process, rank)).collect();
        let gone =
            self.roots.extract_if(|pid, RankRoot { usage, is_task, is_being_killed, .. }| {
                let processes = members.get(pid).map_or(&[][..], Vec::as_slice);
                *is_being_killed = processes.iter().any(tree::is_being_killed);
                usage.cpu_seconds =
                    usage.cpu_seconds.max(tree::cpu_usec_of(processes) as f64 / 1e6);
                usage.memory_peak_bytes =
                    usage.memory_peak_bytes.max(tree::memory(processes).unreclaimable());
                // A process releases its memory before it becomes a zombie.
                !*is_task
                    && processes.first().is_none_or(|root| root.vsize == 0 && root.num_threads == 1)
            });
        for (pid, root) in gone.collect::<Vec<_>>() {
            let dying = members.get(&pid).and_then(|processes| processes.first());
            self.unranked.extend(dying.map(image));
            self.retire(root.usage, false);
        }
        ranked
    }

    /// The rank that was most likely killed for memory, or if none has died, the largest.
    pub(crate) fn oom_victim(&self) -> Option<u32> {
        let ended =
            self.just_ended.iter().map(|(was_killed, usage)| (1 + u8::from(*was_killed), usage));
        // Once one rank has died, `mpirun` kills the others. A rank of `mpirun` that is being
        // killed is therefore no likelier a victim than one that has just ended.
        let dying =
            |root: &RankRoot| if root.is_being_killed { 1 + u8::from(root.is_task) } else { 0 };
        let all = ended.chain(self.roots.values().map(|root| (dying(root), &root.usage)));
        all.max_by_key(|(evidence, usage)| (*evidence, usage.memory_peak_bytes))
            .map(|(_, usage)| usage.rank)
    }

    pub(crate) fn end_check(&mut self) {
        self.just_ended.clear();
    }

    pub(super) fn totals(&self) -> impl Iterator<Item = RankUsage> + use<> {
        let mut all = self.ended.clone();
        for root in self.roots.values() {
            add(&mut all, root.usage);
        }
        all.into_values()
    }
}

fn add(ranks: &mut BTreeMap<u32, RankUsage>, usage: RankUsage) {
    if ranks.len() < MAX_RANKS || ranks.contains_key(&usage.rank) {
        let all = ranks
            .entry(usage.rank)
            .or_insert(RankUsage { rank: usage.rank, ..RankUsage::default() });
        all.cpu_seconds += usage.cpu_seconds;
        all.memory_peak_bytes = all.memory_peak_bytes.max(usage.memory_peak_bytes);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Command, Stdio};

    use super::*;

    /// Spawns a stand-in supervisor with rank 3 beneath it. The rank runs `meanwhile` repeatedly
    /// until standard input is closed.
    fn spawn_supervisor_with_rank(meanwhile: &str) -> (Child, i32) {
        let rank = format!("echo $$; while {meanwhile}; do :; done & read -r _; kill $!");
        let mut supervisor = Command::new("sh");
        supervisor.args(["-c", "PMI_RANK=3 sh -c \"$0\"; true", &rank]);
        let mut supervisor =
            supervisor.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("sh starts");
        let output = BufReader::new(supervisor.stdout.take().expect("it is piped"));
        let pid = output.lines().next().and_then(|line| line.ok()?.parse().ok());
        (supervisor, pid.expect("the rank prints its pid"))
    }

    fn rank_of(ranks: &mut RankTracker, supervisor: &Child, pid: i32) -> Option<u32> {
        ranks
            .scan(tree::descendants(supervisor.id() as i32))
            .into_iter()
            .find(|(process, _)| process.pid == pid)?
            .1
    }

    #[test]
    fn a_process_that_reuses_a_ranks_pid_is_not_that_rank() {
        let (mut supervisor, pid) = spawn_supervisor_with_rank("sleep 1");
        let mut ranks = RankTracker::default();
        let usage = RankUsage { rank: 7, cpu_seconds: 50.0, ..RankUsage::default() };
        ranks.roots.insert(pid, RankRoot { usage, started: Some(0), ..RankRoot::new(7) });
        ranks.note_launcher(7, |_| true);

        let seen = [(); 2].map(|()| rank_of(&mut ranks, &supervisor, pid));
        supervisor.wait().expect("it ends");
        assert_eq!(seen, [None, Some(3)]);
        let totals: Vec<_> = ranks.totals().collect();
        assert_eq!((totals[0].rank, totals[1]), (3, usage));
        assert!(totals[0].cpu_seconds < 50.0);
    }

    #[test]
    fn processes_that_exit_during_a_scan_do_not_hide_the_others() {
        let (mut supervisor, pid) = spawn_supervisor_with_rank("env true");
        let mut ranks = RankTracker::default();
        let seen: HashSet<_> = (0..1000).map(|_| rank_of(&mut ranks, &supervisor, pid)).collect();
        supervisor.wait().expect("it ends");
        assert_eq!(seen, HashSet::from([Some(3)]));
    }

    #[test]
    fn a_killed_task_is_the_victim_before_it_is_reaped() {
        let mut ranks = RankTracker::default();
        let mut tasks = [0, 1].map(|rank| {
            let task = Command::new("sleep").arg("600").spawn().expect("sleep starts");
            ranks.add_task(task.id() as i32, rank, MpiSupport::default());
            task
        });
        let survivor = ranks.roots.get_mut(&(tasks[0].id() as i32)).expect("it was added");
        survivor.usage.memory_peak_bytes = 1 << 30;
        tasks[1].kill().expect("it is running");
        let stats = |tasks: &[Child]| {
            Vec::from_iter(tasks.iter().filter_map(|task| tree::stat(task.id() as i32)))
        };
        while stats(&tasks)[1].state != 'Z' {
            std::thread::yield_now();
        }

        ranks.scan(stats(&tasks));
        for task in &mut tasks {
            task.kill().and_then(|()| task.wait()).expect("it ends");
        }
        assert_eq!(ranks.oom_victim(), Some(1));
    }

    #[test]
    fn known_ranks_still_accumulate_usage_at_the_rank_limit() {
        let mut ranks = RankTracker::default();
        for rank in (0..=MAX_RANKS as u32).chain([0]) {
            ranks.retire(RankUsage { rank, cpu_seconds: 1.0, ..RankUsage::default() }, false);
        }
        let totals: Vec<_> = ranks.totals().collect();
        assert_eq!((totals.len(), totals[0].cpu_seconds), (MAX_RANKS, 2.0));
    }
}
