//! Memory for large requests that are on their way in. No one sender can take more than a quarter.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A request of this size never waits.
const SMALL_BYTES: usize = 64 << 10;

pub struct Room {
    largest: usize,
    all: Semaphore,
    shares: Mutex<BTreeMap<String, Arc<Semaphore>>>,
}

impl Room {
    pub const fn for_requests_of(largest: usize) -> Self {
        Self {
            largest,
            all: Semaphore::const_new(4 * largest),
            shares: Mutex::new(BTreeMap::new()),
        }
    }

    pub fn largest(&self) -> usize {
        self.largest
    }

    /// Waits for room, which is held until the result is dropped. One that is too large takes none,
    /// since it will not be read.
    pub async fn take(&self, sender: &str, bytes: usize) -> Option<impl Send + use<'_>> {
        let bytes = (SMALL_BYTES < bytes && bytes <= self.largest).then_some(bytes as u32)?;
        let new = || Arc::new(Semaphore::new(self.largest));
        let share = self.shares.lock().entry(sender.into()).or_insert_with(new).clone();
        let own = share.acquire_many_owned(bytes).await.ok()?;
        Some((own, self.all.acquire_many(bytes).await.ok()?))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_sender_that_stalls_keeps_only_its_own_large_requests_waiting() {
        let room = Room::for_requests_of(1 << 20);
        let stalled = room.take("a", 1 << 20).now_or_never().unwrap();
        let mut more: Vec<_> = (0..9).map(|_| Box::pin(room.take("a", 1 << 20))).collect();
        assert!(more.iter_mut().all(|one| one.now_or_never().is_none()));
        assert!(room.take("a", SMALL_BYTES).now_or_never().is_some());
        assert!(room.take("b", 1 << 20).now_or_never().is_some());
        drop(stalled);
        assert!((&mut more[0]).now_or_never().is_some());
    }
}
