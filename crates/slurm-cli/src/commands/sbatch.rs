//! `sbatch`, and the handling of a script's `#SBATCH` lines for `anthill submit`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::options::SubmitOptions;
use anthill_client::job::script::Script;
use anthill_client::job::submit;
use anthill_client::terminal::output::note;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::JobView;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::{JobState, Program};
use anthill_slurm::time::format_instant;
use anyhow::{Context, Result, ensure};

use crate::args::directives;
use crate::args::getopt::{self, ParsedOption, UsageError};
use crate::args::tables::{SBATCH_OPTIONS, TABLES, VARIABLES};
use crate::args::translate::JobArgs;
use crate::format::print;
use crate::job_row::non_empty_or;

fn read_directives(command: &str, script: &Script) -> Result<Option<Vec<ParsedOption>>> {
    directives::read(&script.with_original_line_numbers(), &script.name, |why| {
        note(format_args!("{command}: warning: {why}"))
    })
}

fn file_name(script: &str) -> String {
    Path::new(script).file_name().map_or(script.into(), |name| name.to_string_lossy().into())
}

/// Returns the options in a script's `#SBATCH` lines, or `None` if it has no such lines.
pub async fn options_from_directives(
    client: &Client,
    script: &Script,
) -> Result<Option<SubmitOptions>> {
    let Some(given) = read_directives("anthill", script)? else { return Ok(None) };
    let job_args = JobArgs::new("anthill", given, SBATCH_OPTIONS)?;
    if let Some(option) = job_args.get("test-only") {
        return Err(option
            .error("use sbatch, or `anthill submit --dry-run` without this line")
            .into());
    }
    if let Some(option) = job_args.get("wait wrap") {
        job_args.warn(option, "only sbatch supports this option, so it is ignored");
    }
    job_args.to_submit_options(client, &file_name(&script.name)).await.map(Some)
}

/// Waits for a job and returns its exit status as Slurm does: the highest among an array's tasks,
/// and 1 for a job killed by a signal.
async fn wait(client: &Client, job: &JobView) -> Result<ExitCode> {
    let mut ended = vec![*client.wait(job.id, |_| {}).await?];
    if job.array.is_some() {
        ended = client
            .jobs(JobFilter { all: true, array: Some(job.id), ..JobFilter::default() })
            .await?;
    }
    let codes = ended.iter().map(|job| match job.exit_code.filter(|_| job.signal.is_none()) {
        Some(code @ 1..) => code as u8,
        _ => u8::from(job.state != JobState::Completed),
    });
    Ok(codes.max().unwrap_or(0).into())
}

/// Says on standard error when the job would start, for `--test-only`.
pub(super) async fn test_only(
    command: &str,
    client: &Client,
    options: SubmitOptions,
    program: Program,
) -> Result<ExitCode> {
    let job = submit::dry_run(client, options, program).await.context("allocation failure")?;
    note(format_args!(
        "{command}: Job {} to start at {} using {} processors on nodes {} in partition {}",
        job.next_id,
        format_instant(job.expected_start_at, "Unknown"),
        job.cpus,
        non_empty_or(hosts::fold(&job.nodes), "(null)"),
        job.partition
    ));
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<ExitCode> {
    let (typed, mut arguments) = getopt::read(TABLES, args, true, "")?;
    let wrapped = getopt::last(&typed, "wrap").map(ParsedOption::text);
    let script = match (wrapped, arguments.first()) {
        (Some(_), Some(_)) => {
            return Err(UsageError("--wrap takes no script; quote the whole command".into()).into());
        }
        (Some(command), None) => Script::new("wrap", format!("#!/bin/sh\n{command}\n").into()),
        (None, Some(path)) => Script::read(Path::new(path))?,
        (None, None) => Script { name: "sbatch".into(), ..Script::read(Path::new("-"))? },
    };
    ensure!(
        script.text.starts_with(b"#!"),
        "{}, line 1: a batch script must begin with #! and its interpreter, such as #!/bin/sh",
        script.name
    );
    arguments.extend(arguments.is_empty().then(|| script.name.clone().into()));
    let from_script = if wrapped.is_some() { None } else { read_directives("sbatch", &script)? };
    let given = [
        from_script.unwrap_or_default(),
        getopt::from_prefixed(TABLES, "SBATCH_", VARIABLES),
        typed,
    ]
    .concat();
    let job_args = JobArgs::new("sbatch", given, SBATCH_OPTIONS)?;
    if let Some(option) = job_args.get("wrap").filter(|option| !option.location.is_empty()) {
        return Err(option.error("this option is allowed only on the command line").into());
    }
    let mut options = job_args.to_submit_options(client, &file_name(&script.name)).await?;
    let log = if options.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    options.job.output.get_or_insert(log.into());
    options = options.with_defaults(script.anthill_directives()?);
    let program =
        Program { script: Some(script.text.into()), ..submit::program_from_this_shell(arguments)? };
    if job_args.get("test-only").is_some() {
        return test_only("sbatch", client, options, program).await;
    }
    let job = submit::submit_batch(client, options, program)
        .await
        .context("Batch job submission failed")?;
    match job_args.get("parsable quiet").map(|option| option.name) {
        Some("parsable") => print([job.id.to_string()])?,
        Some(_) => {}
        None => print([format!("Submitted batch job {}", job.id)])?,
    }
    if job_args.get("wait").is_some() { wait(client, &job).await } else { Ok(ExitCode::SUCCESS) }
}
