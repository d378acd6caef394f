//! Reactions over seconds that are given to them, with nothing carried out.

use std::collections::BTreeMap;

use anthill_protocol::RandomId;
use anthill_protocol::alert::{Alert, Installed};

use super::World;
use super::book::Book;
use super::watcher::Watcher;

pub struct Rehearsal {
    watcher: Watcher,
    book: Book,
    alerts: BTreeMap<RandomId, Alert>,
}

impl Rehearsal {
    /// `source` has passed [`super::Reaction::check`].
    pub fn new(name: &str, source: &str) -> Self {
        let (mut watcher, book, alerts): (Watcher, _, _) = Default::default();
        let script = Installed { source: source.into(), is_dry_run: true, is_on_agents: false };
        watcher.install(&[(name.into(), script)].into());
        Self { watcher, book, alerts }
    }

    /// Returns how many alerts there have been. A second that does not count only fills windows.
    pub fn step(&mut self, world: &World, counts: bool) -> usize {
        match counts {
            true => self.watcher.watch(world, &mut self.book, true),
            false => self.watcher.follow(world),
        }
        self.alerts
            .extend(self.book.take_changed(world.at).into_iter().map(|alert| (alert.spell, alert)));
        self.alerts.len()
    }

    /// Oldest first.
    pub fn alerts(self) -> Vec<Alert> {
        let mut alerts: Vec<Alert> = self.alerts.into_values().collect();
        alerts.sort_by_cached_key(|alert| (alert.since, alert.id()));
        alerts
    }
}
