//! Compiles and checks one reaction script, and reads its settings.

mod call_graph;
pub(super) mod diagnostic;
pub(crate) mod engine;
pub(crate) mod invoker;

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::alert::{AlertAction, QueueAction, Subject, is_builtin_notification};
use anthill_protocol::telemetry::metric;
use anthill_protocol::units::parse_duration;
use rhai::{AST, Scope};

use super::finished_jobs::FinishedJob;
use super::queries::{self, MetricQuery};
use super::snapshot::{Fact, JobFacts};
use super::windows::SeriesSelection;
use crate::scripting::sandbox::{self, ScriptError, script_error};
use diagnostic::{Diagnostic, code_lines, explain, words};
use engine::{SubjectInfo, TEXT_COMPARISON_ERROR};
use invoker::{ENGINE, Invoker};

pub(super) const FIRES: &str = "fires";
pub(super) const CLEARS: &str = "clears";
pub(super) const ON_FIRE: &str = "on_fire";
pub(super) const ON_RECOVER: &str = "on_recover";
pub(super) const MESSAGE: &str = "message";
const FUNCTIONS: [&str; 5] = [FIRES, CLEARS, MESSAGE, ON_FIRE, ON_RECOVER];
const SETTINGS: [&str; 4] = ["HOLD", "CLEAR_HOLD", "EACH", "ON_AGENT"];
/// The smallest default for `CLEAR_HOLD` in a script that has no `clears` function. Such a script
/// has only one threshold, so only this delay keeps an alert from flapping while a value hovers
/// around it.
const MIN_CLEAR_HOLD_SECONDS: i64 = 30;
const TYPO_ERRORS: [&str; 3] = ["Function not found", "there is no field", TEXT_COMPARISON_ERROR];
/// The labels of the built-in metrics.
const LABELS: &str =
    "chip controller cpu device domain filesystem gpu interface mount port rank sensor zone";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SubjectKind {
    Node,
    Job,
    FinishedJob,
    Cluster,
}

pub struct Reaction {
    pub(super) source: String,
    pub(super) script: AST,
    pub(super) constants: Scope<'static>,
    functions: Vec<&'static str>,
    pub(super) queries: Arc<[MetricQuery]>,
    pub(super) kind: SubjectKind,
    pub(super) each: Option<String>,
    pub(super) hold_seconds: i64,
    pub(super) clear_hold_seconds: i64,
    pub is_on_agents: bool,
}

/// Whether `source` is a reaction rather than a finding. The script need not compile, so that its
/// errors can be reported for the right kind.
pub fn is_reaction(source: &str) -> bool {
    let code: Vec<&str> = code_lines(source).flat_map(words).collect();
    code.windows(2).any(|pair| {
        pair[0] == "fn" && (FUNCTIONS.contains(&pair[1]) && pair[1] != MESSAGE || pair[1] == "fire")
    })
}

/// Compiles the script so that its functions see the constants set at its top level.
fn compile(source: &str) -> Result<(AST, Scope<'static>), Diagnostic> {
    let mut lenient = engine::engine();
    lenient.set_strict_variables(false);
    let mut declared = Scope::new();
    let mut constants = Scope::new();
    lenient
        .run_with_scope(&mut declared, source)
        .map_err(|error| Diagnostic::Runtime(explain(&error)))?;
    for (name, _, value) in declared.iter() {
        constants.push_constant_dynamic(name.to_owned(), value);
    }
    let script = ENGINE.compile_with_scope(&constants, source)?;

    // A misspelled setting or function would otherwise silently do nothing.
    let is_unused = |name: &str| words(source).filter(|word| *word == name).count() < 2;
    let is_setting = |name: &str| SETTINGS.iter().any(|setting| setting.eq_ignore_ascii_case(name));
    if let Some((name, ..)) =
        constants.iter_raw().find(|(name, ..)| is_unused(name) && !is_setting(name))
    {
        return Err(Diagnostic::at(
            source,
            name,
            format!("the constant {name} is never used; the settings are {}", SETTINGS.join(", ")),
        ));
    }
    for function in script.iter_functions() {
        let name = function.name;
        let is_ours = FUNCTIONS.contains(&function.name);
        if is_ours && function.params.len() != 1 {
            return Err(Diagnostic::at(
                source,
                name,
                format!("{name} takes one argument: node, job or cluster"),
            ));
        } else if !is_ours && is_unused(name) {
            return Err(Diagnostic::at(
                source,
                name,
                format!("{name} is never called; a reaction has {}", FUNCTIONS.join(", ")),
            ));
        }
    }
    Ok((script, constants))
}

impl Reaction {
    /// Compiles a reaction and runs it on a few made-up values, which finds most typos before it
    /// has to act.
    pub fn check(name: &str, source: &str) -> Result<Self, ScriptError> {
        let reaction = Self::compile(name, source)?;
        let finished = reaction
            .is_about_finished_jobs()
            .then(|| FinishedJob::example(&["idle_cpus".into()], 2.0, 1.0));
        let job = (reaction.kind == SubjectKind::Job || finished.is_some()).then(|| {
            let job = JobFacts::placeholder(JobId::new(1), "user".into(), "job".into());
            JobFacts { finished, ..job }.into()
        });
        let subject = Subject {
            node: "node".parse().ok().filter(|_| reaction.kind == SubjectKind::Node),
            job: None,
            label: reaction.each.clone().map(|label| (label, "part".into())),
        };
        let subject_info = Arc::new(SubjectInfo { subject, job });
        reaction.try_on(&subject_info, 1.0).map_err(script_error(name))?;
        // The script may not expect these values, so only errors that indicate a typo count.
        let is_typo =
            |why: &Diagnostic| TYPO_ERRORS.iter().any(|typo| why.to_string().contains(typo));
        let typo = [0.0, 1e9]
            .into_iter()
            .filter_map(|value| reaction.try_on(&subject_info, value).err())
            .find(is_typo);
        typo.map_or(Ok(reaction), |why| Err(script_error(name)(why)))
    }

    fn try_on(&self, subject_info: &Arc<SubjectInfo>, value: f64) -> Result<(), Diagnostic> {
        let answers = vec![value; self.queries.len()];
        let mut invoker = Invoker::strict(self);
        for function in [FIRES, CLEARS].into_iter().filter(|function| self.defines(function)) {
            invoker.evaluate_condition(function, subject_info, &answers)?;
        }
        let message = invoker.message(subject_info, &answers)?.unwrap_or_default();
        for function in [ON_FIRE, ON_RECOVER] {
            let (actions, ended) = invoker.actions(function, subject_info, &answers, &message);
            ended?;
            let is_indirect = |action: &&AlertAction| matches!(action, AlertAction::Queue(it) if !self.can_take(it));
            if self.is_on_agents
                && let Some(action) = actions.iter().find(is_indirect).map(AlertAction::name)
            {
                let why = format!("with ON_AGENT, call {action}() by its name");
                return Err(Diagnostic::at(&self.source, function, why));
            }
            let misfit = actions.iter().find(|action| match (action, self.kind) {
                (
                    AlertAction::Queue(_) | AlertAction::Annotate(_),
                    SubjectKind::Cluster | SubjectKind::FinishedJob,
                ) => true,
                (AlertAction::Queue(QueueAction::Drain(_)), SubjectKind::Job) => !self.is_on_agents,
                _ => false,
            });
            if let Some(action) = misfit.map(AlertAction::name) {
                let why = match self.kind {
                    SubjectKind::FinishedJob => "cannot be used, because the job has ended",
                    _ => "can be used only in a reaction about a node",
                };
                return Err(Diagnostic::at(&self.source, action, format!("{action} {why}")));
            }
        }
        Ok(())
    }

    pub fn compile(name: &str, source: &str) -> Result<Self, ScriptError> {
        sandbox::check_name_and_size(name, source)?;
        if is_builtin_notification(name) {
            return Err(script_error(name)("that name is reserved for Anthill's own e-mail"));
        }
        Self::read(source).map_err(script_error(name))
    }

    fn read(source: &str) -> Result<Self, Diagnostic> {
        let (script, constants) = compile(source)?;
        let fires = script.iter_functions().find(|function| function.name == FIRES);
        let kind = match fires.ok_or(Diagnostic::NoCondition)?.params[0] {
            "node" => SubjectKind::Node,
            "job" => SubjectKind::Job,
            "finished_job" => SubjectKind::FinishedJob,
            "cluster" => SubjectKind::Cluster,
            _ => {
                return Err(Diagnostic::at(
                    source,
                    FIRES,
                    "name the argument of fires node, job or cluster, or else finished_job, to say \
                     what the reaction is about",
                ));
            }
        };
        let setting = |name: &str| {
            constants
                .iter_raw()
                .find(|(own, ..)| own.eq_ignore_ascii_case(name))
                .map(|(.., value)| value.to_string())
        };
        let seconds = |name: &str| match setting(name).as_deref() {
            None => Ok(None),
            Some("0" | "0s") => Ok(Some(0)),
            Some(text) => parse_duration(text)
                .or_else(|_| parse_duration(&format!("{text}s")))
                .map(|seconds| Some(seconds as i64))
                .map_err(|why| Diagnostic::at(source, name, why)),
        };
        let is_on_agents = match setting("ON_AGENT").as_deref() {
            None | Some("false") => false,
            Some("true") if kind != SubjectKind::Cluster => true,
            _ => {
                return Err(Diagnostic::at(
                    source,
                    "ON_AGENT",
                    "ON_AGENT must be true or false, and can be true only in a reaction about \
                     a node or a job",
                ));
            }
        };
        let is_defined =
            |name: &&str| script.iter_functions().any(|function| function.name == *name);
        let functions: Vec<&str> = FUNCTIONS.into_iter().filter(is_defined).collect();
        let hold_seconds = seconds("HOLD")?.unwrap_or(0);
        let least = if functions.contains(&CLEARS) { 0 } else { MIN_CLEAR_HOLD_SECONDS };
        let clear_hold_seconds = seconds("CLEAR_HOLD")?.unwrap_or(hold_seconds.max(least));
        let queries: Arc<[MetricQuery]> = queries::find_queries(&script)
            .map_err(|(why, position)| Diagnostic::Query(why, position))?
            .into();
        if kind == SubjectKind::FinishedJob {
            let unusable = [CLEARS, ON_RECOVER].into_iter().find(|name| functions.contains(name));
            if let Some(name) = unusable.or(SETTINGS.into_iter().find(|it| setting(it).is_some())) {
                let why = format!("a reaction about a finished job runs once, so it has no {name}");
                return Err(Diagnostic::at(source, name, why));
            }
            if let Some(MetricQuery { metric, .. }) = queries.first() {
                let why = "a finished job has no metrics; read its findings and its other fields";
                return Err(Diagnostic::at(source, metric, why));
            }
        }
        let each = setting("EACH");
        let is_built_in =
            queries.iter().all(|query| query.is_fact || metric::built_in(&query.metric).is_some());
        if each
            .as_ref()
            .is_some_and(|label| is_built_in && !LABELS.split(' ').any(|known| known == label))
        {
            return Err(Diagnostic::at(
                source,
                "EACH",
                format!(
                    "EACH names a label that the script's metrics do not have; the labels are \
                     {LABELS}"
                ),
            ));
        }
        if let Some(MetricQuery { metric, .. }) = queries
            .iter()
            .find(|query| is_on_agents && query.is_fact && !Fact::is_node_local(&query.metric))
        {
            return Err(Diagnostic::at(
                source,
                metric,
                format!("{metric} is available only on collectors, so ON_AGENT must be false"),
            ));
        }
        Ok(Self {
            source: source.into(),
            script,
            constants,
            functions,
            queries,
            kind,
            each,
            hold_seconds,
            clear_hold_seconds,
            is_on_agents,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Whether the script's code can take this queue action. Comments and strings do not count.
    pub fn can_take(&self, queue_action: &QueueAction) -> bool {
        call_graph::can_take(&self.script, &[ON_FIRE, ON_RECOVER], queue_action)
    }

    /// The names of the metrics and facts that the script reads.
    pub fn metrics(&self) -> BTreeSet<String> {
        self.queries.iter().map(|query| query.metric.clone()).collect()
    }

    pub(super) fn selection(&self) -> SeriesSelection<'_> {
        SeriesSelection {
            queries: &self.queries,
            is_for_jobs: self.kind == SubjectKind::Job,
            each: self.each.as_deref(),
        }
    }

    pub(super) fn defines(&self, function: &str) -> bool {
        self.functions.contains(&function)
    }
}
