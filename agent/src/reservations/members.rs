//! Resolves a reservation's user names to uids on this machine. Any lookup may hang.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anthill_protocol::reservation::active::ActiveReservation;
use nix::unistd::User;

/// How long a name that could not be resolved is left before it is looked up again.
const RETRY_INTERVAL: Duration = Duration::from_secs(20);

/// A name that has no uid on this machine so far.
struct Unresolved {
    asked_at: Instant,
    /// Whether the lookup failed, as opposed to answering that there is no such user.
    has_failed: bool,
}

#[derive(Default)]
pub(super) struct MemberResolver {
    known: HashMap<String, u32>,
    unresolved: HashMap<String, Unresolved>,
}

impl MemberResolver {
    /// The uids of a reservation's users. Most come with the reservation, so they are known even
    /// while the user directory is down.
    pub(super) fn uids_in(&mut self, reservation: &ActiveReservation) -> BTreeSet<u32> {
        self.uids(&reservation.users);
        let mut uids = self.uids_of(&reservation.users, &reservation.uids, name_of);
        // Add the holder's uid if it cannot be checked against a name on this machine. A collector
        // of the first release sends no other uids.
        let holder = &reservation.launch.user;
        if !self.known.contains_key(&holder.name) && name_of(holder.uid).is_none() {
            uids.insert(holder.uid);
        }
        uids
    }

    /// Resolves `names` to uids. The uid that a name had at booking is preferred, so that someone
    /// who is later given the name does not become a member. A booked uid that now belongs to
    /// another name is left out.
    fn uids_of(
        &self,
        names: &BTreeSet<String>,
        booked: &BTreeMap<String, u32>,
        name_of: impl Fn(u32) -> Option<String>,
    ) -> BTreeSet<u32> {
        let uid_of = |name: &String| {
            let resolved = self.known.get(name).copied();
            let Some(&uid) = booked.get(name) else { return resolved };
            let is_same = resolved == Some(uid) || name_of(uid).is_none_or(|now| now == *name);
            is_same.then_some(uid)
        };
        names.iter().filter_map(uid_of).collect()
    }

    fn uids(&mut self, names: &BTreeSet<String>) -> BTreeSet<u32> {
        let uid_of = |name: &str| Ok(User::from_name(name)?.map(|user| user.uid.as_raw()));
        self.resolve(names, uid_of, Instant::now())
    }

    fn resolve(
        &mut self,
        names: &BTreeSet<String>,
        uid_of: impl Fn(&str) -> nix::Result<Option<u32>>,
        now: Instant,
    ) -> BTreeSet<u32> {
        self.unresolved.retain(|_, one| now - one.asked_at < RETRY_INTERVAL);
        for name in names {
            if self.known.contains_key(name) || self.unresolved.contains_key(name) {
                continue;
            }
            let answer = uid_of(name);
            if let Ok(Some(uid)) = answer {
                self.known.insert(name.clone(), uid);
            } else {
                let unresolved = Unresolved { asked_at: now, has_failed: answer.is_err() };
                self.unresolved.insert(name.clone(), unresolved);
            }
        }
        names.iter().filter_map(|name| self.known.get(name).copied()).collect()
    }

    /// The uids in `present` that belong, or may belong, to one of the names that are not resolved
    /// yet.
    pub(super) fn possible_members(
        &self,
        names: &BTreeSet<String>,
        present: impl Iterator<Item = u32>,
    ) -> impl Iterator<Item = u32> {
        let has_unresolved = names.iter().any(|name| !self.known.contains_key(name));
        present.filter(move |&uid| has_unresolved && self.may_be_among(names, look_up_name(uid)))
    }

    /// Whether a uid may belong to one of `names`, given the result of looking up the uid's name.
    /// The answer is no for a uid that has no name. The answer is yes if neither the uid nor the
    /// names can be looked up, so that an outage of the user directory does not get a member's
    /// processes stopped.
    fn may_be_among(&self, names: &BTreeSet<String>, name: nix::Result<Option<String>>) -> bool {
        match name {
            Ok(name) => name.is_some_and(|name| names.contains(&name)),
            Err(_) => {
                names.iter().any(|name| self.unresolved.get(name).is_some_and(|it| it.has_failed))
            }
        }
    }
}

fn look_up_name(uid: u32) -> nix::Result<Option<String>> {
    Ok(User::from_uid(uid.into())?.map(|user| user.name))
}

pub(super) fn name_of(uid: u32) -> Option<String> {
    look_up_name(uid).ok()?
}

#[cfg(test)]
mod tests {
    use nix::errno::Errno::EIO;

    use super::*;

    #[test]
    fn an_unknown_name_does_not_admit_nameless_uids() {
        let names = BTreeSet::from(["no-such-user-anywhere".to_owned()]);
        let mut resolver = MemberResolver::default();
        assert_eq!(resolver.uids(&names), BTreeSet::new());
        assert_eq!(resolver.possible_members(&names, [0, 3_999_999_999].into_iter()).count(), 0);
    }

    #[test]
    fn a_member_must_have_both_the_name_and_the_uid_that_were_booked() {
        let names = BTreeSet::from(["guest".to_owned()]);
        let booked = BTreeMap::from([("guest".to_owned(), 7)]);
        let mut resolver = MemberResolver::default();
        resolver.resolve(&names, |_| Ok(Some(8)), Instant::now());
        assert_eq!(resolver.uids_of(&names, &booked, |_| None), [7].into());
        assert_eq!(resolver.uids_of(&names, &booked, |_| Some("other".into())), [].into());
        assert_eq!(resolver.uids_of(&names, &BTreeMap::new(), |_| None), [8].into());
    }

    #[test]
    fn only_failed_lookups_are_uncertain_and_names_are_retried_after_20_seconds() {
        let names = BTreeSet::from(["guest".to_owned()]);
        let mut resolver = MemberResolver::default();
        let start = Instant::now();
        resolver.resolve(&names, |_| Ok(None), start);
        assert!(!resolver.may_be_among(&names, Err(EIO)));
        assert!(resolver.may_be_among(&names, Ok(Some("guest".into()))));

        let just_before = start + RETRY_INTERVAL - Duration::from_millis(1);
        assert_eq!(resolver.resolve(&names, |_| Ok(Some(7)), just_before), BTreeSet::new());
        resolver.resolve(&names, |_| Err(EIO), start + RETRY_INTERVAL);
        assert!(resolver.may_be_among(&names, Err(EIO)));
        assert!(!resolver.may_be_among(&names, Ok(None)));
        assert_eq!(
            resolver.resolve(&names, |_| Ok(Some(7)), start + 2 * RETRY_INTERVAL),
            [7].into()
        );
    }
}
