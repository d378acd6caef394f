//! The functions of an instant vector, apart from those of histograms.

use jiff::Timestamp;
use jiff::tz::Offset;

use super::topk::rank;
use super::{ColumnSet, Emit, Evaluator, seconds};
use crate::column::{ABSENT, Column, Identity, Span, Steps, is_present};
use crate::error::Error;
use crate::labels::{Labels, METRIC_NAME};
use crate::plan::{LabelValue, Scalar, ValueFunction, Vector};

fn clamp(value: f64, lower: f64, upper: f64) -> f64 {
    if upper < lower {
        ABSENT
    } else if lower.is_nan() || upper.is_nan() {
        f64::NAN
    } else {
        value.clamp(lower, upper)
    }
}

/// Rounds to a multiple of `unit`, with ties going up.
fn round(value: f64, unit: f64) -> f64 {
    // Dividing by the inverse is exact for units such as 0.1, where multiplying is not.
    let inverse = 1.0 / unit;
    (value * inverse + 0.5).floor() / inverse
}

impl LabelValue {
    /// An upper bound on the value's length, which is needed before the value is made, because
    /// nested calls could double it at each level.
    fn max_bytes(&self, labels: &Labels) -> usize {
        match self {
            Self::Replace { source, template, .. } => {
                template.len() + template.matches('$').count() * labels.get(source).len()
            }
            Self::Join { sources, separator } => {
                sources.iter().map(|source| labels.get(source).len() + separator.len()).sum()
            }
        }
    }

    /// The new value, or `None` if the series is to be left as it is.
    fn of(&self, labels: &Labels) -> Option<String> {
        match self {
            Self::Replace { source, regex, template } => {
                let mut value = String::new();
                regex.captures(labels.get(source))?.expand(template, &mut value);
                Some(value)
            }
            Self::Join { sources, separator } => Some(
                Vec::from_iter(sources.iter().map(|source| labels.get(source))).join(separator),
            ),
        }
    }
}

impl Evaluator<'_> {
    pub(super) fn map(
        &self,
        input: &Vector,
        function: ValueFunction,
        arguments: &[Scalar],
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let arguments = arguments.iter().map(|argument| self.scalar(argument, steps));
        let arguments = arguments.collect::<Result<Vec<_>, _>>()?;
        self.vector(input, steps, &|mut column| {
            column.values.update(|step, value| {
                let argument = |index: usize| arguments[index].value[step];
                match function {
                    ValueFunction::Plain(function) => function(value),
                    ValueFunction::Date(field) => match Timestamp::from_second(value as i64) {
                        Ok(time) if !value.is_nan() => field(Offset::UTC.to_datetime(time)).into(),
                        _ => f64::NAN,
                    },
                    ValueFunction::Round => round(value, argument(0)),
                    ValueFunction::Clamp => clamp(value, argument(0), argument(1)),
                    ValueFunction::StepTime => seconds(steps.time_ms(step)),
                }
            });
            column.identity.drops_name = true;
            emit(column)
        })
    }

    /// The series are held until all have arrived, because two may now have the same labels.
    pub(super) fn relabel(
        &self,
        input: &Vector,
        label: &str,
        value: &LabelValue,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let columns = ColumnSet::new(&self.budget);
        self.vector(input, steps, &|mut column| {
            let Identity { labels, drops_name } = &mut column.identity;
            let _working = self.budget.reserve(value.max_bytes(labels))?;
            if let Some(value) = value.of(labels) {
                labels.set(label, value);
                *drops_name &= label != METRIC_NAME;
            }
            columns.add(column)
        })?;
        let columns = columns.finish(input.is_ordered());
        self.emit_all(columns.value, emit)
    }

    /// Only an instant query's answer has an order, so the first step decides.
    pub(super) fn sort(
        &self,
        input: &Vector,
        is_descending: bool,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let mut columns = self.collect(input, steps)?;
        let first = |column: &Column| column.values.value(0).unwrap_or(f64::NAN);
        columns.value.sort_by(|a, b| rank(first(a), first(b), is_descending));
        self.emit_all(columns.value, emit)
    }

    pub(super) fn absent(
        &self,
        input: &Vector,
        labels: &Labels,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let found = self.only_values(input, steps)?;
        let flag = |step: usize| if is_present(found.value[step]) { ABSENT } else { 1.0 };
        let values = Span::from_fn(0..steps.count, flag);
        emit(Column { identity: Identity::new(labels.clone()), values })
    }
}
