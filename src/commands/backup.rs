//! The `backup`, `restore` and `recover` commands.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::Path;

use anthill_client::client::{Client, Deployment};
use anthill_client::deployment::local::{FIRST_COLLECTOR, LocalCluster, ensure_own_dir};
use anthill_client::deployment::machine::{self, Daemon, Machine};
use anthill_client::deployment::pid_lock;
use anthill_client::lifecycle::settings::LocalSettings;
use anthill_client::terminal::output::note;
use anthill_client::terminal::progress;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::{Name, RandomId};
use anthill_scheduler_bridge::Backup;
use anthill_scheduler_bridge::cluster::data_dir;
use anyhow::{Context, Result, bail, ensure};

use super::setup;
use crate::cli::admin::MachineOptions;
use crate::daemon::collector;

/// A reader that copies everything that it reads to a writer, and counts the bytes.
struct Tee<R, W>(R, W, u64);

impl<R: Read, W: Write> Read for Tee<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.2 += length as u64;
        self.1.write_all(&buffer[..length]).map(|()| length)
    }
}

/// Copies a backup, checking every record, and returns its size.
fn copy(source: impl Read, destination: impl Write) -> Result<u64> {
    let mut tee = Tee(progress::bytes("Backing up", None).wrap_read(source), destination, 0);
    if let Some(caveat) =
        Backup::open(BufReader::with_capacity(1 << 20, &mut tee))?.read_history(|_| Ok(()))?
    {
        note(format_args!("Note that {caveat}."));
    }
    tee.1.flush()?;
    Ok(tee.2)
}

pub(super) async fn backup(client: &Client, path: &Path) -> Result<()> {
    let mut source = Err(io::ErrorKind::NotFound.into());
    for dir in client.collector_dirs() {
        // Check the main socket first: a frozen collector would accept the backup connection and
        // then send nothing.
        if source.is_err() && anthill_agent::connection::local_socket::connect(&dir).await.is_ok() {
            source =
                anthill_agent::connection::local_socket::connect_to(&dir, collector::BACKUP_SOCKET)
                    .await;
        }
    }
    let Ok(source) = source else {
        bail!(
            "a backup holds the cluster's keys, so it must be taken as root on a running \
             collector's machine"
        )
    };
    let source = source.into_std()?;
    source.set_nonblocking(false)?;

    let bytes = if path == "-" {
        ensure!(
            !io::stdout().is_terminal(),
            "a backup is binary data, so name a file to write it to"
        );
        copy(source, io::stdout().lock())?
    } else if path.exists() && !path.is_file() {
        copy(source, File::options().write(true).open(path).at(path)?)?
    } else {
        // Write to a temporary file, so that an earlier backup of the same name survives until this
        // one is complete.
        let path = std::path::absolute(path)?;
        let temp_path = path.with_added_extension(RandomId::generate().to_string());
        let file = disk::create_new(&temp_path).map_err(|error| error.cause).at(&path)?;
        let copied = copy(source, &file).and_then(|bytes| {
            file.sync_all().and_then(|()| fs::rename(&temp_path, &path)).at(&path)?;
            Ok(disk::sync_parent(&path).map(|()| bytes)?)
        });
        copied.inspect_err(|_| drop(fs::remove_file(&temp_path)))?
    };
    note(format_args!(
        "Wrote {}. It holds the cluster's keys, so keep it private.",
        format_size(bytes)
    ));
    Ok(())
}

fn note_held_jobs(unfinished: usize) {
    if unfinished > 0 {
        note(format_args!(
            "The cluster has {}. Those that were waiting are held, since they may already have \
             run; `anthill release` releases them.",
            format_count(unfinished as u64, "unfinished job")
        ));
    }
}

fn note_recovery(recovered: data_dir::Recovered) {
    if let Some(loss) = recovered.loss {
        note(format_args!("{loss}. Set them again before jobs run."));
    }
    note_held_jobs(recovered.unfinished_jobs);
}

pub(super) async fn restore(path: &Path, is_drill: bool, place: MachineOptions) -> Result<()> {
    let file = progress::reading("Restoring", path).at(path)?;
    let backup = Backup::open(BufReader::with_capacity(1 << 20, file))
        .with_context(|| path.display().to_string())?;
    if backup.static_membership().is_some() {
        return restore_local(backup);
    }
    let machine = Machine::find_privileged()?;
    setup::check_unused(&machine)?;
    machine.check_startable(!place.no_start)?;
    setup::check_cluster(&machine, backup.authority().cluster())?;
    let name = place.name.clone().map_or_else(machine::host_name, Ok)?;
    let (address, url) = setup::advertised_addresses(&machine, &place, backup.address_of(&name))?;
    if !is_drill && let Some(running) = backup.running_collector().await? {
        bail!(
            "{running} is still running; to add this machine to its cluster, use `anthill \
             invite`, or to test the backup, use --drill"
        );
    }
    ensure!(
        !is_drill || backup.addresses().all(|former| *former != address),
        "the real cluster's agents would connect to {address}, so give a drill another --address"
    );
    let dir = machine.prepare(Daemon::Collector)?;
    let lock = pid_lock::hold(&dir)?;
    let restored = backup.restore(&dir, &name, (address.clone(), url));
    let unfinished = restored.inspect_err(|_| drop(fs::remove_dir_all(dir.join("data"))))?;
    drop(lock);
    note(format_args!("Restored the cluster, with {name} as its only collector, at {address}."));
    note_held_jobs(unfinished);
    setup::start(&machine, Daemon::Collector, !place.no_start).await
}

fn restore_local(backup: Backup<impl Read>) -> Result<()> {
    let client = Client::find(None)?;
    let cluster = client
        .local()
        .context("that is a local cluster's backup, so set ANTHILL_DIR to an empty directory")?;
    let _lock = cluster.lock_lifecycle()?;
    let name: Name = FIRST_COLLECTOR.parse()?;
    let dir = cluster.dir().join(FIRST_COLLECTOR);
    ensure!(
        !cluster.exists() && !dir.exists(),
        "{} holds a cluster already; move it away, or set ANTHILL_DIR to an empty directory",
        cluster.dir().display()
    );
    let declared = backup.static_membership().context("the backup names no machines")?;
    let settings = LocalSettings::from_membership(declared);
    let authority = backup.authority().clone();
    let at = backup.address_of(&name).context("the backup names no collector")?;
    ensure_own_dir(&dir)?;
    let unfinished =
        backup.restore(&dir, &name, at).inspect_err(|_| drop(fs::remove_dir_all(&dir)))?;
    authority.save(cluster.dir())?;
    cluster.save(&settings)?;
    note(format_args!(
        "Restored a local cluster in {}; `anthill up` starts it.",
        cluster.dir().display()
    ));
    note_held_jobs(unfinished);
    Ok(())
}

pub(super) async fn recover(
    is_confirmed: bool,
    without_queue: bool,
    collector: Option<Name>,
) -> Result<()> {
    ensure!(
        is_confirmed,
        "this drops every other collector, and any queue changes that only they had stored; if \
         a majority is gone for good, run it with --yes on the surviving collector that is \
         most up to date"
    );
    if let Deployment::Local(cluster) = &Client::find(None)?.deployment {
        return recover_local(cluster, without_queue, collector);
    }
    let machine = Machine::find_privileged()?;
    let name = data_dir::credentials(&machine.dir(Daemon::Collector))?
        .context("this machine is not a collector")?
        .identity
        .machine;
    check_queue(&machine.dir(Daemon::Collector), &name, without_queue)?;
    if let Some(running) = data_dir::running_peer(&machine.dir(Daemon::Collector), &name).await? {
        bail!("{running} is still running; stop every other collector first");
    }
    machine.stop(Daemon::Collector)?;
    let lock = pid_lock::hold(&machine.dir(Daemon::Collector))?;
    let recovered = data_dir::recover(&machine.dir(Daemon::Collector), &name, without_queue, None)?;
    drop(lock);
    note(format_args!(
        "{name} is now the cluster's only collector. Others join with new invitations."
    ));
    note_recovery(recovered);
    setup::start(&machine, Daemon::Collector, true).await
}

fn check_queue(dir: &Path, name: &Name, without_queue: bool) -> Result<()> {
    ensure!(
        without_queue || data_dir::has_raft_state(dir),
        "{name} has lost its copy of the queue; use another surviving collector, or add \
         --without-queue to continue with what can be read"
    );
    Ok(())
}

fn recover_local(
    cluster: &LocalCluster,
    without_queue: bool,
    survivor: Option<Name>,
) -> Result<()> {
    ensure!(cluster.exists(), "this machine is not a collector");
    let _lock = cluster.lock_lifecycle()?;
    let settings = cluster.settings()?;
    let names = settings.collector_names()?;
    let only = names.first().filter(|_| names.len() == 1).cloned();
    let survivor = survivor.or(only).context("name the surviving collector with --collector")?;
    ensure!(names.contains(&survivor), "there is no collector {survivor}");
    ensure!(
        !cluster.has_collector(),
        "collectors are running; stop them first with `anthill down`"
    );
    let dir = cluster.dir().join(survivor.as_str());
    check_queue(&dir, &survivor, without_queue)?;
    let recovered = data_dir::recover(&dir, &survivor, without_queue, Some(settings.stop_count))?;
    for other in names.iter().filter(|name| **name != survivor) {
        data_dir::discard_raft_state(&cluster.dir().join(other.as_str()))?;
    }
    note(format_args!("The cluster will continue from {survivor}; `anthill up` starts it."));
    note_recovery(recovered);
    Ok(())
}
