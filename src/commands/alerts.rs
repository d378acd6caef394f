//! The `alerts` and `silence` commands.

use std::time::Duration;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_protocol::alert::{
    ActionOutcome, ActionView, AlertFilter, AlertState, AlertView, Silence,
};
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::request::{AdminRequest, Request};
use anthill_protocol::units::format_duration;
use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::admin::send_admin_request;
use crate::cli::monitoring::{Alerts, SilenceCommand};

const ALERTS_PER_REQUEST: usize = 1000;

fn describe_action(action: &ActionView) -> String {
    let then = if action.on == AlertState::Resolved { "then " } else { "" };
    match (action.outcome, &action.detail) {
        (ActionOutcome::Done | ActionOutcome::DryRun, _) => format!("{then}{action}"),
        (outcome, None) => format!("{then}{action} ({outcome})"),
        (outcome, Some(why)) => format!("{then}{action} ({outcome}: {why})"),
    }
}

/// Prints alerts. Pass `marks_dry_runs` as false when every alert is a dry run, as in a replay.
pub(super) fn print(alerts: &[AlertView], marks_dry_runs: bool, format: Format) -> Result<()> {
    let rows = alerts.iter().map(|alert| {
        let state = match alert.resolved_at {
            Some(end) => format!(
                "resolved after {}",
                format_duration(end.duration_since(alert.since).as_secs_f64())
            ),
            None => "firing".into(),
        };
        let notes =
            [(alert.silenced, ", silenced"), (alert.dry_run && marks_dry_runs, ", dry run")];
        let state = notes
            .iter()
            .filter(|(holds, _)| *holds)
            .fold(state, |so_far, (_, note)| format!("{so_far}{note}"));
        let actions =
            or_dash(alert.actions.iter().map(describe_action).reduce(|a, b| format!("{a}, {b}")));
        (
            json!(alert),
            vec![local_time(alert.since), alert.id.clone(), state, alert.message.clone(), actions],
        )
    });
    output::rows(
        format,
        "id plugin node job state since resolved_at message dry_run silenced",
        "SINCE ALERT STATE MESSAGE ACTIONS",
        rows,
    )
}

pub(super) async fn list(client: &Client, options: Alerts, format: Format) -> Result<()> {
    let Alerts { all, plugin, node, job, last } = options;
    let wanted = last.unwrap_or(usize::MAX);
    let mut next = Some(AlertFilter { all, plugin, node, job, ..AlertFilter::default() });
    let mut alerts = Vec::new();
    // Fetch one more than is wanted, to detect that the list is truncated.
    while let Some(mut filter) = next.filter(|_| alerts.len() <= wanted) {
        filter.last = Some((wanted - alerts.len()).saturating_add(1).min(ALERTS_PER_REQUEST));
        let page: Vec<AlertView> = client.request(Request::Alerts(filter.clone())).await?;
        next = filter.next_page(&page);
        alerts.extend(page);
    }
    if alerts.len() > wanted {
        alerts.truncate(wanted);
        note(format_args!(
            "These are the newest {wanted}; leave out --last to see older alerts too."
        ));
    }
    alerts.reverse();
    print(&alerts, true, format)
}

pub(super) async fn silence(
    client: &Client,
    command: SilenceCommand,
    format: Format,
) -> Result<()> {
    let change = |change| send_admin_request(client, AdminRequest::Change(change));
    match command {
        SilenceCommand::Add { plugin, on, job, seconds, reason } => {
            let nodes = on.unwrap_or_default();
            let until = Timestamp::now() + Duration::from_secs(seconds);
            let silence = Silence { id: 0, plugin, nodes, job, until, reason, by: String::new() };
            output::single(format, "id", change(SettingsChange::Silence(silence)).await?)
        }
        SilenceCommand::Remove { id } => change(SettingsChange::EndSilence(id)).await.map(drop),
        SilenceCommand::List => {
            let rows = client.request::<Vec<Silence>>(Request::Silences).await?.into_iter();
            let rows = rows.map(|one| {
                (
                    json!(one),
                    vec![
                        one.id.to_string(),
                        one.scope(),
                        local_time(one.until),
                        one.by,
                        one.reason,
                    ],
                )
            });
            output::rows(
                format,
                "id plugin nodes job until by reason",
                "ID OF UNTIL BY REASON",
                rows,
            )
        }
    }
}
