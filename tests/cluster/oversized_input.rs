//! Checks that input beyond a limit is rejected with a clear error. The daemons and commands run
//! with less memory than reading the whole input would need.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use anthill_agent::connection::local_socket;
use anthill_protocol::rpc::request::Answer;
use anthill_protocol::telemetry::metric;
use anthill_test_support::harness::{Cluster, eventually, now, refused, succeeded, text};
use anthill_transport::link::{self, SocketType};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::fake_agent::{call, credentials_in, frames, upload};

const MEMORY_CAP: &str = "ulimit -d 1048576";

fn memory_capped_cluster() -> Cluster {
    let cluster = Cluster::stopped();
    succeeded(
        cluster.shell(&format!("{MEMORY_CAP}; $ANTHILL up --detach --port 0")).output().unwrap(),
    );
    cluster
}

#[track_caller]
fn assert_says(answer: &str, cause: &str) {
    assert!(answer.contains(cause), "{answer:.500}");
}

fn assert_serves(cluster: &Cluster) {
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
    assert_says(&cluster.get("/api/v1/status"), "\"quorum\":true");
}

/// Sends the body for as long as the server reads it, and returns the response.
fn post(cluster: &Cluster, (path, header): (&str, &str), body: impl Read) -> String {
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    let head = format!(
        "POST {path} HTTP/1.1\r\nConnection: close\r\n{}\r\n{header}\r\n\r\n",
        cluster.bearer()
    );
    let _ = io::copy(&mut head.as_bytes().chain(body), &mut stream);
    let mut answer = Vec::new();
    let _ = stream.read_to_end(&mut answer);
    text(&answer)
}

#[test]
fn oversized_scripts_arrays_host_lists_traces_and_queries_are_rejected() {
    let cluster = memory_capped_cluster();
    for (command, status, cause) in [
        ("yes | $ANTHILL submit -", 1, "over the limit of 4 MiB"),
        ("$ANTHILL submit --name $(printf %257s | tr ' ' a) -- true", 1, "limit of 256 B"),
        ("$ANTHILL submit --tasks 1000001 -- true", 1, "1,000,000 tasks"),
        ("$ANTHILL submit --after $(seq -s: 10001) -- true", 1, "at most 10,000 other jobs"),
        ("$ANTHILL submit --output $(printf %4097s | tr ' ' a) -- true", 1, "limit of 4 KiB"),
        (
            "$ANTHILL reserve --at 'tomorrow 12:00' --for 1h --repeat daily --times 401",
            1,
            "400 times",
        ),
        ("$ANTHILL reserve --at +4000d --for 1h", 1, "over ten years ahead"),
        ("$ANTHILL submit --prefer-nodes 'n[1-99999]' -- true", 1, "limit of 256 KiB"),
        ("$ANTHILL submit --array 0-999999 -- true", 2, "up to 100,000 indexes"),
        ("$ANTHILL submit --on 'n[1-9999][1-9999]' -- true", 2, "--on"),
        ("yes | tr -d '\\n' | $ANTHILL simulate -", 1, "line 1 is over 65536 bytes"),
        ("$ANTHILL query load1 --from -10y --interval 1s", 1, "over 100000 points"),
    ] {
        let command = command.replace("yes |", "yes 2>/dev/null |");
        assert_says(
            &refused(cluster.shell(&format!("{MEMORY_CAP}; {command}")).output().unwrap(), status),
            cause,
        );
    }
    let crowded = format!("{MEMORY_CAP}; $ANTHILL run -- $ANTHILL run --overlap --tasks 4097 true");
    assert_says(&text(&cluster.shell(&crowded).output().unwrap().stderr), "at most 4096 tasks");
    let import = "mkdir job; truncate -s 2G job/meta.json; $ANTHILL import clustercockpit job";
    let import = cluster.shell(&format!("{MEMORY_CAP}; {import}")).output().unwrap();
    assert_says(&text(&import.stderr), "meta.json is over 1 GiB");
    cluster.write("large.sh", format!("true\n{}", "#\n".repeat((2 << 20) - 3)));
    assert_eq!(cluster.finished(&cluster.run("submit large.sh"))["state"], "completed");
}

#[test]
#[ignore = "is slow without optimisation"]
fn a_trace_with_too_many_lines_is_rejected() {
    let command = format!("{MEMORY_CAP}; yes ';' 2>/dev/null | $ANTHILL simulate -");
    assert_says(&refused(Cluster::stopped().shell(&command).output().unwrap(), 1), "20000000");
}

#[test]
fn the_points_of_a_query_are_limited() {
    let cluster = memory_capped_cluster();
    let second = now() as i64 - 60;
    let values = Vec::from_iter((0..60).map(|n| (metric::LOAD_1.labelled("n", n), 1)));
    let node = credentials_in(&cluster.path("cluster/node-1"));
    upload(&cluster, node, &frames(second..second + 1, &values)).unwrap();
    cluster.refuses("query load1 --from -27h --interval 1s", 1, "over 5000000 points");
    assert_serves(&cluster);
}

#[test]
fn oversized_environments_and_uploads_are_rejected() {
    let cluster = memory_capped_cluster();
    let job =
        json!({"command": ["true"], "folder": "/", "environment": {"A": "a".repeat(2 << 20)}})
            .to_string();
    let answer =
        post(&cluster, ("/api/v1/jobs", &format!("Content-Length: {}", job.len())), job.as_bytes());
    assert_says(&answer, "environment is over the limit of 2 MiB");
    let long_header = format!("X-Long: {}", "a".repeat(512 << 10));
    assert_says(&post(&cluster, ("/api/v1/jobs", &long_header), io::empty()), " 431 ");
    for (path, cause) in [
        ("/api/v1/jobs", "over the limit of 64 MiB"),
        ("/api/v1/scheduler", "over the limit of 8 MiB"),
    ] {
        assert_says(&post(&cluster, (path, "Content-Length: 1000000000000"), io::empty()), cause);
        let endless = || {
            post(
                &cluster,
                (path, "Transfer-Encoding: chunked"),
                b"FFFFFFFFFF\r\n".chain(io::repeat(b' ')),
            )
        };
        thread::scope(|scope| {
            (0..20).for_each(|_| drop(scope.spawn(|| assert_says(&endless(), cause))))
        });
    }
    assert_serves(&cluster);
}

#[test]
fn oversized_frames_and_too_many_series_are_rejected() {
    let cluster = memory_capped_cluster();
    let values: Vec<_> =
        (0..60_001).map(|cpu| (metric::CORE_USED.labelled("cpu", cpu), 1)).collect();
    let wide = frames(100..100, &values);
    // The frame is built by hand, since no agent's encoder makes one this long.
    let mut long = json!(frames(100..100, &[])[0]);
    long["body"] = json!(" ".repeat(5 << 20));
    let long = vec![serde_json::from_value(long).unwrap()];
    for (frames, cause) in
        [(wide, "over the limit of 60000 series"), (long, "over the limit of 4194304")]
    {
        let node = credentials_in(&cluster.path("cluster/node-1"));
        assert_says(&upload(&cluster, node, &frames).unwrap_err(), cause);
    }
    assert_serves(&cluster);
}

#[test]
fn oversized_requests_from_a_node_or_the_local_socket_are_rejected() {
    let cluster = memory_capped_cluster();
    let length = u32::MAX.to_be_bytes();
    let node = credentials_in(&cluster.path("cluster/node-1"));
    let remote = call(&cluster, node, async |connection| {
        let (mut send, mut receive) = connection.open_bi().await?;
        send.write_all(&length).await.unwrap();
        link::receive::<Answer>(&mut receive, 1 << 20).await
    });
    let local = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut stream = local_socket::connect(&cluster.path("cluster/collector-1")).await.unwrap();
        stream.write_all(&length).await.unwrap();
        link::receive::<Answer>(&mut stream, 1 << 20).await
    });
    for answer in [remote.unwrap(), local.unwrap()] {
        assert_says(&answer.err().unwrap().to_string(), "over the limit of 16777216");
    }
    assert_serves(&cluster);
}

#[test]
fn one_users_concurrent_requests_are_limited() {
    let cluster = memory_capped_cluster();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let dir = cluster.path("cluster/node-1");
        let mut held = Vec::new();
        let refusal = loop {
            match local_socket::connect(&dir).await {
                Ok(stream) if held.len() < 200 => held.push(stream),
                other => break other.unwrap_err(),
            }
        };
        assert_says(&refusal.to_string(), "128 requests in progress");
        assert!(held.len() > 120, "{}", held.len());
    });
    assert_serves(&cluster);
}

#[test]
fn a_full_queue_rejects_submissions() {
    let cluster = memory_capped_cluster();
    for _ in 0..2 {
        cluster.run("submit --hold --array 1-100000 -- true");
    }
    let refusal = refused(cluster.shell("$ANTHILL submit -- true").output().unwrap(), 1);
    assert_says(&refusal, "the queue is full; it holds 200000 jobs");
}

#[test]
fn http_connections_are_limited() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let cluster = memory_capped_cluster();
    let address: SocketAddr = cluster.address().parse().unwrap();
    let connect = |host| {
        let socket = link::bound_socket(([127, 0, 0, host], 0).into(), SocketType::STREAM).unwrap();
        socket.set_nonblocking(false).and_then(|()| socket.connect(&address.into())).unwrap();
        TcpStream::from(socket)
    };
    let mut held = Vec::from_iter([2; 1024].map(connect));
    assert_says(&io::read_to_string(connect(2)).unwrap(), "1024 from one address");
    held.extend([[3, 4, 5]; 1024].into_iter().flatten().map(connect));
    assert_says(&io::read_to_string(connect(6)).unwrap(), "at most 4096 connections");
    drop(held);
    eventually("there is room again", || {
        post(&cluster, ("/healthz", "Content-Length: 0"), io::empty()).contains(" 405 ")
    });
    assert_serves(&cluster);
}

#[test]
#[ignore = "needs a core to itself, to ask faster than the limit"]
fn http_requests_are_rate_limited() {
    let cluster = memory_capped_cluster();
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    let request = format!("GET /api/v1/none HTTP/1.1\r\n{}\r\n\r\n", cluster.bearer());
    let answers = BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok);
    thread::spawn(move || {
        (0..100_000)
            .try_for_each(|_| stream.write_all(request.as_bytes()))
            .and_then(|()| stream.shutdown(std::net::Shutdown::Write))
    });
    let mut answers = answers.filter(|line| line.contains("error"));
    assert!(answers.position(|line| line.contains("500 requests a second")) >= Some(5000));
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
}
