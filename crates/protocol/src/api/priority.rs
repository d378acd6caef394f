//! The priorities of waiting jobs, term by term. Scripts rely on the JSON form of these types.

use std::cmp::Ordering;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::JobId;

/// Selects jobs that are eligible to start. The answer is ordered by id, and has at most
/// [`super::search::MAX_JOBS_PER_PAGE`] rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct PriorityQuery {
    /// Only these jobs. Empty means all that the caller may see.
    pub jobs: Vec<JobId>,
    pub user: Option<String>,
    /// The id of the previous answer's last row, to continue from there.
    pub after: Option<JobId>,
}

/// The terms that add up to a job's priority. Adding 1 doubles the priority.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PriorityTerms {
    /// The priority that the job asked for.
    pub requested: f64,
    /// The priority of the job's class of service.
    pub qos: f64,
    pub age: f64,
    pub size: f64,
    pub fair_share: f64,
}

impl PriorityTerms {
    pub fn sum(&self) -> f64 {
        self.requested + self.qos + self.age + self.size + self.fair_share
    }
}

/// Where a waiting job stands in the queue. An array is represented by its first task that is
/// eligible to start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobPriority {
    pub id: JobId,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub qos: Option<String>,
    /// Jobs of a higher tier go first. A job in a reservation has the highest tier.
    pub tier: i32,
    /// Within a tier, overdue jobs go first, in the order in which they became eligible.
    pub is_overdue: bool,
    pub waited_seconds: f64,
    /// The sum of the terms, which orders the other jobs of a tier.
    pub priority: f64,
    pub terms: PriorityTerms,
}

impl JobPriority {
    /// Compares two jobs by the order in which the scheduler considers them.
    pub fn queue_order(&self, other: &Self) -> Ordering {
        let rank = |job: &Self| if job.is_overdue { job.waited_seconds } else { job.priority };
        let by_tier = (other.tier, other.is_overdue).cmp(&(self.tier, self.is_overdue));
        by_tier.then(rank(other).total_cmp(&rank(self))).then(self.id.cmp(&other.id))
    }
}
