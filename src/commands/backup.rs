//! `backup`, `restore` and `recover`.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::Path;

use anthill_protocol::disk::{self, At};
use anthill_protocol::units::{format_count, format_size};
use anthill_protocol::{Name, RandomId};
use anthill_scheduler_bridge::{Backup, folder};
use anyhow::{Context, Result, bail, ensure};

use super::setup;
use crate::cli::admin::Place;
use crate::client::{Client, Site};
use crate::daemon::{collector, pid_lock};
use crate::local::{FIRST_COLLECTOR, LocalCluster, Settings, own_dir};
use crate::machine::{self, Daemon, Machine};
use crate::output::note;
use crate::progress;

/// Writes what is read through it.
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
        Backup::open(BufReader::with_capacity(1 << 20, &mut tee))?.drain(|_| Ok(()))?
    {
        note(format_args!("Note that {caveat}."));
    }
    tee.1.flush()?;
    Ok(tee.2)
}

pub(super) async fn backup(client: &Client, path: &Path) -> Result<()> {
    let mut source = Err(io::ErrorKind::NotFound.into());
    for dir in client.collector_dirs() {
        // One that is frozen would accept, and then send nothing.
        if source.is_err() && anthill_agent::socket::connect(&dir).await.is_ok() {
            source = anthill_agent::socket::connect_to(&dir, collector::BACKUP_SOCKET).await;
        }
    }
    let Ok(source) = source else {
        bail!(
            "a backup holds the cluster's keys, so it is taken on a running collector's machine, as root"
        )
    };
    let source = source.into_std()?;
    source.set_nonblocking(false)?;

    let bytes = if path == "-" {
        ensure!(!io::stdout().is_terminal(), "a backup is not text, so name a file for it");
        copy(source, io::stdout().lock())?
    } else if path.exists() && !path.is_file() {
        copy(source, File::options().write(true).open(path).at(path)?)?
    } else {
        // An earlier backup of that name stays until this one is whole.
        let path = std::path::absolute(path)?;
        let draft = path.with_added_extension(RandomId::generate().to_string());
        let file = disk::create_new(&draft).map_err(|error| error.cause).at(&path)?;
        let copied = copy(source, &file).and_then(|bytes| {
            file.sync_all().and_then(|()| fs::rename(&draft, &path)).at(&path)?;
            Ok(disk::sync_parent(&path).map(|()| bytes)?)
        });
        copied.inspect_err(|_| drop(fs::remove_file(&draft)))?
    };
    note(format_args!(
        "Wrote {}. It holds the cluster's keys, so keep it private.",
        format_size(bytes)
    ));
    Ok(())
}

fn note_doubts(unfinished: usize) {
    if unfinished > 0 {
        note(format_args!(
            "Of its {}, those that were waiting are held, since they may have run; `anthill release` frees them.",
            format_count(unfinished as u64, "unfinished job")
        ));
    }
}

fn note_recovery(recovered: folder::Recovered) {
    if let Some(loss) = recovered.loss {
        note(format_args!("{loss}. Set them again before jobs run."));
    }
    note_doubts(recovered.unfinished_jobs);
}

pub(super) async fn restore(path: &Path, is_drill: bool, place: Place) -> Result<()> {
    let file = progress::reading("Restoring", path).at(path)?;
    let backup = Backup::open(BufReader::with_capacity(1 << 20, file))
        .with_context(|| path.display().to_string())?;
    if backup.declared().is_some() {
        return restore_local(backup);
    }
    let machine = Machine::find_own()?;
    setup::check_unused(&machine)?;
    machine.check_startable(!place.no_start)?;
    setup::check_cluster(&machine, backup.authority().cluster())?;
    let name = place.name.clone().map_or_else(machine::host_name, Ok)?;
    let (address, url) = setup::reachable_at(&machine, &place, backup.place_of(&name))?;
    if !is_drill && let Some(running) = backup.running_collector().await? {
        bail!(
            "{running} is still running; to add this machine to its cluster, use `anthill invite`, or to try the backup out, --drill"
        );
    }
    ensure!(
        !is_drill || backup.addresses().all(|former| *former != address),
        "the cluster's agents would call {address}, so give a drill another --address"
    );
    let dir = machine.prepare(Daemon::Collector)?;
    let lock = pid_lock::hold(&dir)?;
    let restored = backup.restore(&dir, &name, (address.clone(), url));
    let unfinished = restored.inspect_err(|_| drop(fs::remove_dir_all(dir.join("data"))))?;
    drop(lock);
    note(format_args!("Restored the cluster, with {name} as its only collector, at {address}."));
    note_doubts(unfinished);
    setup::start(&machine, Daemon::Collector, !place.no_start).await
}

fn restore_local(backup: Backup<impl Read>) -> Result<()> {
    let client = Client::find(None)?;
    let cluster = client
        .local()
        .context("that is a local cluster's backup, so set ANTHILL_DIR to an empty folder")?;
    let (_turn, name): (_, Name) = (cluster.take_turn()?, FIRST_COLLECTOR.parse()?);
    let dir = cluster.dir().join(FIRST_COLLECTOR);
    ensure!(
        !cluster.exists() && !dir.exists(),
        "{} holds a cluster already; move it away, or set ANTHILL_DIR to an empty folder",
        cluster.dir().display()
    );
    let declared = backup.declared().context("the backup names no machines")?;
    let settings = Settings::declaring(declared);
    let (authority, at) = (
        backup.authority().clone(),
        backup.place_of(&name).context("the backup names no collector")?,
    );
    own_dir(&dir)?;
    let unfinished =
        backup.restore(&dir, &name, at).inspect_err(|_| drop(fs::remove_dir_all(&dir)))?;
    authority.save(cluster.dir())?;
    cluster.save(&settings)?;
    note(format_args!(
        "Restored a local cluster in {}; `anthill up` starts it.",
        cluster.dir().display()
    ));
    note_doubts(unfinished);
    Ok(())
}

pub(super) async fn recover(
    is_confirmed: bool,
    without_queue: bool,
    collector: Option<Name>,
) -> Result<()> {
    ensure!(
        is_confirmed,
        "this drops every other collector, and the decisions that only they had; if a majority is \
         gone for good, run it with --yes on the survivor that is least behind"
    );
    if let Site::Local(cluster) = &Client::find(None)?.site {
        return recover_local(cluster, without_queue, collector);
    }
    let machine = Machine::find_own()?;
    let name = folder::credentials(&machine.dir(Daemon::Collector))?
        .context("this machine is not a collector")?
        .identity
        .machine;
    check_queue(&machine.dir(Daemon::Collector), &name, without_queue)?;
    if let Some(running) = folder::running_peer(&machine.dir(Daemon::Collector), &name).await? {
        bail!("{running} is still running; stop every other collector first");
    }
    machine.stop(Daemon::Collector)?;
    let lock = pid_lock::hold(&machine.dir(Daemon::Collector))?;
    let recovered = folder::recover(&machine.dir(Daemon::Collector), &name, without_queue, None)?;
    drop(lock);
    note(format_args!(
        "{name} is now the cluster's only collector. Others join with new invitations."
    ));
    note_recovery(recovered);
    setup::start(&machine, Daemon::Collector, true).await
}

fn check_queue(dir: &Path, name: &Name, without_queue: bool) -> Result<()> {
    ensure!(
        without_queue || folder::has_decisions(dir),
        "{name} has lost its copy of the queue; use another survivor, or add --without-queue to go on with what can be read"
    );
    Ok(())
}

fn recover_local(
    cluster: &LocalCluster,
    without_queue: bool,
    survivor: Option<Name>,
) -> Result<()> {
    ensure!(cluster.exists(), "this machine is not a collector");
    let _turn = cluster.take_turn()?;
    let settings = cluster.settings()?;
    let names = settings.collector_names()?;
    let only = names.first().filter(|_| names.len() == 1).cloned();
    let survivor = survivor.or(only).context("name the survivor with --collector")?;
    ensure!(names.contains(&survivor), "there is no collector {survivor}");
    ensure!(
        !cluster.has_collector(),
        "collectors are running; stop them first with `anthill down`"
    );
    let dir = cluster.dir().join(survivor.as_str());
    check_queue(&dir, &survivor, without_queue)?;
    let recovered = folder::recover(&dir, &survivor, without_queue, Some(settings.downs))?;
    for other in names.iter().filter(|name| **name != survivor) {
        folder::forget_decisions(&cluster.dir().join(other.as_str()))?;
    }
    note(format_args!("The cluster will go on from {survivor}; `anthill up` starts it."));
    note_recovery(recovered);
    Ok(())
}
