//! Tests PromQL on series that begin and end, as those of a cluster's jobs do.

use anthill_promql::{Error, Query, parse_duration_ms};

use crate::script::{self, Verdict};

fn passes(script: &str) {
    let verdicts = script::run(script);
    assert!(!verdicts.is_empty());
    for (case, verdict) in verdicts {
        assert_eq!(verdict, Verdict::Passed, "{case}");
    }
}

#[test]
fn selectors_look_back_five_minutes_unless_the_series_has_ended() {
    passes(
        r#"
        load 1m
            load{node="a"} 1 2
            load{node="b\nc"} 5 stale _ 7
        eval range from 0 to 8m step 1m load
            load{node="a"} 1 2x4
            load{node="b\nc"} 5 _ _ 7x4
        eval instant at 3m load{node=~"b.*"} offset 0s
            load{node="b\nc"} 7
        eval range from 0 to 2m step 1m timestamp(load{node!~"b.c"} @ end() offset 30s)
            {node="a"} 60x2
        eval instant at 3m load{node!="a"}[3m1s]
            expect range vector from 0 to 3m step 1m
            load{node="b\nc"} 5 _ _ 7
        eval range from 0 to 3m step 1m absent(load{node="b\nc"})
            {node="b\nc"} _ 1 1
        "#,
    );
}

#[test]
fn rates_survive_resets_and_stop_where_the_series_does() {
    passes(
        r#"
        load 10s
            cpu_total{job_id="1"} 100+10x6 10+10x5
            cpu_total{job_id="2"} _x3 0+20x3 stale
            gauge 0+1x12
        eval range from 1m to 2m step 30s rate(cpu_total[1m])
            expect no_info
            {job_id="1"} 1 1 1
            {job_id="2"} 1 1.1666667
        eval instant at 2m increase(gauge[1m])
            expect info regex: might not be a counter.*"gauge"
            {} 6
        eval instant at 70s irate(cpu_total{job_id="1"}[1m]) + resets(cpu_total[1m])
            {job_id="1"} 2
        eval instant at 2m predict_linear(gauge[1m], 100) + deriv(gauge[1m])
            {} 22.1
        eval range from 1m to 2m step 1m max_over_time(sum(rate(cpu_total{job_id="1"}[20s]))[1m:30s])
            {} 1 1
        "#,
    );
}

#[test]
fn aggregations_take_the_series_that_exist_at_each_step() {
    passes(
        r#"
        load 1m
            used{node="a", rack="1"} 1 8 3 stale
            used{node="b", rack="1"} _ 4 3 6
            used{node="c", rack="2"} 2 NaN 3 1
        eval range from 0 to 3m step 1m sum by (rack) (used)
            {rack="1"} 1 12 6 6
            {rack="2"} 2 NaN 3 1
        eval range from 0 to 3m step 1m max(used) - min(used) + count(used) / 10
            {} 1.2 4.3 0.3 5.2
        eval range from 0 to 3m step 1m topk(1, used)
            used{node="a", rack="1"} _ 8 3
            used{node="b", rack="1"} _ _ _ 6
            used{node="c", rack="2"} 2
        eval instant at 1m bottomk(3, used) * 2
            expect ordered
            {node="b", rack="1"} 8
            {node="a", rack="1"} 16
            {node="c", rack="2"} NaN
        eval instant at 1m quantile without (node) (0.25, used{rack="1"}) + stddev by (rack) (used)
            {rack="1"} 7
        eval instant at 0 quantile(2, used)
            expect warn msg: PromQL warning: quantile value should be between 0 and 1, got 2
            {} +Inf
        eval range from 1m to 3m step 1m count_values("value", used > 2 < 5)
            {value="3"} _ 3
            {value="4"} 1
        eval instant at 0 avg(used * 8e307)
            {} 1.2e308
        "#,
    );
}

#[test]
fn a_join_follows_labels_that_change_and_refuses_ambiguous_matches() {
    passes(
        r#"
        load 1m
            cores{job_id="1", node="a"} 1 1 1 1
            cores{job_id="1", node="b"} 2 2 2 2
            cores{job_id="2", node="a"} _ _ 4 4
            info{job_id="1", account="x"} 1 1 stale
            info{job_id="1", account="y"} _ _ 1 1
            info{job_id="2", account="y"} _ _ _ 1
        eval range from 0 to 3m step 1m sum by (account) (cores * on (job_id) group_left (account) info)
            {account="x"} 3 3
            {account="y"} _ _ 3 7
        eval range from 0 to 3m step 1m info / on (job_id) group_right cores{node="b"}
            {job_id="1", node="b"} 0.5x3
        eval range from 0 to 3m step 1m cores unless on (job_id) info
            cores{job_id="2", node="a"} _ _ 4
        eval range from 0 to 3m step 1m sum(cores and on (job_id) info{account="x"}) or vector(0)
            {} 3 3 0 0
        eval instant at 0 cores * on (job_id) info
            expect fail regex: many-to-one matching must be explicit
        eval instant at 0 info * on (job_id) cores
            expect fail regex: found duplicate series for the match group \{job_id="1"\} on the right
        eval range from 0 to 3m step 1m label_replace(info{job_id="1"}, "account", "", "", "")
            info{job_id="1"} 1x3
        eval instant at 0 label_replace(cores, "node", "", "", "")
            expect fail msg: vector cannot contain metrics with the same labelset
        "#,
    );
}

#[test]
fn classic_histograms_are_interpolated() {
    passes(
        r#"
        load 1m
            wait_bucket{le="10"} 2
            wait_bucket{le="30"} 6
            wait_bucket{le="+Inf"} 8
            wait_bucket{le="soon"} 8
        eval instant at 0 histogram_quantile(0.5, wait_bucket)
            expect warn regex: malformed value of "soon"
            {} 20
        eval instant at 0 histogram_fraction(5, 20, wait_bucket)
            {} 0.375
        "#,
    );
}

#[test]
fn what_is_left_out_or_malformed_is_refused_with_its_cause() {
    for (query, cause) in [
        ("histogram_count(x)", "\"histogram_count\" needs native histograms"),
        ("mad_over_time(x[1m])", "\"mad_over_time\" is experimental"),
        ("limitk(1, x)", "limitk is experimental"),
        ("x + fill(0) y", "fill modifier is experimental"),
        ("no_such(x)", "unknown function"),
        ("ln(0)", "expected type instant vector"),
        ("x{a=\"1\" or b=\"2\"}", "unexpected \"or\""),
        ("label_replace(x, \"a\", \"\", \"b\", \"(\")", "invalid regular expression"),
        ("x[0]", "greater than 0"),
        ("x[5m:0]", "greater than 0"),
        ("x[1e30]", "out of range"),
        ("x[5m:1e30]", "out of range"),
        ("x offset -Inf", "out of range"),
        ("x OFFSET # why\n NaN", "out of range"),
        ("x @ 1e18", "out of range"),
        ("x[4000000y]", "out of range"),
        ("x offset x", "parse error"),
        ("x[1x1]", "parse error"),
        ("1x1", "parse error"),
        ("", "no expression"),
    ] {
        let error = Query::parse(query).unwrap_err();
        assert!(matches!(&error, Error::Invalid(why) if why.contains(cause)), "{query}: {error}");
    }
    assert!(Query::parse("x{a=\"b\"}").unwrap().into_selector().is_ok());
    assert!(Query::parse("x offset 1m").unwrap().into_selector().is_err());
    let durations = ["1m30s", "0.5", "-1", "NaN", "1e30", "soon"].map(parse_duration_ms);
    assert_eq!(durations, [Some(90_000), Some(500), None, None, None, None]);
}

#[test]
fn a_string_between_backticks_has_no_escapes() {
    let text = "\\d+ \\\\ \"é\" 'b'\n\t#";
    let query = anthill_promql::Query::parse(&format!("`{text}` # `")).unwrap();
    let answer = query.instant(&crate::storage::Storage::default(), 0, crate::storage::AMPLE);
    let value = answer.unwrap().value;
    assert!(matches!(&value, anthill_promql::Value::String(found) if found == text), "{value:?}");
}
