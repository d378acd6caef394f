//! A lock that a thread which is reading may read again.
//!
//! With a plain one, a second read waits for any writer that has come meanwhile, which waits for
//! the first. Letting every reader go ahead of writers could keep those out for good.

use std::cell::Cell;
use std::ops::Deref;

use parking_lot::{MappedRwLockReadGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

thread_local! {
    /// A guard cannot leave its thread.
    static GUARDS: Cell<usize> = const { Cell::new(0) };
}

#[derive(Default)]
pub(super) struct Lock<T>(RwLock<T>);

pub(crate) struct Guard<'a, Part>(MappedRwLockReadGuard<'a, Part>);

impl<T> Lock<T> {
    pub(super) fn read<Part>(&self, part: impl FnOnce(&T) -> &Part) -> Guard<'_, Part> {
        let whole = if GUARDS.get() > 0 { self.0.read_recursive() } else { self.0.read() };
        GUARDS.set(GUARDS.get() + 1);
        Guard(RwLockReadGuard::map(whole, part))
    }

    pub(super) fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write()
    }
}

impl<Part> Deref for Guard<'_, Part> {
    type Target = Part;

    fn deref(&self) -> &Part {
        &self.0
    }
}

impl<Part> Drop for Guard<'_, Part> {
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
        let (lock, (report, reported)) = (Arc::new(Lock::<u8>::default()), mpsc::channel());
        thread::spawn(move || {
            let (first, theirs) = (lock.read(|all| all), lock.clone());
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
