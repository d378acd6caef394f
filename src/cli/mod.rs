//! The command line.

pub(crate) mod admin;
pub(crate) mod history;
pub(crate) mod job;
pub(crate) mod plugins;
pub(crate) mod reservations;
pub(crate) mod rules;
pub(crate) mod sharing;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anthill_protocol::resources::Signal;
use anthill_protocol::units::{self, UnitError};
use anthill_protocol::{JobId, Name};
use clap::error::ErrorKind;
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum, value_parser};
use jiff::{Timestamp, ZonedDateTime};

use self::admin::{AdminCommand, SetupCommand};
use self::history::{HistoryCommand, JobSearch, TokenCommand};
use self::job::{JobOptions, StepOptions, SubmitOptions};
use self::plugins::WatchCommand;
use self::reservations::CalendarCommand;
use self::rules::{RulesCommand, Simulate};
use crate::output::{Format, note};

const WRONG_COMMAND_LINE: u8 = 2;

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
    /// How to print data; parquet and swf are for `usage` [default: table]
    #[arg(long, global = true, ignore_case = true, help_heading = "Common options")]
    format: Option<AnyFormat>,
    /// Short for --format json
    #[arg(long, global = true, conflicts_with = "format", help_heading = "Common options")]
    json: bool,
    /// The collector to ask
    #[arg(long, global = true, value_name = "NAME", help_heading = "Common options")]
    pub(crate) collector: Option<Name>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum AnyFormat {
    Table,
    Csv,
    Json,
    Parquet,
    Swf,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    #[command(flatten)]
    User(Box<UserCommand>),
    #[command(flatten)]
    Calendar(Box<CalendarCommand>),
    #[command(flatten)]
    History(Box<HistoryCommand>),
    #[command(flatten)]
    Watch(Box<WatchCommand>),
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
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
    /// Write a manual page for each command into a folder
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
    /// Make sbatch, srun, squeue and the rest of Slurm's commands, as links to this program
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
    /// Get a job's resources, and a shell on its first node
    Shell {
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
        /// A command; or after a script, arguments that begin with a dash
        #[arg(last = true)]
        command: Vec<OsString>,
        #[command(flatten)]
        options: Box<SubmitOptions>,
    },
    /// Wait for jobs to finish; succeeds if all completed
    Wait {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Stop jobs, or take them off the queue
    Cancel {
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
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
    /// Send a signal to jobs: to the tasks of their steps, or if none is running, to their scripts
    Signal {
        /// Such as USR1; with B: before it, always to the script
        #[arg(value_parser = job::signal)]
        signal: Signal,
        #[arg(required = true, value_name = "ID")]
        jobs: Vec<JobId>,
    },
    /// Print a job's output
    Logs {
        id: JobId,
        /// Keep printing until the job ends
        #[arg(short, long)]
        follow: bool,
    },
    /// List unfinished jobs, or search all
    Jobs(JobSearch),
    /// List the frameworks that take offers, with their tasks' jobs
    Frameworks,
    /// On a workstation, show how it is shared with the cluster, pause that, or set your terms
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
    /// Print a metric's series
    Query(Query),
    /// Open a job's page, or the front page, signed in
    Open {
        id: Option<JobId>,
        /// Only print the link
        #[arg(long)]
        print: bool,
    },
    /// Write a job's profile as one HTML file that opens offline
    Report {
        id: JobId,
        /// The file to write, or - for standard output [default: job-ID.html]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Print a token for the HTTP API, or revoke tokens
    #[command(args_conflicts_with_subcommands = true)]
    Token {
        /// How long it lasts
        #[arg(long = "for", value_name = "D", default_value = "30d")]
        #[arg(value_parser = units::parse_duration)]
        lifetime_seconds: u64,
        /// Let it change the cluster's settings and rules too
        #[arg(long)]
        admin: bool,
        #[command(subcommand)]
        revoke: Option<TokenCommand>,
    },
}

/// The processes that systemd, `up` and the agent start.
#[derive(Subcommand)]
pub(crate) enum Process {
    /// Run this machine's collector
    Collector {
        /// Its folder in a local cluster
        #[arg(long, hide = true)]
        local: Option<PathBuf>,
    },
    /// Run this machine's agent
    Agent {
        /// Its folder in a local cluster
        #[arg(long, hide = true)]
        local: Option<PathBuf>,
        /// The file in which anthill-jobs.service says where jobs go
        #[arg(long, value_name = "FILE")]
        shelter: Option<PathBuf>,
    },
    #[command(hide = true)]
    Shelter { file: PathBuf },
    #[command(hide = true)]
    Porter {
        #[arg(long)]
        awaits_owner: bool,
    },
    #[command(hide = true)]
    Janitor { dir: PathBuf },
    #[command(hide = true)]
    Probe,
}

#[derive(Args, Default)]
pub(crate) struct Up {
    /// How many collectors to run [default: 1, or 3 with --demo]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=9))]
    pub(crate) collectors: Option<u32>,
    /// How many nodes to run [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    pub(crate) nodes: Option<u32>,
    /// The CPUs that each node offers [default: the machine's]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cpus: Option<u32>,
    /// The memory that each node offers [default: the machine's]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_size)]
    pub(crate) mem: Option<u64>,
    /// The GPUs that each node offers, counting on from /dev/nvidia0 [default: 0]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(0..=64))]
    pub(crate) gpus: Option<u32>,
    /// The most processes and threads that a job may have on a node [default: 16384 or more]
    #[arg(long, value_name = "N", value_parser = crate::machine::config::parse_process_limit)]
    pub(crate) max_job_processes: Option<u32>,
    /// The first collector's port for pages (TCP) and agents (UDP); 0 picks free ones [default: 7070]
    #[arg(long, value_name = "P")]
    pub(crate) port: Option<u16>,
    /// Put your own work first: jobs get what you leave, and stop when you need it; see `sharing`
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub(crate) workstation: Option<bool>,
    /// Also submit a few programs with different habits
    #[arg(long)]
    pub(crate) demo: bool,
    /// Return when the cluster is ready, and leave it running
    #[arg(short, long)]
    pub(crate) detach: bool,
}

#[derive(Args)]
pub(crate) struct Query {
    /// Such as cpu_used_cores or memory_used_bytes, or several with commas between them
    pub(crate) metric: String,
    /// Only this node
    #[arg(long, value_name = "NAME")]
    pub(crate) node: Option<Name>,
    /// A job's series, instead of the nodes'
    #[arg(long, value_name = "ID")]
    pub(crate) job: Option<JobId>,
    /// Such as "2027-03-01 14:00" or -2h [default: the job's start, or ten minutes back]
    #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
    pub(crate) from: Option<Timestamp>,
    /// Exclusive [default: the job's end, or now]
    #[arg(long, value_name = "T", value_parser = instant, allow_hyphen_values = true)]
    pub(crate) to: Option<Timestamp>,
    /// Each point is a mean over this long [default: 1s]
    #[arg(long, value_name = "D", value_parser = units::parse_duration)]
    pub(crate) interval: Option<u64>,
}

fn instant(text: &str) -> Result<Timestamp, UnitError> {
    units::parse_instant(text, &ZonedDateTime::now())
}

/// A duration that may be zero.
fn wait(text: &str) -> Result<u64, UnitError> {
    let is_zero = text.trim().trim_end_matches(char::is_alphabetic).parse() == Ok(0_u8);
    if is_zero { Ok(0) } else { units::parse_duration(text) }
}

impl Cli {
    /// On failure, help or one sentence has been printed.
    pub(crate) fn read() -> Result<Self, ExitCode> {
        let suited = Self::try_parse().and_then(|cli| {
            let is_usage = matches!(&cli.command, Command::History(command) if matches!(**command, HistoryCommand::Usage(_)));
            match cli.format {
                Some(AnyFormat::Parquet | AnyFormat::Swf) if !is_usage => {
                    Err(Self::command().error(ErrorKind::InvalidValue, "only `usage` has the formats parquet and swf"))
                }
                _ => Ok(cli),
            }
        });
        suited.map_err(|error| {
            if error.use_stderr()
                && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand
            {
                note(format_args!("anthill: {}", one_sentence(&error.to_string())));
            } else {
                let _ = error.print();
            }
            if error.use_stderr() { WRONG_COMMAND_LINE.into() } else { ExitCode::SUCCESS }
        })
    }

    pub(crate) fn given_format(&self) -> Option<AnyFormat> {
        self.json.then_some(AnyFormat::Json).or(self.format)
    }

    pub(crate) fn format(&self) -> Format {
        match self.given_format() {
            Some(AnyFormat::Json) => Format::Json,
            Some(AnyFormat::Csv) => Format::Csv,
            _ => Format::Table,
        }
    }
}

/// clap's complaint and its spelling suggestion, without the usage.
pub(crate) fn one_sentence(complaint: &str) -> String {
    let (fault, rest) = complaint.split_once("\n\n").unwrap_or((complaint, ""));
    let fault: Vec<&str> = fault.trim_start_matches("error: ").lines().map(str::trim).collect();
    let tip = rest
        .lines()
        .filter(|line| line.contains("similar"))
        .find_map(|line| line.split_once("tip: "));
    format!("{}; {}", fault.join(" "), tip.map_or("see --help", |(_, tip)| tip))
}
