//! `import sacct`.

use std::io::{BufRead, BufReader};
use std::path::Path;

use anthill_protocol::import::{Imported, ImportedJob, MAX_BATCH, MAX_IMPORTED_NODES};
use anthill_protocol::request::Request;
use anthill_protocol::units::{self, format_count};
use anthill_scheduler_bridge::{Accounting, Passed};
use anyhow::{Context, Result, ensure};
use flate2::read::MultiGzDecoder;
use serde::Serialize;

use crate::client::Client;
use crate::output::{self, Format, note};
use crate::progress;

const SHOWN_FAULTS: u64 = 20;

#[derive(Default, Serialize)]
struct Counts {
    imported: u64,
    already_there: u64,
    unfinished: u64,
    never_ran: u64,
    faulty: u64,
}

async fn send(client: &Client, batch: &mut Vec<ImportedJob>, counts: &mut Counts) -> Result<()> {
    let answers: Vec<Imported> = client.ask(Request::Import(std::mem::take(batch))).await?;
    let new = answers.iter().filter(|one| one.is_new).count() as u64;
    counts.imported += new;
    counts.already_there += answers.len() as u64 - new;
    Ok(())
}

/// One line that cannot be read does not stop the rest.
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
        Accounting::open(input, zone.clone(), cluster.clone())
    };
    let mut jobs = open("Importing").with_context(name)?;
    // A pipe can be read only once.
    if path != "-" && path.is_file() {
        jobs = jobs.with_strays(open("Checking").and_then(Accounting::strays).with_context(name)?);
    }
    let (mut counts, mut batch, mut nodes) = (Counts::default(), Vec::new(), 0);
    while let Some(job) = jobs.next_job().with_context(name)? {
        match job {
            Ok(job) => {
                nodes += job.nodes.len();
                batch.push(job);
            }
            Err(Passed::Unfinished) => counts.unfinished += 1,
            Err(Passed::NeverRan) => counts.never_ran += 1,
            Err(Passed::Faulty { line, why }) => {
                counts.faulty += 1;
                if counts.faulty <= SHOWN_FAULTS {
                    note(format_args!("anthill: skipped {}, line {line}: {why}", path.display()));
                }
            }
        }
        if batch.len() == MAX_BATCH || nodes >= MAX_IMPORTED_NODES {
            send(client, &mut batch, &mut counts).await?;
            nodes = 0;
        }
    }
    send(client, &mut batch, &mut counts).await?;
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
