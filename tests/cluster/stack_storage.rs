//! Stack profiles on their way from nodes to users: replication, failures and privacy.

use std::fs;

use anthill_protocol::api::stacks::{Snapshot, StackReport, StackSelection};
use anthill_protocol::job::stacks::{
    Activity, CodeKind, Frame, FrameKind, MAX_STACK_PROFILE_BYTES,
};
use anthill_protocol::rpc::message::{MAX_MESSAGE_BYTES, StreamHeader};
use anthill_protocol::rpc::request::{ApiError, FromResponse, Request};
use anthill_protocol::{AttemptId, RandomId, User};
use anthill_stacks::{Recorder, Sample, ThreadKey};
use anthill_test_support::enrolled::{EnrolledCluster, LONG_JOB};
use anthill_test_support::harness::{Cluster, eventually, text};
use anthill_transport::link;

use crate::fake_agent::{ask, call, credentials_in, own_user};

const FUNCTION: &str = "confidential_solver";

fn report_request(id: &str, rank: Option<u32>) -> Request {
    let selection = StackSelection { rank, ..StackSelection::default() };
    Request::StackReport { job: id.parse().unwrap(), selection }
}

fn report(site: &EnrolledCluster, collector: &str, id: &str, rank: Option<u32>) -> StackReport {
    let answer = ask(site, collector, own_user(), report_request(id, rank), None);
    *Box::from_response(answer.unwrap()).unwrap()
}

fn has_function(report: &StackReport) -> bool {
    report.functions.iter().any(|function| function.name == FUNCTION)
}

fn checkpoints(site: &EnrolledCluster, collector: &str) -> usize {
    let files = fs::read_dir(site.dir(collector).join("data/checkpoints")).unwrap().flatten();
    files.filter(|file| !file.file_name().to_string_lossy().starts_with("draft")).count()
}

#[test]
fn a_job_whose_node_dies_keeps_its_stacks_on_every_collector_and_in_a_backup() {
    let mut site = EnrolledCluster::new(3, 2);
    let collectors = ["c1", "c2", "c3"];
    let c1 = site.on("c1");
    c1.compile("cc", "tests/marked_function.c", "app");
    let script = format!("'{}' run ./app", Cluster::binary());
    let id = c1.submit(&["--nodes", "2", "--tasks", "2"], &script);
    eventually("every collector has both nodes' checkpoints", || {
        collectors.iter().all(|collector| checkpoints(&site, collector) == 2)
    });
    // On a busy machine, a node may miss the deadline for its answer.
    eventually("both nodes say where they are", || {
        let now = ask(&site, "c2", own_user(), Request::Stacks(id.parse().unwrap()), None);
        now.and_then(Box::<Snapshot>::from_response).is_ok_and(|it| it.nodes.len() == 2)
    });
    c1.ok(&["backup", "backup"]);

    site.kill("n2");
    c1.await_state(&id, "unreachable");
    eventually("the report falls back on the checkpoint", || {
        let report = report(&site, "c3", &id, Some(1));
        has_function(&report) && report.notes.concat().contains("n2 are from the last checkpoint")
    });
    c1.run("node down n2");
    assert_eq!(c1.finished(&id)["state"], "node_fail");
    site.scratch.write("go", "");
    let check = |site: &EnrolledCluster, collector: &str| {
        let report = report(site, collector, &id, Some(1));
        assert!(has_function(&report), "{collector}: {report:?}");
        assert!(report.notes.concat().contains("n2 stop at the last"), "{:?}", report.notes);
    };
    for collector in collectors {
        check(&site, collector);
    }
    eventually("the checkpoints have been archived", || {
        collectors.iter().all(|collector| checkpoints(&site, collector) == 0)
    });
    for collector in collectors {
        site.kill(collector);
    }
    site.start("c2");
    check(&site, "c2");

    site.kill("c2");
    site.kill("n1");
    fs::remove_dir_all(site.dir("c1")).unwrap();
    c1.ok(&["restore", "backup", "--name", "c1"]);
    site.start("c1");
    eventually("the backup's checkpoints are served", || {
        let answer = ask(&site, "c1", own_user(), report_request(&id, Some(1)), None);
        answer.and_then(Box::<StackReport>::from_response).is_ok_and(|it| has_function(&it))
    });
}

#[test]
fn a_final_profile_outlasts_an_outage_and_only_its_owner_sees_names() {
    let mut site = EnrolledCluster::new(1, 1);
    let c1 = site.on("c1");
    c1.compile("cc", "tests/marked_function.c", "app");
    c1.run("settings open-jobs on");
    let echo = r#"let facts = `${job} ${stacks} ${usual}`;
        let start = facts.index_of("confidential");
        let message = if start < 0 { "nothing" } else { facts.sub_string(start, 40) };
        #{ severity: "hint", message: message, advice: "-" }"#;
    c1.write("echo.rhai", echo);
    c1.run("plugin add echo.rhai");
    let id = c1.submit(&[], "./app; touch over");
    let job = id.parse().unwrap();
    eventually("the function has been sampled", || has_function(&report(&site, "c1", &id, None)));
    site.kill("n1");
    site.scratch.write("go", "");
    eventually("the job has ended", || site.scratch.path("over").exists());
    site.start("n1");
    c1.finished(&id);
    assert_eq!(report(&site, "c1", &id, None).notes.concat().find("checkpoint"), None);
    let own = c1.job(&id);
    assert!(own["functions"].to_string().contains(FUNCTION), "{own}");
    assert!(own["findings"].to_string().contains(FUNCTION), "{own}");

    let other = User { name: "other".into(), uid: 70_000 };
    for request in [Request::Job(job), Request::Profile(job, None)] {
        let seen = format!("{:?}", ask(&site, "c1", other.clone(), request, None).unwrap());
        assert!(seen.contains("echo") && !seen.contains(FUNCTION), "{seen}");
    }
    for request in [report_request(&id, None), Request::Stacks(job)] {
        let refusal = ask(&site, "c1", other.clone(), request, None);
        assert!(matches!(refusal, Err(ApiError::Forbidden(_))), "{refusal:?}");
    }

    let id = site.on("n1").run("reserve --at +2h --users nobody --for 10m --nodes 1 --cpus 1");
    let answer = ask(&site, "c1", own_user(), report_request(id.trim(), None), None);
    assert!(format!("{answer:?}").contains("A reservation has no call stacks"), "{answer:?}");
}

#[test]
fn a_checkpoint_is_taken_only_from_a_node_of_its_attempt_and_up_to_2_mib() {
    let site = EnrolledCluster::new(1, 2);
    let job = site.start_long_job("n2").parse().unwrap();
    for (node, number, bytes, is_taken) in [
        ("n1", 1, 1, false),
        ("n2", 2, 1, false),
        ("n2", 1, MAX_STACK_PROFILE_BYTES + 1, false),
        ("n2", 1, MAX_STACK_PROFILE_BYTES, true),
    ] {
        let attempt = AttemptId { job, number };
        let header = StreamHeader::Checkpoint { attempt, profile: vec![0; bytes].into() };
        let answer = call(&site.on("c1"), credentials_in(&site.dir(node)), async |connection| {
            link::exchange::<Result<(), ApiError>>(connection, &header, MAX_MESSAGE_BYTES).await
        });
        assert_eq!(answer.unwrap().is_ok(), is_taken, "{node}, attempt {number}, {bytes} bytes");
    }
    site.scratch.write("go", "");
}

/// A profile of about 100 KB, in which [`FUNCTION`] calls 700 others.
fn large_profile() -> Vec<u8> {
    let start = jiff::Timestamp::now();
    let mut recorder = Recorder::new("n1".parse().unwrap(), start, 1);
    let frame = |name: String, kind| Frame {
        name,
        module: None,
        file: None,
        line: None,
        kind,
        code: CodeKind::Program,
    };
    let command = recorder.frame(frame("app".into(), FrameKind::Command));
    let caller = recorder.frame(frame(FUNCTION.into(), FrameKind::Native));
    let key =
        ThreadKey { rank: None, step: None, command: "app".into(), thread: 0, name: "app".into() };
    let thread = recorder.thread(key);
    for index in 0..=700 {
        let name = String::from_iter((0..18).map(|_| RandomId::generate().to_string()));
        let frames = [command, caller, recorder.frame(frame(name, FrameKind::Native))];
        let stack = &frames[..if index == 0 { 2 } else { 3 }];
        let seconds = if index == 0 { 1.0 } else { 0.01 };
        let activity = Activity::Computing;
        recorder.add(Sample { thread, stack, activity, is_on_cpu: true, file: None, seconds });
    }
    recorder.end_interval(start + jiff::SignedDuration::from_secs(8), false);
    recorder.encode(&[], &[])
}

#[test]
fn stacks_expire_under_the_largest_budget_and_the_page_says_so() {
    let mut site = EnrolledCluster::new(2, 1);
    let c1 = site.on("c1");
    let ids = [(); 2].map(|()| c1.submit(&["--name", "long"], LONG_JOB));
    eventually("both jobs run", || site.starts("long") == 2);
    site.kill("n1");
    site.scratch.write("go", "");
    for id in &ids {
        let attempt = AttemptId { job: id.parse().unwrap(), number: 1 };
        let header = StreamHeader::Checkpoint { attempt, profile: large_profile().into() };
        let answer = call(&c1, credentials_in(&site.dir("n1")), async |connection| {
            link::exchange::<Result<(), ApiError>>(connection, &header, MAX_MESSAGE_BYTES).await
        });
        answer.unwrap().unwrap();
    }
    c1.run("node down n1");
    eventually("the stacks have been archived", || {
        ["c1", "c2"].iter().all(|collector| checkpoints(&site, collector) == 0)
    });
    let have_stacks = |site: &EnrolledCluster| {
        ids.each_ref().map(|id| has_function(&report(site, "c1", id, None)))
    };
    for (index, collector) in ["c1", "c2"].into_iter().enumerate() {
        assert_eq!(have_stacks(&site), [true; 2], "the largest budget decides");
        site.stop(collector);
        site.configure(collector, "[collector]\ndisk_budget = \"1M\"\n");
        site.start(collector);
        site.await_status("c1", "the budget applies", |status| {
            status["collectors"][index]["disk_budget_bytes"] == 1 << 20
        });
    }
    eventually("only the job that ended last has stacks", || {
        matches!(have_stacks(&site), [true, false] | [false, true])
    });
    for (id, has_stacks) in ids.iter().zip(have_stacks(&site)) {
        let notes = text(&c1.output(&["profile", id]).stderr);
        for text in [c1.get(&format!("/jobs/{id}")), c1.ok(&["job", id]), notes] {
            assert_eq!(text.contains("call stacks have been deleted"), !has_stacks, "{text}");
        }
    }
}
