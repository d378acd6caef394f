//! `salloc`, which holds an allocation while a command runs on this machine. That command starts
//! steps in the allocation with `srun`.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::foreground::{SUMMARY_TIMEOUT, allocate, intercept_signals};
use anthill_client::job::submit;
use anthill_client::terminal::output::note;
use anthill_executor::step::JobRoute;
use anthill_protocol::api::view::JobView;
use anthill_protocol::config::qos::NORMAL;
use anthill_protocol::job::Program;
use anthill_protocol::job::slurm::job_variables;
use anthill_protocol::rpc::request::Request;
use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;

use crate::args::getopt::{self, OptionTable};
use crate::args::tables::{IGNORED, JOB_OPTIONS, UNSUPPORTED, VARIABLES};
use crate::args::translate::JobArgs;

const TABLES: (&OptionTable, &OptionTable) = (&[JOB_OPTIONS], &[IGNORED, UNSUPPORTED]);

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<ExitCode> {
    let (typed, mut command) = getopt::read(TABLES, args, true, "")?;
    let given = getopt::from_prefixed(TABLES, "SALLOC_", VARIABLES);
    let job_args = JobArgs::new("salloc", [given, typed].concat(), "")?;
    let mut options = job_args.to_submit_options(client, "interactive").await?;
    let is_shell = command.is_empty();
    options.job.name.get_or_insert("interactive".into());
    command.extend(is_shell.then(anthill_client::job::submit::user_shell));
    let mut program = Program {
        environment: std::env::vars_os().collect(),
        ..submit::program_from_this_shell(command)?
    };
    let queued = program.clone();
    options.slurm.clone().unwrap_or_default().prepare_new_job(&options, &mut program)?;

    let _lease = match client.local() {
        Some(cluster) => cluster.acquire_lease().await?,
        None => None,
    };
    let tasks_follow_nodes = options.job.nodes.is_some_and(|range| range.tasks_per_node.is_some());
    let mut signals = intercept_signals()?;
    let (job, layout) = allocate(client, options, &queued, &mut signals).await?;
    let Some(layout) = layout else { bail!("job {} ended before it began", job.id) };
    let mut variables = job_variables(&layout, &Default::default());
    if tasks_follow_nodes {
        let tasks: u32 = layout.shares.iter().map(|share| share.tasks).sum();
        variables.extend(["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, tasks.to_string())));
    }
    // A job that waited in several partitions has started in one of them since it was submitted.
    let partition = match job.partition.contains(',') {
        true => client.request::<Box<JobView>>(Request::Record(job.id)).await?.partition,
        false => job.partition,
    };
    variables.extend([
        ("SLURM_JOB_NAME", job.name),
        ("SLURM_JOB_QOS", job.requested.qos.unwrap_or(NORMAL.into())),
        ("SLURM_JOB_PARTITION", partition),
        ("SLURM_JOB_ACCOUNT", job.account),
    ]);
    let mut allocation = JobRoute::from_outside(layout)?.acquire_lease().await?;
    let announce = |news: &str| {
        if job_args.get("quiet").is_none() {
            note(format_args!("salloc: {news} {}", job.id));
        }
    };
    announce("Granted job allocation");

    let mut command = Command::new(&program.arguments[0]);
    command.args(&program.arguments[1..]).current_dir(&program.dir).env_clear();
    // Remove `ANTHILL_JOB_DIR`. If `salloc` runs inside another job, the command would otherwise
    // start its steps in that job instead of in the new allocation.
    command.envs(program.environment).envs(variables).env_remove("ANTHILL_JOB_DIR");
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", program.arguments[0].display()))?;
    let pid = child.id().map(|pid| Pid::from_raw(pid as i32));
    let send = |signal: Signal| {
        if let Some(pid) = pid {
            let _ = kill(pid, signal);
        }
    };
    let mut has_lapsed = false;
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            () = allocation.expired(), if !has_lapsed => {
                has_lapsed = true;
                announce("The time or the nodes have been taken from job");
                if !is_shell {
                    send(Signal::SIGTERM);
                }
            }
            // Only SIGTERM is forwarded, because the terminal sends the other signals to the
            // command directly.
            Some(signal) = signals.recv() => {
                if signal == Signal::SIGTERM {
                    send(if is_shell { Signal::SIGHUP } else { Signal::SIGTERM });
                }
            }
        }
    };
    let exit_code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    if !has_lapsed {
        announce("Relinquishing job allocation");
        allocation.end(exit_code).await;
    }
    // Wait for the end to be recorded, so that the next command sees the job as ended, and a
    // temporary cluster does not stop before it knows.
    let _ = tokio::time::timeout(SUMMARY_TIMEOUT, client.wait(job.id, |_| {})).await;
    Ok(ExitCode::from(exit_code as u8))
}
