//! The commands that search, sum up and export what has run.

use std::path::PathBuf;

use anthill_protocol::job::JobState;
use anthill_protocol::search::JobFilter;
use anthill_protocol::usage::{Every, Grouping, Ranking};
use anthill_protocol::{JobId, Name};
use clap::{Args, Subcommand};
use jiff::Timestamp;
use serde::de::{DeserializeOwned, IntoDeserializer, value};

use super::instant;

#[derive(Subcommand)]
pub(crate) enum HistoryCommand {
    /// Sum up what jobs held and used
    Usage(UsageOptions),
    /// Take in finished jobs from another system
    #[command(subcommand)]
    Import(Import),
    /// Write finished jobs for another system
    #[command(subcommand)]
    Export(Export),
}

/// One of the words that JSON has for the type.
fn word<T: DeserializeOwned>(text: &str) -> Result<T, value::Error> {
    T::deserialize(text.trim().to_ascii_lowercase().replace('-', "_").into_deserializer())
}

#[derive(Args)]
pub(crate) struct Owners {
    /// Only this user's jobs
    #[arg(long, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// Only this account's
    #[arg(long, value_name = "NAME")]
    pub(crate) account: Option<String>,
    /// Only this partition's
    #[arg(long, value_name = "NAME")]
    pub(crate) partition: Option<String>,
}

#[derive(Args)]
pub(crate) struct JobSearch {
    /// Finished jobs too
    #[arg(short, long)]
    pub(crate) all: bool,
    #[command(flatten)]
    owners: Owners,
    /// Only those with this in their name
    #[arg(long, value_name = "TEXT")]
    name: Option<String>,
    /// Only those in this state, such as failed
    #[arg(long, value_parser = word::<JobState>)]
    pub(crate) state: Option<JobState>,
    /// Only those that have run on this node
    #[arg(long, value_name = "NAME")]
    node: Option<Name>,
    /// Only those that had not ended by then
    #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
    from: Option<Timestamp>,
    /// Only those that were submitted before then
    #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
    to: Option<Timestamp>,
    /// Only the tasks of this array, each on its own line
    #[arg(long, value_name = "ID")]
    array: Option<JobId>,
}

impl From<JobSearch> for JobFilter {
    fn from(search: JobSearch) -> Self {
        let JobSearch {
            all,
            owners: Owners { user, account, partition },
            name,
            state,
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
            node,
            from,
            to,
            array,
            ..Self::default()
        }
    }
}

#[derive(Args)]
pub(crate) struct UsageOptions {
    /// user, account, partition, node or job
    #[arg(long, default_value = "user", value_parser = word::<Grouping>)]
    pub(crate) by: Grouping,
    /// Such as 2027, 2027-03 or -30d [default: the first job's start]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub(crate) from: Option<String>,
    /// Exclusive [default: now]
    #[arg(long, value_name = "T", allow_hyphen_values = true)]
    pub(crate) to: Option<String>,
    /// A row for each day, or for each month
    #[arg(long, value_name = "day|month", value_parser = word::<Every>)]
    pub(crate) every: Option<Every>,
    /// The time zone of those, and of --from and --to, such as Europe/Berlin [default: yours]
    #[arg(long, value_name = "NAME")]
    pub(crate) zone: Option<String>,
    #[command(flatten)]
    pub(crate) owners: Owners,
    /// key, allocated or wasted
    #[arg(long, default_value = "key", value_parser = word::<Ranking>)]
    pub(crate) sort: Ranking,
    /// Only the first so many rows [default: all, or of sorted jobs, 100]
    #[arg(long, value_name = "N")]
    pub(crate) top: Option<usize>,
    /// The file to write. Its ending gives the format, unless --format does
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}

#[derive(Subcommand)]
pub(crate) enum Import {
    /// From a ClusterCockpit job archive, or any folder within one
    Clustercockpit { dir: PathBuf },
    /// From what `sacct --allusers --parsable2 --starttime DATE --format ALL` printed
    Sacct {
        /// It may be gzipped, and - is standard input
        file: PathBuf,
        /// The time zone that sacct printed in, such as Europe/Berlin [default: yours]
        #[arg(long, value_name = "NAME")]
        zone: Option<String>,
        /// The cluster's name, if the file has no column for it
        #[arg(long, value_name = "NAME", default_value = "slurm")]
        cluster: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum Export {
    /// As a ClusterCockpit job archive
    Clustercockpit {
        dir: PathBuf,
        /// What to call this cluster there
        #[arg(long, value_name = "NAME", default_value = "anthill")]
        cluster: Name,
        #[command(flatten)]
        jobs: JobSearch,
    },
}

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Void one token, or all of a user's tokens and sign-ins
    Revoke {
        /// The token, or - for standard input
        #[arg(required_unless_present = "all")]
        token: Option<String>,
        #[arg(long, conflicts_with = "token")]
        all: bool,
        /// Whose, for an admin [default: yours]
        #[arg(long, value_name = "NAME", requires = "all")]
        user: Option<String>,
    },
}
