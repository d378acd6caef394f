//! Follows one process's descriptors, and turns each interval's observations into I/O by file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_protocol::job::stacks::Activity;
use anthill_stacks::FileIo;
use rustc_hash::FxHashMap;

use super::attribution::{Evidence, OtherTraffic, Share, share_out};
use super::brief::BriefFiles;
use super::counters::{Counters, Meter, READ, WRITE};
use super::open_file::OpenFile;
use super::streams::StandardStreams;
use super::target::Target;
use crate::process::descriptor::DescriptorInfo;
use crate::process::tree;

/// The most descriptors of one process that are remembered.
const MAX_DESCRIPTORS: usize = 1024;
/// How many descriptors a scan examines. The next scan continues with the rest.
const DESCRIPTORS_PER_SCAN: usize = 48;
/// How many of the files in use a tick examines.
const FILES_PER_TICK: usize = 4;
/// The most threads whose counters are remembered.
const MAX_THREADS: usize = 1024;
/// How many scans a process stays active for after its last I/O. An active process is also examined
/// at each tick between scans, so that a brief checkpoint is seen.
const ACTIVE_SCANS: u32 = 60;
/// A process without I/O is checked for a newly opened file once in this many scans.
const IDLE_SCANS_PER_PROBE: u32 = 3;
/// The fraction of the time that ticks may spend on one process. Unused time is saved for later, up
/// to [`MAX_SAVED_SECONDS`].
const TICK_BUDGET: f64 = 0.0006;
const MAX_SAVED_SECONDS: f64 = 0.008;
/// The most time that one tick is charged against the budget. A tick that took longer was probably
/// waiting for a CPU.
const MAX_TICK_COST: Duration = Duration::from_micros(400);
/// The most that Linux transfers in one call.
const MAX_CALL_BYTES: u64 = 1 << 31;

pub(super) struct ProcessFiles {
    pid: i32,
    meter: Meter,
    open: BTreeMap<i32, OpenFile>,
    /// The files that were closed in this interval.
    closed: Vec<OpenFile>,
    /// The descriptors that the current pass over all of them has yet to reach.
    unvisited: Option<Box<dyn Iterator<Item = i32> + Send>>,
    has_seen_all: bool,
    brief: BriefFiles,
    other: [OtherTraffic; 2],
    /// Each thread's counters when it was last seen reading or writing.
    threads: FxHashMap<i32, Counters>,
    ticks: u64,
    active_scans: u32,
    idle_scans: u32,
    /// Whether a file has been seen to be opened since the last scan.
    is_opening: bool,
    saved_seconds: f64,
    ticked_at: Instant,
    /// What each epoll descriptor waits for, and until when that is assumed to hold.
    pub(super) epolls: Vec<(i32, Activity, Instant)>,
}

impl ProcessFiles {
    pub(super) fn new(pid: i32) -> Self {
        Self {
            pid,
            meter: Meter::new(pid),
            open: BTreeMap::new(),
            closed: Vec::new(),
            unvisited: None,
            has_seen_all: false,
            brief: BriefFiles::default(),
            other: Default::default(),
            threads: FxHashMap::default(),
            ticks: 0,
            active_scans: 1,
            idle_scans: 0,
            is_opening: false,
            saved_seconds: MAX_SAVED_SECONDS,
            ticked_at: Instant::now(),
            epolls: Vec::new(),
        }
    }

    pub(super) fn is_active(&self) -> bool {
        self.active_scans > 0
    }

    /// Marks the process as opening files, so that ticks look for them even though opens move no
    /// I/O counter.
    pub(super) fn wake(&mut self) {
        self.is_opening = true;
        self.active_scans = self.active_scans.max(2);
    }

    /// What a descriptor that has just been closed most likely referred to.
    pub(super) fn last_target(&self, number: i32) -> Option<Target> {
        if self.brief.is_ongoing() && self.brief.numbers().contains(&number) {
            return self.brief.name().map(Target::File);
        }
        self.open.get(&number).map(OpenFile::current_target)
    }

    pub(super) fn may_be_named_pipe(&self, number: i32) -> bool {
        self.open.get(&number).is_some_and(|file| file.is_file() && file.position() == 0)
    }

    pub(super) fn mark_named_pipe(&mut self, number: i32) {
        self.open.entry(number).and_modify(|file| file.is_named_pipe = true);
    }

    /// Reads the state of one descriptor, and returns what it refers to.
    pub(super) fn look(&mut self, number: i32) -> Option<Target> {
        let pid = self.pid;
        let target = Target::of_descriptor(pid, number);
        let known = self.open.get_mut(&number);
        if let Some(file) = known.filter(|file| Some(&file.target) == target.as_ref()) {
            file.note_still_open(self.meter.calls());
            if file.is_file() || file.info.is_none() {
                DescriptorInfo::read(pid, number).into_iter().for_each(|info| file.update(info));
            }
            return Some(file.current_target());
        }
        self.close(number);
        let target = target?;
        let info = DescriptorInfo::read(pid, number);
        let counters = matches!(target, Target::File(_)).then(|| self.meter.peek()).flatten();
        let file = OpenFile::new(number, target.clone(), info, counters.map_or(0, Counters::calls));
        if file.is_file() && !file.is_standard {
            self.brief.note_open();
            self.wake();
        }
        if self.open.len() >= MAX_DESCRIPTORS {
            let idlest = self.open.iter().max_by_key(|(_, file)| file.idle_intervals);
            let idlest = idlest.map(|(&number, _)| number)?;
            self.open.remove(&idlest);
            self.has_seen_all = false;
        }
        self.open.insert(number, file);
        Some(target)
    }

    fn close(&mut self, number: i32) {
        let Some(mut file) = self.open.remove(&number) else { return };
        file.is_closed = true;
        if let Target::File(path) = file.current_target()
            && file.was_brief()
            && !file.is_standard
        {
            self.brief.note_file(number, path, file.info);
        }
        if self.closed.len() < MAX_DESCRIPTORS {
            self.closed.push(file);
        }
    }

    /// Notes that a thread is reading or writing `bytes` on a descriptor that was just looked at.
    pub(super) fn note_call(&mut self, tid: i32, number: i32, direction: usize, bytes: u64) {
        let bytes = bytes.min(MAX_CALL_BYTES);
        let Some(file) = self.open.get_mut(&number) else { return };
        if file.is_file() {
            file.note_call(direction, bytes);
            self.active_scans = ACTIVE_SCANS;
            return;
        }
        // A thread may wait in one call on a pipe for hours, so seeing the call proves no traffic.
        // Use the thread's own counters to tell how much it moved.
        let Some(now) = Counters::of_thread(self.pid, tid) else { return };
        if self.threads.len() >= MAX_THREADS {
            self.threads.clear();
        }
        let moved = now.since(self.threads.insert(tid, now).unwrap_or_default()).0[direction];
        self.other[direction].seen_bytes += moved.bytes.min(moved.calls.saturating_mul(bytes));
    }

    pub(super) fn tick(&mut self) {
        let start = Instant::now();
        let earned = (start - std::mem::replace(&mut self.ticked_at, start)).as_secs_f64();
        self.saved_seconds = (self.saved_seconds + earned * TICK_BUDGET).min(MAX_SAVED_SECONDS);
        if self.saved_seconds >= 0.0 {
            self.observe();
            self.saved_seconds -= start.elapsed().min(MAX_TICK_COST).as_secs_f64();
        }
    }

    /// Does the work of a tick.
    pub(super) fn observe(&mut self) {
        let traffic = self.meter.update();
        if traffic.calls() > 0 || self.is_opening || self.brief.is_ongoing() {
            if self.ticks == 0 {
                self.visit_descriptors();
            }
            self.ticks += 1;
            self.look_at_files_in_use();
            self.look_for_new_files();
            if self.brief.is_ongoing() {
                self.brief.burst(self.pid, &self.meter);
            }
            self.brief.end_tick(traffic.plus(self.meter.update()));
        }
    }

    fn look_at_files_in_use(&mut self) {
        let in_use = self.open.iter().filter(|(_, file)| file.is_file() && file.idle_intervals < 2);
        let numbers = Vec::from_iter(in_use.map(|(&number, _)| number));
        let first = self.ticks as usize * FILES_PER_TICK % numbers.len().max(1);
        for &number in numbers.iter().cycle().skip(first).take(numbers.len().min(FILES_PER_TICK)) {
            self.look(number);
        }
    }

    fn lowest_free_number(&self) -> i32 {
        let gap = (0..).zip(self.open.keys()).find(|&(expected, &found)| expected != found);
        gap.map_or(self.open.len() as i32, |(expected, _)| expected)
    }

    /// Looks at the lowest free numbers, since those are the ones that new files get. A file may be
    /// open for only a small part of the time, so a free number is tried more than once.
    fn look_for_new_files(&mut self) {
        let mut misses = 0;
        for _ in 0..2 * FILES_PER_TICK {
            misses += usize::from(self.look(self.lowest_free_number()).is_none());
            if misses == FILES_PER_TICK {
                break;
            }
        }
    }

    /// Continues the pass over all descriptors.
    fn visit_descriptors(&mut self) {
        let pid = self.pid;
        let mut rest = self.unvisited.take().unwrap_or_else(|| Box::new(tree::descriptors(pid)));
        let mut numbers = Vec::from_iter(rest.by_ref().take(DESCRIPTORS_PER_SCAN));
        let is_last = numbers.len() < DESCRIPTORS_PER_SCAN;
        // Also look at the known descriptors in this range. The listing is in order, so any of them
        // that it skipped have been closed.
        let first = numbers.first().copied().filter(|_| self.open.len() > numbers.len() * 2);
        let last = numbers.last().copied().filter(|_| !is_last).unwrap_or(i32::MAX);
        let known = self.open.range(first.unwrap_or(0).min(last)..=last).map(|(&number, _)| number);
        numbers.extend(known.take(2 * DESCRIPTORS_PER_SCAN));
        numbers.sort_unstable();
        numbers.dedup();
        for number in numbers {
            self.look(number);
        }
        self.has_seen_all |= is_last && self.open.len() < MAX_DESCRIPTORS;
        self.unvisited = (!is_last).then_some(rest);
    }

    pub(super) fn scan(
        &mut self,
        elapsed: Duration,
        streams: &mut StandardStreams,
    ) -> Vec<(Arc<str>, FileIo)> {
        let traffic = self.meter.update();
        let is_opening = std::mem::take(&mut self.is_opening) || self.brief.is_ongoing();
        if !self.meter.has_traffic() && !is_opening && self.closed.is_empty() {
            self.active_scans = self.active_scans.saturating_sub(1);
            self.idle_scans += 1;
            // Look for a new file now and then, since a file that is neither read nor written moves
            // no counter.
            if self.has_seen_all && self.idle_scans.is_multiple_of(IDLE_SCANS_PER_PROBE) {
                self.look(self.lowest_free_number());
            }
            return Vec::new();
        }
        self.active_scans = ACTIVE_SCANS;
        self.visit_descriptors();
        self.brief.end_tick(traffic.plus(self.meter.update()));
        let report = self.report(elapsed, streams);
        self.closed.clear();
        self.other = Default::default();
        self.open.values_mut().for_each(OpenFile::end_interval);
        self.brief.end_interval();
        report
    }

    fn report(
        &mut self,
        elapsed: Duration,
        streams: &mut StandardStreams,
    ) -> Vec<(Arc<str>, FileIo)> {
        let (total, has_reaped) = self.meter.end_interval();
        let all = || self.open.values().chain(&self.closed);
        let files = Vec::from_iter(all().filter(|file| file.is_file()));
        let [read, written] = [READ, WRITE].map(|way| {
            let carries = |file: &OpenFile| {
                file.current_target().carries_other_traffic()[way]
                    && (file.allows(way) || file.info.is_none())
            };
            // Assume that there was other traffic if a child was reaped, since a pipe to it may
            // have come and gone unseen.
            let is_possible = has_reaped || !self.has_seen_all || all().any(carries);
            let other = OtherTraffic { is_possible, ..self.other[way] };
            let mut evidence = Vec::from_iter(files.iter().map(|file| file.evidence(way, total)));
            streams.limit(&files, &mut evidence);
            evidence.push(self.brief.evidence(way, elapsed));
            if has_reaped {
                evidence.iter_mut().for_each(|it| *it = Evidence { is_still: false, ..*it });
            }
            let shares = share_out(total.0[way], other, &evidence);
            streams.charge(&files, &shares);
            shares
        });
        let mut report = Vec::new();
        for (index, file) in files.iter().enumerate() {
            let Target::File(path) = &file.target else { continue };
            let opens = f64::from(file.is_new && !file.is_standard);
            let mut io = file_io([read[index], written[index]], opens);
            // A file that was seen only once may have been opened many times, so its figures are an
            // estimate.
            io.is_estimate |= file.is_direction_guessed(total) || file.was_brief();
            report.push((path.clone(), io));
        }
        let shares = [read[files.len()], written[files.len()]];
        let seen = self.closed.iter().filter(|file| file.is_file() && file.was_brief()).count();
        let unseen = (self.brief.opens(shares, elapsed) - seen as f64).max(0.0);
        let io = FileIo { is_estimate: true, ..file_io(shares, unseen) };
        report.extend(self.brief.name().map(|name| (name, io)));
        report.retain(|(_, io)| io.reads + io.writes + io.opens > 0.0);
        report
    }
}

/// Combines a file's shares of the reads and writes. A direction with no bytes is reported as
/// unknown and not as zero, since I/O through `mmap` is never seen.
fn file_io([read, written]: [Share; 2], opens: f64) -> FileIo {
    FileIo {
        read_bytes: (read.bytes > 0).then_some(read.bytes),
        written_bytes: (written.bytes > 0).then_some(written.bytes),
        reads: read.calls,
        writes: written.calls,
        opens,
        is_estimate: read.is_estimate || written.is_estimate,
    }
}
