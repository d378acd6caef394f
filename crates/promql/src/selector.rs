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
        let others = parsed.matchers.matchers.iter().map(|matcher| Matcher {
            label: matcher.name.clone(),
            pattern: match &matcher.op {
                MatchOp::Equal | MatchOp::NotEqual => Pattern::Exact(matcher.value.clone()),
                MatchOp::Re(regex) | MatchOp::NotRe(regex) => Pattern::Regex(regex.clone()),
            },
            is_negated: matches!(matcher.op, MatchOp::NotEqual | MatchOp::NotRe(_)),
        });
        Ok(Self { matchers: name.chain(others).collect() })
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matchers.iter().all(|matcher| matcher.accepts(labels.get(&matcher.label)))
    }

    /// Whether a series in which `label` has `value` could match. A source uses this to skip whole
    /// nodes and metrics before it reads them.
    pub fn accepts(&self, label: &str, value: &str) -> bool {
        self.matchers.iter().all(|matcher| matcher.label != label || matcher.accepts(value))
    }

    /// The value that `label` must equal, if the selector gives one.
    pub fn required_value(&self, label: &str) -> Option<&str> {
        self.matchers.iter().find_map(|matcher| match &matcher.pattern {
            Pattern::Exact(value) if matcher.label == label && !matcher.is_negated => {
                Some(&**value)
            }
            _ => None,
        })
    }
}
