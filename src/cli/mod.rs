//! The `anthill` command line, defined with clap.

pub(crate) mod admin;
pub(crate) mod history;
pub(crate) mod monitoring;
pub(crate) mod qos;
pub(crate) mod reservations;
pub(crate) mod rules;
pub(crate) mod sharing;
pub(crate) mod stacks;
pub(crate) mod update;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anthill_client::job::options::{
    self, JobOptions, StepOptions, SubmitOptions, short_clap_error,
};
use anthill_client::lifecycle::options::Up;
use anthill_client::terminal::output::{Format, note};
use anthill_protocol::job::resources::Signal;
use anthill_protocol::job::steps::JobOrStep;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::{JobId, Name};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use jiff::{Timestamp, ZonedDateTime};

use admin::{AdminCommand, SetupCommand};
use history::{HistoryCommand, JobSearch, TokenCommand};
use monitoring::MonitoringCommand;
use reservations::ReservationsCommand;
use rules::{RulesCommand, Simulate};

const EXIT_USAGE: u8 = 2;

/// Runs a cluster's jobs, watches its nodes, and shows why a job was slow.
#[derive(Parser)]
#[command(
    name = "anthill",
    version,
    after_help = "Try `anthill up --demo`, or `anthill run -- COMMAND`."
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    /// How to print data; parquet and swf are for `usage`, and folded, pprof and speedscope for
    /// `profile` [default: table]
    #[arg(long, global = true, ignore_case = true, help_heading = "Common options")]
    format: Option<FormatArg>,
    /// Short for --format json
    #[arg(long, global = true, conflicts_with = "format", help_heading = "Common options")]
    json: bool,
    /// The collector to ask
    #[arg(long, global = true, value_name = "NAME", help_heading = "Common options")]
    pub(crate) collector: Option<Name>,
}

/// Every value of `--format`, including those that only `usage` or `profile` supports.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum FormatArg {
    Table,
    Csv,
    Json,
    Parquet,
    Swf,
    Folded,
    Pprof,
    Speedscope,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    User(Box<UserCommand>),
    #[command(flatten)]
    Reservations(Box<ReservationsCommand>),
    #[command(flatten)]
    History(Box<HistoryCommand>),
    #[command(flatten)]
    Monitoring(Box<MonitoringCommand>),
    #[command(flatten)]
    Rules(Box<RulesCommand>),
    /// Replay a trace of jobs through the scheduler, to try a policy
    Simulate(Simulate),
    #[command(flatten)]
    Setup(SetupCommand),
    #[command(flatten)]
    Admin(AdminCommand),
    #[command(flatten)]
    Process(Process),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a directory
    ManPages { dir: PathBuf },
}

#[derive(Subcommand)]
pub(crate) enum UserCommand {
    /// Start a cluster on this machine, or restart its dead processes
    Up(Up),
    /// Stop the local cluster and its jobs; the data stays
    Down,
    /// Show the collectors, their links and the agents, and whether a failure can be survived
    Status,
    /// Show what each node offers and is doing
    Nodes,
    /// Check what Anthill can measure and limit here
    Doctor,
    /// Create sbatch, srun, squeue and Slurm's other commands in a directory, as links to this
    /// program
    SlurmLinks { dir: PathBuf },
    /// Run a command as a job in the foreground, and summarise it; inside a job, as a step
    Run {
        /// The command and its arguments, which each task runs
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: JobOptions,
        #[command(flatten)]
        step: StepOptions,
    },
    /// Allocate a job and open a shell on its first node, or open one in a running job
    Shell {
        /// Enter this running job of yours; --on chooses one of its nodes
        #[arg(long = "job", value_name = "ID")]
        running_job: Option<JobId>,
        /// What to run in the terminal [default: $SHELL]
        #[arg(trailing_var_arg = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: JobOptions,
    },
    /// Queue a script or a command, and print the job's id
    Submit {
        /// The script, which is copied now, and its arguments
        #[arg(required_unless_present = "command")]
        script: Vec<OsString>,
        /// A command; or, after a script, arguments that begin with a dash
        #[arg(last = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: Box<SubmitOptions>,
        /// Check the job and estimate its start, without queueing it
        #[arg(long)]
        dry_run: bool,
    },
    /// Wait for jobs to finish; succeeds if all completed
    Wait {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Stop jobs or steps, or take jobs off the queue
    Cancel {
        /// A job such as 12, or a step such as 12.3
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobOrStep>,
    },
    /// Keep waiting jobs from starting
    Hold {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Let held jobs start
    Release {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Stop running jobs, and put them back in the queue
    Requeue {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Change a waiting job's options, or a running job's time limit or name
    Update(Box<update::UpdateOptions>),
    /// Pause running jobs, and let other jobs have their CPUs (for admins)
    Suspend {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Let suspended jobs go on (for admins)
    Resume {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Send a signal to jobs: to the tasks of their steps, or if no step is running, to their
    /// scripts
    Signal {
        /// The signal, such as USR1; with the prefix B:, it always goes to the script
        #[arg(value_parser = options::parse_signal)]
        signal: Signal,
        /// A job such as 12, or one step such as 12.3
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobOrStep>,
    },
    /// Print a job's output, and then its error file if it has one
    Logs {
        id: JobId,
        /// Leave out the error file
        #[arg(long)]
        no_errors: bool,
        /// Keep printing until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// List unfinished jobs, or search all
    Jobs(JobSearch),
    /// List the jobs that are eligible to start in queue order, with the terms of their priorities
    Priority {
        #[arg(value_name = "ID")]
        jobs: Vec<JobId>,
        /// Only this user's jobs
        #[arg(long, value_name = "NAME")]
        user: Option<String>,
    },
    /// List the Mesos frameworks that receive offers, with their tasks' jobs
    Frameworks,
    /// On a workstation, show how it is shared with the cluster, pause sharing, or set your terms
    Sharing(sharing::SharingOptions),
    /// Watch the nodes and the queue, until q is pressed
    Top,
    /// Inside a job, put a label on its timeline
    Mark {
        #[arg(required = true)]
        label: Vec<String>,
    },
    /// Show a job's usage and findings
    Job { id: JobId },
    /// Show the functions and files that a job spent its time in, or export its call stacks
    Profile(stacks::ProfileOptions),
    /// Show where every rank of a running job is, grouped by call stack
    Stacks { id: JobId },
    /// Print a metric's series
    Query(Query),
    /// Sign in and open a job's page, or the front page
    Open {
        id: Option<JobId>,
        /// Only print the link
        #[arg(long)]
        print: bool,
    },
    /// Write a job's profile, or a month's usage, as one HTML file that opens offline
    Report(history::ReportOptions),
    /// Print a token for the HTTP API, or list or revoke tokens and sessions
    #[command(args_conflicts_with_subcommands = true)]
    Token {
        /// How long the token is valid
        #[arg(long = "for", value_name = "D", default_value = "30d")]
        #[arg(value_parser = units::parse_duration)]
        lifetime_seconds: u64,
        /// Also allow the token to change the cluster's settings and rules
        #[arg(long)]
        admin: bool,
        /// What the token is for, to recognise it in `anthill token list`
        #[arg(long)]
        name: Option<String>,
        #[command(subcommand)]
        command: Option<TokenCommand>,
    },
}

/// The processes that systemd, `up` and the agent start.
#[derive(Subcommand)]
pub(crate) enum Process {
    /// Run this machine's collector
    Collector {
        /// The collector's directory in a local cluster
        #[arg(long, hide = true)]
        local: Option<PathBuf>,
    },
    /// Run this machine's agent
    Agent {
        /// The agent's directory in a local cluster
        #[arg(long, hide = true)]
        local: Option<PathBuf>,
        /// The file in which anthill-jobs.service names the cgroup for jobs
        #[arg(long = "shelter", value_name = "FILE")]
        cgroup_file: Option<PathBuf>,
    },
    /// Keep the cgroup of anthill-jobs.service alive, and write its path to a file
    #[command(name = "shelter", hide = true)]
    HoldCgroup { file: PathBuf },
    /// Start the tasks of a job's steps on this node
    #[command(name = "porter", hide = true)]
    StepDaemon {
        #[arg(long)]
        awaits_owner: bool,
    },
    #[command(hide = true)]
    Janitor { dir: PathBuf },
    #[command(hide = true)]
    Probe,
}

#[derive(Args)]
pub(crate) struct Query {
    /// A metric, such as cpu_used_cores or memory_used_bytes, or several separated by commas
    #[arg(required_unless_present = "promql")]
    pub(crate) metric: Option<String>,
    /// Evaluate this PromQL query instead: at --to, or with --from or --interval, over a range
    #[arg(long, value_name = "EXPR", allow_hyphen_values = true, conflicts_with_all = ["metric", "node", "job"])]
    pub(crate) promql: Option<String>,
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub(crate) node: Option<Name>,
    /// A job's series, instead of the nodes'
    #[arg(long, value_name = "ID")]
    pub(crate) job: Option<JobId>,
    /// The start, such as "2027-03-01 14:00" or -2h [default: the job's start, or ten minutes ago]
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    pub(crate) from: Option<Timestamp>,
    /// The end, exclusive [default: the job's end, or now]
    #[arg(long, value_name = "T", value_parser = parse_instant, allow_hyphen_values = true)]
    pub(crate) to: Option<Timestamp>,
    /// The interval over which each point is averaged, or PromQL's step [default: 1s]
    #[arg(long, value_name = "D", value_parser = units::parse_duration)]
    pub(crate) interval: Option<u64>,
}

fn parse_instant(text: &str) -> Result<Timestamp, UnitError> {
    units::parse_instant(text, &ZonedDateTime::now())
}

impl Cli {
    /// Parses the process's arguments. On `Err`, the help or a one-line error has already been
    /// printed.
    pub(crate) fn parse_args() -> Result<Self, ExitCode> {
        let parsed = Self::try_parse().and_then(|cli| {
            let is_usage = matches!(&cli.command, Command::History(command) if matches!(**command, HistoryCommand::Usage(_)));
            let is_profile = matches!(&cli.command, Command::User(command) if matches!(**command, UserCommand::Profile(_)));
            match cli.format {
                Some(FormatArg::Folded | FormatArg::Pprof | FormatArg::Speedscope) if !is_profile => {
                    Err(Self::command().error(ErrorKind::InvalidValue, "only `profile` has the formats folded, pprof and speedscope"))
                }
                Some(FormatArg::Parquet | FormatArg::Swf) if !is_usage => {
                    Err(Self::command().error(ErrorKind::InvalidValue, "only `usage` has the formats parquet and swf"))
                }
                _ => Ok(cli),
            }
        });
        parsed.map_err(|error| {
            if error.use_stderr()
                && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            {
                note(format_args!("anthill: {}", short_clap_error(&error.to_string())));
            } else {
                let _ = error.print();
            }
            if error.use_stderr() { EXIT_USAGE.into() } else { ExitCode::SUCCESS }
        })
    }

    /// Returns the format that the user asked for, if any.
    pub(crate) fn explicit_format(&self) -> Option<FormatArg> {
        self.json.then_some(FormatArg::Json).or(self.format)
    }

    pub(crate) fn format(&self) -> Format {
        match self.explicit_format() {
            Some(FormatArg::Json) => Format::Json,
            Some(FormatArg::Csv) => Format::Csv,
            _ => Format::Table,
        }
    }
}
