//! Usage statistics. Scripts rely on the JSON form of these types.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::search::Viewer;
use crate::ids::schema::Rfc3339;
use crate::ids::{JobId, User, written_as_text};
use crate::job::JobState;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    User,
    Account,
    /// A user within an account. The key is `ACCOUNT/USER`.
    Association,
    Partition,
    Node,
    Job,
    /// The job's name.
    Name,
    /// The command that used most of a finished job's CPU time, with its main Python package.
    Application,
    /// A finished job's main finding, which is the first that its page lists.
    Finding,
}

/// The key of the jobs whose application or findings are not known.
pub const UNKNOWN_KEY: &str = "(unknown)";
/// The key of the jobs that have no application or findings yet, because they have not ended.
pub const UNFINISHED_KEY: &str = "(unfinished)";
/// The key of the jobs that were assessed, and have no finding.
pub const NO_FINDING_KEY: &str = "(none)";

impl Grouping {
    pub const ALL: [Self; 9] = [
        Self::User,
        Self::Account,
        Self::Association,
        Self::Partition,
        Self::Node,
        Self::Job,
        Self::Name,
        Self::Application,
        Self::Finding,
    ];
}

impl fmt::Display for Grouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_ascii_lowercase())
    }
}

/// What a report's rows stand for: one key, or two. Its text form is `user` or `user,application`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Groupings(pub Grouping, pub Option<Grouping>);

#[derive(Debug, thiserror::Error)]
#[error(
    "write user, account, association, partition, node, job, name, application or finding, or two \
     of those with a comma between them"
)]
pub struct ParseGroupingsError;

impl Groupings {
    pub fn iter(self) -> impl Iterator<Item = Grouping> {
        std::iter::once(self.0).chain(self.1)
    }

    pub fn contains(self, grouping: Grouping) -> bool {
        self.iter().any(|own| own == grouping)
    }
}

impl FromStr for Groupings {
    type Err = ParseGroupingsError;

    fn from_str(text: &str) -> Result<Self, ParseGroupingsError> {
        let named = |word: &str| {
            let word = word.to_ascii_lowercase();
            let singular = word.strip_suffix('s').unwrap_or(&word);
            Grouping::ALL.into_iter().find(|grouping| grouping.to_string() == singular)
        };
        let words = text.split([',', ' ', '+', '/', ';']).filter(|word| !word.is_empty());
        match words.map(named).collect::<Vec<_>>()[..] {
            [Some(only)] => Ok(Self(only, None)),
            [Some(first), Some(second)] => Ok(Self(first, (second != first).then_some(second))),
            _ => Err(ParseGroupingsError),
        }
    }
}

impl fmt::Display for Groupings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)?;
        self.1.iter().try_for_each(|second| write!(f, ",{second}"))
    }
}

written_as_text!(Groupings);

/// Whose jobs' Python packages a report may name. Packages are read from call stacks, so they are
/// as private as a job's script.
#[derive(Debug, Clone, Default)]
pub enum PackageAccess {
    #[default]
    None,
    OwnJobs(User),
    All,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsagePeriod {
    Day,
    Month,
}

/// The order of the rows within a period.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsageOrder {
    /// By name, or for jobs, by id.
    #[default]
    Key,
    Allocated,
    Wasted,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageQuery {
    pub by: Grouping,
    /// A second key, by which each row is split.
    #[serde(default)]
    pub then_by: Option<Grouping>,
    pub from: Option<Timestamp>,
    /// The end of the range, exclusive.
    pub to: Option<Timestamp>,
    pub every: Option<UsagePeriod>,
    /// The time zone whose midnights divide days and months. The default is the collector's.
    pub zone: Option<String>,
    pub user: Option<String>,
    /// With `user`, leaves out the jobs of other users who have had that name.
    #[serde(default)]
    pub uid: Option<u32>,
    pub account: Option<String>,
    pub partition: Option<String>,
    /// Only finished jobs that have this kind of finding, or [`super::search::ANY_FINDING`].
    #[serde(default)]
    pub finding: Option<String>,
    pub sort: UsageOrder,
    /// Return only this many rows, counted over all periods.
    pub top: Option<usize>,
    /// Return only the rows at these places in the whole report, which is in order of period and
    /// then of `sort`. This takes the place of `top`.
    #[serde(default)]
    pub page: Option<Range<usize>>,
    /// Other ways to group the same jobs, which cost far less than further reports.
    #[serde(default)]
    pub extra_tables: Vec<TableQuery>,
    /// Whether to fill in [`UsageReport::most_wasteful`], which costs far less than a second report.
    #[serde(default)]
    pub lists_most_wasteful: bool,
    /// The `next` of the previous answer, to continue from there.
    pub resume_at: Option<JobId>,
    /// Only the jobs whose details this user may see. The collector that answers fills this in.
    #[serde(skip)]
    pub viewer: Option<Viewer>,
    /// The collector that answers fills this in.
    #[serde(skip)]
    pub package_access: PackageAccess,
}

impl UsageQuery {
    pub fn groupings(&self) -> Groupings {
        Groupings(self.by, self.then_by.filter(|second| *second != self.by))
    }
}

/// Asks for the first rows of a report's jobs under some grouping.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct TableQuery {
    pub by: Groupings,
    pub sort: UsageOrder,
    pub top: u8,
    /// Whether to leave out the jobs that have no finding.
    pub requires_finding: bool,
}

/// The answer to a [`TableQuery`].
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageTable {
    pub rows: Vec<UsageRow>,
    pub omitted_rows: u64,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageReport {
    pub rows: Vec<UsageRow>,
    /// One row for each period, summed over all keys. If `next` is set, the sums cover only this
    /// page.
    pub totals: Vec<UsageRow>,
    pub zone: String,
    /// The number of CPUs that the nodes offer today.
    pub cpus: u64,
    /// Where to resume, if there are more jobs than fit in one answer.
    pub next: Option<JobId>,
    /// Whether the caller may see only some of the cluster's jobs.
    #[serde(default)]
    pub is_restricted: bool,
    /// How many rows were left out because only the first ones were asked for.
    #[serde(default)]
    pub omitted_rows: u64,
    /// The five rows that wasted most, whether or not they are in `rows`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub most_wasteful: Vec<UsageRow>,
    /// One table for each of the query's `extra_tables`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub extra_tables: Vec<UsageTable>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    /// What the row is about. Two keys are joined by `/`.
    pub key: String,
    /// In a report by two keys, each key under the name of its grouping.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keys: BTreeMap<String, String>,
    /// The month or day, such as `2027-03` or `2027-03-01`.
    pub period: Option<String>,
    /// The number of jobs that ran in the period.
    pub jobs: u64,
    /// The number of jobs that first started in the period. Unlike `jobs`, this can be summed over
    /// periods.
    pub jobs_started: u64,
    pub cpu_seconds_allocated: f64,
    /// The CPU time that was used, which leaves out `cpu_seconds_deadlocked`.
    pub cpu_seconds: Option<f64>,
    /// CPU time that was allocated but not used, computed for each job and then summed.
    pub cpu_seconds_wasted: Option<f64>,
    /// The CPU time that finished jobs spent spinning in a deadlock, which counts as wasted. Null
    /// if no such time is known.
    #[serde(default)]
    pub cpu_seconds_deadlocked: Option<f64>,
    /// The CPU time used, as a fraction of the time that was used or wasted.
    #[serde(default)]
    pub efficiency: Option<f64>,
    pub memory_byte_seconds_allocated: f64,
    /// The highest memory use of any job on any node.
    pub memory_peak_bytes: Option<u64>,
    pub gpu_seconds_allocated: f64,
    pub energy_joules: Option<f64>,
    /// The mean wait of the jobs that started.
    pub mean_wait_seconds: Option<f64>,
    pub max_wait_seconds: Option<f64>,
    /// Allocated CPU time as a fraction of the capacity of the node, the partition, or else the
    /// cluster. The capacity leaves out nodes that were down, drained or booked for maintenance.
    pub utilization: Option<f64>,
    #[serde(flatten)]
    pub job: Option<JobColumns>,
}

impl UsageRow {
    /// The row's key for one of its report's groupings.
    pub fn key_for(&self, grouping: Grouping) -> &str {
        self.keys.get(&grouping.to_string()).unwrap_or(&self.key)
    }

    /// Returns the account and the user of a row of a report by association.
    pub fn association(&self) -> Option<(&str, &str)> {
        self.key.rsplit_once('/')
    }
}

/// The extra fields of a row when usage is grouped by job. They describe the whole job, whatever
/// the period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobColumns {
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub state: JobState,
    #[schemars(with = "Rfc3339")]
    pub submitted_at: Timestamp,
    /// This and the following fields describe the job's last attempt.
    #[schemars(with = "Rfc3339")]
    pub started_at: Timestamp,
    pub elapsed_seconds: f64,
    pub cpus: u64,
    pub time_limit_seconds: Option<u64>,
}

/// The functions and libraries in which the finished jobs of a period spent the most CPU time.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Hotspots {
    /// The CPU time that the period's jobs used, which the rows' fractions are relative to.
    pub cpu_seconds: Option<f64>,
    /// The part of `cpu_seconds` that was used by finished jobs with call stacks.
    pub cpu_seconds_profiled: Option<f64>,
    pub functions: Vec<Hotspot>,
    pub libraries: Vec<Hotspot>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Hotspot {
    pub name: String,
    /// A function's executable, library or Python package.
    pub module: Option<String>,
    /// For a function, the CPU time in which it was the innermost function. For a library, the CPU
    /// time in which the innermost function belonged to it.
    pub cpu_seconds: f64,
    pub fraction: f64,
    /// The number of jobs in which this was among the busiest.
    pub jobs: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_or_two_keys_are_read_as_people_type_them() {
        let read = |text: &str| text.parse::<Groupings>().ok().map(String::from);
        for text in ["user,application", " User, Applications ", "user+application"] {
            assert_eq!(read(text).unwrap(), "user,application");
        }
        assert_eq!(read("name,name").unwrap(), "name");
        assert_eq!(["", "colour", "user,colour", "user,node,job"].map(read), [const { None }; 4]);
    }
}
