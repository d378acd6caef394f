//! Runs blocking calls, such as disk I/O, off the async threads.

use std::cell::Cell;

thread_local! {
    static IN_PLACE: Cell<bool> = const { Cell::new(false) };
}

/// Makes [`run_blocking`] run its work inline on this thread. Only the simulation calls this,
/// because its runs are repeatable only on a single thread.
///
/// tokio has no substitute. `spawn_blocking` uses another thread in every kind of runtime, and a
/// paused clock does not stop other tasks from racing with that thread. Nor can the runtime's
/// flavor identify the simulation, since the `anthill` binary also has a current-thread runtime.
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
