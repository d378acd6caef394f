//! Runs one request's per-node work on a few threads.
//!
//! Each request has its own threads. In a shared pool, a long or stalled disk read would delay
//! every other query.

use std::sync::LazyLock;
use std::thread;

/// The most threads that one request uses. More would gain little, and would take CPUs from ingest.
pub(crate) const MAX_THREADS: usize = 4;
/// The fewest items for which a thread is started. Fewer would not repay the cost of starting it.
const MIN_ITEMS_PER_THREAD: usize = 8;

/// The number of CPUs. Finding it reads several of the cgroup's files, so that is done only once.
static CPUS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));

/// Applies `work` to each item in parallel, and concatenates the results in order. This blocks.
pub(crate) fn flat_map<Item: Sync, Out: Send, Error: Send>(
    items: &[Item],
    work: impl Fn(&Item) -> Result<Vec<Out>, Error> + Sync,
) -> Result<Vec<Out>, Error> {
    on_threads(items.len() / MIN_ITEMS_PER_THREAD, items, work)
}

/// Like [`flat_map`], for work so slow that a single item is worth a thread.
pub(crate) fn flat_map_slow<Item: Sync, Out: Send, Error: Send>(
    items: &[Item],
    work: impl Fn(&Item) -> Result<Vec<Out>, Error> + Sync,
) -> Result<Vec<Out>, Error> {
    on_threads(items.len(), items, work)
}

fn on_threads<Item: Sync, Out: Send, Error: Send>(
    useful_threads: usize,
    items: &[Item],
    work: impl Fn(&Item) -> Result<Vec<Out>, Error> + Sync,
) -> Result<Vec<Out>, Error> {
    let of_part = |part: &[Item]| part.iter().map(&work).collect::<Result<Vec<_>, _>>();
    let threads = useful_threads.clamp(1, MAX_THREADS).min(*CPUS);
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
    fn order_is_kept_and_any_error_fails_the_whole_call() {
        for count in [0, 1, 16, 101] {
            let items = Vec::from_iter(0..count);
            let twice = flat_map(&items, |&n| Ok::<_, ()>(vec![2 * n, 2 * n + 1]));
            assert_eq!(twice, Ok(Vec::from_iter(0..2 * count)));
        }
        let items = Vec::from_iter(0..100);
        assert_eq!(flat_map(&items, |&n| if n == 99 { Err(n) } else { Ok(vec![n]) }), Err(99));
    }
}
