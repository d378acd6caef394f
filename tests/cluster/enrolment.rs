//! Enrolling machines, and keeping them enrolled.

use std::fs;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anthill_test_support::enrolled::{DEFAULT_AGENT_CONFIG, EnrolledCluster};
use anthill_test_support::harness::{let_seconds_pass, named, now, succeeded};

use crate::fake_agent::credentials_in;

#[test]
fn enrolment_and_renewal_go_on_without_the_machine_that_ran_init() {
    let mut site = EnrolledCluster::new(3, 0);
    site.on("c1").ok(&["settings", "certificate-lifetime", "15s"]);
    let invitation = site.invite("n1", "c1", &[]);
    site.kill("c1");
    fs::remove_dir_all(site.scratch.path("c1")).unwrap();
    site.configure("n1", &format!("[agent]\n{DEFAULT_AGENT_CONFIG}"));
    assert!(site.enrolling("n1", &["join", &invitation]).status.success());
    site.start("n1");
    site.add("n2", "c2", &[]);

    let first_expiry = credentials_in(&site.dir("n2")).expires_at().as_second() as f64;
    assert!(first_expiry < now() + 16.0);
    let_seconds_pass(first_expiry + 1.0 - now());
    for machine in ["c2", "n1"] {
        assert!(
            (now()..now() + 16.0)
                .contains(&(credentials_in(&site.dir(machine)).expires_at().as_second() as f64))
        );
        site.kill(machine);
        site.start(machine);
    }
    site.await_health();
    let n1 = site.on("n1");
    assert_eq!(n1.finished(&n1.submit(&["--on", "n1"], "true"))["state"], "completed");
    assert_eq!(n1.run("run --on n1 printenv ANTHILL_NODE"), "n1");
    assert_eq!(site.on("c2").run("run --on n2 printenv ANTHILL_NODE"), "n2");
    n1.refuses("down", 1, "this machine is enrolled");
}

#[test]
fn a_diskless_node_joins_at_each_boot_until_it_is_revoked() {
    let mut site = EnrolledCluster::new(1, 0);
    let c1 = site.on("c1");
    let file = site.scratch.path("credential");
    site.scratch.write("credential", site.invite("rack", "c1", &["--hosts", "n[1-2]"]));
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    let boot = |site: &mut EnrolledCluster, node: &str| {
        let _ = fs::remove_dir_all(site.scratch.path(node));
        site.configure(
            node,
            &format!("[agent]\ncredential = {file:?}\nname = {node:?}\n{DEFAULT_AGENT_CONFIG}"),
        );
        site.spawn(node);
    };
    let is_refused = |site: &mut EnrolledCluster, node: &str, cause: &str| {
        boot(site, node);
        assert!(!site.exited(node) && site.log(node).contains(cause), "{}", site.log(node));
    };
    boot(&mut site, "n1");
    site.await_health();
    let before = site.start_long_job("n1");
    site.kill("n1");
    anthill_agent::jobs::watchdog::stop_jobs(&site.dir("n1"));
    anthill_test_support::harness::eventually("the job is gone", || {
        anthill_agent::jobs::watchdog::running_jobs(&site.dir("n1")) == 0
    });
    boot(&mut site, "n1");
    assert_eq!(c1.finished(&before)["reason"], "n1 reconnected without its saved job state");
    assert_eq!(c1.finished(&c1.submit(&[], "true"))["state"], "completed");
    assert_eq!(site.starts("n1"), 1);

    is_refused(&mut site, "n3", "n3 is not among the credential's hosts");
    c1.ok(&["revoke", "node", "n1"]);
    site.kill("n1");
    is_refused(&mut site, "n1", "n1 has been revoked");
    c1.ok(&["revoke", "invitation", "rack"]);
    is_refused(&mut site, "n2", "has been revoked");
    assert!(named(&site.status("c1")["nodes"], "n2").is_null());
}

#[test]
fn a_fault_in_the_configuration_is_named_with_its_line() {
    let site = EnrolledCluster::empty(None);
    for (text, cause) in [
        ("[agent]\n\ncpu = 4\n", "line 3: unknown field `cpu`"),
        ("\u{feff}# A comment\r\n[agent]\r\nmemory = \"lots\"\r\n", "line 3: write a size"),
        ("[collector]\nlisten = \"head\"\n", "line 2: write an IP address"),
        ("[agent]\ncpus = 0\n", "line 2: write a whole number"),
        ("[agent]\ncollectors = [\n\"a b\"]\n", "is not an address"),
        ("[agent\n", "line 1"),
    ] {
        site.configure("n1", text);
        site.on("n1").refuses("agent", 1, cause);
    }
    site.configure("n1", "");
    site.on("n1").refuses("agent", 1, "this machine is not a node");
    site.on("n1").refuses("status", 1, "does not answer");
}

#[test]
fn standard_input_may_be_a_socket() {
    let through_socket = |mut command: Command, text: &str| {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        ours.write_all(text.as_bytes()).unwrap();
        drop(ours);
        succeeded(command.stdin(OwnedFd::from(theirs)).output().unwrap())
    };
    let mut site = EnrolledCluster::new(1, 0);
    site.configure("n1", &format!("[agent]\n{DEFAULT_AGENT_CONFIG}"));
    through_socket(site.on_network("n1", &["join", "-"]), &site.invite("n1", "c1", &[]));
    site.start("n1");
    site.await_health();
    let id = through_socket(site.on_network("n1", &["submit", "-"]), "#!/bin/sh\nexit 3\n");
    assert_eq!(site.on("n1").finished(id.trim())["exit_code"], 3);
}
