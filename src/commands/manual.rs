//! The `completions` and `man-pages` commands, which generate their output from the clap
//! definitions.

use std::path::Path;

use anthill_client::terminal::output;
use anthill_protocol::encoding::disk::PathContext;
use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

pub(crate) fn completions(shell: Shell) -> Result<()> {
    // Generate into a buffer, because `clap_complete` panics if it writes to a closed standard
    // output.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "anthill", &mut script);
    output::save(Path::new("-"), &script)
}

pub(crate) fn man_pages(dir: &Path) -> Result<()> {
    Ok(std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .at(dir)?)
}
