//! `completions` and `man-pages`, which both come from the command line's own description.

use std::path::Path;

use anthill_protocol::disk::At;
use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;
use crate::output;

pub(crate) fn completions(shell: Shell) -> Result<()> {
    // Given our output itself, it would panic when that is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "anthill", &mut script);
    output::save(Path::new("-"), &script)
}

pub(crate) fn man_pages(dir: &Path) -> Result<()> {
    Ok(std::fs::create_dir_all(dir)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), dir))
        .at(dir)?)
}
