//! Builds the records that `scontrol show` prints, each as a list of lines. Keys that have no
//! meaning in Anthill are left out.

use anthill_client::client::Client;
use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::config::rules::{Preemption, RulesView};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::resources::Array;
use anthill_protocol::rpc::request::Request;
use anthill_slurm::size::format_size;
use anthill_slurm::time::{format_instant, long_time};
use anthill_slurm::{CLUSTER, node_state};
use anyhow::{Result, bail, ensure};
use jiff::Timestamp;

use crate::cluster::{MIN_JOB_AGE_SECONDS, VERSION};
use crate::commands::sinfo;
use crate::job_row::{self, JobRow, non_empty_or};
use crate::selection::{self, JobSelection};

type Records = Vec<Vec<String>>;

fn unlimited(value: Option<impl ToString>) -> String {
    value.map_or("UNLIMITED".into(), |value| value.to_string())
}

fn job(job: &JobRow) -> Vec<String> {
    let [uid, gid, group] = job.owner();
    let wanted = &job.requested;
    let array =
        job.task().map(|task| format!(" ArrayJobId={} ArrayTaskId={task}", job.id.number()));
    let memory = if wanted.memory_per_cpu_bytes.is_some() { "CPU" } else { "Node" };
    let lines = [
        format!("JobId={}{} JobName={}", job.raw_id(), array.unwrap_or_default(), job.name),
        format!("UserId={}({uid}) GroupId={group}({gid})", job.user),
        format!(
            "Priority={} Account={} QOS={}",
            job.priority().map_or("N/A".into(), |it| it.to_string()),
            non_empty_or(&job.account, "(null)"),
            job_row::qos_name(job)
        ),
        format!(
            "JobState={} Reason={} Dependency={}",
            job.state_name(),
            job.reason_name(),
            job.dependencies()
        ),
        format!(
            "Requeue={} Restarts={} ExitCode={}",
            u8::from(wanted.may_requeue),
            job.earlier_attempts.len(),
            job.exit()
        ),
        format!(
            "RunTime={} TimeLimit={} TimeMin=N/A",
            long_time(job.seconds()),
            unlimited(wanted.time_seconds.map(long_time))
        ),
        format!(
            "SubmitTime={} EligibleTime={}",
            format_instant(Some(job.submitted_at), ""),
            format_instant(job.eligible_at(), "")
        ),
        format!(
            "StartTime={} EndTime={} Deadline=N/A",
            format_instant(job.start(), "Unknown"),
            format_instant(job.end(), "Unknown")
        ),
        format!("Partition={}", job.partition),
        format!(
            "ReqNodeList={} ExcNodeList={}",
            non_empty_or(hosts::fold(&wanted.on), "(null)"),
            non_empty_or(hosts::fold(&wanted.not_on), "(null)")
        ),
        format!("NodeList={}", job.node_list()),
        job.nodes.first().map_or(String::new(), |node| format!("BatchHost={node}")),
        format!(
            "NumNodes={} NumCPUs={} NumTasks={} CPUs/Task={}",
            match wanted.max_nodes.filter(|_| job.nodes.is_empty()) {
                Some(most) => format!("{}-{most}", job.node_count),
                None => job.node_count.to_string(),
            },
            job.cpus(),
            wanted.tasks,
            wanted.cpus_per_task
        ),
        format!("ReqTRES={}", job.tres().join(",")),
        format!(
            "AllocTRES={}",
            if job.nodes.is_empty() { "(null)".into() } else { job.tres().join(",") }
        ),
        format!("MinMemory{memory}={} MinTmpDiskNode={}", job.min_memory(), job.min_tmp_disk()),
        format!("Features={}", job.features()),
        format!(
            "OverSubscribe={} Licenses={}",
            if wanted.exclusive { "NO" } else { "OK" },
            job.licenses()
        ),
        format!("Command={}", non_empty_or(&job.command, "(null)")),
        format!("WorkDir={}", job.folder),
        Some(job.comment())
            .filter(|it| !it.is_empty())
            .map_or(String::new(), |it| format!("Comment={it}")),
        Some(job.extra())
            .filter(|it| !it.is_empty())
            .map_or(String::new(), |it| format!("Extra={it}")),
        job.errors
            .as_ref()
            .or(job.output.as_ref())
            .map_or(String::new(), |it| format!("StdErr={it}")),
        job.output.as_ref().map_or(String::new(), |path| format!("StdOut={path}")),
        job.gres().map_or(String::new(), |gres| format!("TresPerNode={gres}")),
        Some(job.mail_types().join(","))
            .filter(|it| !it.is_empty())
            .map_or(String::new(), |types| {
                format!("MailUser={} MailType={types}", job.mail_user())
            }),
        format!("Profile={}", job.url),
    ];
    lines.into_iter().filter(|line| !line.is_empty()).collect()
}

pub(super) async fn jobs(client: &Client, named: Option<&str>) -> Result<Records> {
    let mut selection = JobSelection::default();
    named.into_iter().try_for_each(|list| selection.add_ids(list))?;
    let filter = JobFilter {
        all: true,
        includes_others: true,
        from: Some(selection::min_job_age_cutoff()),
        ..JobFilter::default()
    };
    let mut jobs =
        job_row::rows(client, selection.find(client, filter).await?, &selection.ids, true).await?;
    ensure!(named.is_none() || !jobs.is_empty(), "Invalid job id specified");
    crate::priority::fill_in(client, &mut jobs).await?;
    Ok(if jobs.is_empty() {
        vec![vec!["No jobs in the system".into()]]
    } else {
        jobs.iter().map(job).collect()
    })
}

fn tres(cpus: u64, memory_bytes: u64, gpus: u64) -> String {
    let gpus = if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() };
    if cpus == 0 {
        String::new()
    } else {
        format!("cpu={cpus},mem={}{gpus}", format_size(memory_bytes))
    }
}

fn node(node: &NodeView) -> Vec<String> {
    let lines = [
        format!("NodeName={}", node.name),
        format!(
            "CPUAlloc={0} CPUEfctv={1} CPUTot={1} CPULoad={2}",
            node.cpus_allocated,
            node.cpus,
            sinfo::load(node)
        ),
        format!("AvailableFeatures={}", sinfo::features(node)),
        format!("ActiveFeatures={}", sinfo::features(node)),
        format!("Gres={}", sinfo::gres(node)),
        format!("NodeAddr={0} NodeHostName={0} Version={VERSION}", node.name),
        format!(
            "RealMemory={} AllocMem={} FreeMem={}",
            node.memory_bytes >> 20,
            node.memory_allocated_bytes >> 20,
            sinfo::free_memory(node)
        ),
        format!("State={}", node_state::flags(node).join("+")),
        format!("TmpDisk={}", node.tmp_bytes.unwrap_or(0) >> 20),
        format!("Partitions={}", node.partitions.join(",")),
        format!("CfgTRES={}", tres(node.cpus.into(), node.memory_bytes, node.gpus.into())),
        format!(
            "AllocTRES={}",
            tres(
                node.cpus_allocated.into(),
                node.memory_allocated_bytes,
                node.gpus_allocated.into()
            )
        ),
    ];
    let author = node_state::reason_author(node)
        .map_or(String::new(), |(user, at)| format!(" [{user}@{}]", format_instant(Some(at), "")));
    lines
        .into_iter()
        .chain(node.reason.as_ref().map(|why| format!("Reason={why}{author}")))
        .collect()
}

pub(super) async fn nodes(client: &Client, named: Option<&str>) -> Result<Records> {
    let mut nodes = client.request::<Vec<NodeView>>(Request::Nodes).await?;
    let named = named.map(hosts::parse).transpose()?;
    nodes.retain(|node| named.as_ref().is_none_or(|names| names.contains(&node.name)));
    if let Some(name) = named.iter().flatten().find(|name| nodes.iter().all(|it| it.name != **name))
    {
        bail!("Node {name} not found");
    }
    Ok(nodes.iter().map(node).collect())
}

pub(super) async fn partitions(client: &Client, named: Option<&str>) -> Result<Records> {
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let all = view
        .rules
        .partitions
        .iter()
        .filter(|(name, _)| named.is_none_or(|it| name.eq_ignore_ascii_case(it)));
    let records = all.map(|(name, partition)| {
        let nodes: Vec<&NodeView> =
            nodes.iter().filter(|node| partition.contains(&node.name)).collect();
        let sum = |part: fn(&NodeView) -> u64| nodes.iter().map(|node| part(node)).sum::<u64>();
        let cpus = sum(|node| node.cpus.into());
        let accounts = Vec::from_iter(partition.accounts.iter().cloned());
        let preemption = match partition.preemption {
            Preemption::Off => "OFF",
            Preemption::Suspend => "SUSPEND",
            Preemption::Requeue => "REQUEUE",
        };
        vec![
            format!("PartitionName={name}"),
            format!(
                "AllowGroups=ALL AllowAccounts={} AllowQos=ALL",
                non_empty_or(accounts.join(","), "ALL")
            ),
            format!("Default={}", if partition.is_default { "YES" } else { "NO" }),
            format!(
                "DefaultTime={}",
                partition.default_time_seconds.map_or("NONE".into(), long_time)
            ),
            format!(
                "MaxNodes={} MaxTime={} MinNodes=0",
                unlimited(partition.max_nodes),
                unlimited(partition.max_time_seconds.map(long_time))
            ),
            format!(
                "Nodes={}",
                non_empty_or(hosts::fold(nodes.iter().map(|node| &node.name)), "(null)")
            ),
            format!("PriorityTier={} OverSubscribe=NO PreemptMode={preemption}", partition.tier),
            format!("State=UP TotalCPUs={cpus} TotalNodes={}", nodes.len()),
            partition.default_memory_per_cpu_bytes.map_or("DefMemPerNode=UNLIMITED".into(), |it| {
                format!("DefMemPerCPU={}", it >> 20)
            }) + " MaxMemPerNode=UNLIMITED",
            format!(
                "TRES={},node={}",
                tres(cpus, sum(|node| node.memory_bytes), sum(|node| node.gpus.into())),
                nodes.len()
            ),
        ]
    });
    let records: Records = records.collect();
    ensure!(!records.is_empty(), "Partition {:.70} not found", named.unwrap_or_default());
    Ok(records)
}

pub(super) async fn controller(client: &Client) -> Result<String> {
    let Status { leader, answered_by, quorum, .. } = client.request(Request::Status).await?;
    Ok(format!(
        "Slurmctld(primary) at {} is {}",
        leader.unwrap_or(answered_by),
        if quorum { "UP" } else { "DOWN" }
    ))
}

pub(super) async fn config(client: &Client) -> Result<Vec<String>> {
    let settings = [
        ("AccountingStorageType", "accounting_storage/anthill".into()),
        ("ClusterName", CLUSTER.into()),
        ("DependencyParameters", "kill_invalid_depend".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", "5 sec".into()),
        ("MaxArraySize", (Array::MAX_TASKS as u32 + 1).min(JobId::MAX_INDEX).to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE_SECONDS} sec")),
        ("MpiDefault", "pmix".into()),
        ("SchedulerType", "sched/backfill".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SelectTypeParameters", "CR_CPU_MEMORY".into()),
        ("SLURM_VERSION", String::from(VERSION)),
    ];
    let head = format!("Configuration data as of {}", format_instant(Some(Timestamp::now()), ""));
    let lines = settings.into_iter().map(|(name, value)| format!("{name:23} = {value}"));
    Ok([head].into_iter().chain(lines).chain([String::new(), controller(client).await?]).collect())
}
