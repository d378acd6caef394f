//! Spreads one request's work on many nodes over a few CPUs.

use std::thread;

/// More would gain little, and take CPUs from ingest.
const MAX_THREADS: usize = 4;
/// Less work than this many nodes' is not worth a thread.
const FEWEST_ITEMS: usize = 8;

/// All that `work` gives for each item, in their order. It blocks.
pub(crate) fn flat_map<Item: Sync, Out: Send, Error: Send>(
    items: &[Item],
    work: impl Fn(&Item) -> Result<Vec<Out>, Error> + Sync,
) -> Result<Vec<Out>, Error> {
    let of_part = |part: &[Item]| part.iter().map(&work).collect::<Result<Vec<_>, _>>();
    let threads = match items.len() / FEWEST_ITEMS {
        0 | 1 => 1,
        most => thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS).min(most),
    };
    let mut parts = items.chunks(items.len().div_ceil(threads).max(1));
    let own = parts.next().unwrap_or_default();
    thread::scope(|scope| {
        let others: Vec<_> = parts.map(|part| scope.spawn(|| of_part(part))).collect();
        let mut all = of_part(own)?;
        for other in others {
            all.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(all.into_iter().flatten().collect())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_kept_and_any_failure_is_the_wholes() {
        for count in [0, 1, 16, 101] {
            let items = Vec::from_iter(0..count);
            let twice = flat_map(&items, |&n| Ok::<_, ()>(vec![2 * n, 2 * n + 1]));
            assert_eq!(twice, Ok(Vec::from_iter(0..2 * count)));
        }
        let items = Vec::from_iter(0..100);
        assert_eq!(flat_map(&items, |&n| if n == 99 { Err(n) } else { Ok(vec![n]) }), Err(99));
    }
}
