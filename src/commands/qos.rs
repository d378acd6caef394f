//! The listings of the `qos` and `license` commands.

use anthill_client::terminal::output::{self, Format, or_dash};
use anthill_protocol::config::qos::QosLimits;
use anthill_protocol::config::rules::RulesView;
use anyhow::Result;
use serde_json::json;

use super::rules::{format_access, format_seconds, merged};
use crate::cli::qos::LIMIT_NAMES;

/// Formats limits as the options of `qos set` take them.
fn format_limits(QosLimits { max_jobs, max_cpus, max_gpus, max_queued }: QosLimits) -> String {
    let all = LIMIT_NAMES.into_iter().zip([max_jobs, max_cpus, max_gpus, max_queued]);
    output::list(all.filter_map(|(name, most)| Some(format!("{name}={}", most?))))
}

pub(super) fn classes(view: &RulesView, format: Format) -> Result<()> {
    let rows = view.rules.qos.iter().map(|(name, qos)| {
        let held = view.qos.get(name).copied().unwrap_or_default();
        let cells = vec![
            format!("{name}{}", if qos.is_default { "*" } else { "" }),
            qos.priority.to_string(),
            held.jobs.to_string(),
            held.queued.to_string(),
            or_dash(qos.max_time_seconds.map(format_seconds)),
            or_dash(qos.max_nodes),
            or_dash(qos.max_cpus),
            or_dash(qos.max_gpus),
            format_limits(qos.per_user),
            format_limits(qos.per_account),
            format_limits(qos.total),
            format_access(&qos.users, &qos.accounts),
        ];
        (merged([json!({ "name": name }), json!(qos), json!(held)]), cells)
    });
    let groups = ["per_user", "per_account", "total"]
        .map(|group| LIMIT_NAMES.map(|limit| format!("{group}.max_{limit}")).join(" "));
    output::rows(
        format,
        &format!(
            "name is_default priority jobs cpus gpus queued max_time_seconds max_nodes max_cpus \
             max_gpus {} users accounts",
            groups.join(" ")
        ),
        "NAME PRIORITY RUNNING QUEUED MAX-TIME MAX-NODES MAX-CPUS MAX-GPUS PER-USER PER-ACCOUNT \
         TOTAL ACCESS",
        rows,
    )
}

pub(super) fn licenses(view: &RulesView, format: Format) -> Result<()> {
    let rows = view.license_uses().map(|one| {
        let counts = [one.count, one.used, one.free].map(|count| count.to_string());
        (json!(one), [one.name].into_iter().chain(counts).collect())
    });
    output::rows(format, "name count used free", "NAME COUNT USED FREE", rows)
}
