//! Expresses Anthill's priorities as Slurm's, which are whole numbers above zero.

use std::collections::HashMap;

use anthill_client::client::Client;
use anthill_client::job::priorities;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::job::JobState;
use anyhow::Result;

use crate::job_row::JobRow;

/// The points that stand for a doubling of a job's priority.
pub(crate) const POINTS_PER_DOUBLING: f64 = 1000.0;
/// The points that every job gets as its site factor, so that its negative terms leave a positive
/// sum.
pub(crate) const SITE_POINTS: i64 = 100_000;
/// The age factor of a job that is overdue, to which each second of its wait adds a point. No sum
/// of the other factors is as high.
const OVERDUE_POINTS: i64 = 1_000_000_000;

/// A job's priority factors, as `sprio` shows them.
#[derive(Clone, Copy, Default)]
pub(crate) struct Factors {
    pub(crate) age: i64,
    pub(crate) fair_share: i64,
    pub(crate) size: i64,
    pub(crate) qos: i64,
    pub(crate) nice: i64,
}

impl Factors {
    pub(crate) fn of(job: &JobPriority) -> Self {
        if job.is_overdue {
            return Self { age: OVERDUE_POINTS + job.waited_seconds as i64, ..Self::default() };
        }
        let points = |term: f64| i64::from((term * POINTS_PER_DOUBLING).round() as i32);
        Self {
            age: points(job.terms.age),
            fair_share: points(job.terms.fair_share),
            size: points(job.terms.size),
            qos: points(job.terms.qos),
            nice: -points(job.terms.requested),
        }
    }

    /// Returns the priority, which is at least 1 because zero means "held" in Slurm.
    pub(crate) fn sum(self) -> i64 {
        (SITE_POINTS + self.age + self.fair_share + self.size + self.qos - self.nice).max(1)
    }
}

/// Formats a priority as a fraction of the highest that Slurm can store.
pub(crate) fn normalised(priority: i64) -> String {
    format!("{:.14}", priority as f64 / f64::from(u32::MAX))
}

/// Fills in the priorities of the rows that are eligible to start.
pub(crate) async fn fill_in(client: &Client, rows: &mut [JobRow]) -> Result<()> {
    let mut waiting = Vec::from_iter(rows.iter_mut().filter(|row| row.state == JobState::Pending));
    for rows in waiting.chunks_mut(anthill_protocol::api::search::MAX_JOBS_PER_PAGE) {
        let jobs = rows.iter().map(|row| row.id).collect();
        let found = priorities::fetch(client, PriorityQuery { jobs, ..Default::default() }).await?;
        let found: HashMap<_, _> = found.iter().map(|job| (job.id, Factors::of(job))).collect();
        for row in rows {
            row.priority = found.get(&row.id).map(|factors| factors.sum());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;
    use anthill_protocol::api::priority::PriorityTerms;

    use super::*;

    #[test]
    fn points_keep_the_order_of_the_queue_and_stay_above_zero() {
        let points = |requested, size, is_overdue| {
            let terms = PriorityTerms { requested, size, ..PriorityTerms::default() };
            let job = JobPriority {
                id: JobId::new(1),
                user: String::new(),
                account: String::new(),
                partition: String::new(),
                qos: None,
                tier: 0,
                is_overdue,
                waited_seconds: 5.0,
                priority: terms.sum(),
                terms,
            };
            Factors::of(&job).sum()
        };
        assert_eq!(points(-1.0, -10.5, false), 88_500);
        assert_eq!(points(-1000.0, 0.0, false), 1);
        assert!(points(-1000.0, -40.0, true) > points(1000.0, 0.0, false));
    }
}
