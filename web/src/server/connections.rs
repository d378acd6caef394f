//! Accepts connections, and limits how many a client may hold and how long they may sit idle.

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

use super::https::Https;
use super::plain_http::Unencrypted;

const MAX_CONNECTIONS: usize = 4096;
/// The most connections from one address. The limit is high because a proxy or a login node serves
/// many users.
const MAX_CONNECTIONS_PER_ADDRESS: usize = 1024;
const MAX_HEAD_BYTES: usize = 128 << 10;
/// The first byte of every TLS connection, and of no HTTP request. It lets HTTPS and plain HTTP
/// share a port.
const TLS_HANDSHAKE_RECORD: u8 = 22;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// The time allowed for a request's head, counted from the previous response. It exceeds
/// Prometheus's default scrape interval of a minute.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a connection may accept no byte of its response. The connection is then closed, which
/// frees the response's memory.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn serve(
    mut listener: TcpListener,
    mut https: Https,
    proxy_addresses: &[IpAddr],
    router: Router,
) -> Infallible {
    let all = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut by_address = HashMap::<IpAddr, Arc<Semaphore>>::new();
    let unencrypted_router = router.clone().layer(Extension(Unencrypted));
    loop {
        let (stream, address) = Listener::accept(&mut listener).await;
        let peer = address.ip().to_canonical();
        let may_use_plain_http = peer.is_loopback() || proxy_addresses.contains(&peer);
        if by_address.len() > 2 * MAX_CONNECTIONS {
            by_address
                .retain(|_, permits| permits.available_permits() < MAX_CONNECTIONS_PER_ADDRESS);
        }
        let own = by_address
            .entry(address.ip())
            .or_insert_with(|| Semaphore::new(MAX_CONNECTIONS_PER_ADDRESS).into());
        let permits @ [Ok(_), Ok(_)] =
            [&all, own].map(|permits| permits.clone().try_acquire_owned())
        else {
            // Say why the connection is refused, but only over plain HTTP. A TLS handshake would
            // need a connection slot, and none is free.
            if may_use_plain_http && let Ok(mut stream) = stream.into_std() {
                let _ = stream.write_all(overloaded_response().as_bytes());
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
            let deadline = if may_use_plain_http { IDLE_TIMEOUT } else { HANDSHAKE_TIMEOUT };
            let Ok(Ok(1)) = timeout(deadline, stream.peek(&mut first_byte)).await else { return };
            if first_byte != [TLS_HANDSHAKE_RECORD] {
                serve_connection(stream, plain_router).await;
            } else if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await {
                serve_connection(stream, tls_router).await;
            }
            drop(permits);
        });
    }
}

fn overloaded_response() -> String {
    let why = format!(
        "a collector accepts at most {MAX_CONNECTIONS} connections, and \
         {MAX_CONNECTIONS_PER_ADDRESS} from one address"
    );
    let body = serde_json::json!({"error": why}).to_string();
    let head =
        "HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Type: application/json";
    format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

async fn serve_connection(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(WRITE_TIMEOUT));
    let stream = std::pin::pin!(stream);
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
    // An error here only means that the client went away or misbehaved.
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
        let pause = WRITE_TIMEOUT - Duration::from_secs(1);
        let since = Instant::now();
        let read_slowly = async {
            theirs.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
            for _ in 0..3 {
                sleep(pause).await;
                theirs.read_exact(&mut [0; 1024]).await.unwrap();
            }
        };
        let (served, ()) =
            tokio::join!(timeout(100 * pause, serve_connection(ours, router)), read_slowly);
        assert!(served.is_ok());
        assert_eq!(since.elapsed().as_secs(), (3 * pause + WRITE_TIMEOUT).as_secs());
    }
}
