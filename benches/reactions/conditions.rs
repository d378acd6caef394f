//! The simulated node, and twenty conditions on it, written both as reactions and as Prometheus
//! rules.

use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};

const SERIES: usize = 350;

/// Each shipped reaction that concerns nodes, with the equivalent rule.
const SHIPPED: [(&str, &str); 6] = [
    ("hot-node", "max by (node) (temperature_celsius) > 90"),
    (
        "full-disk",
        "filesystem_used_bytes / (filesystem_used_bytes + filesystem_available_bytes) > 0.95",
    ),
    ("silent-node", "time() - timestamp(load1) > 60"),
    (
        "ecc-errors",
        "sum by (node) (increase(ecc_uncorrected_errors_per_second[1h])) > 0 or sum by (node) (increase(ecc_corrected_errors_per_second[1h])) > 100",
    ),
    ("hung-mount", "filesystem_stalled == 1"),
    ("stray-process", "rate(cpu_used_cores[10s]) > 0.8"),
];

/// Each of these metrics changes every second, so no evaluation can be reused.
const NOISY: [metric::Metric; 14] = {
    use anthill_protocol::telemetry::metric::*;
    [
        LOAD_1,
        LOAD_5,
        MEMORY_USED,
        MEMORY_AVAILABLE,
        SWAP_USED,
        GPU_POWER,
        GPU_MEMORY_USED,
        CPU_IOWAIT,
        CPU_SYSTEM,
        PRESSURE_IO,
        PRESSURE_MEMORY,
        IO_WRITTEN,
        NETWORK_SENT,
        POWER,
    ]
};

/// Each condition's name, its script unless it is shipped, and its rule. Half of the noisy
/// conditions use a window.
pub(crate) fn all() -> Vec<(String, Option<String>, String)> {
    let noisy = NOISY.iter().enumerate().map(|(place, metric::Metric { name, kind, .. })| {
        let (term, rule) = match (place % 2, kind) {
            (0, MetricKind::Gauge) => (format!(r#"value("{name}")"#), name.to_string()),
            (0, MetricKind::Counter) => (format!(r#"value("{name}")"#), format!("irate({name}[5s])")),
            (_, MetricKind::Gauge) => (format!(r#"avg("{name}", "10s")"#), format!("avg_over_time({name}[10s])")),
            (_, MetricKind::Counter) => (format!(r#"avg("{name}", "10s")"#), format!("rate({name}[10s])")),
        };
        let script = format!(r#"const HOLD = "1m"; fn fires(node) {{ node.{term} > 1e9 }} fn on_fire(node) {{ log() }}"#);
        (format!("high-{place}"), Some(script), format!("{rule} > 1e9"))
    });
    SHIPPED
        .iter()
        .map(|(name, rule)| (name.to_string(), None, rule.to_string()))
        .chain(noisy)
        .collect()
}

/// The series that the conditions read, each with its largest change in one second.
pub(crate) fn watched() -> Vec<(SeriesKey, i64)> {
    use anthill_protocol::telemetry::metric::*;
    let each = |metric: Metric, label, count, noise| {
        (0..count).map(move |n| (metric.labelled(label, n), noise))
    };
    let noisy = NOISY.into_iter().chain([CPU_USED]).map(|metric| (metric.of_node(), 1000));
    noisy
        .chain(each(TEMPERATURE, "sensor", 16, 1000))
        .chain(each(FILESYSTEM_USED, "mount", 4, 100))
        .chain(each(FILESYSTEM_AVAILABLE, "mount", 4, 100))
        .chain(each(FILESYSTEM_STALLED, "mount", 2, 0))
        .chain(each(ECC_CORRECTED, "controller", 2, 0))
        .chain(each(ECC_UNCORRECTED, "controller", 2, 0))
        .collect()
}

pub(crate) fn series() -> Vec<(SeriesKey, i64)> {
    let others = (0..).map(|cpu| (metric::CORE_USED.labelled("cpu", cpu), 100));
    watched().into_iter().chain(others).take(SERIES).collect()
}

/// A series' next value: counters rise, and gauges vary at random.
pub(crate) fn next(key: &SeriesKey, noise: i64, last: i64) -> i64 {
    fastrand::i64(0..=noise) + if key.kind == MetricKind::Counter { last } else { 10 * noise }
}
