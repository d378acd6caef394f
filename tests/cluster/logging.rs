//! The log filter, from `ANTHILL_LOG` and from `log` in `anthill.toml`.

use std::fs;

use anthill_test_support::enrolled::{DEFAULT_AGENT_CONFIG, EnrolledCluster};
use anthill_test_support::harness::{Cluster, eventually, refused, succeeded, text};

const UP: [&str; 6] = ["up", "--detach", "--port", "0", "--cpus", "4"];
const COLLECTOR_LOG: &str = "cluster/collector-1/daemon.log";
const HEALTH_CHECK_LINE: &str = "http{method=GET path=/healthz}";

#[test]
fn requests_are_logged_only_when_asked_for_and_without_their_secrets() {
    let cluster = Cluster::start();
    cluster.get("/healthz");
    cluster.ok(&["down"]);
    let log = cluster.read(COLLECTOR_LOG);
    assert!(log.contains("collector ready"), "{log}");
    assert!(!log.contains("DEBUG") && !log.contains(" openraft::"), "{log}");

    succeeded(cluster.command(&UP).env("ANTHILL_LOG", "debug,openraft=info").output().unwrap());
    let bearer = cluster.bearer();
    let link = cluster.run("open --print");
    let code = link.split_once("code=").unwrap().1;
    assert_eq!(cluster.http("GET /api/v1/jobs?name=private", &bearer).0, 200);
    assert_eq!(cluster.http(&format!("GET /queue?code={code}"), "").0, 303);

    let log = cluster.read(COLLECTOR_LOG);
    for (path, status) in [("/api/v1/jobs", 200), ("/queue", 303)] {
        let span = format!("http{{method=GET path={path}}}");
        let status = format!("status={status}");
        assert!(log.lines().any(|line| line.contains(&span) && line.contains(&status)), "{log}");
    }
    assert!(log.contains(" openraft::"), "{log}");
    for secret in ["name=private", code, bearer.rsplit(' ').next().unwrap()] {
        assert!(!log.contains(secret), "{secret} is in {log}");
    }
}

#[test]
fn the_variable_replaces_the_setting() {
    let mut cluster = EnrolledCluster::new(1, 1);
    let mut logged_health_checks = |variable: &str| {
        cluster.stop("c1");
        cluster.configure("c1", "log = 'anthill_web=debug'");
        cluster.variables = vec![("ANTHILL_LOG", variable.into())];
        cluster.start("c1");
        assert_eq!(cluster.on("c1").http("GET /healthz", "").0, 200);
        cluster.log("c1").matches(HEALTH_CHECK_LINE).count()
    };
    assert_eq!(logged_health_checks("info"), 0);
    assert_eq!(logged_health_checks(""), 1);
}

#[test]
fn an_agents_setting_reaches_its_supervisors_but_not_its_jobs() {
    let mut cluster = EnrolledCluster::new(1, 1);
    cluster.stop("n1");
    cluster.configure("n1", &format!("log = 'debug'\n[agent]\n{DEFAULT_AGENT_CONFIG}"));
    cluster.start("n1");
    cluster.await_health();

    let node = cluster.on("n1");
    let script = "env >env; echo $PPID >supervisor; until [ -e go ]; do sleep 0.1; done";
    let mut submit = node.command(&["submit", "--", "sh", "-c", script]);
    let id = succeeded(submit.env_remove("ANTHILL_LOG").output().unwrap());
    let supervisor = node.pid_in("supervisor");
    let inherited = fs::read(format!("/proc/{supervisor}/environ"));
    node.write("go", "");
    assert_eq!(node.finished(id.trim())["state"], "completed");
    assert!(text(&inherited.unwrap()).split('\0').any(|pair| pair == "ANTHILL_LOG=debug"));
    assert!(!node.read("env").contains("ANTHILL_LOG"));
}

#[test]
fn a_bad_filter_is_explained() {
    let cluster = Cluster::stopped();
    let why = refused(cluster.command(&UP).env("ANTHILL_LOG", "anthill=loud").output().unwrap(), 1);
    assert!(why.contains(r#"ANTHILL_LOG: "anthill=loud" is not a log filter"#), "{why}");
    eventually("no daemon is left", || cluster.processes().is_empty());

    let enrolled = EnrolledCluster::empty(None);
    enrolled.configure("c1", "log = 'debgu'");
    for daemon in ["collector", "agent"] {
        let cause = r#"`log` in anthill.toml: "debgu" is not a log filter"#;
        enrolled.on("c1").refuses(daemon, 1, cause);
    }
}
