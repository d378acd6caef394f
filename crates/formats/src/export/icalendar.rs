//! Writes reservations in iCalendar format. Each occurrence is its own event in UTC, so a reader
//! needs no time zone definitions.

use anthill_protocol::Name;
use anthill_protocol::reservation::{ReservationState, ReservationView};
use ics::properties::{Description, DtEnd, DtStart, Location, Sequence, Status, Summary, URL};
use ics::{Event, ICalendar, escape_text};
use jiff::Timestamp;

fn utc(at: Timestamp) -> String {
    at.strftime("%Y%m%dT%H%M%SZ").to_string()
}

pub fn icalendar(cluster: &Name, reservations: &[ReservationView]) -> String {
    let text = |text: String| escape_text(text.replace(char::is_control, " "));
    let mut calendar = ICalendar::new("2.0", "-//Anthill//Reservations//EN");
    calendar.push(ics::properties::Name::new("Anthill reservations"));
    for one in reservations {
        let mut event = Event::new(format!("{}@{cluster}", one.id), utc(one.changed_at));
        let nodes = one.nodes();
        let users = one.describe_users();
        event.push(DtStart::new(utc(one.from)));
        event.push(DtEnd::new(utc(one.until)));
        event.push(Sequence::new(one.sequence.to_string()));
        event.push(Summary::new(text(format!("{}: {} on {nodes}", one.holder, one.name))));
        event.push(Description::new(text(format!(
            "{} for {users}: {}",
            one.id,
            one.describe_size()
        ))));
        event.push(Location::new(text(nodes)));
        let is_cancelled = one.state == ReservationState::Released && one.changed_at <= one.from;
        event.push(if is_cancelled { Status::cancelled() } else { Status::confirmed() });
        if let Some(url) = &one.url {
            event.push(URL::new(url));
        }
        calendar.add_event(event);
    }
    calendar.to_string()
}

/// Returns the link to a feed, optionally narrowed to one user's reservations.
pub fn feed_url(link: &str, user: Option<&str>) -> String {
    let only = |user| {
        format!("{link}&{}", serde_urlencoded::to_string([("user", user)]).unwrap_or_default())
    };
    user.map_or(link.into(), only)
}
