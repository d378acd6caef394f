//! Translates the cluster-wide settings of `slurm.conf`: the order of the queue, and licenses.

use std::collections::BTreeMap;

use anthill_protocol::config::qos::License;
use anthill_protocol::config::rules::{Algorithm, EVERYONE};
use anthill_protocol::units::MAX_DURATION_SECONDS;

use super::Translator;
use super::report::{
    BY_TIER, CLUSTER, Effect, NO_EQUIVALENT, NO_LIMIT, ONLY_EXCLUSIVE, ONLY_PER_CPU, ROOT_JOBS,
    UNTIL_DRAINED, is_off,
};
use crate::config::setting::{ConfigError, Setting, Settings};

/// The keys that budgets and partitions have read without taking them.
const SHARED_KEYS: &str = "PriorityUsageResetPeriod DefMemPerCPU PreemptMode";
/// The prefixes of the keys that only concern Slurm's own daemons, files and plugins.
const DAEMON_PREFIXES: &str = "accountingstor acctgather auth backup batchstarttimeout bcast certmgr \
    clustername communication completewait control cred crypto dataparser debugflags eiotimeout \
    epilogmsgtime fastschedule firstjobid getenvtimeout grestypes groupupdate hashplugin inactivelimit \
    jobacctgather jobcomp jobcredential keepalive launchtype logtimeformat maxdbdmsgs maxjobid \
    messagetimeout minjobage mpidefault plugindir prioritycalcperiod proctracktype reconfigflags \
    returntoservice routeplugin slurm srunportrange statesavelocation switchtype taskplugin tcptimeout \
    tls treewidth unkillablestep";

fn global_difference(setting: &Setting) -> Option<(Effect, &'static str)> {
    let key = setting.key.to_ascii_lowercase();
    let is_as_in_anthill = setting.is_named("SelectType")
        && setting.is("select/cons_tres select/cons_res")
        || setting.is_named("PreemptType") && setting.is("preempt/partition_prio")
        || setting.is_named("EnforcePartLimits");
    if is_off(setting)
        || is_as_in_anthill
        || DAEMON_PREFIXES.split(' ').any(|prefix| key.starts_with(prefix))
    {
        return None;
    }
    Some(match key.as_str() {
        "prolog" | "epilog" => {
            (Effect::Different, "Set `prolog` and `epilog` in the nodes' anthill.toml.")
        }
        "healthcheckprogram" | "healthcheckinterval" | "healthchecknodestate" => {
            (Effect::Different, "Add the program as a sensor, and add the reaction failed-check.")
        }
        "mailprog" | "maildomain" => {
            (Effect::Different, "Set [mail] in the collectors' plugins directory.")
        }
        "disablerootjobs" => (Effect::Different, ROOT_JOBS),
        "preempttype" => (Effect::Different, BY_TIER),
        "downnodes" => (Effect::Looser, UNTIL_DRAINED),
        "defmempernode" | "defmempergpu" => (Effect::Looser, ONLY_PER_CPU),
        "selecttype" => (Effect::Looser, ONLY_EXCLUSIVE),
        "privatedata" => {
            (Effect::Looser, "Users see the nodes, the rules, and the outline of others' jobs.")
        }
        "jobsubmitplugins" | "clifilterplugins" | "mcsplugin" | "plugstackconfig" | "usepam"
        | "prologslurmctld" | "jobcontainertype" | "vsizefactor" => (Effect::Looser, NO_EQUIVALENT),
        _ if key.starts_with("max") => (Effect::Looser, NO_LIMIT),
        _ => (Effect::Different, NO_EQUIVALENT),
    })
}

impl Translator<'_> {
    fn take_licenses(&mut self, global: &mut Settings) -> Result<(), ConfigError> {
        let Some(list) = global.take("Licenses") else { return Ok(()) };
        let mut counts = BTreeMap::<String, u32>::new();
        for item in list.value.to_lowercase().split([',', ';']).filter(|item| !item.is_empty()) {
            let (name, count) = item.split_once([':', '*']).unwrap_or((item, "1"));
            let count: u32 =
                count.parse().map_err(|_| list.invalid("a list such as matlab:10,ansys"))?;
            let total = counts.entry(name.into()).or_default();
            *total = total.saturating_add(count);
        }
        self.rules
            .licenses
            .extend(counts.into_iter().map(|(name, count)| (name, License { count })));
        Ok(())
    }

    /// Slurm adds up weighted factors, and Anthill's priority is logarithmic. Only whether a factor
    /// counts, and in which direction, can be carried over.
    fn take_priorities(&mut self, global: &mut Settings) -> Result<(), ConfigError> {
        let is_weight =
            |setting: &mut Setting| setting.key.to_ascii_lowercase().starts_with("priorityweight");
        let weights = global.0.extract_if(.., is_weight).filter(|weight| !is_off(weight));
        let mut weights = Settings(weights.collect());
        if global.take("PriorityType").is_some_and(|kind| kind.is("priority/basic")) {
            weights.0.clear();
        }
        let backfills = global.take("SchedulerType").is_none_or(|kind| !kind.is("sched/builtin"));
        let favours_small =
            global.take("PriorityFavorSmall").map_or(Ok(false), |one| one.is_yes())?;
        let policy = &mut self.rules.policy;
        if let Some(half_life) = global.take("PriorityDecayHalfLife") {
            let seconds = half_life.seconds()?.filter(|seconds| *seconds > 0);
            policy.half_life_seconds = seconds.unwrap_or(MAX_DURATION_SECONDS);
        }
        if weights.0.is_empty() {
            policy.algorithm = if backfills { Algorithm::Easy } else { Algorithm::Fcfs };
            return Ok(());
        }
        let counts = |key| f64::from(u8::from(weights.get(key).is_some()));
        policy.algorithm = Algorithm::Default;
        policy.fair_share_weight = counts("PriorityWeightFairshare");
        let size = counts("PriorityWeightJobSize");
        policy.size_weight = if favours_small || size == 0.0 { size } else { -size };
        for weight in &weights.0 {
            let why = "Priority has another formula, so the size of a weight is not kept.";
            self.report.add(Effect::Different, CLUSTER, weight, why);
        }
        if !backfills {
            self.report.note(
                Effect::Different,
                CLUSTER,
                "A queue that is ordered by priority always has backfill.",
            );
        }
        Ok(())
    }

    pub(super) fn policy(&mut self) -> Result<(), ConfigError> {
        let Some(mut global) = self.global.take() else { return Ok(()) };
        self.take_licenses(&mut global)?;
        self.take_priorities(&mut global)?;
        if self.rules.limits_of(EVERYONE).max_reservations != Some(0) {
            let why =
                "Users may book nodes, until `anthill user set everyone --max-reservations 0`.";
            self.report.note(Effect::Looser, CLUSTER, why);
        }
        for setting in global.0.iter().filter(|setting| !setting.is_named(SHARED_KEYS)) {
            match global_difference(setting) {
                Some((effect, why)) => self.report.add(effect, CLUSTER, setting, why),
                None => _ = self.report.ignored.insert(setting.key.clone()),
            }
        }
        Ok(())
    }
}
