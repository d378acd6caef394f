//! Size thresholds whose inputs take too long to build for every test run.

use std::fs::{self, File};
use std::process::Output;

use anthill_agent::connection::local_socket;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::ClientRequest;
use anthill_protocol::rpc::request::{Answer, Request};
use anthill_protocol::telemetry::metric;
use anthill_test_support::harness::{Cluster, eventually, now, refused, succeeded, text};
use anthill_transport::link;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use tokio::io::AsyncWriteExt;

use crate::fake_agent::{credentials_in, frames, upload};

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    let complaint = refused(output, 1);
    assert!(complaint.contains(cause), "{complaint:.500}");
}

/// Returns the number of rows in the first table after `start`, or 0 if the page has no such text.
fn table_rows(page: &str, start: &str) -> usize {
    let Some((_, rest)) = page.split_once(start) else { return 0 };
    let (_, body) = rest.split_once("<tbody>").unwrap();
    body.split_once("</tbody>").unwrap().0.matches("<tr").count()
}

/// Imports rows of the form `JobID|User|Start|ElapsedRaw|NodeList|NCPUS`, where `DAY` stands for a
/// recent start.
fn import_sacct(cluster: &Cluster, rows: impl IntoIterator<Item = String>) -> Output {
    let start = (Timestamp::now() - SignedDuration::from_hours(48)).strftime("%FT%T").to_string();
    let rows = rows.into_iter().map(|row| row.replace("DAY", &start) + "|COMPLETED\n");
    let title = "JobID|User|Start|ElapsedRaw|NodeList|NCPUS|State";
    cluster.write("sacct.txt", format!("{title}\n{}", String::from_iter(rows)));
    cluster.output(&["import", "sacct", "sacct.txt"])
}

#[test]
#[ignore = "submits 101 jobs"]
fn the_queues_page_has_100_rows() {
    let cluster = Cluster::start();
    let rows = |path| table_rows(&cluster.get(path), "id=\"waiting\"");
    for _ in 0..100 {
        cluster.submit(&["--hold"], "true");
    }
    assert_eq!(rows("/queue"), 100);
    assert!(!cluster.get("/queue").contains("rel=\"next\""));
    cluster.submit(&["--hold"], "true");
    assert!(cluster.get("/queue").contains("href=\"?waiting=2\" rel=\"next\""));
    assert_eq!(["/queue", "/queue?waiting=2"].map(rows), [100, 1]);
}

#[test]
#[ignore = "makes 1,001 changes"]
fn a_page_of_the_admins_log_has_1000_lines() {
    let cluster = Cluster::start();
    let page = |query: &str| {
        let request = format!("GET /api/v1/admin-log{query}");
        let (_, response) = cluster.http(&request, &cluster.bearer());
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        (serde_json::from_str::<Vec<Value>>(body).unwrap().len(), head.contains("skip=1000"))
    };
    for number in 0..1000 {
        cluster.run(&format!("user set someone --shares {}", 2 + number % 2));
    }
    assert_eq!(page(""), (1000, false));
    cluster.run("user set someone --shares 4");
    assert_eq!(["", "?skip=1000"].map(page), [(1000, true), (1, false)]);
}

#[test]
#[ignore = "runs 65 ranks"]
fn a_jobs_page_lists_32_ranks() {
    let cluster = Cluster::start();
    for tasks in [32, 33] {
        let script = format!("'{}' run --overlap --tasks {tasks} true", Cluster::binary());
        let id = cluster.submit(&[], &script);
        cluster.finished(&id);
        let page = cluster.get(&format!("/jobs/{id}"));
        assert_eq!(table_rows(&page, "class=\"section\">Ranks"), 32);
        assert_eq!(page.contains("the busiest and the idlest of"), tasks == 33);
    }
}

#[test]
#[ignore = "takes 10 s"]
fn a_jobs_charts_show_30_marks_and_only_its_timeline_shows_more() {
    let cluster = Cluster::start();
    for marks in [30, 31] {
        let anthill = Cluster::binary();
        let script = format!("for n in $(seq {marks}); do '{anthill}' mark phase$n; done; sleep 4");
        let id = cluster.submit(&[], &script);
        let job = cluster.finished(&id);
        assert_eq!(job["timeline"].as_array().unwrap().len(), marks, "{}", job["timeline"]);
        let page = cluster.get(&format!("/jobs/{id}"));
        let charts = Vec::from_iter(page.lines().filter(|line| line.contains("data-chart=")));
        let marked = Vec::from_iter(charts.iter().filter(|chart| chart.contains("phase30")));
        assert!(charts.len() > 1 && marked[0].contains("id=\"chart-timeline\""));
        assert_eq!(marked.len() > 1, marks == 30);
    }
}

#[test]
#[ignore = "starts 17 agents"]
fn the_front_page_lists_16_nodes_and_of_more_only_those_with_problems() {
    let start = |nodes| Cluster::start_with(&["--nodes", nodes, "--cpus", "4"]);
    let rows = |cluster: &Cluster| table_rows(&cluster.get("/"), "<table id=\"nodes\"");
    assert_eq!(rows(&start("16")), 16);
    let cluster = start("17");
    eventually("no healthy node is listed", || rows(&cluster) == 0);
    assert_eq!(cluster.get("/").matches("id=\"map-node-").count(), 17);
}

#[test]
#[ignore = "imports 501 jobs"]
fn the_usage_page_has_100_rows_and_links_to_the_rest() {
    let cluster = Cluster::start();
    let page = || cluster.get("/usage?by=user&from=-30d");
    let large = |number| format!("{number}|large{number}|DAY|3600|n1|8");
    let small = "1|small|DAY|60|n1|1".to_owned();
    succeeded(import_sacct(&cluster, (2..=100).map(large).chain([small])));
    assert!(page().contains(">small<") && !page().contains("page=2"));
    succeeded(import_sacct(&cluster, [large(101)]));
    let page = page();
    assert!((2..=101).all(|number| page.contains(&format!(">large{number}<"))));
    assert!(!page.contains(">small<") && page.contains("from=-30d&#38;page=2#rows"), "{page}");
    let second = cluster.get("/usage?by=user&from=-30d&page=2");
    assert!(second.contains(">small<") && second.contains("Rows 101 to 101 of 101"));
    assert!(cluster.get("/usage?page=3").contains("The list ends before this page"));
}

#[test]
#[ignore = "runs with the other large inputs"]
fn an_import_names_20_faulty_lines_and_counts_the_rest() {
    let cluster = Cluster::start();
    for count in [20, 21] {
        let rows = (1..=count).map(|number| format!("{number}|u1|soon|60|n1|1"));
        let errors = text(&import_sacct(&cluster, rows).stderr);
        assert_eq!(errors.matches("anthill: skipped").count(), 20, "{errors}");
        assert!(errors.contains(&format!("{count} lines could")), "{errors}");
    }
}

#[test]
#[ignore = "imports a job of 20,000 nodes"]
fn an_imported_job_may_have_20_000_nodes() {
    let cluster = Cluster::start();
    let import =
        |nodes| import_sacct(&cluster, [format!("{nodes}|u1|DAY|60|n[1-{nodes}]|{nodes}")]);
    let output = import(20_001);
    let errors = text(&output.stderr);
    assert!(!output.status.success() && errors.replace(',', "").contains("20000"), "{errors}");
    succeeded(import(20_000));
    assert_eq!(cluster.job("1")["nodes"].as_array().unwrap().len(), 20_000);
}

#[test]
#[ignore = "reads 1 GiB into memory"]
fn an_archives_file_is_read_only_below_1_gib() {
    let cluster = Cluster::start();
    fs::create_dir_all(cluster.path("archive/job")).unwrap();
    let file = File::create(cluster.path("archive/job/meta.json")).unwrap();
    for (bytes, cause) in [((1 << 30) - 1, "is not JSON"), (1 << 30, "is over 1 GiB")] {
        file.set_len(bytes).unwrap();
        let mut import = cluster.shell("nice -n 19 $ANTHILL import clustercockpit archive");
        let errors = text(&import.output().unwrap().stderr);
        assert!(errors.contains(cause), "{errors}");
    }
}

#[test]
#[ignore = "reads 40,000,000 lines"]
fn a_trace_may_have_20_000_000_lines() {
    let cluster = Cluster::stopped();
    let job = "1 0 0 60 1 -1 -1 1 60 -1 1 1 -1 -1 -1 -1 -1 -1\n";
    let simulate = |lines: usize| {
        cluster.write("trace.swf", "\n".repeat(lines - 1) + job);
        cluster.shell("nice -n 19 $ANTHILL simulate trace.swf --procs 1 --json").output().unwrap()
    };
    let scores: Value = serde_json::from_str(&succeeded(simulate(20_000_000))).unwrap();
    assert_eq!(scores["jobs"], 1);
    assert_refused(simulate(20_000_001), "over 20000000 lines");
}

#[test]
#[ignore = "sends 256 KiB of names"]
fn a_jobs_lists_of_nodes_may_have_256_kib() {
    let cluster = Cluster::start();
    // Each of these names takes 8 bytes with its separator, and `longer00` takes 9.
    let submit = |last| {
        let sbatch = format!("sbatch --hold --nodelist 'n[100001-132767],{last}' --wrap true");
        cluster.slurm_shell(&sbatch).output().unwrap()
    };
    // A list within the limit gets as far as the check of its names.
    assert_refused(submit("n132768"), "there is no node n100001");
    assert_refused(submit("longer00"), "list of nodes is over the limit of 256 KiB");
}

#[test]
#[ignore = "sends 120,000 series"]
fn a_chunk_may_have_60_000_series() {
    let cluster = Cluster::start();
    let send = |series: u32| {
        let values = (0..series).map(|cpu| (metric::CORE_USED.labelled("cpu", cpu), 1));
        let second = now() as i64 - 600;
        let frames = frames(second..second, &Vec::from_iter(values));
        upload(&cluster, credentials_in(&cluster.path("cluster/node-1")), &frames)
    };
    assert_eq!(send(60_000), Ok(()));
    assert!(send(60_001).unwrap_err().contains("over the limit of 60000 series"));
}

#[test]
#[ignore = "sends 16 MiB"]
fn a_request_may_have_16_mib() {
    const LIMIT: usize = 16 << 20;
    let cluster = Cluster::start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let padded = |bytes| {
        let token = Some("x".repeat(bytes));
        codec::encode(&ClientRequest { request: Request::Status, collector: None, token })
    };
    let overhead = padded(1 << 20).len() - (1 << 20);
    let refusal = |bytes: usize| {
        let answer = runtime.block_on(async {
            let mut stream =
                local_socket::connect(&cluster.path("cluster/collector-1")).await.unwrap();
            stream.write_u32(bytes as u32).await.unwrap();
            // The daemon may reject the request before it has read all of it.
            let _ = stream.write_all(&padded(bytes - overhead)).await;
            link::receive::<Answer>(&mut stream, 1 << 20).await.unwrap()
        });
        answer.err().unwrap().to_string()
    };
    // At the limit, the request is read as far as its token, which is only padding.
    let [at_limit, past_limit] = [LIMIT, LIMIT + 1].map(refusal);
    assert!(at_limit.contains("ANTHILL_TOKEN"), "{at_limit:.500}");
    assert!(past_limit.contains("over the limit of 16777216"), "{past_limit:.500}");
}

#[test]
#[ignore = "needs root, for a small file system in a private mount namespace"]
fn doctor_reports_a_directory_with_under_256_mib_free() {
    let cluster = Cluster::stopped();
    fs::create_dir(cluster.path("small")).unwrap();
    let status = |mib| {
        let script = format!(
            "unshare --mount sh -ec 'mount -t tmpfs -o size={mib}m tmpfs small
            ANTHILL_DIR=$PWD/small/cluster $ANTHILL doctor --json'"
        );
        let output = cluster.shell(&script).output().unwrap();
        let checks: Vec<Value> = serde_json::from_slice(&output.stdout).unwrap();
        checks.into_iter().find(|check| check["check"] == "folder").unwrap()["status"].take()
    };
    assert_eq!([256, 255].map(status), ["ok", "problem"]);
}
