//! Slurm's commands, scripts and accounts. The ignored tests need a real Slurm, or its clients.

mod accounting;
mod beside;
mod commands;
mod daemons;
mod in_place;
mod scripts;

use std::process::Output;

use crate::harness::{Cluster, succeeded};

impl Cluster {
    fn slurm(&self, script: &str) -> Output {
        self.slurm_shell(script).output().unwrap()
    }

    #[track_caller]
    fn slurm_says(&self, script: &str) -> String {
        succeeded(self.slurm(script)).trim_end().into()
    }
}
