//! Findings: scripts that explain from a job's measurements why it was slow or wasteful.
//!
//! A script returns nothing, or a map that deserializes as a [`ScriptOutput`]. The script's name is
//! the finding's kind. Scripts cannot see each other's results, so they declare which findings they
//! supersede and which of the job's options they would change. This module drops the superseded
//! findings, and the `advice` module turns the changes into advice that does not conflict.

pub(crate) mod advice;
pub(crate) mod facts;
mod functions;
mod load;
mod options;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, LazyLock};

use anthill_protocol::Name;
use anthill_protocol::api::profile::{Finding, Script, ScriptStatus, ScriptType, Severity};
use anthill_protocol::api::view::JobView;
use jiff::Timestamp;
use rhai::{AST, Dynamic, Engine, Map, Scope};
use serde::{Deserialize, Serialize};

use crate::scripting::sandbox::{self, ScriptError, script_error};
use advice::{Advice, Advisor};
use facts::Facts;
use load::Load;
use options::Dialect;

const VARIABLES: [&str; 9] =
    ["job", "nodes", "ranks", "gpus", "series", "stacks", "usual", "load", "dialect"];
/// The number of nodes for which a script gets the sandbox's usual limits. Those limits also count
/// the script's input, which grows with the job. They are therefore multiplied by the job's number
/// of nodes divided by this, rounded up.
const NODES_PER_ALLOWANCE: usize = 2000;

static ENGINE: LazyLock<Engine> = LazyLock::new(|| functions::engine(Dialect::Anthill, 1));
static SLURM_ENGINE: LazyLock<Engine> = LazyLock::new(|| functions::engine(Dialect::Slurm, 1));

macro_rules! shipped {
    ($($kind:ident)*) => {
        &[$((stringify!($kind), include_str!(concat!("../../findings/", stringify!($kind), ".rhai")))),*]
    };
}

/// The shipped scripts. Findings of equal severity are listed in this order, which puts causes
/// before their symptoms.
const SHIPPED: &[(&str, &str)] = shipped![
    out_of_memory deadlock out_of_time mpi_launcher_mismatch waiting_rank stalled idle_node
    rank_imbalance thread_imbalance serial_phase oversubscribed many_files small_io io_bound
    python_loop mpi_bound slower_than_usual idle_gpu serial_on_many_cores idle_cpus noisy_neighbour
    memory_growth memory_overrequested time_overrequested
];

/// The variables of a script: the facts, and what is derived from them.
#[derive(Serialize)]
struct Variables<'a> {
    #[serde(flatten)]
    facts: &'a Facts,
    load: Option<Load>,
    dialect: Dialect,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScriptOutput {
    severity: Severity,
    message: String,
    advice: Advice,
    /// The kinds of finding that this one explains or contradicts, which are then left out.
    #[serde(default)]
    supersedes: Vec<String>,
    #[serde(default)]
    evidence: BTreeMap<String, Dynamic>,
    /// The period that the finding is about, in Unix seconds. The default is the whole run.
    from: Option<i64>,
    to: Option<i64>,
    /// The nodes that the finding is about. The default is all of the job's.
    nodes: Option<Vec<Name>>,
}

impl ScriptOutput {
    /// Returns `None` if the finding has no advice left that would help.
    fn into_finding(self, kind: &str, job: &JobView, advisor: &mut Advisor) -> Option<Finding> {
        let Self { severity, message, advice, evidence, from, to, nodes, .. } = self;
        let advice = advisor.word(advice)?;
        let figures = evidence.into_iter().filter_map(|(name, value)| {
            let figure = value.as_float().or(value.as_int().map(|whole| whole as f64)).ok()?;
            figure.is_finite().then(|| (name, (figure * 1e3).round() / 1e3))
        });
        let instant = |second: Option<i64>| Timestamp::from_second(second?).ok();
        let to = [instant(to), job.ended_at].into_iter().flatten().min();
        Some(Finding {
            kind: kind.into(),
            severity,
            message,
            advice,
            evidence: figures.collect(),
            from: instant(from).or(job.started_at),
            to: to.or(job.started_at.map(|_| Timestamp::now())),
            nodes: nodes.unwrap_or_else(|| job.nodes.clone()),
        })
    }
}

/// A set of compiled finding scripts.
pub struct Findings {
    scripts: Vec<(String, AST)>,
}

impl Findings {
    /// Lists the shipped scripts, each replaced by the site's own of the same name, followed by the
    /// site's other scripts.
    pub fn scripts(own: &BTreeMap<String, Arc<str>>) -> Vec<Script> {
        let added =
            own.iter().filter(|(kind, _)| SHIPPED.iter().all(|(shipped, _)| shipped != kind));
        let all = SHIPPED.iter().copied().chain(added.map(|(kind, source)| (&**kind, &**source)));
        let script = |(kind, source): (&str, &str)| Script {
            kind: kind.into(),
            r#type: ScriptType::Finding,
            status: ScriptStatus::On,
            shipped: !own.contains_key(kind),
            source: own.get(kind).map_or(source, |own| own).into(),
        };
        all.map(script).collect()
    }

    /// Compiles the shipped scripts and the site's own. Compile errors are ignored, since each
    /// script was checked when it was added.
    pub fn with_site_scripts(own: &BTreeMap<String, Arc<str>>) -> Self {
        let compiled =
            Self::scripts(own).into_iter().filter_map(|Script { kind, source, .. }| {
                compile(&kind, &source).ok().map(|script| (kind, script))
            });
        Self { scripts: compiled.collect() }
    }

    /// Compiles a single script, reporting any error that can be found without running it.
    pub fn single(kind: &str, source: &str) -> Result<Self, ScriptError> {
        Ok(Self { scripts: vec![(kind.into(), compile(kind, source)?)] })
    }

    /// Runs every script. Returns the findings, most severe first, and the errors of the scripts
    /// that failed.
    pub fn evaluate(&self, facts: &Facts) -> (Vec<Finding>, Vec<ScriptError>) {
        let (mut outputs, failures) = self.run(facts);
        outputs.sort_by_key(|(_, output)| output.severity);
        // A finding that has been superseded cannot supersede others. Otherwise, two findings that
        // name each other would both vanish.
        let mut superseded = BTreeSet::new();
        for (kind, output) in &outputs {
            if !superseded.contains(*kind) {
                superseded.extend(output.supersedes.iter().filter(|other| other != kind).cloned());
            }
        }
        outputs.retain(|(kind, _)| !superseded.contains(*kind));
        if outputs.is_empty() {
            return (Vec::new(), failures);
        }
        let mut advisor = Advisor::new(&facts.job, &facts.request, facts.admission.as_ref());
        let findings = outputs
            .into_iter()
            .filter_map(|(kind, output)| output.into_finding(kind, &facts.job, &mut advisor));
        (findings.collect(), failures)
    }

    fn run(&self, facts: &Facts) -> (Vec<(&str, ScriptOutput)>, Vec<ScriptError>) {
        let mut outputs = Vec::new();
        let mut failures = Vec::new();
        let dialect = Dialect::of(&facts.job);
        let variables = Variables { facts, load: Load::of(facts), dialect };
        let variables = rhai::serde::to_dynamic(variables).ok().and_then(Dynamic::try_cast::<Map>);
        let scale = facts.nodes.len().div_ceil(NODES_PER_ALLOWANCE);
        let scaled = (scale > 1).then(|| functions::engine(dialect, scale));
        let engine = scaled.as_ref().unwrap_or_else(|| match dialect {
            Dialect::Anthill => &ENGINE,
            Dialect::Slurm => &SLURM_ENGINE,
        });
        let mut scope = Scope::new();
        for (name, value) in variables.unwrap_or_default() {
            scope.push_constant_dynamic(name, value);
        }
        for (kind, script) in self.scripts.iter().filter(|_| facts.job.started_at.is_some()) {
            let output =
                engine.eval_ast_with_scope::<Dynamic>(scope.rewind(VARIABLES.len()), script);
            match output
                .and_then(|output| rhai::serde::from_dynamic::<Option<ScriptOutput>>(&output))
            {
                Ok(output) => outputs.extend(output.map(|output| (kind.as_str(), output))),
                Err(error) => failures.push(script_error(kind)(error)),
            }
        }
        (outputs, failures)
    }
}

fn compile(kind: &str, source: &str) -> Result<AST, ScriptError> {
    sandbox::check_name_and_size(kind, source)?;
    let mut scope = Scope::new();
    for name in VARIABLES {
        scope.push(name, ());
    }
    ENGINE.compile_with_scope(&scope, source).map_err(script_error(kind))
}
