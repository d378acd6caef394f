//! One reaction, compiled and checked, with its settings.

use std::collections::BTreeSet;
use std::sync::Arc;

use anthill_protocol::alert::{Action, Measure, Subject, is_notice};
use anthill_protocol::units::parse_duration;
use anthill_protocol::{JobId, metric};
use rhai::{AST, Scope};

use super::caller::{Caller, ENGINE, explain};
use super::calls;
use super::engine::{self, About, TEXT_AND_NUMBER};
use super::lines::Interest;
use super::terms::{self, Term};
use super::{Fact, JobFacts};
use crate::sandbox::{self, ScriptError, failed};

pub(super) const FIRES: &str = "fires";
pub(super) const CLEARS: &str = "clears";
pub(super) const ON_FIRE: &str = "on_fire";
pub(super) const ON_RECOVER: &str = "on_recover";
pub(super) const MESSAGE: &str = "message";
const FUNCTIONS: [&str; 5] = [FIRES, CLEARS, MESSAGE, ON_FIRE, ON_RECOVER];
const SETTINGS: [&str; 4] = ["HOLD", "CLEAR_HOLD", "EACH", "ON_AGENT"];
/// Without a second threshold, only time keeps a hovering value from flapping.
const LEAST_CLEAR_HOLD_SECONDS: i64 = 30;
const SLIPS: [&str; 3] = ["Function not found", "there is no field", TEXT_AND_NUMBER];
/// Those of the built-in metrics.
const LABELS: &str =
    "chip controller cpu device domain filesystem gpu interface mount port rank sensor zone";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Node,
    Job,
    Cluster,
}

pub struct Reaction {
    pub(super) source: String,
    pub(super) script: AST,
    pub(super) constants: Scope<'static>,
    functions: Vec<&'static str>,
    pub(super) terms: Arc<[Term]>,
    pub(super) kind: Kind,
    pub(super) each: Option<String>,
    pub(super) hold_seconds: i64,
    pub(super) clear_hold_seconds: i64,
    pub is_on_agents: bool,
}

fn words(source: &str) -> impl Iterator<Item = &str> {
    source.split(|c: char| !(c.is_alphanumeric() || c == '_')).filter(|word| !word.is_empty())
}

/// Or else a finding. It need not compile, so that its errors can be the right ones.
pub fn is_reaction(source: &str) -> bool {
    let code: Vec<&str> =
        source.lines().filter_map(|line| line.split("//").next()).flat_map(words).collect();
    code.windows(2).any(|pair| {
        pair[0] == "fn" && (FUNCTIONS.contains(&pair[1]) && pair[1] != MESSAGE || pair[1] == "fire")
    })
}

/// With the line on which a name is first used.
pub(super) fn naming(source: &str, name: &str, why: impl std::fmt::Display) -> String {
    let has_it = |line: &str| {
        words(line.split("//").next().unwrap_or_default())
            .any(|word| word.eq_ignore_ascii_case(name))
    };
    format!("{why} (line {})", source.lines().position(has_it).unwrap_or(0) + 1)
}

/// Functions see the constants that the top of the script has set.
fn compile(source: &str) -> Result<(AST, Scope<'static>), String> {
    let mut lenient = engine::engine();
    lenient.set_strict_variables(false);
    let (mut declared, mut constants) = (Scope::new(), Scope::new());
    lenient.run_with_scope(&mut declared, source).map_err(|error| explain(&error))?;
    declared
        .iter()
        .for_each(|(name, _, value)| _ = constants.push_constant_dynamic(name.to_owned(), value));
    let script =
        ENGINE.compile_with_scope(&constants, source).map_err(|error| error.to_string())?;

    // A setting or a function with a slip in its name would otherwise silently do nothing.
    let is_unused = |name: &str| words(source).filter(|word| *word == name).count() < 2;
    let is_setting = |name: &str| SETTINGS.iter().any(|setting| setting.eq_ignore_ascii_case(name));
    if let Some((name, ..)) =
        constants.iter_raw().find(|(name, ..)| is_unused(name) && !is_setting(name))
    {
        return Err(naming(
            source,
            name,
            format!("{name} is never used; the settings are {}", SETTINGS.join(", ")),
        ));
    }
    for function in script.iter_functions() {
        let (name, is_ours) = (function.name, FUNCTIONS.contains(&function.name));
        if is_ours && function.params.len() != 1 {
            return Err(naming(
                source,
                name,
                format!("{name} takes one argument: node, job or cluster"),
            ));
        } else if !is_ours && is_unused(name) {
            return Err(naming(
                source,
                name,
                format!("{name} is never called; a reaction has {}", FUNCTIONS.join(", ")),
            ));
        }
    }
    Ok((script, constants))
}

impl Reaction {
    /// It is also tried on a few made-up values, which finds most slips before it has to act.
    pub fn check(name: &str, source: &str) -> Result<Self, ScriptError> {
        let reaction = Self::compile(name, source)?;
        let job = (reaction.kind == Kind::Job)
            .then(|| JobFacts::bare(JobId::new(1), "user".into(), "job".into()).into());
        let subject = Subject {
            node: "node".parse().ok().filter(|_| reaction.kind == Kind::Node),
            job: None,
            label: reaction.each.clone().map(|label| (label, "part".into())),
        };
        let about = Arc::new(About { subject, job });
        reaction.try_on(&about, 1.0).map_err(failed(name))?;
        // These may not be values that it was written for, so only a slip in its words counts.
        let is_slip = |why: &String| SLIPS.iter().any(|slip| why.contains(slip));
        let slip = [0.0, 1e9]
            .into_iter()
            .filter_map(|value| reaction.try_on(&about, value).err())
            .find(is_slip);
        slip.map_or(Ok(()), |why| Err(failed(name)(why)))?;
        Ok(reaction)
    }

    fn try_on(&self, about: &Arc<About>, value: f64) -> Result<(), String> {
        let (answers, mut caller) = (vec![value; self.terms.len()], Caller::strict(self));
        for function in [FIRES, CLEARS].into_iter().filter(|function| self.has(function)) {
            caller.judge(function, about, &answers)?;
        }
        let message = caller.message(about, &answers)?.unwrap_or_default();
        for function in [ON_FIRE, ON_RECOVER] {
            let (actions, ended) = caller.actions(function, about, &answers, &message);
            ended?;
            let is_indirect =
                |action: &&Action| matches!(action, Action::Queue(it) if !self.can_take(it));
            if self.is_on_agents
                && let Some(action) = actions.iter().find(is_indirect).map(Action::name)
            {
                let why = format!("with ON_AGENT, call {action}() by its name");
                return Err(naming(&self.source, function, why));
            }
            let misfit = actions.iter().find(|action| match (action, self.kind) {
                (Action::Queue(_) | Action::Annotate(_), Kind::Cluster) => true,
                (Action::Queue(Measure::Drain(_)), Kind::Job) => !self.is_on_agents,
                _ => false,
            });
            if let Some(action) = misfit.map(Action::name) {
                return Err(naming(
                    &self.source,
                    action,
                    format!("{action} needs a reaction that is about a node"),
                ));
            }
        }
        Ok(())
    }

    pub fn compile(name: &str, source: &str) -> Result<Self, ScriptError> {
        sandbox::admit(name, source)?;
        if is_notice(name) {
            return Err(failed(name)("that name is kept for Anthill's own e-mail"));
        }
        Self::read(source).map_err(failed(name))
    }

    fn read(source: &str) -> Result<Self, String> {
        let (script, constants) = compile(source)?;
        let fires = script.iter_functions().find(|function| function.name == FIRES);
        let kind = match fires
            .ok_or("a reaction needs a condition, such as `fn fires(node) { … }`")?
            .params[0]
        {
            "node" => Kind::Node,
            "job" => Kind::Job,
            "cluster" => Kind::Cluster,
            _ => {
                return Err(naming(
                    source,
                    FIRES,
                    "call the argument of fires node, job or cluster, to say what it is about",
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
                .map_err(|why| naming(source, name, why)),
        };
        let is_on_agents = match setting("ON_AGENT").as_deref() {
            None | Some("false") => false,
            Some("true") if kind != Kind::Cluster => true,
            _ => {
                return Err(naming(
                    source,
                    "ON_AGENT",
                    "ON_AGENT is true or false, and an agent sees only its node and its jobs",
                ));
            }
        };
        let is_defined =
            |name: &&str| script.iter_functions().any(|function| function.name == *name);
        let functions: Vec<&str> = FUNCTIONS.into_iter().filter(is_defined).collect();
        let hold_seconds = seconds("HOLD")?.unwrap_or(0);
        let least = if functions.contains(&CLEARS) { 0 } else { LEAST_CLEAR_HOLD_SECONDS };
        let clear_hold_seconds = seconds("CLEAR_HOLD")?.unwrap_or(hold_seconds.max(least));
        let (terms, each): (Arc<[Term]>, _) = (terms::find(&script)?.into(), setting("EACH"));
        let is_built_in =
            terms.iter().all(|term| term.is_fact || metric::built_in(&term.metric).is_some());
        if each
            .as_ref()
            .is_some_and(|label| is_built_in && !LABELS.split(' ').any(|known| known == label))
        {
            return Err(naming(
                source,
                "EACH",
                format!("its metrics have no such label; there are {LABELS}"),
            ));
        }
        if let Some(Term { metric, .. }) = terms
            .iter()
            .find(|term| is_on_agents && term.is_fact && !Fact::is_the_nodes_own(&term.metric))
        {
            return Err(naming(
                source,
                metric,
                format!("only collectors know {metric}, so ON_AGENT must be false"),
            ));
        }
        Ok(Self {
            source: source.into(),
            script,
            constants,
            functions,
            terms,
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

    /// Whether the script's code calls for the measure. Comments and strings do not count.
    pub fn can_take(&self, measure: &Measure) -> bool {
        calls::can_take(&self.script, &[ON_FIRE, ON_RECOVER], measure)
    }

    /// With the cluster's facts.
    pub fn metrics(&self) -> BTreeSet<String> {
        self.terms.iter().map(|term| term.metric.clone()).collect()
    }

    pub(super) fn interest(&self) -> Interest<'_> {
        Interest {
            terms: &self.terms,
            is_for_jobs: self.kind == Kind::Job,
            each: self.each.as_deref(),
        }
    }

    pub(super) fn has(&self, function: &str) -> bool {
        self.functions.contains(&function)
    }
}
