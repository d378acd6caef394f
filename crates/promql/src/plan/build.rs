//! Builds a plan from the parser's tree.

use std::time::{Duration, UNIX_EPOCH};

use promql_parser::parser::{
    AggregateExpr, AtModifier, BinaryExpr, Expr, LabelModifier, Offset, VectorMatchCardinality,
    VectorSelector, token,
};

use super::syntax::{milliseconds, parse_error, too_large};
use super::{
    Aggregation, At, Comparison, Grouping, Join, Operator, Plan, RangeFunction, RangeInput,
    RangeVector, Scalar, SetOperator, Vector, functions,
};
use crate::error::Error;
use crate::selector::Selector;

/// How far back a plain selector looks for a sample. This is Prometheus's default.
const LOOKBACK: Duration = Duration::from_secs(300);
/// The step of a subquery that gives none. This is Prometheus's default evaluation interval.
const DEFAULT_SUBQUERY_STEP: Duration = Duration::from_secs(60);
/// Plans are built and evaluated recursively, so their depth must fit on a thread's stack.
const MAX_DEPTH: usize = 100;

impl Plan {
    pub(crate) fn new(expr: &Expr) -> Result<Self, Error> {
        Self::nested(expr, 0)
    }

    fn nested(expr: &Expr, depth: usize) -> Result<Self, Error> {
        if depth > MAX_DEPTH {
            return Err(too_large(MAX_DEPTH, "levels of nesting"));
        }
        let operands: Vec<&Expr> = match expr {
            Expr::Paren(paren) => vec![&paren.expr],
            Expr::Unary(unary) => vec![&unary.expr],
            Expr::Subquery(subquery) => vec![&subquery.expr],
            Expr::Binary(binary) => vec![&binary.lhs, &binary.rhs],
            Expr::Aggregate(it) => [&*it.expr].into_iter().chain(it.param.as_deref()).collect(),
            Expr::Call(call) => call.args.args.iter().map(|argument| &**argument).collect(),
            _ => Vec::new(),
        };
        let mut plans = Vec::new();
        for operand in operands {
            plans.push(Self::nested(operand, depth + 1)?);
        }
        combine(expr, Operands(plans.into_iter()))
    }
}

/// The plans of an expression's operands, which are taken in order.
pub(super) struct Operands(std::vec::IntoIter<Plan>);

impl Operands {
    pub(super) fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    fn any(&mut self) -> Result<Plan, Error> {
        self.0.next().ok_or_else(|| parse_error("an argument is missing"))
    }

    pub(super) fn vector(&mut self) -> Result<Box<Vector>, Error> {
        let Plan::Vector(vector) = self.any()? else { return Err(expected("instant vector")) };
        Ok(Box::new(vector))
    }

    pub(super) fn range(&mut self) -> Result<Box<RangeVector>, Error> {
        let Plan::Range(range) = self.any()? else { return Err(expected("range vector")) };
        Ok(Box::new(range))
    }

    pub(super) fn scalar(&mut self) -> Result<Scalar, Error> {
        let Plan::Scalar(scalar) = self.any()? else { return Err(expected("scalar")) };
        Ok(scalar)
    }

    pub(super) fn string(&mut self) -> Result<String, Error> {
        let Plan::String(string) = self.any()? else { return Err(expected("string")) };
        Ok(string)
    }

    pub(super) fn label_name(&mut self) -> Result<String, Error> {
        let name = Some(self.string()?).filter(|name| !name.is_empty());
        name.ok_or_else(|| Error::Invalid("invalid label name \"\"".into()))
    }
}

fn expected(kind: &str) -> Error {
    parse_error(format!("expected type {kind}"))
}

pub(super) fn experimental(what: &str) -> Error {
    parse_error(format!("{what} is experimental in Prometheus, and is not supported"))
}

/// Builds the plan of `expr` from those of its operands.
fn combine(expr: &Expr, mut operands: Operands) -> Result<Plan, Error> {
    Ok(match expr {
        Expr::NumberLiteral(number) => Plan::Scalar(Scalar::Number(number.val)),
        Expr::StringLiteral(string) => Plan::String(string.val.clone()),
        Expr::Paren(_) => operands.any()?,
        Expr::Unary(_) => {
            with_scalar(operands.any()?, Operator::Multiply, Plan::Scalar(Scalar::Number(-1.0)))?
        }
        Expr::VectorSelector(selector) => {
            let lookback = Box::new(selected(selector, LOOKBACK)?);
            Plan::Vector(Vector::Windows(RangeFunction::Current, lookback, None))
        }
        Expr::MatrixSelector(matrix) => Plan::Range(selected(&matrix.vs, matrix.range)?),
        Expr::Subquery(subquery) => {
            let step_ms = positive_ms(subquery.step.unwrap_or(DEFAULT_SUBQUERY_STEP))?;
            let input = RangeInput::Subquery { input: *operands.vector()?, step_ms };
            Plan::Range(range_vector(input, subquery.range, &subquery.offset, &subquery.at)?)
        }
        Expr::Binary(expr) => binary(expr, operands)?,
        Expr::Aggregate(expr) => Plan::Vector(aggregate(expr, operands)?),
        Expr::Call(call) => functions::call(&call.func, operands)?,
        Expr::Extension(_) => return Err(experimental("this expression")),
    })
}

fn positive_ms(duration: Duration) -> Result<i64, Error> {
    let positive = Some(milliseconds(duration)?).filter(|&ms| ms > 0);
    positive.ok_or_else(|| parse_error("duration must be greater than 0"))
}

fn selected(selector: &VectorSelector, range: Duration) -> Result<RangeVector, Error> {
    let input = RangeInput::Selector(Selector::new(selector)?);
    range_vector(input, range, &selector.offset, &selector.at)
}

fn range_vector(
    input: RangeInput,
    range: Duration,
    offset: &Option<Offset>,
    at: &Option<AtModifier>,
) -> Result<RangeVector, Error> {
    let offset_ms = match *offset {
        None => 0,
        Some(Offset::Pos(back)) => milliseconds(back)?,
        Some(Offset::Neg(ahead)) => -milliseconds(ahead)?,
    };
    let at = match at {
        None => None,
        Some(AtModifier::Start) => Some(At::Start),
        Some(AtModifier::End) => Some(At::End),
        Some(AtModifier::At(time)) => Some(At::UnixMs(match time.duration_since(UNIX_EPOCH) {
            Ok(after) => milliseconds(after)?,
            Err(before) => -milliseconds(before.duration())?,
        })),
    };
    Ok(RangeVector { input, range_ms: positive_ms(range)?, offset_ms, at })
}

fn grouping(modifier: &LabelModifier) -> Grouping {
    Grouping { names: modifier.labels().labels.clone(), is_inclusive: modifier.is_include() }
}

fn binary(expr: &BinaryExpr, mut operands: Operands) -> Result<Plan, Error> {
    let modifier = expr.modifier.clone().unwrap_or_default();
    if modifier.fill_values.lhs.or(modifier.fill_values.rhs).is_some() {
        return Err(experimental("the fill modifier"));
    }
    let all_labels = Grouping { names: Vec::new(), is_inclusive: false };
    let matching = modifier.matching.as_ref().map_or(all_labels, grouping);
    let compare = if modifier.return_bool { Operator::Bool } else { Operator::Filter };
    let operator = match expr.op.id() {
        token::T_ADD => Operator::Add,
        token::T_SUB => Operator::Subtract,
        token::T_MUL => Operator::Multiply,
        token::T_DIV => Operator::Divide,
        token::T_MOD => Operator::Remainder,
        token::T_POW => Operator::Power,
        token::T_ATAN2 => Operator::Atan2,
        token::T_EQLC => compare(Comparison::Equal),
        token::T_NEQ => compare(Comparison::NotEqual),
        token::T_LSS => compare(Comparison::Less),
        token::T_LTE => compare(Comparison::LessOrEqual),
        token::T_GTR => compare(Comparison::Greater),
        token::T_GTE => compare(Comparison::GreaterOrEqual),
        other => {
            let operator = match other {
                token::T_LAND => SetOperator::And,
                token::T_LOR => SetOperator::Or,
                token::T_LUNLESS => SetOperator::Unless,
                _ => return Err(experimental(&format!("the operator {}", expr.op))),
            };
            let set = Vector::Set(operands.vector()?, operator, matching, operands.vector()?);
            return Ok(Plan::Vector(set));
        }
    };
    match (operands.any()?, operands.any()?) {
        (Plan::Vector(left), Plan::Vector(right)) => {
            let is_one_left = matches!(modifier.card, VectorMatchCardinality::OneToMany(_));
            let (many, one) = if is_one_left { (right, left) } else { (left, right) };
            let copied = modifier.card.labels().map(|copied| copied.labels.clone());
            let join = Join { many, one, is_one_left, operator, matching, copied };
            Ok(Plan::Vector(Vector::Join(Box::new(join))))
        }
        (left, right) => with_scalar(left, operator, right),
    }
}

/// An operator of which at least one operand is a scalar.
fn with_scalar(left: Plan, operator: Operator, right: Plan) -> Result<Plan, Error> {
    let (vector, scalar, is_scalar_left) = match (left, right) {
        (Plan::Scalar(left), Plan::Scalar(right)) => {
            return Ok(Plan::Scalar(Scalar::Binary(Box::new(left), operator, Box::new(right))));
        }
        (Plan::Vector(vector), Plan::Scalar(scalar)) => (Box::new(vector), scalar, false),
        (Plan::Scalar(scalar), Plan::Vector(vector)) => (Box::new(vector), scalar, true),
        _ => return Err(expected("scalar or instant vector")),
    };
    Ok(Plan::Vector(Vector::WithScalar { vector, operator, scalar, is_scalar_left }))
}

fn aggregate(expr: &AggregateExpr, mut operands: Operands) -> Result<Vector, Error> {
    let input = operands.vector()?;
    let aggregation = match expr.op.id() {
        token::T_SUM => Aggregation::Sum,
        token::T_AVG => Aggregation::Mean,
        token::T_COUNT => Aggregation::Count,
        token::T_GROUP => Aggregation::Group,
        token::T_MIN => Aggregation::Minimum,
        token::T_MAX => Aggregation::Maximum,
        token::T_STDVAR => Aggregation::Variance,
        token::T_STDDEV => Aggregation::Deviation,
        token::T_QUANTILE => Aggregation::Quantile(operands.scalar()?),
        token::T_COUNT_VALUES => Aggregation::CountValues(operands.label_name()?),
        token::T_TOPK => Aggregation::Best { count: operands.scalar()?, is_top: true },
        token::T_BOTTOMK => Aggregation::Best { count: operands.scalar()?, is_top: false },
        _ => return Err(experimental(&format!("the aggregation {}", expr.op))),
    };
    let one_group = Grouping { names: Vec::new(), is_inclusive: true };
    Ok(Vector::Aggregate(input, aggregation, expr.modifier.as_ref().map_or(one_group, grouping)))
}
