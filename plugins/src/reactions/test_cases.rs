//! Tests a reaction against the example series in its `NAME.test.toml`.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_formats::prometheus::parse;
use anthill_protocol::alert::{Alert, AlertState};
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::units::parse_duration;
use anthill_protocol::{JobId, RandomId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::dry_run::DryRun;
use super::finished_jobs::FinishedJob;
use super::script::Reaction;
use super::script::SubjectKind::Job;
use super::snapshot::{ClusterSnapshot, JobFacts, JobSnapshot, NodeSnapshot};
use crate::local_config::toml_file::{self, TomlFileError};
use crate::scripting::sandbox::ScriptError;

const MAX_CASE_SECONDS: usize = 7 * 24 * 3600;

/// Why a reaction's test cases cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum TestError {
    #[error(transparent)]
    Script(#[from] ScriptError),
    #[error(transparent)]
    File(#[from] TomlFileError),
    #[error("{path}, case {case:.100?}: {why}")]
    Case { path: PathBuf, case: String, why: CaseError },
}

#[derive(Debug, thiserror::Error)]
pub enum CaseError {
    #[error("{selector:.100}: {why}")]
    Selector { selector: String, why: String },
    #[error("the script does not read {0}")]
    UnusedMetric(String),
    #[error("a case may last at most a week")]
    TooLong,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CaseFile {
    #[serde(alias = "cases")]
    case: Vec<Case>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    name: String,
    #[serde(default)]
    series: BTreeMap<String, Points>,
    /// For a reaction about finished jobs, the kinds of the job's findings and its core-hours.
    #[serde(default)]
    findings: Vec<String>,
    allocated_hours: Option<f64>,
    used_hours: Option<f64>,
    /// How many times the series are played.
    #[serde(default, deserialize_with = "toml_file::count")]
    repeat: Option<usize>,
    expect: Vec<AlertEvent>,
}

/// A series as linear segments, each with its first value, last value and length in seconds.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Points(Vec<(f64, f64, usize)>);

impl TryFrom<String> for Points {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let number = |text: &str| {
            if text.trim() == "none" { Some(f64::NAN) } else { text.trim().parse().ok() }
        };
        let stretch = |text: &str| {
            let (values, length) = text.split_once(" for ")?;
            let (first, last) = values.split_once(" to ").unwrap_or((values, values));
            Some((number(first)?, number(last)?, parse_duration(length).ok()? as usize))
        };
        let text = text.to_ascii_lowercase();
        let stretches =
            text.split([',', ';', '\n']).filter(|part| !part.trim().is_empty()).map(stretch);
        stretches
            .collect::<Option<_>>()
            .map(Self)
            .ok_or(r#"write stretches such as "70 for 1m, 70 to 95 for 30s, none for 10s""#)
    }
}

impl Points {
    fn seconds(&self) -> usize {
        self.0.iter().map(|(.., seconds)| seconds).sum()
    }

    /// The value at `second`. The last value continues until the case ends.
    fn at(&self, mut second: usize) -> f64 {
        for &(first, last, seconds) in &self.0 {
            match second.checked_sub(seconds) {
                Some(later) => second = later,
                None => {
                    return first + (last - first) * second as f64 / (seconds - 1).max(1) as f64;
                }
            }
        }
        self.0.last().map_or(f64::NAN, |(_, last, _)| *last)
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct AlertEvent {
    state: AlertState,
    second: i64,
    /// The expected actions, which are not compared if omitted.
    actions: Option<Vec<String>>,
}

impl TryFrom<String> for AlertEvent {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, &'static str> {
        let text = text.to_ascii_lowercase();
        let (when, actions) =
            text.split_once(':').map_or((&*text, None), |(when, list)| (when, Some(list)));
        let read = || {
            let (state, time) = when.split_once(" at ")?;
            let state = [AlertState::Firing, AlertState::Resolved]
                .into_iter()
                .find(|one| one.to_string() == state.trim())?;
            let second = if ["0", "0s"].contains(&time.trim()) {
                0
            } else {
                parse_duration(time).ok()? as i64
            };
            let names = |list: &str| {
                list.split([',', ' ']).filter(|name| !name.is_empty()).map(Into::into).collect()
            };
            Some(Self { state, second, actions: actions.map(names) })
        };
        read().ok_or(r#"write an event such as "firing at 1m30s: drain, log" or "resolved at 5m""#)
    }
}

impl fmt::Display for AlertEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.second / 60, self.second % 60) {
            (0, seconds) => write!(f, "{} at {seconds}s", self.state),
            (minutes, 0) => write!(f, "{} at {minutes}m", self.state),
            (minutes, seconds) => write!(f, "{} at {minutes}m{seconds}s", self.state),
        }?;
        match &self.actions {
            Some(actions) if !actions.is_empty() => write!(f, ": {}", actions.join(", ")),
            _ => Ok(()),
        }
    }
}

#[derive(Serialize)]
pub struct CaseResult {
    pub case: String,
    pub passed: bool,
    pub expected: Vec<String>,
    pub happened: Vec<String>,
    pub messages: Vec<String>,
}

fn events(alert: &Alert) -> impl Iterator<Item = AlertEvent> {
    let resolved_at = alert.resolved_at.filter(|_| !alert.is_event());
    let changes = [(AlertState::Firing, Some(alert.since)), (AlertState::Resolved, resolved_at)];
    changes.into_iter().filter_map(|(state, at)| {
        let records = alert.actions.iter().filter(|record| record.on == state);
        let actions = Some(records.map(|record| record.action.name().into()).collect());
        Some(AlertEvent { state, second: at?.as_second(), actions })
    })
}

impl Case {
    /// Runs the case on one node with one job, and returns the alerts raised.
    fn play(&self, name: &str, source: &str, reaction: &Reaction) -> Result<Vec<Alert>, CaseError> {
        let job = Arc::new(JobFacts::placeholder(JobId::new(1), "user".into(), "job".into()));
        let keys = self.series.keys().map(|text| {
            let (name, labels, _) = parse::parse_selector(text.trim()).map_err(|why| {
                CaseError::Selector { selector: text.clone(), why: why.to_string() }
            })?;
            if !reaction.metrics().contains(name) {
                return Err(CaseError::UnusedMetric(name.into()));
            }
            let is_jobs = if reaction.kind == Job {
                metric::is_job_metric(name)
            } else {
                !metric::is_node_metric(name)
            };
            let kind = metric::built_in(name).map_or(MetricKind::Gauge, |metric| metric.kind);
            Ok(SeriesKey {
                kind,
                job: is_jobs.then_some(job.id),
                ..SeriesKey::external(name.to_owned(), labels)
            })
        });
        let keys: Arc<[SeriesKey]> = keys.collect::<Result<_, CaseError>>()?;
        if reaction.is_about_finished_jobs() {
            let [allocated, used] =
                [self.allocated_hours, self.used_hours].map(|it| it.unwrap_or(1.0));
            let finished = Some(FinishedJob::example(&self.findings, allocated, used));
            let job = JobFacts { finished, ..JobFacts::clone(&job) };
            return Ok(Vec::from_iter(reaction.react_to_end(name, job.into(), RandomId(0), true)));
        }
        let length = self.series.values().map(Points::seconds).max().unwrap_or(0).max(1);
        let whole =
            length.checked_mul(self.repeat.unwrap_or(1)).filter(|all| *all <= MAX_CASE_SECONDS);
        let mut dry_run = DryRun::new(name, source);
        let mut totals = vec![0.0; keys.len()];
        let node: anthill_protocol::Name = "node".parse().expect("the name is valid");
        // Start one second early, to give counters a baseline.
        for second in -1..whole.ok_or(CaseError::TooLong)? as i64 {
            let given =
                self.series.values().map(|points| points.at(second.max(0) as usize % length));
            let values = keys.iter().zip(given).zip(&mut totals).map(|((key, value), total)| {
                match key.kind {
                    MetricKind::Counter if !value.is_nan() => {
                        *total += value;
                        *total
                    }
                    _ if second < 0 => f64::NAN,
                    _ => value,
                }
            });
            let samples = Some(Readings {
                clock_ms: second * 1000,
                keys: keys.clone(),
                values: values.collect(),
            });
            let nodes =
                vec![NodeSnapshot { name: node.clone(), samples, facts: None, jobs: vec![job.id] }];
            let jobs =
                vec![JobSnapshot { facts: job.clone(), nodes: vec![0], is_suspended: false }];
            let at = Timestamp::from_second(second).unwrap_or_default();
            dry_run.step(
                &ClusterSnapshot { at, second, nodes, jobs, ..ClusterSnapshot::default() },
                second >= 0,
            );
        }
        Ok(dry_run.alerts())
    }
}

pub fn run_test_cases(
    name: &str,
    source: &str,
    cases: &Path,
) -> Result<Vec<CaseResult>, TestError> {
    let reaction = Reaction::check(name, source)?;
    let results = toml_file::from_toml::<CaseFile>(cases)?.case.into_iter().map(|case| {
        let alerts = case.play(name, source, &reaction);
        let alerts = alerts.map_err(|why| TestError::Case {
            path: cases.into(),
            case: case.name.clone(),
            why,
        })?;
        let mut happened: Vec<AlertEvent> = alerts.iter().flat_map(events).collect();
        happened.sort_by_key(|event| event.second);
        let agrees = |(wanted, got): (&AlertEvent, &AlertEvent)| {
            (wanted.state, wanted.second) == (got.state, got.second)
                && (wanted.actions.is_none() || wanted.actions == got.actions)
        };
        let passed =
            case.expect.len() == happened.len() && case.expect.iter().zip(&happened).all(agrees);
        let [expected, happened] =
            [case.expect, happened].map(|all| all.iter().map(AlertEvent::to_string).collect());
        let messages = alerts.into_iter().map(|alert| alert.message).collect();
        Ok(CaseResult { case: case.name, passed, expected, happened, messages })
    });
    results.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use anthill_fuzz::fuzz_text;

    #[test]
    fn fuzzed_series_and_events_are_read_or_refused() {
        fuzz_text(&["70 for 1m, 70 to 95 for 30s; none for 10s"], |text| {
            Points::try_from(text.to_owned()).map(|it| (it.at(0), it.at(it.seconds() / 2))).is_ok()
        });
        fuzz_text(&["firing at 1m30s: drain, log", "resolved at 0"], |text| {
            AlertEvent::try_from(text.to_owned()).map(|event| event.to_string()).is_ok()
        });
    }
}
