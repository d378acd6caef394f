//! Arguments of the commands that set up and administer a cluster.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anthill_client::deployment::machine::config::parse_url;
use anthill_protocol::config::settings::{DigestAudience, SchedulerMode};
use anthill_protocol::ids::hosts;
use anthill_protocol::units::parse_duration;
use anthill_protocol::{Address, Name, Role};
use clap::{Args, Subcommand};

use super::history::parse_variant;

/// Commands that act on this machine's own files, instead of sending a request to the cluster.
#[derive(Subcommand)]
pub(crate) enum SetupCommand {
    /// Create a cluster, with this machine as its first collector
    Init(MachineOptions),
    /// Enrol this machine with an invitation
    Join {
        /// What `anthill invite` printed, a file that holds it, or - for standard input
        #[arg(required = true)]
        invitation: Vec<String>,
        #[command(flatten)]
        place: MachineOptions,
    },
    /// Make this machine the only collector of the cluster in a backup
    Restore {
        /// The backup, or - for standard input
        file: PathBuf,
        /// Practise the restore at another address, while the real cluster keeps running
        #[arg(long)]
        drill: bool,
        #[command(flatten)]
        place: MachineOptions,
    },
    /// Continue with this collector alone, after a majority of the collectors is permanently lost
    Recover {
        /// Confirm that the other collectors will never return with their current data
        #[arg(long)]
        yes: bool,
        /// Continue even though this collector has lost its copy of the queue
        #[arg(long)]
        without_queue: bool,
    },
}

/// How a machine is named and reached, and whether its daemons are started.
#[derive(Args)]
pub(crate) struct MachineOptions {
    /// This machine's name [default: the invitation's, or the host's]
    #[arg(long)]
    pub(crate) name: Option<Name>,
    /// For a collector: the address at which other machines reach it, as HOST or HOST:PORT
    /// [default: this host, port 7070]
    #[arg(long)]
    pub(crate) address: Option<Address>,
    /// For a collector: the URL of its web pages [default: https://ADDRESS, or on loopback,
    /// http://ADDRESS]
    #[arg(long, value_parser = parse_url)]
    pub(crate) url: Option<String>,
    /// Do not install and start the systemd units
    #[arg(long)]
    pub(crate) no_start: bool,
}

#[derive(Subcommand)]
pub(crate) enum AdminCommand {
    /// Print an invitation with which one machine can join
    Invite(Invite),
    /// Print the cluster's CA certificate, for browsers and scripts to trust
    Ca,
    /// List the invitations that can still be used
    Invitations,
    /// Show which machines have the cluster's keys, or replace the keys after a theft
    Keys {
        #[command(subcommand)]
        command: Option<KeysCommand>,
    },
    /// Revoke a machine, an invitation or all tokens
    #[command(subcommand)]
    Revoke(Revoke),
    /// Take a node out of service, put it back, or allow admins to act from it
    #[command(subcommand)]
    Node(NodeCommand),
    /// List, add or remove admins, or read the log of their actions
    #[command(subcommand)]
    Admin(AdminsCommand),
    /// Show the cluster's settings, or change one
    Settings {
        #[command(subcommand)]
        setting: Option<SettingCommand>,
    },
    /// Write the cluster's keys, settings, queue and history to one file
    Backup {
        /// The file to write, or - for standard output
        file: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct Invite {
    /// The machine's name; with --hosts, a name for the credential
    #[arg(value_parser = hosts::machine_name)]
    pub(crate) name: Name,
    /// The machine's role: node, workstation or collector [default: node, or with --replace, its
    /// current role]
    #[arg(long, value_parser = role)]
    pub(crate) role: Option<Role>,
    /// How long the invitation is valid [default: 1h, or with --hosts, until it is revoked]
    #[arg(long = "for", value_name = "D", value_parser = parse_duration)]
    pub(crate) lifetime_seconds: Option<u64>,
    /// Let the machine replace an enrolled machine of the same name
    #[arg(long, conflicts_with = "hosts")]
    pub(crate) replace: bool,
    /// Make a credential with which these diskless nodes join at each boot, such as node[01-64]
    #[arg(long, value_name = "LIST", value_parser = hosts::parse)]
    pub(crate) hosts: Option<BTreeSet<Name>>,
}

#[derive(Subcommand)]
pub(crate) enum KeysCommand {
    /// Replace the cluster's certificate authority and token keys, while jobs run
    Replace {
        /// Confirm that every token, sign-in, invitation and diskless credential is to end
        #[arg(long)]
        yes: bool,
    },
    /// Stop waiting for the nodes that lack the new keys; they must then be enrolled again
    Finish,
}

#[derive(Subcommand)]
pub(crate) enum Revoke {
    /// Reject a node's certificate from now on, and abandon its jobs
    Node { name: Name },
    /// Remove a collector, once it has handed over its vote and its samples
    Collector { name: Name },
    /// Revoke an unused invitation, or a credential for diskless nodes
    Invitation { name: Name },
    /// Revoke every API token and sign-in
    Tokens,
}

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Start no more jobs on a node
    Drain(DrainOptions),
    /// Start no more jobs on a node, and abandon those that it is running
    Down(DrainOptions),
    /// Let a node take jobs again
    Resume { name: Name },
    /// Give admins their rights on a node; root there can then act as any admin
    Trust { name: Name },
    /// Stop trusting a node, and the tokens that were created on it
    Untrust { name: Name },
}

#[derive(Args)]
pub(crate) struct DrainOptions {
    pub(crate) name: Name,
    /// A reason, shown beside the node's state
    #[arg(long)]
    pub(crate) reason: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum AdminsCommand {
    /// List the admins, besides root on a collector's machine
    List,
    /// Make a user an admin
    Add { user: String },
    /// Make an admin an ordinary user again
    Remove { user: String },
    /// Show what admins have done, oldest first
    Log {
        /// Show only the newest N entries
        #[arg(long, value_name = "N", default_value = "1000")]
        last: usize,
    },
}

#[derive(Subcommand)]
pub(crate) enum SettingCommand {
    /// How many collectors keep each node's samples
    Replicas { count: usize },
    /// How long samples are kept at full resolution
    Retention(DurationArg),
    /// How long rollups of samples are kept
    RollupRetention(DurationArg),
    /// How long a node may be silent before its --requeue jobs are run again
    NodeTimeout(DurationArg),
    /// How long a certificate lasts; it is renewed after a third of that
    CertificateLifetime(DurationArg),
    /// Whether samples are stored; jobs run and are accounted for either way
    History(OnOffArg),
    /// Whether users can see each other's jobs and usage; scripts and output always stay private
    OpenJobs(OnOffArg),
    /// What runs the jobs: the built-in queue, Slurm (whose jobs Anthill then monitors), or nothing
    Scheduler {
        #[arg(value_name = "builtin|slurm|off", value_parser = parse_scheduling)]
        scheduler: SchedulerMode,
    },
    /// Who is e-mailed a weekly digest of usage and findings: nobody, the accounts' managers, or
    /// those and every user
    WeeklyDigest {
        #[arg(value_name = "off|managers|all", value_parser = parse_variant::<DigestAudience>)]
        audience: DigestAudience,
    },
    /// How many nodes and jobs reactions may take out of service in a period; omitted options keep
    /// their values
    ReactionCap {
        #[arg(long, value_name = "N", required_unless_present_any = ["jobs", "per"])]
        nodes: Option<u32>,
        #[arg(long, value_name = "N")]
        jobs: Option<u32>,
        /// The period, such as 1h
        #[arg(long, value_name = "D", value_parser = parse_duration)]
        per: Option<u64>,
    },
}

#[derive(Args)]
pub(crate) struct OnOffArg {
    #[arg(value_name = "on|off", action = clap::ArgAction::Set, hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) is_on: bool,
}

#[derive(Args)]
pub(crate) struct DurationArg {
    /// A duration, such as 90s, 12h, 30d or 2y
    #[arg(value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) seconds: u64,
}

fn role(text: &str) -> Result<Role, &'static str> {
    Role::from_label(text)
        .filter(|role| role.is_machine())
        .ok_or("write node, workstation or collector")
}

fn parse_scheduling(text: &str) -> Result<SchedulerMode, &'static str> {
    let word = text.trim().to_ascii_lowercase().replace('-', "");
    serde_json::from_value(word.into()).map_err(|_| "write builtin, slurm or off")
}
