//! Limits the number of events in a job's record.
//!
//! Elapsed time, usage and profiles are derived from the suspend and resume events, so those have a
//! separate limit and other events cannot displace them.

use anthill_protocol::job::attempt_profile::TimelineEvent;
use anthill_protocol::job::{RESUMED, SUSPENDED};

/// The most completed suspensions kept. One in progress does not count.
const MAX_SUSPENSIONS: usize = 200;
const MAX_OTHER_EVENTS: usize = 32;

/// Enforces the limits after an event is added, by dropping the shortest suspension or the oldest
/// other event.
pub(crate) fn trim(events: &mut Vec<TimelineEvent>) {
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
