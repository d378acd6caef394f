//! Arguments of the command that prints a job's profile.

use std::path::PathBuf;

use anthill_protocol::api::stacks::Clock;
use anthill_protocol::{JobId, Name};
use clap::Args;
use jiff::Timestamp;

use super::parse_instant;

#[derive(Args)]
pub(crate) struct ProfileOptions {
    pub(crate) id: JobId,
    /// Only this rank
    #[arg(long, value_name = "N")]
    pub(crate) rank: Option<u32>,
    /// Only this thread of each process; the main thread is 0
    #[arg(long, value_name = "N")]
    pub(crate) thread: Option<u32>,
    /// Only this step
    #[arg(long, value_name = "S")]
    pub(crate) step: Option<String>,
    /// Only the processes of this command, such as cc1
    #[arg(long, value_name = "NAME")]
    pub(crate) command: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub(crate) node: Option<Name>,
    /// The start, such as "2027-03-01 14:00" or -2h [default: the job's start]
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    pub(crate) from: Option<Timestamp>,
    /// The end, exclusive [default: the job's end, or now]
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    pub(crate) to: Option<Timestamp>,
    /// The time to count: only time on a CPU, or also time spent waiting
    #[arg(long, value_name = "cpu|wall", default_value = "cpu")]
    pub(crate) clock: Clock,
    /// Print how much longer each function took than in this other job
    #[arg(long, value_name = "ID", conflicts_with_all = ["from", "to"])]
    pub(crate) against: Option<JobId>,
    /// Print how much longer each function took than in this other rank
    #[arg(long, value_name = "N", requires = "rank")]
    pub(crate) against_rank: Option<u32>,
    /// The file to write. Its extension sets the format, unless --format is given
    #[arg(short, long, value_name = "FILE")]
    pub(crate) output: Option<PathBuf>,
}
