//! Runs the reactions about finished jobs. Such a reaction has no condition that lasts, so its alert
//! is resolved as it fires.

use std::sync::Arc;

use anthill_protocol::RandomId;
use anthill_protocol::alert::{
    ActionOutcome, ActionRecord, Alert, AlertAction, AlertState, JobOwner, Subject,
};
use anthill_protocol::api::profile::Severity;
use anthill_protocol::job::JobState;
use jiff::Timestamp;
use rhai::{Array, Dynamic, Map};

use super::script::diagnostic::Diagnostic;
use super::script::engine::SubjectInfo;
use super::script::invoker::{Invoker, one_line};
use super::script::{FIRES, ON_FIRE, Reaction, SubjectKind};
use super::snapshot::JobFacts;

/// How a job ended, as reactions see it. Unknown figures are NaN.
#[derive(Debug, Clone, PartialEq)]
pub struct FinishedJob {
    pub state: JobState,
    pub ended_at: Timestamp,
    pub elapsed_seconds: f64,
    /// The CPU time used, without any spinning in a deadlock.
    pub cpu_seconds: f64,
    pub cpu_seconds_allocated: f64,
    /// The command that used the most CPU time.
    pub application: Option<String>,
    pub findings: Vec<JobFinding>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct JobFinding {
    pub kind: String,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
}

impl JobFinding {
    fn to_map(&self) -> Dynamic {
        let fields = [
            ("kind", self.kind.clone()),
            ("severity", self.severity.to_string()),
            ("message", self.message.clone()),
            ("advice", self.advice.clone()),
        ];
        Map::from_iter(fields.map(|(name, text)| (name.into(), text.into()))).into()
    }
}

impl FinishedJob {
    /// A job that ran for an hour with these findings, for checking and testing scripts.
    pub(super) fn example(kinds: &[String], allocated_hours: f64, used_hours: f64) -> Self {
        let finding = |kind: &String| JobFinding {
            kind: kind.clone(),
            severity: Severity::Warning,
            message: format!("The job has the finding {kind}."),
            advice: "See the job's page.".into(),
        };
        Self {
            state: JobState::Completed,
            ended_at: Timestamp::UNIX_EPOCH,
            elapsed_seconds: 3600.0,
            cpu_seconds: 3600.0 * used_hours,
            cpu_seconds_allocated: 3600.0 * allocated_hours,
            application: Some("job".into()),
            findings: kinds.iter().map(finding).collect(),
        }
    }

    /// The value of one of the fields that a script reads.
    pub(super) fn field(&self, name: &str) -> Option<Dynamic> {
        let unused = self.cpu_seconds_allocated - self.cpu_seconds;
        let wasted = if unused < 0.0 { 0.0 } else { unused };
        Some(match name {
            "state" => self.state.to_string().into(),
            "elapsed_seconds" => self.elapsed_seconds.into(),
            "cpu_seconds" => self.cpu_seconds.into(),
            "cpu_seconds_allocated" => self.cpu_seconds_allocated.into(),
            "cpu_seconds_wasted" => wasted.into(),
            "efficiency" => (self.cpu_seconds / (self.cpu_seconds + wasted)).into(),
            "application" => self.application.clone().unwrap_or_default().into(),
            "findings" => Array::from_iter(self.findings.iter().map(JobFinding::to_map)).into(),
            _ => return None,
        })
    }
}

impl Reaction {
    pub fn is_about_finished_jobs(&self) -> bool {
        self.kind == SubjectKind::FinishedJob
    }

    /// The alert's message and actions, if the script's condition is met.
    fn respond(
        &self,
        name: &str,
        subject_info: &Arc<SubjectInfo>,
    ) -> Result<Option<(String, Vec<AlertAction>)>, Diagnostic> {
        let mut invoker = Invoker::strict(self);
        if invoker.evaluate_condition(FIRES, subject_info, &[])? != Some(true) {
            return Ok(None);
        }
        let plain = || format!("the condition of {name} is met for {}", subject_info.subject);
        let message = invoker.message(subject_info, &[])?.unwrap_or_else(plain);
        let (mut actions, ended) = invoker.actions(ON_FIRE, subject_info, &[], &message);
        actions
            .retain(|action| !matches!(action, AlertAction::Queue(_) | AlertAction::Annotate(_)));
        ended.map(|()| Some((message, actions)))
    }

    /// Runs a reaction about finished jobs on one job, which must have `finished` set. The caller
    /// derives `occurrence` from the reaction and the job, so that every collector raises the same
    /// alert. If the script fails, the alert reports that to the admins.
    pub fn react_to_end(
        &self,
        name: &str,
        job: Arc<JobFacts>,
        occurrence: RandomId,
        is_dry_run: bool,
    ) -> Option<Alert> {
        let since = job.finished.as_ref()?.ended_at;
        let subject = Subject { job: Some(job.id), ..Subject::default() };
        let subject_info = SubjectInfo { subject: subject.clone(), job: Some(job.clone()) };
        let mut owner = Some(JobOwner { user: job.user.clone(), job_name: job.name.clone() });
        let (message, actions) = match self.respond(name, &subject_info.into()) {
            Ok(response) => response?,
            Err(why) => {
                owner = None;
                let message = one_line(&format!("the script was stopped for {subject}, {why}"));
                (message.clone(), vec![AlertAction::Log(message)])
            }
        };
        let outcome = if is_dry_run { ActionOutcome::DryRun } else { ActionOutcome::Waiting };
        let at = Timestamp::now();
        let record =
            |action| ActionRecord { action, on: AlertState::Firing, outcome, detail: None, at };
        Some(Alert {
            occurrence,
            version: 0,
            plugin: name.into(),
            subject,
            jobs: vec![job.id],
            owner,
            attempt: job.attempt,
            nodes: Vec::new(),
            message,
            since,
            resolved_at: Some(since),
            is_dry_run,
            is_raised_by_agent: false,
            actions: actions.into_iter().map(record).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    fn react(source: &str, finished: FinishedJob) -> Option<Alert> {
        let job = JobFacts::placeholder(JobId::new(7), "ann".into(), "solve".into());
        let job = JobFacts { finished: Some(finished), ..job };
        Reaction::check("r", source).unwrap().react_to_end("r", job.into(), RandomId(1), false)
    }

    #[test]
    fn a_script_reads_a_finished_jobs_findings_and_its_alert_is_an_event() {
        let source = r#"
            fn fires(finished_job) { finished_job.has_finding("deadlock") }
            fn message(job) { `${job.findings[0].kind}: ${job.cpu_seconds_wasted}` }
            fn on_fire(job) { email(job.user); }"#;
        assert_eq!(react(source, FinishedJob::example(&["idle_cpus".into()], 2.0, 1.0)), None);
        let alert = react(source, FinishedJob::example(&["deadlock".into()], 2.0, 1.0)).unwrap();
        assert!(alert.is_event() && alert.is_open());
        assert_eq!(alert.message, "deadlock: 3600.0");
        assert_eq!(alert.actions[0].action, AlertAction::Email("ann".into()));
    }

    #[test]
    fn an_unknown_use_meets_no_condition() {
        let source = "fn fires(finished_job) { finished_job.efficiency <= 0.5 }";
        assert!(react(source, FinishedJob::example(&[], 2.0, 1.0)).is_some());
        assert!(react(source, FinishedJob::example(&[], 2.0, f64::NAN)).is_none());
    }

    #[test]
    fn what_a_finished_job_cannot_offer_is_refused_when_the_script_is_checked() {
        for (more, error) in [
            ("fn on_fire(job) { cancel(); }", "the job has ended"),
            ("fn on_recover(job) { log(); }", "runs once"),
            (r#"const HOLD = "1m";"#, "runs once"),
            (r#"fn message(job) { job.value("cpu_used_cores") }"#, "no metrics"),
            ("fn message(job) { job.findngs }", "there is no field findngs"),
        ] {
            let source = format!("fn fires(finished_job) {{ true }}\n{more}");
            let found = Reaction::check("r", &source).err().unwrap().to_string();
            assert!(found.contains(error), "{found}");
        }
        let running = Reaction::check("r", r#"fn fires(job) { job.has_finding("deadlock") }"#);
        assert!(running.err().unwrap().to_string().contains("finished_job"));
    }
}
