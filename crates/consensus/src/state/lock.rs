//! A read-write lock whose read side is re-entrant.
//!
//! With a plain lock, a thread's second read waits for any writer that arrived meanwhile, which in
//! turn waits for the first read. Letting all readers overtake writers instead could starve the
//! writers.

use std::cell::Cell;
use std::ops::Deref;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

thread_local! {
    /// The number of read guards that this thread holds. A guard cannot move to another thread.
    static GUARDS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(super) struct ReentrantRwLock<T>(RwLock<T>);

pub struct ReadGuard<'a, Part>(MappedRwLockReadGuard<'a, Part>);

impl<T> ReentrantRwLock<T> {
    pub(super) fn read<Part>(&self, part: impl FnOnce(&T) -> &Part) -> ReadGuard<'_, Part> {
        let whole = if GUARDS.get() > 0 { self.0.read_recursive() } else { self.0.read() };
        GUARDS.set(GUARDS.get() + 1);
        ReadGuard(RwLockReadGuard::map(whole, part))
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write()
    }
}

impl<Part> Deref for ReadGuard<'_, Part> {
    type Target = Part;

    fn deref(&self) -> &Part {
        &self.0
    }
}

impl<Part> Drop for ReadGuard<'_, Part> {
    fn drop(&mut self) {
        GUARDS.set(GUARDS.get() - 1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, mpsc};
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_reader_reads_again_while_a_writer_waits() {
        let lock = Arc::new(ReentrantRwLock::<u8>::default());
        let (report, reported) = mpsc::channel();
        thread::spawn(move || {
            let first = lock.read(|all| all);
            let theirs = lock.clone();
            let writer = thread::spawn(move || *theirs.write() = 1);
            while lock.0.try_read().is_some() {
                thread::yield_now();
            }
            let second = *lock.read(|all| all);
            drop(first);
            writer.join().unwrap();
            let last = *lock.read(|all| all);
            report.send((second, last, GUARDS.get()))
        });
        assert_eq!(reported.recv_timeout(Duration::from_secs(60)), Ok((0, 1, 0)));
    }
}
