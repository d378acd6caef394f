//! What each node is told when a step starts.

use anthill_protocol::pattern::{self, Blanks};
use anthill_protocol::slurm::Dialect;

use super::wire::{Place, Start};
use super::{Kind, Route, Step};
use crate::job_dir::Spawn;
use crate::variables::{self, slurm};

/// What a step of `srun` needs besides, for its variables and the names of its files.
pub struct Srun {
    pub dialect: Dialect,
    pub job_name: String,
    pub user: String,
}

/// Whether each task or node has a file of its own, which it then writes itself.
pub fn is_scattered(pattern: &str) -> bool {
    pattern::has_any(pattern, "tnN")
}

impl Srun {
    pub(super) fn blanks(&self, route: &Route, step: Option<u64>) -> Blanks<'_> {
        let (slurm, name, user) = (Some(&self.dialect), &*self.job_name, &*self.user);
        Blanks { slurm, name, user, step, ..Blanks::of(route.job()) }
    }
}

impl Step {
    /// For the tasks at `places[number]`.
    pub(super) fn start_on(
        &self,
        route: &Route,
        step: Option<u64>,
        places: &[Place],
        number: usize,
    ) -> Start {
        let tasks_at =
            |places: &[Place]| places.iter().map(|place| place.seats.len()).sum::<usize>();
        let (first_rank, size) = (tasks_at(&places[..number]) as u32, tasks_at(places));
        let (mut program, seats) = (self.program.clone(), &places[number].seats);
        let is_ranked = matches!(self.kind, Kind::Ranks(_));
        let own = [
            (variables::STEP, step.unwrap_or(0) as usize),
            ("ANTHILL_SIZE", size),
            ("PMI_SIZE", size),
            ("ANTHILL_LOCAL_SIZE", seats.len()),
            ("ANTHILL_NODE_RANK", number),
        ];
        let own = own.into_iter().filter(|_| is_ranked);
        program
            .environment
            .extend(own.map(|(name, value)| (name.into(), value.to_string().into())));
        program.environment.extend(route.variables(places).into_iter().filter(|_| is_ranked));
        program.environment.retain(|(name, _)| name != variables::CUDA);
        program.environment.extend(variables::picked_gpus().filter(|_| step.is_some()));
        let terminal = if let Kind::Lone { terminal } = self.kind { terminal } else { None };
        let command = program.arguments.first().map(|word| word.to_string_lossy());
        let command = anthill_protocol::job::program_name(command.as_deref().unwrap_or_default());
        let label = step.map(|step| format!("{step}: {command:.40}"));
        let is_helper = matches!(self.kind, Kind::Helper(_) | Kind::Daemons(_));
        let tasks = (first_rank..).zip(seats).map(|(rank, seats)| Spawn {
            rank: is_ranked.then_some(rank),
            seats: if is_helper { Vec::new() } else { seats.clone() },
            has_terminal: terminal.is_some(),
            is_helper,
            step: label.clone().filter(|_| !is_helper),
        });
        let (labels, by_lines) = (self.labels, self.labels || size > 1);
        let mut start = Start {
            program,
            tasks: tasks.collect(),
            has_input: number == 0,
            terminal,
            by_lines,
            labels,
            label_width: 0,
            first_number: None,
            files: Vec::new(),
        };
        if let Some(srun) = &self.srun {
            let parts = places.iter().map(|Place { share, seats }| slurm::Part {
                share: *share,
                tasks: seats.len() as u32,
                cpus: seats.iter().map(|own| own.len() as u32).sum(),
            });
            let parts: Vec<_> = parts.collect();
            let own =
                slurm::of_step(&route.layout, &srun.dialect, step.unwrap_or(0), &parts, number);
            start
                .program
                .environment
                .extend(own.into_iter().map(|(name, text)| (name.into(), text.into())));
            (start.first_number, start.label_width) =
                (Some(first_rank), (size - 1).to_string().len());
            let node = Some((route.node(places[number].share), number));
            let names = [&self.program.output, &self.program.errors];
            let files = (first_rank..).take(seats.len()).map(|rank| {
                let blanks = Blanks { node, rank, ..srun.blanks(route, step) };
                names
                    .map(|name| Some(blanks.fill(name.as_ref().filter(|name| is_scattered(name))?)))
            });
            start.files = files.collect();
        }
        start
    }
}
