//! Queries over a series whose older samples have been replaced by rollups.

use anthill_promql::{Labels, METRIC_NAME, Query, Rollups, Value};

use crate::storage::{AMPLE, Storage};

/// A series with rollups for an hour, and then a sample each second for ten minutes.
fn storage(value: fn(f64) -> f64) -> Storage {
    let seconds = (1..=12).map(|bucket| bucket * 300).chain(3601..=4200);
    let samples = seconds.map(|second| (second * 1000, value(second as f64))).collect();
    Storage {
        series: [(Labels::from_iter([(METRIC_NAME, "x")]), samples)].into(),
        rollups: Some(Rollups { interval_ms: 300_000, until_ms: 3_600_000, counts: &[300.0; 12] }),
        ..Storage::default()
    }
}

/// Checks the query's value every ten seconds, from among the rollups to the last sample.
fn is_always(storage: &Storage, query: &str, expected: f64) {
    let answer = Query::parse(query).unwrap().range(storage, 1_500_000..=4_200_000, 10_000, AMPLE);
    let Value::Matrix(matrix) = answer.unwrap().value else { panic!("{query}") };
    assert_eq!(matrix[0].points.len(), 271, "{query}");
    for (time_ms, value) in &matrix[0].points {
        assert!((value - expected).abs() < 1e-9, "{query} is {value} at {time_ms}");
    }
}

#[test]
fn a_steady_counter_has_one_rate_across_rollups_and_samples() {
    let storage = storage(|second| 1e6 + 2.0 * second);
    for range in ["15s", "1m", "5m", "7m", "20m"] {
        is_always(&storage, &format!("rate(x[{range}])"), 2.0);
        is_always(&storage, &format!("irate(x[{range}])"), 2.0);
        is_always(&storage, &format!("increase(x[{range}]) / {range}"), 2.0);
    }
}

#[test]
fn a_rollup_weighs_as_much_as_the_samples_that_it_replaced() {
    let storage = storage(|second| if second <= 3600.0 { 1.0 } else { 4.0 });
    let at = |second: i64, query: &str| {
        let answer = Query::parse(query).unwrap().instant(&storage, second * 1000, AMPLE);
        let Value::Vector(vector) = answer.unwrap().value else { panic!("{query}") };
        vector[0].1
    };
    assert_eq!(at(3900, "avg_over_time(x[15m])"), 2.0);
    assert_eq!(at(3900, "sum_over_time(x[15m])"), 1800.0);
    assert_eq!(at(3900, "count_over_time(x[15m])"), 900.0);
    assert_eq!(at(1000, "count_over_time(x[1m])"), 60.0);
    assert_eq!(at(1000, "max_over_time(x[1m])"), 1.0);
}
