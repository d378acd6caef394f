//! Findings: scripts that explain from a job's measurements why it was slow or wasteful.
//!
//! A script returns nothing, or a map that deserializes as a [`ScriptOutput`]. The script's name is
//! the finding's kind.

pub(crate) mod facts;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::Name;
use anthill_protocol::api::profile::{Finding, Script, ScriptStatus, ScriptType, Severity};
use jiff::Timestamp;
use rhai::{AST, Dynamic, Engine, Map, Scope};
use serde::Deserialize;

use crate::scripting::sandbox::{self, ScriptError, script_error};
use facts::Facts;

const VARIABLES: [&str; 5] = ["job", "nodes", "ranks", "gpus", "series"];
/// The sandbox's limits are multiplied by one for each this many of a job's nodes, because they
/// also count the script's input.
const NODES_PER_ALLOWANCE: usize = 2000;

macro_rules! shipped {
    ($($kind:ident)*) => {
        &[$((stringify!($kind), include_str!(concat!("../../findings/", stringify!($kind), ".rhai")))),*]
    };
}

/// The shipped scripts. Findings of equal severity are listed in this order, which puts causes
/// before their symptoms.
const SHIPPED: &[(&str, &str)] = shipped![
    out_of_memory out_of_time mpi_launcher_mismatch stalled idle_node rank_imbalance noisy_neighbour
    oversubscribed io_bound mpi_bound idle_gpu serial_on_many_cores idle_cpus memory_growth
    memory_overrequested time_overrequested
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScriptOutput {
    severity: Severity,
    message: String,
    advice: String,
    #[serde(default)]
    evidence: BTreeMap<String, Dynamic>,
    /// The period that the finding is about, in Unix seconds. The default is the whole run.
    from: Option<i64>,
    to: Option<i64>,
    /// The nodes that the finding is about. The default is all of the job's.
    nodes: Option<Vec<Name>>,
}

impl ScriptOutput {
    fn into_finding(self, kind: &str, Facts { job, .. }: &Facts) -> Finding {
        let Self { severity, message, advice, evidence, from, to, nodes } = self;
        let figures = evidence.into_iter().filter_map(|(name, value)| {
            let figure = value.as_float().or(value.as_int().map(|whole| whole as f64)).ok()?;
            figure.is_finite().then(|| (name, (figure * 1e3).round() / 1e3))
        });
        let instant = |second: Option<i64>| Timestamp::from_second(second?).ok();
        let to = [instant(to), job.ended_at].into_iter().flatten().min();
        Finding {
            kind: kind.into(),
            severity,
            message,
            advice,
            evidence: figures.collect(),
            from: instant(from).or(job.started_at),
            to: to.or(job.started_at.map(|_| Timestamp::now())),
            nodes: nodes.unwrap_or_else(|| job.nodes.clone()),
        }
    }
}

/// A set of compiled finding scripts.
pub struct Findings {
    engine: Engine,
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
        let engine = sandbox::engine();
        let compiled =
            Self::scripts(own).into_iter().filter_map(|Script { kind, source, .. }| {
                compile(&engine, &kind, &source).ok().map(|script| (kind, script))
            });
        Self { scripts: compiled.collect(), engine }
    }

    /// Compiles a single script, reporting any error that can be found without running it.
    pub fn single(kind: &str, source: &str) -> Result<Self, ScriptError> {
        let engine = sandbox::engine();
        Ok(Self { scripts: vec![(kind.into(), compile(&engine, kind, source)?)], engine })
    }

    /// Runs every script. Returns the findings, most severe first, and the errors of the scripts
    /// that failed.
    pub fn evaluate(&self, facts: &Facts) -> (Vec<Finding>, Vec<ScriptError>) {
        let mut findings = Vec::new();
        let mut failures = Vec::new();
        let variables = rhai::serde::to_dynamic(facts).ok().and_then(Dynamic::try_cast::<Map>);
        let scale = facts.nodes.len().div_ceil(NODES_PER_ALLOWANCE);
        let scaled = (scale > 1).then(|| sandbox::scaled_engine(scale));
        let engine = scaled.as_ref().unwrap_or(&self.engine);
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
                Ok(output) => {
                    findings.extend(output.map(|output| output.into_finding(kind, facts)))
                }
                Err(error) => failures.push(script_error(kind)(error)),
            }
        }
        findings.sort_by_key(|finding| finding.severity);
        (findings, failures)
    }
}

fn compile(engine: &Engine, kind: &str, source: &str) -> Result<AST, ScriptError> {
    sandbox::check_name_and_size(kind, source)?;
    let mut scope = Scope::new();
    for name in VARIABLES {
        scope.push(name, ());
    }
    engine.compile_with_scope(&scope, source).map_err(script_error(kind))
}
