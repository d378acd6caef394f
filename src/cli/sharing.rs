//! The command with which a workstation's owner sets their terms.

use anthill_protocol::owner::Terms;
use anthill_protocol::units::{parse_duration, parse_size};
use anthill_protocol::{Hours, Name};
use clap::{Args, Subcommand};

use super::rules::{Setting, or_none, set};

#[derive(Args)]
pub(crate) struct SharingOptions {
    #[command(subcommand)]
    pub(crate) change: Option<Change>,
    /// In a local cluster, only this node
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) node: Option<Name>,
}

#[derive(Subcommand, Clone)]
pub(crate) enum Change {
    /// Suspend the jobs that are here, and take no more
    Pause {
        /// Share again by itself after this long
        #[arg(long = "for", value_name = "D", value_parser = parse_duration)]
        seconds: Option<u64>,
    },
    /// Share again
    Resume,
    /// Change your terms
    #[command(arg_required_else_help = true)]
    Set(TermsOptions),
}

#[derive(Args, Clone)]
pub(crate) struct TermsOptions {
    /// When jobs may run, such as "mon-fri 18:00-08:00; sat-sun" [default: always]
    #[arg(long, value_name = "WHEN")]
    hours: Option<Hours>,
    /// The memory that must stay available to you, or none for the default [default: a fifth]
    #[arg(long, value_name = "SIZE", value_parser = or_none(parse_size))]
    reserve: Option<Setting<u64>>,
    /// Suspend jobs once you use so many CPUs [default: once your work does not fit beside them]
    #[arg(long, value_name = "CPUS", value_parser = or_none(cores))]
    busy: Option<Setting<f32>>,
    /// How long you must have been below that for jobs to go on [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    quiet: Option<u64>,
    /// How long a job stays suspended before it is requeued or ended [default: 30m]
    #[arg(long, value_name = "D", value_parser = super::wait)]
    patience: Option<u64>,
}

impl TermsOptions {
    pub(crate) fn change(self, terms: &mut Terms) {
        self.hours.into_iter().for_each(|hours| terms.hours = hours);
        set(&mut terms.reserve_bytes, self.reserve);
        set(&mut terms.busy_cores, self.busy);
        terms.quiet_seconds = self.quiet.unwrap_or(terms.quiet_seconds);
        terms.patience_seconds = self.patience.unwrap_or(terms.patience_seconds);
    }
}

fn cores(text: &str) -> Result<f32, &'static str> {
    let cores = text.trim().replace(',', ".").parse().ok();
    cores.filter(|cores| (0.05..1e6).contains(cores)).ok_or("write a number of CPUs from 0.05 up")
}
