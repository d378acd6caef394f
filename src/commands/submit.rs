//! The `submit` command, which queues a script or a command.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::job::options::SubmitOptions;
use anthill_client::job::script::Script;
use anthill_client::job::submit::{program_from_this_shell, submit_batch};
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::job::Program;
use anyhow::Result;

pub(super) async fn submit(
    client: &Client,
    mut options: SubmitOptions,
    script: Vec<OsString>,
    command: Vec<OsString>,
    format: Format,
) -> Result<()> {
    let file = script.first().map(|path| Script::read(Path::new(path))).transpose()?;
    if let Some(file) = &file {
        options = options.with_defaults(file.anthill_directives()?);
        options = options.with_defaults(
            anthill_slurm_cli::options_from_directives(client, file).await?.unwrap_or_default(),
        );
    }
    let program = Program {
        script: file.map(|file| file.text.into()),
        ..program_from_this_shell([script, command].concat())?
    };
    let job = submit_batch(client, options, program).await?;
    if std::io::stdout().is_terminal() && job.array.is_none() {
        note(format_args!(
            "Queued. Follow it with `anthill logs -f {0}` or `anthill open {0}`.",
            job.id
        ));
    }
    match format {
        Format::Json => output::json(&job),
        _ => output::single(format, "id", job.id),
    }
}
