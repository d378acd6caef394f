//! Translates partitions.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::Name;
use anthill_protocol::config::qos::Qos;
use anthill_protocol::config::rules::{Account, DEFAULT, Partition, Preemption};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::resources::MIN_MEMORY_BYTES;
use anthill_protocol::job::time_sharing::MAX_JOBS_PER_CPU;

use super::access::{self, Access, Association, only_root};
use super::nodes::Nodes;
use super::report::{
    Effect, NO_EQUIVALENT, NO_LIMIT, ONLY_EXCLUSIVE, ONLY_PER_CPU, ROOT_JOBS, is_off,
};
use super::{Translator, tighter};
use crate::config::setting::{ConfigError, Setting, Settings};
use crate::config::slurm_conf::Entry;

/// The keys that restrict no job. Any other key that is left over may be a limit.
const HARMLESS_KEYS: &str = "Alternate CpuBind DefCPUPerGPU GraceTime Hidden LLN OverTimeLimit \
    PowerDownOnIdle PriorityJobFactor ResumeTimeout SelectTypeParameters SuspendTime SuspendTimeout \
    TRESBillingWeights";

/// Takes a pair of lists such as `AllowQos` and `DenyQos`. Returns the one that counts, and whether
/// it allows.
fn take_list(settings: &mut Settings, allow: &str, deny: &str) -> Option<(Setting, bool)> {
    let denied = settings.take(deny).filter(|list| !list.value.is_empty());
    let allowed = settings.take(allow).filter(|list| !list.is("all") && !list.value.is_empty());
    allowed.map(|list| (list, true)).or(denied.map(|list| (list, false)))
}

impl Translator<'_> {
    /// The accounts that a list admits. An account that it names stands for those below it too.
    fn listed_accounts(&mut self, subject: &str, list: &Setting, allows: bool) -> BTreeSet<String> {
        let named: BTreeSet<String> = list.names().collect();
        for name in named.iter().filter(|_| allows) {
            if !self.associations.parents.contains_key(name) {
                let why =
                    "No dump has this account, so only root is a member until you add others.";
                let closed = || Account { users: only_root(), ..Account::default() };
                if self.rules.accounts.entry(name.clone()).or_insert_with(closed).users
                    == only_root()
                {
                    self.report.add(Effect::Stricter, subject, &list.with_value(name), why);
                }
            }
        }
        if !allows {
            let why = "The partition lists all the other accounts. Add any new account to it.";
            self.report.add(Effect::Stricter, subject, list, why);
        }
        let is_named =
            |account: &str| self.associations.lineage(account).any(|one| named.contains(one));
        self.rules.accounts.keys().filter(|account| is_named(account) == allows).cloned().collect()
    }

    fn group_members(&mut self, subject: &str, groups: &Setting) -> BTreeSet<String> {
        let mut users = only_root();
        for group in groups.items() {
            let members = (self.target.group_members)(group);
            let (effect, why) = match members {
                Some(_) => (
                    Effect::Looser,
                    "The group's present members are listed, and stay so if they leave it.",
                ),
                None => {
                    (Effect::Stricter, "This machine does not know the group, so it admits nobody.")
                }
            };
            self.report.add(effect, subject, &groups.with_value(group), why);
            users.extend(members.into_iter().flatten());
        }
        users
    }

    /// Takes the settings that close a partition to everyone but root, and returns whether the
    /// partition is closed.
    fn take_closure(
        &mut self,
        subject: &str,
        settings: &mut Settings,
    ) -> Result<bool, ConfigError> {
        let mut causes = Vec::from_iter(settings.take("State").filter(|state| !state.is("up")));
        for key in ["RootOnly", "ReqResv"] {
            if let Some(setting) = settings.take(key)
                && setting.is_yes()?
            {
                causes.push(setting);
            }
        }
        for cause in &causes {
            self.report.add(
                Effect::Different,
                subject,
                cause,
                "The partition is open only to root.",
            );
        }
        Ok(!causes.is_empty())
    }

    /// A job must pass all of Slurm's lists, but only one of Anthill's two.
    fn take_access(&mut self, name: &str, settings: &mut Settings) -> Result<Access, ConfigError> {
        let subject = &format!("partition {name}");
        let accounts = take_list(settings, "AllowAccounts", "DenyAccounts");
        let qos = take_list(settings, "AllowQos", "DenyQos");
        let groups =
            settings.take("AllowGroups").filter(|list| !list.is("all") && !list.value.is_empty());
        if self.take_closure(subject, settings)? {
            return Ok(Access::closed());
        }
        let accounts = accounts.map(|(list, allows)| self.listed_accounts(subject, &list, allows));
        let members = groups.as_ref().map(|groups| self.group_members(subject, groups));
        if let Some((list, _)) = &qos {
            let why = "Whoever may use the partition may do so with any of their classes.";
            self.report.add(Effect::Looser, subject, list, why);
        }
        let qos = qos.map(|(list, allows)| (BTreeSet::from_iter(list.names()), allows));
        let has_account = |account: &str| accounts.as_ref().is_none_or(|all| all.contains(account));
        let has_qos = |one: &Association| {
            qos.as_ref().is_none_or(|(list, allows)| {
                one.qos.iter().any(|name| list.contains(name) == *allows)
            })
        };
        let verdicts = self.associations.verdicts(|one| {
            has_account(&one.account)
                && has_qos(one)
                && one.partition.as_ref().is_none_or(|only| only == name)
        });
        let is_narrowed =
            verdicts.iter().any(|((_, account), allowed)| has_account(account) && !allowed);
        Ok(match groups.zip(members) {
            Some((groups, mut users)) if is_narrowed || accounts.is_some() => {
                let allowed = verdicts.iter().filter(|(_, allowed)| **allowed);
                let allowed: BTreeSet<&str> = allowed.map(|((user, _), _)| *user).collect();
                users.retain(|user| allowed.contains(user.as_str()));
                let why = "The members who have an allowed account are listed, and may use their other accounts too.";
                self.report.add(Effect::Looser, subject, &groups, why);
                Access::only(users, BTreeSet::new())
            }
            Some((_, users)) => Access::only(users, BTreeSet::new()),
            None if is_narrowed => access::grant(&verdicts, subject, &mut self.report),
            None => accounts.map_or_else(Access::default, |all| Access::only(BTreeSet::new(), all)),
        })
    }

    /// Returns the partition's nodes, where an empty set means all, or `None` if it has none.
    fn take_nodes(
        &mut self,
        subject: &str,
        settings: &mut Settings,
        nodes: &Nodes,
    ) -> Result<Option<BTreeSet<Name>>, ConfigError> {
        let Some(list) = settings.take("Nodes") else { return Ok(None) };
        let Some(listed) = nodes.expand(&list)? else {
            if !self.target.nodes.is_subset(&nodes.defined) {
                let why =
                    "The partition also gets the enrolled nodes that slurm.conf does not define.";
                self.report.add(Effect::Looser, subject, &list, why);
            }
            return Ok(Some(BTreeSet::new()));
        };
        if let Some(host) = listed.iter().find(|host| hosts::machine_name(host).is_err()) {
            let why = "Nodes whose names have more than letters, digits and hyphens are left out.";
            self.report.add(Effect::Stricter, subject, &list.with_value(host), why);
        }
        let names: BTreeSet<Name> =
            listed.iter().filter_map(|host| hosts::machine_name(host).ok()).collect();
        Ok(Some(names).filter(|names| !names.is_empty()))
    }

    fn take_preemption(
        &mut self,
        subject: &str,
        settings: &mut Settings,
        global: &Settings,
    ) -> Preemption {
        let mode = settings.take("PreemptMode").or_else(|| global.get("PreemptMode").cloned());
        let is_by_tier =
            global.get("PreemptType").is_some_and(|kind| kind.is("preempt/partition_prio"));
        match mode.filter(|_| is_by_tier) {
            Some(mode) if mode.has("suspend") => Preemption::Suspend,
            Some(mode) if mode.has("requeue") => Preemption::Requeue,
            Some(mode) if mode.has("cancel") => {
                let why = "A preempted job is requeued, unless it has --no-requeue.";
                self.report.add(Effect::Different, subject, &mode, why);
                Preemption::Requeue
            }
            _ => Preemption::Off,
        }
    }

    fn take_jobs_per_cpu(
        &mut self,
        subject: &str,
        settings: &mut Settings,
    ) -> Result<u32, ConfigError> {
        let Some(setting) = settings.take("OverSubscribe Shared") else { return Ok(1) };
        let (mode, count) = setting.value.split_once(':').unwrap_or((setting.value.as_str(), "4"));
        let invalid = || setting.invalid("NO, EXCLUSIVE, YES, FORCE or FORCE:COUNT");
        let count: u32 = count.parse().map_err(|_| invalid())?;
        let (effect, why, count) = match mode.to_ascii_lowercase().as_str() {
            "no" => return Ok(1),
            "force" if count <= MAX_JOBS_PER_CPU => return Ok(count.max(1)),
            "force" => (Effect::Stricter, "At most 8 jobs share a CPU.", MAX_JOBS_PER_CPU),
            "yes" => (Effect::Stricter, "A job cannot choose to share its CPUs.", 1),
            "exclusive" => (Effect::Looser, ONLY_EXCLUSIVE, 1),
            _ => return Err(invalid()),
        };
        self.report.add(effect, subject, &setting, why);
        Ok(count)
    }

    /// Applies the limits on one job from the partition's own QOS.
    fn apply_partition_qos(
        &mut self,
        subject: &str,
        name: &Setting,
        classes: &BTreeMap<String, Qos>,
        partition: &mut Partition,
    ) {
        let Some(class) = classes.get(&name.value.to_lowercase()) else {
            let why = "The limits of this QOS are unknown. Add the output of `sacctmgr --parsable2 show qos`.";
            return self.report.add(Effect::Looser, subject, name, why);
        };
        partition.max_time_seconds = tighter(partition.max_time_seconds, class.max_time_seconds);
        partition.max_nodes = tighter(partition.max_nodes, class.max_nodes);
        partition.max_cpus = class.max_cpus.or(partition.max_cpus);
        let rest = Qos {
            priority: 0,
            max_time_seconds: None,
            max_nodes: None,
            max_cpus: None,
            ..class.clone()
        };
        if rest != Qos::default() {
            let why =
                "The partition gets only this QOS's limits on one job's time, nodes and CPUs.";
            self.report.add(Effect::Looser, subject, name, why);
        }
    }

    /// Translates everything but the partition's nodes, and whether it is the default.
    fn partition(
        &mut self,
        name: &str,
        mut settings: Settings,
        classes: &BTreeMap<String, Qos>,
    ) -> Result<Partition, ConfigError> {
        let subject = &format!("partition {name}");
        let global = self.global.clone().unwrap_or_default();
        let mut partition = self.rules.partitions.get(name).cloned().unwrap_or_default();
        let Access { users, accounts } = self.take_access(name, &mut settings)?;
        partition.users = users;
        partition.accounts = accounts;
        let tier = settings.take_count("PriorityTier")?;
        let tier = settings.take_count("Priority")?.or(tier).unwrap_or(1);
        partition.tier = tier.try_into().unwrap_or(i32::MAX);
        partition.preemption = self.take_preemption(subject, &mut settings, &global);
        partition.time_sharing.jobs_per_cpu = self.take_jobs_per_cpu(subject, &mut settings)?;
        partition.max_nodes = settings.take_count("MaxNodes")?;
        partition.max_time_seconds =
            settings.take_seconds("MaxTime")?.map(|seconds| seconds.max(1));
        if let Some(qos) = settings.take("QOS").filter(|qos| !is_off(qos)) {
            self.apply_partition_qos(subject, &qos, classes, &mut partition);
        }
        let default_time = settings.take_seconds("DefaultTime")?.filter(|seconds| *seconds > 0);
        partition.default_time_seconds =
            default_time.and(tighter(default_time, partition.max_time_seconds));
        let memory = settings.take("DefMemPerCPU").or_else(|| global.get("DefMemPerCPU").cloned());
        let mib = memory.map_or(Ok(None), |memory| memory.count::<u32>())?.filter(|mib| *mib > 0);
        partition.default_memory_per_cpu_bytes =
            mib.map(|mib| (u64::from(mib) << 20).max(MIN_MEMORY_BYTES));
        for setting in &settings.0 {
            let is_neutral = is_off(setting)
                || setting.is("all")
                || setting.is_named("MinNodes") && setting.is("1");
            let (effect, why) = if is_neutral {
                continue;
            } else if setting.is_named(HARMLESS_KEYS) {
                (Effect::Different, NO_EQUIVALENT)
            } else if setting.is_named("DefMemPerNode DefMemPerGPU") {
                (Effect::Looser, ONLY_PER_CPU)
            } else if setting.is_named("DisableRootJobs") {
                (Effect::Different, ROOT_JOBS)
            } else {
                (Effect::Looser, NO_LIMIT)
            };
            self.report.add(effect, subject, setting, why);
        }
        Ok(partition)
    }

    pub(super) fn partitions(
        &mut self,
        entries: Vec<Entry>,
        nodes: &Nodes,
        classes: &BTreeMap<String, Qos>,
    ) -> Result<(), ConfigError> {
        let mut imported: Vec<(usize, String)> = Vec::new();
        let mut default: Option<(usize, String)> = None;
        // A list of denied accounts is turned into a list of all the others, so it must come after
        // the lists that add accounts. Otherwise a second import would give a longer list.
        let mut entries = Vec::from_iter(entries.into_iter().enumerate());
        entries.sort_by_key(|(_, entry)| {
            entry.settings.get("AllowAccounts").is_none_or(|list| list.is("all"))
        });
        for (position, Entry { name: line, mut settings }) in entries {
            let name = line.value.to_lowercase();
            let subject = format!("partition {name}");
            if imported.iter().any(|(_, earlier)| *earlier == name) {
                return Err(line.place.error(format!("the partition {name:.70} is defined twice")));
            }
            let Some(nodes) = self.take_nodes(&subject, &mut settings, nodes)? else {
                let why = "The partition has no nodes, so it is left out.";
                self.report.add(Effect::Stricter, &subject, &line, why);
                continue;
            };
            if settings.take("Default").map_or(Ok(false), |setting| setting.is_yes())? {
                default = default.max(Some((position, name.clone())));
            }
            let partition = Partition { nodes, ..self.partition(&name, settings, classes)? };
            self.rules.partitions.insert(name.clone(), partition);
            imported.push((position, name));
        }
        if default.is_none()
            && let Some((_, first)) = imported.iter().min()
        {
            let why = "Slurm has no default partition. Jobs that name none go to this one.";
            self.report.note(Effect::Different, &format!("partition {first}"), why);
        }
        if let Some((_, default)) = default.or_else(|| imported.iter().min().cloned()) {
            for (name, partition) in &mut self.rules.partitions {
                partition.is_default = *name == default;
            }
        }
        self.retire_other_partitions(&imported.into_iter().map(|(_, name)| name).collect());
        Ok(())
    }

    /// Removes the partition that a new cluster starts with. It has every node and no limits, so it
    /// would be a way around all the imported ones.
    fn retire_other_partitions(&mut self, imported: &BTreeSet<String>) {
        let is_untouched = self.rules.partitions.get(DEFAULT) == Some(&Partition::default());
        if is_untouched && !imported.is_empty() && !self.target.has_jobs_in_default {
            self.rules.partitions.remove(DEFAULT);
        }
        let others = self.rules.partitions.keys().filter(|name| !imported.contains(*name));
        for name in others.filter(|_| self.global.is_some()) {
            let why = "Slurm does not have this partition. Remove it once its jobs have ended.";
            self.report.note(Effect::Looser, &format!("partition {name}"), why);
        }
    }
}
