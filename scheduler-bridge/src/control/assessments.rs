//! Assesses each finished job once its summary is stored. This runs here and not in the collector's
//! own tasks, because findings ask the scheduler whether their advice could be followed.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{Assessment, HistoryError, Profiles, Records};
use anthill_protocol::job::JobRecord;
use tokio::time::{Instant, sleep};

use crate::jobs::views::JobViews;

const MIN_PAUSE: Duration = Duration::from_millis(500);
/// A pass stores what it has after this long.
const MAX_PASS: Duration = Duration::from_millis(500);
/// The pause after a pass, as a multiple of the time that the pass took. A backlog therefore takes
/// only a small part of one CPU.
const REST: u32 = 9;
const MAX_PAUSE: Duration = Duration::from_secs(10);

pub(crate) struct Assessor {
    pub(crate) history: Arc<Records>,
    pub(crate) profiles: Arc<Profiles>,
    pub(crate) views: Arc<JobViews>,
}

impl Assessor {
    pub(crate) async fn assess_finished_jobs(&self) -> Infallible {
        loop {
            let since = Instant::now();
            match self.pass().await {
                // A full disk is not logged here, because `anthill status` reports it.
                Ok(()) | Err(HistoryError::Full(_)) => {}
                Err(error) => tracing::warn!(%error, "cannot assess finished jobs"),
            }
            sleep((since.elapsed() * REST).clamp(MIN_PAUSE, MAX_PAUSE)).await;
        }
    }

    async fn pass(&self) -> Result<(), HistoryError> {
        let jobs = self.history.jobs_to_assess().await?;
        let since = Instant::now();
        let mut assessments = Vec::new();
        for job in jobs {
            let id = job.id;
            match self.assess(job).await {
                Ok(assessment) => assessments.push(assessment),
                // One job's damaged data must not hold up the others.
                Err(error) => tracing::debug!(job = %id, %error, "cannot assess a job yet"),
            }
            if since.elapsed() > MAX_PASS {
                break;
            }
        }
        if assessments.is_empty() {
            Ok(())
        } else {
            self.history.store_assessments(assessments).await
        }
    }

    async fn assess(&self, job: JobRecord) -> Result<Assessment, HistoryError> {
        let has_stacks = job.origin.is_none() && !job.id.is_reservation();
        let stacks = if has_stacks { self.profiles.stacks.stored(&job).await? } else { None };
        self.profiles.assess(self.views.finished_input(job, stacks)).await
    }
}
