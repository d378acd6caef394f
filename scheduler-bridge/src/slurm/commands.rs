//! Runs Slurm's commands, never through a shell.
//!
//! The commands print users' text, such as a job's name, without quoting, so each call uses a
//! random secret to mark where values end. The secret is passed in the environment, because any
//! user on the machine can read a command line and could rename a job before Slurm answers.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anthill_consensus::state::settings_change::MAX_REASON_BYTES;
use anthill_protocol::rpc::request::{ApiError, DrainState, JobAction};
use anthill_protocol::{JobId, Name, RandomId};
use anthill_scheduler::SlurmRequest;
use anthill_slurm::{CALLING_SLURM_ENV, node_state};
use jiff::Timestamp;
use tokio::process::Command;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
/// The only variables passed on. Any other Slurm variable could change the commands' output.
const INHERITED_VARIABLES: [&str; 4] =
    ["PATH", "LD_LIBRARY_PATH", "SLURM_CONF", "SLURM_CONF_SERVER"];

/// Pairs of a column name that `SlurmRow` understands and the `squeue` field that fills it.
pub(super) const QUEUE_FIELDS: [(&str, &str); 26] = [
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
    ("WaitStatus", "exit_code"),
    ("NTasks", "NumTasks"),
    ("Command", "Command"),
    ("OverSubscribe", "OverSubscribe"),
    // Before 26.05, `squeue` warns that it has no such field, and leaves it empty.
    ("Exclusive", "Exclusive"),
    ("TresPerJob", "tres-per-job"),
    ("TresPerNode", "tres-per-node"),
    ("TresPerTask", "tres-per-task"),
    ("TresPerSocket", "tres-per-socket"),
    ("Sockets", "Sockets"),
];
/// The columns requested from `sacct`. `Submit` must be last, and the other times must precede all
/// free text; see [`authenticate`]. The widths are needed because Slurm 22.05 truncates a time even
/// in parsable output.
const ACCOUNTING_FIELDS: &str = "JobIDRaw,Start%40,End%40,JobID,State,User,UID,JobName,Partition,\
    Account,NodeList,AllocTRES,Timelimit,WorkDir,Reason,ExitCode,ReqTRES,Submit%40";
/// What `sacct` prints at a site that has no `slurmdbd`.
const NO_ACCOUNTING: &str = "accounting storage is disabled";

#[derive(Debug, Clone, Default)]
pub struct SlurmConfig {
    /// The directory of Slurm's commands, if they are not on `PATH`.
    pub commands: Option<PathBuf>,
    pub interval: Option<Duration>,
}

/// Why Slurm could not be polled, or did not carry out a request.
#[derive(Debug, thiserror::Error)]
pub(super) enum SlurmError {
    #[error("{0} did not answer")]
    Timeout(&'static str),
    #[error("cannot run {0}: {1}")]
    CannotRun(&'static str, std::io::Error),
    #[error("{0} failed: {1:.300}")]
    Failed(&'static str, String),
    #[error("{0} {1}")]
    Output(&'static str, OutputError),
    /// The record of one of Slurm's jobs could not be read from history.
    #[error(transparent)]
    Record(#[from] ApiError),
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum OutputError {
    #[error("did not print the columns that were asked for")]
    WrongColumns,
    #[error("printed a job whose text contains the column separator")]
    SeparatorInText,
}

pub(super) struct Table {
    pub(super) columns: Vec<String>,
    pub(super) rows: Vec<Vec<String>>,
}

fn separator() -> String {
    format!("|{}|", RandomId::generate())
}

/// Splits output in which `separator` follows every value. Any other output is an error, because
/// treating it as an empty queue would end every job.
pub(super) fn table<'a>(
    columns: impl Iterator<Item = &'a str>,
    text: &str,
    separator: &str,
) -> Result<Table, OutputError> {
    let columns: Vec<String> = columns.map(str::to_lowercase).collect();
    let cells: Vec<&str> = text.split(separator).collect();
    let rows = cells.chunks_exact(columns.len());
    if !matches!(rows.remainder(), [rest] if rest.trim().is_empty()) {
        return Err(OutputError::WrongColumns);
    }
    let rows = rows.map(|row| row.iter().map(|&cell| cell.into()).collect()).collect();
    Ok(Table { columns, rows })
}

/// Checks that each row ends with a time that carries `secret`, and strips the secret from all
/// times.
///
/// `sacct` takes its separator only on the command line, but takes its time format from the
/// environment. A separator inside a user's text would shift that text into the row's last column,
/// which this detects.
fn authenticate(mut table: Table, secret: &str) -> Result<Table, OutputError> {
    for row in &mut table.rows {
        if !row.last().is_some_and(|cell| cell.ends_with(secret)) {
            return Err(OutputError::SeparatorInText);
        }
        for cell in row {
            cell.truncate(cell.strip_suffix(secret).unwrap_or(cell).len());
        }
    }
    Ok(table)
}

impl SlurmConfig {
    async fn run(&self, name: &'static str, arguments: &[&str]) -> Result<String, SlurmError> {
        self.run_with(name, arguments, None).await
    }

    async fn run_with(
        &self,
        name: &'static str,
        arguments: &[&str],
        variable: Option<(&str, &str)>,
    ) -> Result<String, SlurmError> {
        let mut command = Command::new(self.commands.clone().unwrap_or_default().join(name));
        let passed = INHERITED_VARIABLES
            .into_iter()
            .filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.args(arguments).env_clear().envs(passed).stdin(Stdio::null()).kill_on_drop(true);
        command.envs([
            ("SLURM_TIME_FORMAT", "%s"),
            ("SLURM_BITSTR_LEN", "0"),
            (CALLING_SLURM_ENV, "1"),
        ]);
        command.envs(variable);
        let ran = tokio::time::timeout(COMMAND_TIMEOUT, command.output()).await;
        let ran = ran.map_err(|_| SlurmError::Timeout(name))?;
        let ran = ran.map_err(|error| SlurmError::CannotRun(name, error))?;
        let stderr = String::from_utf8_lossy(&ran.stderr);
        // `scancel` may print an error and still exit with status 0.
        if !ran.status.success() || name == "scancel" && stderr.contains("error") {
            let why = stderr.lines().rfind(|line| !line.trim().is_empty());
            return Err(SlurmError::Failed(name, why.map_or(ran.status.to_string(), Into::into)));
        }
        Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
    }

    /// Lists every job that Slurm's controller still remembers.
    pub(super) async fn queue(&self) -> Result<Table, SlurmError> {
        let separator = separator();
        let format = QUEUE_FIELDS.map(|(_, field)| format!("{field}:{separator}")).join(",");
        let options = ["--all", "--noheader", "--states=all"];
        let text = self.run_with("squeue", &options, Some(("SQUEUE_FORMAT2", &format))).await?;
        let columns = QUEUE_FIELDS.iter().map(|(name, _)| *name);
        table(columns, &text, &separator).map_err(|why| SlurmError::Output("squeue", why))
    }

    /// Lists the jobs that had not ended by `since`, or returns `None` if Slurm has no accounting.
    pub(super) async fn accounting(&self, since: Timestamp) -> Result<Option<Table>, SlurmError> {
        let separator = separator();
        let secret = format!("/{}", RandomId::generate());
        let ago = format!("now-{}", (Timestamp::now().as_second() - since.as_second()).max(0) + 1);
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
            ACCOUNTING_FIELDS,
        ];
        let time_format = format!("%s{secret}");
        let variable = Some(("SLURM_TIME_FORMAT", &*time_format));
        let text = match self.run_with("sacct", &options, variable).await {
            Err(SlurmError::Failed(_, why)) if why.contains(NO_ACCOUNTING) => return Ok(None),
            ran => ran?,
        };
        let columns = ACCOUNTING_FIELDS.split(',').map(|field| field.trim_end_matches("%40"));
        let table = table(columns, &text, &separator).and_then(|it| authenticate(it, &secret));
        table.map(Some).map_err(|why| SlurmError::Output("sacct", why))
    }

    /// Lists the nodes by their Slurm names, each with its drain state.
    pub(super) async fn nodes(&self) -> Result<Vec<(String, Option<DrainState>)>, SlurmError> {
        let separator = separator();
        let fields = ["NodeList", "StateLong", "Reason"];
        let format = fields.map(|field| format!("{field}:{separator}")).join(",");
        // With `--Node`, `sinfo` ignores a format in the environment, so the separator goes on the
        // command line, where any user can read it. That is safe here, since only Slurm's admins
        // can set a node's reason.
        let text =
            self.run("sinfo", &["--all", "--Node", "--noheader", "--Format", &format]).await?;
        let table = table(fields.into_iter(), &text, &separator)
            .map_err(|why| SlurmError::Output("sinfo", why))?;
        Ok(table
            .rows
            .iter()
            .map(|row| {
                (row[0].trim().into(), node_state::drain_state(&row[1], &row[2], MAX_REASON_BYTES))
            })
            .collect())
    }

    pub(super) async fn script(&self, job: JobId) -> Result<String, SlurmError> {
        self.run("scontrol", &["write", "batch_script", &job.to_string(), "-"]).await
    }

    /// Carries out a request in Slurm. `slurm_name` maps a node to Slurm's name for it.
    pub(super) async fn execute(
        &self,
        request: &SlurmRequest,
        slurm_name: impl Fn(&Name) -> String,
    ) -> Result<(), SlurmError> {
        let control =
            async |verb, job: &str| self.run("scontrol", &[verb, &without_throttle(job)]).await;
        match request {
            SlurmRequest::Node(node, drain_state) => {
                let node = format!("NodeName={}", slurm_name(node));
                let (state, reason) = match drain_state {
                    None => ("State=RESUME", None),
                    Some(DrainState { is_down, reason }) => (
                        if *is_down { "State=DOWN" } else { "State=DRAIN" },
                        Some(format!("Reason={reason}")),
                    ),
                };
                let words = ["update", &node, state].into_iter().chain(reason.as_deref());
                self.run("scontrol", &words.collect::<Vec<_>>()).await
            }
            SlurmRequest::Act(job, JobAction::Cancel) => {
                self.run("scancel", &[&without_throttle(job)]).await
            }
            SlurmRequest::Act(job, JobAction::Signal(signal)) => {
                let number = format!("--signal={}", signal.number);
                let job = without_throttle(job);
                let words =
                    [&*number, &job].into_iter().chain(signal.to_script.then_some("--batch"));
                self.run("scancel", &words.collect::<Vec<_>>()).await
            }
            SlurmRequest::Act(job, JobAction::Hold) => control("hold", job).await,
            SlurmRequest::Act(job, JobAction::Release) => control("release", job).await,
            SlurmRequest::Act(job, JobAction::Requeue) => control("requeue", job).await,
            SlurmRequest::Act(job, JobAction::Top) => control("top", job).await,
            SlurmRequest::Suspend(job) | SlurmRequest::Act(job, JobAction::Suspend) => {
                control("suspend", job).await
            }
            SlurmRequest::Resume(job) | SlurmRequest::Act(job, JobAction::Resume) => {
                control("resume", job).await
            }
        }
        .map(drop)
    }
}

/// Removes an array's throttle: Slurm prints `12_[1-9%2]` but accepts only `12_[1-9]`.
fn without_throttle(job: &str) -> String {
    job.split_once('%').map_or(job.into(), |(tasks, _)| format!("{tasks}]"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn output_of_another_shape_is_not_an_empty_table() {
        let rows = |text| table(["a", "b"].into_iter(), text, "|").map(|table| table.rows.len());
        assert_eq!([rows(""), rows("1|x|\n2|y|\n")], [Ok(0), Ok(2)]);
        assert!(rows("1 x\n2 y\n").is_err() && rows("1|x|\n2|").is_err());
    }

    #[test]
    fn a_name_that_holds_the_separator_adds_no_row() {
        let read = |name: &str| {
            let text = format!("7|100/secret|{name}|90/secret|\n");
            let table = table(["id", "start", "name", "submit"].into_iter(), &text, "|")?;
            authenticate(table, "/secret").map(|table| table.rows)
        };
        assert_eq!(read("solve").unwrap(), [["7", "100", "solve", "90"]]);
        assert!(read("solve|90|\n8|100|forged").is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_slurm_command_times_out_after_2_minutes() {
        let since = tokio::time::Instant::now();
        let ran =
            SlurmConfig::default().run("sleep", &["600"]).await.map_err(|error| error.to_string());
        assert_eq!((ran, since.elapsed().as_secs()), (Err("sleep did not answer".into()), 120));
    }
}
