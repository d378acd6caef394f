//! Translates QOSes into classes of service.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::config::qos::{NORMAL, Qos, QosLimits};

use super::Translator;
use super::access::{self, Access};
use super::report::{BY_TIER, CLUSTER, Effect, NO_EQUIVALENT, NO_LIMIT};
use crate::config::setting::{ConfigError, Settings};

/// The priority of the highest QOS. Slurm's priorities are relative to the highest too.
const TOP_PRIORITY: u64 = 10;
const PREEMPTION_KEYS: &str = "Preempt PreemptMode PreemptExemptTime GraceTime";

impl Translator<'_> {
    /// Takes the limits on running jobs, on unfinished jobs and on resources, given their keys.
    fn take_class_limits(
        &mut self,
        subject: &str,
        settings: &mut Settings,
        [jobs, queued, resources]: [&str; 3],
    ) -> Result<QosLimits, ConfigError> {
        let [max_cpus, max_gpus] = self.report.take_resources(
            subject,
            settings.take(resources).as_ref(),
            ["cpu", "gres/gpu"],
        )?;
        let max_jobs = settings.take_count(jobs)?;
        Ok(QosLimits { max_jobs, max_cpus, max_gpus, max_queued: settings.take_count(queued)? })
    }

    /// Translates the limits of one QOS, and reports its other settings.
    fn class_limits(&mut self, subject: &str, mut settings: Settings) -> Result<Qos, ConfigError> {
        let per_job = settings.take("MaxTRESPerJob MaxTRES");
        let [max_nodes, max_cpus, max_gpus] =
            self.report.take_resources(subject, per_job.as_ref(), ["node", "cpu", "gres/gpu"])?;
        let max_time = settings.take_seconds("MaxWallDurationPerJob MaxWall")?;
        let mut limits = |keys| self.take_class_limits(subject, &mut settings, keys);
        let qos = Qos {
            max_time_seconds: max_time.map(|seconds| seconds.max(1)),
            max_nodes,
            max_cpus,
            max_gpus,
            per_user: limits([
                "MaxJobsPU MaxJobsPerUser",
                "MaxSubmitPU MaxSubmitJobsPU MaxSubmitJobsPerUser",
                "MaxTRESPU MaxTRESPerUser",
            ])?,
            per_account: limits([
                "MaxJobsPA MaxJobsPerAccount",
                "MaxSubmitPA MaxSubmitJobsPA MaxSubmitJobsPerAccount",
                "MaxTRESPA MaxTRESPerAccount",
            ])?,
            total: limits(["GrpJobs", "GrpSubmit GrpSubmitJobs", "GrpTRES"])?,
            ..Qos::default()
        };
        for setting in &settings.0 {
            let is_neutral = setting.is_unlimited()
                || setting.is_named("Description Descr ID")
                || setting.is_named(PREEMPTION_KEYS) && setting.is("cluster off 0 00:00:00")
                || setting.is_named("UsageFactor") && setting.value.parse::<f64>() == Ok(1.0)
                || setting.is_named("Flags") && setting.is("DenyOnLimit");
            let (effect, why) = if is_neutral {
                continue;
            } else if setting.is_named(PREEMPTION_KEYS) {
                (Effect::Different, BY_TIER)
            } else if setting.is_named("Flags") && !setting.has("RequiresReservation Relative") {
                (Effect::Different, NO_EQUIVALENT)
            } else if setting.is_named("Flags UsageFactor LimitFactor") {
                (Effect::Looser, NO_EQUIVALENT)
            } else {
                (Effect::Looser, NO_LIMIT)
            };
            self.report.add(effect, subject, setting, why);
        }
        Ok(qos)
    }

    /// Adds a class for each QOS that is defined or granted. Returns the defined ones.
    pub(super) fn classes(
        &mut self,
        mut defined: BTreeMap<String, Settings>,
    ) -> Result<BTreeMap<String, Qos>, ConfigError> {
        let mut priorities = BTreeMap::new();
        for (name, settings) in &mut defined {
            priorities
                .insert(name.clone(), u64::from(settings.take_count("Priority")?.unwrap_or(0)));
        }
        let highest = priorities.values().copied().max().unwrap_or(0);
        let is_weighed = self.global.as_ref().is_none_or(|global| {
            global.get("PriorityWeightQOS").is_some_and(|weight| !weight.is("0"))
        });
        if is_weighed && highest > 0 {
            let why = "The classes' priorities are scaled so that the highest is worth 10 points.";
            self.report.note(Effect::Different, CLUSTER, why);
        }
        let mut classes = BTreeMap::new();
        for (name, settings) in defined {
            let mut class = self.class_limits(&format!("class {name}"), settings)?;
            if is_weighed {
                class.priority = (priorities[&name] * TOP_PRIORITY).div_ceil(highest.max(1)) as i32;
            }
            classes.insert(name, class);
        }

        let granted = self.associations.all.iter().flat_map(|one| &one.qos);
        let names: BTreeSet<&String> = granted.chain(classes.keys()).collect();
        let default = self.associations.default_qos.as_deref().unwrap_or(NORMAL);
        if names.iter().any(|name| *name == default) {
            for (name, class) in &mut self.rules.qos {
                class.is_default &= name == default;
            }
        }
        for name in names {
            let subject = format!("class {name}");
            let old = self.rules.qos.get(name).cloned().unwrap_or_default();
            let Access { users, accounts } = if self.associations.has_dump() {
                let verdicts = self.associations.verdicts(|one| one.qos.contains(name));
                access::grant(&verdicts, &subject, &mut self.report)
            } else {
                let why = "Without a file from `sacctmgr dump`, the class is not closed to anyone.";
                self.report.note(Effect::Looser, &subject, why);
                Access { users: old.users.clone(), accounts: old.accounts.clone() }
            };
            let is_default = old.is_default || name == default;
            let limits = classes.get(name).cloned().unwrap_or_else(|| {
                let why =
                    "Its limits are unknown. Add the output of `sacctmgr --parsable2 show qos`.";
                self.report.note(Effect::Looser, &subject, why);
                old
            });
            self.rules.qos.insert(name.clone(), Qos { is_default, users, accounts, ..limits });
        }
        Ok(classes)
    }
}
