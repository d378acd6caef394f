//! The `simulate` command, which replays a trace and prints how the scheduler would have performed.

use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use anthill_client::terminal::output::{self, Format, note, or_dash};
use anthill_client::terminal::progress;
use anthill_protocol::config::rules::QueuePolicy;
use anthill_protocol::units::{format_count, format_duration};
use anthill_scheduler::{Trace, TraceReplay, TracedJob};
use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;

use crate::cli::rules::Simulate;

const MAX_LINE_BYTES: usize = 1 << 16;
const MAX_LINES: usize = 20_000_000;

fn read_trace(path: &Path) -> Result<Trace> {
    let mut file = BufReader::new(progress::reading("Reading", path)?);
    let is_gzipped = file.fill_buf()?.starts_with(b"\x1f\x8b");
    let file: Box<dyn Read> =
        if is_gzipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut bytes = BufReader::new(file).bytes().peekable();
    let mut trace = Trace::default();
    let mut line = Vec::new();
    for number in 1..=MAX_LINES {
        line.clear();
        while let Some(byte) = bytes.next().transpose()? {
            if byte == b'\n' || byte == b'\r' {
                bytes.next_if(|next| byte == b'\r' && matches!(next, Ok(b'\n')));
                break;
            }
            ensure!(byte != 0, "it is not UTF-8 text");
            ensure!(line.len() < MAX_LINE_BYTES, "line {number} is over {MAX_LINE_BYTES} bytes");
            line.push(byte);
        }
        trace.read_line(&String::from_utf8_lossy(&line))?;
        if bytes.peek().is_none() {
            return Ok(trace.finish()?);
        }
    }
    anyhow::bail!("it has over {MAX_LINES} lines")
}

fn write_replay(path: &Path, replay: &TraceReplay, processors: u32) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(path)?);
    writeln!(file, "; Note: replayed by anthill simulate\n; MaxProcs: {processors}")?;
    for (job, wait) in &replay.waits {
        let TracedJob {
            number,
            submit_second: submit,
            run_seconds: run,
            processors: cpus,
            limit_seconds: limit,
            user,
        } = job;
        writeln!(
            file,
            "{number} {submit} {wait} {run} {cpus} -1 -1 {cpus} {limit} -1 1 {user} -1 -1 -1 -1 -1 -1"
        )?;
    }
    file.flush()
}

pub(crate) fn simulate(
    Simulate { trace: path, procs, policy, output }: Simulate,
    format: Format,
) -> Result<()> {
    let canonical = |path: &Path| path.canonicalize().ok();
    ensure!(
        output.as_deref().and_then(canonical).is_none_or(|output| Some(output) != canonical(&path)),
        "that would overwrite the trace, so give -o another file"
    );
    let trace =
        read_trace(&path).with_context(|| format!("cannot read the trace {}", path.display()))?;
    let processors = procs
        .or(trace.processors)
        .context("the trace's header has no MaxProcs, so give --procs")?;
    let replaying = progress::spinner("Replaying");
    let replay =
        anthill_scheduler::replay(trace, processors, policy.applied_to(QueuePolicy::default()))?;
    drop(replaying);
    for (why, count) in &replay.skipped {
        note(format_args!("Skipped {} {why}.", format_count(*count as u64, "job")));
    }
    if let Some(path) = output {
        write_replay(&path, &replay, processors)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let scores = replay.scores();
    let rows = [
        ("jobs", scores.jobs.to_string()),
        ("skipped", scores.skipped.to_string()),
        ("mean wait", or_dash(scores.mean_wait_seconds.map(format_duration))),
        (
            "longest wait",
            or_dash(scores.max_wait_seconds.map(|seconds| format_duration(seconds as f64))),
        ),
        ("mean bounded slowdown", or_dash(scores.mean_bounded_slowdown)),
        ("utilisation", or_dash(scores.utilization.map(|share| format!("{:.1}%", 100.0 * share)))),
    ];
    output::record(format, &scores, "FIGURE VALUE", rows)
}
