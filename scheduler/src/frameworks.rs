//! The frameworks and their tasks. A task is a job, of which its framework must hear the end.

use std::collections::BTreeMap;

use anthill_protocol::job::{JobSpec, JobState, MAX_NAME_BYTES};
use anthill_protocol::placement::Grounds;
use anthill_protocol::request::{Action, Refusal};
use anthill_protocol::resources::Resources;
use anthill_protocol::{JobId, Name, RandomId, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::admission::ensure;
use crate::change::Change;
use crate::{Origin, Scheduler, Start, Submission};

const MAX_FRAMEWORKS: usize = 1000;
const MAX_FRAMEWORKS_OF_A_USER: usize = 100;
/// Of one framework, with the ends that it has yet to acknowledge.
const MAX_TASKS: usize = 50_000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Framework {
    pub name: String,
    pub user: User,
    pub account: String,
    /// For so long, its tasks outlast its connection.
    pub failover_seconds: u64,
    pub registered_at: Timestamp,
    pub tasks: BTreeMap<String, Task>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// Tells it from an earlier task of the same name.
    pub launch: RandomId,
    /// None if the queue refused it.
    pub job: Option<JobId>,
    pub node: Name,
    pub end: Option<TaskEnd>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskEnd {
    pub state: JobState,
    pub message: String,
    pub has_run: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskOrder {
    pub id: String,
    pub launch: RandomId,
    pub node: Name,
    pub spec: JobSpec,
    /// `None` in entries of the first release.
    #[serde(default)]
    pub origin: Option<Origin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FrameworkEvent {
    /// With no account, it gets its user's.
    Register {
        name: String,
        user: User,
        account: String,
        failover_seconds: u64,
    },
    /// A task whose name is in use is left out.
    Launch(Vec<TaskOrder>),
    Kill(String),
    /// It has heard these ends.
    Acknowledge(Vec<(String, RandomId)>),
    /// Its tasks are cancelled.
    Remove,
}

impl Scheduler {
    pub fn frameworks(&self) -> &BTreeMap<RandomId, Framework> {
        &self.frameworks
    }
}

impl Change<'_> {
    pub(crate) fn on_framework(
        &mut self,
        id: RandomId,
        event: FrameworkEvent,
    ) -> Result<(), Refusal> {
        match event {
            FrameworkEvent::Register { name, user, account, failover_seconds } => {
                return self.register(id, name, user, &account, failover_seconds);
            }
            FrameworkEvent::Launch(orders) => {
                let known = self.state.frameworks.get(&id).map_or(0, |own| own.tasks.len());
                ensure(known + orders.len() <= MAX_TASKS, || {
                    format!("a framework may have {MAX_TASKS} tasks that run or are unacknowledged")
                })?;
                orders.into_iter().for_each(|order| _ = self.launch(id, order));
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
    ) -> Result<(), Refusal> {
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
            all.contains_key(&id) || all.len() < MAX_FRAMEWORKS && own < MAX_FRAMEWORKS_OF_A_USER,
            || {
                format!(
                    "there can be {MAX_FRAMEWORKS} frameworks, and {MAX_FRAMEWORKS_OF_A_USER} of one user's"
                )
            },
        )?;
        let known = all.remove(&id).map(|known| (known.registered_at, known.tasks));
        let (registered_at, tasks) = known.unwrap_or((self.stamp.at, BTreeMap::new()));
        all.insert(id, Framework { name, user, account, failover_seconds, registered_at, tasks });
        Ok(())
    }

    /// It starts at once, unless its room has gone since the offer. Then it waits in the queue.
    fn launch(&mut self, framework: RandomId, order: TaskOrder) -> Option<()> {
        let TaskOrder { id, launch, node, mut spec, origin } = order;
        let own =
            self.state.frameworks.get(&framework).filter(|own| !own.tasks.contains_key(&id))?;
        let user = own.user.clone();
        (!self.state.requests.contains_key(&(user.uid, launch))).then_some(())?;
        let wanted = &mut spec.resources;
        (wanted.on, wanted.requeue) = ([node.clone()].into(), Some(false));
        wanted.account = own.account.clone();
        let cpus = spec.resources.counted_cpus();
        let start = |job| Start::new(job, cpus, vec![(node.clone(), 1)], Grounds::Offered);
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
        self.try_start(start(job?));
        Some(())
    }

    fn cancel_tasks(&mut self, id: RandomId, only: Option<&str>) {
        let Some(Framework { tasks, user, .. }) = self.state.frameworks.get(&id) else { return };
        let jobs: Vec<JobId> = match only {
            Some(task) => tasks.get(task).and_then(|task| task.job).into_iter().collect(),
            None => tasks.values().filter_map(|task| task.job).collect(),
        };
        let by = User { name: "its framework".into(), uid: user.uid };
        self.on_act(RandomId(0), &jobs, Action::Cancel, &by);
    }

    /// For a job that has finished.
    pub(crate) fn end_task(&mut self, id: JobId) -> Option<()> {
        let job = self.state.jobs.get(&id)?;
        let ((framework, name), record) = (job.task.as_deref()?, &job.record);
        let exit = record.exit_code.map(|code| format!("the command exited with status {code}"));
        let message = record.reason.clone().or(exit).unwrap_or_default();
        let end = TaskEnd { state: record.state, message, has_run: record.started_at.is_some() };
        self.state.frameworks.get_mut(framework)?.tasks.get_mut(name)?.end = Some(end);
        Some(())
    }
}
