//! The `profile` command, which prints or exports a job's functions and files.

use std::io::IsTerminal;
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, note, or_dash};
use anthill_formats::export;
use anthill_formats::export::stacks::{self, StackFormat, difference, labels};
use anthill_protocol::JobId;
use anthill_protocol::api::stacks::{
    Clock, FileRow, StackReport, StackSelection, TimeTotals, TreeSize,
};
use anthill_protocol::job::stacks::Frame;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_duration, format_name};
use anyhow::{Result, bail, ensure};

use crate::cli::FormatArg;
use crate::cli::stacks::ProfileOptions;

/// The most rows in the table of functions, and in each of the others.
const SHOWN_FUNCTIONS: usize = 15;
const SHOWN_ROWS: usize = 8;
/// The most characters shown of a name. Longer names, such as those of C++ templates, are cut so
/// that the next column stays in view.
const NAME_CHARS: usize = 70;

/// Returns the format to write, or `None` for a table.
fn choose_format(given: Option<FormatArg>, path: &Path) -> Result<Option<StackFormat>> {
    let name = path.to_string_lossy().to_ascii_lowercase();
    let extension = path.extension().map(|end| end.to_string_lossy().to_ascii_lowercase());
    Ok(match (given, extension.as_deref()) {
        (Some(FormatArg::Table), _) | (None, None | Some("txt")) => None,
        (None, _) if name.ends_with(".speedscope.json") => Some(StackFormat::Speedscope),
        (Some(FormatArg::Speedscope), _) => Some(StackFormat::Speedscope),
        (Some(FormatArg::Json), _) | (None, Some("json")) => Some(StackFormat::Json),
        (Some(FormatArg::Csv), _) | (None, Some("csv")) => Some(StackFormat::Csv),
        (Some(FormatArg::Folded), _) | (None, Some("folded")) => Some(StackFormat::Folded),
        (Some(FormatArg::Pprof), _) | (None, Some("pprof")) => Some(StackFormat::Pprof),
        (None, _) if name.ends_with(".pb.gz") => Some(StackFormat::Pprof),
        _ => bail!(
            "give --format, or a file that ends in .txt, .csv, .json, .folded, .pb.gz or \
             .speedscope.json"
        ),
    })
}

fn shortened(name: &str) -> String {
    format_name(name, NAME_CHARS)
}

fn call_site(frame: &Frame) -> String {
    format!("{} {}", shortened(&frame.name), labels::frame_source(frame))
}

/// Text made of tables, with a blank line between them.
#[derive(Default)]
struct Tables(Vec<u8>);

impl Tables {
    /// Adds a table, unless it has no rows.
    fn add<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) -> Result<()> {
        // A row that ends in an empty cell would end the alignment of its columns.
        let filled = |cell: String| or_dash(Some(cell).filter(|cell| !cell.is_empty()));
        let rows: Vec<Vec<String>> = rows.into_iter().map(|row| row.map(filled).into()).collect();
        if rows.is_empty() {
            return Ok(());
        }
        if !self.0.is_empty() {
            self.0.push(b'\n');
        }
        output::aligned(&mut self.0, [header.map(String::from).into()].into_iter().chain(rows))
    }

    fn add_files(&mut self, noun: &str, mut files: Vec<&FileRow>) -> Result<()> {
        files.truncate(SHOWN_ROWS);
        let rows = files.iter().map(|file| {
            [
                format_duration(file.wait_seconds),
                or_dash(labels::reads(file)),
                or_dash(labels::writes(file)),
                or_dash(labels::opens(file)),
                file.path.clone(),
                or_dash(file.function.as_ref().map(call_site)),
            ]
        });
        self.add(["WAITED", "READ", "WRITTEN", "OPENS", noun, "IN"], rows)?;
        if files.iter().any(|file| file.is_estimate) {
            self.0.extend(b"A figure with ~ is an estimate.\n");
        }
        Ok(())
    }

    /// Adds the totals of the ranks, threads, steps or phases, if there are several.
    fn add_totals<'a>(
        &mut self,
        noun: &str,
        parts: impl Iterator<Item = (String, &'a TimeTotals)>,
    ) -> Result<()> {
        let parts: Vec<_> = parts.collect();
        if parts.len() < 2 {
            return Ok(());
        }
        let omitted = parts.len().saturating_sub(SHOWN_ROWS);
        let rows = parts.into_iter().take(SHOWN_ROWS).map(|(label, totals)| {
            [
                label,
                format_duration(totals.wall_time.total()),
                format_duration(totals.cpu_seconds),
                labels::activities(&totals.wall_time, 2),
                or_dash(totals.top_function.as_deref().map(shortened)),
            ]
        });
        self.add([noun, "RAN", "CPU", "MOSTLY", "TOP FUNCTION"], rows)?;
        if omitted > 0 {
            self.0.extend(format!("--json has {omitted} more.\n").bytes());
        }
        Ok(())
    }
}

fn profile_tables(report: &StackReport) -> Result<Vec<u8>> {
    let mut tables = Tables::default();
    let time = &report.wall_time;
    let times = [
        format_duration(time.total()),
        format_duration(report.cpu_seconds),
        labels::activities(time, usize::MAX),
    ];
    tables.add(["RAN", "CPU", "WHERE THE TIME WENT"], [times])?;
    let functions = report.functions.iter().filter(|row| row.self_seconds > 0.0);
    let functions = functions.take(SHOWN_FUNCTIONS).map(|row| {
        let [own, total] = [row.self_fraction, row.total_fraction].map(labels::share);
        [own, total, shortened(&row.name), labels::function_source(report, row)]
    });
    let title = format!("FUNCTION, BY {}", labels::clock(report.clock).to_ascii_uppercase());
    tables.add(["SELF", "TOTAL", &title, "SOURCE"], functions)?;
    let lines = labels::telling_lines(report).into_iter().take(SHOWN_ROWS).map(|line| {
        let callee = or_dash(line.callee.as_deref().map(shortened));
        [labels::share(line.fraction), call_site(&line.frame), callee]
    });
    tables.add(["TIME", "YOUR CODE", "CALLS"], lines)?;
    let calls = report.mpi_calls.iter().take(SHOWN_ROWS).map(|call| {
        let site = or_dash(call.call_site.as_ref().map(call_site));
        [labels::share(call.fraction), call.name.clone(), site]
    });
    tables.add(["TIME", "MPI CALL", "CALLED FROM"], calls)?;
    tables.add_files("FILE", labels::notable_files(&report.files))?;
    tables.add_files("FOLDER", labels::notable_folders(&report.folders))?;

    let phases = report.phases.iter().map(|row| (labels::phase(row), &row.totals));
    tables.add_totals("PHASE", phases)?;
    tables
        .add_totals("RANK", report.ranks.iter().map(|row| (row.rank.to_string(), &row.totals)))?;
    tables.add_totals("STEP", report.steps.iter().map(|row| (row.step.clone(), &row.totals)))?;
    let threads = labels::notable_threads(report);
    tables.add_totals("THREAD", threads.map(|row| (labels::thread(row), &row.totals)))?;
    Ok(tables.0)
}

fn write_difference(
    report: &StackReport,
    baseline: &StackReport,
    format: Option<StackFormat>,
) -> Result<Vec<u8>> {
    match format {
        Some(StackFormat::Csv) => {
            Ok(export::csv(difference::COLUMNS, difference::changes(report, baseline))?)
        }
        Some(_) => {
            let functions = serde_json::json!({"functions": difference::changes(report, baseline)});
            Ok(format!("{functions:#}\n").into_bytes())
        }
        None => {
            let changes = difference::notable_changes(report, baseline);
            if changes.is_empty() {
                note("No function's time differs noticeably.");
            }
            let rows = changes.iter().map(|change| {
                let [before, now] = [change.baseline_seconds, change.seconds].map(format_duration);
                [change.signed(), before, now, shortened(&change.name), change.source()]
            });
            let mut tables = Tables::default();
            tables.add(["CHANGE", "AGAINST", "SELF", "FUNCTION", "SOURCE"], rows)?;
            Ok(tables.0)
        }
    }
}

/// Fetches a report, and prints its notes on what could not be sampled.
async fn fetch(client: &Client, job: JobId, selection: StackSelection) -> Result<Box<StackReport>> {
    let report: Box<StackReport> = client.request(Request::StackReport { job, selection }).await?;
    report.notes.iter().for_each(note);
    if report.total_seconds == 0.0 && report.notes.is_empty() {
        note(format_args!("Job {job} has no {} in this selection.", labels::clock(report.clock)));
    }
    Ok(report)
}

pub(super) async fn profile(
    client: &Client,
    options: ProfileOptions,
    format: Option<FormatArg>,
) -> Result<()> {
    let ProfileOptions { id, rank, thread, step, command, node, from, to, clock, .. } = options;
    let path = options.output.as_deref().unwrap_or(Path::new("-"));
    let format = choose_format(format, path)?;
    ensure!(
        format != Some(StackFormat::Pprof) || path != "-" || !std::io::stdout().is_terminal(),
        "pprof's format is not text, so name a file with -o"
    );
    // A table needs the tree to name the commands whose time was not sampled.
    let tree = format.map_or(TreeSize::Pruned, StackFormat::tree_size);
    let selection = StackSelection { rank, thread, step, command, node, from, to, clock, tree };

    if options.against.is_some() || options.against_rank.is_some() {
        ensure!(tree != TreeSize::Whole, "a difference has only the formats table, csv and json");
        let report = fetch(client, id, selection.clone()).await?;
        let selection = StackSelection { rank: options.against_rank.or(rank), ..selection };
        let baseline = fetch(client, options.against.unwrap_or(id), selection).await?;
        ensure!(
            report.total_seconds > 0.0 && baseline.total_seconds > 0.0,
            "there is nothing to compare"
        );
        return output::save(path, &write_difference(&report, &baseline, format)?);
    }
    let report = fetch(client, id, selection).await?;
    match format {
        Some(format) => output::save(path, &stacks::write(&report, &format!("Job {id}"), format)?),
        None if report.wall_time.total() == 0.0 => output::save(path, b""),
        None => {
            output::save(path, &profile_tables(&report)?)?;
            if clock == Clock::Cpu && labels::telling_clock(&report.wall_time) == Clock::Wall {
                note("Most of this time was spent waiting; --clock wall shows in which functions.");
            }
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folders_are_listed_if_one_sums_several_files() {
        for (file_count, is_listed) in [(1, false), (2, true)] {
            let folder =
                FileRow { path: "/data".into(), file_count, opens: 500.0, ..FileRow::default() };
            let report = StackReport { folders: vec![folder], ..StackReport::default() };
            let text = String::from_utf8(profile_tables(&report).unwrap()).unwrap();
            assert_eq!(text.contains("FOLDER") && text.contains("/data"), is_listed, "{text}");
        }
    }
}
