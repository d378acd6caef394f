//! A job's resource demand, and how its tasks are spread over nodes.

use std::ops::{Add, AddAssign, Sub, SubAssign};

use anthill_protocol::job::resources::Resources;
use serde::{Deserialize, Serialize};

/// A quantity of CPUs, memory and GPUs. The values are signed because other programs may use more
/// than a node has left.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amount {
    pub cpus: i64,
    pub memory_bytes: i64,
    pub gpus: i64,
}

/// Converts bytes to a signed value, clamped so that sums over all nodes or jobs are far from
/// overflow.
pub(crate) fn signed_bytes(bytes: u64) -> i64 {
    bytes.min(1 << 52) as i64
}

impl Amount {
    /// An amount larger than any node has, which stands for no limit.
    pub(crate) const UNLIMITED: Self = Self { cpus: 1 << 60, memory_bytes: 1 << 60, gpus: 1 << 60 };

    fn zip_with(self, other: Self, combine: fn(i64, i64) -> i64) -> Self {
        Self {
            cpus: combine(self.cpus, other.cpus),
            memory_bytes: combine(self.memory_bytes, other.memory_bytes),
            gpus: combine(self.gpus, other.gpus),
        }
    }

    pub(crate) fn min(self, other: Self) -> Self {
        self.zip_with(other, i64::min)
    }

    pub(crate) fn max(self, other: Self) -> Self {
        self.zip_with(other, i64::max)
    }

    /// Whether this is at least `other` in every resource. A negative value does not matter in a
    /// resource that `other` does not use.
    pub fn covers(self, other: Self) -> bool {
        self.max(Self::default()).min(other) == other
    }

    /// Whether freeing this amount would help with a shortage. `balance` is negative in each
    /// resource that is short.
    pub(crate) fn reduces_deficit(self, balance: Self) -> bool {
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
        self.zip_with(other, i64::saturating_sub)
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
        self.zip_with(other, i64::saturating_add)
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// A placement: pairs of a node index and the number of tasks on that node.
pub(crate) type Arrangement = Vec<(usize, u32)>;

/// What a job needs in order to start, derived from its resource request.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Demand {
    pub(crate) nodes: Option<u32>,
    pub(crate) tasks: u32,
    /// CPUs per task. A job with `shares_cpus` is allocated none of them.
    pub(crate) cpus: u32,
    pub(crate) memory_bytes: i64,
    pub(crate) memory_per_cpu_bytes: i64,
    pub(crate) gpus: u32,
    exclusive: bool,
    shares_cpus: bool,
}

impl Demand {
    pub(crate) fn of(requested: &Resources) -> Self {
        let tasks = requested.counted_tasks();
        Self {
            nodes: requested.nodes.or((tasks == 1).then_some(1)),
            tasks,
            cpus: requested.counted_cpus(),
            memory_bytes: signed_bytes(requested.memory_bytes.unwrap_or(0)),
            memory_per_cpu_bytes: signed_bytes(requested.memory_per_cpu_bytes.unwrap_or(0)),
            gpus: requested.gpus,
            exclusive: requested.exclusive,
            shares_cpus: requested.shares_cpus && !requested.exclusive,
        }
    }

    pub(crate) fn with_cpus(self, cpus: u32) -> Self {
        Self { cpus, ..self }
    }

    pub(crate) fn min_cpus(&self) -> u64 {
        if self.shares_cpus { 0 } else { u64::from(self.tasks) * u64::from(self.cpus) }
    }

    pub(crate) fn min_tasks_per_node(&self) -> u32 {
        self.nodes.map_or(1, |nodes| self.tasks / nodes)
    }

    pub(crate) fn max_memory_per_node(&self, offered_cpus: u32) -> i64 {
        if self.memory_per_cpu_bytes == 0 {
            return self.memory_bytes;
        }
        let tasks = self.tasks.div_ceil(self.nodes.unwrap_or(1)).min(offered_cpus / self.cpus);
        self.amount(tasks, offered_cpus).memory_bytes
    }

    /// Whether this demand is certain to fit wherever `other` fits.
    pub(crate) fn is_no_larger_than(&self, other: &Self) -> bool {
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
                            && self.tasks.div_ceil(nodes) <= other.min_tasks_per_node()
                }
            }
    }

    pub(crate) fn min_gpus(&self) -> u64 {
        u64::from(self.gpus) * u64::from(self.nodes.unwrap_or(1))
    }

    /// Returns the least that the job could hold in all, if no node offers fewer CPUs than given.
    pub(crate) fn min_amount(&self, smallest_node_cpus: u32) -> Amount {
        let nodes = i64::from(self.nodes.unwrap_or(1));
        let packed = self.amount(self.tasks, 0);
        let whole_nodes = if self.exclusive { nodes * i64::from(smallest_node_cpus) } else { 0 };
        Amount {
            cpus: whole_nodes.max(self.min_cpus() as i64),
            memory_bytes: packed.memory_bytes.max(self.memory_bytes.saturating_mul(nodes)),
            gpus: self.min_gpus() as i64,
        }
    }

    /// Returns the resources that `tasks` tasks hold on a node that offers `offered_cpus`.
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

    /// Returns how many of the job's tasks fit in `free`.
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

    /// Spreads the tasks over nodes. `fits` gives each node's index and its [`Self::fit`], in order
    /// of preference.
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
        // If the tasks do not divide evenly, the first nodes get one extra task each.
        let each = self.tasks / nodes;
        let wide = (self.tasks % nodes) as usize;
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

/// Tracks whether [`Demand::arrange`] would succeed while the nodes' fits change one at a time.
#[derive(Default)]
pub(crate) struct FitCounter {
    tasks: i64,
    nodes_fitting_base: i64,
    nodes_fitting_extra: i64,
}

impl FitCounter {
    /// Records a change in one node's fit, and returns whether the job now fits.
    pub(crate) fn update(&mut self, demand: &Demand, before: u32, now: u32) -> bool {
        self.tasks += i64::from(now) - i64::from(before);
        let Some(nodes) = demand.nodes else { return self.tasks >= demand.tasks.into() };
        let each = demand.tasks / nodes;
        self.nodes_fitting_base += i64::from(now >= each) - i64::from(before >= each);
        self.nodes_fitting_extra += i64::from(now > each) - i64::from(before > each);
        self.nodes_fitting_base >= nodes.into()
            && self.nodes_fitting_extra >= (demand.tasks % nodes).into()
    }
}
