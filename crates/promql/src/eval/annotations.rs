//! The warnings and notes that come with an answer, in Prometheus's words.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::answer::{Answer, Value, format_value};

/// The most warnings, and the most notes, in one answer. Prometheus's API has the same limit.
const MAX_ANNOTATIONS: usize = 10;

#[derive(Default)]
pub(super) struct Annotations {
    warnings: Mutex<BTreeSet<String>>,
    infos: Mutex<BTreeSet<String>>,
}

fn add(messages: &Mutex<BTreeSet<String>>, message: String) {
    let mut messages = messages.lock();
    messages.insert(message);
    if messages.len() > MAX_ANNOTATIONS {
        messages.pop_last();
    }
}

impl Annotations {
    /// Warns if any of `fractions` is not a valid quantile.
    pub(super) fn check_quantiles(&self, fractions: &[f64]) {
        if let Some(&invalid) = fractions.iter().find(|it| !(0.0..=1.0).contains(*it)) {
            let got = format_value(invalid);
            let message =
                format!("PromQL warning: quantile value should be between 0 and 1, got {got}");
            add(&self.warnings, message);
        }
    }

    /// Adds a note if `metric`, of which a rate was taken, is not named like a counter.
    pub(super) fn check_counter(&self, metric: &str) {
        let suffixes = ["_total", "_sum", "_count", "_bucket"];
        if !metric.is_empty() && !suffixes.iter().any(|suffix| metric.ends_with(suffix)) {
            let message = format!(
                "PromQL info: metric might not be a counter, name does not end in {}: {metric:?}",
                suffixes.join("/")
            );
            add(&self.infos, message);
        }
    }

    pub(super) fn malformed_bucket(&self, metric: &str, bound: &str) {
        let message = format!(
            "PromQL warning: bucket label \"le\" is missing or has a malformed value of {bound:?} \
             for metric name {metric:?}"
        );
        add(&self.warnings, message);
    }

    pub(super) fn decreasing_buckets(&self, metric: &str) {
        let message = format!(
            "PromQL info: input to histogram_quantile needed to be fixed for monotonicity for \
             metric name {metric:?}"
        );
        add(&self.infos, message);
    }

    pub(super) fn answer(&self, value: Value) -> Answer {
        let [warnings, infos] =
            [&self.warnings, &self.infos].map(|it| it.lock().iter().cloned().collect());
        Answer { value, warnings, infos }
    }
}
