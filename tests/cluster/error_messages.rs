//! Checks that bad input gets one clear sentence of explanation.

use std::net::{TcpListener, UdpSocket};

use anthill_test_support::harness::{Cluster, kill_and_wait};

#[test]
fn a_bad_option_is_explained() {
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
        ("invite n1 --role boss", "write node, workstation or collector"),
        ("invite rack --hosts n[9-1]", "is not a list of"),
        ("init --address head:port", "is not an address"),
        ("settings retention 30", "write a duration"),
    ] {
        cluster.refuses(command, 2, cause);
    }
    assert!(!cluster.path("cluster").exists());
}

#[test]
fn an_unknown_job_or_one_that_cannot_run_is_explained() {
    let cluster = Cluster::start_with(&["--cpus", "4", "--mem", "1G"]);
    for command in ["job", "wait", "cancel", "logs", "report", "open", "query load1 --job"] {
        cluster.refuses(&format!("{command} 99"), 1, "there is no job 99");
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
        ("jobs --collector c9", "there is no collector c9; this cluster has collector-1"),
        ("invite n1", "a local cluster has only the machines that `anthill up` starts"),
        ("settings replicas 1", "replicas must be from 2"),
        ("node drain n9", "there is no node n9"),
        ("init", "holds a local cluster"),
    ] {
        cluster.refuses(command, 1, cause);
    }
    assert_eq!(cluster.json(&["jobs", "--all"]), serde_json::json!([]));
}

#[test]
fn a_port_in_use_is_explained() {
    let cluster = Cluster::stopped();
    let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
    let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
    for port in [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port()) {
        cluster.refuses(
            &format!("up --detach --port {port}"),
            1,
            &format!("port {port} is in use"),
        );
    }
    assert_eq!(cluster.processes(), [""; 0]);
}

#[test]
fn a_port_is_no_longer_in_use_once_down_has_returned() {
    let cluster = Cluster::stopped();
    for _ in 0..20 {
        cluster.run("up --detach --port 0");
        let address = cluster.address();
        cluster.run("down");
        UdpSocket::bind(address).unwrap();
    }
}

#[test]
fn an_unreachable_cluster_is_explained() {
    let cluster = Cluster::stopped();
    for command in ["status", "jobs", "job 1", "submit -- true"] {
        cluster.refuses(command, 1, "no cluster is running");
    }
    cluster.ok(&["up", "--detach", "--port", "0"]);
    let agent = cluster.pid("nodes");
    let collector = cluster.pid("collectors");
    kill_and_wait(agent);
    assert_eq!(cluster.json(&["status"])["nodes"][0]["pid"], serde_json::Value::Null);
    cluster.ok(&["up", "--detach"]);
    kill_and_wait(collector);
    cluster.refuses("submit -- true", 1, "unreachable because no collector is running");
}

#[test]
fn a_step_warns_of_each_job_option_that_it_ignores() {
    let cluster = Cluster::start();
    let options = "--reservation r1 --mail me --kind io --workstations \
                   --prefer-nodes node-1 --prefer-wait 1m --near 1";
    let run = format!("'{}' run", Cluster::binary());
    let id = cluster.submit(&[], &format!("{run} true 2>quiet && {run} {options} true 2>warnings"));
    assert_eq!(cluster.finished(&id)["state"], "completed", "{}", cluster.read("warnings"));
    assert_eq!(cluster.read("quiet"), "");
    let warnings = cluster.read("warnings");
    for option in options.split(' ').filter(|word| word.starts_with("--")) {
        assert!(warnings.contains(&format!("warning: {option} is ignored")), "{warnings}");
    }
}

#[test]
fn help_offers_on_and_off_without_listing_true_and_false() {
    let help = Cluster::stopped().run("policy --help");
    assert!(help.contains("--by-kind <on|off>") && !help.contains("true, false"), "{help}");
}
