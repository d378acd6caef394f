//! One reaction, compiled: its settings, and calls to its functions.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use anthill_protocol::JobId;
use anthill_protocol::alert::{Action, JOB_ENDED, Measure, Subject};
use anthill_protocol::units::parse_duration;
use rhai::{AST, Caches, Dynamic, Engine, EvalAltResult, EvalContext, GlobalRuntimeState, Scope};

use super::JobFacts;
use super::engine::{self, About, Orders, Seen};
use super::lines::Interest;
use super::terms::{self, Term};
use crate::sandbox::{self, ScriptError, failed};

pub(super) const FIRES: &str = "fires";
pub(super) const CLEARS: &str = "clears";
pub(super) const ON_FIRE: &str = "on_fire";
pub(super) const ON_RECOVER: &str = "on_recover";
const MESSAGE: &str = "message";
const FUNCTIONS: [&str; 5] = [FIRES, CLEARS, MESSAGE, ON_FIRE, ON_RECOVER];
const SETTINGS: [&str; 4] = ["HOLD", "CLEAR_HOLD", "EACH", "ON_AGENT"];
/// Without a second threshold, only time keeps a hovering value from flapping.
const LEAST_CLEAR_HOLD_SECONDS: i64 = 30;
const MAX_TEXT_CHARS: usize = 200;

static ENGINE: LazyLock<Engine> = LazyLock::new(engine::engine);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Node,
    Job,
    Cluster,
}

pub struct Reaction {
    script: AST,
    constants: Scope<'static>,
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
    code.windows(2).any(|pair| pair[0] == "fn" && [FIRES, ON_FIRE].contains(&pair[1]))
}

/// One short line, whatever a job was called.
fn one_line(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// Rhai puts no line on a script that has run out of depth or room, so the call's own is kept.
fn explain(error: &EvalAltResult) -> String {
    let inner = error.unwrap_inner();
    match inner.position().is_none() {
        true => one_line(&error.to_string()),
        false => inner.to_string().replace("Runtime error: ", ""),
    }
}

/// With the line on which a name is first used.
fn naming(source: &str, name: &str, why: impl std::fmt::Display) -> String {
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
        let (answers, mut caller) = (vec![1.0; reaction.terms.len()], reaction.caller());
        for function in [FIRES, CLEARS].into_iter().filter(|function| reaction.has(function)) {
            caller.judge(function, &about, &answers).map_err(failed(name))?;
        }
        let message = caller.message(name, &about, &answers).map_err(failed(name))?;
        for function in [ON_FIRE, ON_RECOVER] {
            let actions =
                caller.actions(function, &about, &answers, &message).map_err(failed(name))?;
            let misfit = actions.iter().find(|action| match (action, reaction.kind) {
                (Action::Queue(_) | Action::Annotate(_), Kind::Cluster) => true,
                (Action::Queue(Measure::Drain(_)), Kind::Job) => !reaction.is_on_agents,
                _ => false,
            });
            if let Some(action) = misfit.map(Action::name) {
                return Err(failed(name)(naming(
                    source,
                    action,
                    format!("{action} needs a reaction that is about a node"),
                )));
            }
        }
        Ok(reaction)
    }

    pub(super) fn compile(name: &str, source: &str) -> Result<Self, ScriptError> {
        sandbox::admit(name, source)?;
        if name == JOB_ENDED {
            return Err(failed(name)("that name is kept for the e-mail at a job's end"));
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
        let (terms, each) = (terms::find(&script)?.into(), setting("EACH"));
        Ok(Self {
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

    pub(super) fn caller(&self) -> Caller<'_> {
        let mut state = ENGINE.new_global_runtime_state();
        state.lib.push(self.script.shared_lib().clone());
        Caller { reaction: self, state, caches: Caches::new(), scope: self.constants.clone() }
    }
}

/// Makes many calls of one script. Rhai's own way looks every function up afresh for each.
pub(super) struct Caller<'a> {
    reaction: &'a Reaction,
    state: GlobalRuntimeState,
    caches: Caches,
    scope: Scope<'static>,
}

impl Caller<'_> {
    /// Also says whether it read anything unknown.
    fn call(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
        tag: Dynamic,
    ) -> Result<(Dynamic, bool), String> {
        let (about, terms, answers) =
            (about.clone(), self.reaction.terms.clone(), answers.to_vec());
        let seen = Arc::new(Seen { about, terms, answers, has_missed: false.into() });
        (self.state.tag, self.state.num_operations) = (tag, Default::default());
        let mut context =
            EvalContext::new(&ENGINE, &mut self.state, &mut self.caches, &mut self.scope, None);
        let result =
            context.call_fn_raw(function, false, false, &mut [&mut Dynamic::from(seen.clone())]);
        Ok((
            result.map_err(|error| format!("in {function}, {}", explain(&error)))?,
            seen.has_missed.load(Ordering::Relaxed),
        ))
    }

    /// Every comparison with an unknown value is false, so a false that rests on one says nothing.
    pub(super) fn judge(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
    ) -> Result<Option<bool>, String> {
        let (verdict, has_missed) = self.call(function, about, answers, Dynamic::UNIT)?;
        let holds = verdict
            .as_bool()
            .map_err(|other| format!("{function} must give true or false, and gave {other}"))?;
        Ok((holds || !has_missed).then_some(holds))
    }

    pub(super) fn message(
        &mut self,
        name: &str,
        about: &Arc<About>,
        answers: &[f64],
    ) -> Result<String, String> {
        Ok(one_line(&match self.reaction.has(MESSAGE) {
            true => self.call(MESSAGE, about, answers, Dynamic::UNIT)?.0.to_string(),
            false => format!("{name} holds for {}", about.subject),
        }))
    }

    pub(super) fn actions(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
        message: &str,
    ) -> Result<Vec<Action>, String> {
        let orders = Orders(Arc::default());
        if self.reaction.has(function) {
            _ = self.call(function, about, answers, Dynamic::from(orders.clone()))?;
        }
        let mut actions = std::mem::take(&mut *orders.0.lock());
        for action in &mut actions {
            if let Action::Log(text)
            | Action::Annotate(text)
            | Action::Queue(Measure::Drain(text)) = action
            {
                *text = one_line(if text.is_empty() { message } else { text });
            }
        }
        Ok(actions)
    }
}
