//! Handles requests about a job's call stacks. The names of its functions and files are as private
//! as its script.

use std::sync::Arc;

use anthill_collector::{JobStacks, Patience, StackError};
use anthill_protocol::JobId;
use anthill_protocol::api::stacks::{Snapshot, StackReport, StackSelection};
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::ApiError;

use super::Api;
use crate::auth::caller::Caller;
use crate::jobs::views::running_attempt;

impl Api {
    /// Whether the caller may read the names of a job's functions and files.
    pub(super) fn may_see_names(&self, caller: &Caller, job: &JobRecord) -> bool {
        self.views.is_owner_or_admin(caller, job)
    }

    /// Returns a job's stacks, which come from its nodes if it is running.
    pub(super) async fn job_stacks(
        &self,
        job: &JobRecord,
        patience: Patience,
    ) -> Result<Option<Arc<JobStacks>>, ApiError> {
        if job.id.is_reservation() {
            return Ok(None);
        }
        if running_attempt(job).is_none() {
            return Ok(self.profiles.stacks.stored(job).await?);
        }
        let agents = self.agent_queries.clone();
        let record = job.clone();
        let ask = async move { agents.live_stack_profiles(&record).await };
        Ok(self.profiles.stacks.live(job, ask, patience).await?)
    }

    pub(super) async fn stack_report(
        &self,
        caller: &Caller,
        id: JobId,
        selection: StackSelection,
    ) -> Result<StackReport, ApiError> {
        let record = self.views.own_record(caller, id).await?;
        let input = self.input_for(caller, record, Patience::Long).await?;
        Ok(self.profiles.stack_report(input, selection).await?)
    }

    pub(super) async fn snapshot(&self, caller: &Caller, id: JobId) -> Result<Snapshot, ApiError> {
        let job = self.views.own_record(caller, id).await?;
        if id.is_reservation() {
            return Err(StackError::Reservation.into());
        }
        if job.array.is_some() {
            let why = format!("job {id} is an array; name one of its tasks, as in {id}_0");
            return Err(ApiError::Invalid(why));
        }
        if running_attempt(&job).is_none() {
            return Ok(self.profiles.stacks.last_snapshot(&job).await?);
        }
        let answers = self.agent_queries.live_stack_profiles(&job).await;
        Ok(self.profiles.stacks.current_snapshot(&job, answers).await?)
    }
}
