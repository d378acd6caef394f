//! The commands of sensors, scripts, alerts and silences.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anthill_protocol::units::parse_duration;
use anthill_protocol::{JobId, Name, hosts};
use clap::{Args, Subcommand};
use jiff::Timestamp;

use super::instant;
use super::job::label;

#[derive(Subcommand)]
pub(crate) enum WatchCommand {
    /// List, try and change the scripts behind reactions and findings
    #[command(subcommand)]
    Plugin(PluginCommand),
    /// List the alerts that are firing, with their actions
    Alerts(Alerts),
    /// Hold back the actions of some alerts for a while
    #[command(subcommand)]
    Silence(SilenceCommand),
    /// Read this machine's sensors once, built in and added, and print what they give
    Sensors {
        /// A folder that holds another machine's proc and sys
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// List the scripts
    List,
    /// Print one, to start from
    Show {
        #[arg(value_name = "NAME", value_parser = label)]
        kind: String,
    },
    /// Check a script without adding it
    Check {
        file: PathBuf,
        /// Also show what a finding finds in this job
        #[arg(long, value_name = "ID")]
        job: Option<JobId>,
    },
    /// Run a reaction over the example series in NAME.test.toml, beside it
    Test {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Show what a reaction would have done over stored samples
    Replay {
        file: PathBuf,
        /// Only these nodes, such as node[01-04]
        #[arg(long, visible_alias = "node", value_name = "HOSTS", value_parser = hosts::parse)]
        on: Option<BTreeSet<Name>>,
        /// Such as "2027-03-01 14:00" or -2h [default: a day back]
        #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
        from: Option<Timestamp>,
        /// Exclusive [default: now]
        #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
        to: Option<Timestamp>,
    },
    /// Add a script to the cluster, in the place of any of the same name
    Add {
        /// A script, or the name of a shipped reaction
        file: PathBuf,
        /// Raise a reaction's alerts, and carry out none of its actions
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove one that was added, which brings back any shipped finding
    Remove {
        #[arg(value_name = "NAME", value_parser = label)]
        kind: String,
    },
}

#[derive(Args)]
pub(crate) struct Alerts {
    /// Resolved ones too
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Only this reaction's
    #[arg(long, value_name = "NAME", value_parser = label)]
    pub(crate) plugin: Option<String>,
    /// Only those about this node
    #[arg(long, value_name = "NAME")]
    pub(crate) node: Option<Name>,
    /// Only those about this job, or its nodes while it was on them
    #[arg(long, value_name = "ID")]
    pub(crate) job: Option<JobId>,
    /// Only the newest so many [default: all]
    #[arg(long, value_name = "N")]
    pub(crate) last: Option<usize>,
}

#[derive(Subcommand)]
pub(crate) enum SilenceCommand {
    /// Silence the alerts that match all that is given, and print the silence's id
    Add {
        /// Only this reaction's
        #[arg(long, value_name = "NAME", value_parser = label)]
        plugin: Option<String>,
        /// Only those about these nodes, such as node[01-04]
        #[arg(long, visible_alias = "node", value_name = "HOSTS", value_parser = hosts::parse)]
        on: Option<BTreeSet<Name>>,
        /// Only those about this job
        #[arg(long, value_name = "ID")]
        job: Option<JobId>,
        /// How long it lasts
        #[arg(long = "for", value_name = "D", default_value = "2h", value_parser = parse_duration)]
        seconds: u64,
        /// Shown beside it
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// List those that have yet to end
    List,
    /// End one now
    Remove { id: u64 },
}
