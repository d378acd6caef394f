//! `anthill import slurm-conf`.

use anthill_test_support::harness::{Cluster, current_user_name, refused};
use serde_json::json;

const CONF: &str = "AccountingStorageEnforce=limits,qos
Licenses=matlab:2
NodeName=node-1 CPUs=2
Include partitions.conf
";
const PARTITIONS: &str = "PartitionName=batch Nodes=node-1 Default=YES MaxTime=60 MaxMemPerNode=512
PartitionName=theirs Nodes=ALL AllowAccounts=other
";
const DUMP: &str = "Cluster - 'site':QOS='normal'
Account - 'first'
Account - 'other'
Account - 'physics':GrpTRESMins=cpu=6000
Parent - 'first'
User - 'ME':DefaultAccount='physics'
Parent - 'physics'
User - 'left-long-ago':Coordinator='physics'
User - 'ME':DefaultAccount='physics':Coordinator='physics':QOS='+short'
";

#[test]
fn a_slurm_configuration_is_shown_checked_whole_and_applied_once() {
    let cluster = Cluster::start();
    let user = current_user_name();
    cluster.write("slurm.conf", CONF);
    cluster.write("site.cfg", DUMP.replace("ME", &user));
    cluster.write("qos.txt", "Name|MaxWall\nnormal|\nshort|00:10:00\n");
    let import = ["import", "slurm-conf", "slurm.conf", "site.cfg", "qos.txt"];
    let apply = [&import[..], &["--apply"]].concat();
    let rules = || [cluster.json(&["partition"]), cluster.json(&["account"])];
    let before = rules();

    cluster.write("partitions.conf", format!("{PARTITIONS}PartitionName=z/z Nodes=ALL"));
    let why = refused(cluster.output(&apply), 1);
    assert!(why.contains("nothing was changed, because the partition z/z"), "{why}");
    cluster.write("partitions.conf", PARTITIONS);
    let plan = cluster.ok(&import);
    let has_row =
        |words: [&str; 2]| plan.lines().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(
        has_row(["partition batch", "max-time 1h"]) && has_row(["remove", "partition default"]),
        "{plan}"
    );
    assert!(has_row(["looser", "MaxMemPerNode=512"]), "{plan}");
    assert!(has_row(["user left-long-ago", "no such user"]), "{plan}");
    assert_eq!(rules(), before);

    cluster.ok(&apply);
    let log = cluster.run("admin log");
    assert!(log.contains("rules at once") && log.contains("set the partition batch"), "{log}");
    assert_eq!(cluster.json(&apply)["changes"], json!([]));
    let id = cluster.submit(&["--qos", "short", "--licenses", "matlab:2"], "true");
    let job = cluster.finished(&id);
    assert_eq!(
        [&job["state"], &job["partition"], &job["account"]],
        ["completed", "batch", "physics"]
    );
    cluster.refuses("submit --time 2h -- true", 1, "at most 1h");
    cluster.refuses("submit --qos short --time 20 -- true", 1, "10m");
    cluster.refuses("submit --partition theirs -- true", 1, "is closed to");
    cluster.refuses("submit --partition default -- true", 1, "no partition default");
}
