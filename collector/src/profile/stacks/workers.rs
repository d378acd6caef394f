//! Limits how much blocking work on stacks runs at once.

use std::sync::Arc;

use anthill_transport::blocking::run_blocking;
use tokio::sync::Semaphore;

pub(super) struct Workers(Arc<Semaphore>);

impl Workers {
    pub(super) fn new(count: usize) -> Self {
        Self(Semaphore::new(count).into())
    }

    /// Runs `work` off the async threads, once a worker is free. The work itself holds the permit,
    /// since it goes on even if its request is cancelled.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.0.clone().acquire_owned().await;
        run_blocking(move || {
            let _permit = permit;
            work()
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[tokio::test]
    async fn a_cancelled_request_keeps_its_worker_until_the_work_ends() {
        let workers = Workers::new(1);
        let (finish, finished) = mpsc::channel::<()>();
        tokio::select! {
            biased;
            _ = workers.run(move || finished.recv()) => panic!("the work has not been told to end"),
            () = std::future::ready(()) => {}
        }
        assert_eq!(workers.0.available_permits(), 0);
        drop(finish);
        assert_eq!(workers.run(|| 7).await, 7);
    }
}
