//! An account's budget of CPU time, and its balance as users see it.

use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::schema::Rfc3339;

/// How much an account's jobs and reservations may hold in each period.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct Budget {
    pub cpu_hours: f64,
    #[serde(default)]
    pub period: BudgetPeriod,
    /// How many CPUs one GPU counts as.
    #[serde(default)]
    pub gpu_weight: f64,
    /// How many CPUs one GiB of memory counts as.
    #[serde(default)]
    pub memory_weight: f64,
}

/// When a budget is renewed. Periods follow the calendar in UTC, because collectors with different
/// time zone databases would otherwise disagree about a balance.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BudgetPeriod {
    /// The budget is never renewed.
    #[default]
    Once,
    Day,
    /// A week begins on Monday.
    Week,
    Month,
    Quarter,
    Year,
}

impl fmt::Display for BudgetPeriod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Once => "once",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Quarter => "quarter",
            Self::Year => "year",
        })
    }
}

/// The state of an account's budget in the current period. The figures include the weights of GPUs
/// and memory.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetView {
    pub account: String,
    pub budget: Budget,
    pub spent_cpu_hours: f64,
    /// What the running jobs would still spend up to their time limits, plus what this period's
    /// reservations will still spend.
    pub committed_cpu_hours: f64,
    /// What is neither spent nor committed, and so can pay for another job.
    pub balance_cpu_hours: f64,
    #[schemars(with = "Option<Rfc3339>")]
    pub renews_at: Option<Timestamp>,
    /// When the budget will be spent at the period's pace so far, or the present time if it is
    /// spent already. Absent if the budget lasts until it is renewed.
    #[schemars(with = "Option<Rfc3339>")]
    pub runs_out_at: Option<Timestamp>,
}

/// Formats CPU-hours with enough digits to tell a small fraction from zero.
pub fn format_cpu_hours(hours: f64) -> String {
    let digits = match hours.abs() {
        100.0.. => return format!("{hours:.0}"),
        1.0.. => 2,
        _ => 4,
    };
    match format!("{hours:.digits$}").trim_end_matches('0').trim_end_matches('.') {
        "-0" => "0".into(),
        text => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_hours_keep_the_digits_that_matter() {
        let texts = [1000.4, 10.0, 2.5, 0.0025, 0.0, -0.00001, -1.25].map(format_cpu_hours);
        assert_eq!(texts, ["1000", "10", "2.5", "0.0025", "0", "0", "-1.25"]);
    }
}
