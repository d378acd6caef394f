//! Aggregations, which combine the series of each group at each step.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::budget::Reservation;
use super::{Emit, Evaluator, Held};
use crate::answer::format_value;
use crate::column::{ABSENT, Column, Identity, Span, Steps, is_present};
use crate::error::Error;
use crate::labels::{Labels, METRIC_NAME};
use crate::plan::{Aggregation, Grouping, Scalar, Vector};
use crate::statistics::{self, Accumulator, Count, Maximum, Mean, Minimum, Sum, Variance};

/// A state for each group at each step, which several threads can update.
pub(super) struct Groups<'a, T> {
    states: Mutex<FxHashMap<Labels, (bool, Span<T>)>>,
    pub(super) memory: Reservation<'a>,
}

impl<'a, T: Clone + Default> Groups<'a, T> {
    pub(super) fn new(evaluator: &'a Evaluator<'_>) -> Self {
        Self { states: Mutex::default(), memory: evaluator.budget.empty_reservation() }
    }

    /// Calls `update` with each step at which `values` has a value, the group's state at that step,
    /// and the value.
    #[inline]
    pub(super) fn add(
        &self,
        group: Identity,
        values: &Span<f64>,
        mut update: impl FnMut(usize, &mut T, f64),
    ) -> Result<(), Error> {
        let label_bytes = group.labels.bytes();
        let mut groups = self.states.lock();
        let (drops_name, span) = groups.entry(group.labels).or_default();
        *drops_name |= group.drops_name;
        let label_bytes = if span.items.is_empty() { label_bytes } else { 0 };
        let (states, added_bytes) = span.cover(values.steps(), T::default());
        for ((step, state), &value) in values.steps().zip(states).zip(&values.items) {
            if is_present(value) {
                update(step, state, value);
            }
        }
        self.memory.grow(label_bytes + added_bytes)
    }

    /// The groups, in the order of their labels.
    pub(super) fn finish(self) -> Held<'a, Vec<(Identity, Span<T>)>> {
        let groups = self.states.into_inner().into_iter();
        let mut value = Vec::from_iter(
            groups.map(|(labels, (drops_name, span))| (Identity { labels, drops_name }, span)),
        );
        value.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        Held { value, memory: self.memory }
    }

    /// Emits a series for each group, whose value at each step is `result(labels, step, state)`.
    pub(super) fn emit(
        self,
        evaluator: &Evaluator<'_>,
        emit: Emit<'_>,
        result: impl Fn(&Labels, usize, &mut T) -> f64,
    ) -> Result<(), Error> {
        let groups = self.finish();
        let columns = groups.value.into_iter().map(|(identity, mut states)| {
            let values = Span::from_fn(states.steps(), |step| {
                result(&identity.labels, step, &mut states.items[step - states.first])
            });
            Column { identity, values }
        });
        evaluator.emit_all(columns, emit)
    }
}

impl<T: Clone> Groups<'_, Vec<T>> {
    /// Appends `item(value)` to the group's list at each step at which `values` has a value.
    pub(super) fn push(
        &self,
        group: Identity,
        values: &Span<f64>,
        item: impl Fn(f64) -> T,
    ) -> Result<(), Error> {
        let mut added = 0;
        self.add(group, values, |_, list, value| {
            let capacity = list.capacity();
            list.push(item(value));
            added += list.capacity() - capacity;
        })?;
        self.memory.grow(added * size_of::<T>())
    }
}

impl Grouping {
    pub(super) fn group_of(&self, series: &Identity) -> Identity {
        let labels = self.key(&series.labels);
        let drops_name = series.drops_name && !labels.get(METRIC_NAME).is_empty();
        Identity { labels, drops_name }
    }
}

impl Evaluator<'_> {
    pub(super) fn aggregate(
        &self,
        input: &Vector,
        aggregation: &Aggregation,
        grouping: &Grouping,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let grouped = Grouped { evaluator: self, input, grouping, steps, emit };
        match aggregation {
            Aggregation::Sum => grouped.accumulate(Sum::result),
            Aggregation::Mean => grouped.accumulate(Mean::result),
            Aggregation::Count => grouped.accumulate(Count::result),
            Aggregation::Group => grouped.accumulate(|_: &Count| 1.0),
            Aggregation::Minimum => grouped.accumulate(Minimum::result),
            Aggregation::Maximum => grouped.accumulate(Maximum::result),
            Aggregation::Variance => grouped.accumulate(Variance::result),
            Aggregation::Deviation => grouped.accumulate(|it: &Variance| it.result().sqrt()),
            Aggregation::Quantile(fraction) => grouped.quantile(fraction),
            Aggregation::CountValues(label) => grouped.count_values(label),
            Aggregation::Best { count, is_top } => grouped.best(count, *is_top),
        }
    }
}

/// An aggregation's input, and where its result goes.
pub(super) struct Grouped<'a> {
    pub(super) evaluator: &'a Evaluator<'a>,
    pub(super) input: &'a Vector,
    pub(super) grouping: &'a Grouping,
    pub(super) steps: Steps,
    pub(super) emit: Emit<'a>,
}

impl Grouped<'_> {
    fn accumulate<A: Accumulator>(&self, result: fn(&A) -> f64) -> Result<(), Error> {
        let groups = Groups::<Option<A>>::new(self.evaluator);
        self.evaluator.vector(self.input, self.steps, &|column| {
            groups.add(
                self.grouping.group_of(&column.identity),
                &column.values,
                |_, state, value| {
                    state.get_or_insert_default().add(value);
                },
            )
        })?;
        groups.emit(self.evaluator, self.emit, |_, _, state| state.as_ref().map_or(ABSENT, result))
    }

    fn quantile(&self, fraction: &Scalar) -> Result<(), Error> {
        let fractions = self.evaluator.scalar(fraction, self.steps)?;
        self.evaluator.annotations.check_quantiles(&fractions.value);
        let groups = Groups::<Vec<f64>>::new(self.evaluator);
        self.evaluator.vector(self.input, self.steps, &|column| {
            groups.push(self.grouping.group_of(&column.identity), &column.values, |value| value)
        })?;
        groups.emit(self.evaluator, self.emit, |_, step, values| {
            if values.is_empty() {
                ABSENT
            } else {
                statistics::quantile(fractions.value[step], values)
            }
        })
    }

    fn count_values(&self, label: &str) -> Result<(), Error> {
        let counts = Groups::<u32>::new(self.evaluator);
        self.evaluator.vector(self.input, self.steps, &|column| {
            let mut group = self.grouping.group_of(&column.identity);
            let mut first = column.values.first;
            for run in column.values.items.chunk_by(|a, b| a.to_bits() == b.to_bits()) {
                if is_present(run[0]) {
                    if self.grouping.is_inclusive || self.grouping.keeps(label) {
                        group.labels.set(label, format_value(run[0]));
                    }
                    let values = Span { first, items: run.to_vec() };
                    counts.add(group.clone(), &values, |_, count, _| *count += 1)?;
                }
                first += run.len();
            }
            Ok(())
        })?;
        counts.emit(
            self.evaluator,
            self.emit,
            |_, _, &mut count| {
                if count == 0 { ABSENT } else { count.into() }
            },
        )
    }
}
