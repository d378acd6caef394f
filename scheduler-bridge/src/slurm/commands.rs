//! Runs Slurm's own commands, never through a shell.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anthill_protocol::request::{Action, Closure};
use anthill_protocol::{JobId, Name, RandomId};
use anthill_scheduler::Errand;
use jiff::Timestamp;
use tokio::process::Command;

/// Set for them, so that our own links to these names can refuse.
pub const ASKS_SLURM: &str = "ANTHILL_ASKS_SLURM";
const DEADLINE: Duration = Duration::from_secs(120);
/// Any other of Slurm's variables could change what they print.
const PASSED_ON: [&str; 4] = ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"];

/// `sacct`'s name for each column, and `squeue`'s.
pub(super) const COLUMNS: [(&str, &str); 22] = [
    ("JobIDRaw", "JobID"),
    ("JobID", "JobArrayID"),
    ("State", "State"),
    ("User", "UserName"),
    ("UID", "UserID"),
    ("JobName", "Name"),
    ("Partition", "Partition"),
    ("Account", "Account"),
    ("NodeList", "NodeList"),
    ("AllocTRES", "tres-alloc"),
    ("Timelimit", "TimeLimit"),
    ("Submit", "SubmitTime"),
    ("Start", "StartTime"),
    ("End", "EndTime"),
    ("WorkDir", "WorkDir"),
    ("Reason", "Reason"),
    ("ExitCode", ""),
    ("ReqTRES", ""),
    ("WaitStatus", "exit_code"),
    ("NTasks", "NumTasks"),
    ("Command", "Command"),
    ("OverSubscribe", "OverSubscribe"),
];
/// So many of those are `sacct`'s.
const OF_SACCT: usize = 18;

#[derive(Debug, Clone, Default)]
pub struct SlurmConfig {
    /// Where its commands are, if not on the path.
    pub commands: Option<PathBuf>,
    pub interval: Option<Duration>,
}

pub(super) struct Table {
    pub(super) columns: Vec<String>,
    pub(super) rows: Vec<Vec<String>>,
}

/// Users choose their jobs' names, so what ends each value is something that they cannot know.
fn separator() -> String {
    format!("|{}|", RandomId::generate())
}

pub(super) fn table<'a>(
    columns: impl Iterator<Item = &'a str>,
    text: &str,
    separator: &str,
) -> Table {
    let (columns, cells): (Vec<String>, Vec<&str>) =
        (columns.map(str::to_lowercase).collect(), text.split(separator).collect());
    let rows =
        cells.chunks_exact(columns.len()).map(|row| row.iter().map(|&it| it.into()).collect());
    Table { rows: rows.collect(), columns }
}

impl SlurmConfig {
    async fn run(&self, name: &str, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new(self.commands.clone().unwrap_or_default().join(name));
        let passed = PASSED_ON.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.args(arguments).env_clear().envs(passed).stdin(Stdio::null()).kill_on_drop(true);
        command.envs([("SLURM_TIME_FORMAT", "%s"), ("SLURM_BITSTR_LEN", "0"), (ASKS_SLURM, "1")]);
        let ran = tokio::time::timeout(DEADLINE, command.output()).await;
        let ran = ran.map_err(|_| format!("{name} did not answer"))?;
        let ran = ran.map_err(|error| format!("cannot run {name}: {error}"))?;
        let complaint = String::from_utf8_lossy(&ran.stderr);
        // `scancel` may complain and still succeed.
        if !ran.status.success() || name == "scancel" && complaint.contains("error") {
            let why = complaint.lines().rfind(|line| !line.trim().is_empty());
            return Err(format!("{name} failed: {:.300}", why.unwrap_or(&ran.status.to_string())));
        }
        Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
    }

    /// Every job that Slurm's controller remembers.
    pub(super) async fn queue(&self) -> Result<Table, String> {
        let (separator, columns) = (separator(), COLUMNS.iter().filter(|(_, own)| !own.is_empty()));
        let fields: Vec<_> = columns.clone().map(|(_, own)| format!("{own}:{separator}")).collect();
        let options = ["--all", "--noheader", "--states=all", "--Format", &fields.join(",")];
        let text = self.run("squeue", &options).await?;
        Ok(table(columns.map(|(name, _)| *name), &text, &separator))
    }

    /// Those that had not ended by then. This fails where Slurm keeps no accounts.
    pub(super) async fn accounts(&self, since: Timestamp) -> Result<Table, String> {
        let (separator, columns) = (separator(), COLUMNS[..OF_SACCT].iter().map(|(name, _)| *name));
        let ago = format!("now-{}", (Timestamp::now().as_second() - since.as_second()).max(0) + 1);
        let fields = columns.clone().collect::<Vec<_>>().join(",");
        let options = [
            "--allusers",
            "--allocations",
            "--noheader",
            "--parsable",
            "--delimiter",
            &separator,
            "--starttime",
            &ago,
            "--format",
            &fields,
        ];
        Ok(table(columns, &self.run("sacct", &options).await?, &separator))
    }

    /// Each by Slurm's name for it.
    pub(super) async fn nodes(&self) -> Result<Vec<(String, Option<Closure>)>, String> {
        let (separator, names) = (separator(), ["NodeList", "StateLong", "Reason"]);
        let fields = names.map(|name| format!("{name}:{separator}")).join(",");
        let text =
            self.run("sinfo", &["--all", "--Node", "--noheader", "--Format", &fields]).await?;
        let nodes = table(names.into_iter(), &text, &separator).rows.into_iter().map(|row| {
            let is = |word| row[1].trim().starts_with(word);
            let is_closed = ["down", "drain", "fail"].into_iter().any(is);
            let reason = super::row::cut(row[2].trim(), crate::amendment::MAX_REASON_BYTES);
            (row[0].trim().into(), is_closed.then(|| Closure { is_down: is("down"), reason }))
        });
        Ok(nodes.collect())
    }

    pub(super) async fn script(&self, job: JobId) -> Result<String, String> {
        self.run("scontrol", &["write", "batch_script", &job.to_string(), "-"]).await
    }

    /// `spelling` gives Slurm's name for a node.
    pub(super) async fn carry_out(
        &self,
        errand: &Errand,
        spelling: impl Fn(&Name) -> String,
    ) -> Result<(), String> {
        let control =
            async |verb, job: &str| self.run("scontrol", &[verb, &without_throttle(job)]).await;
        match errand {
            Errand::Node(node, closure) => {
                let node = format!("NodeName={}", spelling(node));
                let (state, reason) = match closure {
                    None => ("State=RESUME", None),
                    Some(Closure { is_down, reason }) => (
                        if *is_down { "State=DOWN" } else { "State=DRAIN" },
                        Some(format!("Reason={reason}")),
                    ),
                };
                let words = ["update", &node, state].into_iter().chain(reason.as_deref());
                self.run("scontrol", &words.collect::<Vec<_>>()).await
            }
            Errand::Act(job, Action::Cancel) => {
                self.run("scancel", &[&without_throttle(job)]).await
            }
            Errand::Act(job, Action::Signal(signal)) => {
                let (number, job) = (format!("--signal={}", signal.number), without_throttle(job));
                let words =
                    [&*number, &job].into_iter().chain(signal.to_script.then_some("--batch"));
                self.run("scancel", &words.collect::<Vec<_>>()).await
            }
            Errand::Act(job, Action::Hold) => control("hold", job).await,
            Errand::Act(job, Action::Release) => control("release", job).await,
            Errand::Act(job, Action::Requeue) => control("requeue", job).await,
            Errand::Suspend(job) => control("suspend", job).await,
            Errand::Resume(job) => control("resume", job).await,
        }
        .map(drop)
    }
}

/// Slurm shows `12_[1-9%2]`, and takes `12_[1-9]`.
fn without_throttle(job: &str) -> String {
    job.split_once('%').map_or(job.into(), |(tasks, _)| format!("{tasks}]"))
}
