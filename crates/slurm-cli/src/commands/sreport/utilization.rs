//! `sreport cluster Utilization`, which divides the cluster's time by what it was spent on.

use anthill_client::client::Client;
use anthill_client::terminal::output::note;
use anthill_protocol::api::utilization::ResourceTime;
use anthill_slurm::CLUSTER;
use anyhow::{Result, ensure};

use super::Invocation;
use super::amounts::TimeFormat;
use crate::format::columns::{FieldOf, TableLayout, field};

const IMPORT_NOTE: &str = "sreport: note: Allocated and Reported include imported jobs, but the \
    idle and down time of the cluster that ran them is unknown";

/// The cluster's use of one resource.
struct Row {
    tres: &'static str,
    /// How much of the resource the nodes offer today.
    count: f64,
    time: ResourceTime,
    time_format: TimeFormat,
}

impl Row {
    fn amount(&self, seconds: f64) -> String {
        self.time_format.format(seconds, self.time.total())
    }
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Row>] = &[
    field("allocated", "Allocated", 0, |row| row.amount(row.time.allocated)),
    field("cluster", "Cluster", 9, |_| CLUSTER.into()),
    field("down", "Down", 0, |row| row.amount(row.time.down)),
    field("idle", "Idle", 0, |row| row.amount(row.time.idle)),
    field("reported", "Reported", 0, |row| row.amount(row.time.total())),
    field("trescount cpucount count", "TRES Count", 10, |row| format!("{:.0}", row.count)),
    field("tresname", "TRES Name", 14, |row| row.tres.into()),
    // Anthill does not record when waiting jobs could have used idle resources.
    field("overcommitted", "Over Comm", 9, |_| String::new()),
    field("planned reserved", "Planned", 0, |_| String::new()),
    field("planneddown plnddown", "PLND Down", 0, |row| row.amount(row.time.planned_down)),
];

pub(super) async fn print(client: &Client, invocation: &Invocation) -> Result<()> {
    let Invocation { options, conditions, time_format, tres } = invocation;
    ensure!(
        !conditions.names_users() && !conditions.names_accounts(),
        "this report cannot choose by user or account"
    );
    let name = if tres.is_empty() { "" } else { "tresname," };
    let by_default = format!("cluster,{name}allocated,down,planneddown,idle,planned,reported");
    let format = conditions.format.as_ref().unwrap_or(&by_default);
    let mut layout = TableLayout::ruled(FIELDS, format, options)?;

    let utilization = invocation.utilization(client).await?;
    if utilization.has_imported_jobs && !options.iter().any(|option| option.name == "quiet") {
        note(IMPORT_NOTE);
    }
    let rows = invocation.counted_tres(client).await?.into_iter().map(|(tres, count)| Row {
        tres: tres.name,
        count,
        time: (tres.time)(&utilization),
        time_format: *time_format,
    });
    let rows = Vec::from_iter(rows);
    let largest = rows.iter().map(|row| row.time.total()).fold(0.0, f64::max);
    layout.set_open_widths(time_format.width(largest));
    let title = format!("Cluster Utilization {}", invocation.period());
    invocation.print_heading(&title, invocation.usage_units())?;
    layout.print_all(options, &rows)
}
