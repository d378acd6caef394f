//! Resolves PromQL's functions by name.

use promql_parser::parser::Function;
use regex::RegexBuilder;

use super::build::{Operands, experimental};
use super::syntax::{MAX_REPLACING_REGEX_BYTES, parse_error, regex_too_large};
use super::{
    HistogramFunction, LabelValue, Plan, RangeFunction, RangeInput, RangeVector, Scalar,
    ValueFunction, Vector,
};
use crate::error::Error;
use crate::labels::Labels;

pub(super) fn call(function: &Function, mut operands: Operands) -> Result<Plan, Error> {
    Ok(match function.name {
        name if function.experimental => return Err(experimental(&format!("function {name:?}"))),
        "time" => Plan::Scalar(Scalar::Time),
        "pi" => Plan::Scalar(Scalar::Number(std::f64::consts::PI)),
        "scalar" => Plan::Scalar(Scalar::OfVector(operands.vector()?)),
        name => Plan::Vector(vector_call(name, &mut operands)?),
    })
}

fn vector_call(name: &str, operands: &mut Operands) -> Result<Vector, Error> {
    if let Some(function) = range_function(name) {
        return Ok(Vector::Windows(function, operands.range()?, None));
    }
    if let Some(function) = value_function(name) {
        // A function of the date applies to the step's time if it has no argument.
        let now = || Ok(Box::new(Vector::OfScalar(Scalar::Time)));
        let input = if operands.is_empty() { now() } else { operands.vector() };
        return Ok(Vector::Map(input?, function, Vec::new()));
    }
    Ok(match name {
        "vector" => Vector::OfScalar(operands.scalar()?),
        "predict_linear" => Vector::Windows(
            RangeFunction::PredictLinear,
            operands.range()?,
            Some(operands.scalar()?),
        ),
        "quantile_over_time" => {
            let fraction = operands.scalar()?;
            Vector::Windows(RangeFunction::Quantile, operands.range()?, Some(fraction))
        }
        "round" => {
            let input = operands.vector()?;
            let unit = if operands.is_empty() { Scalar::Number(1.0) } else { operands.scalar()? };
            Vector::Map(input, ValueFunction::Round, vec![unit])
        }
        "clamp" | "clamp_min" | "clamp_max" => {
            let input = operands.vector()?;
            let bounds = match name {
                "clamp_min" => vec![operands.scalar()?, Scalar::Number(f64::INFINITY)],
                "clamp_max" => vec![Scalar::Number(f64::NEG_INFINITY), operands.scalar()?],
                _ => vec![operands.scalar()?, operands.scalar()?],
            };
            Vector::Map(input, ValueFunction::Clamp, bounds)
        }
        "timestamp" => match *operands.vector()? {
            Vector::Windows(RangeFunction::Current, lookback, _) => {
                Vector::Windows(RangeFunction::CurrentTime, lookback, None)
            }
            other => Vector::Map(Box::new(other), ValueFunction::StepTime, Vec::new()),
        },
        "absent" => {
            let input = operands.vector()?;
            let labels = match &*input {
                Vector::Windows(RangeFunction::Current, lookback, _) => implied_labels(lookback),
                _ => Labels::default(),
            };
            Vector::Absent(input, labels)
        }
        "absent_over_time" => {
            let range = operands.range()?;
            let labels = implied_labels(&range);
            Vector::Absent(Box::new(Vector::Windows(RangeFunction::Present, range, None)), labels)
        }
        "sort" | "sort_desc" => {
            Vector::Sort { input: operands.vector()?, is_descending: name == "sort_desc" }
        }
        "label_replace" | "label_join" => {
            let input = operands.vector()?;
            let label = operands.label_name()?;
            let value = if name == "label_join" { joined(operands) } else { replaced(operands) };
            Vector::Relabel { input, label, value: value? }
        }
        "histogram_quantile" => {
            let function = HistogramFunction::Quantile(operands.scalar()?);
            Vector::Histogram(operands.vector()?, function)
        }
        "histogram_fraction" => {
            let function = HistogramFunction::Fraction {
                lower: operands.scalar()?,
                upper: operands.scalar()?,
            };
            Vector::Histogram(operands.vector()?, function)
        }
        _ if name.starts_with("histogram_") => {
            return Err(parse_error(format!(
                "function {name:?} needs native histograms, which are not supported"
            )));
        }
        _ => return Err(parse_error(format!("function {name:?} is not supported"))),
    })
}

fn implied_labels(range: &RangeVector) -> Labels {
    match &range.input {
        RangeInput::Selector(selector) => selector.implied_labels(),
        RangeInput::Subquery { .. } => Labels::default(),
    }
}

fn replaced(operands: &mut Operands) -> Result<LabelValue, Error> {
    let template = operands.string()?;
    let source = operands.string()?;
    let pattern = operands.string()?;
    let mut builder = RegexBuilder::new(&format!("^(?s:{pattern})$"));
    let regex =
        builder.size_limit(MAX_REPLACING_REGEX_BYTES).build().map_err(|error| match error {
            regex::Error::CompiledTooBig(limit) => regex_too_large(limit),
            _ => Error::Invalid(format!(
                "invalid regular expression in label_replace(): {pattern:?}"
            )),
        })?;
    Ok(LabelValue::Replace { source, regex, template })
}

fn joined(operands: &mut Operands) -> Result<LabelValue, Error> {
    let separator = operands.string()?;
    let mut sources = Vec::new();
    while !operands.is_empty() {
        sources.push(operands.label_name()?);
    }
    Ok(LabelValue::Join { sources, separator })
}

/// The functions whose only argument is a range vector.
fn range_function(name: &str) -> Option<RangeFunction> {
    Some(match name {
        "rate" => RangeFunction::Rate,
        "increase" => RangeFunction::Increase,
        "delta" => RangeFunction::Delta,
        "irate" => RangeFunction::InstantRate,
        "idelta" => RangeFunction::InstantDelta,
        "deriv" => RangeFunction::Derivative,
        "changes" => RangeFunction::Changes,
        "resets" => RangeFunction::Resets,
        "first_over_time" => RangeFunction::First,
        "last_over_time" => RangeFunction::Last,
        "present_over_time" => RangeFunction::Present,
        "count_over_time" => RangeFunction::Count,
        "sum_over_time" => RangeFunction::Sum,
        "avg_over_time" => RangeFunction::Mean,
        "min_over_time" => RangeFunction::Minimum,
        "max_over_time" => RangeFunction::Maximum,
        "stdvar_over_time" => RangeFunction::Variance,
        "stddev_over_time" => RangeFunction::Deviation,
        _ => return None,
    })
}

/// The functions whose only argument is an instant vector, and which change each value by itself.
fn value_function(name: &str) -> Option<ValueFunction> {
    use ValueFunction::{Date, Plain};

    Some(match name {
        "abs" => Plain(f64::abs),
        "ceil" => Plain(f64::ceil),
        "floor" => Plain(f64::floor),
        "sgn" => Plain(|value| if value == 0.0 { value } else { value.signum() }),
        "sqrt" => Plain(f64::sqrt),
        "exp" => Plain(f64::exp),
        "ln" => Plain(f64::ln),
        "log2" => Plain(f64::log2),
        "log10" => Plain(f64::log10),
        "sin" => Plain(f64::sin),
        "cos" => Plain(f64::cos),
        "tan" => Plain(f64::tan),
        "asin" => Plain(f64::asin),
        "acos" => Plain(f64::acos),
        "atan" => Plain(f64::atan),
        "sinh" => Plain(f64::sinh),
        "cosh" => Plain(f64::cosh),
        "tanh" => Plain(f64::tanh),
        "asinh" => Plain(f64::asinh),
        "acosh" => Plain(f64::acosh),
        "atanh" => Plain(f64::atanh),
        "deg" => Plain(f64::to_degrees),
        "rad" => Plain(f64::to_radians),
        "year" => Date(|date| date.year()),
        "month" => Date(|date| date.month().into()),
        "days_in_month" => Date(|date| date.days_in_month().into()),
        "day_of_year" => Date(|date| date.day_of_year()),
        "day_of_month" => Date(|date| date.day().into()),
        "day_of_week" => Date(|date| date.weekday().to_sunday_zero_offset().into()),
        "hour" => Date(|date| date.hour().into()),
        "minute" => Date(|date| date.minute().into()),
        _ => return None,
    })
}
