//! `seff`, which prints a job's efficiency, followed by the findings of its profile.

use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_formats::export::printable;
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::Request;
use anthill_slurm::CLUSTER;
use anthill_slurm::time::long_time;
use anyhow::{Result, bail};

use crate::args::getopt;
use crate::format::print;
use crate::job_row::JobRow;

fn size(bytes: u64) -> String {
    let (unit, name) = anthill_protocol::units::size_unit(bytes.max(1 << 20) as f64);
    format!("{:.2} {}", bytes as f64 / unit, name.replace('i', ""))
}

fn percent(part: f64, whole: f64) -> String {
    format!("{:.2}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<()> {
    let [id] = &getopt::parse_simple("", &[], args)?.1[..] else { bail!("name one job") };
    let _lease = anthill_client::lifecycle::lease::lease_existing_cluster(client).await?;
    let mut view: Box<JobView> = client.request(Request::Job(id.parse()?)).await?;
    if let Some(last) =
        view.requested.slurm.as_ref().and_then(|it| it.last_index).filter(|_| view.array.is_some())
    {
        view = client.request(Request::Job(view.id.task(last))).await?;
    }
    let job = JobRow::new(*view);
    let nodes = job.requested.nodes;
    let elapsed = job.elapsed_seconds.unwrap_or(0.0);
    let mut lines = vec![format!("Job ID: {}", job.raw_id())];
    lines.extend(job.id.index().map(|_| format!("Array Job ID: {}", job.id)));
    lines.extend([
        format!("Cluster: {CLUSTER}"),
        format!("User/Group: {}/{}", job.user, job.owner()[2]),
    ]);
    lines.push(match job.state.is_finished() {
        true => format!("State: {} (exit code {})", job.state_name(), job.exit().code),
        false => format!("State: {}", job.state_name()),
    });
    match job.cpus() {
        1 => lines.push("Cores: 1".into()),
        cpus => lines.extend([
            format!("Nodes: {nodes}"),
            format!("Cores per node: {}", cpus / u64::from(nodes.max(1))),
        ]),
    }
    if let Some(used) = job.usage.cpu_seconds {
        let held = elapsed * job.cpus() as f64;
        lines.push(format!("CPU Utilized: {}", long_time(used as u64)));
        lines.push(format!(
            "CPU Efficiency: {} of {} core-walltime",
            percent(used, held),
            long_time(held as u64)
        ));
    }
    lines.extend(
        job.started_at.map(|_| format!("Job Wall-clock time: {}", long_time(job.seconds()))),
    );
    if let Some(peak) = job.usage.memory_peak_bytes {
        let each = if nodes > 1 { " (on its fullest node)" } else { "" };
        lines.push(format!("Memory Utilized: {}{each}", size(peak)));
        let asked = job.requested.memory_bytes;
        lines.extend(asked.map(|all| {
            format!("Memory Efficiency: {} of {}", percent(peak as f64, all as f64), size(all))
        }));
    }
    lines.extend(
        job.started_at
            .is_none()
            .then(|| "Efficiency is not known for a job that has not run.".into()),
    );
    lines.extend(job.findings().iter().map(|it| format!("Finding: {} {}", it.message, it.advice)));
    lines.push(format!("Profile: {}", job.url));
    print(lines.iter().map(|line| printable(line)))
}
