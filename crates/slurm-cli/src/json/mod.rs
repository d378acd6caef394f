//! The `--json` output of `squeue`, `sacct` and `sinfo`, in the shape of Slurm 24.11's data parser.
//! A field that has no meaning in Anthill is left out.

pub(crate) mod jobs;
pub(crate) mod nodes;

use std::io::{self, BufWriter, Write};

use anthill_slurm::CLUSTER;
use anthill_slurm::exit::ExitStatus;
use anyhow::Result;
use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::args::getopt::{self, ParsedOption, UsageError};
use crate::cluster::{VERSION, current_user_name};

const DATA_PARSER: &str = "v0.0.42";

/// Returns whether the options ask for JSON, and refuses any shape other than the one that Anthill
/// has.
pub(crate) fn is_wanted(options: &[ParsedOption]) -> Result<bool, UsageError> {
    let Some(option) = getopt::last(options, "json") else {
        return Ok(false);
    };
    if !["", "latest", DATA_PARSER].contains(&option.text().trim_start_matches("data_parser/")) {
        return Err(option.error(format_args!("Anthill has only the data parser {DATA_PARSER}")));
    }
    Ok(true)
}

/// Builds an object from its fields' paths, such as `time/start`.
fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let mut object = json!({});
    for (path, value) in fields {
        *path.split('/').fold(&mut object, |parent, name| &mut parent[name]) = value;
    }
    object
}

/// Builds a number that may be unset.
fn number(value: Option<impl Into<Value>>) -> Value {
    let is_set = value.is_some();
    let number = value.map_or(json!(0), Into::into);
    json!({"set": is_set, "infinite": false, "number": number})
}

/// Builds a number that is infinite unless it is given.
fn limit(value: Option<impl Into<Value>>) -> Value {
    let mut limit = number(value);
    limit["infinite"] = (limit["set"] == false).into();
    limit
}

fn minutes(seconds: Option<u64>) -> Option<u64> {
    seconds.map(|seconds| seconds.div_ceil(60))
}

/// Returns an instant in Unix seconds. Slurm writes zero for one that is unknown.
fn unix_seconds(at: Option<Timestamp>) -> i64 {
    at.map_or(0, Timestamp::as_second)
}

fn instant(at: Option<Timestamp>) -> Value {
    number(Some(unix_seconds(at)))
}

fn exit_code(ExitStatus { code, signal }: ExitStatus) -> Value {
    let status = match (code, signal) {
        (0, 0) => "SUCCESS",
        (_, 0) => "ERROR",
        _ => "SIGNALED",
    };
    let name = Signal::try_from(signal).map_or("", |it| it.as_str().trim_start_matches("SIG"));
    object([
        ("status", json!([status])),
        ("return_code", number((signal == 0).then_some(code))),
        ("signal/id", number((signal != 0).then_some(signal))),
        ("signal/name", json!(name)),
    ])
}

fn meta() -> Value {
    let mut version = VERSION.split('.');
    let command = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    object([
        ("plugin/data_parser", json!(format!("data_parser/{DATA_PARSER}"))),
        ("client/user", json!(current_user_name())),
        ("command", command.collect()),
        ("slurm/version/major", json!(version.next())),
        ("slurm/version/minor", json!(version.next())),
        ("slurm/version/micro", json!(version.next())),
        ("slurm/release", json!(VERSION)),
        ("slurm/cluster", json!(CLUSTER)),
    ])
}

/// Prints a response whose list is called `name`. The items are written one at a time, because
/// those of a long queue would take gigabytes as one tree.
pub(crate) fn print(name: &str, items: impl Iterator<Item = Value>) -> Result<()> {
    let indented = |value: Value, margin: &str| format!("{value:#}").replace('\n', margin);
    let mut out = BufWriter::new(io::stdout().lock());
    write!(out, "{{\n  \"{name}\": [")?;
    for (place, item) in items.enumerate() {
        write!(out, "{}\n    {}", if place > 0 { "," } else { "" }, indented(item, "\n    "))?;
    }
    writeln!(out, "\n  ],\n  \"meta\": {},", indented(meta(), "\n  "))?;
    writeln!(out, "  \"errors\": [],\n  \"warnings\": []\n}}")?;
    Ok(out.flush()?)
}
