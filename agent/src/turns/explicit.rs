//! Slices of time that go round the rows. They follow from the time alone, so nodes that agree on
//! that need not talk.

use std::time::Duration;

use anthill_protocol::rota::TimeSharing;

/// The places among `rows` by whose turn it is, and how long that holds. It is nobody's in the last
/// part of each slice, which is for local work. An empty row's slice goes to the others in turn.
pub(super) fn order(terms: &TimeSharing, rows: &[u32], now: Duration) -> (Vec<usize>, Duration) {
    let (slice, count) = (u64::from(terms.slice_ms) * 1000, u64::from(terms.jobs_per_cpu));
    let (number, past) = (now.as_micros() as u64 / slice, now.as_micros() as u64 % slice);
    let for_jobs = slice * u64::from(100 - terms.local_percent) / 100;
    if past >= for_jobs {
        return (Vec::new(), Duration::from_micros(slice - past));
    }
    let (round, mut order) = (number / count, Vec::from_iter(0..rows.len()));
    order.sort_by_key(|&place| {
        let row = u64::from(rows[place]);
        let place = if round.is_multiple_of(2) { row } else { count - row };
        (row != number % count, (place + round / 2) % count)
    });
    (order, Duration::from_micros(for_jobs - past))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_share_the_time_evenly_and_leave_the_local_part() {
        let terms = TimeSharing { jobs_per_cpu: 3, local_percent: 20, ..TimeSharing::default() };
        let (mut now, mut had) = (Duration::ZERO, [0; 3]);
        while now.as_secs() < 18 {
            let (order, lasts) = order(&terms, &[0, 1], now);
            had[order.first().copied().unwrap_or(2)] += lasts.as_millis();
            now += lasts;
        }
        assert_eq!(had, [7200, 7200, 3600]);
    }
}
