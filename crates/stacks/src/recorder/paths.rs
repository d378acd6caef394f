//! Numbers the paths of files, and folds the least used ones into `FOLDER/*`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::profile::{FilePath, NO_PATH, folder_of};
use crate::tables::{MAX_TEXT_BYTES, shorten};

/// Once the table has this many paths, a new file is recorded as `FOLDER/*`.
const MAX_FILES: usize = 4_096;
/// Once the table has this many paths, a new file is recorded under the nearest `FOLDER/*` that the
/// table already has, or else under `/*`.
const MAX_PATHS: usize = MAX_FILES + 256;
/// How many hashes of file names are kept to estimate the number of files in a folder. The
/// estimate's error is about an eighth.
const SKETCH_SIZE: usize = 64;

/// Counts distinct files from the smallest hashes of their names.
#[derive(Clone, Default)]
struct FileSketch(Vec<u64>);

impl FileSketch {
    fn insert(&mut self, hash: u64) {
        if let Err(place @ ..SKETCH_SIZE) = self.0.binary_search(&hash) {
            self.0.truncate(SKETCH_SIZE - 1);
            self.0.insert(place, hash);
        }
    }

    fn count(&self) -> u64 {
        match self.0.get(SKETCH_SIZE - 1) {
            Some(&last) => (SKETCH_SIZE as u64 - 1).saturating_mul(u64::MAX / last.max(1)),
            None => self.0.len() as u64,
        }
    }
}

#[derive(Clone)]
pub(super) struct PathTable {
    entries: Vec<(Arc<str>, FileSketch)>,
    index: FxHashMap<Arc<str>, u32>,
}

impl PathTable {
    pub(super) fn new() -> Self {
        Self { entries: vec![Default::default()], index: FxHashMap::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn paths(&self) -> Vec<FilePath> {
        let entries = self.entries.iter();
        entries
            .map(|(name, files)| FilePath { name: name.clone(), file_count: files.count() })
            .collect()
    }

    pub(super) fn intern(&mut self, path: &str) -> u32 {
        if let Some(&id) = self.index.get(path) {
            return id;
        }
        let mut name = path.to_owned();
        if self.len() >= MAX_FILES {
            let mut folder = folder_of(path);
            name = format!("{folder}/*");
            while self.len() >= MAX_PATHS && !folder.is_empty() && !self.index.contains_key(&*name)
            {
                folder = folder_of(folder);
                name = format!("{folder}/*");
            }
        }
        self.add(name, &[BuildHasherDefault::<DefaultHasher>::default().hash_one(path)])
    }

    fn add(&mut self, mut name: String, file_hashes: &[u64]) -> u32 {
        shorten(&mut name, MAX_TEXT_BYTES);
        let id = *self.index.entry(name.into()).or_insert_with_key(|name| {
            self.entries.push((name.clone(), FileSketch::default()));
            self.entries.len() as u32 - 1
        });
        file_hashes.iter().for_each(|&hash| self.entries[id as usize].1.insert(hash));
        id
    }

    /// Folds paths into `FOLDER/*` until at most `count` are left, or one if `count` is zero. The
    /// paths with the highest scores stay as they are. Returns the new number of each path.
    pub(super) fn fold(&mut self, scores: &[f64], count: usize) -> Vec<u32> {
        let old = std::mem::replace(self, Self::new());
        let mut ids: Vec<usize> = (1..old.len()).collect();
        ids.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let (kept, folded) = ids.split_at(ids.len().min(count / 2));
        let mut folders: Vec<(&str, f64)> =
            folded.iter().map(|&id| (folder_of(&old.entries[id].0), scores[id])).collect();
        lift_folders(&mut folders, (count - kept.len()).max(1));

        let kept_names = kept.iter().map(|&id| old.entries[id].0.to_string());
        let folded_names = folders.iter().map(|(folder, _)| format!("{folder}/*"));
        let mut renumbered = vec![NO_PATH; old.len()];
        for (&id, name) in ids.iter().zip(kept_names.chain(folded_names)) {
            renumbered[id] = self.add(name, &old.entries[id].1.0);
        }
        renumbered
    }
}

/// Replaces the folders with the lowest scores by their parents, until at most `count` differ.
fn lift_folders(folders: &mut [(&str, f64)], count: usize) {
    loop {
        let mut totals = FxHashMap::<&str, f64>::default();
        for &(folder, score) in &*folders {
            *totals.entry(folder).or_default() += score;
        }
        if totals.len() <= count {
            return;
        }
        let mut ranked: Vec<(&str, f64)> = totals.into_iter().collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let kept: FxHashMap<&str, f64> = ranked.into_iter().take(count / 2).collect();
        // Move only the deepest folders in each round, so that folders stop at the first parent
        // that they share.
        let depth = |folder: &str| folder.split('/').count();
        let movable = |folder: &str| !folder.is_empty() && !kept.contains_key(folder);
        let deepest = folders.iter().filter(|one| movable(one.0)).map(|one| depth(one.0)).max();
        for (folder, _) in &mut *folders {
            if movable(folder) && Some(depth(folder)) == deepest {
                *folder = folder_of(folder);
            }
        }
    }
}
