//! The commands that set a cluster up and look after it.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anthill_protocol::settings::Scheduling;
use anthill_protocol::units::parse_duration;
use anthill_protocol::{Address, Name, Role, hosts};
use clap::{Args, Subcommand};

/// These act on this machine's own files.
#[derive(Subcommand)]
pub(crate) enum SetupCommand {
    /// Create a cluster, with this machine as its first collector
    Init(Place),
    /// Enrol this machine with an invitation
    Join {
        /// What `anthill invite` printed, a file that holds it, or - for standard input
        #[arg(required = true)]
        invitation: Vec<String>,
        #[command(flatten)]
        place: Place,
    },
    /// Make this machine the only collector of the cluster in a backup
    Restore {
        /// The backup, or - for standard input
        file: PathBuf,
        /// Restore it at another address while the cluster itself runs on
        #[arg(long)]
        drill: bool,
        #[command(flatten)]
        place: Place,
    },
    /// Go on from this collector alone, after a majority has been lost for good
    Recover {
        /// Confirm that the other collectors will never come back as they are
        #[arg(long)]
        yes: bool,
        /// Go on although this collector has lost its copy of the queue
        #[arg(long)]
        without_queue: bool,
    },
}

#[derive(Args)]
pub(crate) struct Place {
    /// This machine's name [default: the invitation's, or the host's]
    #[arg(long)]
    pub(crate) name: Option<Name>,
    /// For a collector: where others reach it, as HOST or HOST:PORT [default: this host, port 7070]
    #[arg(long)]
    pub(crate) address: Option<Address>,
    /// For a collector: where people reach its pages [default: https://ADDRESS, or on loopback, http://ADDRESS]
    #[arg(long, value_parser = url)]
    pub(crate) url: Option<String>,
    /// Do not install and start the systemd units
    #[arg(long)]
    pub(crate) no_start: bool,
}

#[derive(Subcommand)]
pub(crate) enum AdminCommand {
    /// Print an invitation with which one machine can join
    Invite(Invite),
    /// Print the certificate of the cluster's authority, for browsers and scripts to trust
    Ca,
    /// List the invitations that can still be used
    Invitations,
    /// Shut a machine out, or void an invitation or all tokens
    #[command(subcommand)]
    Revoke(Revoke),
    /// Take a node out of service, put it back, or trust it to vouch for admins
    #[command(subcommand)]
    Node(NodeCommand),
    /// List the admins, change them, or read what they have done
    #[command(subcommand)]
    Admin(Admins),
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
    #[arg(value_parser = hosts::name_of)]
    pub(crate) name: Name,
    /// node, workstation or collector [default: node, or with --replace, what that node is]
    #[arg(long, value_parser = role)]
    pub(crate) role: Option<Role>,
    /// How long it can be used [default: 1h, or with --hosts, until it is revoked]
    #[arg(long = "for", value_name = "D", value_parser = parse_duration)]
    pub(crate) lifetime_seconds: Option<u64>,
    /// Let it take the place of an enrolled machine of that name
    #[arg(long, conflicts_with = "hosts")]
    pub(crate) replace: bool,
    /// Make a credential with which these diskless nodes join at each boot, such as node[01-64]
    #[arg(long, value_name = "LIST", value_parser = hosts::parse)]
    pub(crate) hosts: Option<BTreeSet<Name>>,
}

#[derive(Subcommand)]
pub(crate) enum Revoke {
    /// Refuse a node's certificate from now on, and give up its jobs
    Node { name: Name },
    /// Remove a collector, once it has handed over its vote and its samples
    Collector { name: Name },
    /// Void an unused invitation, or a diskless credential
    Invitation { name: Name },
    /// Void every API token and sign-in
    Tokens,
}

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Start no more jobs on it
    Drain(Closing),
    /// Also give up on the jobs that it has
    Down(Closing),
    /// Let it take jobs again
    Resume { name: Name },
    /// Give listed admins their rights on it; root there can then act as one of them
    Trust { name: Name },
    /// Take that back, also from the tokens that were made on it
    Untrust { name: Name },
}

#[derive(Args)]
pub(crate) struct Closing {
    pub(crate) name: Name,
    /// Shown beside its state
    #[arg(long)]
    pub(crate) reason: Option<String>,
}

#[derive(Subcommand)]
pub(crate) enum Admins {
    /// List the admins, besides root on a collector's machine
    List,
    /// Make a user an admin
    Add { user: String },
    /// Make an admin an ordinary user again
    Remove { user: String },
    /// Show what admins have done, oldest first
    Log {
        /// Only the newest so many
        #[arg(long, value_name = "N", default_value = "1000")]
        last: usize,
    },
}

#[derive(Subcommand)]
pub(crate) enum SettingCommand {
    /// How many collectors keep each node's samples
    Replicas { count: usize },
    /// How long samples are kept at full resolution
    Retention(Lasting),
    /// How long their rollups are kept
    RollupRetention(Lasting),
    /// How long a node may be silent before its --requeue jobs are run again
    NodeTimeout(Lasting),
    /// How long a certificate lasts; it is renewed after a third of that
    CertificateLifetime(Lasting),
    /// Whether samples are stored; jobs run and are accounted for either way
    History(Switch),
    /// Whether users see each other's jobs and usage, though never their scripts or output
    OpenJobs(Switch),
    /// What runs the jobs: the built-in queue; Slurm, whose jobs are then followed; or nothing
    Scheduler {
        #[arg(value_name = "builtin|slurm|off", value_parser = scheduling)]
        scheduler: Scheduling,
    },
    /// How many nodes and jobs reactions may take out within a period; what is left out stays
    ReactionCap {
        #[arg(long, value_name = "N", required_unless_present_any = ["jobs", "per"])]
        nodes: Option<u32>,
        #[arg(long, value_name = "N")]
        jobs: Option<u32>,
        /// Such as 1h
        #[arg(long, value_name = "D", value_parser = parse_duration)]
        per: Option<u64>,
    },
}

#[derive(Args)]
pub(crate) struct Switch {
    #[arg(value_name = "on|off", action = clap::ArgAction::Set, hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) is_on: bool,
}

#[derive(Args)]
pub(crate) struct Lasting {
    /// Such as 90s, 12h, 30d or 2y
    #[arg(value_name = "DURATION", value_parser = parse_duration)]
    pub(crate) seconds: u64,
}

fn role(text: &str) -> Result<Role, &'static str> {
    Role::from_label(text)
        .filter(|role| role.is_a_machines())
        .ok_or("write node, workstation or collector")
}

pub(crate) fn url(text: &str) -> Result<String, &'static str> {
    let url = text.trim().trim_end_matches('/');
    let host = ["http://", "https://"].iter().find_map(|scheme| url.strip_prefix(scheme));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-._:[]/~".contains(c);
    (host
        .filter(|host| host.chars().all(is_plain) && !host.contains("//") && !host.starts_with('/'))
        .map(|_| url.into()))
    .ok_or("write a scheme, a host and any path, such as https://hpc.example.org/anthill")
}

fn scheduling(text: &str) -> Result<Scheduling, &'static str> {
    let word = text.trim().to_ascii_lowercase().replace('-', "");
    serde_json::from_value(word.into()).map_err(|_| "write builtin, slurm or off")
}
