//! Keeps calls that wait for a disk off the async threads.

use std::cell::Cell;

thread_local! {
    static IN_PLACE: Cell<bool> = const { Cell::new(false) };
}

/// For the simulation, whose runs repeat only if one thread does everything.
pub fn keep_on_this_thread() {
    IN_PLACE.set(true);
}

pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if IN_PLACE.get() {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is stopping, and will drop us.
        Err(Err(_)) => std::future::pending().await,
    }
}
