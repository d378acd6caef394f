//! Checks that lists are complete or say that they are truncated, that large responses are bounded,
//! and that every interface accepts the same values.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::{fs, thread};

use anthill_agent::connection::local_socket;
use anthill_protocol::api::listing::{QueueQuery, QueueView};
use anthill_protocol::rpc::message::ClientRequest;
use anthill_protocol::rpc::request::{Answer, FromResponse, Request};
use anthill_protocol::telemetry::metric;
use anthill_test_support::harness::{
    Cluster, eventually, kill_and_wait, now, number, refused, signal, text,
};
use anthill_transport::link;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::fake_agent::{credentials_in, frames, upload};

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text:.3000}");
}

/// Sends a request, and leaves its response unread.
fn send(address: &str, request: &str, token: &str, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(address).unwrap();
    let length = body.len();
    write!(stream, "{request} HTTP/1.0\r\n{token}\r\nContent-Length: {length}\r\n\r\n{body}")
        .unwrap();
    stream
}

fn status_of(mut stream: &TcpStream) -> u16 {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    text(&start[9..]).parse().unwrap()
}

/// Reads the status, and the rest of the response.
fn answer(stream: TcpStream) -> (u16, String) {
    (status_of(&stream), std::io::read_to_string(stream).unwrap())
}

/// Fetches every page of a route, by following `Link` headers.
fn pages(cluster: &Cluster, first: &str) -> Vec<Vec<Value>> {
    let token = cluster.bearer();
    let mut next = Some(first.to_owned());
    let mut pages = Vec::new();
    while let Some(path) = next {
        let (_, response) = cluster.http(&format!("GET {path}"), &token);
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        let link = head.lines().find_map(|line| line.strip_prefix("link: <"));
        next = link.map(|link| link.strip_suffix(">; rel=\"next\"").unwrap().to_owned());
        pages.push(serde_json::from_str(body).unwrap());
    }
    pages
}

fn lengths(pages: &[Vec<Value>]) -> Vec<usize> {
    pages.iter().map(Vec::len).collect()
}

/// Stops processes, and resumes them on drop even if the test fails, so that the cluster can be
/// shut down.
struct Frozen(Vec<u32>);

impl Frozen {
    fn new(pids: Vec<u32>) -> Self {
        for &pid in pids.iter() {
            signal(pid, Signal::SIGSTOP);
        }
        Self(pids)
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        for &pid in self.0.iter() {
            signal(pid, Signal::SIGCONT);
        }
    }
}

#[test]
fn a_collector_with_no_copy_of_the_queue_refuses_to_list_it() {
    let cluster = Cluster::start_with(&["--collectors", "3"]);
    let id = cluster.submit(&["--hold", "--name", "precious"], "true");
    cluster.run("reserve --at +1h --for 10m --cpus 1");
    let reaction = r#"fn fires(cluster) { cluster.value("quorum") == 0 }
        fn on_fire(cluster) { log(`pending: ${cluster.value("jobs_pending")}`); }"#;
    cluster.add_reaction("split", reaction);
    let feed = cluster.run("reservations --feed");
    let token = cluster.bearer();
    let status = cluster.json(&["status"]);
    let collector = |place: usize| &status["collectors"][place];
    let pid = |place| number(&collector(place)["pid"]) as u32;
    let address = collector(0)["address"].as_str().unwrap();
    let get = |path: &str| answer(send(address, &format!("GET {path}"), &token, ""));
    let is_listed = || text(&cluster.output(&["jobs", "--collector", "collector-1"]).stdout);
    cluster.run("reservations --collector collector-1");
    cluster.ok(&["slurm-links", "links"]);

    // With no agent, commands go to the first collector.
    kill_and_wait(cluster.pid("nodes"));
    let frozen = Frozen::new(vec![pid(1), pid(2)]);
    eventually("the quorum is lost", || cluster.try_json(&["status"])["quorum"] == false);
    assert_has(&is_listed(), "precious");

    kill_and_wait(pid(0));
    let dir = cluster.path("cluster/collector-1");
    fs::remove_dir_all(dir.join("data")).unwrap();
    let restart = format!("$ANTHILL collector --local '{}' >restarted.log 2>&1 &", dir.display());
    assert!(cluster.shell(&restart).status().unwrap().success());
    eventually("it answers", || {
        cluster.output(&["status", "--collector", "collector-1"]).status.success()
    });

    let own = ["jobs", "jobs --all", "top", "nodes", "reservations", "partition", "usage"];
    let more = ["alerts", "frameworks", "admin log", "reservation show r1", &format!("wait {id}")];
    let commands = own.iter().chain(&more).map(|command| format!("$ANTHILL {command}"));
    let commands = commands.chain(["squeue", "sacct", "sinfo"].map(String::from));
    let api = ["jobs", "nodes", "reservations", "rules", "usage"].map(|it| format!("/api/v1/{it}"));
    let paths = ["/", "/queue", "/jobs", "/reservations", "/usage"].into_iter();
    let paths = paths.chain(api.iter().map(String::as_str));
    let since = now();
    thread::scope(|scope| {
        for command in commands {
            let mut shell = cluster.slurm_shell(&command);
            scope.spawn(move || {
                let output = shell.output().unwrap();
                assert!(!output.status.success(), "`{command}` printed {}", text(&output.stdout));
                assert_has(&refused(output, 1), "collector-1 has no copy of the queue");
            });
        }
        for path in paths.chain([&feed[feed.find("/reservations.ics").unwrap()..]]) {
            scope.spawn(move || {
                let (status, response) = get(path);
                assert_eq!(status, 503, "{path}");
                assert_has(&response, "collector-1 has no copy of the queue");
            });
        }
    });
    assert!(now() - since < 20.0, "the refusals took {} s", now() - since);
    let (_, metrics) = get("/metrics");
    assert_has(&metrics, "anthill_quorum 0");
    assert!(!metrics.contains("anthill_jobs"), "{metrics}");
    let log = || fs::read_to_string(cluster.path("restarted.log")).unwrap();
    eventually("the reaction fires", || log().contains("pending: "));
    assert_has(&log(), "pending: NaN");

    drop(frozen);
    eventually("it has the queue again", || {
        let listed = is_listed();
        assert!(listed.is_empty() || listed.contains("precious"), "{listed}");
        !listed.is_empty()
    });
}

fn ask_for_queue(cluster: &Cluster, query: QueueQuery) -> QueueView {
    let asked = ClientRequest { request: Request::Queue(query), collector: None, token: None };
    let answer: Answer = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut stream = local_socket::connect(&cluster.path("cluster/collector-1")).await.unwrap();
        link::send(&mut stream, &asked).await.unwrap();
        link::receive(&mut stream, 1 << 20).await.unwrap()
    });
    QueueView::from_response(answer.unwrap()).unwrap()
}

#[test]
fn the_queue_counts_and_folds_all_jobs_before_it_is_truncated() {
    let cluster = Cluster::start();
    cluster.submit(&["--hold", "--name", "older"], "true");
    cluster.submit(&["--hold", "--array", "1-1500"], "true");
    cluster.submit(&["--hold", "--name", "newer"], "true");

    let page = cluster.get("/queue");
    for part in [">older<", "and 1499 more", ">newer<", ">1502<"] {
        assert_has(&page, part);
    }
    assert_has(&cluster.get("/queue?waiting=2"), "href=\"?waiting=1\"");
    let screen = cluster.ok(&["top"]);
    for part in ["0 running, 1502 waiting", "older", "2_1..1500 (1500)"] {
        assert_has(&screen, part);
    }
    assert_eq!(cluster.json(&["top"])["jobs"].as_array().unwrap().len(), 1502);
    assert_eq!(lengths(&pages(&cluster, "/api/v1/jobs?limit=5000")), [1000, 502]);
    assert_eq!(lengths(&pages(&cluster, "/api/v1/jobs?name=er&limit=1")), [1, 1]);

    let second = QueueQuery { waiting_offset: 1, running_offset: 0, limit: 1 };
    let queue = ask_for_queue(&cluster, second);
    assert_eq!(Vec::from_iter(queue.waiting.iter().map(|row| row.count)), [1500]);
    assert_eq!((queue.total_waiting_rows, queue.total_waiting_jobs), (3, 1502));
}

#[test]
fn a_long_arrays_failed_tasks_are_on_its_page_and_the_rest_fold_into_one_line() {
    let cluster = Cluster::start();
    let array = cluster.submit(&["--hold", "--array", "1-1200"], "sleep 0.2; false");
    cluster.run("release 1_7 1_42");
    for task in ["1_7", "1_42"] {
        assert_eq!(cluster.finished(task)["state"], "failed");
    }
    cluster.ok(&["cancel", &array]);
    cluster.finished(&array);

    // After a restart, most of what the page needs must come from history.
    for is_restarted in [false, true] {
        if is_restarted {
            cluster.run("down");
            cluster.run("up --detach");
        }
        let page = cluster.get("/jobs/1?page=2");
        let (map, notable) = page.split_once("Failed and slowest").unwrap();
        for part in ["Tasks 1001 to 1200 of 1200", "id=\"task-1_1200\""] {
            assert_has(map, part);
        }
        assert_eq!(map.matches("from – to –").count(), 0, "{map:.3000}");
        for part in ["/jobs/1_7\"", "/jobs/1_42\"", ">2 failed<", ">1198 cancelled<"] {
            assert_has(notable, part);
        }
    }

    let table = cluster.run("jobs --all");
    assert_eq!(table.lines().count(), 3, "{table:.3000}");
    assert_has(&table, "1_1..1200 (1198)");
    assert_has(&table, "1_7..42 (2)");
    assert_eq!(cluster.run("jobs --state failed").lines().count(), 3);
    assert_eq!(cluster.json(&["jobs", "--all"]).as_array().unwrap().len(), 1200);
}

#[test]
fn over_a_thousand_alerts_of_one_round_are_all_counted_and_can_be_paged() {
    let cluster = Cluster::start();
    let report = |value: u32| {
        let lines = (0..1050).map(|disk| format!("wear{{disk=\"d{disk}\"}} {value}\n"));
        cluster.replace("wear.prom", String::from_iter(lines));
    };
    report(1);
    cluster.add_gauge("cluster", "wear");
    let script = "const EACH = \"disk\"; const CLEAR_HOLD = 0;\n\
                  fn fires(node) { node.value(\"wear\") > 0 }";
    cluster.add_reaction("worn", script);
    let await_firing = |count| {
        let line = format!("anthill_alerts_firing{{plugin=\"worn\"}} {count}.0\n");
        eventually(&line, || cluster.get("/metrics").contains(&line));
    };
    await_firing(1050);

    assert_eq!(cluster.json(&["alerts"]).as_array().unwrap().len(), 1050);
    let newest = cluster.output(&["alerts", "--last", "3"]);
    assert_eq!(text(&newest.stdout).lines().count(), 4);
    assert_has(&text(&newest.stderr), "the newest 3");
    assert_eq!(text(&cluster.output(&["alerts", "--last", "1050"]).stderr), "");
    let listed = pages(&cluster, "/api/v1/alerts");
    assert_eq!(lengths(&listed), [1000, 50]);
    let ids = listed.iter().flatten().map(|alert| alert["id"].as_str().unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(ids).len(), 1050);
    assert_has(&cluster.get("/"), "1050 alerts");
    assert_has(&cluster.get("/nodes/node-1"), "And 1040 more firing");
    assert_has(&cluster.get("/alerts?page=11"), "Alerts 1001 to 1050 of 1050");

    report(0);
    await_firing(0);
    assert_eq!(lengths(&pages(&cluster, "/api/v1/alerts?all=true&last=525")), [525, 525]);
    let first = cluster.get("/alerts");
    let older = first.split_once("href=\"?before=").unwrap().1.split_once('"').unwrap().0;
    for page in [&first, &cluster.get(&format!("/alerts?before={older}"))] {
        assert_eq!(page.matches("<strong>the condition of worn").count(), 100, "{page:.3000}");
    }
}

#[test]
fn the_admin_log_usage_and_reservations_say_when_they_are_truncated() {
    let cluster = Cluster::start();
    for user in ["a1", "a2", "a3"] {
        cluster.ok(&["user", "set", user, "--shares", "2"]);
    }
    assert_has(&text(&cluster.output(&["admin", "log", "--last", "2"]).stderr), "the newest 2");
    assert_eq!(text(&cluster.output(&["admin", "log", "--last", "3"]).stderr), "");
    let log = pages(&cluster, "/api/v1/admin-log?last=2");
    assert_eq!(lengths(&log), [2, 1]);
    assert_has(log[1][0]["action"].as_str().unwrap(), "a1");

    cluster.finished(&cluster.submit(&["--array", "1-101"], "true"));
    let note = |sort| text(&cluster.output(&["usage", "--by", "job", "--sort", sort]).stderr);
    assert_has(&note("allocated"), "the first 100 of 101 rows");
    assert_eq!(note("key"), "");
    assert_eq!(lengths(&pages(&cluster, "/api/v1/usage?by=job&sort=allocated")), [101]);
    assert_eq!(lengths(&pages(&cluster, "/api/v1/usage?by=job&sort=wasted&top=3")), [3]);

    cluster.run("reserve --at +1h --for 10m --cpus 1 --repeat daily --times 101");
    assert_has(&cluster.get("/reservations?page=2"), "Reservations 101 to 101 of 101");
}

#[test]
fn unread_responses_hold_no_more_than_their_users_budget() {
    let cluster = Cluster::start();
    let second = now() as i64 - 60;
    let values = Vec::from_iter((0..48).map(|n| (metric::LOAD_1.labelled("n", n), 1)));
    let node = credentials_in(&cluster.path("cluster/node-1"));
    upload(&cluster, node, &frames(second..second + 1, &values)).unwrap();
    let address = cluster.address();
    let token = cluster.bearer();
    let query = "GET /api/v1/query?metric=load1&from=-27h&interval=1s";
    let ask = || send(&address, query, &token, "");

    let unread = [(); 4].map(|()| ask());
    let mut statuses = unread.each_ref().map(status_of);
    statuses.sort();
    assert_eq!(statuses, [200, 200, 429, 429]);
    assert_has(&cluster.get("/api/v1/query?metric=load1"), "load1");
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
    drop(unread);
    eventually("the budget is free again", || status_of(&ask()) == 200);
}

#[test]
fn the_api_refuses_every_value_that_the_command_line_does() {
    let cluster = Cluster::start();
    let address = cluster.address();
    let token = format!("Authorization: Bearer {}", cluster.run("token --admin"));
    let call = |request: &str, body: &Value| {
        let request = request.replacen(' ', " /api/v1/", 1);
        answer(send(&address, &request, &token, &body.to_string()))
    };
    let job = |fields: Value| {
        let mut job = json!({"command": ["true"], "folder": "/", "hold": true});
        job.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        ("POST jobs", job)
    };
    let cap = json!({"nodes": 1, "jobs": 1, "period_seconds": u64::MAX});
    for ((request, body), cause) in [
        (job(json!({"time_seconds": 0})), "`time_seconds`"),
        (job(json!({"time_seconds": u64::MAX})), "`time_seconds`"),
        (job(json!({"priority": i32::MIN})), "`priority`"),
        (job(json!({"priority": 1001})), "`priority`"),
        (job(json!({"prefer_wait_seconds": u64::MAX})), "`prefer_wait_seconds`"),
        (job(json!({"memory_per_cpu_bytes": u64::MAX})), "`memory_per_cpu_bytes`"),
        (job(json!({"script": " \n"})), "`script` cannot be empty"),
        (job(json!({"command": ["a\0b"]})), "NUL"),
        (job(json!({"environment": {"A=B": "c"}})), "environment variable"),
        (job(json!({"output": "/dev/stdout"})), "log cannot be /dev/stdout"),
        (job(json!({"array": "1-2", "output": "log"})), "overwrite each other's log"),
        (("POST jobs/1/signal", json!({"number": 65})), "from 1 to 64"),
        (("POST settings", json!({"node_timeout_seconds": u64::MAX})), "`node_timeout_seconds`"),
        (("POST settings", json!({"rollup_retention_seconds": u64::MAX})), "`rollup_retention"),
        (("POST settings", json!({"reaction_cap": cap})), "`period_seconds`"),
        (("PUT policy", json!({"overdue_seconds": 0})), "`overdue_seconds`"),
        (("PUT policy", json!({"half_life_seconds": u64::MAX})), "`half_life_seconds`"),
        (("PUT partitions/p", json!({"max_time_seconds": 0})), "`max_time_seconds`"),
        (("PUT partitions/p", json!({"default_time_seconds": 0})), "`default_time_seconds`"),
        (("PUT accounts/a", json!({"users": ["u1,u2"]})), "is not a valid user name"),
        (("POST invitations", json!({"name": "n9", "lifetime_seconds": 0})), "`lifetime_seconds`"),
        (("POST invitations", json!({"name": "n9", "hosts": []})), "`hosts` cannot be empty"),
        (("POST silences", json!({"until": "9000-01-01T00:00:00Z"})), "`until`"),
    ] {
        let (status, response) = call(request, &body);
        assert_eq!(status, 400, "{request} {body}");
        assert_has(&response, cause);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), json!([]));

    let edges = json!({"time_seconds": 1, "priority": -1000, "partition": "Default", "name": " "});
    let (request, body) = job(edges);
    assert_eq!(call(request, &body).0, 200);
    assert_eq!(cluster.job("1")["name"], "true");
}
