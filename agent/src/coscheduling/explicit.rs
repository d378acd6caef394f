//! Explicit coscheduling: time slices rotate through the rows of the time-sharing matrix. The
//! schedule depends only on the time, so nodes whose clocks agree need not communicate.

use std::time::Duration;

use anthill_protocol::job::time_sharing::TimeSharing;

/// Returns the indices into `rows` in order of priority, and how long that order holds.
///
/// The order is empty in the last part of each slice, which is kept for local work. The slice of an
/// empty row goes to the other rows in rotation.
pub(super) fn order(terms: &TimeSharing, rows: &[u32], now: Duration) -> (Vec<usize>, Duration) {
    let slice = u64::from(terms.slice_ms) * 1000;
    let count = u64::from(terms.jobs_per_cpu);
    let number = now.as_micros() as u64 / slice;
    let past = now.as_micros() as u64 % slice;
    let for_jobs = slice * u64::from(100 - terms.local_percent) / 100;
    if past >= for_jobs {
        return (Vec::new(), Duration::from_micros(slice - past));
    }
    let round = number / count;
    let mut order = Vec::from_iter(0..rows.len());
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
        let mut now = Duration::ZERO;
        let mut had = [0; 3];
        while now.as_secs() < 18 {
            let (order, lasts) = order(&terms, &[0, 1], now);
            had[order.first().copied().unwrap_or(2)] += lasts.as_millis();
            now += lasts;
        }
        assert_eq!(had, [7200, 7200, 3600]);
    }
}
