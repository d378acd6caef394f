//! The `submit` command, which queues a script or a command.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::Path;

use anthill_client::client::Client;
use anthill_client::job::options::SubmitOptions;
use anthill_client::job::script::Script;
use anthill_client::job::submit::{dry_run, program_from_this_shell, submit_batch};
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::Program;
use anthill_protocol::units::format_duration;
use anyhow::Result;

fn print_dry_run(job: &DryRunView, format: Format) -> Result<()> {
    let start = job.expected_start_at.map(|at| format!("by {}", local_time(at)));
    let unknown = "unknown, because it depends on jobs whose ends cannot be foreseen";
    let limit = job.time_seconds.map(|seconds| format_duration(seconds as f64));
    let lines = [
        ("Queue", format!("partition {}, account {}", job.partition, job.account)),
        ("Time limit", limit.unwrap_or("none".into())),
        ("CPUs", job.cpus.to_string()),
        ("Would start", start.unwrap_or(unknown.into())),
        ("Nodes", or_dash((!job.nodes.is_empty()).then(|| hosts::fold(&job.nodes)))),
    ];
    note("The job would be accepted. Nothing was submitted.");
    match format {
        Format::Json => output::json(job),
        Format::Csv => {
            output::csv("partition account time_seconds cpus expected_start_at nodes", [job])
        }
        Format::Table => {
            output::aligned(std::io::stdout(), lines.map(|(name, value)| vec![name.into(), value]))
        }
    }
}

pub(super) async fn submit(
    client: &Client,
    mut options: SubmitOptions,
    script: Vec<OsString>,
    command: Vec<OsString>,
    is_dry_run: bool,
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
    if is_dry_run {
        return print_dry_run(&dry_run(client, options, program).await?, format);
    }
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
