//! The options of a job written for Slurm that Anthill's own command line lacks, and the
//! environment that such a job expects.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use anthill_protocol::job::resources::{MailEvent, Resources};
use anthill_protocol::job::slurm::{SlurmCompat, Variables};
use anyhow::{Context, Result};
use jiff::Timestamp;

use super::options::SubmitOptions;

/// The variables that survive `--export=NONE`. Slurm would get them from a login shell.
const LOGIN_VARIABLES: [&str; 4] = ["HOME", "LOGNAME", "SHELL", "USER"];
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Prefixes, after `SLURM_`, of the variables that describe one job, and so must not leak into a
/// job that it submits.
const PER_JOB_PREFIXES: [&str; 18] = [
    "ARRAY_", "CPUS_", "GPUS", "GTIDS", "JOB", "LAUNCH_", "LOCALID", "MEM_PER_", "NNODES", "NODE",
    "NPROCS", "NTASKS", "PROCID", "RESTART_", "STEP", "SUBMIT_", "TASKS_", "TRES_",
];

/// The options that only Slurm's commands and `#SBATCH` directives can give.
#[derive(Default, Clone)]
pub struct SlurmExtras {
    pub not_on: BTreeSet<Name>,
    pub mail_on: BTreeSet<MailEvent>,
    pub not_before: Option<Timestamp>,
    pub comment: Option<String>,
    pub extra: Option<String>,
    pub mail_user: Option<String>,
    pub errors: Option<String>,
    pub input: Option<String>,
    pub appends: bool,
    pub working_dir: Option<PathBuf>,
    pub export: Option<String>,
    /// Environment variables that echo Slurm options which Anthill does not have.
    pub variables: Variables,
}

fn set_variable(
    environment: &mut Vec<(OsString, OsString)>,
    name: &str,
    value: impl Into<OsString>,
) {
    environment.retain(|(other, _)| other != name);
    environment.push((name.into(), value.into()));
}

/// Splits the value of `--export` into items. A quoted value may contain commas.
fn items(list: &str) -> impl Iterator<Item = String> {
    let mut quote = None;
    let items = list.split(move |next: char| {
        if "'\"".contains(next) && quote.take_if(|open| *open == next).is_none() {
            quote.get_or_insert(next);
        }
        next == ',' && quote.is_none()
    });
    items.map(|item| match item.split_once('=') {
        Some((name, value)) => format!("{}={}", name.trim(), value.trim_matches(['"', '\''])),
        None => item.trim().into(),
    })
}

impl SlurmExtras {
    /// Adds these options to a job's resource request.
    pub(crate) fn apply_to_resources(&self, options: &SubmitOptions, resources: &mut Resources) {
        let last_index = options.array.as_ref().and_then(|array| array.indexes.last().copied());
        resources.slurm = Some(
            SlurmCompat {
                comment: self.comment.clone(),
                extra: self.extra.clone(),
                mail_user: self.mail_user.clone(),
                last_index,
            }
            .into(),
        );
        resources.not_on = self.not_on.clone();
        resources.not_before = self.not_before;
        resources.mail_on = self.mail_on.clone();
    }

    /// Sets the program's files and working directory, and filters its environment by `--export`.
    pub fn apply_to_program(&self, program: &mut Program) -> Result<()> {
        program.errors = self.errors.clone();
        program.input = self.input.clone();
        program.appends = self.appends;
        if let Some(working_dir) = &self.working_dir {
            let working_dir = Path::new(&program.dir).join(working_dir);
            program.dir = std::path::absolute(&working_dir).context("--chdir")?.into();
        }
        let items: Vec<String> = self.export.iter().flat_map(|list| items(list)).collect();
        let environment = &mut program.environment;
        if !(items.is_empty() || items.iter().any(|item| item.eq_ignore_ascii_case("all"))) {
            environment.retain(|(name, _)| {
                let name = name.to_string_lossy();
                let is_ours = name.starts_with("SLURM") || name == "ANTHILL_DIR";
                is_ours
                    || LOGIN_VARIABLES.contains(&&*name)
                    || items.iter().any(|item| *item == name)
            });
            if environment.iter().all(|(name, _)| name != "PATH") {
                set_variable(environment, "PATH", DEFAULT_PATH);
            }
        }
        for (name, value) in items.iter().filter_map(|item| item.split_once('=')) {
            set_variable(environment, name, value);
        }
        Ok(())
    }

    /// Prepares a new job's program: does what `apply_to_program` does, and sets the `SLURM_*`
    /// variables that describe the request.
    pub fn prepare_new_job(&self, options: &SubmitOptions, program: &mut Program) -> Result<()> {
        let job = &options.job;
        let from = program.dir.clone();
        program.environment.retain(|(name, _)| {
            let name = name.to_string_lossy();
            let own = name.strip_prefix("SLURM_");
            name != "SLURMD_NODENAME"
                && !own.is_some_and(|own| PER_JOB_PREFIXES.iter().any(|it| own.starts_with(it)))
        });
        self.apply_to_program(program)?;
        let mebibytes = |bytes: Option<u64>| bytes.map(|bytes| bytes.div_ceil(1 << 20));
        let indexes = options.array.as_ref().map(|array| &array.indexes);
        let step = indexes.map(|all| {
            let gaps: BTreeSet<u32> =
                all.iter().zip(all.iter().skip(1)).map(|(a, b)| b - a).collect();
            gaps.first().filter(|_| gaps.len() == 1).map_or(1, |&gap| gap.into())
        });
        let numbers = [
            ("SLURM_NTASKS", job.tasks.map(u64::from)),
            ("SLURM_NPROCS", job.tasks.map(u64::from)),
            (
                "SLURM_CPUS_PER_TASK",
                job.cpus.filter(|(_, most)| most.is_none()).map(|(n, _)| n.into()),
            ),
            ("SLURM_MEM_PER_NODE", mebibytes(job.mem)),
            ("SLURM_MEM_PER_CPU", mebibytes(job.mem_per_cpu)),
            ("SLURM_ARRAY_TASK_COUNT", indexes.map(|all| all.len() as u64)),
            ("SLURM_ARRAY_TASK_MIN", indexes.and_then(|all| all.first()).map(|&n| n.into())),
            ("SLURM_ARRAY_TASK_MAX", indexes.and_then(|all| all.last()).map(|&n| n.into())),
            ("SLURM_ARRAY_TASK_STEP", step),
        ];
        let numbers = numbers.into_iter().filter_map(|(name, n)| Some((name, n?.to_string())));
        let environment = &mut program.environment;
        for (name, value) in numbers.chain(self.variables.clone()) {
            set_variable(environment, name, value);
        }
        set_variable(environment, "SLURM_SUBMIT_DIR", from);
        set_variable(environment, "SLURM_SUBMIT_HOST", nix::unistd::gethostname()?);
        set_variable(environment, "SLURM_CLUSTER_NAME", anthill_slurm::CLUSTER);
        Ok(())
    }
}
