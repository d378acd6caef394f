//! Selectors, which choose series by their labels.

use promql_parser::parser::VectorSelector;
use regex::Regex;

use crate::error::Error;
use crate::labels::{Labels, METRIC_NAME};

/// The conditions of one selector, such as `up{node=~"gpu.*"}`. All of them must hold.
#[derive(Clone, Debug)]
pub struct Selector {
    matchers: Vec<Matcher>,
}

#[derive(Clone, Debug)]
struct Matcher {
    label: String,
    pattern: Pattern,
    is_negated: bool,
}

#[derive(Clone, Debug)]
enum Pattern {
    Exact(String),
    Regex(Regex),
}

impl Matcher {
    fn accepts(&self, value: &str) -> bool {
        self.is_negated
            != match &self.pattern {
                Pattern::Exact(exact) => exact == value,
                Pattern::Regex(regex) => regex.is_match(value),
            }
    }
}

impl Selector {
    pub(crate) fn new(parsed: &VectorSelector) -> Result<Self, Error> {
        use promql_parser::label::MatchOp;

        if !parsed.matchers.or_matchers.is_empty() {
            return Err(Error::Invalid("parse error: unexpected \"or\" in label matching".into()));
        }
        let name = parsed.name.iter().map(|name| Matcher {
            label: METRIC_NAME.into(),
            pattern: Pattern::Exact(name.clone()),
            is_negated: false,
        });
        let mut matchers = Vec::from_iter(name);
        for matcher in &parsed.matchers.matchers {
            let pattern = match &matcher.op {
                MatchOp::Equal | MatchOp::NotEqual => Pattern::Exact(matcher.value.clone()),
                MatchOp::Re(regex) | MatchOp::NotRe(regex) => {
                    Pattern::Regex(dot_matches_all(regex)?)
                }
            };
            let is_negated = matches!(matcher.op, MatchOp::NotEqual | MatchOp::NotRe(_));
            matchers.push(Matcher { label: matcher.name.clone(), pattern, is_negated });
        }
        Ok(Self { matchers })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matchers.iter().all(|matcher| matcher.accepts(labels.get(&matcher.label)))
    }

    /// Whether a series in which `label` has `value` could match. A source uses this to skip whole
    /// nodes and metrics before it reads them.
    pub fn accepts(&self, label: &str, value: &str) -> bool {
        self.matchers.iter().all(|matcher| matcher.label != label || matcher.accepts(value))
    }

    /// Each label that must equal some value, with that value.
    pub fn required_values(&self) -> impl Iterator<Item = (&str, &str)> {
        self.matchers.iter().filter_map(|matcher| match &matcher.pattern {
            Pattern::Exact(value) if !matcher.is_negated => Some((&*matcher.label, &**value)),
            _ => None,
        })
    }

    /// The value that `label` must equal, if the selector gives one.
    pub fn required_value(&self, label: &str) -> Option<&str> {
        self.required_values().find(|(name, _)| *name == label).map(|(_, value)| value)
    }

    /// The labels that `absent` gives its result: those whose only condition is an equality.
    pub(crate) fn implied_labels(&self) -> Labels {
        let is_single =
            |name: &str| self.matchers.iter().filter(|it| it.label == name).count() == 1;
        self.required_values().filter(|(name, _)| *name != METRIC_NAME && is_single(name)).collect()
    }
}

/// In Prometheus a dot also matches a newline, which it does not in the parser's expressions.
fn dot_matches_all(regex: &Regex) -> Result<Regex, Error> {
    if !regex.as_str().contains('.') {
        return Ok(regex.clone());
    }
    Regex::new(&format!("(?s){regex}"))
        .map_err(|error| Error::Invalid(format!("parse error: {error}")))
}
