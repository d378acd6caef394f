//! Knows which code is at each address of a process, as libraries come and go.

mod jitdump;
mod mapping;
mod maps;
mod perf_map;

use std::ops::Range;
use std::time::{Duration, Instant};

pub(crate) use mapping::Code;
use mapping::Mapping;
use maps::Listing;
pub(crate) use perf_map::{JitNames, PerfMap};

use crate::files::containing;
use crate::modules::{FileMapping, Modules, Process};

/// How many times in quick succession the list of mappings may be reread, as is needed when a
/// program imports its libraries.
const REREAD_BURST: u32 = 32;
/// The time between rereads once the burst is used up. [`REREAD_PERIOD_PER_BYTE`] is added for each
/// byte of the list.
const REREAD_PERIOD: Duration = Duration::from_millis(50);
const REREAD_PERIOD_PER_BYTE: Duration = Duration::from_micros(2);

/// How sure the caller is that there is code at an address, and so whether to look for new mappings.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Confidence {
    Executing,
    ReturnAddress,
    Guess,
}

pub(crate) struct AddressSpace {
    /// The executable mappings, sorted by address.
    mappings: Vec<Mapping>,
    /// The number of times that the mappings have been read.
    pub(crate) generation: u64,
    reread_period: Duration,
    /// The state of the rate limit. Each reread moves this time one `reread_period` later, and is
    /// refused if that would put it more than a burst of periods in the future.
    paid_until: Instant,
}

impl AddressSpace {
    pub(crate) fn read(pid: i32, now: Instant) -> Option<Self> {
        let mut space = Self {
            mappings: Vec::new(),
            generation: 0,
            reread_period: REREAD_PERIOD,
            paid_until: now,
        };
        space.update(Listing::read(pid)?, now);
        Some(space)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = (&Range<u64>, &FileMapping)> {
        self.mappings.iter().filter_map(|it| Some((&it.addresses, it.file.as_ref()?)))
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        containing(&self.mappings, address, |mapping| &mapping.addresses)
    }

    /// A quick test for the words of a stack, most of which are not addresses of code.
    pub(crate) fn may_be_code(&self, address: u64) -> bool {
        self.mappings
            .first()
            .is_some_and(|first| (first.addresses.start..1 << 56).contains(&address))
            && self.index_of(address).is_some()
    }

    pub(crate) fn code_at(
        &mut self,
        address: u64,
        confidence: Confidence,
        process: Process,
        modules: &mut Modules,
        now: Instant,
    ) -> Option<Code> {
        let index = self.index_of(address);
        let known = index.and_then(|index| self.mappings[index].confirmed(process, modules, now));
        if known.is_some() {
            return known;
        }
        // If the address is in a known mapping that could not be confirmed, the listing may be out
        // of date. That is worth a reread even if the address was only a guess.
        let confidence = if index.is_some() { Confidence::Executing } else { confidence };
        if !self.may_reread(confidence, now) {
            return None;
        }
        if let Some(listing) = Listing::read(process.pid) {
            self.update(listing, now);
        }
        let index = self.index_of(address)?;
        self.mappings[index].identify(process, modules, now)
    }

    /// Makes the mapping at `address` find its module again, because that module's file has gone.
    pub(crate) fn forget_module(&mut self, address: u64) {
        if let Some(index) = self.index_of(address) {
            self.mappings[index].code = None;
        }
    }

    fn may_reread(&mut self, confidence: Confidence, now: Instant) -> bool {
        // A failed unwinding gives wrong return addresses, so return addresses may use only half of
        // the burst.
        let burst = match confidence {
            Confidence::Executing => REREAD_BURST,
            Confidence::ReturnAddress => REREAD_BURST / 2,
            Confidence::Guess => return false,
        };
        let paid_until = self.paid_until.max(now) + self.reread_period;
        let is_allowed = paid_until <= now + self.reread_period * burst;
        if is_allowed {
            self.paid_until = paid_until;
        }
        is_allowed
    }

    fn update(&mut self, listing: Listing, now: Instant) {
        let new =
            listing.code.into_iter().map(|(addresses, file)| Mapping::new(addresses, file, now));
        let mut new: Vec<Mapping> = new.collect();
        // Keep the old mappings if the executable is gone from the list. The process has then
        // called `exec`, and the list no longer describes the program that was sampled.
        let executable = self.mappings.iter().find(|it| it.is_executable());
        let is_executable_file = |it: &Mapping| executable.is_some_and(|old| old.has_same_file(it));
        if executable.is_some() && !new.iter().any(is_executable_file) {
            return;
        }
        let mut unmapped = Vec::new();
        for old in std::mem::take(&mut self.mappings) {
            let index = new.partition_point(|it| it.addresses.end <= old.addresses.start);
            match new.get_mut(index).filter(|it| it.addresses.start < old.addresses.end) {
                Some(same) if same.addresses == old.addresses && same.has_same_file(&old) => {
                    same.code = old.code;
                    same.fingerprint = old.fingerprint;
                    same.checked_at = old.checked_at;
                }
                None if !old.is_unmapped => unmapped.push(Mapping { is_unmapped: true, ..old }),
                _ => {}
            }
        }
        new.extend(unmapped);
        new.sort_by_key(|mapping| mapping.addresses.start);
        self.mappings = new;
        self.generation += 1;
        self.reread_period = REREAD_PERIOD + REREAD_PERIOD_PER_BYTE * listing.bytes as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_are_reread_32_times_in_a_row_and_then_at_a_steady_rate() {
        let start = Instant::now();
        let mut space = AddressSpace::read(std::process::id() as i32, start).unwrap();
        let period = space.reread_period;
        let mut allowed =
            |confidence, now| (0..100).filter(|_| space.may_reread(confidence, now)).count();
        assert_eq!(allowed(Confidence::Guess, start), 0);
        assert_eq!(allowed(Confidence::ReturnAddress, start), 16);
        assert_eq!(allowed(Confidence::Executing, start), 16);
        assert_eq!(allowed(Confidence::Executing, start + period / 2), 0);
        assert_eq!(allowed(Confidence::Executing, start + period), 1);
    }
}
