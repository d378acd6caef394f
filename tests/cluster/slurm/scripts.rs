//! `#SBATCH` lines as editors save them, and the options that Anthill cannot honour.

use anthill_test_support::harness::{Cluster, text};
use serde_json::{Value, json};

const CLEAN: &str = "#!/bin/bash
#SBATCH --job-name=größe
#SBATCH --time=0-2
#SBATCH --mem=100M
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --array=0-2
#SBATCH --output=out-%x-%a
echo $SLURM_JOB_NAME $SLURM_NTASKS $SLURM_MEM_PER_NODE
";

fn asked(cluster: &Cluster, command: &str) -> Value {
    let job = cluster.job(&format!("{}_2", cluster.run_slurm(command)));
    json!([job["name"], job["requested"], job["output"]])
}

#[test]
fn a_script_gives_the_same_job_however_it_was_saved() {
    let cluster = Cluster::start_with(&["--nodes", "2", "--cpus", "4"]);
    cluster.write("job.sh", CLEAN);
    let clean = asked(&cluster, "sbatch -H --parsable job.sh");
    let wanted = &clean[1];
    assert_eq!(
        json!([
            clean[0],
            wanted["time_seconds"],
            wanted["memory_bytes"],
            wanted["nodes"],
            wanted["tasks"]
        ]),
        json!(["größe", 7200, 100 << 20, 2, 4])
    );
    let short = CLEAN
        .replace("--job-name=", "-J ")
        .replace("--time=", "-t")
        .replace("--nodes=2\n#SBATCH", "-N 2");
    let saved = [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        format!("\u{feff}\r\n{}", CLEAN.replace('\n', "\r\n \t\r\n")),
        CLEAN
            .replace("\n#SBATCH --n", "   # it's \"so\"\n#SBATCH --n")
            .replace("100M", "100M#enough"),
        CLEAN.replace("=größe", "=\"größe\"").replace("=0-2", "='0-2'"),
        CLEAN.replace('=', " "),
        CLEAN.replace("H --", "H\t\u{a0}--").replace("100M", "100mb"),
        CLEAN
            .replace("\n#SBATCH --mem", "\n\n##SBATCH --gres=gpu:9\n# SBATCH -c 99\n#SBATCH --mem"),
        short.clone(),
    ];
    for script in &saved {
        cluster.write("job.sh", script);
        assert_eq!(asked(&cluster, "sbatch -H --parsable job.sh"), clean, "{script:?}");
    }
    assert_eq!(asked(&cluster, "$ANTHILL submit --hold job.sh"), clean);
    assert_eq!(asked(&cluster, "sbatch -H --pars <job.sh"), clean);
    // The command line overrides a variable, and a variable overrides the script.
    let overruled =
        asked(&cluster, "SBATCH_JOB_NAME=b SBATCH_TIMELIMIT=9 sbatch -H --parsable -J a job.sh");
    assert_eq!(json!([overruled[0], overruled[1]["time_seconds"]]), json!(["a", 540]));

    cluster.write("job.sh", &saved[2]);
    cluster.run_slurm("sbatch --wait job.sh");
    assert_eq!(cluster.read("out-größe-1"), "größe 4 100\n");
}

#[test]
fn what_cannot_be_honoured_is_an_error_or_a_warning_that_names_its_line() {
    let cluster = Cluster::start();
    let refused = [
        "--licenses=matlab:none",
        "--reservation=r",
        "--gres=fpga:1",
        "--tmp=lots",
        "--mem=lots",
        "--time=soon",
        "--dependency=afterburstbuffer:1",
        "--constraint='[a*2&b]'",
        "--job-name two words",
        "–mem=1G",
        "-J 'open",
        "--mail-type=SOON",
        "--nodes=0",
        "--time=",
        "--exclusive=user",
        "--mem=1G --mem-per-cpu=1G",
        "--gres=fpga:1 --gpus=1",
        "--gres=gpu:1 --gpus-per-task=2",
        "--nonsense",
        "--tres-per-task=license/a=1",
        "--runtime=oci",
        "--mem",
        "--clusters=other",
        "hetjob",
    ];
    let ignored = [
        "--qos=high",
        "--wckey=k",
        "--segment=2",
        "--hint=nomultithread",
        "--mail-type=TIME_LIMIT_50",
        "-m cyclic",
    ];
    let lines = refused.map(|it| (format!("#SBATCH {it}"), false)).into_iter();
    let lines = lines.chain(ignored.map(|it| (format!("#SBATCH {it}"), true)));
    let unread = [" #SBATCH -c 2", "#sbatch -c 2", "#PBS -l nodes=2"].map(|it| (it.into(), true));
    for (line, is_taken) in lines.chain(unread) {
        cluster.write("job.sh", format!("\r\n#!/bin/sh\r\n{line}\r\ntrue\r\n"));
        for command in ["sbatch -H job.sh", "$ANTHILL submit --hold job.sh"] {
            let output = cluster.slurm(command);
            let said = text(&output.stderr);
            assert_eq!(
                (output.status.success(), said.contains("warning")),
                (is_taken, is_taken),
                "{line}: {said}"
            );
            assert!(
                said.contains("job.sh, line 3: ") && said.lines().count() == 1,
                "{line}: {said}"
            );
        }
    }
    assert_eq!(cluster.json(&["jobs"]).as_array().unwrap().len(), 2 * (ignored.len() + 3));
    cluster.write("job.sh", "#!/bin/sh\ntrue\n#SBATCH -c 2\n");
    assert!(
        text(&cluster.slurm("sbatch -H job.sh").stderr)
            .contains("line 3: this directive is ignored")
    );
    assert!(
        text(&cluster.slurm("sbatch -H --mail-type=END --wrap true").stderr)
            .contains("no mail server")
    );
}

#[test]
fn variables_count_as_options_and_a_step_gets_what_it_asks_for_or_fails() {
    let cluster = Cluster::start();
    let in_a_job = |step: &str| format!("salloc -n4 sh -c '{step}'");
    let faults = [
        ("SBATCH_GPUS_PER_TASK=1 sbatch --wrap true".into(), "needs 1 GPU"),
        ("SBATCH_CONTAINER=x sbatch --wrap true".into(), "SBATCH_CONTAINER: --container"),
        ("sbatch --gres=gpu:4 --gpus-per-task=1 --wrap true".into(), "needs 4 GPUs"),
        ("SLURM_PARTITION=nowhere srun true".into(), "no partition nowhere"),
        ("srun -n1 true : -n1 true".into(), "heterogeneous"),
        (in_a_job("srun --gres=gpu:3 true"), "has no GPUs"),
        (in_a_job("srun -x node-1 true"), "excludes all of the job's nodes"),
    ];
    for (command, cause) in faults {
        let output = cluster.slurm(&command);
        assert!(
            !output.status.success() && text(&output.stderr).contains(cause),
            "{command}: {output:?}"
        );
    }
    assert_eq!(cluster.slurm("SBATCH_WAIT=1 sbatch --wrap 'exit 3'").status.code(), Some(3));
    let labelled =
        cluster.run_slurm(&in_a_job("SLURM_LABELIO=1 SLURM_NTASKS=2 srun echo x | sort"));
    assert_eq!(labelled, "0: x\n1: x");
    assert_eq!(
        cluster.run_slurm("sacct -nXP -o state -s R -S now-10minutes -E now | tail -1"),
        "COMPLETED"
    );
}
