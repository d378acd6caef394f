//! A whole cluster in one file: a line that names the format, then checksummed records.

use std::io::{self, Read};
use std::path::Path;

use anthill_collector::{Piece, Store};
use anthill_protocol::link::Authority;
use anthill_protocol::{Address, Name, RandomId, User, codec, disk};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;

use crate::state::{Declared, State};
use crate::{Bridge, BridgeError, Caller, folder};

const FIRST_LINE: &[u8] = b"Anthill backup 1\n";

#[derive(Serialize, Deserialize)]
enum Record {
    /// First.
    Cluster(Authority, Box<State>),
    History(Piece),
    /// Last, with what it may lack.
    End(Option<String>),
    Failed(String),
}

async fn write(out: &mut (impl AsyncWrite + Unpin), record: Record) -> io::Result<()> {
    let mut bytes = Vec::new();
    disk::put_record(&mut bytes, &codec::encode(&record));
    out.write_all(&bytes).await
}

impl Bridge {
    /// Writes a backup, for a `user` who could read this collector's keys anyway. It needs no
    /// quorum, since the moment when that is lost is a good one for a backup.
    pub async fn back_up(&self, user: User, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let caller = Caller { machine: Some(self.us().clone()), ..Caller::reader(user) };
        let action = caller.action(RandomId::generate(), "took a backup".into());
        if let Err(error) =
            self.history.record(Vec::new(), vec![action]).await.and(self.publish().await)
        {
            tracing::warn!(%error, "cannot log a backup");
        }
        self.decisions.refresh().await;
        let mut state = self.decisions.state().clone();
        state.settings = (*self.settings()).clone();
        let (settings, reachable) = (self.settings(), self.mesh().reachable());
        let silent = settings
            .collectors
            .keys()
            .filter(|name| *name != self.us() && !reachable.contains(*name));
        let silent: Vec<&Name> = silent.collect();
        let stale = self
            .decisions
            .lack_of_quorum()
            .map(|why| format!("the queue may be out of date, because {why}"));
        let partial = settings.nodes.keys().find_map(|node| self.history.caveat(&silent, node));
        let caveat =
            stale.into_iter().chain(partial).reduce(|one, other| format!("{one}; and {other}"));
        out.write_all(FIRST_LINE).await?;
        write(out, Record::Cluster(self.authority.clone(), state.into())).await?;

        let (sender, mut pieces) = mpsc::channel(1);
        let copy = async {
            while let Some(piece) = pieces.recv().await {
                write(out, Record::History(piece)).await.inspect_err(|_| pieces.close())?;
            }
            io::Result::Ok(())
        };
        let (exported, copied) = tokio::join!(self.history.export(sender), copy);
        copied?;
        write(
            out,
            exported
                .map_or_else(|error| Record::Failed(error.to_string()), |()| Record::End(caveat)),
        )
        .await
    }
}

/// A backup that is being read.
pub struct Backup<R> {
    source: R,
    authority: Authority,
    state: State,
}

fn unreadable(error: io::Error) -> BridgeError {
    BridgeError::Backup(match error.kind() {
        io::ErrorKind::UnexpectedEof => "the backup is cut short".into(),
        io::ErrorKind::InvalidData => format!("the backup is damaged: {error}"),
        _ => error.to_string(),
    })
}

fn read(source: &mut impl Read) -> Result<Record, BridgeError> {
    let record = disk::read_record(source).map_err(unreadable)?;
    codec::decode(&record)
        .map_err(|error| unreadable(io::Error::new(io::ErrorKind::InvalidData, error)))
}

impl<R: Read> Backup<R> {
    pub fn open(mut source: R) -> Result<Self, BridgeError> {
        let mut line = Vec::new();
        source.by_ref().take(FIRST_LINE.len() as u64).read_to_end(&mut line).map_err(unreadable)?;
        match (line == FIRST_LINE).then(|| read(&mut source)).transpose()? {
            Some(Record::Cluster(authority, state)) => {
                Ok(Self { source, authority, state: *state })
            }
            _ => Err(BridgeError::Backup("that is not a backup that this release can read".into())),
        }
    }

    pub fn authority(&self) -> &Authority {
        &self.authority
    }

    /// If it is of a local cluster, that cluster's machines.
    pub fn declared(&self) -> Option<&Declared> {
        self.state.declared.as_ref()
    }

    /// Where the collector of that name was.
    pub fn place_of(&self, collector: &Name) -> Option<(Address, String)> {
        let collector = self.state.settings.collectors.get(collector)?.clone();
        Some((collector.address, collector.url))
    }

    pub fn addresses(&self) -> impl Iterator<Item = &Address> {
        self.state.settings.collectors.values().map(|collector| &collector.address)
    }

    /// One of its collectors that is still running, if any can be reached.
    pub async fn running_collector(&self) -> Result<Option<Name>, BridgeError> {
        folder::find_running(&self.authority, &self.state.settings, None).await
    }

    /// Reads to the end, and returns what it may lack.
    pub fn drain(
        &mut self,
        mut take: impl FnMut(Piece) -> Result<(), BridgeError>,
    ) -> Result<Option<String>, BridgeError> {
        loop {
            match read(&mut self.source)? {
                Record::History(piece) => take(piece)?,
                Record::End(caveat) => return Ok(caveat),
                Record::Failed(why) => {
                    return Err(BridgeError::Backup(format!("the backup failed: {why}")));
                }
                Record::Cluster(..) => {
                    return Err(BridgeError::Backup("the backup is damaged".into()));
                }
            }
        }
    }

    /// Makes the empty `dir` the cluster's only collector. Returns how many jobs are unfinished.
    pub fn restore(
        mut self,
        dir: &Path,
        name: &Name,
        reachable_at: (Address, String),
    ) -> Result<usize, BridgeError> {
        let store = Store::open(&folder::data(dir))?;
        self.drain(|piece| Ok(store.import(piece)?))?;
        folder::begin_epoch(&mut self.state, &store)?;
        store.close()?;
        let unfinished = self.state.scheduler.unfinished_jobs();
        folder::found_on(dir, &self.authority, self.state, name, reachable_at)?;
        Ok(unfinished)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The record is changed before its checksum is made, which would refuse nearly all.
    #[test]
    fn a_fuzzed_backup_is_opened_or_refused() {
        let authority = Authority::generate("c".parse().unwrap()).unwrap();
        let seed = codec::encode(&Record::Cluster(authority, Box::default()));
        crate::mutation::fuzz(&[seed], |record| {
            let mut file = FIRST_LINE.to_vec();
            disk::put_record(&mut file, record);
            Backup::open(&file[..]).is_ok()
        });
    }
}
