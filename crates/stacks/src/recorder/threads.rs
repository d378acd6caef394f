//! Numbers a node's threads, and folds them together once there are too many.

use rustc_hash::FxHashMap;

use crate::profile::{OTHER_THREADS, ThreadKey};
use crate::tables::{OTHER, shorten};

const MAX_NAME_BYTES: usize = 64;

type Fold = fn(&mut ThreadKey);

/// Each entry is a table size and a function that removes detail from a key. Once the table has
/// that many keys, the function is applied to every new key.
const FOLDS: [(usize, Fold); 4] = [
    (2_048, |key| {
        if key.thread != 0 {
            key.thread = OTHER_THREADS;
            key.name = OTHER.into();
        }
    }),
    (3_072, |key| key.step = key.step.as_ref().map(|_| OTHER.into())),
    (3_584, |key| {
        key.command = OTHER.into();
        key.name = OTHER.into();
    }),
    (4_096, |key| key.rank = None),
];

#[derive(Default)]
pub(super) struct ThreadTable {
    pub keys: Vec<ThreadKey>,
    /// For each thread, a number for its step and rank. Zero stands for all threads without a rank.
    pub groups: Vec<u32>,
    index: FxHashMap<ThreadKey, u32>,
    group_index: FxHashMap<(Option<String>, u32), u32>,
}

impl ThreadTable {
    pub(super) fn intern(&mut self, mut key: ThreadKey) -> u32 {
        for text in key.step.iter_mut().chain([&mut key.command, &mut key.name]) {
            shorten(text, MAX_NAME_BYTES);
        }
        for (size, fold) in FOLDS {
            if self.keys.len() < size || self.index.contains_key(&key) {
                break;
            }
            fold(&mut key);
        }
        *self.index.entry(key).or_insert_with_key(|key| {
            let next_group = self.group_index.len() as u32 + 1;
            self.groups.push(key.rank.map_or(0, |rank| {
                *self.group_index.entry((key.step.clone(), rank)).or_insert(next_group)
            }));
            self.keys.push(key.clone());
            self.keys.len() as u32 - 1
        })
    }
}
