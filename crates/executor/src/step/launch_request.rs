//! Builds the request that starts a step's tasks on each node.

use anthill_protocol::job::pattern::{self, PatternVars};
use anthill_protocol::job::slurm::SlurmCompat;

use super::pmix::PmixOffer;
use super::route::JobRoute;
use super::step_launcher::{Step, StepKind};
use super::wire::{NodePlacement, StartRequest};
use crate::attempt::environment::{self, slurm};
use crate::attempt::job_dir::{SpawnRequest, StepMember};
use crate::attempt::mpi_support::MpiSupport;

/// The extra details that a step of `srun` needs for its environment variables and file names.
pub struct SrunContext {
    pub dialect: SlurmCompat,
    pub job_name: String,
    pub user: String,
}

/// Whether a file name pattern gives each task or node its own file, which that node then writes
/// directly.
pub fn is_per_task_pattern(pattern: &str) -> bool {
    pattern::has_placeholder(pattern, "tnN")
}

impl SrunContext {
    pub(super) fn pattern_vars(&self, route: &JobRoute, step: Option<u64>) -> PatternVars<'_> {
        let slurm = Some(&self.dialect);
        let name = &*self.job_name;
        let user = &*self.user;
        PatternVars { slurm, name, user, step, ..PatternVars::for_job(route.job()) }
    }
}

impl Step {
    pub(super) fn program_name(&self) -> String {
        let command = self.program.arguments.first().map(|word| word.to_string_lossy());
        anthill_protocol::job::program_name(command.as_deref().unwrap_or_default()).into()
    }

    /// The protocols that a step of `size` tasks offers. By default a single task is not offered
    /// PMIx, because a lone Open MPI process needs no PMIx server, and can spawn other processes
    /// only without one. Under `srun` it does need one, because it finds Slurm's variables.
    pub(super) fn mpi_support(&self, size: usize) -> MpiSupport {
        match (&self.kind, self.mpi) {
            (StepKind::Ranks(_), Some(chosen)) => chosen,
            (StepKind::Ranks(_), None) if size > 1 || self.srun.is_some() => MpiSupport::Pmix,
            (StepKind::Ranks(_), None) => MpiSupport::Pmi,
            _ => MpiSupport::None,
        }
    }

    /// Builds the request for the tasks at `placements[number]`. `namespace` is set if the step
    /// offers PMIx.
    pub(super) fn start_request(
        &self,
        route: &JobRoute,
        step: Option<u64>,
        placements: &[NodePlacement],
        number: usize,
        namespace: Option<&str>,
    ) -> StartRequest {
        let tasks_at = |placements: &[NodePlacement]| {
            placements.iter().map(|placement| placement.cpu_slots.len()).sum::<usize>()
        };
        let first_rank = tasks_at(&placements[..number]) as u32;
        let size = tasks_at(placements);
        let mut program = self.program.clone();
        let cpu_slots = &placements[number].cpu_slots;
        let is_ranked = matches!(self.kind, StepKind::Ranks(_));
        let own = [
            (environment::STEP, step.unwrap_or(0) as usize),
            ("ANTHILL_SIZE", size),
            ("ANTHILL_LOCAL_SIZE", cpu_slots.len()),
            ("ANTHILL_NODE_RANK", number),
        ];
        let mpi = self.mpi_support(size);
        let for_pmi = (mpi != MpiSupport::None).then_some(("PMI_SIZE", size));
        let own = own.into_iter().chain(for_pmi).filter(|_| is_ranked);
        program
            .environment
            .extend(own.map(|(name, value)| (name.into(), value.to_string().into())));
        program.environment.extend(route.variables(placements).into_iter().filter(|_| is_ranked));
        program.environment.retain(|(name, _)| name != environment::CUDA);
        program.environment.extend(environment::picked_gpus().filter(|_| step.is_some()));
        let terminal = if let StepKind::Single { terminal } = self.kind { terminal } else { None };
        // Other users may see the timeline, so the label leaves out the step's own name.
        let label = step.map(|step| format!("{step}: {:.40}", self.program_name()));
        let member = step.map(|step| StepMember {
            step,
            memory_bytes: self.settings.memory_limit(&route.layout, &placements[number]),
            oom_kills_step: self.settings.oom_kills_step,
        });
        let is_helper = matches!(self.kind, StepKind::Helper(_) | StepKind::Daemons(_));
        let tasks = (first_rank..).zip(cpu_slots).map(|(rank, cpu_slots)| SpawnRequest {
            rank: is_ranked.then_some(rank),
            cpu_slots: if is_helper { Vec::new() } else { cpu_slots.clone() },
            has_terminal: terminal.is_some(),
            mpi,
            is_helper: is_helper || self.settings.is_visitor,
            member,
            step: label.clone().filter(|_| !is_helper),
        });
        let labels = self.labels;
        let by_lines = self.labels || size > 1;
        let mut start = StartRequest {
            program,
            tasks: tasks.collect(),
            has_input: number == 0,
            terminal,
            by_lines,
            labels,
            label_width: 0,
            first_number: None,
            files: Vec::new(),
            pmix: namespace.map(|namespace| PmixOffer {
                namespace: namespace.into(),
                node: route.node(placements[number].share).to_string(),
            }),
        };
        if let Some(srun) = &self.srun {
            let parts =
                placements.iter().map(|NodePlacement { share, cpu_slots }| slurm::StepNode {
                    share: *share,
                    tasks: cpu_slots.len() as u32,
                    cpus: cpu_slots.iter().map(|own| own.len() as u32).sum(),
                });
            let parts: Vec<_> = parts.collect();
            let own =
                slurm::for_step(&route.layout, &srun.dialect, step.unwrap_or(0), &parts, number);
            start
                .program
                .environment
                .extend(own.into_iter().map(|(name, text)| (name.into(), text.into())));
            start.first_number = Some(first_rank);
            start.label_width = (size - 1).to_string().len();
            let node = Some((route.node(placements[number].share), number));
            let names = [&self.program.output, &self.program.errors];
            let files = (first_rank..).take(cpu_slots.len()).map(|rank| {
                let pattern_vars = PatternVars { node, rank, ..srun.pattern_vars(route, step) };
                names.map(|name| {
                    Some(
                        pattern_vars
                            .expand(name.as_ref().filter(|name| is_per_task_pattern(name))?),
                    )
                })
            });
            start.files = files.collect();
        }
        start
    }
}
