//! Arguments of the commands that search, summarise, import and export past jobs.

use std::path::PathBuf;

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::usage::{Groupings, UsageOrder, UsagePeriod};
use anthill_protocol::job::JobState;
use anthill_protocol::{JobId, Name};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::parse_instant;

#[derive(Subcommand)]
pub(crate) enum HistoryCommand {
    /// Summarise the resources that jobs were allocated and used
    Usage(UsageOptions),
    /// List the functions and libraries in which the cluster's jobs spent the most CPU time; for
    /// admins
    Hotspots(HotspotOptions),
    /// Print your weekly digest for the last complete week, as it would be sent by e-mail
    Digest,
    /// Import finished jobs from another system, or the configuration of a Slurm cluster
    #[command(subcommand)]
    Import(Import),
    /// Export finished jobs for another system
    #[command(subcommand)]
    Export(Export),
}

/// Parses an enum variant by its JSON name, ignoring case and accepting `-` for `_`.
pub(super) fn parse_variant<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.trim().to_ascii_lowercase().replace('-', "_").into_deserializer())
}

#[derive(Args)]
pub(crate) struct OwnerFilter {
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// Only this account's jobs
    #[arg(long, value_name = "NAME")]
    pub(crate) account: Option<String>,
    /// Only this partition's jobs
    #[arg(long, value_name = "NAME")]
    pub(crate) partition: Option<String>,
}

#[derive(Args)]
pub(crate) struct JobSearch {
    /// Include finished jobs
    #[arg(short, long)]
    pub(crate) all: bool,
    #[command(flatten)]
    owners: OwnerFilter,
    /// Only jobs whose name contains this text
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only jobs in this state, such as failed
    #[arg(long, value_parser = parse_variant::<JobState>)]
    pub(crate) state: Option<JobState>,
    /// Only finished jobs that have this finding, such as idle_cpus, or with `any`, some finding
    #[arg(long, value_name = "KIND")]
    pub(crate) finding: Option<String>,
    /// Add the finished jobs' findings to JSON and CSV; a table always has them
    #[arg(long)]
    with_findings: bool,
    /// Only jobs that have run on this node
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,
    /// Only jobs that had not ended by this time
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    from: Option<Timestamp>,
    /// Only jobs that were submitted before this time
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    to: Option<Timestamp>,
    /// Only the tasks of this array, each on its own line
    #[arg(long, value_name = "ID")]
    array: Option<JobId>,
}

impl From<JobSearch> for JobFilter {
    fn from(search: JobSearch) -> Self {
        let JobSearch {
            all,
            owners: OwnerFilter { user, account, partition },
            name,
            state,
            finding,
            with_findings,
            node,
            from,
            to,
            array,
        } = search;
        Self {
            all,
            user,
            account,
            partition,
            name,
            state,
            finding,
            includes_findings: with_findings,
            node,
            from,
            to,
            array,
            ..Self::default()
        }
    }
}

/// The period and the jobs that a report covers.
#[derive(Args)]
pub(crate) struct UsageScope {
    /// The start of the period, such as 2027, 2027-03 or -30d [default: the first job's start]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub(crate) from: Option<String>,
    /// The end of the period, exclusive [default: now]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub(crate) to: Option<String>,
    /// The time zone of dates, days and months, such as Europe/Berlin [default: yours]
    #[arg(long, value_name = "NAME")]
    pub(crate) zone: Option<String>,
    #[command(flatten)]
    pub(crate) owners: OwnerFilter,
    /// Only finished jobs that have this finding, such as idle_cpus, or with `any`, some finding
    #[arg(long, value_name = "KIND")]
    pub(crate) finding: Option<String>,
}

#[derive(Args)]
pub(crate) struct HotspotOptions {
    #[command(flatten)]
    pub(crate) scope: UsageScope,
    /// How many functions, and how many libraries, to print [default: 20]
    #[arg(long, value_name = "N")]
    pub(crate) top: Option<usize>,
}

#[derive(Args)]
pub(crate) struct ReportOptions {
    /// The job whose profile to write
    #[arg(required_unless_present = "month")]
    #[arg(conflicts_with_all = ["month", "zone", "user", "account", "partition"])]
    pub(crate) id: Option<JobId>,
    /// Report on a month's usage instead: 2027-03, march, last or this
    #[arg(long, value_name = "MONTH", num_args = 0..=1, default_missing_value = "last")]
    pub(crate) month: Option<String>,
    /// The time zone of the month, such as Europe/Berlin [default: yours]
    #[arg(long, value_name = "NAME")]
    pub(crate) zone: Option<String>,
    #[command(flatten)]
    pub(crate) owners: OwnerFilter,
    /// The file to write, or - for standard output [default: job-ID.html or usage-MONTH.html]
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct UsageOptions {
    /// What to group by: user, account, association (a user in an account), partition, node, job,
    /// name, application or finding, or two of those, as in user,application
    #[arg(long, value_name = "KEY[,KEY]", default_value = "user")]
    pub(crate) by: Groupings,
    /// Print a row for each day, or for each month
    #[arg(long, value_name = "day|month", value_parser = parse_variant::<UsagePeriod>)]
    pub(crate) every: Option<UsagePeriod>,
    #[command(flatten)]
    pub(crate) scope: UsageScope,
    /// What to sort by: key, allocated or wasted
    #[arg(long, default_value = "key", value_parser = parse_variant::<UsageOrder>)]
    pub(crate) sort: UsageOrder,
    /// Print only the first N rows [default: all, or 100 for sorted jobs]
    #[arg(long, value_name = "N")]
    pub(crate) top: Option<usize>,
    /// The file to write. Its extension sets the format, unless --format is given
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Import {
    /// Import a ClusterCockpit job archive, or any directory within one
    Clustercockpit { dir: PathBuf },
    /// Import the output of `sacct --allusers --parsable2 --starttime DATE --format ALL`
    Sacct {
        /// The file, which may be gzipped, or - for standard input
        file: PathBuf,
        /// The time zone that sacct printed in, such as Europe/Berlin [default: yours]
        #[arg(long, value_name = "NAME")]
        zone: Option<String>,
        /// The cluster's name, if the file has no column for it
        #[arg(long, value_name = "NAME", default_value = "slurm")]
        cluster: String,
    },
    /// Translate a Slurm configuration into partitions, accounts, limits and classes of service
    SlurmConf {
        /// slurm.conf, a file from `sacctmgr dump`, and the output of `sacctmgr --parsable2 show
        /// qos`, in any order; - is standard input
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Make the changes, instead of only showing them
        #[arg(long)]
        apply: bool,
    },
}

#[derive(Subcommand)]
pub(crate) enum Export {
    /// Write a ClusterCockpit job archive
    Clustercockpit {
        dir: PathBuf,
        /// This cluster's name in the archive
        #[arg(long, value_name = "NAME", default_value = "anthill")]
        cluster: Name,
        #[command(flatten)]
        jobs: JobSearch,
    },
}

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// List your sessions, tokens and calendar feeds
    List {
        /// The user whose credentials to list; for admins [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// Revoke one token or session, or all of a user's
    Revoke {
        /// An id from `anthill token list`, a token, or - for standard input
        #[arg(required_unless_present = "all")]
        token: Option<String>,
        #[arg(long, conflicts_with = "token")]
        all: bool,
        /// The user whose tokens to revoke; for admins [default: you]
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
}
