//! Pulls, from every peer in reach, the history that we should hold and do not.
//!
//! Segments and journals only grow, so a bookmark in each peer's files keeps a round as small as
//! what is new. A bookmark holds only while the homes stay the same, and we have lost nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::{Name, RandomId};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::calls::{Call, JournalMark, Listing};
use crate::journal::Entry;
use crate::{History, HistoryError, Result};

const ROUND_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Samples,
    Journal,
}

/// A third kind of bookmark, which holds the doubts under which a round was last complete.
const COMPARED: u8 = 2;

/// The placement and the catalog's doubts, under which a bookmark was made.
type Premise = (u32, Option<RandomId>);

/// When each kind's last complete round with each peer began.
#[derive(Default)]
pub(crate) struct Rounds(Mutex<BTreeMap<(Kind, Name), (Premise, Instant)>>);

impl History {
    /// A long pull of samples does not hold up job records.
    pub(crate) async fn repair(&self) -> Infallible {
        tokio::select! {
            never = self.repair_kind(Kind::Samples) => never,
            never = self.repair_kind(Kind::Journal) => never,
        }
    }

    /// One peer at a time, so that nothing is pulled twice.
    async fn repair_kind(&self, kind: Kind) -> Infallible {
        loop {
            for peer in self.mesh.reachable() {
                let since = Instant::now();
                match self.round(kind, &peer).await {
                    Ok(premise) => {
                        self.rounds.0.lock().insert((kind, peer), (premise, since));
                    }
                    Err(HistoryError::Peer(_) | HistoryError::Full(_)) => {}
                    Err(error) => {
                        tracing::warn!(%peer, %error, "repair failed, and will be retried")
                    }
                }
            }
            let is_first = self.rounds.0.lock().is_empty() && self.mesh.has_peers();
            sleep(if is_first { ROUND_EVERY / 10 } else { ROUND_EVERY }).await;
        }
    }

    async fn premise(&self) -> Result<Premise> {
        Ok((self.mesh.settings().placement(), self.with_store(|s| s.catalog.doubts()).await?))
    }

    /// The placement, and how long ago we had all that the peers in reach had for us under it.
    pub(crate) async fn lag(&self) -> Option<(u32, Duration)> {
        let premise = self.premise().await.ok()?;
        let (peers, rounds) = (self.mesh.reachable(), self.rounds.0.lock());
        if peers.is_empty() && self.mesh.has_peers() {
            return None;
        }
        let mut lag = Duration::ZERO;
        for peer in peers {
            for kind in [Kind::Samples, Kind::Journal] {
                let (_, since) =
                    rounds.get(&(kind, peer.clone())).filter(|(p, _)| *p == premise)?;
                lag = lag.max(since.elapsed());
            }
        }
        Some((premise.0, lag))
    }

    /// The peers with which a round has been complete since we last lost anything.
    pub(crate) async fn compared_with(&self) -> Result<BTreeSet<Name>> {
        let settings = self.mesh.settings();
        self.with_store(move |store| {
            let (doubts, mut peers) = (store.catalog.doubts()?, BTreeSet::new());
            for peer in settings.collectors.keys() {
                peers.extend(
                    (store.catalog.bookmark(COMPARED, peer)? == Some(doubts)).then(|| peer.clone()),
                );
            }
            Ok(peers)
        })
        .await
    }

    async fn bookmark<T>(&self, kind: Kind, peer: &Name, premise: Premise) -> Result<Option<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let peer = peer.clone();
        let saved = self.with_store(move |store| store.catalog.bookmark(kind as u8, &peer)).await?;
        Ok(saved.filter(|(then, _): &(Premise, T)| *then == premise).map(|(_, mark)| mark))
    }

    async fn set_bookmark<T>(&self, kind: Kind, peer: &Name, mark: (Premise, T)) -> Result<()>
    where
        T: Serialize + Send + 'static,
    {
        let peer = peer.clone();
        self.with_store(move |store| store.catalog.set_bookmark(kind as u8, &peer, &mark)).await
    }

    async fn round(&self, kind: Kind, peer: &Name) -> Result<Premise> {
        let premise = self.premise().await?;
        match kind {
            Kind::Samples => {
                self.pull_samples(peer, premise).await?;
                if !self.compared_with().await?.contains(peer) {
                    let peer = peer.clone();
                    self.with_store(move |store| {
                        store.catalog.set_bookmark(COMPARED, &peer, &premise.1)
                    })
                    .await?;
                }
            }
            Kind::Journal => self.pull_journal(peer, premise).await?,
        }
        Ok(premise)
    }

    async fn pull_journal(&self, peer: &Name, premise: Premise) -> Result<()> {
        let mut mark = self.bookmark(Kind::Journal, peer, premise).await?;
        while let Some((entries, next)) =
            self.ask::<Option<(Vec<Entry>, JournalMark)>>(peer, &Call::Journal(mark)).await?
        {
            self.with_store(|store| store.journal.merge(entries)).await?;
            self.set_bookmark(Kind::Journal, peer, (premise, next)).await?;
            mark = Some(next);
        }
        Ok(())
    }

    async fn pull_samples(&self, peer: &Name, premise: Premise) -> Result<()> {
        let mut mark = self.bookmark(Kind::Samples, peer, premise).await?;
        loop {
            self.store.space.admit_samples()?;
            let Listing { extents, next, is_last } = self.ask(peer, &Call::List(mark)).await?;
            let (settings, us) = (self.mesh.settings(), self.mesh.us().clone());
            let floors = self.pull_floors();
            let wanted = self.with_store(move |store| -> Result<Vec<_>> {
                let mut wanted = Vec::new();
                for extent in extents {
                    if extent.seconds.end > floors[extent.grain as usize]
                        && settings.homes(&extent.node).contains(&&us)
                        && let Some(from) = store.samples.lacks(&extent)?
                    {
                        wanted.push((extent, from));
                    }
                }
                Ok(wanted)
            });
            let keep = |parcels: Vec<_>| {
                self.with_store(move |store| store.samples.store(&parcels).map(drop))
            };
            self.fetch(peer, &wanted.await?, keep).await?;
            if mark.replace(next) != Some(next) {
                self.set_bookmark(Kind::Samples, peer, (premise, next)).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
