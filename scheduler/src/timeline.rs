//! Bounds the events in a job's record.
//!
//! Elapsed time, usage and profiles are derived from the events that suspend and resume a job, so
//! those have a bound of their own, and other events cannot displace them.

use anthill_protocol::dossier::Moment;
use anthill_protocol::job::{RESUMED, SUSPENDED};

/// Counts only those that have ended.
const MAX_SUSPENSIONS: usize = 200;
const MAX_OTHER_EVENTS: usize = 32;

/// Called after each new event. Forgets the shortest suspension, or the oldest of the other events.
pub(crate) fn trim(events: &mut Vec<Moment>) {
    let mut others = Vec::new();
    let mut suspensions = Vec::new();
    let mut start = None;
    for (index, event) in events.iter().enumerate() {
        match &*event.label {
            SUSPENDED => start = Some(index),
            RESUMED => suspensions.extend(start.take().map(|start| (start, index))),
            _ => others.push(index),
        }
    }
    let length = |&(start, end): &(usize, usize)| events[end].at.duration_since(events[start].at);
    if others.len() > MAX_OTHER_EVENTS {
        events.remove(others[0]);
    } else if suspensions.len() > MAX_SUSPENSIONS
        && let Some((start, end)) = suspensions.into_iter().min_by_key(length)
    {
        events.remove(end);
        events.remove(start);
    }
}
