//! Makes our own options of Slurm's. A later option replaces an earlier one, except that
//! mail types add up.

use std::collections::BTreeSet;

use anthill_protocol::request::Request;
use anthill_protocol::resources::{Dependency, Occasion};
use anthill_protocol::search::JobFilter;
use anthill_protocol::view::NodeView;
use anthill_protocol::{JobId, Name, hosts, units};
use anyhow::Result;

use super::getopt::{Given, Misuse};
use super::options::{IGNORED, IGNORED_BY_SRUN, REFUSED, has};
use super::{Extras, own_name, words};
use crate::cli::job::{self, SubmitOptions, label};
use crate::client::Client;
use crate::output::note;

/// Of each of these groups, only the last counts.
const RIVALS: [&[&str]; 4] = [
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["requeue", "no-requeue"],
    &["ntasks-per-node", "tasks-per-node"],
    &["cpu-bind", "cpu_bind"],
];

/// An empty value takes most options back. For these, it is a template's unset variable.
const NEVER_EMPTY: &str =
    "cpus-per-task mem mem-per-cpu mem-per-gpu nodes ntasks ntasks-per-node time";

pub(super) struct Wish {
    /// Whose warnings these are.
    command: &'static str,
    given: Vec<Given>,
}

/// How many nodes and tasks, and CPUs for each task.
pub(super) type Shape = (Option<u32>, Option<u32>, Option<u32>);

/// The option that asks for them, how many, and of which type.
type Gpus<'a> = (&'a Given, u32, Option<String>);

fn unsupported(option: &Given, what: &str) -> Misuse {
    option.fault(format_args!("Anthill has no {what}"))
}

impl Wish {
    /// `honoured` are options that this command honours, and others do not.
    pub(super) fn new(
        command: &'static str,
        all: Vec<Given>,
        honoured: &str,
    ) -> Result<Self, Misuse> {
        let mut wish = Self { command, given: Vec::new() };
        for option in all {
            let rivals = RIVALS.iter().find(|group| group.contains(&option.name));
            let level = |it: &Given| (it.place.is_empty(), it.place.contains(", line "));
            let is_typed = level(&option) != (false, false);
            if is_typed && has(NEVER_EMPTY, option.name) && option.text().trim().is_empty() {
                return Err(option.fault("it needs a value"));
            }
            let is_rival = |it: &&Given| {
                it.name != option.name
                    && RIVALS[0].contains(&it.name)
                    && level(it) == level(&option)
            };
            if let Some(rival) =
                wish.given.iter().find(is_rival).filter(|_| RIVALS[0].contains(&option.name))
            {
                return Err(option.fault(format_args!("it cannot go with --{}", rival.name)));
            }
            let adds_up = option.name == "mail-type" && !option.text().is_empty();
            if !adds_up {
                wish.given.retain(|it| {
                    it.name != option.name && !rivals.is_some_and(|all| all.contains(&it.name))
                });
            }
            wish.given.push(option);
        }
        for option in wish.given.iter().filter(|option| !has(honoured, option.name)) {
            if has(REFUSED, option.name) {
                return Err(option
                    .fault("Anthill cannot honour this, and it would change what the job gets"));
            } else if has(IGNORED, option.name) || has(IGNORED_BY_SRUN, option.name) {
                wish.warn(option, "Anthill has no such thing, so this is ignored");
            }
        }
        if let Some(option) =
            wish.get("distribution").filter(|it| !["block", "*"].contains(&it.text()))
        {
            wish.warn(option, "ranks are always dealt out in blocks");
        }
        if let Some(option) = wish.get("clusters") {
            option.read(super::ensure_here)?;
        }
        Ok(wish)
    }

    pub(super) fn warn(&self, option: &Given, why: &str) {
        note(format_args!("{}: warning: {}", self.command, option.about(why)));
    }

    /// The first of these options that was given. An empty value takes one back.
    pub(super) fn get(&self, names: &str) -> Option<&Given> {
        let find =
            |name| self.given.iter().find(|it| it.name == name && it.value.as_deref() != Some(""));
        names.split(' ').find_map(find)
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|option| option.text().into())
    }

    fn read<T, E: std::fmt::Display>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, Misuse> {
        self.get(name).map(|option| option.read(read)).transpose()
    }

    pub(super) fn count(&self, names: &str) -> Result<Option<u32>, Misuse> {
        self.get(names).map(Given::count).transpose()
    }

    pub(super) fn hosts(&self, name: &str) -> Result<BTreeSet<Name>, Misuse> {
        let list = |text: &str| match text.contains('/') {
            true => anyhow::Ok(hosts::parse(&std::fs::read_to_string(text)?)?),
            false => Ok(hosts::parse(text)?),
        };
        Ok(self.read(name, list)?.unwrap_or_default())
    }

    /// In whole minutes, as Slurm keeps it.
    pub(super) fn time_seconds(&self) -> Result<Option<u64>, Misuse> {
        let limit = self.read("time", |text| {
            let is_none =
                ["unlimited", "infinite", "-1"].iter().any(|it| text.eq_ignore_ascii_case(it))
                    || text.contains('0') && text.chars().all(|c| "0:-".contains(c));
            (!is_none).then(|| units::parse_time_limit(text)).transpose()
        });
        Ok(limit?.flatten().map(|seconds| seconds.next_multiple_of(60)))
    }

    /// Those that say how many a node has come first, and the first decides.
    fn all_gpus(&self) -> Result<Vec<Gpus<'_>>, Misuse> {
        let options = ["gres", "gpus-per-node", "gpus", "gpus-per-task"].map(|name| self.get(name));
        options
            .into_iter()
            .flatten()
            .filter_map(|option| Self::gpus_in(option).transpose())
            .collect()
    }

    pub(super) fn gpus(&self) -> Result<Option<Gpus<'_>>, Misuse> {
        Ok(self.all_gpus()?.into_iter().next())
    }

    fn gpus_in(option: &Given) -> Result<Option<Gpus<'_>>, Misuse> {
        let text = option.text().trim().to_ascii_lowercase();
        let mut parts: Vec<&str> =
            text.trim_start_matches("gres:").trim_start_matches("gres/").split(':').collect();
        if text == "none" {
            return Ok(None);
        } else if text.contains(',') || option.name == "gres" && parts.remove(0) != "gpu" {
            return Err(unsupported(option, "generic resource but gpu, of one type"));
        }
        let count = parts.pop_if(|last| {
            last.starts_with(|c: char| c.is_ascii_digit()) && last.parse::<u32>().is_ok()
        });
        match (&parts[..], count.and_then(|count| count.parse().ok())) {
            ([] | [_], count) if count.is_some() || option.name == "gres" => {
                Ok(Some((option, count.unwrap_or(1), parts.pop().map(Into::into)))
                    .filter(|it| it.1 > 0))
            }
            _ => {
                Err(option
                    .fault("write a number of GPUs, with their type before it if that matters"))
            }
        }
    }

    /// Without GPUs. With a range of nodes, the job takes the fewest.
    pub(super) fn shape(&self) -> Result<Shape, Misuse> {
        let range = self.read("nodes", |text| {
            let (fewest, most) = text.split_once('-').unwrap_or((text, text));
            let range = fewest.parse::<u32>().ok().zip(most.parse::<u32>().ok());
            range
                .filter(|&(a, b)| 0 < a && a <= b)
                .ok_or("write a number above zero, or a range such as 2-4")
        })?;
        let (named, mut tasks) = (self.hosts("nodelist")?.len() as u32, self.count("ntasks")?);
        let mut nodes =
            range.map(|(fewest, most)| named.clamp(fewest, most)).or((named > 0).then_some(named));
        if let Some(option) = self.get("nodelist").filter(|_| nodes > Some(named)) {
            return Err(option.fault("name all of the job's nodes, or none"));
        }
        if let Some(option) = self.get("ntasks-per-node tasks-per-node") {
            let each = option.count()?;
            let needed = tasks.map_or(1, |tasks| tasks.div_ceil(each));
            if range.is_some_and(|(_, most)| most < needed) {
                return Err(option.fault(format_args!("the tasks would need {needed} nodes")));
            }
            let count = *nodes.insert(nodes.unwrap_or(1).max(needed));
            tasks = tasks.or(Some(count.saturating_mul(each)));
        }
        if let Some((option, tasks)) =
            self.get("nodes nodelist").zip(tasks).filter(|(_, n)| Some(*n) < nodes)
        {
            self.warn(option, &format!("there are fewer tasks than nodes, so this takes {tasks}"));
            nodes = Some(tasks);
        }
        Ok((nodes, tasks, self.count("cpus-per-task")?))
    }

    /// GPUs are given out for each node, so the others must come to the same on each.
    fn shape_with_gpus(&self) -> Result<(Shape, u32), Misuse> {
        let (mut nodes, mut tasks, mut cpus) = self.shape()?;
        let Some((option, count, _)) = self.gpus()? else {
            let idle = self.get("cpus-per-gpu mem-per-gpu ntasks-per-gpu");
            return idle
                .map_or(Ok(((nodes, tasks, cpus), 0)), |it| Err(it.fault("the job has no GPUs")));
        };
        let is_for_all = ["gpus", "gpus-per-task"].contains(&option.name);
        if is_for_all || self.get("cpus-per-gpu ntasks-per-gpu").is_some() {
            nodes.get_or_insert(1);
        }
        let width = nodes.unwrap_or(1);
        let total = |option: &Given, count: u32| match option.name {
            "gpus" => count,
            "gpus-per-task" => count.saturating_mul(tasks.unwrap_or(width)),
            _ => count.saturating_mul(width),
        };
        let all = total(option, count);
        if let Some((other, ..)) = self.all_gpus()?.iter().find(|(it, n, _)| total(it, *n) > all) {
            return Err(other.fault(format_args!("that is more GPUs than --{} gives", option.name)));
        }
        if all % width != 0 {
            return Err(
                option.fault("each node gets the same number of GPUs, so use --gpus-per-node")
            );
        } else if let Some(option) = self.get("gpus-per-task").filter(|_| tasks > Some(width)) {
            self.warn(
                option,
                "each task sees all of the job's GPUs on its node; choose by SLURM_LOCALID",
            );
        }
        tasks = tasks.or(self.count("ntasks-per-gpu")?.map(|each| each.saturating_mul(all)));
        let for_gpus = self.count("cpus-per-gpu")?.map(|each| each.saturating_mul(all));
        cpus = cpus.or(for_gpus.map(|all| all.div_ceil(tasks.unwrap_or(width))));
        Ok(((nodes, tasks, cpus), all / width))
    }

    fn mail(&self) -> Result<BTreeSet<Occasion>, Misuse> {
        let mut occasions = BTreeSet::new();
        for option in self.given.iter().filter(|option| option.name == "mail-type") {
            match self.mail_types(option)? {
                Some(more) => occasions.extend(more),
                None => occasions.clear(),
            }
        }
        Ok(occasions)
    }

    /// Returns `None` for `NONE`, which takes back the types before it.
    fn mail_types(&self, option: &Given) -> Result<Option<BTreeSet<Occasion>>, Misuse> {
        use Occasion::*;
        let mut occasions = BTreeSet::new();
        for kind in option.list() {
            occasions.extend(match &*kind.to_ascii_uppercase() {
                "NONE" => return Ok(None),
                "ALL" => &[Begin, End, Fail, Requeue][..],
                "BEGIN" => &[Begin],
                "END" => &[End],
                "FAIL" => &[Fail],
                "REQUEUE" => &[Requeue],
                "TIME_LIMIT" => &[Timeout],
                "ARRAY_TASKS" => &[ArrayTasks],
                "TIME_LIMIT_50" | "TIME_LIMIT_80" | "TIME_LIMIT_90" | "STAGE_OUT"
                | "INVALID_DEPEND" => {
                    self.warn(option, &format!("no mail is sent for {kind}"));
                    &[]
                }
                _ => {
                    return Err(
                        option.fault("write NONE, BEGIN, END, FAIL, REQUEUE, TIME_LIMIT or ALL")
                    );
                }
            });
        }
        Ok(Some(occasions))
    }

    /// With `singleton` as the caller's unfinished jobs of that name.
    async fn dependencies(&self, client: &Client, name: &str) -> Result<Vec<Dependency>> {
        let (Some(option), mut all) = (self.get("dependency"), Vec::new()) else {
            return Ok(Vec::new());
        };
        for item in option.list().map(|item| item.to_ascii_lowercase()) {
            let kind = item.split(':').next().unwrap_or_default();
            if item.contains(['?', '+'])
                || ["after", "aftercorr", "afterburstbuffer"].contains(&kind)
            {
                return Err(unsupported(option, "dependencies but afterok, afternotok, afterany and singleton, joined by commas").into());
            } else if item == "singleton" {
                let filter = JobFilter {
                    user: Some(own_name()),
                    folds_arrays: true,
                    ..JobFilter::default()
                };
                let namesakes =
                    client.jobs(filter).await?.into_iter().filter(|job| job.name == name);
                let condition = anthill_protocol::resources::Condition::Any;
                all.extend(namesakes.map(|job| Dependency { condition, job: job.id }));
            } else {
                let item = if item.contains(':') { item } else { format!("any:{item}") };
                let how = "write afterok:ID, afternotok:ID, afterany:ID or singleton";
                all.extend(Dependency::parse_list(&item).map_err(|_| option.fault(how))?);
            }
        }
        Ok(all)
    }

    /// The features that all its nodes must have, and those of which one will do.
    fn constraint(&self) -> Result<(Vec<String>, Vec<String>), Misuse> {
        let Some(option) = self.get("constraint") else { return Ok(Default::default()) };
        let text = option.text().trim();
        let names = text.split(['&', ',', '|']).filter_map(|name| label(name).ok()).collect();
        match (text.contains(['*', '[', '(']), text.contains('|'), text.contains(['&', ','])) {
            (false, false, _) => Ok((names, Vec::new())),
            (false, true, false) => Ok((Vec::new(), names)),
            _ => Err(unsupported(option, "constraints but a&b and a|b")),
        }
    }

    /// What holds for a step as for a job.
    pub(super) fn files(&self) -> Result<(Option<String>, Extras), Misuse> {
        let file = |name| {
            self.text(name)
                .map(|it| if it.eq_ignore_ascii_case("none") { "/dev/null".into() } else { it })
        };
        let appends = self.read("open-mode", |mode| match &*mode.to_ascii_lowercase() {
            "append" | "a" => Ok(true),
            "truncate" | "t" => Ok(false),
            _ => Err("write append or truncate"),
        });
        let extras = Extras {
            errors: file("error"),
            input: file("input"),
            appends: appends?.unwrap_or(false),
            folder: self.text("chdir").map(Into::into),
            export: self.text("export"),
            ..Extras::default()
        };
        Ok((file("output"), extras))
    }

    /// `name` is the job's unless an option gives it another.
    pub(super) async fn job(&self, client: &Client, name: &str) -> Result<SubmitOptions> {
        let (((nodes, tasks, cpus), gpus), mut options) =
            (self.shape_with_gpus()?, SubmitOptions::default());
        let ((output, mut extras), (features, choices), job) =
            (self.files()?, self.constraint()?, &mut options.job);
        (job.nodes, job.tasks, job.cpus) = (nodes, tasks, cpus.map(|cpus| (cpus, None)));
        (job.gpus, job.time, job.output) =
            ((gpus > 0).then_some(gpus), self.time_seconds()?, output);
        job.features = features
            .into_iter()
            .chain(self.all_gpus()?.into_iter().filter_map(|(.., kind)| kind))
            .collect();
        (job.name, job.account) = (self.text("job-name"), self.read("account", label)?);
        job.partition = self.get("partition").and_then(|it| label(&it.list().next()?).ok());
        if let Some(option) = self.get("partition").filter(|it| it.list().count() > 1) {
            self.warn(option, "a job waits in one partition, so this takes the first");
        }
        job.exclusive = self.get("exclusive").is_some();
        if let Some(option) =
            self.get("exclusive").filter(|it| !["", "exclusive"].contains(&it.text()))
        {
            return Err(unsupported(
                option,
                "sharing of a node by user or label; leave out the value",
            )
            .into());
        }
        job.reservation = self.read("reservation", JobId::parse_reservation)?;
        job.priority = self.read("nice", |text| match text {
            "" => Ok(-1),
            _ => text.parse().map(|nice: i32| -nice.signum()).map_err(|_| "write a number"),
        })?;
        job.signal = self.read("signal", |text| job::warning(text.trim_start_matches("R:")))?;
        job.after = vec![self.dependencies(client, job.name.as_deref().unwrap_or(name)).await?];
        extras.mail_on = self.mail()?;
        let has_occasion = extras.mail_on.iter().any(|&one| one != Occasion::ArrayTasks);
        job.mail = has_occasion.then(|| self.text("mail-user").unwrap_or("me".into()));
        extras.not_before = self.read("begin", |text| words::instant(text, true))?;
        (extras.not_on, extras.comment) = (self.hosts("exclude")?, self.text("comment"));
        let repeated = [
            ("SLURM_NTASKS_PER_NODE", "ntasks-per-node tasks-per-node"),
            ("SLURM_GPUS", "gpus"),
            ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
            ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
            ("SLURM_JOB_DEPENDENCY", "dependency"),
            ("SLURM_EXPORT_ENV", "export"),
        ];
        extras.variables =
            repeated.into_iter().filter_map(|(it, name)| Some((it, self.text(name)?))).collect();

        let wants_all = self
            .get("mem")
            .is_some_and(|it| it.text().trim().trim_end_matches(char::is_alphabetic) == "0");
        job.mem_per_cpu = self.read("mem-per-cpu", units::parse_size)?;
        job.mem = self
            .read("mem-per-gpu", units::parse_size)?
            .map(|each| each.saturating_mul(gpus.into()));
        job.mem = if wants_all { None } else { job.mem.or(self.read("mem", units::parse_size)?) };
        let mut on = self.hosts("nodelist")?;
        if wants_all || !choices.is_empty() {
            let mut nodes: Vec<NodeView> = client.ask(Request::Nodes).await?;
            nodes.retain(|node| {
                (choices.is_empty() || choices.iter().any(|name| node.features.contains(name)))
                    && (on.is_empty() && !node.workstation || on.contains(&node.name))
                    && job.features.iter().all(|name| node.features.contains(name))
                    && job.partition.iter().all(|name| node.partitions.contains(name))
            });
            job.mem =
                job.mem.or(nodes.iter().map(|node| node.memory_bytes).min().filter(|_| wants_all));
            if let Some(option) = self.get("constraint").filter(|_| !choices.is_empty()) {
                on = nodes.into_iter().map(|node| node.name).collect();
                anyhow::ensure!(
                    !on.is_empty(),
                    option.about("no node that the job may use has any of these")
                );
            }
        }
        job.on.extend((!on.is_empty()).then_some(on));

        options.array = self.read("array", str::parse)?;
        options.hold = self.get("hold").is_some();
        (options.requeue, options.no_requeue) =
            (self.get("requeue").is_some(), self.get("no-requeue").is_some());
        if let Some(option) =
            self.get("kill-on-invalid-dep").filter(|it| !it.text().eq_ignore_ascii_case("yes"))
        {
            self.warn(option, "a job whose dependency can never be met is always cancelled");
        }
        Ok(SubmitOptions { slurm: Some(extras), ..options })
    }
}
