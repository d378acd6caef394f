//! The engine that scripts run in: no files, no clock, no imports, and bounded work.

use anthill_protocol::units::{format_duration, format_size};
use rhai::Engine;

pub(crate) fn engine() -> Engine {
    let mut engine = Engine::new();
    engine
        .set_max_operations(100_000)
        .set_max_call_levels(16)
        .set_max_expr_depths(64, 32)
        .set_max_string_size(64 << 10)
        .set_max_array_size(10_000)
        .set_max_map_size(10_000)
        .disable_symbol("eval")
        .on_print(|_| {})
        .on_debug(|_, _, _| {});
    engine
        .register_fn("size", |bytes: i64| format_size(bytes.max(0) as u64))
        .register_fn("duration", format_duration)
        .register_fn("duration", |seconds: i64| format_duration(seconds as f64))
        .register_fn("decimal", |number: f64| format!("{number:.1}"))
        .register_fn("percent", |ratio: f64| format!("{:.0}%", ratio * 100.0))
        .register_fn("mem_option", mem_option)
        .register_fn("time_option", |seconds: f64| format!("--time {}m", (seconds / 60.0).ceil()));
    engine
}

/// `--mem` for at least so many bytes, rounded up to a figure that one would type.
fn mem_option(bytes: f64) -> String {
    match (bytes / f64::from(1 << 20)).ceil() as u64 {
        mib @ 4096.. => format!("--mem {}G", mib.div_ceil(1024)),
        mib => format!("--mem {}M", mib.max(1).next_multiple_of(64)),
    }
}
