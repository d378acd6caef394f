//! Carries out an alert's actions other than those on the queue: logging, webhooks, Alertmanager,
//! e-mail and commands. All of them block.

use std::time::Duration;

use anthill_protocol::JobId;
use anthill_protocol::alert::{ActionOutcome, Alert, AlertAction, AlertState, AlertView};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::alert_state::{ActionResult, RESEND_INTERVAL};
use crate::delivery::http::{self, DeliveryError};
use crate::delivery::program;
use crate::local_config::{LocalPlugins, PluginName};

const DEFAULT_COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const JSON: [(&str, &str); 1] = [("Content-Type", "application/json")];
/// Google Chat rejects a message that has any unknown field.
const GOOGLE_CHAT_HOST: &str = "chat.googleapis.com";

/// Keeps users' text from becoming a mention or a disguised link in a chat service. Slack and
/// Google Chat write those in angle brackets. Mattermost and Rocket.Chat read `@name` and
/// Markdown's `[text](url)`, which have no escape that all services share, so a zero-width space
/// splits them.
fn chat_text(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(")
}

pub(super) struct Delivery {
    /// The alert, in the state that the action was requested for.
    view: AlertView,
    action: AlertAction,
    id: String,
    /// The job's array, if the alert reports the end of one of its tasks.
    array: Option<JobId>,
    /// A link to the alerts page, or to the job's page.
    pub(super) link: Option<String>,
    /// The e-mail's body, if it says more than the alert's message.
    pub(super) email_body: Option<String>,
}

impl Delivery {
    pub(super) fn of(alert: &Alert, index: usize) -> Self {
        let record = &alert.actions[index];
        let resolved_at = alert.resolved_at.filter(|_| record.on == AlertState::Resolved);
        let view = AlertView { state: record.on, resolved_at, ..alert.view() };
        let id = format!("{}.{}.{index}", alert.since.as_millisecond(), alert.occurrence);
        let is_about_end = alert.is_event() && record.on == AlertState::Firing;
        let task = alert.subject.job.filter(|job| is_about_end && job.index().is_some());
        let array = task.map(JobId::submission);
        Self { view, action: record.action.clone(), id, array, link: None, email_body: None }
    }

    fn headline(&self) -> String {
        match (self.view.state, &self.email_body) {
            (AlertState::Resolved, None) => format!("Resolved: {}", self.view.message),
            _ => self.view.message.clone(),
        }
    }

    pub(super) fn webhook_body(&self) -> Value {
        let text = chat_text(&self.headline());
        if self.action.target().is_some_and(|host| host.eq_ignore_ascii_case(GOOGLE_CHAT_HOST)) {
            let lines = Vec::from_iter([text].into_iter().chain(self.link.clone()));
            return json!({"text": lines.join("\n")});
        }
        let mut body = json!(self.view);
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|name, _| !["actions", "dry_run", "silenced"].contains(&&**name));
        }
        body["url"] = json!(self.link);
        body["text"] = text.into();
        body
    }

    fn alertmanager(&self, url: &str) -> Result<(), DeliveryError> {
        let AlertView {
            plugin,
            node,
            job,
            job_name,
            user,
            labels,
            since,
            resolved_at,
            message,
            ..
        } = &self.view;
        let own = json!({"alertname": plugin, "node": node, "job_id": job, "job_name": job_name, "user": user});
        let own = own.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
        let mut all: Map<String, Value> =
            labels.iter().map(|(name, value)| (name.clone(), json!(value))).collect();
        all.extend(own.map(|(name, value)| (name.clone(), value.clone())));
        let ends_at = resolved_at.unwrap_or(Timestamp::now() + 4 * RESEND_INTERVAL).max(*since);
        let mut alert = json!({"labels": all, "annotations": {"summary": message}, "startsAt": since, "endsAt": ends_at});
        if let Some(link) = &self.link {
            alert["generatorURL"] = json!(link);
        }
        let url = format!(
            "{}/api/v2/alerts",
            url.trim_end_matches('/').trim_end_matches("/api/v2/alerts")
        );
        http::post(&url, JSON, json!([alert]).to_string().as_bytes())
    }

    fn email(&self, to: &str, local: &LocalPlugins) -> Result<(), DeliveryError> {
        let unset = || {
            DeliveryError::Transient(
                "this machine's plugins directory has no [mail] section".into(),
            )
        };
        let mail = local.config().mail.clone().ok_or_else(unset)?;
        let AlertView { id, since, .. } = &self.view;
        let plain = || format!("{}\n\nAlert: {id}\nSince: {since:.0}\n", self.headline());
        let link = self.link.as_ref().map_or(String::new(), |link| format!("\n{link}\n"));
        let other_tasks = self.array.map_or(String::new(), |array| {
            format!(
                "\nYou get this e-mail once for the whole array. To list every task that\n\
                 met the condition, run: anthill alerts --all --job {array}\n"
            )
        });
        let body = [self.email_body.clone().unwrap_or_else(plain), other_tasks, link].concat();
        mail.send(to, &self.id, &format!("[Anthill] {}", self.headline()), body)
    }

    /// Runs an allowed command, without retries. Users' text is passed in environment variables,
    /// where no program can mistake it for an option.
    fn run(&self, name: &str, local: &LocalPlugins) -> Result<(), DeliveryError> {
        let config = local.config();
        let unknown = || {
            DeliveryError::Permanent(format!(
                "this machine's plugins directory does not list {name} under [commands]"
            ))
        };
        let allowed = config.commands.get(&PluginName(name.into())).ok_or_else(unknown)?;
        let AlertView { id, plugin, node, job, job_name, user, labels, state, message, .. } =
            &self.view;
        let variables = [
            ("ANTHILL_ALERT", Some(id.clone())),
            ("ANTHILL_PLUGIN", Some(plugin.clone())),
            ("ANTHILL_STATE", Some(state.to_string())),
            ("ANTHILL_MESSAGE", Some(message.clone())),
            ("ANTHILL_NODE", node.as_ref().map(ToString::to_string)),
            ("ANTHILL_LABEL", labels.values().next().cloned()),
            ("ANTHILL_JOB_ID", job.map(|job| job.to_string())),
            ("ANTHILL_JOB_NAME", job_name.clone()),
            ("ANTHILL_USER", user.clone()),
        ];
        let variables: Vec<_> = variables
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?.replace('\0', " "))))
            .collect();
        let deadline = allowed.deadline.unwrap_or(DEFAULT_COMMAND_TIMEOUT);
        let output = program::run(&allowed.command, allowed.user.as_deref(), deadline, &variables);
        let ended =
            output.and_then(|it| if it.status.success() { Ok(()) } else { Err(it.failure()) });
        ended.map_err(|error| DeliveryError::Permanent(error.to_string()))
    }

    pub(super) fn execute(&self, local: &LocalPlugins) -> ActionResult {
        let done = match &self.action {
            AlertAction::Log(text) => {
                tracing::warn!(alert = self.view.id, state = %self.view.state, "{text}");
                Ok(())
            }
            // Annotations need no delivery, since a job's profile reads them from its alerts.
            AlertAction::Annotate(_) | AlertAction::Queue(_) => Ok(()),
            AlertAction::Webhook(url) => {
                http::post(url, JSON, self.webhook_body().to_string().as_bytes())
            }
            AlertAction::Alertmanager(url) => self.alertmanager(url),
            AlertAction::Email(to) => self.email(to, local),
            AlertAction::Run(name) => self.run(name, local),
        };
        match done {
            Ok(()) => (ActionOutcome::Done, None),
            Err(DeliveryError::Transient(why)) => (ActionOutcome::Waiting, Some(why)),
            Err(DeliveryError::Permanent(why)) => (ActionOutcome::Failed, Some(why)),
        }
    }
}
