//! Measures the time that went on small reads and writes, and on opening many files.

use std::collections::BTreeSet;
use std::iter::successors;

use anthill_protocol::job::stacks::Activity;
use serde::{Deserialize, Serialize};

use super::places::{Place, Places};
use super::totals::{PathUse, Totals};
use super::{largest, sum_by_key, sum_where};
use crate::profile::{StackProfile, folder_of};
use crate::tables::EMPTY_STACK;

/// A file's reads and writes are small if their mean size is below this. A library that buffers its
/// I/O transfers at least this many bytes in each call.
const SMALL_OPERATION_BYTES: f64 = 4096.0;
/// A file counts as briefly used if, on average for each open, it has fewer bytes of I/O than this,
/// and fewer reads and writes than [`BRIEF_USE_OPERATIONS`].
const BRIEF_USE_BYTES: f64 = 256.0 * 1024.0;
const BRIEF_USE_OPERATIONS: f64 = 32.0;
/// In a folder with files that were too brief to be seen, a file that was seen also counts as brief
/// if it took less than this share of the wait for the folder.
const MAX_SIBLING_SHARE: f64 = 0.1;
/// A finding names the deepest file or folder that accounts for at least this share of the time
/// spent waiting for the files in question.
const MIN_PATH_SHARE: f64 = 0.7;

/// The files that were read or written in small pieces.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct SmallIo {
    /// The share of the wall time spent waiting for these files.
    share: f64,
    /// The share spent waiting for a CPU in the same calls. On a busy node, each operation that
    /// blocks loses the thread its turn.
    cpu_wait_share: f64,
    reads: f64,
    writes: f64,
    mean_bytes: f64,
    /// The file or folder that accounts for most of the wait. A folder's path ends in a slash.
    path: Option<String>,
    place: Option<Place>,
}

/// The files that were each used briefly.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Opens {
    share: f64,
    count: f64,
    /// Whether most of the wait was for one file, which was opened again and again.
    is_one_file: bool,
    /// Whether most of the wait was for Python's modules.
    is_import: bool,
    path: Option<String>,
    place: Option<Place>,
}

impl SmallIo {
    pub(super) fn without_names(self) -> Self {
        Self { path: None, place: None, ..self }
    }
}

impl Opens {
    pub(super) fn without_names(self) -> Self {
        Self { path: None, place: None, ..self }
    }
}

/// Returns the numbers of reads and of writes. A number is zero if its byte count is unknown.
fn operations(PathUse { io, .. }: &PathUse) -> [f64; 2] {
    [(io.read_bytes, io.reads), (io.written_bytes, io.writes)]
        .map(|(bytes, count)| if bytes.is_some() { count } else { 0.0 })
}

fn named<'p, 'a>(
    profile: &'p StackProfile,
    totals: &'a Totals,
) -> impl Iterator<Item = (&'p str, &'a PathUse)> {
    totals.paths.iter().map(|(&id, used)| (&*profile.paths[id as usize].name, used))
}

/// The selected files under one path, with the time spent waiting for them.
struct Group<'a> {
    path: String,
    files: Vec<&'a PathUse>,
    stacks: Vec<(u32, f64)>,
    wait_seconds: f64,
}

/// Selects files with `is_wanted`, finds the deepest path that accounts for most of the time spent
/// waiting for them, and returns the selected files under that path.
fn group<'a>(
    profile: &StackProfile,
    totals: &'a Totals,
    is_wanted: impl Fn(&str, &PathUse) -> bool,
) -> Option<Group<'a>> {
    let wanted =
        Vec::from_iter(named(profile, totals).filter(|(path, used)| is_wanted(path, used)));
    let enclosing = |path| {
        let all =
            successors(Some(path), |&path: &&str| (!path.is_empty()).then(|| folder_of(path)));
        all.filter(|path| !path.ends_with("/*"))
    };
    let waited = wanted.iter().filter(|(_, used)| used.wait_seconds > 0.0);
    let waits = sum_by_key(
        waited.flat_map(|&(path, used)| enclosing(path).map(|it| (it, used.wait_seconds))),
    );
    let least = MIN_PATH_SHARE * waits.get("")?;
    let (&path, &wait_seconds) =
        waits.iter().filter(|it| *it.1 >= least).max_by_key(|it| it.0.len())?;
    let inside = wanted.iter().filter(|(file, _)| enclosing(file).any(|it| it == path));
    let files = Vec::from_iter(inside.map(|&(_, used)| used));
    let is_file = wanted.iter().any(|&(file, _)| file == path);
    Some(Group {
        path: if is_file { path.into() } else { format!("{path}/") },
        stacks: files.iter().flat_map(|used| used.stacks.iter().copied()).collect(),
        files,
        wait_seconds,
    })
}

pub(super) fn longest_wait_path(profile: &StackProfile, totals: &Totals) -> Option<String> {
    let (path, _) = largest(named(profile, totals).map(|(path, used)| (path, used.wait_seconds)))?;
    Some(path.into())
}

pub(super) fn small_io(places: &Places, totals: &Totals) -> Option<SmallIo> {
    let count = |used: &PathUse| operations(used).iter().sum::<f64>();
    let is_small = |_: &str, used: &PathUse| {
        used.io.known_bytes() > 0.0 && used.io.known_bytes() < SMALL_OPERATION_BYTES * count(used)
    };
    let Group { path, files, stacks, wait_seconds } = group(places.profile, totals, is_small)?;
    let [reads, writes] = [0, 1].map(|way| files.iter().map(|it| operations(it)[way]).sum::<f64>());
    let calls = BTreeSet::from_iter(stacks.iter().map(|&(stack, _)| stack as usize));
    let queued = sum_where(totals.stacks(Activity::CpuWait), |stack| calls.contains(&stack));
    Some(SmallIo {
        share: totals.share(wait_seconds),
        cpu_wait_share: totals.share(queued),
        reads,
        writes,
        mean_bytes: files.iter().map(|it| it.io.known_bytes()).sum::<f64>() / (reads + writes),
        path: Some(path),
        place: places.place(&stacks),
    })
}

pub(super) fn opens(places: &Places, totals: &Totals) -> Option<Opens> {
    let is_brief = |PathUse { io, .. }: &PathUse| {
        let opens = io.opens.max(1.0);
        io.known_bytes() < BRIEF_USE_BYTES * opens
            && io.reads + io.writes < BRIEF_USE_OPERATIONS * opens
    };
    // A file that one sample happened to catch is credited with the I/O of many of its siblings.
    let all = || named(places.profile, totals);
    let unseen = all().filter(|(_, used)| is_brief(used));
    let crowded = BTreeSet::from_iter(unseen.filter_map(|(path, _)| path.strip_suffix("/*")));
    let waits = sum_by_key(all().map(|(path, used)| (folder_of(path), used.wait_seconds)));
    let is_wanted = |path: &str, used: &PathUse| {
        let folder = folder_of(path);
        is_brief(used)
            || crowded.contains(folder) && used.wait_seconds < MAX_SIBLING_SHARE * waits[folder]
    };
    let Group { path, files, stacks, wait_seconds } = group(places.profile, totals, is_wanted)?;
    let importing = sum_where(&stacks, |stack| places.importing[stack] != EMPTY_STACK);
    Some(Opens {
        share: totals.share(wait_seconds),
        count: files.iter().map(|used| used.io.opens).sum(),
        is_one_file: !path.ends_with('/'),
        is_import: importing > 0.5 * wait_seconds,
        path: Some(path),
        place: places.place(&stacks),
    })
}
