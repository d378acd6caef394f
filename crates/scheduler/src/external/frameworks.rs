//! Registered frameworks and their tasks. Each task is a job, and is kept until its framework
//! acknowledges its end.

use std::collections::BTreeMap;

use anthill_protocol::job::placement::PlacementReason;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobState, MAX_NAME_BYTES};
use anthill_protocol::rpc::request::{ApiError, JobAction};
use anthill_protocol::{JobId, RandomId, User};

use crate::state::Scheduler;
use crate::state::event::{Start, Submission, ensure};
use crate::state::external::{Framework, FrameworkEvent, Task, TaskEnd, TaskLaunch};
use crate::state::transition::Transition;

const MAX_FRAMEWORKS: usize = 1000;
const MAX_FRAMEWORKS_PER_USER: usize = 100;
/// The most tasks of one framework, including ended tasks that it has not acknowledged.
const MAX_TASKS: usize = 50_000;

impl Scheduler {
    pub fn frameworks(&self) -> &BTreeMap<RandomId, Framework> {
        &self.frameworks
    }
}

impl Transition<'_> {
    pub(crate) fn on_framework(
        &mut self,
        id: RandomId,
        event: FrameworkEvent,
    ) -> Result<(), ApiError> {
        match event {
            FrameworkEvent::Register { name, user, account, failover_seconds } => {
                return self.register(id, name, user, &account, failover_seconds);
            }
            FrameworkEvent::Launch(launches) => {
                let known = self.state.frameworks.get(&id).map_or(0, |own| own.tasks.len());
                ensure(known + launches.len() <= MAX_TASKS, || {
                    format!(
                        "a framework may have at most {MAX_TASKS} tasks that are running or \
                         unacknowledged"
                    )
                })?;
                for task_launch in launches {
                    self.launch(id, task_launch);
                }
            }
            FrameworkEvent::Kill(task) => self.cancel_tasks(id, Some(&task)),
            FrameworkEvent::Acknowledge(ends) => {
                let Some(Framework { tasks, .. }) = self.state.frameworks.get_mut(&id) else {
                    return Ok(());
                };
                for (task, launch) in ends {
                    if tasks.get(&task).is_some_and(|it| it.launch == launch && it.end.is_some()) {
                        tasks.remove(&task);
                    }
                }
            }
            FrameworkEvent::Remove => {
                self.cancel_tasks(id, None);
                self.state.frameworks.remove(&id);
            }
        }
        Ok(())
    }

    fn register(
        &mut self,
        id: RandomId,
        name: String,
        user: User,
        account: &str,
        failover_seconds: u64,
    ) -> Result<(), ApiError> {
        self.state.ensure_builtin()?;
        ensure(name.len() <= MAX_NAME_BYTES, || "the framework's name is over 256 bytes".into())?;
        let account = self.state.account_for(&user.name, account)?;
        self.state.partition_for(
            &user.name,
            &Resources { account: account.clone(), ..Resources::default() },
        )?;
        let all = &mut self.state.frameworks;
        let own = all.values().filter(|other| other.user.name == user.name).count();
        ensure(
            all.contains_key(&id) || all.len() < MAX_FRAMEWORKS && own < MAX_FRAMEWORKS_PER_USER,
            || {
                format!(
                    "there can be at most {MAX_FRAMEWORKS} frameworks, and at most \
                     {MAX_FRAMEWORKS_PER_USER} for each user"
                )
            },
        )?;
        let known = all.remove(&id).map(|known| (known.registered_at, known.tasks));
        let (registered_at, tasks) = known.unwrap_or((self.stamp.at, BTreeMap::new()));
        all.insert(id, Framework { name, user, account, failover_seconds, registered_at, tasks });
        Ok(())
    }

    /// Submits a task and starts it at once. If the offered resources have been taken since the
    /// offer, or its budget cannot cover it, the task waits in the queue.
    fn launch(&mut self, framework: RandomId, task_launch: TaskLaunch) -> Option<()> {
        let TaskLaunch { id, launch, node, mut spec, origin } = task_launch;
        let own =
            self.state.frameworks.get(&framework).filter(|own| !own.tasks.contains_key(&id))?;
        let user = own.user.clone();
        if self.state.requests.contains_key(&(user.uid, launch)) {
            return None;
        }
        let requested = &mut spec.resources;
        requested.on = [node.clone()].into();
        requested.requeue = Some(false);
        requested.account = own.account.clone();
        let cpus = spec.resources.counted_cpus();
        let start = |job| Start::new(job, cpus, vec![(node.clone(), 1)], PlacementReason::Offered);
        let submission = Submission { origin, ..Submission::new(launch, user, spec.clone()) };
        let (job, end) = match self.on_submit(submission) {
            Ok(job) => (job, None),
            Err(why) => (
                None,
                Some(TaskEnd { state: JobState::Failed, message: why.to_string(), has_run: false }),
            ),
        };
        let task = Task { launch, job, node: node.clone(), end };
        self.state.frameworks.get_mut(&framework)?.tasks.insert(id.clone(), task);
        self.state.jobs.get_mut(&job?)?.task = Some((framework, id).into());
        let covered = self.state.affordable(vec![start(job?)], self.stamp.at).pop()?;
        self.try_start(covered);
        Some(())
    }

    fn cancel_tasks(&mut self, id: RandomId, only: Option<&str>) {
        let Some(Framework { tasks, user, .. }) = self.state.frameworks.get(&id) else { return };
        let jobs: Vec<JobId> = match only {
            Some(task) => tasks.get(task).and_then(|task| task.job).into_iter().collect(),
            None => tasks.values().filter_map(|task| task.job).collect(),
        };
        let by = User { name: "its framework".into(), uid: user.uid };
        self.on_action(RandomId(0), &jobs, JobAction::Cancel, &by);
    }

    /// Records the end of a finished job in its framework's task, if it has one.
    pub(crate) fn end_task(&mut self, id: JobId) -> Option<()> {
        let job = self.state.jobs.get(&id)?;
        let (framework, name) = job.task.as_deref()?;
        let record = &job.record;
        let exit = record.exit_code.map(|code| format!("the command exited with status {code}"));
        let message = record.reason.clone().or(exit).unwrap_or_default();
        let end = TaskEnd { state: record.state, message, has_run: record.started_at.is_some() };
        self.state.frameworks.get_mut(framework)?.tasks.get_mut(name)?.end = Some(end);
        Some(())
    }
}
