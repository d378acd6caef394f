//! The `import sacct` command, which imports Slurm's past accounting.

use std::io::{BufRead, BufReader};
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note};
use anthill_client::terminal::progress;
use anthill_protocol::api::import::{ImportOutcome, ImportedJob, MAX_BATCH, MAX_IMPORTED_NODES};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{self, format_count};
use anthill_slurm::sacct::{SacctReader, SkippedRow};
use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use serde::Serialize;

const MAX_ERRORS_SHOWN: u64 = 20;

#[derive(Default, Serialize)]
struct ImportCounts {
    imported: u64,
    already_there: u64,
    unfinished: u64,
    never_ran: u64,
    faulty: u64,
}

async fn send_batch(
    client: &Client,
    batch: &mut Vec<ImportedJob>,
    counts: &mut ImportCounts,
) -> Result<()> {
    let answers: Vec<ImportOutcome> =
        client.request(Request::Import(std::mem::take(batch))).await?;
    let new = answers.iter().filter(|one| one.is_new).count() as u64;
    counts.imported += new;
    counts.already_there += answers.len() as u64 - new;
    Ok(())
}

/// Imports the jobs in a file of `sacct` output. An unreadable line is reported and skipped.
pub(super) async fn import(
    client: &Client,
    path: &Path,
    (zone, cluster): (Option<String>, String),
    format: Format,
) -> Result<()> {
    let name = || format!("cannot import {}", path.display());
    let zone = units::parse_zone(zone.as_deref())?;
    let open = |doing| {
        let file = progress::reading(doing, path)?;
        let input: Box<dyn BufRead> = match path.extension().is_some_and(|ending| ending == "gz") {
            true => Box::new(BufReader::new(MultiGzDecoder::new(file))),
            false => Box::new(BufReader::new(file)),
        };
        SacctReader::open(input, zone.clone(), cluster.clone())
    };
    let mut jobs = open("Importing").with_context(name)?;
    // The preliminary pass needs a regular file, because a pipe can be read only once.
    if path != "-" && path.is_file() {
        jobs = jobs.with_first_pass(
            open("Checking").and_then(SacctReader::first_pass).with_context(name)?,
        );
    }
    let mut counts = ImportCounts::default();
    let mut batch = Vec::new();
    let mut nodes = 0;
    while let Some(job) = jobs.next_job().with_context(name)? {
        match job {
            Ok(job) => {
                nodes += job.nodes.len();
                batch.push(job);
            }
            Err(SkippedRow::Unfinished) => counts.unfinished += 1,
            Err(SkippedRow::NeverRan) => counts.never_ran += 1,
            Err(SkippedRow::Invalid { line, why }) => {
                counts.faulty += 1;
                if counts.faulty <= MAX_ERRORS_SHOWN {
                    note(format_args!("anthill: skipped {}, line {line}: {why}", path.display()));
                }
            }
        }
        if batch.len() == MAX_BATCH || nodes >= MAX_IMPORTED_NODES {
            send_batch(client, &mut batch, &mut counts).await?;
            nodes = 0;
        }
    }
    send_batch(client, &mut batch, &mut counts).await?;
    drop(jobs);
    let lines = [
        ("imported", counts.imported),
        ("already there", counts.already_there),
        ("left out: not finished", counts.unfinished),
        ("left out: never ran", counts.never_ran),
        ("left out: cannot be read", counts.faulty),
    ];
    output::record(
        format,
        &counts,
        "JOBS COUNT",
        lines.map(|(name, count)| (name, count.to_string())),
    )?;
    ensure!(counts.faulty == 0, "{} could not be read", format_count(counts.faulty, "line"));
    Ok(())
}
