//! `sbatch`, and the `#SBATCH` lines of a script for `anthill submit`.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anthill_protocol::job::{JobState, Program};
use anthill_protocol::search::JobFilter;
use anthill_protocol::view::JobView;
use anyhow::{Context, Result, ensure};

use super::getopt::{self, Given, Misuse, Table};
use super::options::{IGNORED, OF_A_JOB, OF_FILES, OF_SBATCH, REFUSED, VARIABLES};
use super::wish::Wish;
use super::{directives, print};
use crate::cli::job::SubmitOptions;
use crate::client::Client;
use crate::commands::script::Script;
use crate::commands::submit;
use crate::output::note;

pub(super) const TABLES: (&Table, &Table) = (&[OF_A_JOB, OF_FILES, OF_SBATCH], &[IGNORED, REFUSED]);

fn read(command: &str, script: &Script) -> Result<Option<Vec<Given>>> {
    directives::read(&script.as_saved(), &script.name, |why| {
        note(format_args!("{command}: warning: {why}"))
    })
}

fn file_name(script: &str) -> String {
    Path::new(script).file_name().map_or(script.into(), |name| name.to_string_lossy().into())
}

/// None if the script has no directives of Slurm's.
pub(in crate::commands) async fn directed(
    client: &Client,
    script: &Script,
) -> Result<Option<SubmitOptions>> {
    let Some(given) = read("anthill", script)? else { return Ok(None) };
    let wish = Wish::new("anthill", given, OF_SBATCH)?;
    if let Some(option) = wish.get("wait wrap") {
        wish.warn(option, "only sbatch does this");
    }
    wish.job(client, &file_name(&script.name)).await.map(Some)
}

/// As Slurm's: the highest of an array's, and 1 for a signal.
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

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let (typed, mut arguments) = getopt::read(TABLES, words, true, "")?;
    let wrapped = typed.iter().rfind(|option| option.name == "wrap").map(Given::text);
    let script = match (wrapped, arguments.first()) {
        (Some(_), Some(_)) => {
            return Err(Misuse("--wrap takes no script; quote the whole command".into()).into());
        }
        (Some(command), None) => Script::of("wrap", format!("#!/bin/sh\n{command}\n").into()),
        (None, Some(path)) => Script::read(Path::new(path))?,
        (None, None) => Script { name: "sbatch".into(), ..Script::read(Path::new("-"))? },
    };
    ensure!(
        script.text.starts_with(b"#!"),
        "{}, line 1: a batch script must begin with #! and its interpreter, such as #!/bin/sh",
        script.name
    );
    arguments.extend(arguments.is_empty().then(|| script.name.clone().into()));
    let directed = if wrapped.is_some() { None } else { read("sbatch", &script)? };
    let given =
        [directed.unwrap_or_default(), getopt::from_prefixed(TABLES, "SBATCH_", VARIABLES), typed]
            .concat();
    let wish = Wish::new("sbatch", given, OF_SBATCH)?;
    if let Some(option) = wish.get("wrap").filter(|option| !option.place.is_empty()) {
        return Err(option.fault("this is for the command line").into());
    }
    let mut options = wish.job(client, &file_name(&script.name)).await?;
    let log = if options.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    options.job.output.get_or_insert(log.into());
    options = options.or(script.own_directives()?);
    let program =
        Program { script: Some(script.text.into()), ..submit::as_from_this_shell(arguments)? };
    let job =
        submit::enqueue(client, options, program).await.context("Batch job submission failed")?;
    match wish.get("parsable quiet").map(|option| option.name) {
        Some("parsable") => print([job.id.to_string()])?,
        Some(_) => {}
        None => print([format!("Submitted batch job {}", job.id)])?,
    }
    if wish.get("wait").is_some() { wait(client, &job).await } else { Ok(ExitCode::SUCCESS) }
}
