//! Slurm's commands on a local cluster. `in_place` compares them with the real ones.

use anthill_test_support::harness::{Cluster, current_user_name, eventually, now, refused, text};

use crate::receivers::Receiver;

#[test]
fn nextflows_calls_submit_poll_warn_and_cancel() {
    let cluster = Cluster::start();
    let script = |more: &str, body: &str| {
        let directives = "-J nf-align_(1)\n-o .command.log\n--no-requeue\n--signal B:USR2@30\n-c 2\n--mem 64M\n-p default -A default";
        let directives = format!("{directives}\n{more}").replace('\n', "\n#SBATCH ");
        cluster.write(".command.run", format!("#!/bin/bash\n#SBATCH {directives}\n{body}"));
        let said = cluster.run_slurm("sbatch .command.run");
        said.strip_prefix("Submitted batch job ").unwrap().to_owned()
    };
    let poll = || {
        cluster
            .run_slurm(&format!("squeue --noheader -o '%i %t' -t all -u {}", current_user_name()))
    };
    let long = script("-t 01:00:00", "sleep 600");
    let array =
        script("--array 0-1", "until [ -e go ]; do sleep 0.1; done; exit $SLURM_ARRAY_TASK_ID");
    eventually("one task runs", || poll() == format!("{array}_[1] PD\n{long} R\n{array}_0 R"));
    cluster.write("go", "");
    cluster.run_slurm(&format!("scancel {long}"));
    eventually("all have ended", || poll() == format!("{long} CA\n{array}_0 CD\n{array}_1 F"));

    // Time limits are in whole minutes, so this warning is due after one second.
    let warned =
        script("-t 1 --signal B:USR2@59", "trap 'exit 140' USR2; while :; do sleep 0.1; done");
    assert_eq!(cluster.finished(&warned)["exit_code"], 140);
}

#[test]
fn a_command_that_stops_its_own_job_still_succeeds() {
    let cluster = Cluster::start();
    // Name the task explicitly: the last task's `SLURM_JOB_ID` is the array's, which would stop the
    // others too.
    let script = "#!/bin/sh\ntrap : TERM\n[ -z \"$SLURM_RESTART_COUNT\" ] || exit 0\n$STOP ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID\necho $? >>statuses";
    cluster.write("job.sh", script);
    for stop in ["scontrol requeue", "scancel", "$ANTHILL cancel"] {
        cluster.run_slurm(&format!("STOP=\"{stop}\" links/sbatch -W -a 1-8 job.sh || true"));
    }
    assert_eq!(cluster.read("statuses"), "0\n".repeat(24));
}

#[test]
fn a_job_can_name_itself_to_any_command_and_requeue_itself() {
    let cluster = Cluster::start();
    let script = "echo ${SLURM_RESTART_COUNT:-0} $(squeue -h -j $SLURM_JOB_ID -o %i) $(expr $SLURM_JOB_ID \\* 0)
        [ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue ${SLURM_ARRAY_JOB_ID}_3; sleep 600; }";
    cluster.write("job.sh", format!("#!/bin/sh\n[ $SLURM_ARRAY_TASK_ID = 3 ] || exit 0\n{script}"));
    // The job finds Slurm's commands without the test's links on its `PATH`.
    let id = cluster.run_slurm("links/sbatch --export=NONE -W --parsable -a 3-4 job.sh");
    let log = cluster.read(&format!("slurm-{id}_3.out")).replace("Terminated\n", "");
    assert_eq!(log, format!("0 {id}_3 0\n1 {id}_3 0\n"));
    let seff = cluster.run_slurm(&format!("seff {id}_3"));
    assert!(
        seff.contains("State: COMPLETED (exit code 0)") && seff.contains("CPU Efficiency: "),
        "{seff}"
    );

    // A job submitted from inside another does not inherit that job's `SLURM_` variables.
    cluster.run_slurm("sbatch -W -n 2 --wrap 'sbatch -W -o inner --wrap \"printenv SLURM_NTASKS; printenv SLURM_JOB_NAME\"'");
    assert_eq!(cluster.read("inner"), "wrap\n");
}

#[test]
fn a_job_waits_for_its_begin_time_singleton_dependency_and_allowed_nodes() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "2", "--gpus", "2"]);
    let submit = |options: &str, body: &str| {
        cluster.run_slurm(&format!("sbatch --parsable {options} --wrap '{body}'"))
    };
    let before = now();
    let late = submit("--begin now+3 -x node-1", "date +%s");
    let first = submit("-J one", "until [ -e go ]; do sleep 0.1; done");
    let second = submit("-J one -d singleton", "true");
    assert_eq!(
        cluster.run_slurm(&format!("squeue -h -j {second} -o '%r %E'")),
        format!("Dependency afterany:{first}(unfulfilled)")
    );
    cluster.write("go", "");
    assert_eq!(cluster.finished(&second)["state"], "completed");
    assert_eq!(cluster.finished(&late)["nodes"][0], "node-2");
    assert!(
        cluster.read(&format!("slurm-{late}.out")).trim().parse::<f64>().unwrap() > before + 2.0
    );

    for (options, gpus) in [
        ("--gres=gpu", 1),
        ("-N2 -G4", 2),
        ("-N2 -n2 --gpus-per-task=1", 1),
        ("--gpus-per-node 2", 2),
    ] {
        assert_eq!(
            cluster.job(&submit(&format!("-H {options}"), "true"))["requested"]["gpus"],
            gpus,
            "{options}"
        );
    }
    assert!(refused(cluster.slurm("sbatch -N2 -G3 --wrap true"), 255).contains("same number"));
    assert!(refused(cluster.slurm("sbatch --gres=gpu:a100:1 --wrap true"), 1).contains("a100"));
}

#[test]
fn a_waiting_task_that_is_asked_for_by_its_id_is_listed_by_it() {
    let cluster = Cluster::start();
    let id = cluster.run_slurm("sbatch --hold --parsable --array 1-9%2 --wrap true");
    let listed = |ids: &str| cluster.run_slurm(&format!("squeue -h -j {ids} -o '%i %K'"));
    assert_eq!(listed(&format!("{id}_8")), format!("{id}_8 8"));
    assert_eq!(listed(&format!("{id}_7,{id}_8")), format!("{id}_[7-8] 7-8"));
    assert_eq!(listed(&id), format!("{id}_[1-9%2] 1-9%2"));
    assert_eq!(cluster.run_slurm(&format!("sacct -nXP -j {id}_8 -o jobid")), format!("{id}_8"));
}

#[test]
fn a_job_may_log_in_a_directory_that_its_dependency_will_create() {
    let cluster = Cluster::start();
    let first = cluster.submit(&["--hold"], "mkdir results");
    let submit = |command: &str| cluster.run_slurm(&command.replace("FIRST", &first));
    let later = [
        "sbatch --parsable -d afterok:FIRST -o results/0 --wrap 'echo ran'",
        "sbatch --parsable -d afterok:FIRST -D results -o 1 --wrap 'echo ran'",
        "$ANTHILL submit --after FIRST --output results/2 -- echo ran",
    ]
    .map(submit);
    let never = submit("$ANTHILL submit --after FIRST --output missing/log -- true");
    cluster.ok(&["release", &first]);
    for (number, id) in later.iter().enumerate() {
        assert_eq!(cluster.finished(id)["state"], "completed");
        assert_eq!(cluster.read(&format!("results/{number}")), "ran\n");
    }
    let failed = cluster.finished(&never);
    assert!(failed["reason"].as_str().unwrap().contains("missing/log"), "{failed}");
}

#[test]
fn mail_is_sent_for_the_requested_events() {
    let cluster = Cluster::start();
    let mail = Receiver::mail();
    cluster.replace(
        "cluster/plugins/site.toml",
        format!("[mail]\nserver = '{}'\nfrom = 'a@example.org'", mail.address),
    );
    cluster.run("submit --hold --mail me -- true");
    let run = |options: &str, body: &str| {
        cluster.slurm(&format!("sbatch -W -o /dev/null {options} --wrap '{body}'"))
    };
    run("-J quiet --mail-user=q@example.org", "true");
    run("-J fine --mail-type=FAIL", "true");
    run("-J broken --mail-type=fail --mail-user=b@example.org", "false");
    run("-J twice --mail-type=BEGIN --mail-type=END", "true");
    run("-J undone --mail-type=END --mail-type=NONE", "true");
    run("-J whole -a 1-3 --mail-type=END", "true");
    run("-J each -a 1-2 --mail-type=END,ARRAY_TASKS", "true");
    run(
        "-J all --mail-type=ALL",
        "[ -n \"$SLURM_RESTART_COUNT\" ] || { scontrol requeue $SLURM_JOB_ID; sleep 60; }",
    );
    let subjects = || {
        let letters = mail.received().into_iter().map(|(_, letter)| letter);
        let each = letters
            .map(|it| it.split_once(" (").unwrap().1.lines().next().unwrap().replace(')', ""));
        let mut all: Vec<String> = each.collect();
        all.sort();
        all
    };
    eventually("all have been sent", || subjects().len() >= 10);
    let all = ["has been requeued", "has ended: completed", "has started", "has started"]
        .map(|it| format!("all {it}"));
    let others = [
        "broken has ended: failed",
        "each has ended: completed",
        "each has ended: completed",
        "twice has ended: completed",
        "twice has started",
        "whole has ended: completed",
    ];
    assert_eq!(subjects(), [&all[..], &others.map(String::from)].concat());
    mail.await_message("RCPT TO:<b@example.org>");
}

#[test]
fn accounts_are_read_from_the_rules_and_links_replace_nothing_else() {
    let cluster = Cluster::start();
    let me = current_user_name();
    cluster.ok(&["account", "set", "lab", "--users", &me, "--shares", "3"]);
    cluster.ok(&["account", "set", "closed", "--users", "someone"]);
    let words =
        |command: &str| cluster.run_slurm(command).split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(words(&format!("sacctmgr -n -s list user {me} format=account%256")), "default lab");
    assert_eq!(words("sshare -U --format Account%256 --noheader"), "default lab");
    assert_eq!(words(&format!("sacctmgr -nP show user {me}")), format!("{me}|lab"));
    assert_eq!(
        words("sacctmgr -nP show assoc where account=closed format=account,user"),
        "closed| closed|someone"
    );
    assert_eq!(
        words("sshare -nP -A lab -o account,user,rawshares,normshares"),
        format!("lab||3|0.600000 lab|{me}|1|0.600000")
    );
    refused(cluster.slurm("sacctmgr add account other"), 1);

    cluster.run_slurm("sbatch -H -J \"$(printf 'a\\033[2Jb\\nc')\" --wrap true");
    let shown = cluster.run_slurm("squeue -h -o %j; sacct -nP -o jobname; scontrol -o show job");
    assert!(!shown.contains('\x1b') && shown.lines().count() == 3, "{shown:?}");

    cluster.ok(&["slurm-links", "links"]);
    cluster.replace("bin/srun", "Slurm's own");
    cluster.refuses("slurm-links bin", 1, "bin/srun is there already");
    assert_eq!(
        (cluster.read("bin/srun").as_str(), cluster.path("bin/sacct").exists()),
        ("Slurm's own", false)
    );
}

#[test]
#[ignore = "needs root"]
fn sshare_shows_a_user_no_figures_of_others() {
    let cluster = Cluster::start();
    cluster.ok(&["account", "set", "lab", "--users", "nobody,root"]);
    cluster.ok(&["user", "set", "root", "--shares", "3"]);
    let sshare = "links/sshare -anPU -A lab -o user,rawshares,normshares";
    assert_eq!(cluster.run_slurm(sshare), "nobody|1|0.125000\nroot|3|0.375000");
    let as_nobody = format!("setpriv --reuid nobody --regid nogroup --clear-groups {sshare}");
    assert_eq!(cluster.run_slurm(&as_nobody), "nobody|1|0.125000");
}

#[test]
fn with_the_scheduler_off_nothing_is_queued_and_our_own_links_are_not_taken_for_slurm() {
    let cluster = Cluster::stopped();
    cluster.run_slurm("$ANTHILL up --detach --port 0");
    let held = cluster.submit(&["--hold"], "true");
    cluster.refuses("settings scheduler off", 1, "queue is not empty");
    cluster.ok(&["cancel", &held]);
    cluster.ok(&["settings", "scheduler", "off"]);
    cluster.refuses("submit -- true", 1, "switched off");
    cluster.ok(&["settings", "scheduler", "Slurm"]);
    cluster.refuses("submit -- true", 1, "submit to Slurm");
    eventually("doctor says why", || {
        text(&cluster.output(&["doctor"]).stdout).contains("this is Anthill's squeue")
    });
    cluster.ok(&["settings", "scheduler", "builtin"]);
    assert_eq!(cluster.finished(&cluster.submit(&[], "true"))["state"], "completed");
}
