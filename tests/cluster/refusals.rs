//! Bad input gets one clear sentence, and strangers get nothing.

use std::fs;
use std::net::{TcpListener, UdpSocket};
use std::path::Path;

use anthill_protocol::RandomId;
use anthill_protocol::link::{self, Authority, Credentials, Dialer, LinkError, Protocol, Role};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Safe, Upload};
use anthill_protocol::sample::{Encoder, Frame, Sample};

use crate::harness::{Cluster, kill_dead, refused};

#[track_caller]
fn assert_refused(cluster: &Cluster, command: &str, status: i32, cause: &str) {
    let complaint = refused(cluster.output(&command.split(' ').collect::<Vec<_>>()), status);
    assert!(complaint.contains(cause), "`{command}` said: {complaint}");
}

#[test]
fn a_bad_option() {
    let cluster = Cluster::stopped();
    for (command, cause) in [
        ("jobs --al", "a similar argument exists: '--all'"),
        ("run --cpu 2 -- true", "'--cpu'"),
        ("submit --mem lots -- true", "write a size such as 512M"),
        ("submit --time soon -- true", "write a time limit"),
        ("submit --cpus 0 -- true", "--cpus"),
        ("job twelve", "is not a job id"),
        ("query load1 --from 01/02/03", "write an instant"),
        ("nodes --format xml", "table, csv, json"),
        ("run", "<COMMAND>"),
    ] {
        assert_refused(&cluster, command, 2, cause);
    }
    assert!(!cluster.path("cluster").exists());
}

#[test]
fn an_unknown_job_or_one_that_cannot_run() {
    let cluster = Cluster::start_with(&["--cpus", "4", "--mem", "1G"]);
    for command in ["job", "wait", "cancel", "logs", "report", "open", "query load1 --job"] {
        assert_refused(&cluster, &format!("{command} 99"), 1, "there is no job 99");
    }
    cluster.write("empty.sh", "\n");
    cluster.write("utf16.sh", b"\xff\xfe#\0!\0");
    for (command, cause) in [
        ("submit --cpus 5 -- true", "needs 5 CPUs, but the largest node that it may use has 4"),
        (
            "run --mem 2G -- true",
            "needs 2 GiB of memory, but the largest node that it may use has 1 GiB",
        ),
        ("submit --on node-9 -- true", "there is no node node-9"),
        ("submit --output missing/log -- true", "missing does not exist"),
        ("run --output /dev/stdout -- true", "log cannot be /dev/stdout"),
        ("submit missing.sh", "cannot read the script missing.sh"),
        ("submit empty.sh", "is empty"),
        ("submit utf16.sh", "is not UTF-8 text"),
        ("query cpu", "try cpu_used_cores"),
        ("query load1 --from -1h --to -2h", "ends before it starts"),
        ("query load1 --from -30d --interval 1s", "over 100000 points"),
        ("up --detach --nodes 3", "running with other settings"),
    ] {
        assert_refused(&cluster, command, 1, cause);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), serde_json::json!([]));
}

#[test]
fn a_port_in_use() {
    let cluster = Cluster::stopped();
    let (tcp, udp) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
    for port in [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port()) {
        assert_refused(
            &cluster,
            &format!("up --detach --port {port}"),
            1,
            &format!("port {port} is in use"),
        );
    }
    assert_eq!(cluster.processes(), [""; 0]);
}

#[test]
fn an_unreachable_cluster() {
    let cluster = Cluster::stopped();
    for command in ["status", "jobs", "job 1", "submit -- true"] {
        assert_refused(&cluster, command, 1, "no cluster is running");
    }
    cluster.ok(&["up", "--detach", "--port", "0"]);
    let (agent, collector) = (cluster.pid("nodes"), cluster.pid("collectors"));
    kill_dead(agent);
    assert_refused(&cluster, "nodes", 1, "unreachable because no agent answers");
    cluster.ok(&["up", "--detach"]);
    kill_dead(collector);
    assert_refused(&cluster, "submit -- true", 1, "unreachable because its collector has stopped");
}

/// Sends frames with the credentials in `dir`, and returns the last acknowledgement.
fn upload(cluster: &Cluster, dir: &Path, frames: &[Frame]) -> Result<Option<Safe>, LinkError> {
    let address = cluster.address().parse().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let connection =
            Dialer::new(&Credentials::load(dir)?, address)?.connect(Protocol::History).await?;
        let exchange = async {
            let (mut uploads, mut replies) = connection.open_bi().await?;
            let mut safe = None;
            for frame in frames {
                link::send_compact(&mut uploads, &Upload { frame: frame.clone(), digest: None })
                    .await?;
                safe = Some(link::receive(&mut replies, MAX_MESSAGE_BYTES).await?);
            }
            Ok(safe)
        };
        exchange.await.map_err(|error| connection.close_reason().map_or(error, LinkError::from))
    })
}

#[test]
fn a_client_with_another_authoritys_certificate_or_with_nonsense() {
    let cluster = Cluster::start();
    let mut encoder = Encoder::new(RandomId(1));
    let frames = [1, 2, 3].map(|second| encoder.encode(Sample { second, ..Sample::default() }));
    let genuine = cluster.path("cluster/node-1/tls");
    assert_eq!(upload(&cluster, &genuine, &frames).unwrap().unwrap().frames, 3);

    // It has the right names and trusts our authority, so only the collector's check can fail.
    let identity = Credentials::load(&genuine).unwrap().identity;
    let forged = cluster.path("forged");
    let other = Authority::open(&cluster.path("other"), &identity.cluster).unwrap();
    other.enrol(&forged, Role::Node, &identity.machine).unwrap();
    fs::copy(genuine.join("ca.crt"), forged.join("ca.crt")).unwrap();
    let error = upload(&cluster, &forged, &frames).unwrap_err().to_string();
    assert!(error.contains("invalid peer certificate"), "{error}");

    let error = upload(&cluster, &genuine, &frames[2..]).unwrap_err().to_string();
    assert!(error.contains("does not follow"), "{error}");
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
}
