//! Binary operators, and the matching of one vector's series with another's.

use rustc_hash::FxHashMap;

use super::aggregate::Groups;
use super::{Emit, Evaluator};
use crate::column::{ABSENT, Column, Identity, Span, Steps};
use crate::error::Error;
use crate::labels::{Labels, METRIC_NAME};
use crate::plan::{Comparison, Grouping, Join, Operator, Scalar, SetOperator, Vector};

impl Comparison {
    #[inline]
    fn holds(self, left: f64, right: f64) -> bool {
        match self {
            Self::Equal => left == right,
            Self::NotEqual => left != right,
            Self::Less => left < right,
            Self::LessOrEqual => left <= right,
            Self::Greater => left > right,
            Self::GreaterOrEqual => left >= right,
        }
    }
}

impl Operator {
    /// A filter gives `kept` if its comparison holds, and otherwise [`ABSENT`].
    #[inline]
    pub(super) fn apply(self, left: f64, right: f64, kept: f64) -> f64 {
        match self {
            Self::Add => left + right,
            Self::Subtract => left - right,
            Self::Multiply => left * right,
            Self::Divide => left / right,
            Self::Remainder => left % right,
            Self::Power => left.powf(right),
            Self::Atan2 => left.atan2(right),
            Self::Filter(comparison) if comparison.holds(left, right) => kept,
            Self::Filter(_) => ABSENT,
            Self::Bool(comparison) => f64::from(comparison.holds(left, right)),
        }
    }
}

impl Join {
    fn result_identity(&self, many: &Identity, one: &Identity) -> Identity {
        let is_comparison = matches!(self.operator, Operator::Filter(_) | Operator::Bool(_));
        let mut labels = many.labels.filtered(|name| {
            (is_comparison || name != METRIC_NAME)
                && (self.copied.is_some() || self.matching.keeps(name))
        });
        for name in self.copied.iter().flatten() {
            labels.copy_from(&one.labels, name);
        }
        let drops_name = matches!(self.operator, Operator::Bool(_));
        Identity { labels, drops_name: drops_name || (is_comparison && many.drops_name) }
    }

    fn result_values(&self, many: &Span<f64>, one: &Span<f64>) -> Span<f64> {
        let shared = many.first.max(one.first)..many.steps().end.min(one.steps().end);
        Span::from_fn(shared, |step| match (many.value(step), one.value(step)) {
            (Some(many), Some(one)) if self.is_one_left => self.operator.apply(one, many, one),
            (Some(many), Some(one)) => self.operator.apply(many, one, many),
            _ => ABSENT,
        })
    }

    /// The error for a step at which `many` has a series, and a group of `one` has several.
    fn duplicate_error(&self, group: &[&Column], step: usize) -> Error {
        let present = group.iter().filter(|one| one.values.value(step).is_some());
        let names = Vec::from_iter(present.take(2).map(|one| one.identity.labels.to_string()));
        Error::Execution(format!(
            "found duplicate series for the match group {} on the {} hand-side of the operation: \
             [{}];many-to-many matching not allowed: matching labels must be unique on one side",
            self.matching.key(&group[0].identity.labels),
            if self.is_one_left { "left" } else { "right" },
            names.join(", ")
        ))
    }

    fn multiple_matches_error(&self) -> Error {
        let cause = match self.copied {
            None => "many-to-one matching must be explicit (group_left/group_right)",
            Some(_) => "grouping labels must ensure unique matches",
        };
        Error::Execution(format!("multiple matches for labels: {cause}"))
    }
}

/// The steps at which some group has two series, each with one such group.
fn duplicate_steps<'a>(
    groups: &'a FxHashMap<Labels, Vec<&'a Column>>,
) -> FxHashMap<usize, &'a [&'a Column]> {
    let mut duplicates = FxHashMap::default();
    for group in groups.values().filter(|group| group.len() > 1) {
        let mut seen = Span::default();
        for values in group.iter().map(|one| &one.values) {
            let (seen, _) = seen.cover(values.steps(), false);
            for (step, _) in values.present() {
                if std::mem::replace(&mut seen[step - values.first], true) {
                    duplicates.insert(step, &group[..]);
                }
            }
        }
    }
    duplicates
}

impl Evaluator<'_> {
    pub(super) fn with_scalar(
        &self,
        vector: &Vector,
        operator: Operator,
        scalar: &Scalar,
        is_scalar_left: bool,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let scalars = self.scalar(scalar, steps)?;
        self.vector(vector, steps, &|mut column| {
            column.values.update(|step, value| {
                let scalar = scalars.value[step];
                let (left, right) = if is_scalar_left { (scalar, value) } else { (value, scalar) };
                operator.apply(left, right, value)
            });
            column.identity.drops_name |= !matches!(operator, Operator::Filter(_));
            emit(column)
        })
    }

    /// Holds the side with one series for each group, and streams the other side past it.
    pub(super) fn join(&self, join: &Join, steps: Steps, emit: Emit<'_>) -> Result<(), Error> {
        let ones = self.collect(&join.one, steps)?;
        let mut groups = FxHashMap::<Labels, Vec<&Column>>::default();
        for one in &ones.value {
            groups.entry(join.matching.key(&one.identity.labels)).or_default().push(one);
        }
        let duplicates = duplicate_steps(&groups);
        let matched = Groups::<bool>::new(self);
        self.vector(&join.many, steps, &|many| {
            if !duplicates.is_empty()
                && let Some((step, group)) =
                    many.values.present().find_map(|(step, _)| Some((step, duplicates.get(&step)?)))
            {
                return Err(join.duplicate_error(group, step));
            }
            let key = join.matching.key(&many.identity.labels);
            for one in groups.get(&key).into_iter().flatten() {
                let values = join.result_values(&many.values, &one.values);
                if !values.has_values() {
                    continue;
                }
                let identity = join.result_identity(&many.identity, &one.identity);
                let unique = if join.copied.is_some() { &identity.labels } else { &key };
                let mut is_repeated = false;
                matched.add(Identity::new(unique.clone()), &values, |_, is_matched, _| {
                    is_repeated |= std::mem::replace(is_matched, true);
                })?;
                if is_repeated {
                    return Err(join.multiple_matches_error());
                }
                emit(Column { identity, values })?;
            }
            Ok(())
        })
    }

    /// Notes at which steps each group of one side has a series, and filters the other side by that.
    pub(super) fn set(
        &self,
        [left, right]: [&Vector; 2],
        operator: SetOperator,
        matching: &Grouping,
        steps: Steps,
        emit: Emit<'_>,
    ) -> Result<(), Error> {
        let is_union = operator == SetOperator::Or;
        let (noted, filtered) = if is_union { (left, right) } else { (right, left) };
        let key = |column: &Column| Identity::new(matching.key(&column.identity.labels));
        let presence = Groups::<bool>::new(self);
        self.vector(noted, steps, &|column| {
            presence.add(key(&column), &column.values, |_, is_present, _| *is_present = true)?;
            if is_union { emit(column) } else { Ok(()) }
        })?;
        let groups = presence.finish();
        let presence = FxHashMap::from_iter(groups.value);
        self.vector(filtered, steps, &|mut column| {
            let group = presence.get(&key(&column));
            column.values.update(|step, value| {
                let is_matched = group.and_then(|group| group.get(step)) == Some(&true);
                if is_matched == (operator == SetOperator::And) { value } else { ABSENT }
            });
            if column.values.has_values() { emit(column) } else { Ok(()) }
        })
    }
}
