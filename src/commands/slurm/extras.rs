//! What a job that was written for Slurm has besides our own options.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use anthill_protocol::resources::{Occasion, Resources};
use anthill_protocol::slurm::{Dialect, Variables};
use anyhow::{Context, Result};
use jiff::Timestamp;

use crate::cli::job::SubmitOptions;

/// With `--export=NONE`, Slurm would ask a login shell for the user's environment.
const OF_A_LOGIN: [&str; 4] = ["HOME", "LOGNAME", "SHELL", "USER"];
const PLAIN_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// What is true of one job, and so must not reach another that it submits.
const OF_A_JOB: [&str; 18] = [
    "ARRAY_", "CPUS_", "GPUS", "GTIDS", "JOB", "LAUNCH_", "LOCALID", "MEM_PER_", "NNODES", "NODE",
    "NPROCS", "NTASKS", "PROCID", "RESTART_", "STEP", "SUBMIT_", "TASKS_", "TRES_",
];

#[derive(Default, Clone)]
pub(crate) struct Extras {
    pub(super) not_on: BTreeSet<Name>,
    pub(super) mail_on: BTreeSet<Occasion>,
    pub(super) not_before: Option<Timestamp>,
    pub(super) comment: Option<String>,
    pub(super) errors: Option<String>,
    pub(super) input: Option<String>,
    pub(super) appends: bool,
    pub(super) folder: Option<PathBuf>,
    pub(super) export: Option<String>,
    /// Those that repeat an option of Slurm's which we do not have.
    pub(super) variables: Variables,
}

fn set(environment: &mut Vec<(OsString, OsString)>, name: &str, value: impl Into<OsString>) {
    environment.retain(|(other, _)| other != name);
    environment.push((name.into(), value.into()));
}

/// The items of `--export`. A quoted value may have commas.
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

impl Extras {
    pub(crate) fn ask_for(&self, options: &SubmitOptions, resources: &mut Resources) {
        let last_index = options.array.as_ref().and_then(|array| array.indexes.last().copied());
        resources.slurm = Some(Dialect { comment: self.comment.clone(), last_index }.into());
        (resources.not_on, resources.not_before) = (self.not_on.clone(), self.not_before);
        resources.mail_on = self.mail_on.clone();
    }

    /// Gives the program its files, its folder, and the variables that it is to take along.
    pub(super) fn settle(&self, program: &mut Program) -> Result<()> {
        (program.errors, program.input) = (self.errors.clone(), self.input.clone());
        program.appends = self.appends;
        if let Some(folder) = &self.folder {
            let folder = Path::new(&program.folder).join(folder);
            program.folder = std::path::absolute(&folder).context("--chdir")?.into();
        }
        let items: Vec<String> = self.export.iter().flat_map(|list| items(list)).collect();
        let environment = &mut program.environment;
        if !(items.is_empty() || items.iter().any(|item| item.eq_ignore_ascii_case("all"))) {
            environment.retain(|(name, _)| {
                let name = name.to_string_lossy();
                let is_ours = name.starts_with("SLURM") || name == "ANTHILL_DIR";
                is_ours || OF_A_LOGIN.contains(&&*name) || items.iter().any(|item| *item == name)
            });
            if environment.iter().all(|(name, _)| name != "PATH") {
                set(environment, "PATH", PLAIN_PATH);
            }
        }
        for (name, value) in items.iter().filter_map(|item| item.split_once('=')) {
            set(environment, name, value);
        }
        Ok(())
    }

    /// The same for a new job, with the variables that say what it has asked for.
    pub(crate) fn dress(&self, options: &SubmitOptions, program: &mut Program) -> Result<()> {
        let (job, from) = (&options.job, program.folder.clone());
        program.environment.retain(|(name, _)| {
            let name = name.to_string_lossy();
            let own = name.strip_prefix("SLURM_");
            name != "SLURMD_NODENAME"
                && !own.is_some_and(|own| OF_A_JOB.iter().any(|it| own.starts_with(it)))
        });
        self.settle(program)?;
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
        numbers
            .chain(self.variables.clone())
            .for_each(|(name, value)| set(environment, name, value));
        set(environment, "SLURM_SUBMIT_DIR", from);
        set(environment, "SLURM_SUBMIT_HOST", nix::unistd::gethostname()?);
        set(environment, "SLURM_CLUSTER_NAME", super::CLUSTER);
        Ok(())
    }
}
