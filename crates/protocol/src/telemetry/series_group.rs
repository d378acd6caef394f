//! Series that are read together, and whose keys seldom change.
//!
//! A node can have thousands of node_exporter's series. To build, hash and drop their keys every
//! second would cost more than to read their values, so consecutive readings share one list of keys.

use std::sync::Arc;

use super::metric::SeriesKey;

#[derive(Debug, Clone, Default)]
pub struct SeriesGroup {
    /// The same allocation for as long as the keys are unchanged.
    pub keys: Arc<[SeriesKey]>,
    /// One stored value for each key.
    pub values: Arc<[i64]>,
}

impl SeriesGroup {
    pub fn iter(&self) -> impl Iterator<Item = (&SeriesKey, i64)> + Clone {
        self.keys.iter().zip(self.values.iter().copied())
    }
}
