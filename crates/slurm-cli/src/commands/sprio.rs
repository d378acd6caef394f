//! `sprio`, which shows the factors of waiting jobs' priorities.

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_client::job::priorities;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::config::qos::NORMAL;
use anthill_slurm::CLUSTER;
use anyhow::{Result, ensure};

use crate::args::getopt::{self, ParsedOption};
use crate::format::columns::{FieldOf, TableLayout, by_letter, field};
use crate::format::{print, sort_by_letters};
use crate::priority::{Factors, POINTS_PER_DOUBLING, SITE_POINTS, normalised};
use crate::selection::JobSelection;

const OPTIONS: &str = "federation format,o= jobs,j? long,l noheader,h norm,n partition,p= sibling \
    sort,S= user,u= users= weights,w";
const FACTORS: &str = "%.10Y %.10S %.10A %.10F %.10J %.10Q";
const NORMALISED_FACTORS: &str = "%10y %10a %10f %10j %10q";
const LONG_FORMAT: &str = "%.15i %9r %.8u %.8o %.10Y %.10S %.10A %.10B %.10F %.10J %.10P %.10n \
    %.10Q %.11N %.20T";
const NORMALISED_LONG_FORMAT: &str =
    "%.15i %9r %.8u %.8o %10y %10a %10b %10f %10j %10p %10n %10q %20t";

struct Row {
    job: JobPriority,
    factors: Factors,
}

/// Formats a factor without its weight, which makes it a number of doublings.
fn unweighted(points: i64) -> String {
    format!("{:.7}", points as f64 / POINTS_PER_DOUBLING)
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Row>] = &[
    field("i", "JOBID", 0, |row| row.job.id.number().to_string()),
    field("c", "CLUSTER", 0, |_| CLUSTER.into()),
    field("r", "PARTITION", 0, |row| row.job.partition.clone()),
    field("u", "USER", 0, |row| row.job.user.clone()),
    field("o", "ACCOUNT", 0, |row| row.job.account.clone()),
    field("n", "QOSNAME", 0, |row| row.job.qos.clone().unwrap_or(NORMAL.into())),
    field("Y", "PRIORITY", 0, |row| row.factors.sum().to_string()),
    field("y", "PRIORITY", 0, |row| normalised(row.factors.sum())),
    field("S", "SITE", 0, |_| SITE_POINTS.to_string()),
    field("A", "AGE", 0, |row| row.factors.age.to_string()),
    field("a", "AGE", 0, |row| unweighted(row.factors.age)),
    field("F", "FAIRSHARE", 0, |row| row.factors.fair_share.to_string()),
    field("f", "FAIRSHARE", 0, |row| unweighted(row.factors.fair_share)),
    field("J", "JOBSIZE", 0, |row| row.factors.size.to_string()),
    field("j", "JOBSIZE", 0, |row| unweighted(row.factors.size)),
    field("Q", "QOS", 0, |row| row.factors.qos.to_string()),
    field("q", "QOS", 0, |row| unweighted(row.factors.qos)),
    field("N", "NICE", 0, |row| row.factors.nice.to_string()),
    // These factors play no part in Anthill's priority.
    field("B", "ASSOC", 0, |_| "0".into()),
    field("b", "ASSOC", 0, |_| unweighted(0)),
    field("P", "PARTITION", 0, |_| "0".into()),
    field("p", "PARTITION", 0, |_| unweighted(0)),
    field("T t", "TRES", 0, |_| String::new()),
];

/// Returns a field's cell in the row of weights.
fn weight(letters: &str) -> String {
    match letters {
        "i" => "Weights".into(),
        "S" => "1".into(),
        "A" | "a" | "F" | "f" | "J" | "j" | "Q" | "q" => POINTS_PER_DOUBLING.to_string(),
        "B" | "b" | "P" | "p" => "0".into(),
        _ => String::new(),
    }
}

/// Sorts by a list of fields such as `r,-Y`.
fn sort(rows: &mut [Row], order: &str) -> Result<()> {
    sort_by_letters(rows, order, |letter| {
        let is_text = "cruon".contains(letter);
        let letter = if is_text || letter == 'i' { letter } else { letter.to_ascii_uppercase() };
        let value = by_letter(FIELDS, &letter.to_string())?.value;
        Ok(move |row: &Row| {
            let text = value(row);
            (text.parse::<i64>().ok().filter(|_| !is_text), text)
        })
    })
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let (options, ids) = getopt::parse_simple(OPTIONS, &[("SPRIO_FORMAT", "format")], args)?;
    let get = |name| getopt::last(&options, name);
    ensure!(ids.is_empty() || get("jobs").is_some(), "{:.100?} is not an option", ids[0]);
    let mut selection = JobSelection::default();
    options.iter().try_for_each(|option| selection.add_option(option).map(drop))?;
    let named = options.iter().filter(|option| option.name == "jobs").map(ParsedOption::text);
    named.chain(ids.iter().map(String::as_str)).try_for_each(|list| selection.add_ids(list))?;

    let user = if selection.users.is_empty() { "" } else { " %.8u" };
    let format = match (get("long").is_some(), get("format"), get("norm").is_some()) {
        (true, _, false) => LONG_FORMAT.into(),
        (true, _, true) => NORMALISED_LONG_FORMAT.into(),
        (false, Some(option), _) => option.text().into(),
        (false, None, false) => format!("%.15i %9r{user} {FACTORS}"),
        (false, None, true) => format!("%.15i %9r{user} {NORMALISED_FACTORS}"),
    };
    let layout = TableLayout::from_letters(FIELDS, &format)?;
    if get("weights").is_some() {
        let weights = layout.columns.iter().map(|column| weight(column.field.names)).collect();
        return layout.print(&options, std::iter::once(weights));
    }

    let user = selection.users.first().filter(|_| selection.users.len() == 1).cloned();
    let query = PriorityQuery { jobs: selection.ids.clone(), user, after: None };
    let mut jobs = priorities::fetch(client, query).await?;
    jobs.retain(|job| {
        (selection.users.is_empty() || selection.users.contains(&job.user))
            && get("partition").is_none_or(|it| {
                it.list()
                    .any(|name| job.partition.split(',').any(|own| name.eq_ignore_ascii_case(own)))
            })
    });
    if jobs.is_empty() && !selection.ids.is_empty() {
        return print(["Unable to find jobs matching user/id(s) specified".into()]);
    }
    let mut rows =
        Vec::from_iter(jobs.into_iter().map(|job| Row { factors: Factors::of(&job), job }));
    sort(&mut rows, get("sort").map_or("", ParsedOption::text))?;
    layout.print_all(&options, &rows)
}
