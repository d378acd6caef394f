//! Formats figures for the templates. An unknown figure is shown as a dash, never as zero.

use std::borrow::Borrow;
use std::fmt::Display;

use anthill_protocol::api::view::{JobView, NodeView};
use anthill_protocol::job::stacks::Activity;
use anthill_protocol::units::{format_duration, format_hours, format_size};

const UNKNOWN: &str = "–";

pub(crate) fn size(bytes: impl Borrow<Option<u64>>) -> String {
    bytes.borrow().map_or(UNKNOWN.into(), format_size)
}

pub(crate) fn duration(seconds: impl Borrow<Option<f64>>) -> String {
    seconds.borrow().map_or(UNKNOWN.into(), format_duration)
}

pub(crate) fn energy(joules: impl Borrow<Option<f64>>) -> String {
    known(&joules.borrow().map(anthill_protocol::units::format_energy))
}

pub(crate) fn cores(cores: impl Borrow<Option<f64>>) -> String {
    cores.borrow().map_or(UNKNOWN.into(), |cores| format!("{cores:.2}"))
}

pub(crate) fn known(value: &Option<impl Display>) -> String {
    value.as_ref().map_or(UNKNOWN.into(), ToString::to_string)
}

/// Turns a message into a sentence, with a capital letter and a full stop.
pub(crate) fn sentence(message: &str) -> String {
    let mut letters = message.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).chain(['.']).collect()
}

/// Replaces underscores with spaces, so that `out_of_memory` becomes `out of memory`.
pub(crate) fn spaced(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

pub(crate) fn nodes(names: &[anthill_protocol::Name]) -> String {
    anthill_protocol::ids::hosts::fold(names)
}

pub(crate) fn percent(share: impl Borrow<Option<f64>>) -> String {
    share.borrow().map_or(UNKNOWN.into(), |share| format!("{:.0}%", 100.0 * share))
}

pub(crate) fn hours(seconds: impl Borrow<Option<f64>>) -> String {
    seconds.borrow().map_or(UNKNOWN.into(), format_hours)
}

/// Whether a table of these jobs has a column for findings.
pub(crate) fn has_findings(jobs: &[JobView]) -> bool {
    jobs.iter().any(|job| job.finding_labels.is_some())
}

/// Names a kind of finding, or one figure of its evidence, so that `idle_cpus` becomes `idle CPUs`.
pub(crate) fn term(name: &str) -> String {
    let words = name.split('_').map(|word| match word {
        "io" => "I/O".into(),
        "python" => "Python".into(),
        "mpi" => "MPI".into(),
        _ => word.replace("cpu", "CPU").replace("gpu", "GPU"),
    });
    words.collect::<Vec<_>>().join(" ")
}

/// Formats one figure of a finding's evidence, in the unit that its name ends with.
pub(crate) fn figure(name: &str, value: &f64) -> String {
    let (name, value) = match name.rsplit_once('_') {
        _ if name.ends_with("bytes_per_second") => {
            ("rate", format!("{}/s", format_size(*value as u64)))
        }
        Some((name, "bytes")) => (name, format_size(*value as u64)),
        Some((name, "seconds")) => (name, format_duration(*value)),
        _ => (name, ((value * 100.0).round() / 100.0).to_string()),
    };
    format!("{} {value}", term(name))
}

/// Returns how busy a node is, as a percentage of the CPUs that it offers.
pub(crate) fn load(node: &NodeView) -> f64 {
    (100.0 * node.cpu_used_cores.unwrap_or(0.0) / f64::from(node.cpus.max(1))).min(100.0).round()
}

pub(crate) fn limit(seconds: impl Borrow<Option<u64>>) -> String {
    seconds.borrow().map_or("none".into(), |seconds| format_duration(seconds as f64))
}

pub(crate) fn part(share: impl Borrow<f64>) -> String {
    percent(Some(*share.borrow()))
}

/// Returns an activity's colour in the style sheet.
pub(crate) fn activity_colour(activity: impl Borrow<Activity>) -> String {
    format!("var(--activity-{})", *activity.borrow() as u8)
}

pub(crate) fn seconds(seconds: impl Borrow<f64>) -> String {
    format_duration(*seconds.borrow())
}
