//! Runs the reactions, on an agent or a collector, and sees their actions through.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::alert::{Action, Alert, DeedOutcome, Intervention, Reactions};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::request::Refusal;
use anthill_protocol::{Name, RandomId};
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use super::World;
use super::book::{Book, DeedId, Tried};
use super::delivery::Delivery;
use super::watcher::Watcher;
use crate::Local;

/// How far into each second of the wall clock its samples have arrived, as a rule.
const LAG_MS: i64 = 300;

/// Where reactions run.
pub trait Post: Send + Sync + 'static {
    /// The node, if this is its agent.
    fn agent(&self) -> Option<Name>;

    fn local(&self) -> &Local;

    /// Those that run here.
    fn reactions(&self) -> Reactions;

    /// Called when there is nothing to watch or to do. Completes when there may be.
    fn rest(&self) -> impl Future<Output = ()> + Send;

    /// Whether it is for us to act. Asked once a second, except while resting.
    fn is_in_charge(&self) -> bool;

    /// The first time, the open alerts. Later, those that others have changed.
    fn news(&self) -> impl Future<Output = Vec<Alert>> + Send;

    fn look(&self, metrics: BTreeSet<String>, second: i64) -> impl Future<Output = World> + Send;

    /// Stores alerts that have changed, as far as it can.
    fn keep(&self, alerts: Vec<Alert>) -> impl Future<Output = ()> + Send;

    fn intervene(&self, order: Intervention) -> impl Future<Output = Result<(), Refusal>> + Send;

    /// A link for a notification, and for the e-mail at a job's end, its body.
    fn enclosures(
        &self,
        alert: &Alert,
    ) -> impl Future<Output = (Option<String>, Option<String>)> + Send;
}

async fn attempt(post: Arc<impl Post>, alert: Alert, place: usize) -> (DeedId, Tried) {
    let id = (alert.spell, place);
    let tried = match alert.deeds[place].action.clone() {
        Action::Queue(measure) => {
            let Alert { plugin, subject, jobs, spell, .. } = alert;
            let request = RandomId(spell.0.wrapping_add(place as u64));
            match post.intervene(Intervention { request, plugin, subject, measure, jobs }).await {
                Ok(()) => (DeedOutcome::Done, None),
                Err(Refusal::NotNow(_) | Refusal::Unavailable(_)) => {
                    (DeedOutcome::Waiting, Some("the queue has no quorum in reach".into()))
                }
                Err(Refusal::Forbidden(why)) => (DeedOutcome::Failed, Some(why)),
                Err(needless) => (DeedOutcome::Skipped, Some(needless.to_string())),
            }
        }
        _ => {
            let mut delivery = Delivery::of(&alert, place);
            (delivery.link, delivery.letter) = post.enclosures(&alert).await;
            off_thread(move || delivery.carry_out(post.local())).await
        }
    };
    (id, tried)
}

fn next_round() -> Instant {
    let past = (Timestamp::now().as_millisecond() - LAG_MS).rem_euclid(1000) as u64;
    // A timer may be a little early.
    Instant::now() + Duration::from_millis(if past > 900 { 2000 - past } else { 1000 - past })
}

pub async fn react(post: Arc<impl Post>) -> Infallible {
    let (mut watcher, mut book) = (Watcher::default(), Book::default());
    watcher.agent = post.agent();
    let (mut attempts, mut acts) = (JoinSet::new(), false);
    let mut next = next_round();
    // Half a second before a round, so that one that is a little late counts in its own second.
    let origin = next - Duration::from_millis(500);
    loop {
        tokio::select! {
            () = sleep_until(next) => {
                let reactions = post.reactions();
                acts = post.is_in_charge();
                post.news().await.into_iter().for_each(|alert| book.learn(alert));
                watcher.install(&reactions.scripts);
                if reactions.scripts.is_empty() && book.is_empty() {
                    post.rest().await;
                } else {
                    let world = post.look(watcher.metrics(), origin.elapsed().as_secs() as i64).await;
                    (watcher, book) = off_thread(move || {
                        watcher.watch(&world, &mut book, acts);
                        (watcher, book)
                    })
                    .await;
                }
                next = next_round();
            }
            Some(Ok(first)) = attempts.join_next() => {
                let more = std::iter::from_fn(|| attempts.try_join_next()?.ok());
                [first].into_iter().chain(more).for_each(|(id, tried)| book.settle(id, tried, Timestamp::now()));
            }
        }
        // Asked afresh, since a silence may have come while the round or an action ran.
        let due = if acts { book.due(&post.reactions(), Timestamp::now()) } else { Vec::new() };
        // Stored first, so that whoever takes over finishes what we began.
        let changed = book.take_changed(Timestamp::now());
        if !changed.is_empty() {
            post.keep(changed).await;
        }
        due.into_iter()
            .for_each(|(alert, place)| _ = attempts.spawn(attempt(post.clone(), alert, place)));
    }
}
