//! Sets up a real machine with the shipped systemd units. This test changes the system that it runs
//! on.

use std::fs;
use std::process::{Command, Output};

use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, is_alive, kill_and_wait, succeeded,
};
use serde_json::Value;

fn systemctl(arguments: &[&str]) -> String {
    succeeded(Command::new("systemctl").args(arguments).output().unwrap())
}

#[test]
#[ignore = "needs a throwaway machine with systemd"]
fn restarting_the_agent_leaves_its_jobs_running_and_limited() {
    assert!(std::env::var_os("ANTHILL_TEST_THROWAWAY").is_some(), "this test enrols the machine");
    let scratch = Cluster::stopped();
    let run = |arguments: &[&str]| -> Output {
        scratch.command(arguments).env_remove("ANTHILL_DIR").output().unwrap()
    };
    let anthill = |arguments: &[&str]| succeeded(run(arguments));
    let json = |arguments: &[&str]| -> Value {
        serde_json::from_str(&anthill(&[arguments, &["--json"]].concat())).unwrap()
    };
    anthill(&["init", "--name", "head", "--address", "127.0.0.1"]);
    anthill(&["join", &anthill(&["invite", "head"])]);
    assert_eq!(
        systemctl(&["is-enabled", "anthill-collector", "anthill-agent"]),
        "enabled\nenabled\n"
    );
    eventually("the node is up", || json(&["nodes"])[0]["state"] == "up");
    assert_eq!(json(&["nodes"])[0]["containment"], "cgroup_v2");
    assert!(!run(&["submit", "--", "true"]).status.success(), "root's jobs need the node's leave");

    fs::create_dir_all("/etc/anthill/plugins").unwrap();
    let command = "[commands.note]\ncommand = ['/bin/sh', '-c', 'id -u >/dev/shm/uid']";
    fs::write("/etc/anthill/plugins/note.toml", command).unwrap();
    scratch.write("note.rhai", r#"fn fires(node) { true } fn on_fire(node) { run("note") }"#);
    anthill(&["plugin", "add", "note.rhai"]);
    let mut action = Value::Null;
    eventually("the collector has tried the command", || {
        let alerts = json(&["alerts"]);
        let note = alerts.as_array().unwrap().iter().find(|alert| alert["plugin"] == "note");
        action = note.map_or(Value::Null, |alert| alert["actions"][0].clone());
        action["outcome"].as_str().is_some_and(|outcome| outcome != "waiting")
    });
    assert_eq!(action["outcome"], "done", "{action}");
    assert_eq!(fs::read_to_string("/dev/shm/uid").unwrap(), "65534\n");

    let config = fs::read_to_string("/etc/anthill/anthill.toml").unwrap();
    fs::write(
        "/etc/anthill/anthill.toml",
        config.replace("#allow_root_jobs = false", "allow_root_jobs = true"),
    )
    .unwrap();
    systemctl(&["restart", "anthill-agent"]);
    let submit = |name: &str, options: &[&str], then: &str| {
        let script = format!("echo $$ >{name}; until [ -e go ]; do sleep 0.2; done; {then}");
        let arguments =
            [&["submit", "--cpus", "1"], options, &["--", "sh", "-c", &script]].concat();
        let mut id = Vec::new();
        eventually("the job is taken", || {
            id = run(&arguments).stdout;
            !id.is_empty()
        });
        (String::from_utf8(id).unwrap().trim().to_owned(), scratch.pid_in(name))
    };
    let greedy = submit("greedy", &["--mem", "64M"], &format!("exec {} hog 200", *WORKLOAD));
    let modest = submit("modest", &[], "exit 7");

    let main_pid = || systemctl(&["show", "--property=MainPID", "--value", "anthill-agent"]);
    let before = main_pid();
    systemctl(&["restart", "anthill-agent", "anthill-collector"]);
    systemctl(&["stop", "anthill-agent"]);
    assert!(is_alive(greedy.1) && is_alive(modest.1));
    systemctl(&["start", "anthill-agent"]);
    assert_ne!(main_pid(), before);
    eventually("the jobs are adopted", || {
        run(&["job", &modest.0]).status.success() && json(&["job", &modest.0])["state"] == "running"
    });

    let cgroup = fs::read_to_string(format!("/proc/{}/cgroup", greedy.1)).unwrap();
    let cgroup = format!("/sys/fs/cgroup{}", cgroup.trim().strip_prefix("0::").unwrap());
    assert!(cgroup.contains("/anthill-jobs.service/"), "{cgroup}");
    let limits = ["memory.max", "cpu.max"]
        .map(|file| fs::read_to_string(format!("{cgroup}/{file}")).unwrap());
    assert_eq!(limits, ["67108864\n", "100000 100000\n"]);
    let max_processes = fs::read_to_string(format!("{cgroup}/pids.max")).unwrap();
    assert!(max_processes.trim().parse::<u32>().is_ok(), "{max_processes}");

    // Running jobs outlive the unit's own process, and the unit restarts when they have gone.
    let holder = || systemctl(&["show", "--property=MainPID", "--value", "anthill-jobs"]);
    let agent = main_pid();
    let first_holder = holder();
    kill_and_wait(first_holder.trim().parse().unwrap());
    scratch.write("go", "");
    run(&["wait", &greedy.0, &modest.0]);
    assert_eq!(json(&["job", &greedy.0])["state"], "out_of_memory");
    assert_eq!(json(&["job", &modest.0])["exit_code"], 7);
    eventually("the unit has restarted", || !["0\n", &first_holder].contains(&&*holder()));
    anthill(&["run", "--", "true"]);

    // The agent starts the unit if systemd does not restart it.
    fs::create_dir("/etc/systemd/system/anthill-jobs.service.d").unwrap();
    fs::write("/etc/systemd/system/anthill-jobs.service.d/a.conf", "[Service]\nRestart=no")
        .unwrap();
    systemctl(&["daemon-reload"]);
    kill_and_wait(holder().trim().parse().unwrap());
    eventually("the unit has stopped", || !fs::exists("/run/anthill-jobs/shelter").unwrap());
    anthill(&["run", "--", "true"]);
    assert_eq!(json(&["nodes"])[0]["state"], "up");
    assert_eq!(main_pid(), agent);

    systemctl(&["stop", "anthill-agent"]);
    anthill(&["join", &anthill(&["invite", "head", "--replace", "--role", "workstation"])]);
    eventually("its jobs are idle beside all other work", || {
        fs::read_to_string("/sys/fs/cgroup/anthill.slice/cpu.idle").is_ok_and(|it| it == "1\n")
    });
    assert!(
        anthill_test_support::harness::text(&run(&["doctor"]).stdout)
            .contains("yield the CPU to all other work")
    );
    systemctl(&["stop", "anthill-agent", "anthill-collector"]);
}
