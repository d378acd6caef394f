//! `topk` and `bottomk`, which keep each group's best series at each step.

use std::cmp::Ordering;
use std::collections::BinaryHeap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::aggregate::{Grouped, Groups};
use crate::answer::format_value;
use crate::column::{ABSENT, Column, Identity, Span};
use crate::error::Error;
use crate::plan::Scalar;

/// Orders values from the highest or from the lowest, with NaN last in both cases.
#[inline]
pub(super) fn rank(a: f64, b: f64, is_descending: bool) -> Ordering {
    let order = if is_descending { b.partial_cmp(&a) } else { a.partial_cmp(&b) };
    order.unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

/// A series' value at one step. The best candidate is the least.
#[derive(Clone)]
struct Candidate {
    /// The value, negated for `topk`.
    key: f64,
    series: Arc<Identity>,
}

impl Candidate {
    /// Labels break ties, because series arrive in a different order each time.
    #[inline]
    fn compare(&self, key: f64, series: &Identity) -> Ordering {
        rank(self.key, key, false).then_with(|| (*self.series).cmp(series))
    }
}

impl Ord for Candidate {
    fn cmp(&self, other: &Self) -> Ordering {
        self.compare(other.key, &other.series)
    }
}

impl PartialOrd for Candidate {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Candidate {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Candidate {}

fn check_count(count: f64) -> Result<(), Error> {
    if count.is_nan() {
        return Err(Error::Execution("Parameter value is NaN".into()));
    }
    if count >= i64::MAX as f64 {
        return Err(Error::Execution(format!(
            "Scalar value {} overflows int64",
            format_value(count)
        )));
    }
    Ok(())
}

impl Grouped<'_> {
    pub(super) fn best(&self, count: &Scalar, is_top: bool) -> Result<(), Error> {
        let counts = self.evaluator.scalar(count, self.steps)?;
        counts.value.iter().copied().try_for_each(check_count)?;
        let sign = if is_top { -1.0 } else { 1.0 };
        let heaps = Groups::<BinaryHeap<Candidate>>::new(self.evaluator);
        self.evaluator.vector(self.input, self.steps, &|Column { identity, values }| {
            let group = self.grouping.group_of(&identity);
            let series = Arc::new(identity);
            let mut added = 0;
            heaps.add(group, &values, |step, heap, value| {
                let key = value * sign;
                if heap.len() < counts.value[step] as usize {
                    let capacity = heap.capacity();
                    heap.push(Candidate { key, series: series.clone() });
                    added += heap.capacity() - capacity;
                } else if let Some(mut worst) = heap.peek_mut()
                    && worst.compare(key, &series).is_gt()
                {
                    *worst = Candidate { key, series: series.clone() };
                }
            })?;
            let label_bytes =
                if Arc::strong_count(&series) > 1 { series.labels.bytes() } else { 0 };
            heaps.memory.grow(added * size_of::<Candidate>() + label_bytes)
        })?;

        let groups = heaps.finish();
        for (_, heaps) in groups.value {
            // Series are emitted in the order in which they first appear in a ranking. An instant
            // query has only one step, so its series come out in ranked order.
            let mut columns = Vec::new();
            let mut indexes = FxHashMap::default();
            for (step, heap) in heaps.steps().zip(heaps.items) {
                for Candidate { key, series } in heap.into_sorted_vec() {
                    let index = *indexes.entry(Arc::as_ptr(&series)).or_insert_with(|| {
                        columns
                            .push(Column { identity: (*series).clone(), values: Span::default() });
                        columns.len() - 1
                    });
                    let (slot, added_bytes) = columns[index].values.cover(step..step + 1, ABSENT);
                    slot[0] = key * sign;
                    groups.memory.grow(added_bytes)?;
                }
            }
            self.evaluator.emit_all(columns, self.emit)?;
        }
        Ok(())
    }
}
