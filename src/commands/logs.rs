//! The `logs` command. It reads the log files as the calling user, so their permissions decide who
//! may see them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

use anthill_client::client::Client;
use anthill_client::job::summary;
use anthill_client::terminal::output::note;
use anthill_protocol::JobId;
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::{ApiError, Request};
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Uid, User};

const FOLLOW_INTERVAL: Duration = Duration::from_millis(200);

/// Opens the log of a job of `user`. Another user's log must be a regular file that they own,
/// because they chose the path and could have linked it to a secret or a device.
fn open_log(path: &str, user: &str) -> io::Result<File> {
    let is_job_user =
        |uid: Uid| User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |it| it.name) == user;
    if is_job_user(Uid::effective()) {
        return File::open(path);
    }
    let path_handle = File::options().read(true).custom_flags(nix::libc::O_PATH).open(path)?;
    let found = path_handle.metadata()?;
    if !(found.is_file() && is_job_user(found.uid().into())) {
        return Err(io::Error::other(format!("the file is not owned by {user}")));
    }
    File::open(format!("/proc/self/fd/{}", path_handle.as_raw_fd()))
}

pub(super) async fn logs(
    client: &Client,
    id: JobId,
    follow: bool,
    with_errors: bool,
) -> Result<()> {
    let mut job: Box<JobView> = client.request(Request::Record(id)).await?;
    ensure!(
        job.array.is_none(),
        "job {id} is an array, and each of its tasks has a log; name one as {id}_INDEX"
    );
    ensure!(job.origin.is_none(), "job {id} was imported without its output");
    ensure!(!id.is_reservation(), "{id} is a reservation, and has no log");
    let is_task = job.folder.is_empty() && !job.command.is_empty();
    if job.slurm_id.is_some() || is_task {
        let runner = if is_task { "A framework" } else { "Slurm" };
        note(format_args!("{runner} runs job {id}, so Anthill has only the end of its output."));
        return Ok(write!(
            io::stdout(),
            "{}",
            client.request::<String>(Request::Output(id)).await?
        )?);
    }
    ensure!(!job.command.is_empty(), "job {id} belongs to another user");
    let path = job.output.clone().with_context(|| {
        format!("job {id} ran in the foreground and kept no log; `run --output FILE` keeps one")
    })?;
    let is_own_file =
        |errors: &String| ![&*path, "/dev/null", "/dev/stdout", "/dev/stderr"].contains(&&**errors);
    let errors = job.errors.clone().filter(|errors| with_errors && is_own_file(errors));
    let mut logs = Vec::from_iter([path].into_iter().chain(errors).map(|path| (path, None)));
    let mut printing = 0;
    let mut failure = None;
    loop {
        let finished = job.state.is_finished();
        for (index, (path, log)) in logs.iter_mut().enumerate() {
            // Until the job starts, a file at that path belongs to an earlier job.
            if log.is_none() && job.started_at.is_some() {
                match open_log(path, &job.user) {
                    Ok(file) => *log = Some(BufReader::new(file)),
                    Err(error) if error.kind() == ErrorKind::NotFound && !finished => {}
                    Err(error) => failure = failure.or(Some(format!("{path}: {error}"))),
                }
            }
            let Some(log) = log else { continue };
            // As `tail` does, name the file whenever the text changes to another one.
            if !log.fill_buf()?.is_empty() && std::mem::replace(&mut printing, index) != index {
                note(format_args!("==> {path} <=="));
            }
            io::copy(log, &mut io::stdout())?;
            io::stdout().flush()?;
        }
        if let Some(failure) = &failure {
            let state = summary::state_phrase(&job);
            bail!("job {id} {state}, and its output cannot be read from {failure}");
        }
        if finished || !follow {
            break;
        }
        tokio::time::sleep(FOLLOW_INTERVAL).await;
        match client.request(Request::Record(id)).await {
            Err(ApiError::Unavailable(_)) if client.may_recover() => {}
            newer => job = newer?,
        }
    }
    if logs.iter().all(|(_, log)| log.is_none())
        || (job.state.is_finished() && job.reason.is_some())
    {
        note(format_args!("Job {id} {}", summary::state_phrase(&job)));
    }
    Ok(())
}
