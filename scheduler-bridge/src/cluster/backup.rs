//! Writes and restores backups. A backup holds a whole cluster in one file: a line that names the
//! format, then checksummed records.

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use anthill_collector::{BackupPiece, QueryEngine, Records, Replicas, Store};
use anthill_consensus::raft::Consensus;
use anthill_consensus::state::{ReplicatedState, StaticMembership};
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::{Address, Name, RandomId, User};
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::authority::Authority;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use super::data_dir;
use crate::auth::caller::Caller;
use crate::auth::keyring::Keyring;
use crate::control::publish::Publisher;
use crate::error::BridgeError;

const FIRST_LINE: &[u8] = b"Anthill backup 2\n";
/// The first line of release 0.1's backups, which differ only in having fewer kinds of history.
const FIRST_LINE_OF_FORMAT_1: &[u8] = b"Anthill backup 1\n";

#[derive(Serialize, Deserialize)]
enum BackupRecord {
    /// The first record: the certificate authority and the replicated state.
    Cluster(Authority, Box<ReplicatedState>),
    History(BackupPiece),
    /// The last record, with a warning if the backup may be incomplete.
    End(Option<String>),
    Failed(String),
}

async fn write(out: &mut (impl AsyncWrite + Unpin), record: BackupRecord) -> io::Result<()> {
    let mut bytes = Vec::new();
    disk::put_record(&mut bytes, &codec::encode(&record));
    out.write_all(&bytes).await
}

/// Writes backups of the running cluster.
pub(crate) struct BackupWriter {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) history: Arc<Records>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) query_engine: Arc<QueryEngine>,
    pub(crate) publisher: Arc<Publisher>,
}

impl BackupWriter {
    /// Writes a backup for `user`, who must be able to read this collector's keys anyway. It needs
    /// no quorum, because losing the quorum is a good time to take a backup.
    pub(crate) async fn back_up(
        &self,
        user: User,
        out: &mut (impl AsyncWrite + Unpin),
    ) -> io::Result<()> {
        let caller = Caller { machine: Some(self.mesh.own_name().clone()), ..Caller::reader(user) };
        let action = caller.admin_action(RandomId::generate(), "took a backup".into());
        if let Err(error) =
            self.history.record(Vec::new(), vec![action]).await.and(self.publisher.publish().await)
        {
            tracing::warn!(%error, "cannot log a backup");
        }
        self.consensus.refresh().await;
        // The authority is read first, so that it is never newer than the settings.
        let authority = self.keyring.held();
        let mut state = self.consensus.state().clone();
        state.settings = (*self.mesh.settings()).clone();
        let settings = self.mesh.settings();
        let reachable = self.mesh.reachable();
        let silent = settings
            .collectors
            .keys()
            .filter(|name| *name != self.mesh.own_name() && !reachable.contains(*name));
        let silent: Vec<&Name> = silent.collect();
        let stale = self
            .consensus
            .quorum_error()
            .map(|why| format!("the queue may be out of date, because {why}"));
        let partial = settings
            .nodes
            .keys()
            .find_map(|node| self.query_engine.incomplete_reason(&silent, node));
        let rotation = state.settings.keys.rotation.as_ref();
        let old_keys = rotation.filter(|it| it.authority != authority.certificate()).map(|_| {
            "the backup lacks the cluster's new keys, which had not reached this collector".into()
        });
        let caveats = stale.into_iter().chain(partial).chain(old_keys);
        let caveat = caveats.reduce(|one, other| format!("{one}; and {other}"));
        out.write_all(FIRST_LINE).await?;
        write(out, BackupRecord::Cluster((*authority).clone(), state.into())).await?;

        let (sender, mut pieces) = mpsc::channel(1);
        let copy = async {
            while let Some(piece) = pieces.recv().await {
                write(out, BackupRecord::History(piece)).await.inspect_err(|_| pieces.close())?;
            }
            io::Result::Ok(())
        };
        let (exported, copied) = tokio::join!(self.replicas.export(sender), copy);
        copied?;
        write(
            out,
            exported.map_or_else(
                |error| BackupRecord::Failed(error.to_string()),
                |()| BackupRecord::End(caveat),
            ),
        )
        .await
    }
}

/// A backup that is being read.
pub struct Backup<R> {
    source: R,
    authority: Authority,
    state: ReplicatedState,
}

fn unreadable(error: io::Error) -> BridgeError {
    BridgeError::Backup(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the backup is truncated".into(),
        io::ErrorKind::InvalidData => format!("the backup is damaged: {error}"),
        _ => error.to_string(),
    })
}

fn read(source: &mut impl Read) -> Result<BackupRecord, BridgeError> {
    let record = disk::read_record(source).map_err(unreadable)?;
    codec::decode(&record)
        .map_err(|error| unreadable(io::Error::new(io::ErrorKind::InvalidData, error)))
}

impl<R: Read> Backup<R> {
    pub fn open(mut source: R) -> Result<Self, BridgeError> {
        let mut line = Vec::new();
        source.by_ref().take(FIRST_LINE.len() as u64).read_to_end(&mut line).map_err(unreadable)?;
        let is_known = line == FIRST_LINE || line == FIRST_LINE_OF_FORMAT_1;
        match is_known.then(|| read(&mut source)).transpose()? {
            Some(BackupRecord::Cluster(authority, state)) => {
                Ok(Self { source, authority, state: *state })
            }
            _ => Err(BridgeError::Backup("that is not a backup that this release can read".into())),
        }
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// Returns the cluster's machines, if this is a backup of a local cluster.
    pub fn static_membership(&self) -> Option<&StaticMembership> {
        self.state.static_membership.as_ref()
    }

    /// Returns the address and URL that the named collector had.
    pub fn address_of(&self, collector: &Name) -> Option<(Address, String)> {
        let collector = self.state.settings.collectors.get(collector)?.clone();
        Some((collector.address, collector.url))
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.state.settings.collectors.values().map(|collector| &collector.address)
    }

    /// Returns a collector of the backed-up cluster that is still running, if one can be reached.
    pub async fn running_collector(&self) -> Result<Option<Name>, BridgeError> {
        data_dir::find_running(&self.authority, &self.state.settings, None).await
    }

    /// Passes each piece of history to `take`, and returns the backup's warning if it may be
    /// incomplete.
    pub fn read_history(
        &mut self,
        mut take: impl FnMut(BackupPiece) -> Result<(), BridgeError>,
    ) -> Result<Option<String>, BridgeError> {
        loop {
            match read(&mut self.source)? {
                BackupRecord::History(piece) => take(piece)?,
                BackupRecord::End(caveat) => return Ok(caveat),
                BackupRecord::Failed(why) => {
                    return Err(BridgeError::Backup(format!("the backup failed: {why}")));
                }
                BackupRecord::Cluster(..) => {
                    return Err(BridgeError::Backup("the backup is damaged".into()));
                }
            }
        }
    }

    /// Restores into the empty `dir`, as the cluster's only collector. Returns the number of
    /// unfinished jobs.
    pub fn restore(
        mut self,
        dir: &Path,
        name: &Name,
        reachable_at: (Address, String),
    ) -> Result<usize, BridgeError> {
        let store = Store::open(&data_dir::data_path(dir))?;
        self.read_history(|piece| Ok(store.import(piece)?))?;
        data_dir::begin_epoch(&mut self.state, &store)?;
        store.close()?;
        store.restore_watermark()?;
        let unfinished = self.state.scheduler.unfinished_jobs();
        data_dir::bootstrap_with_state(dir, &self.authority, self.state, name, reachable_at)?;
        Ok(unfinished)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The record is mutated before its checksum is computed, since the checksum would otherwise
    /// reject nearly every input.
    #[test]
    fn a_fuzzed_backup_is_opened_or_refused() {
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let seed = codec::encode(&BackupRecord::Cluster(authority, Box::default()));
        anthill_fuzz::fuzz(&[seed], |record| {
            let mut file = FIRST_LINE.to_vec();
            disk::put_record(&mut file, record);
            Backup::open(&file[..]).is_ok()
        });
    }
}
