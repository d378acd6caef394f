//! Arguments of `sharing`, with which a workstation's owner controls how the cluster may use it.

use anthill_protocol::config::workstation::SharingTerms;
use anthill_protocol::units::{parse_duration, parse_size};
use anthill_protocol::{Hours, Name};
use clap::{Args, Subcommand};

use super::rules::{Clearable, or_none, set_if_given};

#[derive(Args)]
pub(crate) struct SharingOptions {
    #[command(subcommand)]
    pub(crate) change: Option<SharingCommand>,
    /// In a local cluster, only this node
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) node: Option<Name>,
}

#[derive(Subcommand, Clone)]
pub(crate) enum SharingCommand {
    /// Suspend the jobs on this workstation, and accept no more
    Pause {
        /// Resume sharing automatically after this long
        #[arg(long = "for", value_name = "D", value_parser = parse_duration)]
        seconds: Option<u64>,
    },
    /// Resume sharing
    Resume,
    /// Change the terms on which the workstation is shared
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
    reserve: Option<Clearable<u64>>,
    /// Suspend jobs once you use this many CPUs [default: once your work does not fit beside them]
    #[arg(long, value_name = "CPUS", value_parser = or_none(parse_cores))]
    busy: Option<Clearable<f32>>,
    /// How long you must stay below --busy before jobs resume [default: 30s]
    #[arg(long, value_name = "D", value_parser = parse_duration)]
    quiet: Option<u64>,
    /// How long a job stays suspended before it is requeued or ended [default: 30m]
    #[arg(long, value_name = "D", value_parser = anthill_client::job::options::parse_duration_or_zero)]
    patience: Option<u64>,
}

impl TermsOptions {
    pub(crate) fn apply_to(self, terms: &mut SharingTerms) {
        if let Some(hours) = self.hours {
            terms.hours = hours;
        }
        set_if_given(&mut terms.reserve_bytes, self.reserve);
        set_if_given(&mut terms.busy_cores, self.busy);
        terms.quiet_seconds = self.quiet.unwrap_or(terms.quiet_seconds);
        terms.patience_seconds = self.patience.unwrap_or(terms.patience_seconds);
    }
}

fn parse_cores(text: &str) -> Result<f32, &'static str> {
    let cores = text.trim().replace(',', ".").parse().ok();
    cores.filter(|cores| (0.05..1e6).contains(cores)).ok_or("write a number of CPUs from 0.05 up")
}
