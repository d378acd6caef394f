//! A fake agent, which speaks the agents' protocol with whatever credentials it is given.

use std::path::Path;

use anthill_protocol::rpc::message::{
    Ack, ClientRequest, MAX_ANSWER_BYTES, RelayedRequest, StreamHeader, Upload,
};
use anthill_protocol::rpc::request::{Answer, Request};
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_protocol::{Address, RandomId, User};
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, current_user_name};
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, AckStream, Endpoint, UploadStream};
use anthill_transport::tls::credentials::Credentials;
use quinn::Connection;

pub(crate) fn credentials_in(dir: &Path) -> Credentials {
    Credentials::load(dir).unwrap().unwrap()
}

/// Encodes a baseline, and then one sample for each of `seconds`.
pub(crate) fn frames(seconds: std::ops::Range<i64>, values: &[(SeriesKey, i64)]) -> Vec<Frame> {
    let mut encoder = Encoder::new(RandomId::generate());
    let sample = |second| Sample { second, clock_ms: 1000 * second, values: values.into() };
    (seconds.start - 1..seconds.end).map(|second| encoder.encode(sample(second))).collect()
}

/// Runs `talk` on a connection to the collector that answers for `cluster`.
pub(crate) fn call<T>(
    cluster: &Cluster,
    credentials: Credentials,
    talk: impl AsyncFnOnce(&Connection) -> Result<T, LinkError>,
) -> Result<T, String> {
    let address: Address = cluster.address().parse().unwrap();
    let call = async {
        let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap())?;
        let (connection, _) = endpoint.connect(&address).await?;
        talk(&connection).await.map_err(|error| error.with_close_reason(&connection))
    };
    tokio::runtime::Runtime::new().unwrap().block_on(call).map_err(|error| error.to_string())
}

pub(crate) fn own_user() -> User {
    User { name: current_user_name(), uid: nix::unistd::geteuid().as_raw() }
}

/// Sends a request to a collector through `n1`, which claims that it comes from `user`.
pub(crate) fn ask(
    site: &EnrolledCluster,
    collector: &str,
    user: User,
    request: Request,
    token: Option<String>,
) -> Answer {
    let relayed = RelayedRequest { user, asked: ClientRequest { request, collector: None, token } };
    let opening = StreamHeader::Request(relayed.into());
    call(&site.on(collector), credentials_in(&site.dir("n1")), async |connection| {
        link::exchange(connection, &opening, MAX_ANSWER_BYTES).await
    })
    .unwrap()
}

/// Uploads frames, and returns once the collector acknowledges the last one as safe.
pub(crate) fn upload(
    cluster: &Cluster,
    credentials: Credentials,
    frames: &[Frame],
) -> Result<(), String> {
    call(cluster, credentials, async |connection| {
        let (mut uploads, acks) = connection.open_bi().await?;
        link::send(&mut uploads, &StreamHeader::Samples).await?;
        let mut uploads = UploadStream::new(uploads);
        let mut acks = AckStream::new(acks);
        for frame in frames {
            uploads.send(Upload { frame: frame.clone(), digest: None }).await?;
        }
        let last = frames.last().unwrap();
        loop {
            let Ok(Ack { safe, .. }) = acks.receive().await else {
                return Err(connection.closed().await.into());
            };
            if safe.iter().any(|safe| (safe.chunk, safe.frames) == (last.chunk, last.index + 1)) {
                return Ok(());
            }
        }
    })
}
