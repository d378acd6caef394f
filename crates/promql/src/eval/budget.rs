//! Holds a query to its limits of samples and memory.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::error::Error;

/// What one query may use. Its time is limited by [`crate::Source::is_cancelled`].
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The most samples that the source and subqueries may supply, in all.
    pub samples: u64,
    /// The most memory that intermediate results and the answer may hold at once.
    pub memory_bytes: usize,
}

pub(super) struct Budget {
    limits: Limits,
    samples: AtomicU64,
    memory_bytes: AtomicUsize,
}

impl Budget {
    pub(super) fn new(limits: Limits) -> Self {
        Self { limits, samples: AtomicU64::new(0), memory_bytes: AtomicUsize::new(0) }
    }

    pub(super) fn count_samples(&self, count: usize) -> Result<(), Error> {
        let count = count as u64;
        if self.samples.fetch_add(count, Relaxed) + count <= self.limits.samples {
            return Ok(());
        }
        Err(Error::Execution(format!(
            "query processing would load too many samples: the limit is {}; select fewer series \
             or a shorter range",
            self.limits.samples
        )))
    }

    pub(super) fn empty_reservation(&self) -> Reservation<'_> {
        Reservation { budget: self, bytes: AtomicUsize::new(0) }
    }

    pub(super) fn reserve(&self, bytes: usize) -> Result<Reservation<'_>, Error> {
        let reservation = self.empty_reservation();
        reservation.grow(bytes).map(|()| reservation)
    }
}

/// Memory that counts against the limit until this is dropped.
pub(super) struct Reservation<'a> {
    budget: &'a Budget,
    bytes: AtomicUsize,
}

impl Reservation<'_> {
    pub(super) fn grow(&self, bytes: usize) -> Result<(), Error> {
        let limit = self.budget.limits.memory_bytes;
        let add = |held: usize| held.checked_add(bytes).filter(|&held| held <= limit);
        if self.budget.memory_bytes.try_update(Relaxed, Relaxed, add).is_err() {
            return Err(Error::Execution(format!(
                "query processing would use too much memory: the limit is {} MiB; select fewer \
                 series, aggregate them, or use a longer step",
                limit >> 20
            )));
        }
        self.bytes.fetch_add(bytes, Relaxed);
        Ok(())
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.budget.memory_bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}
