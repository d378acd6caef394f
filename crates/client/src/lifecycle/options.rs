//! The options of `anthill up`.

use anthill_protocol::units;
use clap::{Args, value_parser};

#[derive(Args, Default)]
pub struct Up {
    /// How many collectors to run [default: 1, or 3 with --demo]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=9))]
    pub(crate) collectors: Option<u32>,
    /// How many nodes to run [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    pub(crate) nodes: Option<u32>,
    /// The CPUs that each node offers [default: the machine's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cpus: Option<u32>,
    /// The memory that each node offers [default: the machine's]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub(crate) mem: Option<u64>,
    /// The GPUs that each node offers, assigned in order from /dev/nvidia0 [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=64))]
    pub(crate) gpus: Option<u32>,
    /// The most processes and threads that a job may have on a node [default: 16384 or more]
    #[arg(long, value_name = "N", value_parser = crate::deployment::machine::config::parse_process_limit)]
    pub(crate) max_job_processes: Option<u32>,
    /// The first collector's port for pages (TCP) and agents (UDP); 0 picks free ones [default: 7070]
    #[arg(long, value_name = "P")]
    pub(crate) port: Option<u16>,
    /// Give your own work priority: jobs use only idle resources, and stop when you need them; see
    /// `sharing`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) workstation: Option<bool>,
    /// Also submit a few programs with different resource profiles
    #[arg(long)]
    pub demo: bool,
    /// Return when the cluster is ready, and leave it running
    #[arg(short, long)]
    pub detach: bool,
}
