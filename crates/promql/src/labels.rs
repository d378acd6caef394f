//! The labels that identify a series.

use std::fmt;
use std::sync::Arc;

/// The label that holds a metric's name.
pub const METRIC_NAME: &str = "__name__";

/// A set of labels, sorted by name. A label with an empty value is the same as no label.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Labels(Vec<(Arc<str>, Arc<str>)>);

impl Labels {
    /// The value of the label `name`, which is empty if there is no such label.
    pub fn get(&self, name: &str) -> &str {
        self.iter().find(|(known, _)| *known == name).map_or("", |(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Adds or replaces a label, or removes it if `value` is empty.
    pub fn set(&mut self, name: impl Into<Arc<str>>, value: impl Into<Arc<str>>) {
        let label = (name.into(), value.into());
        match self.0.binary_search_by(|(known, _)| known.cmp(&label.0)) {
            Ok(index) if label.1.is_empty() => drop(self.0.remove(index)),
            Ok(index) => self.0[index] = label,
            Err(_) if label.1.is_empty() => {}
            Err(index) => self.0.insert(index, label),
        }
    }

    pub(crate) fn remove(&mut self, name: &str) {
        self.0.retain(|(known, _)| **known != *name);
    }

    /// Gives the label `name` the value that it has in `other`.
    pub(crate) fn copy_from(&mut self, other: &Self, name: &str) {
        match other.0.iter().find(|(known, _)| **known == *name) {
            Some((name, value)) => self.set(name.clone(), value.clone()),
            None => self.remove(name),
        }
    }

    /// Roughly the memory that a series with these labels takes in a table, apart from its values.
    pub(crate) fn bytes(&self) -> usize {
        const ENTRY_BYTES: usize = 128;
        let values = self.iter().map(|(_, value)| value.len()).sum::<usize>();
        ENTRY_BYTES + size_of_val(&self.0[..]) + values
    }

    /// The labels whose names pass `keep`.
    pub fn filtered(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|(name, _)| keep(name)).cloned().collect())
    }
}

/// If a name is repeated, its last value is kept.
impl<N: Into<Arc<str>>, V: Into<Arc<str>>> FromIterator<(N, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (N, V)>>(pairs: I) -> Self {
        let mut labels = Self::default();
        for (name, value) in pairs {
            labels.set(name, value);
        }
        labels
    }
}

/// Writes the labels as a selector, such as `up{node="a"}`.
impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let others = self.iter().filter(|(name, _)| *name != METRIC_NAME);
        let others = Vec::from_iter(others.map(|(name, value)| format!("{name}={value:?}")));
        write!(f, "{}{{{}}}", self.get(METRIC_NAME).escape_debug(), others.join(", "))
    }
}
