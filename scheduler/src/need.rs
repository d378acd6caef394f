//! The shape of a job, and the choice of nodes for it.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use anthill_protocol::resources::Resources;
use serde::{Deserialize, Serialize};

/// Signed, since other programs may use more than a node has left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub cpus: i64,
    pub memory_bytes: i64,
    pub gpus: i64,
}

/// Far from overflow, even when summed over every node or job.
pub(crate) fn signed(bytes: u64) -> i64 {
    bytes.min(1 << 52) as i64
}

impl Amount {
    /// More than any node has.
    pub(crate) const ALL: Self = Self { cpus: 1 << 60, memory_bytes: 1 << 60, gpus: 1 << 60 };

    fn with(self, other: Self, combine: fn(i64, i64) -> i64) -> Self {
        Self {
            cpus: combine(self.cpus, other.cpus),
            memory_bytes: combine(self.memory_bytes, other.memory_bytes),
            gpus: combine(self.gpus, other.gpus),
        }
    }

    pub(crate) fn min(self, other: Self) -> Self {
        self.with(other, i64::min)
    }

    pub(crate) fn max(self, other: Self) -> Self {
        self.with(other, i64::max)
    }

    /// A debt in something of which `other` has none does not count.
    pub fn covers(self, other: Self) -> bool {
        self.max(Self::default()).min(other) == other
    }

    /// Whether it has any of something in which `balance` is below zero.
    pub(crate) fn relieves(self, balance: Self) -> bool {
        self.min(Self::default() - balance).max(Self::default()) != Self::default()
    }
}

impl std::iter::Sum for Amount {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

impl Sub for Amount {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.with(other, i64::saturating_sub)
    }
}

impl SubAssign for Amount {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.with(other, i64::saturating_add)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// How many tasks go on each of some nodes.
pub(crate) type Arrangement = Vec<(usize, u32)>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) nodes: Option<u32>,
    pub(crate) tasks: u32,
    /// For each task, of which it holds none if it shares them.
    pub(crate) cpus: u32,
    pub(crate) memory_bytes: i64,
    pub(crate) memory_per_cpu_bytes: i64,
    pub(crate) gpus: u32,
    exclusive: bool,
    shares_cpus: bool,
}

impl Need {
    pub(crate) fn of(wanted: &Resources) -> Self {
        let tasks = wanted.counted_tasks();
        Self {
            nodes: wanted.nodes.or((tasks == 1).then_some(1)),
            tasks,
            cpus: wanted.counted_cpus(),
            memory_bytes: signed(wanted.memory_bytes.unwrap_or(0)),
            memory_per_cpu_bytes: signed(wanted.memory_per_cpu_bytes.unwrap_or(0)),
            gpus: wanted.gpus,
            exclusive: wanted.exclusive,
            shares_cpus: wanted.shares_cpus && !wanted.exclusive,
        }
    }

    pub(crate) fn with_cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    pub(crate) fn fewest_cpus(&self) -> u64 {
        if self.shares_cpus { 0 } else { u64::from(self.tasks) * u64::from(self.cpus) }
    }

    pub(crate) fn fewest_tasks_on_a_node(&self) -> u32 {
        self.nodes.map_or(1, |nodes| self.tasks / nodes)
    }

    pub(crate) fn most_memory_on_a_node(&self, offered_cpus: u32) -> i64 {
        if self.memory_per_cpu_bytes == 0 {
            return self.memory_bytes;
        }
        let tasks = self.tasks.div_ceil(self.nodes.unwrap_or(1)).min(offered_cpus / self.cpus);
        self.amount(tasks, offered_cpus).memory_bytes
    }

    /// Whether this is sure to fit wherever `other` does.
    pub(crate) fn is_within(&self, other: &Self) -> bool {
        let has_less = self.cpus <= other.cpus
            && self.memory_bytes <= other.memory_bytes
            && self.memory_per_cpu_bytes <= other.memory_per_cpu_bytes
            && self.gpus <= other.gpus
            && (other.exclusive || !self.exclusive)
            && (self.shares_cpus || !other.shares_cpus);
        has_less
            && match self.nodes {
                None => self.tasks <= other.tasks,
                Some(nodes) => {
                    self == other
                        || nodes <= other.nodes.unwrap_or(1)
                            && self.tasks.div_ceil(nodes) <= other.fewest_tasks_on_a_node()
                }
            }
    }

    pub(crate) fn fewest_gpus(&self) -> u64 {
        u64::from(self.gpus) * u64::from(self.nodes.unwrap_or(1))
    }

    /// What so many of its tasks hold on a node that offers `offered_cpus`.
    pub(crate) fn amount(&self, tasks: u32, offered_cpus: u32) -> Amount {
        let cpus = i64::from(tasks) * i64::from(self.cpus);
        Amount {
            cpus: match (self.exclusive, self.shares_cpus) {
                (true, _) => offered_cpus.into(),
                (_, true) => 0,
                _ => cpus,
            },
            memory_bytes: self.memory_per_cpu_bytes.saturating_mul(cpus).max(self.memory_bytes),
            gpus: self.gpus.into(),
        }
    }

    /// How many of its tasks `free` has room for.
    pub(crate) fn fit(&self, free: Amount, offered_cpus: u32) -> u32 {
        let cpus = if self.shares_cpus { offered_cpus.into() } else { free.cpus };
        if cpus < self.cpus.into()
            || free.memory_bytes.max(0) < self.memory_bytes
            || free.gpus.max(0) < self.gpus.into()
            || self.exclusive && free.cpus < offered_cpus.into()
        {
            return 0;
        }
        let with_memory = free.memory_bytes.max(0).checked_div(self.memory_per_cpu_bytes);
        let cpus = cpus.min(with_memory.unwrap_or(cpus));
        (cpus / i64::from(self.cpus)).min(self.tasks.into()) as u32
    }

    /// Chooses among nodes, each with its [`Self::fit`], that come in order of preference.
    pub(crate) fn arrange(&self, fits: impl Iterator<Item = (usize, u32)>) -> Option<Arrangement> {
        let mut chosen = Arrangement::new();
        let Some(nodes) = self.nodes else {
            for (node, fit) in fits.filter(|(_, fit)| *fit > 0) {
                if fit == self.tasks {
                    return Some(vec![(node, fit)]);
                }
                chosen.push((node, fit));
            }
            chosen.sort_by_key(|&(_, fit)| std::cmp::Reverse(fit));
            let mut left = self.tasks;
            chosen.retain_mut(|(_, tasks)| {
                *tasks = left.min(*tasks);
                left -= *tasks;
                *tasks > 0
            });
            return (left == 0).then_some(chosen);
        };
        // The first few nodes have one task more than the rest.
        let (each, wide) = (self.tasks / nodes, (self.tasks % nodes) as usize);
        let mut narrow = Vec::new();
        for (node, fit) in fits.filter(|(_, fit)| *fit >= each) {
            if fit > each && chosen.len() < wide {
                chosen.push((node, each + 1));
            } else if narrow.len() < nodes as usize - wide {
                narrow.push((node, each));
            }
            if chosen.len() + narrow.len() == nodes as usize {
                return Some([chosen, narrow].concat());
            }
        }
        None
    }
}

/// Tells whether [`Need::arrange`] would succeed, as the nodes' fits change one at a time.
#[derive(Default)]
pub(crate) struct Tally {
    tasks: i64,
    narrow_nodes: i64,
    wide_nodes: i64,
}

impl Tally {
    /// Returns whether there is enough now.
    pub(crate) fn change(&mut self, need: &Need, before: u32, now: u32) -> bool {
        self.tasks += i64::from(now) - i64::from(before);
        let Some(nodes) = need.nodes else { return self.tasks >= need.tasks.into() };
        let each = need.tasks / nodes;
        self.narrow_nodes += i64::from(now >= each) - i64::from(before >= each);
        self.wide_nodes += i64::from(now > each) - i64::from(before > each);
        self.narrow_nodes >= nodes.into() && self.wide_nodes >= (need.tasks % nodes).into()
    }
}
