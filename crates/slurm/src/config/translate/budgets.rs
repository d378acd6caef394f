//! Translates `GrpTRESMins` into a budget.

use anthill_protocol::config::budget::{Budget, BudgetPeriod};

use super::Translator;
use super::report::{Effect, NO_LIMIT};
use crate::config::setting::{ConfigError, Setting, Settings};
use crate::config::slurm_conf::Entry;

/// What a CPU, a GPU and a GiB of memory each add to Slurm's `billing` resource.
#[derive(Clone, Copy, PartialEq)]
struct Weights {
    cpu: f64,
    gpu: f64,
    memory: f64,
}

/// What `slurm.conf` says about all budgets.
pub(super) struct BudgetTerms {
    period: BudgetPeriod,
    /// The default partition's weights.
    weights: Weights,
    /// Whether those weights fail to describe the billing of some job.
    has_other_weights: bool,
    /// Whether Slurm's past usage decays, which refills a budget gradually.
    decays: bool,
}

/// Returns the weights, and whether the setting has others that a budget cannot express.
fn parse_weights(setting: Option<&Setting>) -> Result<(Weights, bool), ConfigError> {
    let Some(setting) = setting.filter(|setting| !setting.value.is_empty()) else {
        return Ok((Weights { cpu: 1.0, gpu: 0.0, memory: 0.0 }, false));
    };
    let mut weights = Weights { cpu: 0.0, gpu: 0.0, memory: 0.0 };
    let mut has_others = false;
    for item in setting.names() {
        let invalid = || setting.invalid("weights such as CPU=1.0,Mem=0.25G,GRES/gpu=8");
        let (name, text) = item.split_once('=').ok_or_else(invalid)?;
        let number = text.trim_end_matches(['k', 'm', 'g', 't', 'p']);
        let weight = number.parse::<f64>().ok().filter(|n| n.is_finite()).ok_or_else(invalid)?;
        match name {
            "cpu" => weights.cpu = weight,
            "gres/gpu" => weights.gpu = weight,
            "mem" => {
                // The weight is per unit of memory, and the default unit is a MiB.
                let unit = text.chars().last().and_then(|unit| "kmgtp".find(unit)).unwrap_or(1);
                weights.memory = weight * 1024_f64.powi(2 - unit as i32);
            }
            _ => has_others = true,
        }
    }
    Ok((weights, has_others))
}

fn parse_period(setting: Option<Setting>) -> Result<BudgetPeriod, ConfigError> {
    let Some(setting) = setting else { return Ok(BudgetPeriod::Once) };
    Ok(match setting.value.to_ascii_lowercase().as_str() {
        "none" | "now" => BudgetPeriod::Once,
        "daily" => BudgetPeriod::Day,
        "weekly" => BudgetPeriod::Week,
        "monthly" => BudgetPeriod::Month,
        "quarterly" => BudgetPeriod::Quarter,
        "yearly" => BudgetPeriod::Year,
        _ => return Err(setting.invalid("NONE, DAILY, WEEKLY, MONTHLY, QUARTERLY or YEARLY")),
    })
}

impl Translator<'_> {
    pub(super) fn budget_terms(&self, partitions: &[Entry]) -> Result<BudgetTerms, ConfigError> {
        let global = self.global.clone().unwrap_or_default();
        let weights_of = |entry: Option<&Entry>| {
            parse_weights(entry.and_then(|entry| entry.settings.get("TRESBillingWeights")))
        };
        let default = partitions.iter().rfind(|entry| {
            entry.settings.get("Default").is_some_and(|setting| setting.is_yes().unwrap_or(false))
        });
        let (weights, _) = weights_of(default.or(partitions.first()))?;
        let mut has_other_weights = self.global.is_none();
        for entry in partitions {
            has_other_weights |= weights_of(Some(entry))? != (weights, false);
        }
        let half_life = global.get("PriorityDecayHalfLife").map(Setting::seconds).transpose()?;
        let period = parse_period(global.get("PriorityUsageResetPeriod").cloned())?;
        Ok(BudgetTerms { period, weights, has_other_weights, decays: half_life != Some(Some(0)) })
    }

    pub(super) fn take_budget(
        &mut self,
        subject: &str,
        settings: &mut Settings,
        terms: &BudgetTerms,
    ) -> Result<Option<Budget>, ConfigError> {
        let Some(setting) = settings.take("GrpTRESMins") else { return Ok(None) };
        let [cpu, billing]: [Option<u64>; 2] =
            self.report.take_resources(subject, Some(&setting), ["cpu", "billing"])?;
        let BudgetTerms { period, weights, .. } = *terms;
        let mut add = |effect, why| self.report.add(effect, subject, &setting, why);
        let budget = match (billing, cpu) {
            (Some(minutes), _) if weights.cpu > 0.0 => {
                if cpu.is_some() {
                    add(Effect::Looser, "An account has one budget, which is the one for billing.");
                }
                if terms.has_other_weights {
                    let why = "A budget weighs CPUs, GPUs and memory as the default partition does, \
                               and has no other weights.";
                    add(Effect::Looser, why);
                }
                Budget {
                    cpu_hours: minutes as f64 / 60.0 / weights.cpu,
                    period,
                    gpu_weight: weights.gpu / weights.cpu,
                    memory_weight: weights.memory / weights.cpu,
                }
            }
            _ => {
                if billing.is_some() {
                    add(Effect::Looser, NO_LIMIT);
                }
                let Some(minutes) = cpu else { return Ok(None) };
                Budget { cpu_hours: minutes as f64 / 60.0, period, ..Budget::default() }
            }
        };
        add(Effect::Looser, "The import does not subtract what has been spent under Slurm.");
        if terms.decays {
            add(Effect::Stricter, "What has been spent does not decay, as it does in Slurm.");
        }
        Ok(Some(budget))
    }
}
