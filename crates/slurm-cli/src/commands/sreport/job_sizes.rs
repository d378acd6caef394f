//! `sreport job SizesByAccount`, which divides each account's usage by the size of its jobs.

use std::collections::{BTreeMap, BTreeSet};

use anthill_client::client::Client;
use anthill_protocol::api::utilization::{JobSizeQuery, JobSizeRow};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::CLUSTER;
use anyhow::{Result, ensure};

use super::Invocation;
use super::amounts::{CPU, TimeFormat};
use crate::format::columns::{Field, TableLayout, field};

/// The columns of sizes are alike, and get their titles when the table is printed.
static FIELDS: &[Field<()>] = &[
    field("cluster", "Cluster", 9, ()),
    field("account", "Account", 9, ()),
    field("size", "", 0, ()),
    field("total", "Total Count", 11, ()),
    field("percentage", "% of cluster", 12, ()),
];

/// Returns the fewest CPUs of each column's jobs, and the column's title.
fn size_columns(bounds: Option<&[u64]>, sizes: BTreeSet<u64>) -> Vec<(u64, String)> {
    let Some(bounds) = bounds else {
        return sizes.into_iter().map(|size| (size, format!("{size} CPUs"))).collect();
    };
    let starts = [0].into_iter().chain(bounds.iter().copied()).enumerate();
    let columns = starts.map(|(place, start)| match bounds.get(place) {
        Some(next) => (start, format!("{start}-{} CPUs", next - 1)),
        None => (start, format!(">= {start} CPUs")),
    });
    columns.collect()
}

pub(super) async fn print(client: &Client, invocation: &Invocation) -> Result<()> {
    let Invocation { options, conditions, time_format, tres } = invocation;
    ensure!(conditions.format.is_none(), "the columns of this report cannot be chosen");
    ensure!(tres.iter().all(|it| it.name == CPU.name), "this report counts only CPUs");
    let query = JobSizeQuery {
        period: conditions.from..conditions.to,
        users: conditions.users.clone(),
        accounts: conditions.accounts.clone(),
        partitions: conditions.partitions.clone(),
    };
    let totals: Vec<JobSizeRow> = client.request(Request::JobSizes(query)).await?;
    let sizes = totals.iter().map(|row| row.cpus).collect();
    let columns = size_columns(conditions.size_bounds.as_deref(), sizes);
    let mut accounts = BTreeMap::<&str, Vec<f64>>::new();
    for row in &totals {
        let column = columns.partition_point(|(start, _)| *start <= row.cpus) - 1;
        let amounts = accounts.entry(&row.account).or_insert_with(|| vec![0.0; columns.len()]);
        amounts[column] +=
            if conditions.counts_jobs { row.jobs as f64 } else { row.cpu_seconds_allocated };
    }

    let cluster_total: f64 = accounts.values().flatten().sum();
    let amount = |amount: f64, total: f64| {
        if conditions.counts_jobs { amount.to_string() } else { time_format.format(amount, total) }
    };
    let rows = accounts.into_iter().map(|(account, amounts)| {
        let total: f64 = amounts.iter().sum();
        let mut cells = vec![CLUSTER.into(), account.into()];
        cells.extend(amounts.iter().map(|&each| amount(each, total)));
        cells.push(if conditions.counts_jobs {
            total.to_string()
        } else {
            time_format.without_percentage().format(total, total)
        });
        cells.push(TimeFormat::PERCENT.format(total, cluster_total));
        cells
    });
    let format = format!("cluster,account,{}total,percentage", "size,".repeat(columns.len()));
    let mut layout = TableLayout::ruled(FIELDS, &format, options)?;
    layout.set_open_widths(time_format.width(0.0).max(13));
    for (column, (_, title)) in layout.columns[2..].iter_mut().zip(&columns) {
        column.title = Some(title.clone());
    }
    let units = if conditions.counts_jobs {
        "Units are in number of jobs ran".into()
    } else {
        format!("Time reported in {}", time_format.describe(""))
    };
    invocation.print_heading(&format!("Job Sizes {}", invocation.period_and_length()), units)?;
    layout.print(options, rows)
}
