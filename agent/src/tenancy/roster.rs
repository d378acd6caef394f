//! Who a reservation's people are on this machine. Any lookup may hang.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use nix::unistd::User;

/// How long a name that this machine does not know is taken to be unknown.
const ASK_AGAIN: Duration = Duration::from_secs(20);

#[derive(Default)]
pub(super) struct Roster {
    known: HashMap<String, u32>,
    /// With when each was asked for.
    unknown: HashMap<String, Instant>,
}

impl Roster {
    pub(super) fn uids(&mut self, names: &BTreeSet<String>) -> BTreeSet<u32> {
        self.unknown.retain(|_, asked_at| asked_at.elapsed() < ASK_AGAIN);
        for name in names {
            if self.known.contains_key(name) || self.unknown.contains_key(name) {
                continue;
            }
            match User::from_name(name) {
                Ok(Some(user)) => drop(self.known.insert(name.clone(), user.uid.as_raw())),
                _ => drop(self.unknown.insert(name.clone(), Instant::now())),
            }
        }
        names.iter().filter_map(|name| self.known.get(name).copied()).collect()
    }

    /// Those of `present` who may be behind one of the names that have no uid yet.
    pub(super) fn doubtful(
        &self,
        names: &BTreeSet<String>,
        present: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = u32> {
        let has_unknown = names.iter().any(|name| !self.known.contains_key(name));
        present.filter(move |&uid| has_unknown && name_of(uid).is_none_or(|it| names.contains(&it)))
    }
}

pub(super) fn name_of(uid: u32) -> Option<String> {
    Some(User::from_uid(uid.into()).ok()??.name)
}
