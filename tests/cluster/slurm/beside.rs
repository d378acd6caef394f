//! Anthill monitoring the jobs of a real Slurm.

use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, WORKLOAD, eventually, named, number, succeeded, text,
};
use anthill_test_support::namespaces::Network;
use serde_json::{Value, json};

use super::daemons::{Slurm, on_host};

struct BesideSlurm {
    /// This field comes first so that Slurm is stopped before its directory is removed.
    slurm: Slurm,
    site: EnrolledCluster,
    cluster: Cluster,
}

impl BesideSlurm {
    fn start() -> Self {
        let mut site = EnrolledCluster::empty(Some(Network::create()));
        let slurm = Slurm::start(&site, true);
        site.variables.push(("SLURM_CONF", slurm.config.clone()));
        site.configure("c1", "[collector]\nslurm_interval = 1");
        let site = site.with(1, 2);
        let cluster = site.on("c1");
        cluster.ok(&["settings", "scheduler", "slurm"]);
        Self { slurm, site, cluster }
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        succeeded(self.slurm.shell(&self.site, script).output().unwrap()).trim().into()
    }

    #[track_caller]
    fn submit(&self, options: &str, script: &str) -> String {
        self.cluster.write("job.sh", format!("#!/bin/sh\n{script}\n"));
        self.run(&format!("sbatch --parsable {options} job.sh"))
    }

    #[track_caller]
    fn await_state(&self, id: &str, state: &str) -> Value {
        eventually(&format!("job {id} is {state}"), || {
            self.cluster.try_json(&["job", id])["state"] == state
        });
        self.cluster.job(id)
    }

    /// Returns the CPU seconds that the kernel reported to the job's programs, which printed them.
    fn reported_cpu_seconds(&self, id: &str) -> f64 {
        let log = self.cluster.read(&format!("slurm-{id}.out"));
        log.lines().filter_map(|line| line.strip_prefix("cpu ")?.parse::<f64>().ok()).sum()
    }
}

#[test]
#[ignore = "needs root and Slurm"]
fn a_slurm_job_has_functions_and_stacks() {
    let beside = BesideSlurm::start();
    let cluster = &beside.cluster;
    crate::stacks::build(cluster, "program", "");
    // Slurm's jobs are discovered by polling, so the work waits until the job is being sampled.
    let script = "./program deadlock 600 & until [ -e go ]; do sleep 0.2; done; kill $!
        exec ./program solve 2";
    let id = beside.submit("-w n1", script);
    eventually("its stack shows", || {
        text(&cluster.output(&["stacks", &id]).stdout).contains("exchange")
    });
    cluster.write("go", "");
    beside.await_state(&id, "completed");
    eventually("its whole profile is in", || {
        cluster.try_json(&["profile", &id])["cpu_seconds"].as_f64().is_some_and(|used| used > 1.7)
    });
    crate::stacks::assert_solve_is_profiled(cluster, &id);
}

#[test]
#[ignore = "needs root and Slurm"]
fn slurm_jobs_are_measured_separately_and_even_the_shortest_is_listed() {
    let mut beside = BesideSlurm::start();
    let cluster = beside.site.on("c1");
    let workload = &*WORKLOAD;
    let linger = "until [ -e restarted ]; do sleep 1; done; echo the last line";
    let busy = beside.submit("-w n1 -J 'a|b\nc' -t 5", &format!("{workload} spin 4; {linger}"));
    let roomy = beside
        .submit("-w n1 --mem 400", &format!("{workload} spike 200 & {workload} spin 1.5; wait"));
    // Sleep around the work: a rate needs a sample on either side of it, and Slurm's jobs are
    // discovered by polling.
    let step = format!("srun sh -c 'sleep 1.5; {workload} spin 1.5; sleep 1.5'");
    let wide = beside.submit("-N2 -n2", &format!("{step}; sleep 1; {step}"));
    let short = beside.submit("-w n2 -a 4-5", "exit 3");
    beside.await_state(&busy, "running");
    beside.site.kill("n1");
    beside.site.start("n1");
    cluster.write("restarted", "");

    let jobs = [&busy, &roomy, &wide].map(|id| beside.await_state(id, "completed"));
    for job in &jobs {
        let ours = number(&job["usage"]["cpu_seconds"]);
        let kernels = beside.reported_cpu_seconds(job["id"].as_str().unwrap());
        println!("job {}: {ours} s, against {kernels} s", job["id"]);
        assert!((ours / kernels - 1.0).abs() < 0.05, "{kernels}: {job}");
    }
    let peaks = jobs.each_ref().map(|job| number(&job["usage"]["memory_peak_bytes"]) / 1048576.0);
    assert!(peaks[0] < 20.0 && (195.0..220.0).contains(&peaks[1]), "{peaks:?}");
    let [first, _, parallel] = &jobs;
    assert_eq!(
        json!([first["name"], first["requested"]["time_seconds"], first["commands"][0]["name"]]),
        json!(["a|b\nc", 300, "workload"])
    );
    let ranks = parallel["ranks"].as_array().unwrap().iter();
    assert_eq!(
        Vec::from_iter(
            ranks
                .map(|rank| (rank["node"].as_str().unwrap(), number(&rank["cpu_seconds"]).round()))
        ),
        [("n1", 3.0), ("n2", 3.0)]
    );
    eventually("its samples are in", || {
        let points = cluster.points(&["cpu_used_cores", "--job", &wide, "--node", "n2"]);
        (2.5..3.5).contains(&points.iter().filter_map(|(_, cores)| *cores).sum::<f64>())
    });
    assert!(cluster.ok(&["logs", &busy]).ends_with("the last line\n"));
    let page =
        succeeded(beside.site.on_network("c1", &["report", &busy, "-o", "-"]).output().unwrap());
    assert!(page.contains("run by Slurm") && page.contains("Memory, at its peak"));
    let task = beside.await_state(&format!("{short}_4"), "failed");
    assert_eq!(
        json!([task["exit_code"], task["slurm_id"], task["nodes"]]),
        json!([3, format!("{short}_4"), ["n2"]])
    );
    beside.await_state(&format!("{short}_5"), "failed");
    let usage = &cluster.json(&["usage", "--by", "user"])[0];
    assert!(usage["jobs"] == 5 && number(&usage["cpu_seconds"]) > 11.0, "{usage}");

    let greedy = beside.submit("--mem 50", &format!("{workload} hog 200"));
    assert_eq!(
        beside.await_state(&greedy, "out_of_memory")["findings"][0]["kind"],
        "out_of_memory"
    );

    // Importing all of Slurm's own accounting must find nothing new.
    eventually("its accounts have them all", || {
        beside
            .run("sacct -nXP -o end -S 2020-01-01")
            .lines()
            .filter(|end| end.contains(':'))
            .count()
            == 6
    });
    let print = "sacct --allusers --duplicates --parsable --starttime 2020-01-01 --format ALL";
    for delimiter in ["'|'", "'|52817|'"] {
        beside.run(&format!("{print} --delimiter {delimiter} >accounts"));
        let counts = cluster.json(&["import", "sacct", "accounts"]);
        assert_eq!(json!([counts["imported"], counts["already_there"]]), json!([0, 6]));
    }
    beside.run("sed -zi 's/a|b\\nc/a/' accounts");
    assert_eq!(cluster.json(&["import", "sacct", "accounts"])["imported"], 1, "one was renamed");
    let imported = cluster.job("1");
    assert_eq!(
        json!([imported["started_at"], imported["allocation"][0]["cpus"]]),
        json!([first["started_at"], 1])
    );
}

#[test]
#[ignore = "needs root and Slurm"]
fn actions_of_users_and_reactions_reach_slurm_and_an_outage_loses_nothing() {
    let mut beside = BesideSlurm::start();
    let cluster = beside.site.on("c1");
    let state = |node: &str| named(&cluster.json(&["nodes"]), node)["state"].clone();
    cluster.ok(&["node", "drain", "n2", "--reason", "a \"fan\"; $(x)"]);
    assert!(beside.run("sinfo -h -n n2 -o '%T %E'").starts_with("drained a \"fan\"; $(x)"));
    beside.run("scontrol update nodename=n2 state=resume");
    eventually("n2 is up", || state("n2") == "up");
    cluster.refuses("node resume n2", 1, "scontrol failed");

    let array = beside.submit("-w n1 -a 1-2", "sleep 600");
    let [first, last] = [1, 2].map(|index| format!("{array}_{index}"));
    for task in [&first, &last] {
        drop(beside.await_state(task, "running"));
    }
    assert_eq!(named(&cluster.json(&["nodes"]), "n1")["cpus_allocated"], 2);
    let doctor = text(&beside.site.on_network("n1", &["doctor"]).output().unwrap().stdout);
    assert!(
        doctor
            .lines()
            .any(|line| line.starts_with("slurm's cgroups") && line.ends_with("cgroup v1")),
        "{doctor}"
    );
    // The last task has the array's own job number, and cancelling it must not cancel the others.
    cluster.ok(&["cancel", &last]);
    beside.await_state(&last, "cancelled");
    assert_eq!(beside.run("squeue -h -t R -o %i"), first);
    beside.run(&format!("scontrol suspend {first}"));
    beside.await_state(&first, "suspended");
    beside.run(&format!("scontrol resume {first}"));
    beside.await_state(&first, "running");
    cluster.ok(&["requeue", &first]);
    assert_eq!(
        beside.await_state(&first, "pending")["earlier_attempts"].as_array().unwrap().len(),
        1
    );
    cluster.ok(&["cancel", &first]);

    // `squeue` shows this requeued task only within the row of the pending tasks.
    let throttled = beside.submit("-a 1-9%1 --gres gpu:2", "sleep 600");
    let task = format!("{throttled}_1");
    let requested = &beside.await_state(&task, "running")["requested"];
    assert_eq!(json!([requested["gpus"], requested["exclusive"]]), json!([2, false]));
    beside.run(&format!("scontrol requeue {task}"));
    assert_eq!(
        beside.await_state(&task, "pending")["earlier_attempts"].as_array().unwrap().len(),
        1
    );
    assert!(!beside.run("squeue -h -o %i").lines().any(|id| id == task));
    beside.run(&format!("scancel {throttled}"));
    beside.await_state(&task, "cancelled");
    let whole = beside.submit("--exclusive", "true");
    assert_eq!(beside.await_state(&whole, "completed")["requested"]["exclusive"], true);

    cluster.add_reaction("stop", r#"fn fires(job) { job.name == "bad" && job.value("processes") > 0 } fn on_fire(job) { cancel(); }"#);
    cluster.add_reaction("out", r#"const CLEAR_HOLD = "1s"; fn fires(node) { node.name == "n2" && node.value("jobs") > 0 } fn on_fire(node) { drain(); } fn on_recover(node) { resume(); }"#);
    let kept = beside.submit("-w n2", "until [ -e go ]; do sleep 0.1; done");
    let bad = beside.submit("-w n1 -J bad", "sleep 600");
    beside.await_state(&bad, "cancelled");
    eventually("Slurm drains n2", || beside.run("sinfo -h -p main -n n2 -o %T") == "draining");
    cluster.write("go", "");
    beside.await_state(&kept, "completed");
    eventually("Slurm resumes n2", || beside.run("sinfo -h -p main -n n2 -o %T") == "idle");

    beside.site.kill("c1");
    let unseen = beside.submit("-W -w n1", &format!("{} spin 2", *WORKLOAD));
    beside.site.start("c1");
    let job = beside.await_state(&unseen, "completed");
    assert!(
        (number(&job["usage"]["cpu_seconds"]) / beside.reported_cpu_seconds(&unseen) - 1.0).abs()
            < 0.05,
        "{job}"
    );
    eventually("its samples are in", || {
        cluster.points(&["processes", "--job", &unseen]).iter().any(|(_, n)| n.is_some())
    });

    // If Slurm's cgroups are hidden from a node, `doctor` there says so.
    let hidden = beside.submit("-w n1", "sleep 600");
    beside.await_state(&hidden, "running");
    let doctor = format!(
        "unshare --mount sh -c 'mount -t tmpfs tmpfs /sys/fs/cgroup; {} doctor'",
        Cluster::binary()
    );
    let doctor = on_host(&beside.site, "n1", &doctor).output().unwrap();
    assert!(
        !doctor.status.success()
            && text(&doctor.stdout).contains("not in a layout that Anthill knows")
    );

    // After a switch to the built-in scheduler, job ids continue from Slurm's.
    cluster.ok(&["settings", "scheduler", "builtin"]);
    let own = cluster.submit(&[], "true");
    assert_eq!(own.parse::<u32>(), hidden.parse().map(|id: u32| id + 1));
    assert_eq!(cluster.finished(&own)["state"], "completed");
}

/// A wrapper that stands in for a user who reads each command line as it runs, and at once renames
/// a job to contain the separator that was on it. The real command then runs.
const SPY: &str = r#"#!/bin/sh
separator=$(echo "$*" | grep -oE '[|][0-9a-f]{16}[|]' | head -n 1)
if [ -n "$separator" ] && [ -e "$0.victim" ]; then
    scontrol update "jobid=$(cat "$0.victim")" "name=x${separator}forged"
    until /usr/bin/sacct -nXP -o jobname | grep -qF "$separator"; do sleep 0.1; done
fi
exec "/usr/bin/${0##*/}" "$@"
"#;

#[test]
#[ignore = "needs root and Slurm"]
fn a_name_forges_nothing_and_a_job_that_slurm_forgot_is_fetched_from_its_accounts() {
    let mut beside = BesideSlurm::start();
    let cluster = beside.site.on("c1");
    cluster.write("spy", SPY);
    beside.run(
        "mkdir commands; cd commands; ln -s /usr/bin/sinfo /usr/bin/scontrol /usr/bin/scancel .
         install ../spy squeue; install ../spy sacct",
    );
    let commands = cluster.path("commands");
    beside.site.configure(
        "c1",
        &format!("[collector]\nslurm_interval = 1\nslurm_commands = {commands:?}"),
    );
    let victim = beside.submit("-J plain", "sleep 600");
    let forgotten = beside.submit("-J 'a|b'", "until [ -e go ]; do sleep 0.1; done; exit 3");
    beside.await_state(&forgotten, "running");

    beside.site.kill("c1");
    cluster.write("go", "");
    let is_failed = format!("sacct -nXP -j {forgotten} -o state");
    eventually("its accounts have the end", || beside.run(&is_failed) == "FAILED");
    // Hide the job from `squeue`, as Slurm's controller would after five minutes.
    let others = format!("exec /usr/bin/squeue --jobs={victim} \"$@\"");
    cluster.write("commands/squeue", SPY.replace("exec \"/usr/bin/${0##*/}\" \"$@\"", &others));
    cluster.write("commands/squeue.victim", &victim);
    cluster.write("commands/sacct.victim", &victim);
    beside.site.start("c1");
    eventually("the answer of sacct is refused", || {
        let problem = &cluster.try_json(&["status"])["slurm_problem"];
        problem.as_str().is_some_and(|problem| problem.contains("sacct"))
    });
    assert_eq!(cluster.job(&forgotten)["state"], "running");
    assert_eq!(cluster.job(&victim)["partition"], "main");

    beside.run("rm commands/sacct.victim");
    let job = beside.await_state(&forgotten, "failed");
    assert_eq!(json!([job["name"], job["exit_code"]]), json!(["a|b", 3]));
}
