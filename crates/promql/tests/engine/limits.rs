//! Both sides of each limit on a query.

use std::sync::atomic::Ordering::Relaxed;

use anthill_promql::{Answer, Error, Limits, Query};

use crate::script::load;
use crate::storage::{AMPLE, Storage};

/// 100 series, each with 1,000 samples a second apart.
fn storage() -> Storage {
    let series = Vec::from_iter((0..100).map(|node| format!("x{{node=\"{node}\"}} {node}+1x999")));
    let mut storage = Storage::default();
    load(
        &mut storage,
        &Vec::from_iter(["load 1s"].into_iter().chain(series.iter().map(|it| &**it))),
    );
    storage
}

fn each_second(storage: &Storage, query: &str, limits: Limits) -> Result<Answer, Error> {
    Query::parse(query)?.range(storage, 0..=999_000, 1000, limits)
}

#[track_caller]
fn is_refused<T: std::fmt::Debug>(result: Result<T, Error>, cause: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(cause), "{error}");
}

#[test]
fn a_query_may_read_as_many_samples_as_the_limit_and_no_more() {
    let storage = storage();
    each_second(&storage, "sum(x)", Limits { samples: 100_000, ..AMPLE }).unwrap();
    is_refused(
        each_second(&storage, "sum(x)", Limits { samples: 99_999, ..AMPLE }),
        "too many samples",
    );
}

#[test]
fn only_what_a_query_holds_counts_against_its_memory() {
    let storage = storage();
    // The samples' values take 800 kB.
    let limits = Limits { memory_bytes: 300_000, ..AMPLE };
    for query in ["sum(rate(x[1m]) * 2)", "topk(3, x)", "max(x / on () group_left sum(x))"] {
        each_second(&storage, query, limits).unwrap();
    }
    let doubled =
        |inner: String, _| format!("label_join({inner}, \"node\", \"\", \"node\", \"node\")");
    for query in [
        "x",
        "sum(x + x)",
        "quantile(0.5, x)",
        "count(topk(100, x))",
        "max_over_time(vector(1)[100y:1ms])",
        &(0..60).fold("x{node=\"1\"}".into(), doubled),
    ] {
        is_refused(each_second(&storage, query, limits), "too much memory");
    }
}

#[test]
fn a_query_stops_when_its_time_is_up_even_within_one_series() {
    let mut storage = Storage { cancel_after: Some(3), ..Storage::default() };
    load(&mut storage, &["load 1s", "x 0+1x9999"]);
    let query = Query::parse("last_over_time(x[1d])").unwrap();
    query.instant(&storage, 9_999_000, AMPLE).unwrap();
    storage.time_checks.store(0, Relaxed);
    assert_eq!(query.range(&storage, 0..=9_999_000, 1000, AMPLE).unwrap_err(), Error::Timeout);
}

#[test]
fn a_range_has_at_most_11_000_intervals_and_runs_forwards() {
    let range = |query, start_ms, end_ms, step_ms| {
        Query::parse(query)?.range(&Storage::default(), start_ms..=end_ms, step_ms, AMPLE)
    };
    range("1", 0, 11_000, 1).unwrap();
    range("rate(x[1m])", 5, 5, i64::MAX).unwrap();
    is_refused(range("1", 0, 11_001, 1), "11,000 points");
    is_refused(range("1", 1, 0, 1), "before start");
    is_refused(range("1", 0, 1, 0), "zero or negative");
    is_refused(range("1", i64::MIN, i64::MAX, i64::MAX), "out of range");
    is_refused(range("x[1m]", 0, 1, 1), "invalid expression type \"range vector\"");
}

#[test]
fn a_query_at_the_limits_of_size_runs_and_a_larger_one_is_refused() {
    let mut storage = Storage::default();
    load(&mut storage, &["load 1s", "x 1"]);
    let run = |query: String| Query::parse(&query)?.instant(&storage, 0, AMPLE);
    let nested =
        |open: &str, close: &str, depth| format!("{}x{}", open.repeat(depth), close.repeat(depth));
    for (open, close) in [("abs(", ")"), ("topk(1, ", ")"), ("-", ""), ("", " + x"), ("", " or x")]
    {
        run(nested(open, close, 100)).unwrap();
        is_refused(run(nested(open, close, 101)), "100 levels");
        is_refused(run(nested(open, close, 500)), "100 levels");
        is_refused(run(nested(open, close, 501)), "500 operators");
    }
    let regexes = |count| format!("x{{{}}}", "a!~\"b\",".repeat(count));
    run(regexes(100)).unwrap();
    is_refused(run(regexes(101)), "100 regular expressions");
    let bytes = |count: usize| format!("\"{}\"", "(".repeat(count - 2));
    run(bytes(256 * 1024)).unwrap();
    is_refused(run(bytes(256 * 1024 + 1)), "262144 bytes");
}

#[test]
fn regular_expressions_that_compile_to_too_much_are_refused() {
    // Each `\w` compiles to tens of kilobytes, for the letters of every script.
    let matching = |others| format!(r"x{{a=~`\w{{40}}`,{}}}", "b!~'c',".repeat(others));
    let replacing = |count| format!(r"label_replace(x, 'a', '', 'b', `\w{{{count}}}`)");
    for query in [matching(9), replacing(5)] {
        Query::parse(&query).unwrap();
    }
    for query in [matching(99), replacing(40)] {
        let refusal = Query::parse(&query).unwrap_err().to_string();
        assert!(refusal.contains("compiled regular expression"), "{refusal}");
    }
}

#[test]
fn an_answer_has_at_most_ten_notes() {
    for (metrics, notes) in [(10, 10), (11, 10)] {
        let mut storage = Storage::default();
        for metric in 0..metrics {
            load(&mut storage, &["load 1s", &format!("gauge{metric}{{node=\"a\"}} 1 2")]);
        }
        let answer = each_second(&storage, "sum(rate({node=\"a\"}[1m]))", AMPLE).unwrap();
        assert_eq!(answer.infos.len(), notes);
    }
}
