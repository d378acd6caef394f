//! Tests the import from the text of Slurm's files to the rules.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use anthill_protocol::config::budget::{Budget, BudgetPeriod};
use anthill_protocol::config::rules::{Algorithm, Preemption, Rules};
use anthill_protocol::ids::hosts;

use super::*;

const CONF: &str = r#"# A site's file.
ClusterName=Site
SlurmctldHost=head(10.0.0.1)
AccountingStorageEnforce=safe,qos
DefMemPerCPU=2048
Licenses=Matlab:10,ansys,matlab:2
PreemptType=preempt/partition_prio  PreemptMode=REQUEUE
PriorityDecayHalfLife=0
PriorityUsageResetPeriod=QUARTERLY
PriorityWeightFairshare=1000
PriorityWeightQOS=500
JobSubmitPlugins=lua
NodeName=DEFAULT CPUs=64 Features=amd
NodeName=n[01-04]
NodeName=g[1-2] Features=amd,a100 Gres=gpu:4
NodeSet=cards Feature=a100
PartitionName=DEFAULT MaxTime=2-00 State=UP
PartitionName=Batch Nodes=n[01-04] Default=YES DefaultTime=30:01 \  # continued
    TRESBillingWeights="CPU=2,Mem=0.5G,GRES/gpu=16" MaxMemPerNode=4096
PartitionName=DEFAULT MaxNodes=2
PartitionName=gpu Nodes=cards,n04 AllowAccounts=Science PriorityTier=5 PreemptMode=OFF QOS=small
"#;

const DUMP: &str = "# To edit this file start with a cluster line
Cluster - 'site':Fairshare=1:MaxJobs=100:QOS='normal'
Parent - 'root'
User - 'root':DefaultAccount='root':AdminLevel='Administrator':Fairshare=1
Account - 'science':Description='bob's lab: #1':Fairshare=3:GrpTRES=gres/gpu:a100=2,cpu=128
Account - 'zoo':Fairshare=1:GrpTRESMins=billing=120000
Parent - 'science'
Account - 'physics':Fairshare=2:GrpTRESMins=cpu=6030:MaxJobs=10:QOS='+high'
Account - 'chemistry':Fairshare=1:GrpTRES=cpu=32
Parent - 'physics'
User - 'ann':DefaultAccount='zoo':Coordinator='science':Fairshare=1
User - 'bob':DefaultAccount='physics':Fairshare=4:MaxJobs=20:MaxWallDurationPerJob=60
Parent - 'chemistry'
User - 'bob':DefaultAccount='physics':Fairshare=4:MaxSubmitJobs=0
User - 'cy':DefaultAccount='chemistry':Fairshare=1:QOS='+high'
User - 'di':DefaultAccount='chemistry':Fairshare=1
Parent - 'zoo'
User - 'ann':DefaultAccount='zoo':Coordinator='science':Fairshare=1
";

const QOS: &str =
    "Name|Priority|GraceTime|PreemptMode|UsageFactor|MaxTRES|MaxWall|MaxTRESPU|MaxJobsPU
normal|0|00:00:00|cluster|1.000000||||
high|100|00:00:00|cluster|1.000000|cpu=16,mem=8G|04:00:00|gres/gpu=2|3
small|10|00:00:00|cluster|1.000000|node=1|01:00:00||
";

/// Imports the first `count` of `files`. The others can be included.
fn import_into(
    rules: &Rules,
    files: &[(&str, &str)],
    count: usize,
) -> Result<Translation, ConfigError> {
    let mut read_file = |path: &Path| {
        let file = files.iter().find(|(name, _)| Path::new(name) == path);
        file.map(|(_, text)| (*text).to_owned()).ok_or(io::Error::from(io::ErrorKind::NotFound))
    };
    let mut config = SlurmConfig::default();
    for (name, _) in &files[..count] {
        config.add_file(Path::new(name), &mut read_file)?;
    }
    let group_members = |group: &str| (group == "lab").then(|| set("ann di"));
    let nodes = BTreeSet::new();
    config.translate(&Target {
        rules,
        nodes: &nodes,
        has_jobs_in_default: false,
        group_members: &group_members,
        is_user: &|name: &str| name != "gone",
    })
}

fn import(texts: &[&str]) -> Result<Translation, ConfigError> {
    let files = Vec::from_iter(["a", "b", "c"].into_iter().zip(texts.iter().copied()));
    import_into(&Rules::default(), &files, files.len())
}

fn set(names: &str) -> BTreeSet<String> {
    names.split_whitespace().map(Into::into).collect()
}

fn looser_settings(translation: &Translation) -> Vec<&str> {
    let looser = translation.differences.iter().filter(|one| one.effect == Effect::Looser);
    looser.filter_map(|one| one.setting.as_deref()).collect()
}

#[test]
fn partitions_licenses_and_the_policy_come_from_slurm_conf() {
    let Translation { rules, ignored, .. } = import(&[CONF, DUMP, QOS]).unwrap();
    assert_eq!(Vec::from_iter(rules.partitions.keys()), ["batch", "gpu"]);
    let batch = &rules.partitions["batch"];
    assert!(batch.is_default && batch.admits("anyone", "any"));
    assert_eq!((batch.default_time_seconds, batch.max_time_seconds), (Some(1860), Some(172_800)));
    assert_eq!((batch.max_nodes, batch.preemption), (None, Preemption::Requeue));
    assert_eq!(batch.default_memory_per_cpu_bytes, Some(2 << 30));
    let gpu = &rules.partitions["gpu"];
    assert_eq!(hosts::fold(&gpu.nodes), "g[1-2],n04");
    assert_eq!(gpu.accounts, set("chemistry physics science"));
    assert_eq!((gpu.tier, gpu.preemption), (5, Preemption::Off));
    assert_eq!((gpu.max_nodes, gpu.max_time_seconds), (Some(1), Some(3600)));
    assert_eq!([rules.licenses["matlab"].count, rules.licenses["ansys"].count], [12, 1]);
    assert_eq!((rules.policy.fair_share_weight, rules.policy.size_weight), (1.0, 0.0));
    assert!(ignored.contains("SlurmctldHost") && ignored.contains("CPUs"));
    let in_order = import(&["SchedulerType=sched/builtin"]).unwrap().rules;
    assert_eq!(in_order.policy.algorithm, Algorithm::Fcfs);
    assert_eq!(in_order.partitions, Rules::default().partitions);
}

#[test]
fn a_coordinator_who_is_no_user_is_left_out_and_reported_once() {
    let dump = format!("{DUMP}User - 'gone':Coordinator='science,zoo'\n");
    let Translation { rules, differences, .. } = import(&[CONF, dump.as_str(), QOS]).unwrap();
    assert_eq!(rules.accounts["physics"].managers, set("ann"));
    assert!(rules.accounts["zoo"].managers.is_empty());
    let skipped = differences.iter().filter(|one| one.why.contains("no such user"));
    assert_eq!(Vec::from_iter(skipped.map(|one| one.subject.as_str())), ["user gone"]);
}

#[test]
fn accounts_get_what_they_inherit_and_none_is_left_open() {
    let rules = import(&[CONF, DUMP, QOS]).unwrap().rules;
    let [physics, chemistry, zoo] =
        ["physics", "chemistry", "zoo"].map(|name| &rules.accounts[name]);
    assert_eq!([&physics.users, &chemistry.users], [&set("ann bob"), &set("cy di")]);
    assert_eq!([&physics.managers, &zoo.managers], [&set("ann"), &set("")]);
    assert_eq!([physics, chemistry].map(|one| one.allowance.max_cpus), [Some(128), Some(32)]);
    assert_eq!(
        [physics, chemistry, zoo].map(|one| one.allowance.shares),
        [4000, 2000, 2000].map(Some)
    );
    let period = BudgetPeriod::Quarter;
    assert_eq!(physics.budget, Some(Budget { cpu_hours: 100.5, period, ..Budget::default() }));
    assert_eq!(
        zoo.budget,
        Some(Budget { cpu_hours: 1000.0, period, gpu_weight: 8.0, memory_weight: 0.25 })
    );
    assert!(rules.accounts.values().all(|account| !account.is_open_to("stranger")));
    assert_eq!(
        ["ann", "bob", "root"].map(|user| rules.default_account(user)),
        ["zoo", "physics", "root"]
    );
    let limits = ["ann", "bob", "cy"].map(|user| rules.limits_of(user));
    assert_eq!(limits.map(|one| one.max_jobs), [10, 20, 100].map(Some));
    assert_eq!((limits[1].shares, limits[1].max_queued), (Some(4), None));
}

#[test]
fn classes_get_their_limits_from_a_table_or_a_newer_dump() {
    let newer = format!(
        "QOS - 'normal':Description='Normal QOS default'\n\
         QOS - 'high':MaxJobsPU=3:MaxTRESPerJob=cpu=16:MaxTRESPerUser=gres/gpu=2:MaxWallDurationPerJob=240:Priority=100\n\
         QOS - 'small':MaxTRESPerJob=node=1:MaxWallDurationPerJob=60:Priority=10\n{DUMP}"
    );
    let rules = import(&[CONF, DUMP, QOS]).unwrap().rules;
    assert_eq!(import(&[&newer, CONF]).unwrap().rules, rules);
    let high = &rules.qos["high"];
    assert_eq!((high.priority, high.max_cpus, high.max_time_seconds), (10, Some(16), Some(14_400)));
    assert_eq!((high.per_user.max_jobs, high.per_user.max_gpus), (Some(3), Some(2)));
    assert_eq!([&high.users, &high.accounts], [&set("cy"), &set("physics")]);
    assert!(rules.qos["normal"].is_default && rules.qos["normal"].users.is_empty());
    assert_eq!(rules.qos["small"].users, set("root"));
}

#[test]
fn every_limit_that_is_not_kept_is_reported_as_looser() {
    let translation = import(&[CONF, DUMP, QOS]).unwrap();
    let looser = looser_settings(&translation);
    for setting in [
        "JobSubmitPlugins=lua",
        "MaxMemPerNode=4096",
        "GrpTRES=gres/gpu:a100=2",
        "GrpTRES=gres/gpu:a100=2,cpu=128",
        "GrpTRESMins=cpu=6030",
        "MaxWallDurationPerJob=60",
        "MaxTRES=mem=8G",
    ] {
        assert!(looser.contains(&setting), "{setting} is not in {looser:?}");
    }
    assert!(!looser.contains(&"GrpTRES=cpu=32") && !looser.contains(&"QOS=small"), "{looser:?}");
    let alone = import(&[CONF]).unwrap();
    let looser = looser_settings(&alone);
    assert!(looser.contains(&"AccountingStorageEnforce=safe,qos") && looser.contains(&"QOS=small"));
    let unknown =
        import(&["PartitionName=p Nodes=a NewLimit=3 Hidden=NO MaxCPUsPerNode=0"]).unwrap();
    assert_eq!(looser_settings(&unknown), ["NewLimit=3", "MaxCPUsPerNode=0"]);
}

#[test]
fn a_partition_admits_nobody_whom_slurm_refused() {
    let members =
        [("ann", "physics"), ("bob", "physics"), ("cy", "chemistry"), ("di", "chemistry")];
    for (settings, admitted) in [
        ("AllowAccounts=ALL AllowGroups=ALL", "ann bob cy di"),
        ("AllowAccounts=physics DenyAccounts=physics", "ann bob"),
        ("DenyAccounts=science", ""),
        ("AllowAccounts=nowhere", ""),
        ("AllowGroups=lab", "ann di"),
        ("AllowGroups=unknown", ""),
        ("AllowGroups=lab AllowAccounts=chemistry", "di"),
        ("AllowQos=high", "ann bob cy"),
        ("DenyQos=normal,high", ""),
        ("State=DRAIN", ""),
        ("RootOnly=YES", ""),
    ] {
        let rules = import(&[&format!("PartitionName=p Nodes=a {settings}"), DUMP]).unwrap().rules;
        let found =
            members.iter().filter(|(user, account)| rules.partitions["p"].admits(user, account));
        assert_eq!(
            BTreeSet::from_iter(found.map(|(user, _)| (*user).to_owned())),
            set(admitted),
            "{settings}"
        );
    }
    let conf = "PartitionName=p Nodes=a\nPartitionName=q Nodes=a\nPartitionName=empty Nodes=\"\"";
    let rules = import(&[conf, &DUMP.replace("'di':", "'di':Partition='q':")]).unwrap().rules;
    let admits = Vec::from_iter(rules.partitions.values().map(|one| one.admits("di", "chemistry")));
    assert_eq!(admits, [false, true]);
}

#[test]
fn a_second_import_changes_nothing_and_what_slurm_lacks_is_kept() {
    let conf = format!(
        "{CONF}PartitionName=a Nodes=a DenyAccounts=zoo\nPartitionName=b Nodes=a AllowAccounts=new"
    );
    let files = [("a", conf.as_str()), ("b", DUMP), ("c", QOS)];
    let mut rules = import_into(&Rules::default(), &files, 3).unwrap().rules;
    rules.users.entry("bob".into()).or_default().max_reservations = Some(1);
    assert_eq!(import_into(&rules, &files, 3).unwrap().rules, rules);
}

#[test]
fn line_endings_letter_case_and_included_files_change_nothing() {
    let wanted = import(&[CONF, DUMP, QOS]).unwrap().rules;
    let saved = [CONF, DUMP, QOS]
        .map(|text| format!("\u{feff}{}", text.to_lowercase().replace('\n', " \r\n")));
    assert_eq!(import(&saved.each_ref().map(String::as_str)).unwrap().rules, wanted);
    let (top, rest) = CONF.split_once("NodeName=DEFAULT").unwrap();
    let top = format!("{top}INCLUDE %c.conf # the nodes\n");
    let rest = format!("NodeName = DEFAULT{rest}");
    let files = [
        ("etc/slurm.conf", top.as_str()),
        ("b", DUMP),
        ("c", QOS),
        ("etc/site.conf", rest.as_str()),
    ];
    assert_eq!(import_into(&Rules::default(), &files, 3).unwrap().rules, wanted);
}

#[test]
fn up_to_500_files_may_be_included() {
    for (count, is_accepted) in [(500, true), (501, false)] {
        let conf = "Include b\n".repeat(count);
        assert_eq!(
            import_into(&Rules::default(), &[("a", conf.as_str()), ("b", "")], 1).is_ok(),
            is_accepted
        );
    }
}

#[test]
fn a_mistake_is_refused_with_its_place() {
    for (text, message) in [
        ("\nPartitionName=p Nodes=a MaxTime=soon", "a, line 2: cannot read MaxTime=soon"),
        ("PartitionName=p Nodes=n[3-1]", "a, line 1: cannot read Nodes=n[3-1]"),
        ("PartitionName=p Nodes=a b Default=YES", "expected Key=Value"),
        (
            "PartitionName=p Nodes=a\nPartitionName=P Nodes=a",
            "line 2: the partition p is defined twice",
        ),
        ("Include missing", "a, line 1: cannot read missing"),
        ("Include a", "does one include itself?"),
        ("  Name  Priority\n------ ---------", "a begins neither as a slurm.conf"),
        ("# nothing", "a has no settings"),
        ("Cluster - c\nParent - nowhere", "line 2: no line above defines the account nowhere"),
        ("Cluster - c\nUser - 'ann':MaxJobs=many", "line 2: cannot read MaxJobs=many"),
        ("Cluster - c\nUser - 'ann", "line 2: expected a line such as"),
        ("Name|Priority\nhigh", "line 2: the header has 2 columns"),
    ] {
        let error = import(&[text]).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn fuzzed_configurations_are_imported_or_refused() {
    anthill_fuzz::fuzz_text(&[CONF, DUMP, QOS], |text| import(&[text]).is_ok());
}
