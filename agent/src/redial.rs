//! Keeps a connection to the collector, whatever happens to it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use anthill_protocol::link::{Dialer, LinkError, Protocol};
use quinn::Connection;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Runs `session` on one connection after another. Pauses are jittered, so that a cluster's
/// agents do not all return at once.
pub(crate) async fn forever<Session>(
    dialer: &Dialer,
    protocol: Protocol,
    session: impl Fn(Connection) -> Session,
) where
    Session: Future<Output = Result<Infallible, LinkError>>,
{
    let mut pause = FIRST_PAUSE;
    let mut last_complaint = String::new();
    loop {
        let error = match dialer.connect(protocol).await {
            Ok(connection) => {
                let since = Instant::now();
                let Err(error) = session(connection.clone()).await;
                if since.elapsed() > LONGEST_PAUSE {
                    (pause, last_complaint) = (FIRST_PAUSE, String::new());
                }
                let cause = connection.close_reason().map_or(error, LinkError::from);
                connection.close(0_u32.into(), b"reconnecting");
                cause
            }
            Err(error) => error,
        };
        if error.to_string() != last_complaint {
            last_complaint = error.to_string();
            tracing::warn!(?protocol, %error, "no link to the collector");
        }
        tokio::time::sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
        pause = (2 * pause).min(LONGEST_PAUSE);
    }
}
