//! Collects the ways in which the imported rules differ from Slurm's.

use std::collections::BTreeSet;
use std::fmt;

use crate::config::setting::{ConfigError, Setting};

/// The subject of a difference that is about no single partition, account, user or class.
pub(super) const CLUSTER: &str = "cluster";

// The explanations that apply to several kinds of setting.
pub(super) const BY_TIER: &str = "Only a partition's tier lets a job preempt another.";
pub(super) const UNTIL_DRAINED: &str = "An enrolled node takes jobs until `anthill node drain`.";
pub(super) const ROOT_JOBS: &str = "Root's jobs run only on nodes with `allow_root_jobs`.";
pub(super) const ONLY_EXCLUSIVE: &str = "Only a job with --exclusive gets whole nodes.";
pub(super) const ONLY_PER_CPU: &str = "A job's default memory can only be given for each CPU.";
pub(super) const NO_LIMIT: &str = "Anthill has no such limit.";
pub(super) const NO_EQUIVALENT: &str = "Anthill has no equivalent.";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effect {
    /// Anthill may allow something that Slurm refused.
    Looser,
    /// Anthill may refuse something that Slurm allowed.
    Stricter,
    Different,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Looser => "looser",
            Self::Stricter => "stricter",
            Self::Different => "different",
        })
    }
}

#[derive(Debug)]
pub struct Difference {
    pub effect: Effect,
    /// What it is about, such as `partition gpu`.
    pub subject: String,
    /// The setting that causes it, as `Key=Value`.
    pub setting: Option<String>,
    /// The file and line of that setting.
    pub place: Option<String>,
    pub why: &'static str,
}

#[derive(Default)]
pub(super) struct Report {
    pub(super) differences: Vec<Difference>,
    pub(super) ignored: BTreeSet<String>,
}

/// Whether a setting in `slurm.conf` only says that a feature or a limit is off.
pub(super) fn is_off(setting: &Setting) -> bool {
    // For a maximum other than memory's, zero means that nothing is allowed.
    let zero_forbids = setting.is_named("MaxArraySize MaxCPUsPerNode MaxCPUsPerSocket");
    setting.value.is_empty()
        || setting.is("no off false")
        || setting.is("0") && !zero_forbids
        || setting.value.to_ascii_lowercase().ends_with("/none")
        || setting.is_unlimited() && !setting.is_named("OverTimeLimit")
}

impl Report {
    pub(super) fn add(
        &mut self,
        effect: Effect,
        subject: &str,
        setting: &Setting,
        why: &'static str,
    ) {
        let place = Some(setting.place.to_string());
        let setting = Some(setting.to_string());
        self.differences.push(Difference { effect, subject: subject.into(), setting, place, why });
    }

    /// Adds a difference that no single setting causes.
    pub(super) fn note(&mut self, effect: Effect, subject: &str, why: &'static str) {
        let subject = subject.into();
        self.differences.push(Difference { effect, subject, setting: None, place: None, why });
    }

    /// Returns the amounts of the `wanted` resources in a list such as `cpu=64,gres/gpu=4`, and
    /// reports the limits on any others.
    pub(super) fn take_resources<T: std::str::FromStr, const N: usize>(
        &mut self,
        subject: &str,
        list: Option<&Setting>,
        wanted: [&str; N],
    ) -> Result<[Option<T>; N], ConfigError> {
        let mut amounts = [const { None }; N];
        let Some(list) = list else { return Ok(amounts) };
        for item in list.items() {
            let (name, amount) = item
                .split_once('=')
                .ok_or_else(|| list.invalid("a list such as cpu=64,gres/gpu=4"))?;
            let amount = list.with_value(amount.trim());
            match wanted.iter().position(|one| one.eq_ignore_ascii_case(name.trim())) {
                Some(index) => amounts[index] = amount.count()?,
                None if amount.is_unlimited() => {}
                None => self.add(Effect::Looser, subject, &list.with_value(item), NO_LIMIT),
            }
        }
        Ok(amounts)
    }
}
