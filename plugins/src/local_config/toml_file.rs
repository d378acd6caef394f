//! Parses the TOML files that admins write, and the kinds of value in them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::encoding::disk::{FileError, PathContext};
use anthill_protocol::units::parse_duration;
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use toml::Value;

use crate::delivery::permissions::PermissionError;

#[derive(Debug, thiserror::Error)]
pub enum TomlFileError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Permission(#[from] PermissionError),
    #[error("{0} is over 1 MiB")]
    TooLarge(PathBuf),
    #[error("{path}, line {line}: {why}")]
    Invalid { path: PathBuf, line: usize, why: String },
}

/// Parses a TOML file. The error names the file and the line.
pub fn from_toml<T: DeserializeOwned>(path: &Path) -> Result<T, TomlFileError> {
    let text = std::fs::read_to_string(path).at(path)?;
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let line = before.matches('\n').count() + 1;
        let why = error.message().trim().replace('\n', "; ");
        // A no-break space comes with text copied from a web page, and looks like an ordinary one.
        let is_odd = text.lines().nth(line - 1).is_some_and(|line| line.contains('\u{a0}'));
        let hint = if is_odd { "; the line has a no-break space, so type it again" } else { "" };
        TomlFileError::Invalid { path: path.into(), line, why: why + hint }
    })
}

/// Deserializes any TOML value as text, so that quotes are optional.
pub fn deserialize_as_text<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let value = Value::deserialize(value)?;
    Ok(value.as_str().map_or_else(|| value.to_string(), str::to_owned))
}

pub(crate) fn count<'de, D: Deserializer<'de>>(value: D) -> Result<Option<usize>, D::Error> {
    deserialize_as_text(value)?
        .trim()
        .parse()
        .map(Some)
        .map_err(|_| D::Error::custom("write a whole number"))
}

/// Deserializes a duration. A bare number is seconds.
pub(crate) fn duration<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Duration>, D::Error> {
    let text = deserialize_as_text(value)?;
    let seconds = parse_duration(&text).or_else(|_| parse_duration(&format!("{text}s")));
    Ok(Some(Duration::from_secs(seconds.map_err(D::Error::custom)?)))
}

/// Deserializes a command line: either a list, or one string that is split as a shell would, though
/// no shell runs it.
pub(crate) fn words<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    let words: Option<Vec<String>> = match Value::deserialize(value)? {
        Value::String(line) => shlex::split(&line),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(Into::into)).collect(),
        _ => None,
    };
    let how = "write a program's path, beginning with /, and any arguments";
    let is_valid = |words: &Vec<String>| words.first().is_some_and(|first| first.starts_with('/'));
    words.filter(is_valid).ok_or(D::Error::custom(how))
}

pub(crate) fn url<'de, D: Deserializer<'de>>(value: D) -> Result<String, D::Error> {
    let url = String::deserialize(value)?.trim().to_owned();
    crate::delivery::http::check_url(&url).map(|_| url).map_err(D::Error::custom)
}
