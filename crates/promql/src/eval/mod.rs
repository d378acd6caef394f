//! Evaluates a plan.
//!
//! Series flow one at a time from the source to the root of the plan, each as a [`Column`] with its
//! values at all steps. Labels are therefore matched and grouped once for a series, and not once
//! for each step. Only the operators that need several series at once hold any.

mod aggregate;
mod annotations;
pub(crate) mod budget;
mod functions;
mod histogram;
mod operators;
mod range_functions;
mod topk;
mod windows;

use std::collections::hash_map::Entry;
use std::ops::RangeInclusive;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::answer::{Answer, Series, Value};
use crate::column::{ABSENT, Column, Identity, Span, Steps, is_present};
use crate::error::Error;
use crate::plan::{Plan, Scalar, Vector};
use crate::source::Source;
use annotations::Annotations;
use budget::{Budget, Limits, Reservation};

/// Takes the series of a vector, perhaps from several threads at once. A series may come in several
/// columns, for different steps.
type Emit<'a> = &'a (dyn Fn(Column) -> Result<(), Error> + Sync);

/// An intermediate result, and the memory that it holds.
struct Held<'a, T> {
    value: T,
    memory: Reservation<'a>,
}

pub(crate) struct Evaluator<'a> {
    source: &'a dyn Source,
    /// The whole query's range, to which `@ start()` and `@ end()` refer.
    times_ms: RangeInclusive<i64>,
    budget: Budget,
    annotations: Annotations,
}

impl<'a> Evaluator<'a> {
    pub(crate) fn new(
        source: &'a dyn Source,
        times_ms: RangeInclusive<i64>,
        limits: Limits,
    ) -> Self {
        Self { source, times_ms, budget: Budget::new(limits), annotations: Annotations::default() }
    }

    pub(crate) fn instant(self, plan: &Plan) -> Result<Answer, Error> {
        let steps = Steps { start_ms: *self.times_ms.start(), step_ms: 0, count: 1 };
        let value = match plan {
            Plan::String(string) => Value::String(string.clone()),
            Plan::Scalar(scalar) => Value::Scalar(self.scalar(scalar, steps)?.value[0]),
            Plan::Range(range) => Value::Matrix(self.raw_samples(range, steps)?),
            Plan::Vector(vector) => {
                let columns = self.collect_with(vector, steps, Identity::settle)?.value;
                let sample = |one: Column| Some((one.identity.labels, one.values.value(0)?));
                Value::Vector(columns.into_iter().filter_map(sample).collect())
            }
        };
        Ok(self.annotations.answer(value))
    }

    pub(crate) fn range(self, vector: &Vector, steps: Steps) -> Result<Answer, Error> {
        let mut matrix = Vec::new();
        let columns = self.collect_with(vector, steps, Identity::settle)?;
        for Column { identity, values } in columns.value {
            // Each column is freed as its points are made, so only their times add to the memory.
            let mut points = Vec::with_capacity(values.present().count());
            columns.memory.grow(points.capacity() * size_of::<i64>())?;
            points.extend(values.present().map(|(step, value)| (steps.time_ms(step), value)));
            matrix.push(Series { labels: identity.labels, points });
        }
        matrix.sort_by(|a, b| a.labels.cmp(&b.labels));
        Ok(self.annotations.answer(Value::Matrix(matrix)))
    }

    fn check_time(&self) -> Result<(), Error> {
        if self.source.is_cancelled() { Err(Error::Timeout) } else { Ok(()) }
    }

    /// The scalar's value at each step.
    fn scalar(&self, scalar: &Scalar, steps: Steps) -> Result<Held<'_, Vec<f64>>, Error> {
        self.check_time()?;
        let memory = self.budget.reserve(steps.count.saturating_mul(size_of::<f64>()))?;
        let value = match scalar {
            Scalar::Number(number) => vec![*number; steps.count],
            Scalar::Time => (0..steps.count).map(|step| seconds(steps.time_ms(step))).collect(),
            Scalar::Binary(left, operator, right) => {
                let left = self.scalar(left, steps)?;
                let right = self.scalar(right, steps)?;
                let pairs = left.value.iter().zip(&right.value);
                pairs.map(|(&left, &right)| operator.apply(left, right, left)).collect()
            }
            Scalar::OfVector(vector) => {
                let only = self.only_values(vector, steps)?.value.into_iter();
                only.map(|value| if is_present(value) { value } else { f64::NAN }).collect()
            }
        };
        Ok(Held { value, memory })
    }

    /// For each step, the vector's value if it has one series, NaN if it has several, and
    /// [`ABSENT`] if it has none.
    fn only_values(&self, vector: &Vector, steps: Steps) -> Result<Held<'_, Vec<f64>>, Error> {
        let memory = self.budget.reserve(steps.count.saturating_mul(size_of::<f64>()))?;
        let only = Mutex::new(vec![ABSENT; steps.count]);
        self.vector(vector, steps, &|column| {
            let mut only = only.lock();
            for (step, value) in column.values.present() {
                only[step] = if is_present(only[step]) { f64::NAN } else { value };
            }
            Ok(())
        })?;
        Ok(Held { value: only.into_inner(), memory })
    }

    /// Calls `emit` with each of the vector's series.
    fn vector(&self, vector: &Vector, steps: Steps, emit: Emit<'_>) -> Result<(), Error> {
        match vector {
            Vector::Windows(function, range, argument) => {
                self.windows(*function, range, argument.as_ref(), steps, emit)
            }
            Vector::Map(input, function, arguments) => {
                self.map(input, *function, arguments, steps, emit)
            }
            Vector::WithScalar { vector, operator, scalar, is_scalar_left } => {
                self.with_scalar(vector, *operator, scalar, *is_scalar_left, steps, emit)
            }
            Vector::Join(join) => self.join(join, steps, emit),
            Vector::Set(left, operator, matching, right) => {
                self.set([left, right], *operator, matching, steps, emit)
            }
            Vector::Aggregate(input, aggregation, grouping) => {
                self.aggregate(input, aggregation, grouping, steps, emit)
            }
            Vector::Relabel { input, label, value } => {
                self.relabel(input, label, value, steps, emit)
            }
            Vector::Histogram(input, function) => self.histogram(input, function, steps, emit),
            Vector::Sort { input, is_descending } => self.sort(input, *is_descending, steps, emit),
            Vector::Absent(input, labels) => self.absent(input, labels, steps, emit),
            Vector::OfScalar(scalar) => {
                let items = self.scalar(scalar, steps)?;
                let values = Span { first: 0, items: items.value };
                emit(Column { identity: Identity::default(), values })
            }
        }
    }

    /// All of the vector's series, each in one column, in a repeatable order.
    fn collect(&self, vector: &Vector, steps: Steps) -> Result<Held<'_, Vec<Column>>, Error> {
        self.collect_with(vector, steps, |_| {})
    }

    /// Like [`Self::collect`], after `rename` has changed each series' identity.
    fn collect_with(
        &self,
        vector: &Vector,
        steps: Steps,
        rename: fn(&mut Identity),
    ) -> Result<Held<'_, Vec<Column>>, Error> {
        let columns = ColumnSet::new(&self.budget);
        self.vector(vector, steps, &|mut column| {
            rename(&mut column.identity);
            columns.add(column)
        })?;
        Ok(columns.finish(vector.is_ordered()))
    }

    fn emit_all(
        &self,
        columns: impl IntoIterator<Item = Column>,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        columns.into_iter().try_for_each(|column| self.check_time().and_then(|()| emit(column)))
    }
}

fn seconds(milliseconds: i64) -> f64 {
    milliseconds as f64 / 1000.0
}

fn duplicate_labels() -> Error {
    Error::Execution("vector cannot contain metrics with the same labelset".into())
}

/// Gathers columns, and merges those of the same series.
struct ColumnSet<'a> {
    /// Each series' values, and its place in the order of arrival.
    series: Mutex<FxHashMap<Identity, (usize, Span<f64>)>>,
    memory: Reservation<'a>,
}

impl<'a> ColumnSet<'a> {
    fn new(budget: &'a Budget) -> Self {
        Self { series: Mutex::default(), memory: budget.empty_reservation() }
    }

    fn add(&self, column: Column) -> Result<(), Error> {
        if !column.values.has_values() {
            return Ok(());
        }
        let bytes = column.bytes();
        let mut series = self.series.lock();
        let place = series.len();
        match series.entry(column.identity) {
            Entry::Vacant(entry) => {
                entry.insert((place, column.values));
                self.memory.grow(bytes)
            }
            Entry::Occupied(mut entry) => {
                let (merged, added_bytes) = entry.get_mut().1.cover(column.values.steps(), ABSENT);
                for (step, value) in column.values.present() {
                    if is_present(std::mem::replace(&mut merged[step - column.values.first], value))
                    {
                        return Err(duplicate_labels());
                    }
                }
                self.memory.grow(added_bytes)
            }
        }
    }

    /// The columns in the order of their arrival if `keeps_order`, and otherwise of their labels.
    fn finish(self, keeps_order: bool) -> Held<'a, Vec<Column>> {
        let mut series = Vec::from_iter(self.series.into_inner());
        series.sort_unstable_by(
            |(a, (a_place, _)), (b, (b_place, _))| {
                if keeps_order { a_place.cmp(b_place) } else { a.cmp(b) }
            },
        );
        let columns = series.into_iter().map(|(identity, (_, values))| Column { identity, values });
        Held { value: columns.collect(), memory: self.memory }
    }
}
