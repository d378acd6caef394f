//! A tokio runtime for quinn whose timers avoid needless wake-ups.
//!
//! When a tokio timer is postponed, the thread still wakes at the old deadline to reschedule it.
//! Every acknowledgement postpones an agent's timer, so these would be half of its connection's
//! wake-ups.

use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use quinn::{AsyncTimer, AsyncUdpSocket, TokioRuntime};
use tokio::time::{Sleep, sleep_until};

#[derive(Debug)]
pub(super) struct Runtime;

#[derive(Debug)]
struct Timer(Pin<Box<Sleep>>);

impl AsyncTimer for Timer {
    fn reset(mut self: Pin<&mut Self>, at: Instant) {
        self.0.set(sleep_until(at.into()));
    }

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        Future::poll(self.0.as_mut(), context)
    }
}

impl quinn::Runtime for Runtime {
    fn new_timer(&self, at: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(Timer(Box::pin(sleep_until(at.into()))))
    }

    fn spawn(&self, future: Pin<Box<dyn Future<Output = ()> + Send>>) {
        TokioRuntime.spawn(future);
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }

    fn now(&self) -> Instant {
        TokioRuntime.now()
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::time::Duration;

    use parking_lot::Mutex;
    use quinn::Runtime as _;

    use super::*;

    #[test]
    fn a_postponed_timer_wakes_its_thread_only_at_the_new_deadline() {
        static WAKEUPS: Mutex<Vec<Instant>> = Mutex::new(Vec::new());
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.on_thread_unpark(|| WAKEUPS.lock().push(Runtime.now()));
        builder.enable_time().start_paused(true).build().unwrap().block_on(async {
            let [early, late] = [20, 50].map(|ms| Runtime.now() + Duration::from_millis(ms));
            let mut timer = Runtime.new_timer(early);
            assert!(
                poll_fn(|context| Poll::Ready(timer.as_mut().poll(context))).await.is_pending()
            );
            timer.as_mut().reset(late);
            poll_fn(|context| timer.as_mut().poll(context)).await;
            assert!(WAKEUPS.lock().iter().find(|&&at| at >= early) >= Some(&late));
        });
    }
}
