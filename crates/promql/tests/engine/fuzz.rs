//! Random changes to good queries, none of which may make the parser or the engine panic.

use anthill_promql::{Limits, Query};

use crate::script::load;
use crate::storage::Storage;

#[test]
fn fuzz_queries() {
    let mut storage = Storage::default();
    let series = [r#"x{a="1",le="1"} 0+1x5 stale 3 NaN"#, r#"x{a="2",le="+Inf"} _ _ 9-2x5 Inf"#];
    load(&mut storage, &["load 10s", series[0], series[1], r#"y{a="1",b="é"} _x4 1x3"#]);
    let limits = Limits { samples: 10_000, memory_bytes: 100_000 };
    let seeds = [
        r#"sum by (a) (rate(x{a=~"1|2.*"}[1m30s] offset -10) * on (a) group_left (b) y @ 50)"#,
        r#"topk(2, max_over_time(deriv(x[30])[60:10] @ end())) > bool -1e3 or vector(time())"#,
        r#"label_replace(count_values("v", round(x, 0.5)), "w", "$1\x41", 'v', `(.)`) # note"#,
        r#"histogram_quantile(0.9, sum without (a) (x)) unless ignoring (b) absent(y offset 0s)"#,
        r#"quantile_over_time(0.5, x[0x20]) ^ scalar(clamp(day_of_week(y), 1, Inf)) % 7"#,
    ];
    anthill_fuzz::fuzz_text(&seeds, |text| {
        Query::parse(text).is_ok_and(|query| {
            let instant = query.instant(&storage, 60_000, limits);
            query.range(&storage, -20_000..=120_000, 20_000, limits).and(instant).is_ok()
        })
    });
}
