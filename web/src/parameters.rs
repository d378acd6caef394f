//! The query parameters that pages and the API have in common.

use std::ops::Range;

use anthill_protocol::job::JobState;
use anthill_protocol::search::JobFilter;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::usage::{Every, Grouping, Ranking, UsageQuery};
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::failure::Failure;
use crate::files::UsageFormat;

/// A form sends its empty fields too, and those count as left out.
pub(crate) fn read<T: DeserializeOwned>(query: Option<&str>) -> Result<T, Failure> {
    let pairs = form_urlencoded::parse(query.unwrap_or_default().as_bytes());
    let mut filled = form_urlencoded::Serializer::new(String::new());
    for (name, value) in pairs.filter(|(_, value)| !value.trim().is_empty()) {
        filled.append_pair(&name, value.trim());
    }
    serde_urlencoded::from_str(&filled.finish())
        .map_err(|error| Failure::bad(format!("bad parameters: {error}")))
}

pub(crate) fn written(parameters: &impl Serialize) -> String {
    serde_urlencoded::to_string(parameters).unwrap_or_default()
}

pub(crate) fn parsed<T>(
    name: &str,
    text: &Option<String>,
    parse: impl Fn(&str) -> Result<T, UnitError>,
) -> Result<Option<T>, Failure> {
    text.as_deref()
        .map(parse)
        .transpose()
        .map_err(|error| Failure::bad(format!("for `{name}`, {error}")))
}

pub(crate) fn period(
    from: &Option<String>,
    to: &Option<String>,
    zone: Option<&str>,
) -> Result<[Option<Timestamp>; 2], Failure> {
    let zone =
        units::parse_zone(zone).map_err(|error| Failure::bad(format!("for `zone`, {error}")))?;
    let now = Timestamp::now().to_zoned_datetime(zone);
    let instant = |text: &str| units::parse_instant(text, &now);
    Ok([parsed("from", from, instant)?, parsed("to", to, instant)?])
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Search {
    /// Finished jobs too.
    #[serde(skip_serializing)]
    pub(crate) all: bool,
    /// Part of the name, in either case.
    pub(crate) name: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) state: Option<JobState>,
    pub(crate) node: Option<Name>,
    /// Those that had not ended by this instant.
    pub(crate) from: Option<String>,
    /// Those that were submitted before this instant.
    pub(crate) to: Option<String>,
    /// Only the tasks of this array.
    pub(crate) array: Option<JobId>,
    /// Only lower ids. For the next page, give the last id of this one.
    pub(crate) before: Option<JobId>,
    /// Up to 1,000.
    pub(crate) limit: Option<usize>,
}

impl Search {
    pub(crate) fn filter(self) -> Result<JobFilter, Failure> {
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
            node,
            from,
            to,
            array,
            before,
            limit,
            ..JobFilter::default()
        })
    }
}

/// A part of a job's run.
#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
pub(crate) struct Zoom {
    /// An instant, such as Unix seconds. By default the job's start.
    pub(crate) from: Option<String>,
    /// Exclusive. By default its end.
    pub(crate) to: Option<String>,
}

impl Zoom {
    pub(crate) fn seconds(&self) -> Result<Option<Range<i64>>, Failure> {
        let [from, to] = period(&self.from, &self.to, None)?.map(|at| at.map(Timestamp::as_second));
        Ok(from.or(to).map(|_| from.unwrap_or(i64::MIN)..to.unwrap_or(i64::MAX)))
    }
}

#[derive(Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct UsageParameters {
    pub(crate) by: Grouping,
    /// An instant, such as `2027`, `2027-03` or `-30d`. By default the first job's start.
    pub(crate) from: Option<String>,
    /// Exclusive. By default now.
    pub(crate) to: Option<String>,
    pub(crate) every: Option<Every>,
    /// Such as `Europe/Berlin`. By default the collector's.
    pub(crate) zone: Option<String>,
    pub(crate) user: Option<String>,
    pub(crate) account: Option<String>,
    pub(crate) partition: Option<String>,
    pub(crate) sort: Option<Ranking>,
    /// Only the first so many rows.
    pub(crate) top: Option<usize>,
    /// By default JSON.
    pub(crate) format: Option<UsageFormat>,
}

impl UsageParameters {
    pub(crate) fn query(self) -> Result<UsageQuery, Failure> {
        let [from, to] = period(&self.from, &self.to, self.zone.as_deref())?;
        let Self { by, every, zone, user, account, partition, sort, top, .. } = self;
        Ok(UsageQuery {
            by,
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
