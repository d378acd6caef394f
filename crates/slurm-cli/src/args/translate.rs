//! Translates Slurm's options into Anthill's. A later option replaces an earlier one, except that
//! mail types accumulate.

use std::collections::BTreeSet;

use anthill_client::client::Client;
use anthill_client::job::options::{self, SubmitOptions, parse_label};
use anthill_client::job::slurm_extras::SlurmExtras;
use anthill_client::terminal::output::note;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::config::rules::RulesView;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::licenses::parse_licenses;
use anthill_protocol::job::resources::{Dependency, MailEvent};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::{Name, units};
use anthill_slurm::time::parse_instant;
use anyhow::Result;

use super::getopt::{ParsedOption, UsageError};
use super::reservation_names;
use super::tables::{IGNORED, IGNORED_BY_SRUN, UNSUPPORTED, UNSUPPORTED_BY_SRUN, table_contains};
use crate::cluster::current_user_name;

/// Groups of alternative options, within each of which only the last one given counts.
const EXCLUSIVE_GROUPS: [&[&str]; 4] = [
    &["mem", "mem-per-cpu", "mem-per-gpu"],
    &["requeue", "no-requeue"],
    &["ntasks-per-node", "tasks-per-node"],
    &["cpu-bind", "cpu_bind"],
];

/// Options that must not be empty. An empty value unsets most options, but for these it is likely a
/// template's unset variable.
const NEVER_EMPTY: &str =
    "cpus-per-task mem mem-per-cpu mem-per-gpu nodes ntasks ntasks-per-node time";

/// The merged options of one `sbatch`, `srun` or `salloc`, from all their sources.
pub(crate) struct JobArgs {
    /// The command's name, used as the prefix of warnings.
    command: &'static str,
    given: Vec<ParsedOption>,
}

/// The number of nodes, the number of tasks, and the CPUs for each task.
pub(super) type Shape = (Option<u32>, Option<u32>, Option<u32>);

/// The option that requests GPUs, their number, and their type.
type GpuRequest<'a> = (&'a ParsedOption, u32, Option<String>);

fn unsupported(option: &ParsedOption, what: &str) -> UsageError {
    option.error(format_args!("Anthill has no {what}"))
}

impl JobArgs {
    /// Merges and checks the options. `honoured` lists options that this command supports although
    /// the others ignore or reject them.
    pub(crate) fn new(
        command: &'static str,
        all: Vec<ParsedOption>,
        honoured: &str,
    ) -> Result<Self, UsageError> {
        let mut args = Self { command, given: Vec::new() };
        let all = all.into_iter().map(super::tres::expand).collect::<Result<Vec<_>, _>>()?;
        for option in all.concat() {
            let rivals = EXCLUSIVE_GROUPS.iter().find(|group| group.contains(&option.name));
            let level =
                |it: &ParsedOption| (it.location.is_empty(), it.location.contains(", line "));
            let is_typed = level(&option) != (false, false);
            if is_typed
                && table_contains(NEVER_EMPTY, option.name)
                && option.text().trim().is_empty()
            {
                return Err(option.error("it needs a value"));
            }
            let conflicts = |it: &&ParsedOption| {
                it.name != option.name
                    && EXCLUSIVE_GROUPS[0].contains(&it.name)
                    && level(it) == level(&option)
            };
            if let Some(conflicting) = args
                .given
                .iter()
                .find(conflicts)
                .filter(|_| EXCLUSIVE_GROUPS[0].contains(&option.name))
            {
                return Err(
                    option.error(format_args!("it cannot be combined with --{}", conflicting.name))
                );
            }
            let adds_up = option.name == "mail-type" && !option.text().is_empty();
            if !adds_up {
                args.given.retain(|it| {
                    it.name != option.name && !rivals.is_some_and(|all| all.contains(&it.name))
                });
            }
            args.given.push(option);
        }
        for option in args.given.iter().filter(|option| !table_contains(honoured, option.name)) {
            if table_contains(UNSUPPORTED, option.name)
                || table_contains(UNSUPPORTED_BY_SRUN, option.name)
            {
                return Err(option.error(
                    "Anthill does not support this option, and ignoring it would change \
                         what the job gets",
                ));
            } else if table_contains(IGNORED, option.name)
                || table_contains(IGNORED_BY_SRUN, option.name)
            {
                args.warn(option, "Anthill does not support this option, so it is ignored");
            }
        }
        if let Some(option) =
            args.get("distribution").filter(|it| !["block", "*"].contains(&it.text()))
        {
            args.warn(option, "ranks are always distributed in blocks");
        }
        if let Some(option) = args.get("clusters") {
            option.read(crate::cluster::ensure_this_cluster)?;
        }
        Ok(args)
    }

    pub(crate) fn warn(&self, option: &ParsedOption, why: &str) {
        note(format_args!("{}: warning: {}", self.command, option.message(why)));
    }

    /// Returns the first of these space-separated options that was given. One with an empty value
    /// counts as unset.
    pub(crate) fn get(&self, names: &str) -> Option<&ParsedOption> {
        let find =
            |name| self.given.iter().find(|it| it.name == name && it.value.as_deref() != Some(""));
        names.split(' ').find_map(find)
    }

    pub(crate) fn text(&self, name: &str) -> Option<String> {
        self.get(name).map(|option| option.text().into())
    }

    fn read<T, E: std::fmt::Display>(
        &self,
        name: &str,
        read: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, UsageError> {
        self.get(name).map(|option| option.read(read)).transpose()
    }

    pub(crate) fn count(&self, names: &str) -> Result<Option<u32>, UsageError> {
        self.get(names).map(ParsedOption::count).transpose()
    }

    /// The value of `--oom-kill-step`, which is on if it is given without one.
    pub(crate) fn oom_kills_step(&self) -> Result<Option<bool>, UsageError> {
        self.read("oom-kill-step", |text| match text {
            "" | "1" => Ok(true),
            "0" => Ok(false),
            _ => Err("write 0 or 1"),
        })
    }

    pub(crate) fn hosts(&self, name: &str) -> Result<BTreeSet<Name>, UsageError> {
        let list = |text: &str| match text.contains('/') {
            true => anyhow::Ok(hosts::parse(&std::fs::read_to_string(text)?)?),
            false => Ok(hosts::parse(text)?),
        };
        Ok(self.read(name, list)?.unwrap_or_default())
    }

    /// Returns the time limit, rounded up to whole minutes as in Slurm.
    pub(crate) fn time_seconds(&self) -> Result<Option<u64>, UsageError> {
        let limit = self.read("time", |text| {
            let is_none =
                ["unlimited", "infinite", "-1"].iter().any(|it| text.eq_ignore_ascii_case(it))
                    || text.contains('0') && text.chars().all(|c| "0:-".contains(c));
            (!is_none).then(|| units::parse_time_limit(text)).transpose()
        });
        Ok(limit?.flatten().map(|seconds| seconds.next_multiple_of(60)))
    }

    /// Returns every request for GPUs. Options that give a count per node come first, and the first
    /// request decides.
    fn all_gpus(&self) -> Result<Vec<GpuRequest<'_>>, UsageError> {
        let options = ["gres", "gpus-per-node", "gpus", "gpus-per-task"].map(|name| self.get(name));
        options
            .into_iter()
            .flatten()
            .filter_map(|option| Self::gpus_in(option).transpose())
            .collect()
    }

    pub(crate) fn gpus(&self) -> Result<Option<GpuRequest<'_>>, UsageError> {
        Ok(self.all_gpus()?.into_iter().next())
    }

    fn gpus_in(option: &ParsedOption) -> Result<Option<GpuRequest<'_>>, UsageError> {
        let text = option.text().trim().to_ascii_lowercase();
        let mut parts: Vec<&str> =
            text.trim_start_matches("gres:").trim_start_matches("gres/").split(':').collect();
        if text == "none" {
            return Ok(None);
        } else if text.contains(',') || option.name == "gres" && parts.remove(0) != "gpu" {
            return Err(unsupported(option, "generic resources other than gpu, of one type"));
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
                    .error("write a number of GPUs, with their type before it if that matters"))
            }
        }
    }

    /// Returns the job's shape, ignoring GPUs. Given a range of nodes, this is its smallest shape.
    pub(crate) fn shape(&self) -> Result<Shape, UsageError> {
        let range = self.read("nodes", str::parse::<NodeRange>)?.map(|it| (it.fewest, it.most));
        let named = self.hosts("nodelist")?.len() as u32;
        let mut tasks = self.count("ntasks")?;
        let mut nodes =
            range.map(|(fewest, most)| named.clamp(fewest, most)).or((named > 0).then_some(named));
        if let Some(option) = self.get("nodelist").filter(|_| nodes > Some(named)) {
            return Err(option.error("name all of the job's nodes, or none"));
        }
        if let Some(option) = self.get("ntasks-per-node tasks-per-node") {
            let each = option.count()?;
            let needed = tasks.map_or(1, |tasks| tasks.div_ceil(each));
            if range.is_some_and(|(_, most)| most < needed) {
                return Err(option.error(format_args!("the tasks would need {needed} nodes")));
            }
            let count = *nodes.insert(nodes.unwrap_or(1).max(needed));
            tasks = tasks.or(Some(count.saturating_mul(each)));
        }
        if let Some((option, tasks)) =
            self.get("nodes nodelist").zip(tasks).filter(|(_, n)| Some(*n) < nodes)
        {
            self.warn(
                option,
                &format!(
                    "there are fewer tasks than nodes, so the node count is reduced to {tasks}"
                ),
            );
            nodes = Some(tasks);
        }
        Ok((nodes, tasks, self.count("cpus-per-task")?))
    }

    /// Returns the numbers of nodes that the job accepts, if it accepts more than `fewest`, which
    /// is the number of nodes that [`Self::shape`] gives. A job that names its nodes gets exactly
    /// those.
    pub(crate) fn node_range(&self, fewest: Option<u32>) -> Result<Option<NodeRange>, UsageError> {
        let given = self.read("nodes", str::parse::<NodeRange>)?;
        let Some((given, fewest)) = given.zip(fewest).filter(|_| self.get("nodelist").is_none())
        else {
            return Ok(None);
        };
        let tasks = self.count("ntasks")?;
        let range = NodeRange {
            fewest,
            most: given.most.min(tasks.unwrap_or(u32::MAX)),
            tasks_per_node: self
                .count("ntasks-per-node tasks-per-node")?
                .filter(|_| tasks.is_none()),
            prefers_fewest: self.get("use-min-nodes").is_some(),
        };
        Ok((range.fewest < range.most).then_some(range))
    }

    /// Returns the nodes of a new job whose smallest shape has `fewest`. GPUs are allocated per
    /// node, so the number of nodes stays open only if the GPUs of each do not depend on it.
    fn nodes(&self, fewest: Option<u32>) -> Result<Option<NodeRange>, UsageError> {
        let range = self.node_range(fewest)?;
        let per_task =
            self.get("gpus-per-task cpus-per-gpu").filter(|_| self.get("ntasks").is_some());
        let rival = self.get("gpus ntasks-per-gpu").or(per_task).filter(|_| range.is_some());
        if let Some(option) = rival {
            self.warn(option, "with this option, the job gets the fewest nodes of its range");
        }
        Ok(range.filter(|_| rival.is_none()).or(fewest.map(NodeRange::exactly)))
    }

    /// Returns the class of service. A script that names one still runs on a cluster that has none.
    async fn qos(&self, client: &Client) -> Result<Option<String>> {
        let Some(option) = self.get("qos") else { return Ok(None) };
        let view: Box<RulesView> = client.request(Request::Rules).await?;
        if view.rules.qos.is_empty() {
            self.warn(option, "the cluster has no classes of service, so this is ignored");
            return Ok(None);
        }
        // Slurm tries the classes of a list in order of their priority.
        let names: Vec<String> = option.list().map(|name| name.to_ascii_lowercase()).collect();
        let priority = |name: &&String| view.rules.qos.get(*name).map(|qos| qos.priority);
        let highest = names.iter().rev().max_by_key(priority);
        if let Some(name) = highest.filter(|_| names.len() > 1) {
            self.warn(option, &format!("a job has only one class of service, so {name} is used"));
        }
        Ok(highest.cloned())
    }

    /// Returns the job's shape and its GPUs per node. Anthill allocates GPUs per node, so a count
    /// per job or per task must divide evenly among the nodes.
    fn shape_with_gpus(&self) -> Result<(Shape, u32), UsageError> {
        let (mut nodes, mut tasks, mut cpus) = self.shape()?;
        let Some((option, count, _)) = self.gpus()? else {
            let idle = self.get("cpus-per-gpu mem-per-gpu ntasks-per-gpu");
            return idle
                .map_or(Ok(((nodes, tasks, cpus), 0)), |it| Err(it.error("the job has no GPUs")));
        };
        let is_for_all = ["gpus", "gpus-per-task"].contains(&option.name);
        if is_for_all || self.get("cpus-per-gpu ntasks-per-gpu").is_some() {
            nodes.get_or_insert(1);
        }
        let width = nodes.unwrap_or(1);
        let total = |option: &ParsedOption, count: u32| match option.name {
            "gpus" => count,
            "gpus-per-task" => count.saturating_mul(tasks.unwrap_or(width)),
            _ => count.saturating_mul(width),
        };
        let all = total(option, count);
        if let Some((other, ..)) = self.all_gpus()?.iter().find(|(it, n, _)| total(it, *n) > all) {
            return Err(other.error(format_args!("that is more GPUs than --{} gives", option.name)));
        }
        if all % width != 0 {
            return Err(
                option.error("each node gets the same number of GPUs, so use --gpus-per-node")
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

    fn mail(&self) -> Result<BTreeSet<MailEvent>, UsageError> {
        let mut events = BTreeSet::new();
        for option in self.given.iter().filter(|option| option.name == "mail-type") {
            match self.mail_types(option)? {
                Some(more) => events.extend(more),
                None => events.clear(),
            }
        }
        Ok(events)
    }

    /// Parses one `--mail-type`. Returns `None` for `NONE`, which cancels the types before it.
    fn mail_types(&self, option: &ParsedOption) -> Result<Option<BTreeSet<MailEvent>>, UsageError> {
        use anthill_protocol::job::resources::MailEvent::*;
        let mut events = BTreeSet::new();
        for kind in option.list() {
            events.extend(match &*kind.to_ascii_uppercase() {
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
                        option.error("write NONE, BEGIN, END, FAIL, REQUEUE, TIME_LIMIT or ALL")
                    );
                }
            });
        }
        Ok(Some(events))
    }

    /// Parses `--dependency`. `singleton` becomes a dependency on each of the caller's unfinished
    /// jobs called `name`.
    async fn dependencies(&self, client: &Client, name: &str) -> Result<Vec<Dependency>> {
        let Some(option) = self.get("dependency") else { return Ok(Vec::new()) };
        let mut all = Vec::new();
        for item in option.list().map(|item| item.to_ascii_lowercase()) {
            let kind = item.split(':').next().unwrap_or_default();
            if item.contains('?') || kind == "afterburstbuffer" {
                return Err(unsupported(
                    option,
                    "dependencies on burst buffers, or alternatives joined by ?",
                )
                .into());
            } else if item == "singleton" {
                let filter = JobFilter {
                    user: Some(current_user_name()),
                    folds_arrays: true,
                    ..JobFilter::default()
                };
                let same_name =
                    client.jobs(filter).await?.into_iter().filter(|job| job.name == name);
                let condition = anthill_protocol::job::resources::DependencyCondition::Any;
                all.extend(same_name.map(|job| Dependency::new(condition, job.id)));
            } else {
                let item = if item.contains(':') { item } else { format!("any:{item}") };
                let how = "write afterok:ID, afternotok:ID, afterany:ID, aftercorr:ID, after:ID[+MINUTES] or singleton";
                all.extend(Dependency::parse_list(&item).map_err(|_| option.error(how))?);
            }
        }
        Ok(all)
    }

    /// Parses `--constraint` into the features that are all required, and those of which any one is
    /// enough.
    fn constraint(&self) -> Result<(Vec<String>, Vec<String>), UsageError> {
        let Some(option) = self.get("constraint") else { return Ok(Default::default()) };
        let text = option.text().trim();
        let names = text.split(['&', ',', '|']).filter_map(|name| parse_label(name).ok()).collect();
        match (text.contains(['*', '[', '(']), text.contains('|'), text.contains(['&', ','])) {
            (false, false, _) => Ok((names, Vec::new())),
            (false, true, false) => Ok((Vec::new(), names)),
            _ => Err(unsupported(option, "constraints other than a&b and a|b")),
        }
    }

    /// Returns the output file and the other file and environment options, which apply to both
    /// steps and jobs.
    pub(crate) fn files(&self) -> Result<(Option<String>, SlurmExtras), UsageError> {
        let file = |name| {
            self.text(name)
                .map(|it| if it.eq_ignore_ascii_case("none") { "/dev/null".into() } else { it })
        };
        let appends = self.read("open-mode", |mode| match &*mode.to_ascii_lowercase() {
            "append" | "a" => Ok(true),
            "truncate" | "t" => Ok(false),
            _ => Err("write append or truncate"),
        });
        let extras = SlurmExtras {
            errors: file("error"),
            input: file("input"),
            appends: appends?.unwrap_or(false),
            working_dir: self.text("chdir").map(Into::into),
            export: self.text("export"),
            ..SlurmExtras::default()
        };
        Ok((file("output"), extras))
    }

    /// Builds the options for submitting the job. `name` is the job's name unless an option gives
    /// another.
    pub(crate) async fn to_submit_options(
        &self,
        client: &Client,
        name: &str,
    ) -> Result<SubmitOptions> {
        let ((nodes, tasks, cpus), gpus) = self.shape_with_gpus()?;
        let mut options = SubmitOptions::default();
        let (output, mut extras) = self.files()?;
        let (features, choices) = self.constraint()?;
        let job = &mut options.job;
        job.nodes = self.nodes(nodes)?;
        job.qos = self.qos(client).await?;
        job.licenses = self.read("licenses", parse_licenses)?;
        job.tmp = self
            .read("tmp", |text| {
                let is_zero = text.trim().trim_end_matches(char::is_alphabetic) == "0";
                (!is_zero).then(|| units::parse_size(text)).transpose()
            })?
            .flatten();
        job.tasks = tasks;
        job.cpus = cpus.map(|cpus| (cpus, None));
        job.gpus = (gpus > 0).then_some(gpus);
        job.time = self.time_seconds()?;
        job.output = output;
        job.features = features
            .into_iter()
            .chain(self.all_gpus()?.into_iter().filter_map(|(.., kind)| kind))
            .collect();
        job.name = self.text("job-name");
        job.account = self.read("account", parse_label)?;
        let partitions = self.get("partition").map(|it| it.list().collect::<Vec<_>>().join(","));
        job.partition = partitions.and_then(|list| parse_label(&list).ok());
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
        if let Some(option) = self.get("reservation") {
            job.reservation = Some(reservation_names::resolve(client, option).await?);
        }
        job.priority = self.read("nice", |text| match text {
            "" => Ok(-1),
            _ => text.parse().map(|nice: i32| -nice.signum()).map_err(|_| "write a number"),
        })?;
        job.signal = self
            .read("signal", |text| options::parse_warning_signal(text.trim_start_matches("R:")))?;
        job.after = vec![self.dependencies(client, job.name.as_deref().unwrap_or(name)).await?];
        extras.mail_on = self.mail()?;
        let has_event = extras.mail_on.iter().any(|&one| one != MailEvent::ArrayTasks);
        job.mail = has_event.then(|| self.text("mail-user").unwrap_or("me".into()));
        extras.not_before = self.read("begin", |text| parse_instant(text, true))?;
        extras.not_on = self.hosts("exclude")?;
        extras.comment = self.text("comment");
        extras.extra = self.text("extra");
        extras.mail_user = self.text("mail-user");
        let repeated = [
            ("SLURM_NTASKS_PER_NODE", "ntasks-per-node tasks-per-node"),
            ("SLURM_GPUS", "gpus"),
            ("SLURM_GPUS_PER_NODE", "gpus-per-node"),
            ("SLURM_GPUS_PER_TASK", "gpus-per-task"),
            ("SLURM_JOB_DEPENDENCY", "dependency"),
            ("SLURM_EXPORT_ENV", "export"),
            ("SLURM_TRES_PER_TASK", "tres-per-task"),
        ];
        extras.variables =
            repeated.into_iter().filter_map(|(it, name)| Some((it, self.text(name)?))).collect();
        if let Some(kills) = self.oom_kills_step()? {
            extras.variables.push(("SLURM_OOM_KILL_STEP", u8::from(kills).to_string()));
        }

        if let Some(count) =
            self.text("cpus-per-task").filter(|_| self.get("tres-per-task").is_none())
        {
            extras.variables.push(("SLURM_TRES_PER_TASK", format!("cpu={count}")));
        }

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
            let mut nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
            nodes.retain(|node| {
                (choices.is_empty() || choices.iter().any(|name| node.features.contains(name)))
                    && (on.is_empty() && !node.workstation || on.contains(&node.name))
                    && job.features.iter().all(|name| node.features.contains(name))
                    && job.partition.iter().all(|list| {
                        list.split(',').any(|name| node.partitions.iter().any(|own| own == name))
                    })
            });
            job.mem =
                job.mem.or(nodes.iter().map(|node| node.memory_bytes).min().filter(|_| wants_all));
            if let Some(option) = self.get("constraint").filter(|_| !choices.is_empty()) {
                on = nodes.into_iter().map(|node| node.name).collect();
                anyhow::ensure!(
                    !on.is_empty(),
                    option.message("no node that the job may use has any of these features")
                );
            }
        }
        job.on.extend((!on.is_empty()).then_some(on));

        options.array = self.read("array", str::parse)?;
        options.hold = self.get("hold").is_some();
        options.requeue = self.get("requeue").is_some();
        options.no_requeue = self.get("no-requeue").is_some();
        if let Some(option) =
            self.get("kill-on-invalid-dep").filter(|it| !it.text().eq_ignore_ascii_case("yes"))
        {
            self.warn(option, "a job whose dependency can never be met is always cancelled");
        }
        Ok(SubmitOptions { slurm: Some(extras), ..options })
    }
}
