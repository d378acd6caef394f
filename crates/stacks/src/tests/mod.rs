//! Tests that record made-up runs, and read them back through the encoding.

mod bounds;
mod cpu_use;
mod encoding;
mod report;
mod scale;
mod snapshots;
mod wall_time;

use anthill_protocol::api::stacks::{Clock, FunctionRow, StackReport, StackSelection};
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::stacks::{Activity, CodeKind, Frame, FrameKind};
use jiff::Timestamp;

use crate::{FrameId, Recorder, Sample, StackProfile, ThreadId, ThreadKey};

fn at(second: f64) -> Timestamp {
    Timestamp::from_microsecond(1_800_000_000_000_000 + (second * 1e6).round() as i64).unwrap()
}

/// Parses `[MODULE!]NAME[:LINE]`. A name that starts with `MPI_` is MPI's code. Any other frame
/// without a module is the program's.
fn frame(text: &str) -> Frame {
    let (module, text) = text.split_once('!').unwrap_or(("a.out", text));
    let (name, line) = text.split_once(':').unwrap_or((text, ""));
    let code = match module {
        _ if name.starts_with("MPI_") => CodeKind::Mpi,
        "a.out" => CodeKind::Program,
        _ => CodeKind::Library,
    };
    let line = line.parse().ok();
    let file = line.map(|_| "main.c".into());
    Frame {
        name: name.into(),
        module: Some(module.into()),
        file,
        line,
        kind: FrameKind::Native,
        code,
    }
}

fn key(rank: Option<u32>, command: &str, thread: u32) -> ThreadKey {
    let step = rank.map(|_| "0".into());
    ThreadKey { rank, step, command: command.into(), thread, name: command.into() }
}

/// One node's run.
struct Run {
    recorder: Recorder,
    now: f64,
    marks: Vec<TimelineEvent>,
}

impl Run {
    fn new() -> Self {
        Self::on("n1", 1)
    }

    fn on(node: &str, job_nodes: usize) -> Self {
        let recorder = Recorder::new(node.parse().unwrap(), at(0.0), job_nodes);
        Self { recorder, now: 0.0, marks: Vec::new() }
    }

    fn thread(&mut self, rank: Option<u32>, command: &str, thread: u32) -> ThreadId {
        self.recorder.thread(key(rank, command, thread))
    }

    /// Numbers the frames of a stack that is written as `main;solve:41`.
    fn stack(&mut self, text: &str) -> Vec<FrameId> {
        let command = Frame { kind: FrameKind::Command, ..frame("job") };
        let frames = [command].into_iter().chain(text.split(';').map(frame));
        frames.map(|frame| self.recorder.frame(frame)).collect()
    }

    fn add(&mut self, thread: ThreadId, stack: &str, activity: Activity, seconds: f64) {
        let stack = self.stack(stack);
        self.recorder.add(sample(thread, &stack, activity, seconds));
    }

    fn add_wait(&mut self, thread: ThreadId, stack: &str, path: &str, seconds: f64) {
        let stack = self.stack(stack);
        let sample = sample(thread, &stack, Activity::Storage, seconds);
        self.recorder.add(Sample { file: Some(path), ..sample });
    }

    fn advance(&mut self, seconds: f64) {
        self.now += seconds;
        self.recorder.end_interval(at(self.now), false);
    }

    /// Calls `second` `count` times, each time in a new interval of one second.
    fn repeat(&mut self, count: usize, mut second: impl FnMut(&mut Self)) {
        for _ in 0..count {
            second(self);
            self.advance(1.0);
        }
    }

    fn mark(&mut self, label: &str) {
        let at = at(self.now);
        self.recorder.end_interval(at, true);
        let kind = TimelineEventKind::Mark;
        self.marks.push(TimelineEvent { kind, label: label.into(), at, until: None });
    }

    fn profile(&mut self) -> StackProfile {
        StackProfile::decode_node(&self.recorder.encode(&[], &[])).unwrap()
    }

    fn report(&mut self, selection: StackSelection) -> StackReport {
        self.profile().report(&selection, &self.marks)
    }
}

fn sample(thread: ThreadId, stack: &[FrameId], activity: Activity, seconds: f64) -> Sample<'_> {
    let is_on_cpu = matches!(activity, Activity::Computing | Activity::Mpi);
    Sample { thread, stack, activity, is_on_cpu, file: None, seconds }
}

fn cpu() -> StackSelection {
    StackSelection::default()
}

fn wall() -> StackSelection {
    StackSelection { clock: Clock::Wall, ..cpu() }
}

#[track_caller]
fn function<'a>(report: &'a StackReport, name: &str) -> &'a FunctionRow {
    report.functions.iter().find(|row| row.name == name).expect(name)
}

#[track_caller]
fn assert_near(found: f64, expected: f64, margin: f64) {
    assert!((found - expected).abs() <= margin, "{found} is not within {margin} of {expected}");
}

/// Allows for rounding to microseconds.
#[track_caller]
fn assert_same(found: f64, expected: f64) {
    assert_near(found, expected, 1e-4 + expected * 1e-5);
}
