//! The commands that book, list and change reservations.

use std::collections::BTreeSet;

use anthill_protocol::reservation::Cadence;
use anthill_protocol::units::{parse_size, parse_time_limit};
use anthill_protocol::{JobId, Name, hosts};
use clap::{Args, Subcommand, value_parser};

use super::job::label;
use super::rules::{named, names};

#[derive(Subcommand)]
pub(crate) enum CalendarCommand {
    /// Book nodes for an exact time, and print the reservation's id
    Reserve(Box<Reserve>),
    /// List who has booked what
    Reservations(Listing),
    /// Show a reservation, or extend, shorten, move, hand over or release it
    #[command(subcommand)]
    Reservation(Change),
}

#[derive(Args)]
pub(crate) struct Reserve {
    /// Its start, such as 14:00, "tomorrow 9:00", "2027-03-01 14:00" or +2h
    #[arg(long, visible_alias = "from", value_name = "T", default_value = "now")]
    pub(crate) at: String,
    /// Its length, such as 2h or 1h30m; a bare number is minutes
    #[arg(long = "for", value_name = "D", value_parser = length, required_unless_present = "until")]
    pub(crate) seconds: Option<u64>,
    /// Or its end; a time alone is the next such after its start
    #[arg(long, value_name = "T", conflicts_with = "seconds")]
    pub(crate) until: Option<String>,
    /// What it is for, which everyone can see
    #[arg(long, default_value = "", hide_default_value = true)]
    pub(crate) name: String,
    /// How many nodes [default: all of --on, or one]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) nodes: Option<u32>,
    /// Which nodes, such as node[01-04] [default: any]
    #[arg(long, value_name = "HOSTS", value_parser = hosts::parse)]
    pub(crate) on: Vec<BTreeSet<Name>>,
    /// What each of its nodes must have, separated by commas
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = label)]
    pub(crate) features: Vec<String>,
    /// CPUs on each node [default: whole nodes, or 1 with --mem or --gpus]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cpus: Option<u32>,
    /// Memory on each node [default: in proportion to its CPUs]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) mem: Option<u64>,
    /// GPUs on each node
    #[arg(long, value_name = "N")]
    pub(crate) gpus: Option<u32>,
    /// Who else may use it, separated by commas
    #[arg(long, value_name = "LIST", value_parser = names)]
    pub(crate) users: Option<BTreeSet<String>>,
    /// An account, or else a Unix group, whose members may use it
    #[arg(long, value_name = "NAME")]
    pub(crate) group: Option<String>,
    /// daily, weekdays, weekly or fortnightly, at the same time on the clock
    #[arg(long, value_name = "HOW", value_parser = cadence, requires = "repeats")]
    pub(crate) repeat: Option<Cadence>,
    /// How many occurrences it has
    #[arg(long, value_name = "N", group = "repeats", requires = "repeat", value_parser = value_parser!(u32).range(1..))]
    pub(crate) times: Option<u32>,
    /// Or the last day on which it may start
    #[arg(long, value_name = "DATE", group = "repeats", requires = "repeat")]
    pub(crate) last: Option<String>,
    /// The zone of these times, such as Europe/Berlin [default: this machine's]
    #[arg(long, value_name = "NAME")]
    pub(crate) zone: Option<String>,
    /// Keep everyone off the nodes, by default all of them; for admins
    #[arg(long)]
    pub(crate) maintenance: bool,
}

#[derive(Args)]
pub(crate) struct Listing {
    /// Those of the last 30 days too
    #[arg(short, long)]
    pub(crate) all: bool,
    /// Only those that this user holds or shares
    #[arg(long, value_name = "NAME")]
    pub(crate) user: Option<String>,
    /// Print a link to which a calendar program can subscribe
    #[arg(long, conflicts_with = "all")]
    pub(crate) feed: bool,
    /// Print them in iCalendar
    #[arg(long, conflicts_with = "feed")]
    pub(crate) ics: bool,
}

#[derive(Args)]
pub(crate) struct Id {
    #[arg(value_name = "ID", value_parser = JobId::parse_reservation)]
    pub(crate) id: JobId,
}

#[derive(Args)]
pub(crate) struct Stretch {
    #[command(flatten)]
    pub(crate) of: Id,
    /// By how much, such as 30m
    #[arg(value_name = "D", value_parser = length)]
    pub(crate) seconds: u64,
}

#[derive(Subcommand)]
pub(crate) enum Change {
    /// Show it, with its intruders
    Show(Id),
    /// Make it end later
    Extend(Stretch),
    /// Make it end sooner
    Shorten(Stretch),
    /// Give it another start, end or nodes
    #[command(group = clap::ArgGroup::new("place").required(true).multiple(true))]
    Move {
        #[command(flatten)]
        of: Id,
        /// Its new start: a time on its own day, a date and a time, or a shift such as +1h
        #[arg(long, value_name = "T", allow_hyphen_values = true, group = "place")]
        at: Option<String>,
        /// Its new end [default: it keeps its length]
        #[arg(long, value_name = "T", group = "place")]
        until: Option<String>,
        /// The zone of these times [default: this machine's]
        #[arg(long, value_name = "NAME")]
        zone: Option<String>,
        /// Its new nodes
        #[arg(long, value_name = "HOSTS", value_parser = hosts::parse, group = "place")]
        on: Option<BTreeSet<Name>>,
    },
    /// Give it to another user
    HandOver {
        #[command(flatten)]
        of: Id,
        user: String,
        /// Its later repeats too
        #[arg(long)]
        onward: bool,
    },
    /// Cancel it, or if it has begun, end it now and stop the jobs in it
    #[command(alias = "cancel")]
    Release {
        #[command(flatten)]
        of: Id,
        /// Its later repeats too
        #[arg(long)]
        onward: bool,
    },
}

fn cadence(text: &str) -> Result<Cadence, &'static str> {
    named(text).ok_or("write daily, weekdays, weekly or fortnightly")
}

/// To Slurm, 1:30 is 90 seconds, and to most people, 90 minutes.
fn length(text: &str) -> Result<u64, String> {
    match text.matches(':').count() == 1 && !text.contains('-') {
        true => Err("that could be hours or minutes; write it as in 1h30m".into()),
        false => parse_time_limit(text).map_err(|error| error.to_string()),
    }
}
