//! Arguments of the commands that book, list and change reservations.

use std::collections::BTreeSet;

use anthill_client::job::options::{parse_label, parse_named_variant};
use anthill_protocol::ids::hosts;
use anthill_protocol::reservation::Cadence;
use anthill_protocol::units::{parse_size, parse_time_limit};
use anthill_protocol::{JobId, Name};
use clap::{Args, Subcommand, value_parser};

use super::rules::names;

#[derive(Subcommand)]
pub(crate) enum ReservationsCommand {
    /// Book nodes for an exact time, and print the reservation's id
    Reserve(Box<Reserve>),
    /// List reservations
    Reservations(ListOptions),
    /// Show a reservation, or extend, shorten, move, hand over or release it
    #[command(subcommand)]
    Reservation(ReservationCommand),
}

#[derive(Args)]
pub(crate) struct Reserve {
    /// The start, such as 14:00, "tomorrow 9:00", "2027-03-01 14:00" or +2h
    #[arg(long, visible_alias = "from", value_name = "T", default_value = "now")]
    pub(crate) at: String,
    /// The length, such as 2h or 1h30m; a bare number is minutes
    #[arg(long = "for", value_name = "D", value_parser = parse_length, required_unless_present = "until")]
    pub(crate) seconds: Option<u64>,
    /// The end, instead of --for; a time without a date is its next occurrence after the start
    #[arg(long, value_name = "T", conflicts_with = "seconds")]
    pub(crate) until: Option<String>,
    /// What the reservation is for; everyone can see this
    #[arg(long, default_value = "", hide_default_value = true)]
    pub(crate) name: String,
    /// How many nodes [default: all of --on, or one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) nodes: Option<u32>,
    /// Which nodes, such as node[01-04] [default: any]
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub(crate) on: Vec<BTreeSet<Name>>,
    /// Features that each node must have, separated by commas
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_label)]
    pub(crate) features: Vec<String>,
    /// CPUs on each node [default: all, or 1 if --mem or --gpus asks for some]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cpus: Option<u32>,
    /// Take all of each node's CPUs, even with --mem or --gpus
    #[arg(long, conflicts_with = "cpus")]
    pub(crate) all_cpus: bool,
    /// Memory on each node [default: in proportion to its CPUs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) mem: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    pub(crate) gpus: Option<u32>,
    /// Other users who may use the reservation, separated by commas
    #[arg(long, value_name = "LIST", value_parser = names)]
    pub(crate) users: Option<BTreeSet<String>>,
    /// An account, or else a Unix group, whose members may use the reservation
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// Repeat daily, weekdays, weekly or fortnightly, at the same local time
    #[arg(long, value_name = "HOW", value_parser = parse_cadence, requires = "repeats")]
    pub(crate) repeat: Option<Cadence>,
    /// The number of occurrences
    #[arg(long, value_name = "N", group = "repeats", requires = "repeat", value_parser = value_parser!(u32).range(1..))]
    pub(crate) times: Option<u32>,
    /// The last day on which an occurrence may start, instead of --times
    #[arg(long, value_name = "DATE", group = "repeats", requires = "repeat")]
    pub(crate) last: Option<String>,
    /// The time zone of these times, such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "NAME")]
    pub(crate) zone: Option<String>,
    /// Keep everyone off the nodes, by default all of them; for admins
    #[arg(long)]
    pub(crate) maintenance: bool,
}

#[derive(Args)]
pub(crate) struct ListOptions {
    /// Include the reservations of the last 30 days
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Only reservations that this user holds or shares
    #[arg(long, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// Print a link to which a calendar program can subscribe
    #[arg(long, conflicts_with = "all")]
    pub(crate) feed: bool,
    /// Print the reservations in iCalendar format
    #[arg(long, conflicts_with = "feed")]
    pub(crate) ics: bool,
}

#[derive(Args)]
pub(crate) struct ReservationIdArg {
    #[arg(value_name = "ID", value_parser = JobId::parse_reservation)]
    pub(crate) id: JobId,
}

#[derive(Args)]
pub(crate) struct ResizeOptions {
    #[command(flatten)]
    pub(crate) of: ReservationIdArg,
    /// By how much, such as 30m
    #[arg(value_name = "D", value_parser = parse_length)]
    pub(crate) seconds: u64,
}

#[derive(Subcommand)]
pub(crate) enum ReservationCommand {
    /// Show a reservation, with any violations
    Show(ReservationIdArg),
    /// Make a reservation end later
    Extend(ResizeOptions),
    /// Make a reservation end sooner
    Shorten(ResizeOptions),
    /// Change a reservation's start, end or nodes
    #[command(group = clap::ArgGroup::new("place").required(true).multiple(true))]
    Move {
        #[command(flatten)]
        of: ReservationIdArg,
        /// The new start: a time on the same day, a date and a time, or a shift such as +1h
        #[arg(long, value_name = "T", allow_hyphen_values = true, group = "place")]
        at: Option<String>,
        /// The new end [default: the length stays the same]
        #[arg(long, value_name = "T", group = "place")]
        until: Option<String>,
        /// The time zone of these times [default: this machine's]
        #[arg(long, value_name = "NAME")]
        zone: Option<String>,
        /// The new nodes
        #[arg(long, value_name = "HOSTS", value_parser = hosts::parse, group = "place")]
        on: Option<BTreeSet<Name>>,
    },
    /// Give a reservation to another user
    HandOver {
        #[command(flatten)]
        of: ReservationIdArg,
        user: String,
        /// Include its later occurrences
        #[arg(long)]
        onward: bool,
    },
    /// Cancel a reservation, or if it has begun, end it now and stop the jobs in it
    #[command(alias = "cancel")]
    Release {
        #[command(flatten)]
        of: ReservationIdArg,
        /// Include its later occurrences
        #[arg(long)]
        onward: bool,
        /// Do not ask before stopping jobs; a script is never asked
        #[arg(short, long)]
        yes: bool,
    },
}

fn parse_cadence(text: &str) -> Result<Cadence, &'static str> {
    parse_named_variant(text).ok_or("write daily, weekdays, weekly or fortnightly")
}

/// Parses a reservation's length. A form such as `1:30` is rejected as ambiguous: Slurm reads it as
/// 90 seconds, and most users as 90 minutes.
fn parse_length(text: &str) -> anyhow::Result<u64> {
    anyhow::ensure!(
        text.matches(':').count() != 1 || text.contains('-'),
        "that could mean hours and minutes, or minutes and seconds; write it as in 1h30m"
    );
    Ok(parse_time_limit(text)?)
}
