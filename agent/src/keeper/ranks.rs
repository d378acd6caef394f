//! What each rank of a job uses on this node.
//!
//! A rank is a task that the keeper started, or a process to which `mpirun` gave a rank in its
//! environment, with all that descends from it. The first kind's CPU time is exact when it is
//! reaped. The second's is as of the last scan.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;

use anthill_protocol::dossier::{Mpi, RankUsage};
use anthill_protocol::slurm::{MPI_DAEMONS, MPI_LAUNCHERS};
use procfs::process::Stat;

use crate::containment::tree;
use crate::sys::{self, Reaped};

/// Each with the family of the launchers that set it.
const VARIABLES: [(&str, Mpi); 3] =
    [("OMPI_COMM_WORLD_RANK", Mpi::OpenMpi), ("PMIX_RANK", Mpi::OpenMpi), ("PMI_RANK", Mpi::Mpich)];
const MAX_RANKS: usize = 4096;

/// A process and the program that it is running. `exec` changes the name before it sets up the
/// environment, so where that ends counts too.
type Image = (i32, u64, String, Option<u64>);

fn image(process: &Stat) -> Image {
    (process.pid, process.starttime, process.comm.clone(), process.env_end)
}

/// The topmost process of a rank.
struct Root {
    usage: RankUsage,
    /// Unknown for our own task until it is first seen. It keeps its pid until we reap it.
    started: Option<u64>,
    is_task: bool,
    /// Readable once it has died, which is how the victim is told from those that `mpirun` kills next.
    death: Option<OwnedFd>,
}

#[derive(Default)]
pub(super) struct Ranks {
    roots: HashMap<i32, Root>,
    /// Processes that were found to have no rank.
    unranked: HashSet<Image>,
    ended: BTreeMap<u32, RankUsage>,
    /// Those that have died since the last check, each with whether SIGKILL did it.
    just_ended: Vec<(bool, RankUsage)>,
    /// The families of the launchers of each rank: whether MPICH's, and whether Open MPI's.
    launchers: HashMap<u32, [bool; 2]>,
    /// Whether Slurm's own `srun` starts the tasks, so that we are not told of them.
    is_slurms: bool,
}

impl Ranks {
    pub(super) fn of_slurms() -> Self {
        Self { is_slurms: true, ..Self::default() }
    }

    /// With the family of its launcher, if it has one.
    fn rank_of(&self, Stat { pid, comm, .. }: &Stat) -> Option<(u32, Option<Mpi>)> {
        let is_launcher =
            MPI_DAEMONS.iter().chain(&MPI_LAUNCHERS).any(|name| comm.starts_with(name));
        if self.is_slurms && is_launcher {
            return None;
        }
        let by_mpi = tree::variable(*pid, &VARIABLES).map(|(rank, family)| (rank, Some(family)));
        by_mpi.or_else(|| {
            // The script has a rank too, but no step.
            self.is_slurms.then(|| tree::variable(*pid, &[("SLURM_STEP_ID", ())]))??;
            tree::variable(*pid, &[("SLURM_PROCID", None)])
        })
    }

    pub(super) fn adopt(&mut self, pid: i32, rank: u32) {
        let usage = RankUsage { rank, ..RankUsage::default() };
        self.roots.insert(pid, Root { usage, started: None, is_task: true, death: None });
        self.note_launcher(rank, Mpi::Mpich);
    }

    fn note_launcher(&mut self, rank: u32, launcher: Mpi) {
        if self.launchers.len() < MAX_RANKS || self.launchers.contains_key(&rank) {
            self.launchers.entry(rank).or_default()[launcher as usize] = true;
        }
    }

    /// The rank's launcher, unless some launcher of its was of its program's family.
    pub(super) fn wrong_launcher(&self, rank: u32, program: Mpi) -> Option<Mpi> {
        let other = if program == Mpi::Mpich { Mpi::OpenMpi } else { Mpi::Mpich };
        (!self.launchers.get(&rank)?[program as usize]).then_some(other)
    }

    pub(super) fn deaths(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.roots.values().filter_map(|root| root.death.as_ref().map(AsFd::as_fd))
    }

    fn retire(&mut self, usage: RankUsage, was_killed: bool) {
        self.just_ended.push((was_killed, usage));
        add(&mut self.ended, usage);
    }

    /// `mapped_files` is what the job has been seen to map, which a high-water mark includes.
    pub(super) fn note_reaped(&mut self, reaped: &Reaped, mapped_files: u64) {
        let Some(Root { mut usage, .. }) = self.roots.remove(&reaped.pid.as_raw()) else { return };
        usage.cpu_seconds = usage.cpu_seconds.max(reaped.cpu_seconds);
        usage.memory_peak_bytes =
            usage.memory_peak_bytes.max(reaped.mark_bytes.saturating_sub(mapped_files));
        self.retire(usage, reaped.status.signal() == Some(9) || reaped.status.code() == Some(137));
    }

    /// Returns all of the job's processes, each with its rank.
    pub(super) fn scan(&mut self, processes: Vec<Stat>) -> Vec<(Stat, Option<u32>)> {
        let (mut root_of, mut members) =
            (HashMap::<i32, i32>::new(), HashMap::<i32, Vec<Stat>>::new());
        let known = std::mem::take(&mut self.unranked);
        for process in &processes {
            let (pid, key) = (process.pid, image(process));
            let is_root = self
                .roots
                .get_mut(&pid)
                .is_some_and(|root| *root.started.get_or_insert(key.1) == key.1);
            let root = match root_of.get(&process.ppid) {
                _ if is_root => pid,
                Some(&root) => root,
                // A root whose pid has been reused is retired below, and its heir found next time.
                None if self.roots.contains_key(&pid) || process.state == 'Z' => continue,
                None => {
                    let rank = (!known.contains(&key)).then(|| self.rank_of(process)).flatten();
                    let Some((rank, launcher)) = rank.filter(|_| self.roots.len() < MAX_RANKS)
                    else {
                        self.unranked.insert(key);
                        continue;
                    };
                    let any = [Mpi::Mpich, Mpi::OpenMpi].into_iter();
                    any.filter(|&one| launcher.is_none_or(|known| known == one))
                        .for_each(|launcher| self.note_launcher(rank, launcher));
                    let (usage, death) =
                        (RankUsage { rank, ..RankUsage::default() }, sys::pidfd(pid));
                    self.roots
                        .insert(pid, Root { usage, started: Some(key.1), is_task: false, death });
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
        let gone = self.roots.extract_if(|pid, Root { usage, is_task, .. }| {
            let processes = members.get(pid).map_or(&[][..], Vec::as_slice);
            usage.cpu_seconds = usage.cpu_seconds.max(tree::cpu_usec_of(processes) as f64 / 1e6);
            usage.memory_peak_bytes = usage.memory_peak_bytes.max(tree::memory(processes).need());
            // A process lets go of its memory before it becomes a zombie.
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
    pub(super) fn victim(&self) -> Option<u32> {
        let ended =
            self.just_ended.iter().map(|(was_killed, usage)| (1 + u8::from(*was_killed), usage));
        let all = ended.chain(self.roots.values().map(|root| (0, &root.usage)));
        all.max_by_key(|(evidence, usage)| (*evidence, usage.memory_peak_bytes))
            .map(|(_, usage)| usage.rank)
    }

    pub(super) fn end_check(&mut self) {
        self.just_ended.clear();
    }

    pub(super) fn totals(&self) -> impl Iterator<Item = RankUsage> + use<> {
        let mut all = self.ended.clone();
        self.roots.values().for_each(|root| add(&mut all, root.usage));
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

    /// A stand-in for the keeper, with rank 3 below it until its input is closed. The rank runs
    /// `meanwhile` over and over.
    fn keeper_of_a_rank(meanwhile: &str) -> (Child, i32) {
        let rank = format!("echo $$; while {meanwhile}; do :; done & read -r _; kill $!");
        let mut keeper = Command::new("sh");
        keeper.args(["-c", "PMI_RANK=3 sh -c \"$0\"; true", &rank]);
        let mut keeper =
            keeper.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect("sh starts");
        let output = BufReader::new(keeper.stdout.take().expect("it is piped"));
        let pid = output.lines().next().and_then(|line| line.ok()?.parse().ok());
        (keeper, pid.expect("the rank prints its pid"))
    }

    fn rank_of(ranks: &mut Ranks, keeper: &Child, pid: i32) -> Option<u32> {
        ranks
            .scan(tree::descendants(keeper.id() as i32))
            .into_iter()
            .find(|(process, _)| process.pid == pid)?
            .1
    }

    #[test]
    fn a_process_that_reuses_a_ranks_pid_is_not_that_rank() {
        let (mut keeper, pid) = keeper_of_a_rank("sleep 1");
        let mut ranks = Ranks::default();
        let usage = RankUsage { rank: 7, cpu_seconds: 50.0, ..RankUsage::default() };
        ranks.roots.insert(pid, Root { usage, started: Some(0), is_task: false, death: None });
        ranks.note_launcher(7, Mpi::Mpich);

        let seen = [(); 2].map(|()| rank_of(&mut ranks, &keeper, pid));
        keeper.wait().expect("it ends");
        assert_eq!(seen, [None, Some(3)]);
        let totals: Vec<_> = ranks.totals().collect();
        assert_eq!((totals[0].rank, totals[1]), (3, usage));
        assert!(totals[0].cpu_seconds < 50.0);
    }

    #[test]
    fn processes_that_exit_in_mid_scan_leave_the_others_standing() {
        let (mut keeper, pid) = keeper_of_a_rank("env true");
        let mut ranks = Ranks::default();
        let seen: HashSet<_> = (0..1000).map(|_| rank_of(&mut ranks, &keeper, pid)).collect();
        keeper.wait().expect("it ends");
        assert_eq!(seen, HashSet::from([Some(3)]));
    }

    #[test]
    fn past_the_limit_on_ranks_those_that_are_known_still_add_up() {
        let mut ranks = Ranks::default();
        for rank in (0..=MAX_RANKS as u32).chain([0]) {
            ranks.retire(RankUsage { rank, cpu_seconds: 1.0, ..RankUsage::default() }, false);
        }
        let totals: Vec<_> = ranks.totals().collect();
        assert_eq!((totals.len(), totals[0].cpu_seconds), (MAX_RANKS, 2.0));
    }
}
