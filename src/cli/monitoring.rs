//! Arguments of the commands for sensors, scripts, alerts and silences.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anthill_client::job::options::parse_label;
use anthill_protocol::ids::hosts;
use anthill_protocol::units::parse_duration;
use anthill_protocol::{JobId, Name};
use clap::{Args, Subcommand};
use jiff::Timestamp;

use super::parse_instant;

#[derive(Subcommand)]
pub(crate) enum MonitoringCommand {
    /// List, test and change the scripts behind reactions and findings
    #[command(subcommand)]
    Plugin(PluginCommand),
    /// List the alerts that are firing, with their actions
    Alerts(Alerts),
    /// Suppress the actions of some alerts for a while
    #[command(subcommand)]
    Silence(SilenceCommand),
    /// Read this machine's built-in and added sensors once, and print their values
    Sensors {
        /// A directory that holds another machine's proc and sys
        #[arg(long, value_name = "DIR")]
        root: Option<PathBuf>,
    },
}

#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// List the scripts
    List,
    /// Print a script's source
    Show {
        #[arg(value_name = "NAME", value_parser = parse_label)]
        kind: String,
    },
    /// Check a script without adding it
    Check {
        file: PathBuf,
        /// Also run a finding's script on this job, and show the result
        #[arg(long, value_name = "ID")]
        job: Option<JobId>,
    },
    /// Test a reaction against the example series in NAME.test.toml, in the same directory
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
        /// The start, such as "2027-03-01 14:00" or -2h [default: a day ago]
        #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
        from: Option<Timestamp>,
        /// The end, exclusive [default: now]
        #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
        to: Option<Timestamp>,
    },
    /// Add a script to the cluster, replacing any of the same name
    Add {
        /// A script, or the name of a shipped reaction
        file: PathBuf,
        /// Raise the reaction's alerts, but carry out none of its actions
        #[arg(long)]
        dry_run: bool,
    },
    /// Remove an added script, which restores any shipped finding of the same name
    Remove {
        #[arg(value_name = "NAME", value_parser = parse_label)]
        kind: String,
    },
}

#[derive(Args)]
pub(crate) struct Alerts {
    /// Include resolved alerts
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Only this reaction's alerts
    #[arg(long, value_name = "NAME", value_parser = parse_label)]
    pub(crate) plugin: Option<String>,
    /// Only alerts about this node
    #[arg(long, value_name = "NAME")]
    pub(crate) node: Option<Name>,
    /// Only alerts about this job, or about its nodes while it ran on them
    #[arg(long, value_name = "ID")]
    pub(crate) job: Option<JobId>,
    /// Only the newest N alerts [default: all]
    #[arg(long, value_name = "N")]
    pub(crate) last: Option<usize>,
}

#[derive(Subcommand)]
pub(crate) enum SilenceCommand {
    /// Silence the alerts that match all the given options, and print the silence's id
    Add {
        /// Only this reaction's alerts
        #[arg(long, value_name = "NAME", value_parser = parse_label)]
        plugin: Option<String>,
        /// Only alerts about these nodes, such as node[01-04]
        #[arg(long, visible_alias = "node", value_name = "HOSTS", value_parser = hosts::parse)]
        on: Option<BTreeSet<Name>>,
        /// Only alerts about this job
        #[arg(long, value_name = "ID")]
        job: Option<JobId>,
        /// How long the silence lasts
        #[arg(long = "for", value_name = "D", default_value = "2h", value_parser = parse_duration)]
        seconds: u64,
        /// A reason, shown beside the silence
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// List the silences that have not ended
    List,
    /// End a silence now
    Remove { id: u64 },
}
