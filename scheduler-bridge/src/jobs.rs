//! Submits and finds jobs for a caller, and acts on them.
//!
//! Admins see and may act on every job, and other users on their own. Someone else's job is
//! answered as if it did not exist, unless the site lets users see each other's.

use std::time::Duration;

use anthill_protocol::job::{JobRecord, JobSpec, JobState};
use anthill_protocol::launch::Layout;
use anthill_protocol::request::{Action, Refusal};
use anthill_protocol::search::JobFilter;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId};
use anthill_scheduler::{Event, Footprint, Reservation, Submission};

use crate::door::forbidden;
use crate::state::{Decided, Decision};
use crate::{Bridge, Caller};

const WAIT_ROUND: Duration = Duration::from_secs(1);

impl Bridge {
    pub(crate) async fn submit(
        &self,
        caller: &Caller,
        request: RandomId,
        mut spec: JobSpec,
    ) -> Result<JobView, Refusal> {
        spec.resources.shares_cpus &= self.is_admin(caller);
        if spec.resources.priority > 0 && !self.is_admin(caller) {
            return forbidden("only an admin may give a job a priority above zero");
        }
        // On a local cluster, a job that names no CPUs runs as it would alone.
        if self.config.declared.is_none() && !spec.resources.shares_cpus {
            spec.resources.cpus.get_or_insert(1);
        }
        self.check_nodes_open(caller, spec.resources.on.iter())?;
        let closed = self.nodes_closed_to(caller);
        if closed.len() == self.settings().nodes.len() {
            self.check_nodes_open(caller, closed.iter())?;
        }
        spec.resources.not_on.extend(closed);
        self.vet_mail(&mut spec.resources, &caller.user.name).await?;
        let (user, script) = (caller.user.clone(), spec.program.script.clone());
        let mut submission = Submission::new(request, user, spec);
        submission.origin = Some(self.origin_of(caller));
        if self.decisions.scheduler().admits(&submission).is_err() {
            // What we know of the nodes may be out of date.
            self.decisions.catch_up().await?;
            self.decisions.scheduler().admits(&submission)?;
        }
        for dependency in &submission.spec.after {
            let JobRecord { id, state, .. } = self.record(caller, dependency.job).await?;
            if id.is_reservation() {
                return Err(Refusal::Invalid(format!("to run in {id}, use --reservation")));
            }
            if state.is_finished() && !dependency.condition.is_met(state == JobState::Completed) {
                return Err(Refusal::Invalid(format!(
                    "the job would wait for {dependency}, but that has ended as {state}"
                )));
            }
            submission
                .failed
                .extend((state.is_finished() && state != JobState::Completed).then_some(id));
        }
        if let Some(near) = submission.spec.resources.near {
            submission.footprint = self.footprint(caller, near).await?;
        }
        let Decided { job, record, .. } =
            self.decisions.commit(Event::Submit(submission.into())).await?;
        let id = job.ok_or_else(|| Refusal::Invalid("the queue created no job".into()))?;
        if let Some(script) = script
            && let Err(error) = self.history.keep_script(id, &script).await
        {
            tracing::warn!(job = %id, %error, "cannot keep a script for its job's page");
        }
        let unread = |why| {
            Refusal::Unavailable(format!("it is job {id}, whose record cannot be read: {why}"))
        };
        Ok(self.recorded_view(&match record {
            Some(record) => *record,
            None => self.record(caller, id).await.map_err(unread)?,
        }))
    }

    /// How much a job, or all the tasks of an array, wrote on each node.
    async fn footprint(&self, caller: &Caller, id: JobId) -> Result<Footprint, Refusal> {
        let record = self.record(caller, id).await?;
        let mut footprint = Footprint::new();
        let mut add = |jobs: Vec<JobView>| {
            let finished = jobs.into_iter().filter(|job| job.state.is_finished());
            for share in finished.flat_map(|job| job.allocation) {
                let bytes = footprint.entry(share.node).or_default();
                *bytes = bytes.saturating_add(share.usage.written_bytes.unwrap_or(0));
            }
        };
        if record.array.is_none() {
            add(vec![self.recorded_view(&record)]);
            return Ok(footprint);
        }
        let mut tasks = JobFilter { all: true, array: Some(id), ..JobFilter::default() };
        loop {
            let page = self.jobs(caller, tasks.clone()).await?;
            tasks.before = page.get(tasks.page_size() - 1).map(|task| task.id);
            add(page);
            if tasks.before.is_none() {
                return Ok(footprint);
            }
        }
    }

    /// The newest of what the replicated state and history have. A job leaves that state only once
    /// two collectors have its last record, but we may not be one of them yet.
    pub(crate) async fn find(&self, id: JobId) -> Result<Option<JobRecord>, Refusal> {
        let current = self.decisions.record(id);
        let is_current = current.is_some();
        let newest = |records: [Option<JobRecord>; 2]| {
            records.into_iter().flatten().max_by_key(|record| record.revision)
        };
        let record = newest([current, self.history.job(id).await?]);
        if is_current || record.as_ref().is_some_and(|record| record.state.is_finished()) {
            return Ok(record);
        }
        let booked = self.decisions.scheduler().reservations().get(&id).map(Reservation::record);
        if booked.as_ref().is_some_and(|booked| booked.started_at.is_none() || record.is_none()) {
            return Ok(booked);
        }
        let record = newest([record, self.history.job_from_peers(id).await]);
        Ok(record.map(|record| self.unless_lost(record)))
    }

    /// A recovery renews the record of every job that it keeps. History may know of others, whose
    /// ends it will never hear.
    pub(crate) fn unless_lost(&self, record: JobRecord) -> JobRecord {
        let epoch = self.decisions.state().settings.revision.epoch;
        if record.state.is_finished() || record.revision.epoch >= epoch {
            return record;
        }
        crate::lost_jobs::ended_by_recovery(record, epoch)
    }

    pub(crate) async fn record(&self, caller: &Caller, id: JobId) -> Result<JobRecord, Refusal> {
        let mut record = self.find(id).await?;
        if record.is_none() {
            // Only a copy that is up to date can say that there is no such job.
            let unsure =
                |why| Refusal::NotNow(format!("{} knows of no job {id}, but {why}", self.us()));
            self.decisions.catch_up().await.map_err(unsure)?;
            record = self.find(id).await?;
        }
        let is_tenant = caller.is_tenant(&self.decisions.scheduler(), id);
        let record = record.ok_or(Refusal::NoSuchJob(id))?;
        if !is_tenant && !self.may_see(caller)(&record) {
            return Err(self
                .why_not_admin(caller)
                .map_or(Refusal::NoSuchJob(id), Refusal::Forbidden));
        }
        Ok(record)
    }

    /// For what only a job's owner and admins may do or read.
    pub(crate) async fn own_record(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<JobRecord, Refusal> {
        let record = self.record(caller, id).await?;
        if !caller.user.owns(&record.user) && !self.is_admin(caller) {
            return forbidden(format!("job {id} is another user's"));
        }
        Ok(record)
    }

    /// Acts on all of `jobs`, or on none if one is unknown. Returns them as they were.
    pub(crate) async fn act_on(
        &self,
        caller: &Caller,
        request: RandomId,
        jobs: Vec<JobId>,
        action: Action,
    ) -> Result<Vec<JobView>, Refusal> {
        let (mut views, mut others) = (Vec::new(), Vec::new());
        for &id in &jobs {
            if id.is_reservation() {
                return Err(Refusal::Invalid(format!(
                    "{id} is a reservation; see `anthill reservation --help`"
                )));
            }
            let record = self.own_record(caller, id).await?;
            if action == Action::Requeue && record.resources.requeue == Some(false) {
                return Err(Refusal::Invalid(format!(
                    "job {id} is in the foreground or has --no-requeue, so it cannot be requeued"
                )));
            }
            if action == Action::Release
                && !self.is_admin(caller)
                && self.decisions.scheduler().is_held_firmly(id)
            {
                return forbidden(format!(
                    "job {id} was not held or suspended by you, so only an admin may release it"
                ));
            }
            // We ask Slurm as root, who could undo its admins' holds.
            let is_of_holds = matches!(action, Action::Hold | Action::Release);
            if is_of_holds && record.is_followed() && !self.is_admin(caller) {
                return forbidden(format!(
                    "job {id} is Slurm's, so hold or release it with scontrol"
                ));
            }
            if !caller.user.owns(&record.user) && !record.state.is_finished() {
                others.push(format!("job {id} of {}", record.user.name));
            }
            views.push(self.recorded_view(&record));
        }
        if views.iter().any(|job| !job.state.is_finished()) {
            let more = others.split_off(others.len().min(100)).len();
            others.extend((more > 0).then(|| format!("{more} more")));
            let verb = match action {
                Action::Cancel => "cancelled".into(),
                Action::Hold => "held".into(),
                Action::Release => "released".into(),
                Action::Requeue => "requeued".into(),
                Action::Signal(signal) => format!("sent signal {} to", signal.number),
            };
            let event = Event::Act { request, jobs, action, by: caller.user.clone() };
            let action = (!others.is_empty())
                .then(|| caller.action(request, format!("{verb} {}", others.join(", "))));
            let decided = self.decisions.decide(Decision::Queue(event), action).await?;
            self.await_errands(decided.revision).await?;
        }
        Ok(views)
    }

    pub(crate) async fn wait(&self, caller: &Caller, id: JobId) -> Result<JobView, Refusal> {
        self.record(caller, id).await?;
        let is_finished = |_: &_| {
            self.decisions
                .scheduler()
                .jobs()
                .get(&id)
                .is_none_or(|job| job.record.state.is_finished())
        };
        let mut changes = self.decisions.changes();
        let _ = tokio::time::timeout(WAIT_ROUND, changes.wait_for(is_finished)).await;
        Ok(self.view_for(caller, &self.record(caller, id).await?))
    }

    /// Even an admin gets no credential for another's job, with which they could act as its user.
    pub(crate) async fn attach(
        &self,
        caller: &Caller,
        id: JobId,
    ) -> Result<Option<Layout>, Refusal> {
        if self.record(caller, id).await?.user != caller.user {
            return forbidden(format!("job {id} is another user's"));
        }
        let begun = || {
            let scheduler = self.decisions.scheduler();
            let layout = scheduler.jobs().get(&id).map(|job| scheduler.layout(job));
            layout.filter(|layout| !layout.addresses.is_empty())
        };
        let mut changes = self.decisions.changes();
        let _ = tokio::time::timeout(WAIT_ROUND, changes.wait_for(|_| begun().is_some())).await;
        let Some(layout) = begun() else { return Ok(None) };
        self.check_nodes_open(caller, layout.shares.iter().map(|share| &share.node))?;
        self.with_credential(layout, caller.token.as_ref()).map(Some)
    }
}
