//! The Rhai engine that scripts run in. It has no access to files or the clock, allows no imports,
//! and bounds the work done.

use anthill_protocol::Name;
use anthill_protocol::ids::hosts;
use anthill_protocol::units::{format_duration, format_size};
use rhai::{Array, Dynamic, Engine, EvalAltResult, ImmutableString, Map};

const MAX_SCRIPT_BYTES: usize = 32 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the script {kind:.70} failed: {cause:.500}")]
pub struct ScriptError {
    kind: String,
    cause: String,
}

pub(crate) fn script_error<E: ToString>(kind: &str) -> impl FnOnce(E) -> ScriptError {
    move |cause| ScriptError { kind: kind.into(), cause: cause.to_string() }
}

pub(crate) fn is_plugin_name(name: &str) -> bool {
    let is_plain =
        |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"_-".contains(&byte);
    (1..=64).contains(&name.len()) && name.bytes().all(is_plain)
}

pub(crate) fn check_name_and_size(name: &str, source: &str) -> Result<(), ScriptError> {
    if !is_plugin_name(name) {
        return Err(script_error(name)(
            "its name must be up to 64 letters, digits, hyphens and underscores",
        ));
    }
    if source.len() > MAX_SCRIPT_BYTES {
        return Err(script_error(name)(format!("it is over {MAX_SCRIPT_BYTES} bytes")));
    }
    Ok(())
}

pub(crate) fn engine() -> Engine {
    scaled_engine(1)
}

/// An engine that allows `scale` times the usual number of operations and elements.
pub(crate) fn scaled_engine(scale: usize) -> Engine {
    let mut engine = Engine::new();
    engine
        .set_max_operations(2_000_000 * scale as u64)
        .set_strict_variables(true)
        .set_max_call_levels(16)
        .set_max_expr_depths(64, 48)
        .set_max_string_size(8 << 20)
        .set_max_array_size(1_000_000 * scale)
        .set_max_map_size(1_000_000 * scale)
        .disable_symbol("eval")
        .on_print(|_| {})
        .on_debug(|_, _, _| {});
    engine
        .register_fn("size", |bytes: i64| format_size(bytes.max(0) as u64))
        .register_fn("duration", format_duration)
        .register_fn("duration", |seconds: i64| format_duration(seconds as f64))
        .register_fn("decimal", |number: f64| format!("{number:.1}"))
        .register_fn("whole", |number: f64| format!("{number:.0}"))
        .register_fn("whole", |number: i64| number.to_string())
        .register_fn("decimal", |number: i64| format!("{number}.0"))
        .register_fn("percent", |ratio: i64| format!("{:.0}%", ratio as f64 * 100.0))
        .register_fn("percent", |ratio: f64| format!("{:.0}%", ratio * 100.0))
        .register_fn("size", |bytes: f64| format_size(bytes as u64))
        // Override Rhai's `sleep`, which no limit on operations would stop.
        .register_fn("sleep", |_: i64| refuse_sleep())
        .register_fn("sleep", |_: f64| refuse_sleep())
        // Override Rhai's `pad`, which never returns if the padding is empty.
        .register_fn(
            "pad",
            |_: &mut ImmutableString, _: i64, _: &str| -> Result<(), Box<EvalAltResult>> {
                Err("pad with a character, such as ' '".into())
            },
        )
        .register_fn("longest", longest)
        .register_fn("hosts", |names: Array| {
            let names: Vec<Name> =
                names.into_iter().filter_map(|name| name.to_string().parse().ok()).collect();
            hosts::abbreviate(&names)
        });
    engine
}

fn refuse_sleep() -> Result<(), Box<EvalAltResult>> {
    Err("a script cannot sleep".into())
}

/// The longest unbroken run of a series' points whose values are from `low` to `high`.
fn longest(points: Array, low: f64, high: f64) -> Map {
    let points = points
        .into_iter()
        .filter_map(|point| rhai::serde::from_dynamic::<(i64, f64, i64)>(&point).ok());
    let mut best = 0..0_i64;
    let mut current = 0..0_i64;
    for (second, _, length) in points.filter(|(_, value, _)| (low..=high).contains(value)) {
        current = if current.end == second { current.start } else { second }
            ..second.saturating_add(length);
        if current.end.abs_diff(current.start) > best.end.abs_diff(best.start) {
            best = current.clone();
        }
    }
    let fields =
        [("from", best.start), ("to", best.end), ("seconds", best.end.saturating_sub(best.start))];
    fields.into_iter().map(|(name, value)| (name.into(), Dynamic::from(value))).collect()
}
