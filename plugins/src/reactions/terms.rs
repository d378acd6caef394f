//! The questions that a script asks of its subject, such as `node.avg("load1", "5m")`.
//!
//! They are found when it is compiled, so that only what some script needs is kept or sent, and the
//! answers are ready before it is called.

use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::units::parse_duration;
use rhai::{AST, ASTNode, Expr, ImmutableString};

use super::Fact;
use crate::sensors::prometheus::{self, Labels};

const MAX_TERMS: usize = 16;
const LONGEST_WINDOW_SECONDS: u64 = 24 * 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Function {
    Value,
    Lowest,
    Sum,
    Absent,
    Avg,
    Min,
    Max,
    Increase,
    Rate,
}

pub(super) const OF_NOW: [(&str, Function); 4] = [
    ("value", Function::Value),
    ("lowest", Function::Lowest),
    ("sum", Function::Sum),
    ("absent", Function::Absent),
];
pub(super) const OF_WINDOWS: [(&str, Function); 5] = [
    ("avg", Function::Avg),
    ("min", Function::Min),
    ("max", Function::Max),
    ("increase", Function::Increase),
    ("rate", Function::Rate),
];

#[derive(Debug, PartialEq)]
pub(super) struct Term {
    pub(super) function: Function,
    /// Its arguments, as written.
    pub(super) written: Vec<ImmutableString>,
    pub(super) metric: String,
    labels: Labels,
    /// Zero if it has none.
    pub(super) window_seconds: i64,
    pub(super) is_fact: bool,
}

impl Term {
    fn read(function: Function, arguments: &[Expr]) -> Result<Self, String> {
        let literal = |argument: &Expr| match argument {
            Expr::StringConstant(text, _) => Ok(text.clone()),
            _ => Err("write the metric and any window in quotes, or as constants"),
        };
        let written = arguments.iter().map(literal).collect::<Result<Vec<_>, _>>()?;
        let (name, labels, rest) = prometheus::selector(written[0].trim())?;
        if !rest.is_empty() {
            return Err("write a metric's name, and any labels as {mount='/home'}".into());
        }
        let window = written.get(1).map(|text| parse_duration(text)).transpose();
        let window = window.map_err(|error| error.to_string())?.unwrap_or(0);
        if window > LONGEST_WINDOW_SECONDS {
            return Err("a window may be up to a day".into());
        }
        let lower = name.to_ascii_lowercase();
        let is_fact = Fact::is_named(&lower);
        let metric =
            if is_fact || metric::built_in(&lower).is_some() { lower } else { name.into() };
        Ok(Self { function, metric, labels, window_seconds: window as i64, is_fact, written })
    }

    /// A job has its own series of a metric where there are such, and otherwise its nodes'. A node
    /// has its jobs' series of a metric that only jobs have.
    pub(super) fn covers(&self, key: &SeriesKey, is_for_jobs: bool) -> bool {
        let wants_jobs =
            |name| if is_for_jobs { metric::is_of_jobs(name) } else { !metric::is_of_nodes(name) };
        key.metric == self.metric
            && key.job.is_some() == wants_jobs(&self.metric)
            && self.labels.iter().all(|(name, value)| key.label(name) == Some(value))
    }
}

/// Each once. An error names its line.
pub(super) fn find(script: &AST) -> Result<Vec<Term>, String> {
    let (mut terms, mut error) = (Vec::new(), None);
    script.walk(&mut |path| {
        let Some(ASTNode::Expr(Expr::MethodCall(call, position))) = path.last() else {
            return true;
        };
        let functions: &[_] = match call.args.len() {
            1 => &OF_NOW,
            2 => &OF_WINDOWS,
            _ => &[],
        };
        let Some((_, function)) = functions.iter().find(|(name, _)| call.name == *name) else {
            return true;
        };
        match Term::read(*function, &call.args) {
            Ok(term) if terms.contains(&term) => {}
            Ok(term) if terms.len() < MAX_TERMS => terms.push(term),
            Ok(_) => {
                error = Some(format!("it may ask {MAX_TERMS} different questions ({position})"))
            }
            Err(why) => error = Some(format!("{why} ({position})")),
        }
        error.is_none()
    });
    error.map_or(Ok(terms), Err)
}
