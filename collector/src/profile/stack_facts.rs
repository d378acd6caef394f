//! Gives findings the facts that come from call stacks and from earlier runs.

use std::sync::Arc;

use anthill_plugins::UsualRun;
use anthill_protocol::job::JobRecord;
use anthill_stacks::Diagnosis;

use super::Profiles;
use super::stacks::JobStacks;
use crate::error::Result;

impl Profiles {
    /// Compares the job with its earlier runs. Given the job's `diagnosis`, the result also names
    /// the function whose time grew. Pass `None` if the viewer may not see function names.
    async fn compare_with_usual(
        &self,
        job: &JobRecord,
        diagnosis: Option<&Diagnosis>,
    ) -> Result<Option<UsualRun>> {
        let Some((mut usual, median)) = self.usual_run(job).await? else { return Ok(None) };
        if let Some(diagnosis) = diagnosis
            && let Some(earlier) = self.stacks.stored(&median).await?
        {
            usual.growth = diagnosis.growth_since(&*self.stacks.diagnosis(earlier).await);
        }
        Ok(Some(usual))
    }

    /// The values of the scripts' variables `stacks` and `usual`.
    pub(super) async fn stack_facts(
        &self,
        job: &JobRecord,
        stacks: Option<Arc<JobStacks>>,
        may_see_names: bool,
    ) -> (Option<Arc<Diagnosis>>, Option<UsualRun>) {
        let diagnosis = match stacks {
            Some(stacks) if may_see_names => Some(self.stacks.diagnosis(stacks).await),
            Some(stacks) => Some(self.stacks.diagnosis(stacks).await.without_names().into()),
            None => None,
        };
        let named = diagnosis.as_deref().filter(|_| may_see_names);
        // Another job's damaged record must not keep this job from being shown.
        let usual = self.compare_with_usual(job, named).await.unwrap_or_else(|error| {
            tracing::warn!(job = %job.id, %error, "going on without the job's earlier runs");
            None
        });
        (diagnosis, usual)
    }
}
