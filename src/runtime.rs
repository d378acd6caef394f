//! Runs async code from `main`, and waits for the signals that stop a process.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

/// Runs a future to completion on a new single-threaded runtime.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // Do not wait for blocking tasks: one that hangs, on a dead file server for example, must not
    // prevent the exit.
    runtime.shutdown_background();
    result
}

/// Completes on SIGTERM or Ctrl-C.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
