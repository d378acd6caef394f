//! Chooses the three functions that a job's summary names.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{ProgramLine, StackReport, StackSelection, TreeSize};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::stacks::FrameKind;
use anthill_protocol::rpc::request::Request;

use crate::client::Client;

const SHOWN: usize = 3;
/// The shortest run for which functions are shown. A shorter job has too few samples to be worth
/// another request.
const SHORTEST_SECONDS: f64 = 0.5;
/// The share of its time that a job must spend in its own Python code, or in what that code calls,
/// to count as a Python job.
const PYTHON_FRACTION: f64 = 0.5;

#[derive(Debug, PartialEq)]
struct TopFunction {
    name: String,
    source: String,
    fraction: f64,
}

/// Sums the lines of each of the program's Python functions, and keeps each one's costliest line.
fn python_functions(lines: &[ProgramLine]) -> Vec<TopFunction> {
    let mut functions: Vec<(&ProgramLine, f64)> = Vec::new();
    for line in lines.iter().filter(|line| line.frame.kind == FrameKind::Python) {
        let is_same = |first: &ProgramLine| {
            first.frame.name == line.frame.name && first.frame.file == line.frame.file
        };
        match functions.iter_mut().find(|(first, _)| is_same(first)) {
            Some((_, fraction)) => *fraction += line.fraction,
            None => functions.push((line, line.fraction)),
        }
    }
    let function = |(line, fraction): (&ProgramLine, f64)| TopFunction {
        name: line.frame.name.clone(),
        source: labels::frame_source(&line.frame),
        fraction,
    };
    functions.into_iter().map(function).collect()
}

/// Returns the functions by self time. Time that was not sampled goes under its command's name.
fn innermost_functions(report: &StackReport) -> Vec<TopFunction> {
    let sampled = report.functions.iter().filter(|row| row.name != labels::NOT_SAMPLED);
    let sampled = sampled.map(|row| TopFunction {
        name: row.name.clone(),
        source: labels::function_source(report, row),
        fraction: row.self_fraction,
    });
    let unsampled = labels::unsampled_commands(report).into_iter().map(|(command, fraction)| {
        TopFunction { name: command.into(), source: "too brief to sample".into(), fraction }
    });
    sampled.chain(unsampled).collect()
}

/// Chooses the functions to show. For a Python job, these are its own functions, each including the
/// libraries that it calls, since the innermost functions would all be the libraries'. For any
/// other job, they are the innermost functions.
fn choose(report: &StackReport) -> Vec<TopFunction> {
    let python = python_functions(&report.program_lines);
    let is_python = python.iter().map(|one| one.fraction).sum::<f64>() >= PYTHON_FRACTION;
    let mut functions = if is_python { python } else { innermost_functions(report) };
    functions.retain(|one| one.fraction >= 0.005);
    functions.sort_by(|a, b| b.fraction.total_cmp(&a.fraction));
    functions.truncate(SHOWN);
    functions
}

/// Returns a line for each of the job's top functions. If the functions cannot be fetched, there
/// are no lines, since the summary is still useful without them.
pub async fn describe(client: &Client, job: &JobView) -> Vec<String> {
    let wall_time = job.analysis.as_ref().and_then(|analysis| analysis.wall_time);
    let Some(wall_time) = wall_time.filter(|time| time.total() >= SHORTEST_SECONDS) else {
        return Vec::new();
    };
    let clock = labels::telling_clock(&wall_time);
    let selection = StackSelection { clock, tree: TreeSize::Pruned, ..StackSelection::default() };
    let request = Request::StackReport { job: job.id, selection };
    let Ok(report) = client.request::<Box<StackReport>>(request).await else { return Vec::new() };
    let line = |(place, TopFunction { name, source, fraction }): (usize, TopFunction)| {
        let of = if place == 0 { format!(" of {}", labels::clock(clock)) } else { String::new() };
        let source = if source.is_empty() { source } else { format!(" ({source})") };
        format!("{:.0}%{of} in {name:.120}{source}", 100.0 * fraction)
    };
    choose(&report).into_iter().enumerate().map(line).collect()
}

#[cfg(test)]
mod tests {
    use anthill_protocol::api::stacks::{CallNode, FunctionRow};
    use anthill_protocol::job::stacks::{Activity, CodeKind, Frame};

    use super::*;

    fn frame(name: &str, line: u32) -> Frame {
        let file = Some("/a/etl.py".into());
        let code = CodeKind::Program;
        let kind = FrameKind::Python;
        Frame { name: name.into(), module: None, file, line: Some(line), kind, code }
    }

    fn function(name: &str, self_fraction: f64) -> FunctionRow {
        FunctionRow {
            name: name.into(),
            module: Some("libblas.so".into()),
            file: None,
            line: None,
            kind: FrameKind::Native,
            code: CodeKind::Maths,
            self_fraction,
            total_fraction: self_fraction,
            self_seconds: self_fraction,
            total_seconds: self_fraction,
        }
    }

    fn chosen(report: &StackReport) -> Vec<String> {
        let shown = |one: TopFunction| format!("{} {} {}", one.name, one.source, one.fraction);
        choose(report).into_iter().map(shown).collect()
    }

    #[test]
    fn a_python_job_names_its_own_functions_and_a_brief_command_stands_for_its_functions() {
        let line = |name, number, fraction| ProgramLine {
            frame: frame(name, number),
            seconds: fraction,
            fraction,
            callee: None,
        };
        let node = |parent, frame| CallNode {
            parent,
            frame,
            self_seconds: 0.0,
            total_seconds: 0.25,
            activity: Activity::Computing,
        };
        let mut report = StackReport {
            total_seconds: 1.0,
            functions: vec![function("dgemm", 0.75), function(labels::NOT_SAMPLED, 0.25)],
            program_lines: vec![
                line("load", 3, 0.25),
                line("fit", 9, 0.1875),
                line("fit", 8, 0.125),
            ],
            ..StackReport::default()
        };
        report.tree.frames = vec![frame("cc1", 0), frame(labels::NOT_SAMPLED, 0)];
        report.tree.nodes = vec![node(None, 0), node(Some(0), 1)];
        assert_eq!(chosen(&report), ["fit etl.py:9 0.3125", "load etl.py:3 0.25"]);
        report.program_lines.pop();
        assert_eq!(chosen(&report), ["dgemm libblas.so 0.75", "cc1 too brief to sample 0.25"]);
    }
}
