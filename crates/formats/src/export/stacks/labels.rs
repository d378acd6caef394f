//! The wording of a profile's figures, which the pages and the commands share.

use anthill_protocol::api::stacks::{
    Clock, FileRow, FunctionRow, PhaseRow, ProgramLine, Snapshot, StackGroup, StackReport,
    ThreadRow,
};
use anthill_protocol::job::stacks::{Activity, Frame, FrameKind, SnapshotTrigger, WallTime};
use anthill_protocol::units::{format_count, format_duration, format_ranges, format_size};

/// The frame that stands for CPU time which no sample covers.
pub const NOT_SAMPLED: &str = "[not sampled]";
const NO_SYMBOL: &str = "no symbol";
/// The smallest share of the time for which a line, a file's wait or an activity is listed.
const LEAST_FRACTION: f64 = 0.005;

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Says where a function is: `solve.c:41`, `apply.py:1351 in pandas`, or without debug information,
/// its library.
pub fn source(module: &Option<String>, file: &Option<String>, line: Option<u32>) -> String {
    let Some(file) = file.as_deref().map(file_name) else {
        return module.clone().unwrap_or_default();
    };
    let line = line.map(|line| format!(":{line}")).unwrap_or_default();
    let is_package = |module: &&str| file.ends_with(".py") && !file.starts_with(module);
    let package = module.as_deref().filter(is_package).map(|package| format!(" in {package}"));
    format!("{file}{line}{}", package.unwrap_or_default())
}

/// Returns whether a name is a file and an offset, which stand for a missing symbol.
fn is_offset(name: &str) -> bool {
    name.contains("+0x")
}

pub fn frame_source(frame: &Frame) -> String {
    if is_offset(&frame.name) {
        NO_SYMBOL.into()
    } else {
        source(&frame.module, &frame.file, frame.line)
    }
}

/// Says where a function is. For the row of time that was not sampled, names the commands that used
/// that time.
pub fn function_source(report: &StackReport, row: &FunctionRow) -> String {
    if is_offset(&row.name) {
        return NO_SYMBOL.into();
    }
    if row.name != NOT_SAMPLED {
        return source(&row.module, &row.file, row.line);
    }
    let commands = unsampled_commands(report).into_iter().take(3);
    commands.map(|(command, _)| command).collect::<Vec<_>>().join(", ")
}

/// Returns the commands that have time which was not sampled, each with that time's share of the
/// report, largest first. The report needs a call tree.
pub fn unsampled_commands(report: &StackReport) -> Vec<(&str, f64)> {
    let tree = &report.tree;
    let name = |frame: u32| tree.frames[frame as usize].name.as_str();
    let unsampled = tree.nodes.iter().filter(|node| name(node.frame) == NOT_SAMPLED);
    let mut commands: Vec<(&str, f64)> = unsampled
        .filter_map(|node| {
            let command = tree.nodes.get(node.parent? as usize)?;
            Some((name(command.frame), node.total_seconds / report.total_seconds))
        })
        .collect();
    commands.sort_by(|a, b| b.1.total_cmp(&a.1));
    commands
}

/// Returns the program's costliest lines, or nothing if they would only repeat the list of
/// functions. The lines are worth showing if at least a tenth of the time is in lines of Python, or
/// in lines that call a library.
pub fn telling_lines(report: &StackReport) -> Vec<&ProgramLine> {
    let is_placed =
        |frame: &Frame| frame.line.is_some() || !(frame.name == "main" || is_offset(&frame.name));
    let lines = report.program_lines.iter();
    let lines: Vec<_> =
        lines.filter(|line| line.fraction >= LEAST_FRACTION && is_placed(&line.frame)).collect();
    let telling =
        lines.iter().filter(|line| line.callee.is_some() || line.frame.kind == FrameKind::Python);
    if telling.map(|line| line.fraction).sum::<f64>() >= 0.1 { lines } else { Vec::new() }
}

/// Returns the files that the job waited for, moved a mebibyte through, or opened a hundred times.
pub fn notable_files(files: &[FileRow]) -> Vec<&FileRow> {
    let is_notable = |file: &&FileRow| {
        file.wait_fraction >= LEAST_FRACTION
            || file.read_bytes.max(file.written_bytes) >= Some(1 << 20)
            || file.opens >= 100.0
    };
    files.iter().filter(is_notable).collect()
}

/// Returns the folders that are worth showing, which are none unless one of them sums several files.
pub fn notable_folders(folders: &[FileRow]) -> Vec<&FileRow> {
    let folders = notable_files(folders);
    if folders.iter().any(|folder| folder.file_count > 1) { folders } else { Vec::new() }
}

/// Formats a share with one decimal, such as `12.5%`.
pub fn share(fraction: f64) -> String {
    format!("{:.1}%", 100.0 * fraction)
}

pub fn clock(clock: Clock) -> &'static str {
    match clock {
        Clock::Cpu => "CPU time",
        Clock::Wall => "wall time",
    }
}

/// Returns the clock that best describes a job: wall time if it mostly waited, and otherwise CPU
/// time.
pub fn telling_clock(time: &WallTime) -> Clock {
    let active = time.computing_seconds + time.mpi_seconds;
    let elsewhere = time.cpu_wait_seconds + time.suspended_seconds;
    if 2.0 * active < time.total() - elsewhere { Clock::Wall } else { Clock::Cpu }
}

/// Returns the activities that took a noticeable share of the time, largest first.
pub fn activity_shares(time: &WallTime) -> Vec<(Activity, f64)> {
    let shares = Activity::ALL.map(|activity| (activity, time[activity] / time.total()));
    let mut shares: Vec<_> =
        shares.into_iter().filter(|(_, share)| *share >= LEAST_FRACTION).collect();
    shares.sort_by(|a, b| b.1.total_cmp(&a.1));
    shares
}

/// Describes the `most` largest activities, such as `66% computing, 34% MPI`.
pub fn activities(time: &WallTime, most: usize) -> String {
    let shares = activity_shares(time).into_iter().take(most);
    let parts =
        shares.map(|(activity, share)| format!("{:.0}% {}", 100.0 * share, activity.label()));
    parts.collect::<Vec<_>>().join(", ")
}

fn estimate_mark(file: &FileRow) -> &'static str {
    if file.is_estimate { "~" } else { "" }
}

fn transfer(file: &FileRow, bytes: Option<u64>, mean_bytes: Option<f64>) -> Option<String> {
    let mark = estimate_mark(file);
    let all = bytes.map(|bytes| format!("{mark}{}", format_size(bytes)));
    let each =
        mean_bytes.map(|mean| format!("{mark}{} at a time", format_size(mean.round() as u64)));
    all.into_iter().chain(each).reduce(|all, each| format!("{all}, {each}"))
}

/// Describes the reads of a file, such as `12 MiB, 4 KiB at a time`. An estimate begins with `~`.
pub fn reads(file: &FileRow) -> Option<String> {
    transfer(file, file.read_bytes, file.mean_read_bytes)
}

pub fn writes(file: &FileRow) -> Option<String> {
    transfer(file, file.written_bytes, file.mean_write_bytes)
}

/// Describes how often a file was opened, with the rate if that is at least once a second.
pub fn opens(file: &FileRow) -> Option<String> {
    let count = format!("{}{:.0}", estimate_mark(file), file.opens);
    if file.opens_per_second >= 1.0 {
        return Some(format!(
            "{count}, {}{:.0} a second",
            estimate_mark(file),
            file.opens_per_second
        ));
    }
    (file.opens >= 0.5).then_some(count)
}

/// Returns the working threads, apart from those of commands that ran for only a moment.
pub fn notable_threads(report: &StackReport) -> impl Iterator<Item = &ThreadRow> {
    let least = 0.02 * report.wall_time.total();
    report.threads.iter().filter(move |row| {
        let time = row.totals.wall_time;
        let is_launcher = time.processes_seconds > 0.95 * time.total();
        row.is_working && !is_launcher && time.total() >= least
    })
}

pub fn phase(row: &PhaseRow) -> String {
    row.label.clone().unwrap_or_else(|| "before the first mark".into())
}

pub fn thread(row: &ThreadRow) -> String {
    let name = if row.name == row.command { String::new() } else { format!(" ({})", row.name) };
    match row.thread {
        Some(thread) => format!("{}, thread {thread}{name}", row.command),
        None => format!("{}, other threads", row.command),
    }
}

/// Names the threads of a group, such as `Ranks 0-3,7 of solver, thread 1`.
pub fn group_members(group: &StackGroup) -> String {
    let command = &group.command;
    let processes = match group.ranks[..] {
        [] if group.thread_count > group.threads.len() => {
            format!("{command} ({})", format_count(group.thread_count as u64, "thread"))
        }
        [] => command.clone(),
        [rank] if group.thread_count > group.threads.len() => {
            format!(
                "Rank {rank} of {command} ({})",
                format_count(group.thread_count as u64, "thread")
            )
        }
        [rank] => format!("Rank {rank} of {command}"),
        _ => format!("Ranks {} of {command}", format_ranges(&group.ranks)),
    };
    match group.threads[..] {
        [] | [0] => processes,
        [thread] => format!("{processes}, thread {thread}"),
        _ => format!("{processes}, threads {}", format_ranges(&group.threads)),
    }
}

/// Says what a group was doing, such as `in MPI for 12s`.
pub fn group_state(group: &StackGroup) -> String {
    let doing = match group.activity {
        Activity::Mpi => "in MPI",
        Activity::Storage => "waiting for storage",
        Activity::Network => "waiting for the network",
        Activity::Sleep => "asleep",
        activity => activity.label(),
    };
    if group.waited_seconds < 1.0 {
        return doing.into();
    }
    format!("{doing} for {}", format_duration(group.waited_seconds))
}

pub fn snapshot_title(snapshot: &Snapshot) -> String {
    let stalled = snapshot.at.duration_since(snapshot.progressed_at).as_secs_f64();
    match snapshot.trigger {
        SnapshotTrigger::Request => "Where the job is".into(),
        SnapshotTrigger::Timeout => "Where the job was at its time limit".into(),
        SnapshotTrigger::Stall => {
            format!("Where the job was after {} without progress", format_duration(stalled))
        }
    }
}
