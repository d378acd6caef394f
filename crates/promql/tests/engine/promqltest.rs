//! Prometheus's own test cases, from the directory `promqltest` in `ANTHILL_TEST_DATA`.

use std::collections::BTreeMap;
use std::path::Path;

use crate::script::{self, Verdict};

#[test]
#[ignore = "needs Prometheus's test cases in ANTHILL_TEST_DATA"]
fn prometheus_own_cases_pass() {
    let data = std::env::var("ANTHILL_TEST_DATA").expect("ANTHILL_TEST_DATA names the test data");
    let mut counts = BTreeMap::<Verdict, usize>::new();
    let mut failed = Vec::new();
    for entry in Path::new(&data).join("promqltest").read_dir().unwrap() {
        let path = entry.unwrap().path();
        if path.extension().is_none_or(|extension| extension != "test") {
            continue;
        }
        for (case, verdict) in script::run(&std::fs::read_to_string(&path).unwrap()) {
            if let Verdict::Failed(fault) = verdict {
                println!("{}: {case}\n    {fault}", path.display());
                failed.push(case);
            } else {
                *counts.entry(verdict).or_default() += 1;
            }
        }
    }
    assert!(failed.is_empty(), "{failed:#?}");
    // These are the counts for Prometheus 3.8.1. They would change if a case that now passes were
    // left out instead.
    let expected = [
        (Verdict::Passed, 780),
        (Verdict::Experimental, 31),
        (Verdict::HistogramFunction, 7),
        (Verdict::HistogramData { floats_agree: true }, 162),
        (Verdict::HistogramData { floats_agree: false }, 123),
    ];
    assert_eq!(counts, expected.into());
}
