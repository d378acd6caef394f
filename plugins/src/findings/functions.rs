//! The functions that only findings' scripts can call.

use anthill_protocol::job::resources::Resources;
use rhai::{Engine, Map};

use super::options::{Dialect, JobOption};
use crate::scripting::sandbox;

/// An engine that words options in `dialect`, and allows `scale` times the usual work.
pub(super) fn engine(dialect: Dialect, scale: usize) -> Engine {
    let mut engine = sandbox::scaled_engine(scale);
    for (name, option) in [("mem_option", JobOption::Memory), ("time_option", JobOption::Time)] {
        engine.register_fn(name, move |amount: f64| {
            option.text(option.round_up(amount), &Resources::default(), dialect)
        });
    }
    engine.register_fn("within", |(): ()| String::new()).register_fn("within", |place: Map| {
        place.get("text").map(|text| format!(" in {text}")).unwrap_or_default()
    });
    engine
}
