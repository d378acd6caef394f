//! What has been seen of one descriptor, from its opening to its closing.

use nix::libc;

use super::attribution::{Evidence, TYPICAL_CALL_BYTES};
use super::counters::{Counters, READ, WRITE};
use super::target::Target;
use crate::process::descriptor::DescriptorInfo;

/// The factor by which a file's count of observed calls is multiplied at the end of each interval.
const FADE: f64 = 0.7;
/// A small file is read or written in at most this many calls.
const MAX_BRIEF_CALLS: u64 = 3;

pub(super) struct OpenFile {
    pub(super) target: Target,
    pub(super) is_named_pipe: bool,
    /// `None` if the descriptor was closed before this could be read.
    pub(super) info: Option<DescriptorInfo>,
    pub(super) is_standard: bool,
    pub(super) is_closed: bool,
    /// Whether the file has stayed open while the process made several calls. Time would not do as
    /// the measure, since a process that loses its CPU keeps even the briefest file open.
    has_lasted: bool,
    /// The process's count of calls when the file was found.
    found_at_calls: u64,
    /// Whether the file was found in this interval.
    pub(super) is_new: bool,
    /// The number of intervals since the file last showed a sign of use.
    pub(super) idle_intervals: u32,
    advance: u64,
    has_jumped: bool,
    latest_step: u64,
    steps: u32,
    /// The greatest common divisor of the position's steps. If all calls have the same size, this
    /// reveals that size.
    step_divisor: u64,
    /// For each direction, a fading count of the calls that were seen, and their mean size.
    seen_calls: [(f64, f64); 2],
}

impl OpenFile {
    pub(super) fn new(
        number: i32,
        target: Target,
        info: Option<DescriptorInfo>,
        calls: u64,
    ) -> Self {
        let position = info.map_or(0, |info| info.position);
        let is_standard = number <= libc::STDERR_FILENO;
        // Ignore the initial position of a file that is appended to, since its first write moves
        // the position past all older data.
        let appends = !is_standard && info.is_some_and(|info| info.flags & libc::O_APPEND != 0);
        Self {
            target,
            is_named_pipe: false,
            info,
            is_standard,
            is_closed: false,
            has_lasted: false,
            found_at_calls: calls,
            is_new: true,
            idle_intervals: 0,
            advance: if appends { 0 } else { position },
            has_jumped: appends && position > 0,
            latest_step: 0,
            steps: 0,
            step_divisor: 0,
            seen_calls: [(0.0, 0.0); 2],
        }
    }

    pub(super) fn current_target(&self) -> Target {
        if self.is_named_pipe { Target::Pipe } else { self.target.clone() }
    }

    pub(super) fn is_file(&self) -> bool {
        matches!(self.target, Target::File(_)) && !self.is_named_pipe
    }

    /// Notes that the file is still open, now that the process has made `calls` in all.
    pub(super) fn note_still_open(&mut self, calls: u64) {
        self.has_lasted |= calls > self.found_at_calls + MAX_BRIEF_CALLS;
    }

    pub(super) fn was_brief(&self) -> bool {
        self.is_closed && !self.has_lasted
    }

    pub(super) fn position(&self) -> u64 {
        self.info.map_or(0, |info| info.position)
    }

    pub(super) fn allows(&self, direction: usize) -> bool {
        self.info.is_some_and(|info| info.directions()[direction])
    }

    pub(super) fn update(&mut self, info: DescriptorInfo) {
        let before = self.position();
        self.info = Some(info);
        if info.position == before {
            return;
        }
        self.idle_intervals = 0;
        if info.position < before || (before == 0 && info.flags & libc::O_APPEND != 0) {
            self.has_jumped = true;
            return;
        }
        self.latest_step = info.position - before;
        self.advance = self.advance.saturating_add(self.latest_step);
        self.steps = self.steps.saturating_add(1);
        self.step_divisor = greatest_common_divisor(self.step_divisor, self.latest_step);
    }

    pub(super) fn note_call(&mut self, direction: usize, bytes: u64) {
        let (count, mean_bytes) = &mut self.seen_calls[direction];
        *count += 1.0;
        *mean_bytes += (bytes as f64 - *mean_bytes) / *count;
        self.idle_intervals = 0;
    }

    /// The fraction of the position's movement that is due to one direction, since reads and writes
    /// move the same position. The estimate uses the calls that were seen on this file, or else the
    /// process's total traffic.
    fn fraction(&self, direction: usize, total: Counters) -> f64 {
        if !(self.allows(READ) && self.allows(WRITE)) {
            return 1.0;
        }
        let seen = self.seen_calls.map(|(count, mean_bytes)| count * mean_bytes);
        let all = total.0.map(|traffic| traffic.bytes as f64);
        // If the process's traffic in one direction is under a tenth of this file's movement,
        // assume that it went to other files.
        let large = all.map(|bytes| if bytes < self.advance as f64 / 10.0 { 0.0 } else { bytes });
        let sizes = [seen, large, all].into_iter().find(|[read, written]| read + written > 0.0);
        sizes.map_or(0.0, |sizes| sizes[direction] / (sizes[READ] + sizes[WRITE]))
    }

    /// Whether [`Self::evidence`] had to guess how much of the movement was reading.
    pub(super) fn is_direction_guessed(&self, total: Counters) -> bool {
        self.advance > 0 && self.fraction(READ, total).fract() != 0.0
    }

    pub(super) fn evidence(&self, direction: usize, total: Counters) -> Evidence {
        if !self.allows(direction) {
            return Evidence::default();
        }
        let fraction = self.fraction(direction, total);
        let calls = total.0[direction].calls;
        let (seen_count, seen_bytes) = self.seen_calls[direction];
        let is_regular = self.steps >= 3 && self.step_divisor >= 64;
        let call_bytes = (seen_count > 0.0).then_some(seen_bytes as u64);
        let call_bytes = call_bytes.or(is_regular.then_some(self.step_divisor));
        let mut evidence = Evidence {
            advance: (self.advance as f64 * fraction) as u64,
            is_shared: self.is_standard,
            call_bytes,
            is_still: !self.is_standard && self.steps == 0 && self.advance == 0,
            ..Evidence::default()
        };
        // A file that was open only briefly is probably one of many such files, most of which were
        // never seen. So it gets no share of the bytes that its own position does not show.
        if !self.has_lasted {
            return Evidence { is_still: false, ..evidence };
        }
        let has_seeks = self.has_jumped && !self.is_standard && fraction > 0.0;
        if has_seeks || (seen_count > 0.0 && self.advance == 0) {
            evidence.weight = seen_count + f64::from(has_seeks);
            evidence.plausible_bytes =
                calls.saturating_mul(call_bytes.unwrap_or(TYPICAL_CALL_BYTES));
        } else if self.is_closed && evidence.advance > 0 {
            // The position probably kept moving between the last look and the close, so allow for
            // one more step.
            evidence.weight = 1.0;
            evidence.plausible_bytes = self.latest_step;
        }
        evidence
    }

    pub(super) fn end_interval(&mut self) {
        self.is_new = false;
        self.advance = 0;
        self.has_jumped = false;
        self.idle_intervals = self.idle_intervals.saturating_add(1);
        for (count, _) in &mut self.seen_calls {
            *count = if *count < 0.01 { 0.0 } else { *count * FADE };
        }
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
