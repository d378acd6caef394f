//! `submit`, and the making of a job from the submitter's shell.

use std::ffi::OsString;
use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::Path;

use anthill_protocol::job::{JobSpec, MAX_SCRIPT_BYTES, Program};
use anthill_protocol::request::Request;
use anthill_protocol::units::format_size;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId};
use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, access};

use super::{directives, relay};
use crate::cli::job::{JobOptions, SubmitOptions};
use crate::client::Client;
use crate::output::{self, Format, note};

pub(super) async fn submit(
    client: &Client,
    mut options: SubmitOptions,
    script: Vec<OsString>,
    command: Vec<OsString>,
    format: Format,
) -> Result<()> {
    let text = script.first().map(|path| read_script(Path::new(path))).transpose()?;
    if let Some((path, (text, skipped_lines))) = script.first().zip(text.as_ref()) {
        let as_saved = "\n".repeat(*skipped_lines) + &*String::from_utf8_lossy(text);
        let (directed, warnings) =
            directives::read(&as_saved).map_err(|error| anyhow!("{}, {error}", path.display()))?;
        warnings.iter().for_each(|warning| {
            note(format_args!("anthill: warning: {}, {warning}", path.display()))
        });
        options = options.or(directed);
    }
    let program = Program {
        script: text.map(|(text, _)| text.into()),
        ..as_from_this_shell([script, command].concat())?
    };
    // A queued job needs the cluster for longer than any `run` that started it.
    let borrowed = || client.local().filter(|cluster| cluster.is_borrowed());
    let _turn = borrowed()
        .filter(|cluster| cluster.is_ours())
        .map(|cluster| cluster.take_turn())
        .transpose()?;
    let job = queue(client, options, program).await?;
    if let Some(cluster) = borrowed() {
        cluster.keep();
        note("The local cluster will now keep running; `anthill down` stops it.");
    }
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

/// A program with our folder, umask, environment and limits.
pub(super) fn as_from_this_shell(arguments: Vec<OsString>) -> Result<Program> {
    let mask = umask(Mode::all());
    umask(mask);

    Ok(Program {
        arguments,
        folder: std::env::current_dir().context("the current folder cannot be used")?.into(),
        umask: mask.bits(),
        environment: anthill_agent::own_environment(),
        limits: anthill_agent::own_limits(),
        ..Program::default()
    })
}

pub(super) async fn queue(
    client: &Client,
    options: SubmitOptions,
    mut program: Program,
) -> Result<Box<JobView>> {
    let SubmitOptions { job, array, hold, requeue, no_requeue } = options;
    let mut resources = job.resources();
    let JobOptions { name, output, after, .. } = job;
    let is_foreground = program.foreground.is_some();
    let own_cluster = client.local().filter(|cluster| cluster.is_ours() && cluster.exists());
    program.output = match (output, own_cluster) {
        (Some(output), _) => Some(output),
        _ if is_foreground && relay::is_all_on_terminal() => None,
        (None, Some(cluster)) => {
            let logs = cluster.subfolder("logs")?;
            Some(format!("{}/%j.out", logs.to_string_lossy().replace('%', "%%")))
        }
        (None, None) => (!is_foreground).then(|| "anthill-%j.out".into()),
    };
    let names_task =
        |path: &String| ["%j", "%a"].iter().any(|mark| path.replace("%%", "").contains(mark));
    ensure!(
        array.as_ref().is_none_or(|array| array.indexes.len() == 1)
            || program.output.iter().all(|path| names_task(path) || path == "/dev/null"),
        "the array's tasks would overwrite each other's log; put %j or %a in --output"
    );
    let first = array.as_ref().and_then(|array| array.indexes.first());
    if let Some(path) = program.output_path(JobId::new(0).task(*first.unwrap_or(&0))) {
        check_log(&Path::new(&program.folder).join(path))?;
    }
    let command = program.arguments.first().and_then(|first| Path::new(first).file_name());
    let name = name.filter(|name| !name.trim().is_empty());
    let name =
        name.unwrap_or_else(|| command.map_or("job".into(), |name| name.display().to_string()));
    // Nobody meant to queue these, and a pipeline of them would deadlock.
    let is_unqueued = is_foreground && client.local().is_some_and(|cluster| cluster.is_borrowed());
    resources.shares_cpus = is_unqueued && resources.cpus.is_none() && !resources.is_parallel();
    resources.requeue =
        if is_foreground || no_requeue { Some(false) } else { requeue.then_some(true) };
    let spec = JobSpec {
        name,
        resources,
        program: program.into(),
        after: after.concat(),
        array,
        is_held: hold,
    };
    Ok(client.ask(Request::Submit { id: RandomId::generate(), spec: spec.into() }).await?)
}

/// Better refused now than failed after a wait in the queue.
fn check_log(path: &Path) -> Result<()> {
    let is_stream = ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self"]
        .iter()
        .any(|stream| path.starts_with(stream));
    ensure!(
        !is_stream,
        "a job's log cannot be {}; `anthill run` shows output as it comes",
        path.display()
    );
    let folder = path.parent().unwrap_or(path);
    ensure!(
        folder.is_dir(),
        "the folder {} does not exist, so create it or choose another --output",
        folder.display()
    );
    ensure!(!path.is_dir(), "{} is a folder, so give --output a file's name", path.display());
    let target = if path.exists() { path } else { folder };
    ensure!(
        access(target, AccessFlags::W_OK).is_ok(),
        "you cannot write to {}, so choose another --output",
        target.display()
    );
    Ok(())
}

/// With how many lines were dropped from its top.
fn read_script(path: &Path) -> Result<(Vec<u8>, usize)> {
    let name = path.display();
    let mut bytes = Vec::new();
    let file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path });
    file.and_then(|file| file.take(MAX_SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read the script {name} (a command goes after `--`)"))?;
    let first_line = bytes.split(|&byte| byte == b'\n').next().unwrap_or_default();
    ensure!(
        !first_line.contains(&0),
        "{name} is not UTF-8 text; save a script as UTF-8, or put a program after `--`"
    );
    ensure!(
        bytes.len() <= MAX_SCRIPT_BYTES,
        "the script {name} is over the limit of {}",
        format_size(MAX_SCRIPT_BYTES as u64)
    );
    let script = clean(&bytes);
    ensure!(!script.trim_ascii().is_empty(), "the script {name} is empty");
    let lines = |text: &[u8]| text.iter().filter(|&&byte| byte == b'\n').count();
    let skipped_lines = lines(&bytes).saturating_sub(lines(&script));
    Ok((script, skipped_lines))
}

/// Undoes what editors add: a byte-order mark, carriage returns, and blank space before `#!`.
/// A script that carries binary data keeps its carriage returns.
fn clean(script: &[u8]) -> Vec<u8> {
    let mut script = script.strip_prefix(b"\xef\xbb\xbf").unwrap_or(script);
    if script.trim_ascii_start().starts_with(b"#!") {
        script = script.trim_ascii_start();
    }
    let has_line_feeds = script.contains(&b'\n');
    let has_payload = script.contains(&0);
    let bytes =
        script.iter().enumerate().filter_map(|(at, &byte)| match (byte, script.get(at + 1)) {
            (b'\r', _) if !has_line_feeds => Some(b'\n'),
            (b'\r', Some(b'\n') | None) if !has_payload => None,
            _ => Some(byte),
        });
    bytes.collect()
}

#[cfg(test)]
mod tests {
    use super::clean;

    #[test]
    fn a_script_runs_however_an_editor_saved_it() {
        let script = "#!/bin/bash\necho 'a\rb'\n";
        for saved in
            [script, "\u{feff}#!/bin/bash\r\necho 'a\rb'\r\n", "\n \n#!/bin/bash\necho 'a\rb'\r\n"]
        {
            assert_eq!(clean(saved.as_bytes()), script.as_bytes(), "{saved:?}");
        }
        assert_eq!(clean(b"#!/bin/sh\recho\r"), b"#!/bin/sh\necho\n");
        assert_eq!(
            clean(b"exit\n\0\r\n"),
            b"exit\n\0\r\n",
            "an archive after a script is left alone"
        );
    }
}
