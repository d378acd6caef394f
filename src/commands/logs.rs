//! `logs`. The file is read here, as the caller, so its own permissions decide who may.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

use anthill_protocol::JobId;
use anthill_protocol::request::{Refusal, Request};
use anthill_protocol::view::JobView;
use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{Uid, User};

use super::summary;
use crate::client::Client;
use crate::output::note;

const FOLLOW_EVERY: Duration = Duration::from_millis(200);

/// Another user chose the path, and could have made it a link to a secret or a device.
fn open(path: &str, user: &str) -> io::Result<File> {
    let is_users =
        |uid: Uid| User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |it| it.name) == user;
    if is_users(Uid::effective()) {
        return File::open(path);
    }
    let only_named = File::options().read(true).custom_flags(nix::libc::O_PATH).open(path)?;
    let found = only_named.metadata()?;
    if !(found.is_file() && is_users(found.uid().into())) {
        return Err(io::Error::other(format!("it is not a file of {user}'s")));
    }
    File::open(format!("/proc/self/fd/{}", only_named.as_raw_fd()))
}

pub(super) async fn logs(client: &Client, id: JobId, follow: bool) -> Result<()> {
    let mut job: Box<JobView> = client.ask(Request::Record(id)).await?;
    ensure!(
        job.array.is_none(),
        "job {id} is an array, and each of its tasks has a log; name one as {id}_INDEX"
    );
    ensure!(job.origin.is_none(), "job {id} was imported without its output");
    ensure!(!id.is_reservation(), "{id} is a reservation, and has no log");
    let is_task = job.folder.is_empty() && !job.command.is_empty();
    if job.slurm_id.is_some() || is_task {
        let runner = if is_task { "A framework" } else { "Slurm" };
        note(format_args!("{runner} runs job {id}, so this is only the end of its output."));
        return Ok(write!(io::stdout(), "{}", client.ask::<String>(Request::Output(id)).await?)?);
    }
    ensure!(!job.command.is_empty(), "job {id} is another user's");
    let path = job.output.clone().with_context(|| {
        format!("job {id} ran in the foreground and kept no log; `run --output FILE` keeps one")
    })?;
    let mut log = None;
    loop {
        let finished = job.state.is_finished();
        // Until the job starts, a file of that name is some earlier job's.
        if log.is_none() && job.started_at.is_some() {
            match open(&path, &job.user) {
                Ok(file) => log = Some(file),
                Err(error) if error.kind() == ErrorKind::NotFound && !finished => {}
                Err(error) => bail!(
                    "job {id} {}, and its output cannot be read from {path}: {error}",
                    summary::news(&job)
                ),
            }
        }
        if let Some(log) = &mut log {
            io::copy(log, &mut io::stdout())?;
            io::stdout().flush()?;
        }
        if finished || !follow {
            break;
        }
        tokio::time::sleep(FOLLOW_EVERY).await;
        match client.ask(Request::Record(id)).await {
            Err(Refusal::Unavailable(_)) if client.may_return() => {}
            newer => job = newer?,
        }
    }
    if log.is_none() || (job.state.is_finished() && job.reason.is_some()) {
        note(format_args!("Job {id} {}", summary::news(&job)));
    }
    Ok(())
}
