//! Thresholds of ten seconds to five minutes. These tests mostly sleep, so they can all run at once.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;
use std::{fs, thread};

use anthill_agent::connection::local_socket;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::rpc::message::ClientRequest;
use anthill_protocol::rpc::request::{Answer, FromResponse, Request};
use anthill_test_support::enrolled::{DEFAULT_AGENT_CONFIG, EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{
    Cluster, WORKLOAD, current_user_name, eventually, kill_and_wait, refused, signal, succeeded,
    text,
};
use anthill_test_support::profiling::{JobProcesses, status_field};
use anthill_transport::link::{self, JoinToken};
use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use super::{both_sides, read_until_closed, sleep};
use crate::fake_agent;
use crate::frameworks::Framework;
use crate::receivers::Receiver;

/// Asserts that `seconds` have elapsed, allowing up to five more for a busy machine.
#[track_caller]
fn assert_took(since: Instant, seconds: u64) {
    let elapsed = since.elapsed();
    assert!((seconds..seconds + 5).contains(&elapsed.as_secs()), "it took {elapsed:?}");
}

#[test]
#[ignore = "takes 75 s"]
fn an_idle_connection_lasts_75_s_and_a_tls_handshake_10_s() {
    const START_OF_A_TLS_HANDSHAKE: &[u8] = &[22, 3, 1];
    let cluster = Cluster::start();
    let address = &cluster.address();
    let request = format!("GET /api/v1/status HTTP/1.1\r\n{}\r\n\r\n", cluster.bearer());
    thread::scope(|scope| {
        for (sent, seconds) in [(&[][..], 75), (START_OF_A_TLS_HANDSHAKE, 10)] {
            scope.spawn(move || {
                let since = Instant::now();
                read_until_closed(address, sent);
                assert_took(since, seconds);
            });
        }
        scope.spawn(|| {
            let since = Instant::now();
            assert!(read_until_closed(address, request.as_bytes()).starts_with("HTTP/1.1 200"));
            assert_took(since, 75);
        });
        let mut late = TcpStream::connect(address).unwrap();
        sleep(70);
        late.write_all(request.as_bytes()).unwrap();
        let mut status = [0; 12];
        late.read_exact(&mut status).unwrap();
        assert_eq!(text(&status), "HTTP/1.1 200");
    });
}

/// A proxy to a receiver that delays the first connection.
struct SlowProxy {
    address: String,
    connections: Arc<AtomicUsize>,
}

impl SlowProxy {
    fn new(receiver: &Receiver, seconds: u64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let connections = Arc::new(AtomicUsize::new(0));
        let count = connections.clone();
        let target = receiver.address.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                if count.fetch_add(1, Ordering::Relaxed) == 0 {
                    sleep(seconds);
                }
                let server = TcpStream::connect(&target).unwrap();
                thread::spawn(move || Self::relay(&client, &server));
            }
        });
        Self { address, connections }
    }

    fn relay(client: &TcpStream, server: &TcpStream) {
        thread::scope(|scope| {
            for (mut from, mut to) in [(client, server), (server, client)] {
                scope.spawn(move || {
                    // A client that has given up has closed its end.
                    let _ = io::copy(&mut from, &mut to);
                    let _ = to.shutdown(Shutdown::Write);
                });
            }
        });
    }
}

/// Fires an alert with one action, and returns the alert once its action has that outcome.
fn react(plugins: &str, action: &str, outcome: &str) -> Value {
    let cluster = Cluster::start();
    cluster.replace("cluster/plugins/site.toml", plugins);
    let script = format!("fn fires(node) {{ true }} fn on_fire(node) {{ {action} }}");
    cluster.add_reaction("slow", &script);
    cluster.await_actions("slow/node-1", outcome)
}

#[test]
#[ignore = "takes 20 s"]
fn a_webhook_is_tried_again_only_after_10_s() {
    let tries = both_sides([7, 13], |seconds| {
        let proxy = SlowProxy::new(&Receiver::http(), seconds);
        react("", &format!("webhook(\"http://{}/\")", proxy.address), "webhook done");
        proxy.connections.load(Ordering::Relaxed)
    });
    assert_eq!(tries, [1, 2]);
}

#[test]
#[ignore = "takes 30 s"]
fn mail_is_tried_again_only_after_20_s() {
    let tries = both_sides([17, 24], |seconds| {
        let server = Receiver::mail();
        let proxy = SlowProxy::new(&server, seconds);
        let plugins = format!("[mail]\nserver = '{}'\nfrom = 'anthill@example.org'", proxy.address);
        react(&plugins, "email(\"ops@example.org\")", "email done");
        assert_eq!(server.received().len(), 1);
        proxy.connections.load(Ordering::Relaxed)
    });
    assert_eq!(tries, [1, 2]);
}

#[test]
#[ignore = "takes 70 s"]
fn a_reactions_command_fails_only_after_a_minute() {
    let [_, alert] = both_sides([56, 64], |seconds| {
        let user = current_user_name();
        let plugins =
            format!("[commands.nap]\ncommand = ['/bin/sleep', '{seconds}']\nuser = '{user}'");
        react(&plugins, "run(\"nap\")", if seconds < 60 { "run done" } else { "run failed" })
    });
    assert!(alert["actions"][0]["detail"].as_str().unwrap().contains("timed out"), "{alert}");
}

#[test]
#[ignore = "takes 5 minutes"]
fn squeue_and_scontrol_show_a_finished_job_for_5_minutes() {
    let cluster = Cluster::start();
    cluster.finished(&cluster.submit(&["--name", "finished"], "true"));
    let is_shown =
        |command| succeeded(cluster.slurm_shell(command).output().unwrap()).contains("finished");
    let commands = ["squeue --states all", "scontrol show job"];
    sleep(290);
    assert_eq!(commands.map(is_shown), [true; 2]);
    sleep(11);
    assert_eq!(commands.map(is_shown), [false; 2]);
}

#[test]
#[ignore = "takes 5 minutes"]
fn a_prolog_fails_only_after_5_minutes() {
    let [in_time, late] = both_sides([295, 305], |seconds| {
        let mut site = EnrolledCluster::new(1, 0);
        site.scratch.write("prolog", format!("#!/bin/sh\nexec sleep {seconds}\n"));
        let prolog = site.scratch.path("prolog");
        fs::set_permissions(&prolog, fs::Permissions::from_mode(0o755)).unwrap();
        site.add_with("n1", &format!("{DEFAULT_AGENT_CONFIG}\nprolog = {prolog:?}"), &[]);
        site.await_health();
        let cluster = site.on("n1");
        let id = cluster.submit(&[], ": >ran");
        sleep(290);
        let node = || cluster.json(&["nodes"])[0].take();
        eventually("the prolog has ended", || {
            cluster.job(&id)["state"] == "completed" || node()["state"] == "drained"
        });
        (cluster.path("ran").exists(), node()["reason"].take())
    });
    assert!(in_time.0, "{in_time:?}");
    assert!(!late.0 && late.1.as_str().unwrap().contains("over five minutes"), "{late:?}");
}

/// Stops `run` while its job is pending, lets the job start, and resumes `run` after `seconds`.
/// With `awaits_end`, `run` stays stopped until the job has ended. Returns the job's final state,
/// and the seconds until it ended.
///
/// On a busy machine, the job may start or be reported as started many seconds late. The time is
/// therefore counted from before the job could start, and only the job's end shows that it has
/// timed out waiting for `run`.
fn after_stopping_run(tasks: &str, seconds: u64, awaits_end: bool) -> (Value, u64) {
    let cluster = Cluster::start();
    let blocker = cluster.submit(&["--cpus", "4"], LONG_JOB);
    cluster.await_state(&blocker, "running");
    let mut run = cluster.command(&["run", "--tasks", tasks, "--", "true"]).spawn().unwrap();
    eventually("the job waits", || cluster.try_json(&["job", "2"])["state"] == "pending");
    signal(run.id(), Signal::SIGSTOP);
    let since = Timestamp::now();
    cluster.write("go", "");
    sleep(seconds);
    if awaits_end {
        cluster.finished("2");
    }
    signal(run.id(), Signal::SIGCONT);
    eventually("`run` has ended", || run.try_wait().unwrap().is_some());
    let mut job = cluster.finished("2");
    assert_eq!(run.wait().unwrap().success(), job["state"] == "completed", "{job}");
    let ended_at: Timestamp = job["ended_at"].as_str().unwrap().parse().unwrap();
    (job["state"].take(), (ended_at.as_second() - since.as_second()).unsigned_abs())
}

#[track_caller]
fn assert_job_waits_for_run(tasks: &str, limit_seconds: u64, late_state: &str) {
    let [(in_time, _), (late, waited_seconds)] =
        both_sides([limit_seconds - 10, limit_seconds], |seconds| {
            after_stopping_run(tasks, seconds, seconds == limit_seconds)
        });
    assert_eq!([in_time, late], ["completed", late_state]);
    assert!((limit_seconds..limit_seconds + 30).contains(&waited_seconds), "{waited_seconds} s");
}

#[test]
#[ignore = "takes 70 s"]
fn an_attached_job_waits_60_s_for_run_to_connect() {
    assert_job_waits_for_run("2", 60, "cancelled");
}

#[test]
#[ignore = "takes 20 s"]
fn a_command_waits_10_s_for_a_busy_daemon() {
    let [in_time, late] = both_sides([7, 16], |seconds| {
        let site = EnrolledCluster::new(1, 0);
        site.signal("c1", Signal::SIGSTOP);
        let command = site.on("c1").command(&["nodes"]).spawn().unwrap();
        sleep(seconds);
        site.signal("c1", Signal::SIGCONT);
        command.wait_with_output().unwrap()
    });
    succeeded(in_time);
    assert!(refused(late, 1).contains("does not answer"));
}

#[test]
#[ignore = "takes a minute"]
fn a_command_waits_60_s_for_an_answer() {
    let mut site = EnrolledCluster::new(1, 0);
    site.stop("c1");
    // This listener stands in for a collector that greets its client and then hangs.
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(async { local_socket::bind(&site.dir("c1")).unwrap() });
    let since = Instant::now();
    let command = site.on("c1").command(&["nodes"]).spawn().unwrap();
    let _caller = runtime.block_on(async {
        let (mut caller, _) = listener.accept().await.unwrap();
        caller.write_u8(0).await.unwrap();
        caller
    });
    assert!(refused(command.wait_with_output().unwrap(), 1).contains("does not answer"));
    assert_took(since, 60);
}

#[test]
#[ignore = "takes 5 minutes"]
fn wait_outlasts_an_outage_of_up_to_5_minutes() {
    let [in_time, late] = both_sides([285, 305], |seconds| {
        let mut site = EnrolledCluster::new(1, 1);
        let cluster = site.on("c1");
        let id = cluster.submit(&[], LONG_JOB);
        let mut wait = cluster.command(&["wait", &id]).spawn().unwrap();
        cluster.await_state(&id, "running");
        site.kill("c1");
        cluster.write("go", "");
        sleep(seconds);
        site.start("c1");
        eventually("`wait` has ended", || wait.try_wait().unwrap().is_some());
        wait.wait_with_output().unwrap()
    });
    succeeded(in_time);
    assert!(refused(late, 1).contains("does not answer"));
}

#[test]
#[ignore = "takes 25 s"]
fn an_update_is_sent_again_after_10_s_until_it_is_acknowledged() {
    let cluster = Cluster::start();
    let framework = Framework::subscribe(&cluster);
    let offer = framework.offer();
    let since = Instant::now();
    framework.launch(&offer, "task", [1.0, 64.0], "sleep 600");
    let first = framework.next("/update/status");
    let again = framework.next("/update/status");
    assert_took(since, 10);
    assert!(first["uuid"].is_string() && first["uuid"] == again["uuid"], "{first} {again}");
    framework.call("acknowledge", again);
    sleep(12);
    assert!(framework.events.try_iter().all(|event| event["update"].is_null()));
}

#[test]
#[ignore = "takes 40 s"]
fn a_job_waits_30_s_for_run_to_hand_over() {
    assert_job_waits_for_run("1", 30, "failed");
}

#[test]
#[ignore = "takes 25 s"]
fn a_step_daemon_has_256_handshakes_at_once_and_gives_each_20_s() {
    let cluster = Cluster::start();
    let mut run = cluster.command(&["run", "--tasks", "2", "sh", "-c", LONG_JOB]).spawn().unwrap();
    eventually("the job runs", || cluster.path("starts").exists());
    let answer = tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut stream = local_socket::connect(&cluster.path("cluster/collector-1")).await.unwrap();
        let request = Request::Attach("1".parse().unwrap());
        link::send(&mut stream, &ClientRequest { request, collector: None, token: None })
            .await
            .unwrap();
        link::receive::<Answer>(&mut stream, 1 << 20).await.unwrap()
    });
    let layout = Option::<Layout>::from_response(answer.unwrap()).unwrap().unwrap();
    let address = format!("127.0.0.1:{}", layout.addresses[0].port);
    // The step daemon disconnects a caller that does not speak TLS, as soon as a handshake slot is
    // free.
    let await_refusal = || read_until_closed(&address, b"hello");
    let since = Instant::now();
    let mut idle = Vec::from_iter((0..255).map(|_| TcpStream::connect(&address).unwrap()));
    await_refusal();
    assert!(since.elapsed().as_secs() < 15, "{:?}", since.elapsed());
    idle.push(TcpStream::connect(&address).unwrap());
    await_refusal();
    assert_took(since, 20);
    cluster.write("go", "");
    assert!(run.wait().unwrap().success());
}

#[test]
#[ignore = "takes a minute"]
fn a_guest_has_60_s_to_enrol() {
    let site = EnrolledCluster::new(1, 0);
    let ticket: JoinToken = site.invite("n1", "c1", &[]).parse().unwrap();
    let since = Instant::now();
    fake_agent::call(&site.on("c1"), ticket.guest, async |connection| {
        Ok(connection.closed().await)
    })
    .unwrap();
    assert_took(since, 60);
}

#[test]
#[ignore = "takes 70 s"]
fn up_waits_60_s_for_a_daemon() {
    let [in_time, late] = both_sides([50, 60], |seconds| {
        let cluster = Cluster::start();
        let agent = cluster.pid("nodes");
        signal(agent, Signal::SIGSTOP);
        let since = Instant::now();
        let mut up = cluster.command(&["up"]).spawn().unwrap();
        sleep(seconds - 1);
        assert!(up.try_wait().unwrap().is_none());
        if seconds == 60 {
            eventually("`up` has given up", || up.try_wait().unwrap().is_some());
            assert!(since.elapsed().as_secs() < 75, "{:?}", since.elapsed());
        }
        signal(agent, Signal::SIGCONT);
        up.wait_with_output().unwrap()
    });
    succeeded(in_time);
    assert!(refused(late, 1).contains("was not ready within a minute"));
}

#[test]
#[ignore = "takes 35 s"]
fn down_waits_20_s_for_a_job_to_stop() {
    let [in_time, late] = both_sides([17, 30], |seconds| {
        let cluster = Cluster::start();
        cluster.submit(&[], LONG_JOB);
        eventually("the job runs", || cluster.path("starts").exists());
        kill_and_wait(cluster.pid("nodes"));
        // While its FIFO has a reader, the supervisor seems to be alive.
        let mut options = fs::File::options();
        options.read(true).custom_flags(nix::libc::O_NONBLOCK);
        let control = options.open(cluster.path("cluster/node-1/attempts/1.1/control")).unwrap();
        let down = cluster.command(&["down"]).spawn().unwrap();
        sleep(seconds);
        drop(control);
        down.wait_with_output().unwrap()
    });
    succeeded(in_time);
    assert!(refused(late, 1).contains("have not stopped yet"));
}

#[test]
#[ignore = "takes 50 s, and needs cgroups"]
fn a_sleeping_jobs_profiler_dozes_and_the_job_is_measured_as_soon_as_it_wakes() {
    let cluster = Cluster::start();
    let script =
        format!("mkfifo wake; echo $$ >pid; read _ <wake; '{}' spin 2; sleep 600", *WORKLOAD);
    let id = cluster.submit(&[], &script);
    let profiler = JobProcesses::of(cluster.pid_in("pid")).profiler;
    let wakeups_in_5_s = || {
        let count = || status_field(profiler, "voluntary_ctxt_switches").unwrap();
        let before = count();
        sleep(5);
        count() - before
    };
    assert!(wakeups_in_5_s() >= 4);
    sleep(15);
    // Wake the job just after a doze has begun, so that only the agent can end that doze so soon.
    eventually("the profiler dozes", || wakeups_in_5_s() == 0);
    eventually("another doze begins", || wakeups_in_5_s() > 0);
    cluster.write("wake", "\n");
    assert!(wakeups_in_5_s() >= 4);
    eventually("the work is measured", || {
        cluster.job(&id)["usage"]["cpu_seconds"].as_f64().is_some_and(|seconds| seconds >= 1.9)
    });
    let sampled = cluster.folded_stacks(&id).into_iter();
    let sampled = sampled.filter(|(frames, _)| !frames.iter().any(|it| it.contains("not sampled")));
    assert!(sampled.count() > 0);
}
