//! Runs blocking calls, such as disk I/O, off the async threads.

use std::cell::Cell;

thread_local! {
    static IN_PLACE: Cell<bool> = const { Cell::new(false) };
}

/// Makes [`run_blocking`] run its work inline on this thread. The simulation needs this, because
/// its runs are deterministic only on a single thread.
pub fn keep_on_this_thread() {
    IN_PLACE.set(true);
}

/// Runs `work` on the blocking thread pool, and propagates its panic if it has one.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    if IN_PLACE.get() {
        return work();
    }
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(done) => done,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down and will drop this task.
        Err(Err(_)) => std::future::pending().await,
    }
}
