//! The queries that a script makes of its subject, such as `node.avg("load1", "5m")`.
//!
//! Queries are found when the script is compiled, so that only the series that some script needs
//! are kept or sent, and the answers are ready before it is called.

use anthill_formats::prometheus::parse::{self, Labels};
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::units::parse_duration;
use rhai::{AST, ASTNode, Expr, ImmutableString, Position};

use super::snapshot::Fact;

const MAX_QUERIES: usize = 16;
const MAX_WINDOW_SECONDS: u64 = 24 * 3600;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum QueryFunction {
    Value,
    Lowest,
    Sum,
    Absent,
    Avg,
    Min,
    Max,
    Increase,
    Rate,
    /// The texts of failing checks. Each query of a check's status implies this one.
    CheckText,
}

pub(super) const INSTANT_FUNCTIONS: [(&str, QueryFunction); 4] = [
    ("value", QueryFunction::Value),
    ("lowest", QueryFunction::Lowest),
    ("sum", QueryFunction::Sum),
    ("absent", QueryFunction::Absent),
];
pub(super) const WINDOW_FUNCTIONS: [(&str, QueryFunction); 5] = [
    ("avg", QueryFunction::Avg),
    ("min", QueryFunction::Min),
    ("max", QueryFunction::Max),
    ("increase", QueryFunction::Increase),
    ("rate", QueryFunction::Rate),
];

#[derive(Debug, PartialEq)]
pub(super) struct MetricQuery {
    pub(super) function: QueryFunction,
    /// The query's arguments, as written in the script.
    pub(super) written: Vec<ImmutableString>,
    pub(super) metric: String,
    labels: Labels,
    /// Zero if the query has no window.
    pub(super) window_seconds: i64,
    pub(super) is_fact: bool,
}

#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum QueryError {
    #[error("write the metric and any window in quotes, or as constants")]
    NotConstant,
    #[error("write a metric's name, and any labels as {{mount='/home'}}")]
    TextAfterSelector,
    /// The parser's message about a selector or a window.
    #[error("{0}")]
    Syntax(String),
    #[error("a window may be at most a day")]
    WindowTooLong,
    #[error("a script may make at most {MAX_QUERIES} different metric queries")]
    TooMany,
}

impl MetricQuery {
    fn parse(function: QueryFunction, arguments: &[Expr]) -> Result<Self, QueryError> {
        let literal = |argument: &Expr| match argument {
            Expr::StringConstant(text, _) => Ok(text.clone()),
            _ => Err(QueryError::NotConstant),
        };
        let written = arguments.iter().map(literal).collect::<Result<Vec<_>, _>>()?;
        let (name, labels, rest) = parse::parse_selector(written[0].trim())
            .map_err(|error| QueryError::Syntax(error.to_string()))?;
        if !rest.is_empty() {
            return Err(QueryError::TextAfterSelector);
        }
        let window = written.get(1).map(|text| parse_duration(text)).transpose();
        let window = window.map_err(|error| QueryError::Syntax(error.to_string()))?.unwrap_or(0);
        if window > MAX_WINDOW_SECONDS {
            return Err(QueryError::WindowTooLong);
        }
        let lower = name.to_ascii_lowercase();
        let is_fact = Fact::is_named(&lower);
        let metric =
            if is_fact || metric::built_in(&lower).is_some() { lower } else { name.into() };
        Ok(Self { function, metric, labels, window_seconds: window as i64, is_fact, written })
    }

    /// If this query reads the status of some checks, the query for the same checks' texts.
    fn implied_text_query(&self) -> Option<Self> {
        (self.metric == metric::CHECK_STATUS).then(|| Self {
            function: QueryFunction::CheckText,
            written: Vec::new(),
            metric: metric::CHECK_TEXT.name.into(),
            labels: self.labels.clone(),
            window_seconds: 0,
            is_fact: false,
        })
    }

    /// Whether the query applies to the series `key`.
    ///
    /// A job's script reads the job's own series of a metric if there are any, and otherwise its
    /// nodes'. A node's script reads its jobs' series for a metric that only jobs have.
    pub(super) fn covers(&self, key: &SeriesKey, is_for_jobs: bool) -> bool {
        let wants_jobs = |name| {
            if is_for_jobs { metric::is_job_metric(name) } else { !metric::is_node_metric(name) }
        };
        key.metric == self.metric
            && key.job.is_some() == wants_jobs(&self.metric)
            && self.labels.iter().all(|(name, value)| key.label(name) == Some(value))
    }
}

/// Finds the script's distinct queries. An error comes with its position in the script.
pub(super) fn find_queries(script: &AST) -> Result<Vec<MetricQuery>, (QueryError, Position)> {
    let mut queries = Vec::<MetricQuery>::new();
    let mut error = None;
    script.walk(&mut |path| {
        let Some(ASTNode::Expr(Expr::MethodCall(call, position))) = path.last() else {
            return true;
        };
        let functions: &[_] = match call.args.len() {
            1 => &INSTANT_FUNCTIONS,
            2 => &WINDOW_FUNCTIONS,
            _ => &[],
        };
        let Some((_, function)) = functions.iter().find(|(name, _)| call.name == *name) else {
            return true;
        };
        match MetricQuery::parse(*function, &call.args) {
            Ok(query) if queries.contains(&query) => {}
            Ok(query) if queries.len() < MAX_QUERIES => queries.push(query),
            Ok(_) => error = Some((QueryError::TooMany, *position)),
            Err(why) => error = Some((why, *position)),
        }
        error.is_none()
    });
    for query in Vec::from_iter(queries.iter().filter_map(MetricQuery::implied_text_query)) {
        if !queries.contains(&query) {
            queries.push(query);
        }
    }
    error.map_or(Ok(queries), Err)
}
