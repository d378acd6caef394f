//! The query parameters that the pages and the API share.

use std::ops::Range;

use anthill_formats::export::UsageFormat;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::usage::{Grouping, Groupings, UsageOrder, UsagePeriod, UsageQuery};
use anthill_protocol::job::JobState;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::error::HttpError;

/// Parses a query string. Empty fields count as omitted, because a form sends them too.
pub(crate) fn read<T: DeserializeOwned>(query: Option<&str>) -> Result<T, HttpError> {
    let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
    let mut filled = form_urlencoded::Serializer::new(String::new());
    for (name, value) in pairs.filter(|(_, value)| !value.trim().is_empty()) {
        filled.append_pair(&name, value.trim());
    }
    serde_urlencoded::from_str(&filled.finish())
        .map_err(|error| HttpError::bad_request(format!("bad parameters: {error}")))
}

/// Serialises parameters as a query string.
pub(crate) fn written(parameters: &impl Serialize) -> String {
    serde_urlencoded::to_string(parameters).unwrap_or_default()
}

pub(crate) fn parsed<T>(
    name: &str,
    text: &Option<String>,
    parse: impl Fn(&str) -> Result<T, UnitError>,
) -> Result<Option<T>, HttpError> {
    text.as_deref()
        .map(parse)
        .transpose()
        .map_err(|error| HttpError::bad_request(format!("for `{name}`, {error}")))
}

pub(crate) fn period(
    from: &Option<String>,
    to: &Option<String>,
    zone: Option<&str>,
) -> Result<[Option<Timestamp>; 2], HttpError> {
    let zone = units::parse_zone(zone)
        .map_err(|error| HttpError::bad_request(format!("for `zone`, {error}")))?;
    let now = Timestamp::now().to_zoned_datetime(zone);
    let instant = |text: &str| units::parse_instant(text, &now);
    Ok([parsed("from", from, instant)?, parsed("to", to, instant)?])
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SearchParameters {
    /// Include finished jobs.
    #[serde(skip_serializing)]
    pub(crate) all: bool,
    /// Part of the job's name, ignoring case.
    pub(crate) name: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) state: Option<JobState>,
    pub(crate) node: Option<Name>,
    /// Only finished jobs that have this kind of finding, or with `any`, some finding.
    pub(crate) finding: Option<String>,
    /// Add each finished job's `finding_labels`, as `finding` also does.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) with_findings: bool,
    /// Only jobs that had not ended by this instant.
    pub(crate) from: Option<String>,
    /// Only jobs that were submitted before this instant.
    pub(crate) to: Option<String>,
    /// Only the tasks of this array.
    pub(crate) array: Option<JobId>,
    /// Only jobs with a lower id. To get the next page, give the last id of this one.
    pub(crate) before: Option<JobId>,
    /// The most jobs to return, up to 1,000.
    pub(crate) limit: Option<usize>,
}

impl SearchParameters {
    pub(crate) fn filter(self) -> Result<JobFilter, HttpError> {
        let [from, to] = period(&self.from, &self.to, None)?;
        let Self { all, name, user, account, partition, state, node, array, before, limit, .. } =
            self;
        Ok(JobFilter {
            all,
            user,
            account,
            partition,
            name,
            state,
            finding: self.finding,
            includes_findings: self.with_findings,
            node,
            from,
            to,
            array,
            before,
            limit,
            includes_others: true,
            ..JobFilter::default()
        })
    }
}

/// A part of a job's run.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Zoom {
    /// The start, as an instant such as Unix seconds. The default is the job's start.
    pub(crate) from: Option<String>,
    /// The end, exclusive. The default is the job's end.
    pub(crate) to: Option<String>,
}

impl Zoom {
    pub(crate) fn seconds(&self) -> Result<Option<Range<i64>>, HttpError> {
        let [from, to] = period(&self.from, &self.to, None)?.map(|at| at.map(Timestamp::as_second));
        Ok(from.or(to).map(|_| from.unwrap_or(i64::MIN)..to.unwrap_or(i64::MAX)))
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UsageParameters {
    /// `user`, `account`, `association`, `partition`, `node`, `job`, `name`, `application` or
    /// `finding`, or two of those with a comma between them.
    #[schemars(with = "String")]
    pub(crate) by: Groupings,
    /// The second key, if `by` has only one.
    pub(crate) then_by: Option<Grouping>,
    /// The start, as an instant such as `2027`, `2027-03` or `-30d`. The default is the first job's
    /// start.
    pub(crate) from: Option<String>,
    /// The end, exclusive. The default is now.
    pub(crate) to: Option<String>,
    pub(crate) every: Option<UsagePeriod>,
    /// The time zone, such as `Europe/Berlin`. The default is the collector's.
    pub(crate) zone: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) partition: Option<String>,
    /// Only finished jobs that have this kind of finding, or with `any`, some finding.
    pub(crate) finding: Option<String>,
    pub(crate) sort: Option<UsageOrder>,
    /// Return only this many rows.
    pub(crate) top: Option<usize>,
    /// The file's format. The default is JSON.
    pub(crate) format: Option<UsageFormat>,
}

impl UsageParameters {
    pub(crate) fn query(self) -> Result<UsageQuery, HttpError> {
        let [from, to] = period(&self.from, &self.to, self.zone.as_deref())?;
        let Self { by, then_by, every, zone, user, account, partition, finding, sort, top, .. } =
            self;
        Ok(UsageQuery {
            by: by.0,
            then_by: by.1.or(then_by),
            finding,
            from,
            to,
            every,
            zone,
            user,
            account,
            partition,
            sort: sort.unwrap_or_default(),
            top,
            ..UsageQuery::default()
        })
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HotspotParameters {
    /// The start, as an instant such as `2027-03` or `-30d`. The default is the first job's start.
    from: Option<String>,
    /// The end, exclusive. The default is now.
    to: Option<String>,
    /// The time zone of `from` and `to`. The default is the collector's.
    zone: Option<String>,
    user: Option<String>,
    account: Option<String>,
    partition: Option<String>,
    /// Only jobs that have this kind of finding, or with `any`, some finding.
    finding: Option<String>,
    /// How many functions, and how many libraries, to return. The default is 20.
    top: Option<usize>,
}

impl HotspotParameters {
    pub(crate) fn query(self) -> Result<UsageQuery, HttpError> {
        let Self { from, to, zone, user, account, partition, finding, top } = self;
        let rest = UsageParameters::default();
        UsageParameters { from, to, zone, user, account, partition, finding, top, ..rest }.query()
    }
}
