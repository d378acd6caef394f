//! Estimates the use of files that are open too briefly to be followed one by one.
//!
//! The kernel does not count opens, and inotify cannot say which process made one. But each new
//! file gets the process's lowest free descriptor, so watching that one number shows them all. A
//! *burst* polls the descriptor for a moment, and measures the opens per read or write. The
//! process's count of reads and writes then scales this up to the whole interval.
//!
//! A burst sees nothing if it runs on the process's own CPU. In that case, the positions seen in
//! the files give their typical size, and the bytes transferred give their number.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attribution::{Evidence, Share};
use super::counters::{Counters, Meter, READ, WRITE};
use crate::process::descriptor::{self, DescriptorInfo};

const BURST: Duration = Duration::from_micros(100);
/// How many sightings are remembered. A sighting is one file that was seen open briefly.
const MAX_SIGHTINGS: usize = 32;
/// The fewest sightings, or opens seen in bursts, from which the number of unseen files is
/// estimated.
const MIN_SIGHTINGS: usize = 3;
/// The factor by which the bursts' results fade with each interval.
const FADE: f64 = 0.85;

/// The sums over recent bursts.
#[derive(Default)]
struct Bursts {
    opens: f64,
    calls: f64,
    seconds: f64,
}

#[derive(Default)]
pub(super) struct BriefFiles {
    /// The latest files, each with its descriptor's number.
    sightings: VecDeque<(i32, Arc<str>)>,
    infos: VecDeque<DescriptorInfo>,
    /// The number of ticks since a file was last seen to be opened.
    quiet_ticks: usize,
    /// The process's I/O in this interval, while files were being opened.
    traffic: Counters,
    bursts: Bursts,
    burst_count: usize,
    /// The open `fdinfo` files of the descriptors that are polled. Such a file can be opened only
    /// while its descriptor exists. From then on, it describes whichever file has that number.
    polled: Vec<(i32, File)>,
}

fn remember<T>(latest: &mut VecDeque<T>, item: T) {
    if latest.len() == MAX_SIGHTINGS {
        latest.pop_front();
    }
    latest.push_back(item);
}

impl BriefFiles {
    pub(super) fn note_open(&mut self) {
        self.quiet_ticks = 0;
    }

    pub(super) fn note_file(&mut self, number: i32, path: Arc<str>, info: Option<DescriptorInfo>) {
        remember(&mut self.sightings, (number, path));
        info.into_iter().for_each(|info| remember(&mut self.infos, info));
    }

    /// Whether files seem to be being opened. A tick can easily miss them, so the more have been
    /// seen, the longer a gap is tolerated.
    pub(super) fn is_ongoing(&self) -> bool {
        !self.sightings.is_empty() && self.quiet_ticks <= 2 * self.sightings.len()
    }

    /// The descriptors that the latest files had.
    pub(super) fn numbers(&self) -> Vec<i32> {
        let mut numbers = Vec::from_iter(self.sightings.iter().rev().take(8).map(|it| it.0));
        numbers.sort_unstable();
        numbers.dedup();
        numbers
    }

    /// Ends a tick, in which the process had this traffic.
    pub(super) fn end_tick(&mut self, traffic: Counters) {
        if self.quiet_ticks <= 2 * self.sightings.len() {
            self.traffic = self.traffic.plus(traffic);
        }
        self.quiet_ticks = self.quiet_ticks.saturating_add(1);
    }

    /// Polls one of the descriptors, taking each in turn.
    pub(super) fn burst(&mut self, pid: i32, meter: &Meter) -> Option<()> {
        let numbers = self.numbers();
        self.burst_count += 1;
        let number = numbers[self.burst_count.checked_rem(numbers.len())?];
        self.polled.retain(|(number, _)| numbers.contains(number));
        if self.polled.iter().all(|it| it.0 != number) {
            let file = (0..8).find_map(|_| File::open(descriptor::info_path(pid, number)).ok())?;
            self.polled.push((number, file));
        }
        let (_, file) = self.polled.iter().find(|it| it.0 == number)?;
        let before = meter.peek()?;
        let start = Instant::now();
        let (opens, info) = count_opens(file, start + BURST);
        let elapsed = start.elapsed();
        let calls = meter.peek()?.since(before).calls();
        // Discard a burst that seems to have been preempted. It has missed opens while the calls
        // were still counted, so its ratio would be too low.
        if elapsed < BURST * 2 && calls <= 1000 {
            self.bursts.opens += f64::from(opens) * numbers.len() as f64;
            self.bursts.calls += calls as f64;
            self.bursts.seconds += elapsed.as_secs_f64();
        }
        if opens > 0 {
            self.note_open();
            remember(&mut self.infos, info?);
        }
        Some(())
    }

    /// The mean and the greatest of the positions that had moved.
    fn positions(&self, direction: usize) -> Option<(f64, f64)> {
        let moved = self.infos.iter().filter(|it| it.directions()[direction] && it.position > 0);
        let positions = Vec::from_iter(moved.map(|info| info.position as f64));
        let greatest = positions.iter().copied().reduce(f64::max)?;
        Some((positions.iter().sum::<f64>() / positions.len() as f64, greatest))
    }

    fn opens_by_bursts(&self, elapsed: Duration) -> Option<f64> {
        let Bursts { opens, calls, seconds } = self.bursts;
        let scale = if calls < opens / 2.0 {
            // Most of these files are neither read nor written, so scale by time and not by calls.
            if self.is_ongoing() { elapsed.as_secs_f64() / seconds } else { 0.0 }
        } else {
            self.traffic.calls() as f64 / calls
        };
        (opens >= MIN_SIGHTINGS as f64).then_some(opens * scale)
    }

    pub(super) fn evidence(&self, direction: usize, elapsed: Duration) -> Evidence {
        let traffic = self.traffic.0[direction];
        let count = self.infos.iter().filter(|info| info.directions()[direction]).count();
        let file_bytes = self.positions(direction).map_or(0.0, |(_, greatest)| greatest);
        let most_files = match self.opens_by_bursts(elapsed) {
            Some(opens) => 2.0 * opens,
            None if self.sightings.len() < MIN_SIGHTINGS => count as f64,
            None => traffic.calls as f64,
        };
        Evidence {
            weight: if traffic.bytes > 0 { count as f64 } else { 0.0 },
            plausible_bytes: (most_files * file_bytes) as u64,
            possible_bytes: Some(traffic.bytes),
            ..Evidence::default()
        }
    }

    /// Estimates the interval's opens, given the traffic that was charged to these files.
    pub(super) fn opens(&self, shares: [Share; 2], elapsed: Duration) -> f64 {
        if self.sightings.len() < MIN_SIGHTINGS {
            return 0.0;
        }
        let by_size = |direction: usize| {
            let Share { bytes, calls, .. } = shares[direction];
            let (mean, greatest) = self.positions(direction).filter(|_| bytes > 0)?;
            // Estimate a file's size as twice the mean position, since a file is seen halfway
            // through on average. Subtract one call's bytes, since positions are seen only after a
            // call.
            let file_bytes = (2.0 * mean - bytes as f64 / calls).min(greatest).max(mean);
            Some((bytes as f64 / file_bytes).min(calls))
        };
        self.opens_by_bursts(elapsed).unwrap_or_else(|| {
            let opens: f64 = [READ, WRITE].into_iter().filter_map(by_size).sum();
            // Cap the estimate by what the bursts saw, which was fewer than `MIN_SIGHTINGS` opens
            // in all their calls.
            let most_per_call = MIN_SIGHTINGS as f64 / self.bursts.calls.max(1.0);
            opens.min(most_per_call * self.traffic.calls() as f64)
        })
    }

    /// The name to charge: the file that most sightings were of, or else `FOLDER/*` for the deepest
    /// folder that holds most of them.
    pub(super) fn name(&self) -> Option<Arc<str>> {
        let mut paths = Vec::from_iter(self.sightings.iter().map(|(_, path)| &**path));
        paths.sort_unstable();
        // If most of the sorted paths are in one folder, the middle path is in it too. So only that
        // path's ancestors need to be tried.
        let middle = Path::new(paths.get(paths.len() / 2)?);
        let holds_most = |folder: &&Path| {
            paths.iter().filter(|path| Path::new(path).starts_with(folder)).count() * 2
                > paths.len()
        };
        let found = middle.ancestors().find(holds_most)?;
        let name = if found == middle { found.to_owned() } else { found.join("*") };
        Some(name.to_string_lossy().into())
    }

    pub(super) fn end_interval(&mut self) {
        self.traffic = Counters::default();
        self.bursts.opens *= FADE;
        self.bursts.calls *= FADE;
        self.bursts.seconds *= FADE;
        // Forget the sightings only after a long gap, or files that are rarely caught open would
        // never be counted.
        if self.quiet_ticks > 2 * MAX_SIGHTINGS {
            *self = Self { quiet_ticks: self.quiet_ticks, ..Self::default() };
        }
    }
}

/// Counts the times that a descriptor comes to refer to another file. Also returns the last state
/// in which it was seen open.
fn count_opens(fdinfo: &File, until: Instant) -> (u32, Option<DescriptorInfo>) {
    let mut text = [0; 128];
    let mut length = 0;
    let mut opens = 0;
    let mut previous = None;
    while Instant::now() < until {
        // Since Linux 5.14 the text ends with the inode's number, so its last bytes identify the
        // file.
        let inode = match fdinfo.read_at(&mut text, 0) {
            Ok(read) => {
                length = read;
                text[..length].last_chunk::<8>().copied()
            }
            Err(_) => None,
        };
        if inode.is_some() && previous.is_some_and(|previous| previous != inode) {
            opens += 1;
        }
        previous = Some(inode);
    }
    (opens, DescriptorInfo::parse(&String::from_utf8_lossy(&text[..length])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimates_are_charged_to_the_deepest_name_that_covers_most_files() {
        let name = |paths: &[&str]| {
            let mut brief = BriefFiles::default();
            paths.iter().for_each(|&path| brief.note_file(3, path.into(), None));
            brief.name().unwrap().to_string()
        };
        assert_eq!(name(&["/d/a", "/d/a", "/d/b"]), "/d/a");
        assert_eq!(name(&["/d/a", "/d/b", "/etc/hosts"]), "/d/*");
        assert_eq!(name(&["/d/cat/1", "/d/dog/1", "/d/hen/1"]), "/d/*");
    }

    #[test]
    fn opens_are_extrapolated_from_three_files() {
        let mut brief = BriefFiles::default();
        let mut traffic = Counters::default();
        traffic.0[READ].calls = 2000;
        brief.end_tick(traffic);
        let read = Share { bytes: 100_000, calls: 2000.0, is_estimate: true };
        let opens = ["/a", "/b", "/c"].map(|path| {
            brief.note_file(3, path.into(), Some(DescriptorInfo { flags: 0, position: 100 }));
            brief.opens([read, Share::default()], Duration::from_secs(1))
        });
        assert_eq!(opens, [0.0, 0.0, 1000.0]);
    }
}
