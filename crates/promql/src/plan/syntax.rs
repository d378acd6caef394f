//! Parses a query's text, after refusing input that would make the parser panic, overflow its stack
//! or use too much memory.

use std::borrow::Cow;
use std::sync::LazyLock;

use promql_parser::label::MatchOp;
use promql_parser::parser::Expr;
use promql_parser::util::{parse_duration, parse_str_radix};
use regex::{Regex, RegexBuilder};

use crate::error::Error;

pub(crate) const MAX_QUERY_BYTES: usize = 256 * 1024;
/// The parser's tree is copied and dropped recursively, so its depth must fit on a thread's stack.
pub(crate) const MAX_OPERATORS: usize = 500;
/// Each regular expression can take megabytes to compile.
pub(crate) const MAX_REGEXES: usize = 100;
/// The compiled size that the regular expressions of a query's selectors share equally.
const MAX_MATCHING_REGEX_BYTES: usize = 64 << 20;
/// The compiled size of each regular expression in `label_replace`.
pub(super) const MAX_REPLACING_REGEX_BYTES: usize = 1 << 20;
/// The parser's own limit on the compiled size of each regular expression.
const PARSERS_REGEX_BYTES: usize = 10 << 20;
/// No time or duration is larger than this, about 300,000 years, so their sums cannot overflow.
pub(crate) const MAX_TIME_MS: i64 = 10_000_000_000_000_000;

/// Matches a string, a comment, a word or number, or a symbol.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let quoted = r#""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`[^`]*`|#[^\r\n]*"#;
    Regex::new(&format!(r"{quoted}|[0-9.]+[eE][+-]?[0-9]+|[0-9A-Za-z_.]+|[=!][=~]|\S"))
        .expect("the pattern is valid")
});

pub(crate) fn parse_error(cause: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("parse error: {cause}"))
}

pub(super) fn too_large(limit: usize, what: &str) -> Error {
    Error::Invalid(format!("the query is too large: it has over {limit} {what}"))
}

pub(super) fn regex_too_large(limit: usize) -> Error {
    too_large(limit, "bytes in one compiled regular expression")
}

/// Compiles the quoted `patterns` one at a time, because the parser would hold them all at once,
/// and a few characters can compile to megabytes.
fn check_compiled_sizes(patterns: &[Cow<str>]) -> Result<(), Error> {
    let limit = MAX_MATCHING_REGEX_BYTES / patterns.len().max(1);
    for pattern in patterns.iter().filter(|_| limit < PARSERS_REGEX_BYTES) {
        let alone = promql_parser::parser::parse(&format!("x{{a=~{pattern}}}"));
        if let Expr::VectorSelector(selector) = alone.map_err(parse_error)?
            && let Some(MatchOp::Re(regex)) = selector.matchers.matchers.first().map(|it| &it.op)
            && RegexBuilder::new(regex.as_str()).size_limit(limit).build().is_err()
        {
            return Err(regex_too_large(limit));
        }
    }
    Ok(())
}

/// Puts a raw string in double quotes, because the parser would read escapes even between backticks.
/// Any other token stays as it is.
fn without_backticks(token: &str) -> Cow<'_, str> {
    let Some(raw) = token.strip_prefix('`').and_then(|rest| rest.strip_suffix('`')) else {
        return token.into();
    };
    format!("\"{}\"", raw.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n")).into()
}

pub(crate) fn parse(text: &str) -> Result<Expr, Error> {
    if text.len() > MAX_QUERY_BYTES {
        return Err(too_large(MAX_QUERY_BYTES, "bytes"));
    }
    let mut accepted = String::new();
    let mut copied_bytes = 0;
    let mut operators = 0;
    let mut regexes = 0;
    let mut patterns = Vec::new();
    let mut is_pattern = false;
    let mut is_in_brackets = false;
    let mut is_offset = false;
    let mut expects_label = false;
    for found in TOKEN.find_iter(text).filter(|found| !found.as_str().starts_with('#')) {
        let token = found.as_str().to_ascii_lowercase();
        // The parser panics on a number of seconds that does not fit in a `Duration`.
        if (is_in_brackets || is_offset) && number(&token).is_some_and(is_out_of_range) {
            return Err(parse_error("duration out of range"));
        }
        // Dashboards often fill in `offset 0s`, which the parser accepts only as `offset 0`.
        let spelling = match &*token {
            "0ms" | "0s" | "0m" | "0h" | "0d" | "0w" | "0y" if is_offset => "0".into(),
            _ => without_backticks(found.as_str()),
        };
        // The parser refuses a string that is not UTF-8, but does not say which string it was.
        let is_string = spelling.len() > 1 && spelling.starts_with(['"', '\'']);
        if expects_label && is_string && promql_parser::parser::parse(&spelling).is_err() {
            return Err(Error::Invalid(format!("invalid label name {spelling:.100}")));
        }
        expects_label = token == "count_values" || (expects_label && !is_string);
        accepted.extend([&text[copied_bytes..found.start()], &*spelling]);
        copied_bytes = found.end();
        is_offset = token == "offset" || (is_offset && matches!(&*token, "+" | "-"));
        patterns.extend(is_pattern.then_some(spelling));
        is_pattern = matches!(&*token, "=~" | "!~");
        match &*token {
            "[" | "]" => is_in_brackets = token == "[",
            "=~" | "!~" | "label_replace" => regexes += 1,
            "(" | "+" | "-" | "*" | "/" | "%" | "^" | "<" | ">" | "==" | "!=" | "and" | "or"
            | "unless" | "atan2" => operators += 1,
            _ => {}
        }
    }
    if operators > MAX_OPERATORS {
        return Err(too_large(MAX_OPERATORS, "operators and parentheses"));
    }
    if regexes > MAX_REGEXES {
        return Err(too_large(MAX_REGEXES, "regular expressions"));
    }
    check_compiled_sizes(&patterns)?;
    accepted.push_str(&text[copied_bytes..]);
    promql_parser::parser::parse(&accepted).map_err(parse_error)
}

fn number(token: &str) -> Option<f64> {
    // `parse_str_radix` panics on an `x` in a word that does not begin with a zero.
    if token.starts_with('0') { parse_str_radix(token).ok() } else { token.parse().ok() }
}

fn is_out_of_range(seconds: f64) -> bool {
    !(0.0..=(MAX_TIME_MS / 1000) as f64).contains(&seconds)
}

/// Reads a duration such as `1h30m`, or a number of seconds, in milliseconds.
pub fn parse_duration_ms(text: &str) -> Option<i64> {
    if text.parse().is_ok_and(is_out_of_range) {
        return None;
    }
    milliseconds(parse_duration(text).ok()?).ok()
}

pub(super) fn milliseconds(duration: std::time::Duration) -> Result<i64, Error> {
    let rounded = i64::try_from((duration.as_micros() + 500) / 1000).ok();
    rounded.filter(|&ms| ms <= MAX_TIME_MS).ok_or_else(|| parse_error("duration out of range"))
}
