//! Limits the memory used by large incoming requests. One sender can use at most a quarter of the
//! budget.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Semaphore;

/// A request up to this size never waits.
const SMALL_BYTES: usize = 64 << 10;

pub struct MemoryBudget {
    max_request_bytes: usize,
    total: Semaphore,
    per_sender: Mutex<BTreeMap<String, Arc<Semaphore>>>,
}

impl MemoryBudget {
    pub const fn new(max_request_bytes: usize) -> Self {
        Self {
            max_request_bytes,
            total: Semaphore::const_new(4 * max_request_bytes),
            per_sender: Mutex::new(BTreeMap::new()),
        }
    }

    pub fn max_request_bytes(&self) -> usize {
        self.max_request_bytes
    }

    /// Waits until `bytes` are available, and holds them until the result is dropped. An oversized
    /// request reserves nothing, because it will not be read.
    pub async fn reserve(&self, sender: &str, bytes: usize) -> Option<impl Send + use<'_>> {
        let bytes =
            (SMALL_BYTES < bytes && bytes <= self.max_request_bytes).then_some(bytes as u32)?;
        let new = || Arc::new(Semaphore::new(self.max_request_bytes));
        let share = self.per_sender.lock().entry(sender.into()).or_insert_with(new).clone();
        let own = share.acquire_many_owned(bytes).await.ok()?;
        Some((own, self.total.acquire_many(bytes).await.ok()?))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_stalled_sender_blocks_only_its_own_large_requests() {
        let budget = MemoryBudget::new(1 << 20);
        let stalled = budget.reserve("a", 1 << 20).now_or_never().unwrap();
        let mut more: Vec<_> = (0..9).map(|_| Box::pin(budget.reserve("a", 1 << 20))).collect();
        assert!(more.iter_mut().all(|one| one.now_or_never().is_none()));
        assert!(budget.reserve("a", SMALL_BYTES).now_or_never().is_some());
        assert!(budget.reserve("b", 1 << 20).now_or_never().is_some());
        drop(stalled);
        assert!((&mut more[0]).now_or_never().is_some());
    }
}
