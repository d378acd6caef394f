//! A query as a typed tree, in which functions are resolved and regular expressions compiled.
//! Whatever is not supported is refused while the tree is built, before any data is read.

mod build;
mod functions;
pub(crate) mod syntax;

use regex::Regex;

use crate::labels::{Labels, METRIC_NAME};
use crate::selector::Selector;

#[derive(Clone, Debug)]
pub(crate) enum Plan {
    String(String),
    Scalar(Scalar),
    Vector(Vector),
    Range(RangeVector),
}

#[derive(Clone, Debug)]
pub(crate) enum Scalar {
    Number(f64),
    Time,
    Binary(Box<Scalar>, Operator, Box<Scalar>),
    OfVector(Box<Vector>),
}

#[derive(Clone, Debug)]
pub(crate) enum Vector {
    /// A function of each series' windows. A plain selector is treated as a function of its
    /// lookback window.
    Windows(RangeFunction, Box<RangeVector>, Option<Scalar>),
    /// A function of each value, and of the scalar arguments.
    Map(Box<Vector>, ValueFunction, Vec<Scalar>),
    WithScalar {
        vector: Box<Vector>,
        operator: Operator,
        scalar: Scalar,
        is_scalar_left: bool,
    },
    Join(Box<Join>),
    Set(Box<Vector>, SetOperator, Grouping, Box<Vector>),
    Aggregate(Box<Vector>, Aggregation, Grouping),
    Relabel {
        input: Box<Vector>,
        label: String,
        value: LabelValue,
    },
    Histogram(Box<Vector>, HistogramFunction),
    Sort {
        input: Box<Vector>,
        is_descending: bool,
    },
    Absent(Box<Vector>, Labels),
    OfScalar(Scalar),
}

impl Vector {
    /// Whether the order of the series comes from `sort`, `topk` or the like, and must be kept.
    pub(crate) fn is_ordered(&self) -> bool {
        match self {
            Self::Sort { .. } | Self::Aggregate(_, Aggregation::Best { .. }, _) => true,
            Self::Map(input, ..)
            | Self::WithScalar { vector: input, .. }
            | Self::Set(input, ..)
            | Self::Relabel { input, .. } => input.is_ordered(),
            Self::Join(join) => join.many.is_ordered(),
            Self::Windows(..)
            | Self::Aggregate(..)
            | Self::Histogram(..)
            | Self::Absent(..)
            | Self::OfScalar(_) => false,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct RangeVector {
    pub(crate) input: RangeInput,
    pub(crate) range_ms: i64,
    pub(crate) offset_ms: i64,
    pub(crate) at: Option<At>,
}

#[derive(Clone, Debug)]
pub(crate) enum RangeInput {
    Selector(Selector),
    Subquery { input: Vector, step_ms: i64 },
}

/// The time that an `@` modifier names.
#[derive(Clone, Copy, Debug)]
pub(crate) enum At {
    Start,
    End,
    UnixMs(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RangeFunction {
    /// The last sample's value, as a plain selector gives it. A stale marker gives no value.
    Current,
    /// The last sample's time, as `timestamp` of a plain selector gives it. A stale marker gives no
    /// value.
    CurrentTime,
    Rate,
    Increase,
    Delta,
    InstantRate,
    InstantDelta,
    Derivative,
    PredictLinear,
    Changes,
    Resets,
    First,
    Last,
    Present,
    Count,
    Sum,
    Mean,
    Minimum,
    Maximum,
    Variance,
    Deviation,
    Quantile,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum ValueFunction {
    Plain(fn(f64) -> f64),
    /// A field of the date, in UTC, whose Unix time is the value.
    Date(fn(jiff::civil::DateTime) -> i16),
    Round,
    Clamp,
    /// The step's time, whatever the value.
    StepTime,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Power,
    Atan2,
    /// Keeps the values for which the comparison holds.
    Filter(Comparison),
    /// Gives 1 where the comparison holds, and 0 elsewhere.
    Bool(Comparison),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Comparison {
    Equal,
    NotEqual,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SetOperator {
    And,
    Or,
    Unless,
}

/// An operator between two vectors. Each series of `many` is paired with one series of `one`.
#[derive(Clone, Debug)]
pub(crate) struct Join {
    pub(crate) many: Vector,
    pub(crate) one: Vector,
    /// Whether `one` is the left operand, as it is with `group_right`.
    pub(crate) is_one_left: bool,
    pub(crate) operator: Operator,
    pub(crate) matching: Grouping,
    /// The labels that `group_left` or `group_right` copies, or `None` for a one-to-one match.
    pub(crate) copied: Option<Vec<String>>,
}

/// The labels that make a group: `by` or `on` some labels, or `without` or `ignoring` them.
#[derive(Clone, Debug)]
pub(crate) struct Grouping {
    pub(crate) names: Vec<String>,
    pub(crate) is_inclusive: bool,
}

impl Grouping {
    /// Whether the list of names lets the label `name` through.
    pub(crate) fn keeps(&self, name: &str) -> bool {
        self.names.iter().any(|listed| listed == name) == self.is_inclusive
    }

    /// The labels of the group that a series belongs to. The metric name counts only if listed.
    pub(crate) fn key(&self, labels: &Labels) -> Labels {
        labels.filtered(|name| self.keeps(name) && (self.is_inclusive || name != METRIC_NAME))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Aggregation {
    Sum,
    Mean,
    Count,
    Minimum,
    Maximum,
    Variance,
    Quantile(Scalar),
    Deviation,
    Group,
    CountValues(String),
    /// `topk` or `bottomk`.
    Best {
        count: Scalar,
        is_top: bool,
    },
}

/// Where `label_replace` or `label_join` gets a label's new value.
#[derive(Clone, Debug)]
pub(crate) enum LabelValue {
    Replace { source: String, regex: Regex, template: String },
    Join { sources: Vec<String>, separator: String },
}

#[derive(Clone, Debug)]
pub(crate) enum HistogramFunction {
    Quantile(Scalar),
    Fraction { lower: Scalar, upper: Scalar },
}
