//! Takes connections, of which nobody can hold many, or any for long without asking something.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::Write;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::Listener;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_io_timeout::TimeoutWriter;

use crate::Https;
use crate::plain_http::Unencrypted;

const MAX_CONNECTIONS: usize = 4096;
/// A proxy or a login node speaks for many people.
const MAX_FROM_AN_ADDRESS: usize = 1024;
const MAX_HEAD_BYTES: usize = 128 << 10;
/// HTTPS and plain HTTP share a port. No HTTP request begins with this byte, and all TLS does.
const TLS_HANDSHAKE_RECORD: u8 = 22;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
/// For a request's head, counted from the answer before. Prometheus scrapes once a minute by default.
const IDLE_DEADLINE: Duration = Duration::from_secs(75);
/// A connection that takes no byte of its answer for this long is closed, which frees the answer.
const WRITE_DEADLINE: Duration = Duration::from_secs(30);

pub(crate) async fn serve(
    mut listener: TcpListener,
    mut https: Https,
    proxy_addresses: &[IpAddr],
    router: Router,
) -> Infallible {
    let (all, mut by_address) =
        (Arc::new(Semaphore::new(MAX_CONNECTIONS)), HashMap::<IpAddr, Arc<Semaphore>>::new());
    let unencrypted_router = router.clone().layer(Extension(Unencrypted));
    loop {
        let (stream, address) = Listener::accept(&mut listener).await;
        let peer = address.ip().to_canonical();
        let may_use_plain_http = peer.is_loopback() || proxy_addresses.contains(&peer);
        if by_address.len() > 2 * MAX_CONNECTIONS {
            by_address.retain(|_, seats| seats.available_permits() < MAX_FROM_AN_ADDRESS);
        }
        let own = by_address
            .entry(address.ip())
            .or_insert_with(|| Semaphore::new(MAX_FROM_AN_ADDRESS).into());
        let seats @ [Ok(_), Ok(_)] = [&all, own].map(|seats| seats.clone().try_acquire_owned())
        else {
            // Over TLS, saying why would take the very connection that we refuse.
            if may_use_plain_http && let Ok(mut stream) = stream.into_std() {
                let _ = stream.write_all(refusal().as_bytes());
            }
            continue;
        };
        let _ = stream.set_nodelay(true);
        let tls = https.acceptor(Timestamp::now());
        let tls_router = router.clone();
        let plain_router = if may_use_plain_http { &router } else { &unencrypted_router }.clone();
        tokio::spawn(async move {
            let mut first_byte = [0];
            // A proxy may open a connection long before it has a request to send.
            let deadline = if may_use_plain_http { IDLE_DEADLINE } else { HANDSHAKE_DEADLINE };
            let Ok(Ok(1)) = timeout(deadline, stream.peek(&mut first_byte)).await else { return };
            if first_byte != [TLS_HANDSHAKE_RECORD] {
                talk(stream, plain_router).await;
            } else if let Ok(Ok(stream)) = timeout(HANDSHAKE_DEADLINE, tls.accept(stream)).await {
                talk(stream, tls_router).await;
            }
            drop(seats);
        });
    }
}

fn refusal() -> String {
    let why = format!(
        "a collector takes {MAX_CONNECTIONS} connections, and {MAX_FROM_AN_ADDRESS} from one address"
    );
    let body = serde_json::json!({"error": why}).to_string();
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Type: application/json";
    format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

async fn talk(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_DEADLINE));
    let stream = std::pin::pin!(stream);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_DEADLINE).max_buf_size(MAX_HEAD_BYTES);
    // How a caller leaves is no concern of ours.
    let _ = http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)).await;
}

#[cfg(test)]
mod tests {
    use axum::routing::get;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_is_served_and_one_that_stops_is_dropped() {
        let (ours, mut theirs) = tokio::io::duplex(1024);
        let router = Router::new().route("/", get(async || vec![0; 1 << 20]));
        let pause = WRITE_DEADLINE - Duration::from_secs(1);
        let since = Instant::now();
        let read_slowly = async {
            theirs.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
            for _ in 0..3 {
                sleep(pause).await;
                theirs.read_exact(&mut [0; 1024]).await.unwrap();
            }
        };
        let (served, ()) = tokio::join!(timeout(100 * pause, talk(ours, router)), read_slowly);
        assert!(served.is_ok());
        assert_eq!(since.elapsed().as_secs(), (3 * pause + WRITE_DEADLINE).as_secs());
    }
}
