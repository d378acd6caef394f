//! Figures as the templates show them. An unknown one is a dash, never zero.

use std::borrow::Borrow;
use std::fmt::Display;

use anthill_protocol::units::{format_duration, format_size};

const UNKNOWN: &str = "–";

pub(crate) fn size(bytes: impl Borrow<Option<u64>>) -> String {
    bytes.borrow().map_or(UNKNOWN.into(), format_size)
}

pub(crate) fn duration(seconds: impl Borrow<Option<f64>>) -> String {
    seconds.borrow().map_or(UNKNOWN.into(), format_duration)
}

pub(crate) fn cores(cores: impl Borrow<Option<f64>>) -> String {
    cores.borrow().map_or(UNKNOWN.into(), |cores| format!("{cores:.2}"))
}

pub(crate) fn known(value: &Option<impl Display>) -> String {
    value.as_ref().map_or(UNKNOWN.into(), ToString::to_string)
}

/// A message as a sentence of its own.
pub(crate) fn sentence(message: &str) -> String {
    let mut letters = message.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).chain(['.']).collect()
}

/// `out_of_memory` as `out of memory`.
pub(crate) fn spaced(name: impl Display) -> String {
    name.to_string().replace('_', " ")
}

pub(crate) fn nodes(names: &[anthill_protocol::Name]) -> String {
    anthill_protocol::hosts::fold(names)
}
