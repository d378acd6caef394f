//! Frameworks that use Mesos's scheduler API.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::mpsc;

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, succeeded, text};
use anthill_test_support::namespaces::Network;
use serde_json::{Value, json};

fn request(header: &str, call: &Value) -> String {
    let body = call.to_string();
    format!("{header}\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn subscription() -> Value {
    json!({"type": "SUBSCRIBE", "subscribe": {"framework_info": {"name": "test"}}})
}

pub(crate) struct Framework {
    address: String,
    id: Value,
    stream_header: String,
    pub(crate) events: mpsc::Receiver<Value>,
}

impl Framework {
    pub(crate) fn subscribe(cluster: &Cluster) -> Self {
        let address = cluster.address();
        let rest = request(&cluster.bearer(), &subscription());
        let mut stream = BufReader::new(TcpStream::connect(&address).unwrap());
        write!(stream.get_mut(), "POST /api/v1/scheduler HTTP/1.0\r\n{rest}").unwrap();
        let head = (&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let stream_header = head.filter(|line| line.starts_with("mesos-stream-id")).collect();
        let (sender, events) = mpsc::channel::<Value>();
        std::thread::spawn(move || {
            while let Some(Ok(length)) = (&mut stream).lines().next() {
                let record = (&mut stream).take(length.parse().unwrap());
                let _ = sender.send(serde_json::from_reader(record).unwrap());
            }
        });
        let id = events.recv().unwrap()["subscribed"]["framework_id"].take();
        Self { address, id, stream_header, events }
    }

    /// Sends a call, and returns the HTTP response.
    fn try_call(&self, kind: &str, fields: Value) -> String {
        let call = json!({"type": kind.to_uppercase(), "framework_id": self.id, kind: fields});
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let rest = request(&self.stream_header, &call);
        write!(stream, "POST /api/v1/scheduler HTTP/1.0\r\n{rest}").unwrap();
        std::io::read_to_string(stream).unwrap()
    }

    #[track_caller]
    pub(crate) fn call(&self, kind: &str, fields: Value) {
        let response = self.try_call(kind, fields);
        assert!(response.starts_with("HTTP/1.0 202"), "{response}");
    }

    /// Skips events until one has a value at the JSON `pointer`, and returns that value.
    #[track_caller]
    pub(crate) fn next(&self, pointer: &str) -> Value {
        let mut found = None;
        eventually(&format!("an event has {pointer}"), || {
            found = self.events.try_iter().find_map(|event| event.pointer(pointer).cloned());
            found.is_some()
        });
        found.unwrap()
    }

    pub(crate) fn offer(&self) -> Value {
        self.next("/offers/offers/0")
    }

    pub(crate) fn launch(&self, offer: &Value, name: &str, size: [f64; 2], script: &str) {
        let part =
            |name, value| json!({"name": name, "type": "SCALAR", "scalar": {"value": value}});
        let task = json!({"task_id": {"value": name}, "agent_id": offer["agent_id"],
            "resources": [part("cpus", size[0]), part("mem", size[1])], "command": {"value": script}});
        let operations = json!([{"type": "LAUNCH", "launch": {"task_infos": [task]}}]);
        let filters = json!({"refuse_seconds": 0});
        self.call(
            "accept",
            json!({"offer_ids": [offer["id"]], "operations": operations, "filters": filters}),
        );
    }

    /// Waits for a status update with this state, and acknowledges each update on the way.
    #[track_caller]
    fn await_state(&self, state: &str) -> Value {
        loop {
            let status = self.next("/update/status");
            if status["uuid"].is_string() {
                self.call("acknowledge", status.clone());
            }
            if status["state"] == state {
                return status;
            }
            assert_eq!(status["state"], "TASK_RUNNING", "{status}");
        }
    }
}

#[test]
fn two_frameworks_settle_at_equal_dominant_shares() {
    let cluster = Cluster::start_with(&["--cpus", "9", "--mem", "18G"]);
    cluster.run("node drain node-1");
    let mut frameworks =
        [[1.0, 4096.0], [3.0, 1024.0]].map(|size| (Framework::subscribe(&cluster), size, 0, false));
    cluster.run("node resume node-1");
    eventually("the CPUs are all taken, or both have declined", || {
        for (framework, size, tasks, has_declined) in &mut frameworks {
            for event in framework.events.try_iter() {
                let Some(offer) = event.pointer("/offers/offers/0") else { continue };
                let has =
                    |n: usize| offer["resources"][n]["scalar"]["value"].as_f64() >= Some(size[n]);
                *has_declined = !(has(0) && has(1));
                if *has_declined {
                    framework.call("decline", json!({"offer_ids": [offer["id"]]}));
                } else {
                    *tasks += 1;
                    framework.launch(offer, &tasks.to_string(), *size, "sleep 600");
                }
            }
        }
        cluster.json(&["nodes"])[0]["cpus_allocated"] == 9 || frameworks.iter().all(|one| one.3)
    });
    assert_eq!(frameworks.map(|(_, _, tasks, _)| tasks), [3, 2]);
}

#[test]
fn a_framework_that_sits_on_its_offers_holds_up_no_job() {
    let cluster = Cluster::start();
    cluster.run("policy --offer-timeout 1h");
    let sitter = Framework::subscribe(&cluster);
    let offer = sitter.offer();
    assert_eq!(offer["resources"][0]["scalar"]["value"], 4.0);
    cluster.await_state(&cluster.submit(&["--cpus", "4"], "sleep 600"), "running");
    assert_eq!(sitter.next("/rescind/offer_id"), offer["id"]);
    sitter.launch(&offer, "late", [1.0, 64.0], "true");
    assert_eq!(sitter.await_state("TASK_LOST")["reason"], "REASON_INVALID_OFFERS");
}

#[test]
fn tasks_are_jobs_that_their_framework_can_track_kill_and_tear_down() {
    let cluster = Cluster::start();
    let framework = Framework::subscribe(&cluster);
    let launch = |name, size, script| {
        // The offer that follows a launch may be among the events that were skipped, so get a fresh
        // one.
        framework.call("suppress", json!({}));
        cluster.finished(&cluster.submit(&["--exclusive"], "true"));
        framework.events.try_iter().for_each(drop);
        framework.call("revive", json!({}));
        framework.launch(&framework.offer(), name, size, script);
    };
    launch("greeting", [0.5, 64.0], "echo hello from $MESOS_TASK_ID");
    let status = framework.await_state("TASK_FINISHED");
    let id = status["labels"]["labels"][0]["value"].as_str().unwrap();
    assert_eq!(cluster.ok(&["logs", id]), "hello from greeting\n");
    assert!(cluster.get(&format!("/jobs/{id}")).contains("Memory, at its peak"));
    launch("greedy", [5.0, 64.0], "true");
    let why = "it asks for more than was offered, with each task's CPUs rounded up";
    assert_eq!(framework.await_state("TASK_ERROR")["message"], why);
    launch("cut", [1.0, 64.0], "true\0");
    let why = "`command` cannot hold a NUL character";
    assert_eq!(framework.await_state("TASK_ERROR")["message"], why);

    launch("long", [1.0, 64.0], "sleep 600");
    framework.await_state("TASK_RUNNING");
    framework.call("reconcile", json!({"tasks": []}));
    assert_eq!(framework.await_state("TASK_RUNNING")["reason"], "REASON_RECONCILIATION");
    framework.call("kill", json!({"task_id": {"value": "long"}}));
    framework.await_state("TASK_KILLED");

    launch("last", [1.0, 64.0], "sleep 600");
    let id = framework.await_state("TASK_RUNNING")["labels"]["labels"][0]["value"].take();
    assert_eq!(cluster.json(&["frameworks"])[0]["tasks"], json!({"last": id}));
    assert!(framework.try_call("message", json!({})).contains("is not supported; these are"));
    framework.call("teardown", json!({}));
    assert_eq!(cluster.finished(id.as_str().unwrap())["state"], "cancelled");
    assert_eq!(cluster.json(&["frameworks"]), json!([]));
}

#[test]
fn a_framework_needs_a_token_and_then_its_own_stream() {
    let cluster = Cluster::start();
    let post =
        |header: &str, call| cluster.http("POST /api/v1/scheduler", &request(header, &call)).0;
    // The password is `wrong`.
    for header in ["Accept: */*", "Authorization: Basic dTp3cm9uZw=="] {
        assert_eq!(post(header, subscription()), 401);
    }
    // A cookie only reads, whichever header carries it.
    let (cookie, _) = crate::privileges::sign_in(&cluster, &cluster.run("open --print"));
    let as_bearer = format!("Authorization: Bearer {}", cookie.split_once('=').unwrap().1);
    assert_eq!([post(&cookie, subscription()), post(&as_bearer, subscription())], [401, 401]);
    assert_eq!(post("Content-Type: application/x-protobuf", subscription()), 415);
    let (status, version) = cluster.http("GET /version", "");
    assert!(status == 200 && version.ends_with(r#"{"version":"1.11.0"}"#), "{version}");
    let [one, other] = [(); 2].map(|()| Framework::subscribe(&cluster));
    let teardown = json!({"type": "TEARDOWN", "framework_id": one.id});
    assert_eq!(post(&other.stream_header, teardown), 403);
    cluster.run("token revoke --all");
    assert_eq!(one.next("/error/message"), "the token has expired or been revoked");
}

#[test]
#[ignore = "needs mesoshttp"]
fn a_mesos_client_carries_on_after_a_leader_change_with_no_task_lost_or_doubled() {
    let mut site = EnrolledCluster::new(3, 1);
    let cluster = site.on("n1");
    let leader = site.leader();
    let mut collectors = site.status("c1")["collectors"].as_array().unwrap().clone();
    collectors.sort_by_key(|one| one["name"] == leader);
    let mut client = cluster.client("mesoshttp");
    client
        .arg(cluster.run("token"))
        .args(collectors.iter().map(|one| one["url"].as_str().unwrap()));
    let client = client.spawn().unwrap();
    eventually("four tasks run", || cluster.read("starts").lines().count() == 4);
    site.kill(&leader);
    cluster.write("go", "");

    let ends: Value = serde_json::from_str(&succeeded(client.wait_with_output().unwrap())).unwrap();
    assert_eq!((&ends["bad"], site.starts("bad")), (&json!("TASK_FAILED"), 1), "{ends}");
    for name in (0..12).map(|n| format!("t{n}")) {
        assert_eq!((&ends[&name], site.starts(&name)), (&json!("TASK_FINISHED"), 1), "{ends}");
    }
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 13);
    eventually("it is torn down", || cluster.json(&["frameworks"]) == json!([]));
}

#[test]
#[ignore = "needs root and MPI"]
fn the_example_runs_an_mpi_ring_on_two_nodes() {
    let site = EnrolledCluster::empty(Some(Network::create())).with(1, 2);
    let cluster = site.on("c1");
    let enter = site.network.as_ref().unwrap().enter("c1");
    let mut example = cluster.in_scratch(&enter[0]);
    example.args(&enter[1..]).args(["timeout", "80"]);
    example.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/mpi_framework.py"));
    example.arg(site.status("c1")["collectors"][0]["url"].as_str().unwrap());
    example.args(["--", &format!("{}.mpich", crate::mpi::program()), "work", "0.5"]);
    cluster.write("ca.pem", cluster.ok(&["ca"]));
    example.env("SSL_CERT_FILE", cluster.path("ca.pem"));
    let output = example.env("ANTHILL_TOKEN", cluster.run("token")).env("UCX_TLS", "tcp,self");
    let output = output.output().unwrap();
    let said = [text(&output.stderr), succeeded(output)].concat();
    for (rank, node) in ["n1", "n2"].into_iter().enumerate() {
        assert!(said.contains(&format!("{rank} 2 {node} ")), "{said}");
        let job = cluster.finished(&(rank + 1).to_string());
        assert!(
            job["nodes"][0] == node && job["usage"]["cpu_seconds"].as_f64() > Some(0.5),
            "{job}"
        );
    }
}

#[test]
fn a_users_frameworks_are_limited() {
    let cluster = Cluster::start();
    let _subscribed: Vec<_> = (0..100).map(|_| Framework::subscribe(&cluster)).collect();
    let mut stream = TcpStream::connect(cluster.address()).unwrap();
    let rest = request(&cluster.bearer(), &subscription());
    write!(stream, "POST /api/v1/scheduler HTTP/1.0\r\n{rest}").unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(60))).unwrap();
    let answer = std::io::read_to_string(stream).unwrap();
    assert!(answer.contains("100 for each user"), "{answer}");
}
