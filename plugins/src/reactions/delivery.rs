//! Carries out the actions that are not the queue's. It blocks.

use std::time::Duration;

use anthill_protocol::alert::{Action, Alert, AlertState, AlertView, DeedOutcome};
use jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::book::{REMIND_EVERY, Tried};
use crate::http::{self, Undelivered};
use crate::local::Label;
use crate::{Local, program};

const COMMAND_DEADLINE: Duration = Duration::from_secs(60);
const JSON: [(&str, &str); 1] = [("Content-Type", "application/json")];
/// Google Chat refuses a message that has any field that it does not know.
const GOOGLE_CHAT_HOST: &str = "chat.googleapis.com";

/// Keeps users' text from becoming a mention or a disguised link in a chat service. Slack and Google
/// Chat write those in angle brackets. Mattermost and Rocket.Chat read `@name` and Markdown's
/// `[text](url)`, which have no escape that all services share, so a zero-width space splits them.
fn chat_text(text: &str) -> String {
    let escaped = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    escaped.replace('@', "@\u{200b}").replace("](", "]\u{200b}(")
}

pub(super) struct Delivery {
    /// In the state that the deed was for.
    view: AlertView,
    action: Action,
    id: String,
    /// Of the alerts' page, or the job's.
    pub(super) link: Option<String>,
    /// An e-mail's body, if it has more to say than the message.
    pub(super) letter: Option<String>,
}

impl Delivery {
    pub(super) fn of(alert: &Alert, place: usize) -> Self {
        let deed = &alert.deeds[place];
        let resolved_at = alert.resolved_at.filter(|_| deed.on == AlertState::Resolved);
        let view = AlertView { state: deed.on, resolved_at, ..alert.view() };
        let id = format!("{}.{}.{place}", alert.since.as_millisecond(), alert.spell);
        Self { view, action: deed.action.clone(), id, link: None, letter: None }
    }

    fn headline(&self) -> String {
        match (self.view.state, &self.letter) {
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

    fn alertmanager(&self, url: &str) -> Result<(), Undelivered> {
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
        let ends_at = resolved_at.unwrap_or(Timestamp::now() + 4 * REMIND_EVERY).max(*since);
        let mut alert = json!({"labels": all, "annotations": {"summary": message}, "startsAt": since, "endsAt": ends_at});
        self.link.iter().for_each(|link| alert["generatorURL"] = json!(link));
        let url = format!(
            "{}/api/v2/alerts",
            url.trim_end_matches('/').trim_end_matches("/api/v2/alerts")
        );
        http::post(&url, JSON, json!([alert]).to_string().as_bytes())
    }

    fn email(&self, to: &str, local: &Local) -> Result<(), Undelivered> {
        let unset = || Undelivered::ForNow("this machine's plugins folder has no [mail]".into());
        let mail = local.config().mail.clone().ok_or_else(unset)?;
        let AlertView { id, since, .. } = &self.view;
        let plain = || format!("{}\n\nAlert: {id}\nSince: {since:.0}\n", self.headline());
        let link = self.link.as_ref().map_or(String::new(), |link| format!("\n{link}\n"));
        let body = [self.letter.clone().unwrap_or_else(plain), link].concat();
        mail.send(to, &self.id, &format!("[Anthill] {}", self.headline()), body)
    }

    /// Users' text goes in variables, where no program takes it for an option. It is tried once.
    fn run(&self, name: &str, local: &Local) -> Result<(), String> {
        let config = local.config();
        let unknown = || format!("this machine's plugins folder allows no command {name}");
        let allowed = config.commands.get(&Label(name.into())).ok_or_else(unknown)?;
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
        let deadline = allowed.deadline.unwrap_or(COMMAND_DEADLINE);
        let ran = program::run(&allowed.command, allowed.user.as_deref(), deadline, &variables)?;
        if ran.status.success() { Ok(()) } else { Err(ran.complaint()) }
    }

    pub(super) fn carry_out(&self, local: &Local) -> Tried {
        let done = match &self.action {
            Action::Log(text) => {
                tracing::warn!(alert = self.view.id, state = %self.view.state, "{text}");
                Ok(())
            }
            // A job's profile reads its annotations from its alerts.
            Action::Annotate(_) | Action::Queue(_) => Ok(()),
            Action::Webhook(url) => {
                http::post(url, JSON, self.webhook_body().to_string().as_bytes())
            }
            Action::Alertmanager(url) => self.alertmanager(url),
            Action::Email(to) => self.email(to, local),
            Action::Run(name) => self.run(name, local).map_err(Undelivered::ForGood),
        };
        match done {
            Ok(()) => (DeedOutcome::Done, None),
            Err(Undelivered::ForNow(why)) => (DeedOutcome::Waiting, Some(why)),
            Err(Undelivered::ForGood(why)) => (DeedOutcome::Failed, Some(why)),
        }
    }
}
