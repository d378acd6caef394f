//! The `import sacct` command.

use anthill_test_support::harness::{Cluster, text};
use serde_json::{Value, json};

const FILE: &str = "\
JobID|JobIDRaw|User|Account|Partition|State|Submit|Start|End|Elapsed|Timelimit|NodeList|NNodes|NTasks|AllocTRES|TotalCPU|MaxRSS|ExitCode|JobName
41|41|u1|Lab|gpu|COMPLETED|2025-03-01T09:00:00|2025-03-01T10:00:00|2025-03-01T12:00:00|02:00:00|1-00:00:00|n[01-02]|2||billing=8,cpu=8,gres/gpu=2,mem=16G,node=2|12:00:00||0:0|größe
41.batch|41.batch||Lab||COMPLETED|2025-03-01T10:00:00|2025-03-01T10:00:00|2025-03-01T12:00:00|02:00:00||n01|1|1|cpu=4,mem=8G,node=1|00:01.500|2048K|0:0|batch
41.0|41.0||Lab||COMPLETED|2025-03-01T10:00:00|2025-03-01T10:00:00|2025-03-01T12:00:00|02:00:00||n[01-02]|2|8|cpu=8,mem=16G,node=2|11:59:58|1.50G|0:0|solve
42_7|43|u2|lab|cpu|CANCELLED by 1000|2025-10-26T01:00:00|2025-10-26T02:50:00|2025-10-26T02:10:00|00:20:00|UNLIMITED|n03|1||cpu=1,node=1|00:00:00||0:15|over the change
44|44|u2|lab|cpu|CANCELLED by 1000|2025-10-27T01:00:00|None|2025-10-27T02:00:00|00:00:00|10:00|None assigned|1|||00:00:00||0:0|never
45|45|u2|lab|cpu|RUNNING|2025-10-27T01:00:00|2025-10-27T01:00:00|Unknown|00:05:00|10:00|n03|1||cpu=1,node=1|00:00:00||0:0|still
";

fn import(cluster: &Cluster, content: &str) -> Value {
    cluster.write("sacct.txt", content);
    cluster.json(&["import", "sacct", "sacct.txt", "--zone", "CET-1CEST,M3.5.0,M10.5.0/3"])
}

fn counts(imported: u32, already_there: u32) -> Value {
    json!({"imported": imported, "already_there": already_there, "unfinished": 1, "never_ran": 1, "faulty": 0})
}

#[test]
fn past_jobs_are_imported_once_with_their_usage_however_the_file_was_saved() {
    let cluster = Cluster::start();
    assert_eq!(import(&cluster, FILE), counts(2, 0));
    let wide = cluster.job("1");
    let short = cluster.job("2");
    let wanted = &wide["requested"];
    assert_eq!(
        json!([
            wide["name"],
            wide["origin"]["job"],
            wide["started_at"],
            wide["nodes"],
            wide["account"],
            wanted["gpus"],
            wanted["memory_bytes"],
            wanted["time_seconds"]
        ]),
        json!(["größe", 41, "2025-03-01T09:00:00Z", ["n01", "n02"], "lab", 1, 8_u64 << 30, 86400])
    );
    assert_eq!(
        json!([wide["usage"]["cpu_seconds"], wide["usage"]["memory_peak_bytes"]]),
        json!([43200.0, 6_u64 << 30])
    );
    assert_eq!(
        json!([
            short["state"],
            short["exit_code"],
            short["elapsed_seconds"],
            short["usage"]["cpu_seconds"]
        ]),
        json!(["cancelled", 143, 1200.0, null])
    );
    let usage = cluster.json(&["usage", "--by", "user", "--from", "2025", "--to", "2026"]);
    assert_eq!(
        json!([usage[0]["key"], usage[0]["cpu_seconds_allocated"], usage[0]["cpu_seconds"]]),
        json!(["u1", 57600.0, 43200.0])
    );

    let quoted = |between: &str| {
        FILE.lines()
            .map(|line| format!("\"{}\"\r\n", line.replace('|', &format!("\"{between}\""))))
            .collect::<String>()
    };
    let (header, rows) = FILE.split_once('\n').unwrap();
    let row = |number| rows.lines().nth(number).unwrap();
    let saved = [
        format!("\u{feff}Our jobs, 2025\n\n{}", FILE.replace('\n', "|\r\n\r\n")),
        format!(
            "{}\n{}",
            header.to_uppercase(),
            rows.replace("T0", " 0").replace("T1", " 1").replace("2025-03-01", "2025/3/1")
        ),
        FILE.replace('|', "\t").replace("2025-03-01T", "01.03.2025 ").replace('\n', "\r"),
        FILE.replace("2025-03-01T", "3/1/25 ").replace("2025-10-26T", "10/26/25 "),
        FILE.replace("2025-03-01T", "01/03/2025 ").replace("2025-10-26T", "26/10/2025 "),
        FILE.replace('\n', "|\n").replace('|', "|52817|"),
        FILE.replace("]|2|8|", "]|2.00E+00|8.0|"),
        quoted(",") + ",,,\r\n",
        quoted(";"),
        [header].into_iter().chain([2, 1, 0, 5, 4, 3].map(row)).collect::<Vec<_>>().join("\n"),
        [header].into_iter().chain([0, 3, 1, 4, 2, 5].map(row)).collect::<Vec<_>>().join("\n"),
        FILE.lines()
            .map(|line| match line == header {
                true => format!("Constraints|{line}|SubmitLine\n"),
                false => format!("intel|amd|{line}|sbatch -C intel|amd job.sh\n"),
            })
            .collect(),
    ];
    for (number, content) in saved.iter().enumerate() {
        assert_eq!(import(&cluster, content), counts(0, 2), "{content}");
        // Under another cluster's name the jobs count as new, and must import identically.
        let name = format!("other{number}");
        cluster.ok(&[
            "import",
            "sacct",
            "sacct.txt",
            "--zone",
            "CET-1CEST,M3.5.0,M10.5.0/3",
            "--cluster",
            &name,
        ]);
        let again = cluster.job(&(3 + 2 * number).to_string());
        for field in ["name", "user", "started_at", "ended_at", "requested", "allocation", "usage"]
        {
            assert_eq!(again[field], wide[field], "{content}");
        }
    }
}

#[test]
fn a_faulty_line_is_reported_and_the_rest_are_imported() {
    let cluster = Cluster::start();
    cluster.write(
        "sacct.txt",
        FILE.replace("größe", "a|b").replace("2025-10-26T02:50:00", "10/11/25 02:50")
            + "46|46|u2\n",
    );
    let output = cluster.output(&["import", "sacct", "sacct.txt"]);
    let said = text(&output.stderr);
    assert!(
        said.contains("line 5: Start cannot be") && said.contains("line 8: it has 3 columns"),
        "{said}"
    );
    assert_eq!((output.status.code(), &cluster.job("1")["name"]), (Some(1), &json!("a|b")));

    let rows = [
        "JobID|User|SubmitLine|State|Start|ElapsedRaw|NodeList|NCPUS",
        "51|u1|sbatch --wrap a | b\n\nc|FAILED|2025-01-01T00:00:00|60|n1|2",
        "52|u1|sbatch cut-short",
        "53|u1|sbatch job.sh|COMPLETED|2025-01-01T00:00:00|60|n1|3",
    ];
    cluster.write("sacct.txt", rows.join("\n"));
    let said = text(&cluster.output(&["import", "sacct", "sacct.txt"]).stderr);
    assert!(said.contains("line 5: it has 3 columns") && said.contains("1 line could"), "{said}");
    assert_eq!(["2", "3"].map(|id| cluster.job(id)["allocation"][0]["cpus"].clone()), [2, 3]);

    for (good, bad, cause) in [
        ("2048K", "#VALUE!", "line 2: in its step on line 3, MaxRSS cannot be"),
        ("44|44|", "#REF!|#REF!|", "line 6: JobIDRaw cannot be"),
        ("1-00:00:00", "soon", "line 2: Timelimit cannot be"),
    ] {
        cluster.write("sacct.txt", FILE.replace(good, bad));
        let said = text(&cluster.output(&["import", "sacct", "sacct.txt"]).stderr);
        assert!(said.contains(cause), "{said}");
    }

    cluster.write("sacct.txt", "JobID|JobName|State\n1|a|COMPLETED\n");
    cluster.refuses(
        "import sacct sacct.txt",
        1,
        "lacks the columns User, Start, End, NodeList, AllocCPUS",
    );
    cluster.write("sacct.txt", FILE.split_once('\n').unwrap().1);
    cluster.refuses("import sacct sacct.txt", 1, "no header");

    // The ruled table that Anthill's own `sacct` prints can be read too, and its job is recognised
    // as known.
    let id = cluster.submit(&[], "true");
    cluster.finished(&id);
    let table = format!(
        "sacct -j {id} -o jobid,jobname,user%30,state,start,end,nodelist,ncpus | $ANTHILL import sacct - --json"
    );
    assert!(cluster.run_slurm(&table).contains("\"already_there\": 1"));
}

const RUN: &str = "COMPLETED|2025-04-01T10:00:00|2025-04-01T11:00:00|n1|8";
const COLUMNS: &str = "State|Start|End|NodeList|AllocCPUS";

#[test]
fn user_and_system_time_add_up_and_a_step_without_its_job_is_counted() {
    let cluster = Cluster::start();
    let rows = [
        format!("JobID|User|{COLUMNS}|UserCPU|SystemCPU"),
        format!("7.0||{RUN}|01:00:00|00:00:00"),
        format!("8|u1|{RUN}|05:00:00|01:00:00"),
        format!("9.batch||{RUN}|01:00:00|00:00:00"),
    ];
    cluster.write("sacct.txt", rows.join("\n"));
    let output = cluster.output(&["import", "sacct", "sacct.txt", "--json"]);
    assert_eq!(cluster.job("1")["usage"]["cpu_seconds"], 21_600.0);
    let counts: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &counts["faulty"]), (Some(1), &json!(2)));
    assert!(text(&output.stderr).contains("line 4: this step belongs to job 9"), "{output:?}");
}

#[test]
fn free_text_may_have_line_breaks_in_any_column() {
    let cluster = Cluster::start();
    let script = "prepare &&\n\nsolve | a | b | c | d | e | f | g | h | i\n12";
    let look_alike = format!("x|{RUN}||\n99|u2|y");
    let files = [
        ("JobID|User|COLUMNS|MaxRSS|JobName\n1|u1|RUN||TEXT\n1.0||RUN|2G|TEXT\n", script),
        ("JobID|User|JobName|COLUMNS|MaxRSS\n2|u1|TEXT|RUN|\n2.0||TEXT|RUN|2G\n", script),
        ("JobName|JobID|User|COLUMNS|MaxRSS\nTEXT|3|u1|RUN|\nTEXT|3.0||RUN|2G\n", "a\nb"),
        ("JobID|User|Comment|COLUMNS|MaxRSS|JobName\n4|u1|TEXT|RUN||TEXT\n4.0|||RUN|2G|\n", "a\nb"),
        ("JobID;User;COLUMNS;MaxRSS;JobName\n5;u1;RUN;;\"TEXT\"\n5.0;;RUN;2G;\"TEXT\"\n", script),
        // With a custom delimiter, no free text can be mistaken for a row.
        (
            "JobID|7|User|7|JobName|7|COLUMNS|7|MaxRSS|7|\n6|7|u1|7|TEXT|7|RUN|7|2G|7|\n",
            &look_alike,
        ),
    ];
    for (id, (file, name)) in (1..).zip(files) {
        let separator = ["|7|", ";", "|"].into_iter().find(|it| file.contains(it)).unwrap();
        let file = file.replace("COLUMNS", &COLUMNS.replace('|', separator));
        let file = file.replace("RUN", &RUN.replace('|', separator)).replace("TEXT", name);
        assert_eq!(import(&cluster, &file)["imported"], 1, "{file}");
        let job = cluster.job(&id.to_string());
        assert_eq!(
            json!([job["name"], job["usage"]["memory_peak_bytes"]]),
            json!([name, 2_u64 << 30]),
            "{file}"
        );
    }
}

#[test]
fn each_run_of_a_requeued_job_keeps_its_own_steps_in_a_sorted_file() {
    let cluster = Cluster::start();
    let earlier = RUN.replace("T1", "T0").replace("COMPLETED", "REQUEUED");
    let rows = [
        format!("JobID|User|{COLUMNS}|MaxRSS"),
        format!("7|u1|{earlier}|"),
        format!("7|u1|{RUN}|"),
        format!("7.batch||{earlier}|3G"),
        format!("7.batch||{RUN}|1G"),
    ];
    assert_eq!(import(&cluster, &rows.join("\n"))["imported"], 2);
    let peaks = ["1", "2"].map(|id| cluster.job(id)["usage"]["memory_peak_bytes"].clone());
    assert_eq!(peaks, [3_u64 << 30, 1 << 30]);
}
