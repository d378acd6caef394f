//! Arguments of the commands that change classes of service and licenses.

use std::collections::BTreeSet;

use anthill_protocol::config::qos::Qos;
use anthill_protocol::rpc::validation::PRIORITIES;
use anthill_protocol::units::parse_time_limit;
use clap::{Args, value_parser};

use super::rules::{Clearable, names, or_none, parse_count, set_if_given, set_list_if_given};

#[derive(Args)]
pub(crate) struct QosOptions {
    /// Make this the class of jobs that name none
    #[arg(long)]
    default: bool,
    /// Stop giving this class to jobs that name none
    #[arg(long, conflicts_with = "default")]
    no_default: bool,
    /// Added to each job's priority: +1 doubles it and -1 halves it [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = value_parser!(i32).range(PRIORITIES))]
    priority: Option<i32>,
    /// The users who may use the class; with no users and no accounts, everyone may
    #[arg(long, value_name = "LIST", value_parser = or_none(names))]
    users: Option<Clearable<BTreeSet<String>>>,
    /// The accounts whose jobs may use the class
    #[arg(long, value_name = "LIST", value_parser = or_none(|text| names(&text.to_ascii_lowercase())))]
    accounts: Option<Clearable<BTreeSet<String>>>,
    /// The longest time limit that one job may have
    #[arg(long, value_name = "LIMIT", value_parser = or_none(parse_time_limit))]
    max_time: Option<Clearable<u64>>,
    /// The most nodes that one job may have
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_nodes: Option<Clearable<u32>>,
    /// The most CPUs that one job may have
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_cpus: Option<Clearable<u32>>,
    /// The most GPUs that one job may have
    #[arg(long, value_name = "N", value_parser = or_none(parse_count))]
    max_gpus: Option<Clearable<u32>>,
    /// The most that each user's jobs in the class may hold, such as jobs=2,cpus=64,gpus=4,queued=100
    #[arg(long, value_name = "LIMITS", value_parser = parse_limits)]
    per_user: Option<LimitChanges>,
    /// The most that each account's jobs in the class may hold
    #[arg(long, value_name = "LIMITS", value_parser = parse_limits)]
    per_account: Option<LimitChanges>,
    /// The most that all the jobs in the class may hold together
    #[arg(long, value_name = "LIMITS", value_parser = parse_limits)]
    total: Option<LimitChanges>,
}

/// The names of the limits on a group of jobs.
pub(crate) const LIMIT_NAMES: [&str; 4] = ["jobs", "cpus", "gpus", "queued"];

/// The new value of each limit that an option names, in the order of [`LIMIT_NAMES`].
#[derive(Clone)]
struct LimitChanges([Option<Option<u32>>; 4]);

fn parse_limits(text: &str) -> Result<LimitChanges, &'static str> {
    const HOW: &str = "write limits such as jobs=2,cpus=64,gpus=none,queued=100, or none";
    let text = text.to_ascii_lowercase();
    if text.trim() == "none" {
        return Ok(LimitChanges([Some(None); 4]));
    }
    let mut changes = [None; 4];
    for item in text.split(',') {
        let (name, value) = item.split_once('=').ok_or(HOW)?;
        let index = LIMIT_NAMES.iter().position(|known| *known == name.trim()).ok_or(HOW)?;
        changes[index] = Some(match value.trim() {
            "none" => None,
            count => Some(parse_count(count).map_err(|_| HOW)?),
        });
    }
    Ok(LimitChanges(changes))
}

impl QosOptions {
    pub(crate) fn apply_to(self, qos: &mut Qos) {
        qos.is_default = (qos.is_default || self.default) && !self.no_default;
        qos.priority = self.priority.unwrap_or(qos.priority);
        set_list_if_given(&mut qos.users, self.users);
        set_list_if_given(&mut qos.accounts, self.accounts);
        set_if_given(&mut qos.max_time_seconds, self.max_time);
        set_if_given(&mut qos.max_nodes, self.max_nodes);
        set_if_given(&mut qos.max_cpus, self.max_cpus);
        set_if_given(&mut qos.max_gpus, self.max_gpus);
        let groups = [
            (&mut qos.per_user, self.per_user),
            (&mut qos.per_account, self.per_account),
            (&mut qos.total, self.total),
        ];
        for (limits, changes) in groups {
            let Some(LimitChanges([jobs, cpus, gpus, queued])) = changes else { continue };
            limits.max_jobs = jobs.unwrap_or(limits.max_jobs);
            limits.max_cpus = cpus.unwrap_or(limits.max_cpus);
            limits.max_gpus = gpus.unwrap_or(limits.max_gpus);
            limits.max_queued = queued.unwrap_or(limits.max_queued);
        }
    }
}

#[derive(Args)]
pub(crate) struct LicenseOptions {
    /// How many the jobs may hold at once
    #[arg(long, value_name = "N", value_parser = parse_count)]
    pub(crate) count: u32,
}
