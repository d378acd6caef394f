//! `alerts` and `silence`.

use std::time::Duration;

use anthill_protocol::alert::{AlertFilter, AlertState, AlertView, DeedOutcome, DeedView, Silence};
use anthill_protocol::request::{Administration, Request};
use anthill_protocol::settings::Change;
use anthill_protocol::units::format_duration;
use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::admin::order;
use crate::cli::plugins::{Alerts, SilenceCommand};
use crate::client::Client;
use crate::output::{self, Format, local_time, note, or_dash};

const ALERTS_PER_REQUEST: usize = 1000;

fn deed(deed: &DeedView) -> String {
    let then = if deed.on == AlertState::Resolved { "then " } else { "" };
    match (deed.outcome, &deed.detail) {
        (DeedOutcome::Done | DeedOutcome::DryRun, _) => format!("{then}{deed}"),
        (outcome, None) => format!("{then}{deed} ({outcome})"),
        (outcome, Some(why)) => format!("{then}{deed} ({outcome}: {why})"),
    }
}

/// `notes_dry_runs` is false where all are.
pub(super) fn print(alerts: &[AlertView], notes_dry_runs: bool, format: Format) -> Result<()> {
    let rows = alerts.iter().map(|alert| {
        let state = match alert.resolved_at {
            Some(end) => format!(
                "resolved after {}",
                format_duration(end.duration_since(alert.since).as_secs_f64())
            ),
            None => "firing".into(),
        };
        let notes =
            [(alert.silenced, ", silenced"), (alert.dry_run && notes_dry_runs, ", dry run")];
        let state = notes
            .iter()
            .filter(|(holds, _)| *holds)
            .fold(state, |so_far, (_, note)| format!("{so_far}{note}"));
        let actions = or_dash(alert.actions.iter().map(deed).reduce(|a, b| format!("{a}, {b}")));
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
    // One more than is wanted shows that the list is cut.
    while let Some(mut filter) = next.filter(|_| alerts.len() <= wanted) {
        filter.last = Some((wanted - alerts.len()).saturating_add(1).min(ALERTS_PER_REQUEST));
        let page: Vec<AlertView> = client.ask(Request::Alerts(filter.clone())).await?;
        next = filter.after_page(&page);
        alerts.extend(page);
    }
    if alerts.len() > wanted {
        alerts.truncate(wanted);
        note(format_args!(
            "These are the newest {wanted}; without --last, the older ones show too."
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
    let change = |change| order(client, Administration::Change(change));
    match command {
        SilenceCommand::Add { plugin, on, job, seconds, reason } => {
            let (nodes, until) =
                (on.unwrap_or_default(), Timestamp::now() + Duration::from_secs(seconds));
            let silence = Silence { id: 0, plugin, nodes, job, until, reason, by: String::new() };
            output::single(format, "id", change(Change::Silence(silence)).await?)
        }
        SilenceCommand::Remove { id } => change(Change::EndSilence(id)).await.map(drop),
        SilenceCommand::List => {
            let rows = client.ask::<Vec<Silence>>(Request::Silences).await?.into_iter();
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
