//! Answers each question of Prometheus's HTTP API from a source. Everything here blocks.

use std::collections::{BTreeMap, BTreeSet};

use anthill_promql::{Answer, Error, Labels, Limits, METRIC_NAME, Query, Value};
use anthill_protocol::api::promql::{
    LabelSet, PromqlAnswer, PromqlData, PromqlQuestion, PromqlSeries, SeriesSearch,
};
use parking_lot::Mutex;

use super::source::{ClusterSource, Found};

const LIMITS: Limits = Limits { samples: 2_000_000_000, memory_bytes: 256 << 20 };
/// The most points in an answer. Their JSON then fits in a user's budget for unread responses.
const MAX_POINTS: usize = 2_000_000;
/// The most series, or values of a label, in an answer.
const MAX_SERIES: usize = 200_000;
const DEFAULT_SEARCH_MS: i64 = 24 * 3600 * 1000;
/// Metadata describes the metrics that have had samples this recently.
const METADATA_MS: i64 = 5 * 60 * 1000;
/// Times are clamped to this distance from 1970, so that arithmetic on them cannot overflow.
const MAX_TIME_MS: i64 = 1 << 50;
const TRUNCATED: &str = "results truncated due to limit";

fn label_set(labels: &Labels) -> LabelSet {
    labels.iter().map(|(name, value)| (name.into(), value.into())).collect()
}

fn check_size(count: usize, most: usize, what: &str) -> Result<(), Error> {
    if count <= most {
        return Ok(());
    }
    Err(Error::Execution(format!(
        "the answer would have over {most} {what}; select fewer series, aggregate them, or use a \
         longer step"
    )))
}

fn check_time(time_ms: i64) -> Result<i64, Error> {
    match time_ms.unsigned_abs() <= MAX_TIME_MS.unsigned_abs() {
        true => Ok(time_ms),
        false => Err(Error::Invalid("the time is over 35,000 years from now".into())),
    }
}

impl ClusterSource {
    pub(super) fn answer(
        &self,
        question: PromqlQuestion,
        limit: Option<usize>,
    ) -> Result<PromqlAnswer, Error> {
        let limit = limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        let mut infos = Vec::new();
        let mut evaluated = |Answer { value, warnings, infos: more }, time_ms| {
            self.warnings.lock().extend(warnings);
            infos = more;
            self.converted(value, time_ms, limit)
        };
        let data = match question {
            PromqlQuestion::Instant { query, time_ms } => {
                let time_ms = check_time(time_ms.unwrap_or(self.now_ms))?;
                evaluated(Query::parse(&query)?.instant(self, time_ms, LIMITS)?, time_ms)?
            }
            PromqlQuestion::Range { query, times_ms, step_ms } => {
                let times_ms = check_time(*times_ms.start())?..=check_time(*times_ms.end())?;
                let step_ms = step_ms.min(MAX_TIME_MS);
                evaluated(Query::parse(&query)?.range(self, times_ms, step_ms, LIMITS)?, 0)?
            }
            PromqlQuestion::Series(search) => {
                if search.selectors.is_empty() {
                    return Err(Error::Invalid("no match[] parameter provided".into()));
                }
                let all = self.distinct(&search, limit, |labels, all| {
                    all.insert(labels);
                })?;
                PromqlData::LabelSets(all.iter().map(label_set).collect())
            }
            PromqlQuestion::LabelNames(search) => {
                PromqlData::Names(self.distinct(&search, limit, |labels, all| {
                    for (name, _) in labels.iter() {
                        add_text(all, name);
                    }
                })?)
            }
            PromqlQuestion::LabelValues(name, search) => {
                PromqlData::Names(self.distinct(&search, limit, |labels, all| {
                    add_text(all, labels.get(&name));
                })?)
            }
            PromqlQuestion::Metadata(metric) => {
                let all = Mutex::new(BTreeMap::new());
                let search = SeriesSearch {
                    selectors: Vec::from_iter(metric.map(|name| format!("{{__name__={name:?}}}"))),
                    start_ms: Some(self.now_ms - METADATA_MS),
                    end_ms: None,
                };
                self.search_all(&search, &|labels, describe| {
                    all.lock().entry(labels.get(METRIC_NAME).to_owned()).or_insert_with(describe);
                    Ok(())
                })?;
                PromqlData::Metadata(all.into_inner().into_iter().take(limit).collect())
            }
        };
        let warnings = std::mem::take(&mut *self.warnings.lock()).into_iter().collect();
        Ok(PromqlAnswer { data, warnings, infos })
    }

    fn limited<T>(&self, mut all: Vec<T>, limit: usize) -> Result<Vec<T>, Error> {
        if all.len() > limit {
            self.warn(TRUNCATED);
            all.truncate(limit);
        }
        check_size(all.len(), MAX_SERIES, "series")?;
        Ok(all)
    }

    fn converted(&self, value: Value, time_ms: i64, limit: usize) -> Result<PromqlData, Error> {
        Ok(match value {
            Value::Scalar(value) => PromqlData::Scalar(time_ms, value),
            Value::String(text) => PromqlData::String(time_ms, text),
            Value::Vector(all) => {
                let all = self.limited(all, limit)?.into_iter().map(|(labels, value)| {
                    PromqlSeries { labels: label_set(&labels), points: vec![(time_ms, value)] }
                });
                PromqlData::Vector(all.collect())
            }
            Value::Matrix(all) => {
                let all = self.limited(all, limit)?;
                check_size(all.iter().map(|one| one.points.len()).sum(), MAX_POINTS, "points")?;
                let all = all
                    .into_iter()
                    .map(|one| PromqlSeries { labels: label_set(&one.labels), points: one.points });
                PromqlData::Matrix(all.collect())
            }
        })
    }

    fn search_all(&self, search: &SeriesSearch, found: &Found) -> Result<(), Error> {
        let clamped = |time_ms: i64| time_ms.clamp(0, MAX_TIME_MS);
        let end_ms = clamped(search.end_ms.unwrap_or(MAX_TIME_MS));
        let default_start_ms = end_ms.min(self.now_ms) - DEFAULT_SEARCH_MS;
        let start_ms = clamped(search.start_ms.unwrap_or(default_start_ms));
        if end_ms < start_ms {
            return Err(Error::Invalid("end timestamp must not be before start time".into()));
        }
        // Clients ask for "all time" with an end far in the future, which would make every search
        // look long. A node's clock may be somewhat ahead.
        let end_ms = end_ms.min(start_ms.max(self.now_ms) + METADATA_MS);
        let everything = [r#"{__name__!=""}"#.to_owned()];
        let texts = if search.selectors.is_empty() { &everything } else { &search.selectors[..] };
        for text in texts {
            self.time_left()?;
            self.search(&Query::parse(text)?.into_selector()?, &(start_ms..end_ms + 1), found)?;
        }
        Ok(())
    }

    /// The first `limit` of the distinct things that `add` takes from the series that are found.
    fn distinct<T: Ord + Send>(
        &self,
        search: &SeriesSearch,
        limit: usize,
        add: impl Fn(Labels, &mut BTreeSet<T>) + Sync,
    ) -> Result<Vec<T>, Error> {
        let all = Mutex::new(BTreeSet::new());
        self.search_all(search, &|labels, _| {
            let mut all = all.lock();
            add(labels, &mut all);
            while all.len() > limit {
                all.pop_last();
                self.warn(TRUNCATED);
            }
            check_size(all.len(), MAX_SERIES, "series")
        })?;
        Ok(all.into_inner().into_iter().collect())
    }
}

fn add_text(all: &mut BTreeSet<String>, text: &str) {
    if !text.is_empty() && !all.contains(text) {
        all.insert(text.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_times_are_refused_only_past_their_limits() {
        assert!(check_size(MAX_POINTS, MAX_POINTS, "points").is_ok());
        assert!(check_size(MAX_POINTS + 1, MAX_POINTS, "points").is_err());
        let times_ms = [MAX_TIME_MS, MAX_TIME_MS + 1, i64::MIN];
        assert_eq!(times_ms.map(|time_ms| check_time(time_ms).is_ok()), [true, false, false]);
    }
}
