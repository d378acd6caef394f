//! Calls a reaction's functions, many times over. Rhai's own way looks each up afresh for each call.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use anthill_protocol::alert::{Action, Measure};
use rhai::{Caches, Dynamic, Engine, EvalAltResult, EvalContext, GlobalRuntimeState, Scope};

use super::Reaction;
use super::engine::{self, About, KNOWN, LACKED, MISSED, Orders, Seen};
use super::script::{MESSAGE, naming};

const MAX_TEXT_CHARS: usize = 200;

pub(super) static ENGINE: LazyLock<Engine> = LazyLock::new(engine::engine);
static STRICT_ENGINE: LazyLock<Engine> = LazyLock::new(engine::strict);

/// One short line, whatever a job was called.
pub(super) fn one_line(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub(super) fn explain(error: &EvalAltResult) -> String {
    error.unwrap_inner().to_string().replace("Runtime error: ", "")
}

pub(super) struct Caller<'a> {
    reaction: &'a Reaction,
    state: GlobalRuntimeState,
    /// Of each engine.
    caches: [Caches; 2],
    scope: Scope<'static>,
    is_strict: bool,
}

impl<'a> Caller<'a> {
    /// Takes the slower, strict engine only where some answer is unknown.
    pub(super) fn new(reaction: &'a Reaction) -> Self {
        let (mut state, scope) = (ENGINE.new_global_runtime_state(), reaction.constants.clone());
        state.lib.push(reaction.script.shared_lib().clone());
        Self { reaction, state, caches: [Caches::new(), Caches::new()], scope, is_strict: false }
    }

    pub(super) fn strict(reaction: &'a Reaction) -> Self {
        Self { is_strict: true, ..Self::new(reaction) }
    }

    /// Also gives the kinds of answer that it read.
    fn call(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
        tag: Dynamic,
    ) -> Result<(Dynamic, u8), String> {
        let is_strict = self.is_strict || answers.iter().any(|answer| answer.is_nan());
        let (engine, caches) = (
            if is_strict { &STRICT_ENGINE } else { &ENGINE },
            &mut self.caches[usize::from(is_strict)],
        );
        let (about, terms, answers) =
            (about.clone(), self.reaction.terms.clone(), answers.to_vec());
        let seen = Arc::new(Seen { about, terms, answers, read: 0.into() });
        (self.state.tag, self.state.num_operations) = (tag, Default::default());
        let mut context = EvalContext::new(engine, &mut self.state, caches, &mut self.scope, None);
        match context.call_fn_raw(function, false, false, &mut [&mut Dynamic::from(seen.clone())]) {
            Ok(result) => Ok((result, seen.read.load(Ordering::Relaxed))),
            // Rhai puts no line on a script that has run out of operations, depth or room.
            Err(error) if error.unwrap_inner().position().is_none() => {
                Err(self.blame(function, &explain(&error)))
            }
            Err(error) => Err(format!("in {function}, {}", explain(&error))),
        }
    }

    fn blame(&self, function: &str, why: &str) -> String {
        naming(&self.reaction.source, function, format!("in {function}, {why}"))
    }

    /// Every comparison with an unknown value is false, so a false that rests on one says nothing.
    /// But a metric that the subject has never had does not outweigh those that it has.
    pub(super) fn judge(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
    ) -> Result<Option<bool>, String> {
        let (verdict, read) = self.call(function, about, answers, Dynamic::UNIT)?;
        let holds = verdict.as_bool().map_err(|other| {
            self.blame(function, &format!("the result must be true or false, and is {other}"))
        })?;
        let is_unsure = read & MISSED != 0 || read & (LACKED | KNOWN) == LACKED;
        Ok((holds || !is_unsure).then_some(holds))
    }

    pub(super) fn message(
        &mut self,
        about: &Arc<About>,
        answers: &[f64],
    ) -> Result<Option<String>, String> {
        let called =
            self.reaction.has(MESSAGE).then(|| self.call(MESSAGE, about, answers, Dynamic::UNIT));
        Ok(called.transpose()?.map(|(text, _)| one_line(&text.to_string())))
    }

    /// Those that it asked for, even if it then failed.
    pub(super) fn actions(
        &mut self,
        function: &str,
        about: &Arc<About>,
        answers: &[f64],
        message: &str,
    ) -> (Vec<Action>, Result<(), String>) {
        let orders = Orders(Arc::default());
        let called = self
            .reaction
            .has(function)
            .then(|| self.call(function, about, answers, Dynamic::from(orders.clone())));
        let mut actions = std::mem::take(&mut *orders.0.lock());
        for action in &mut actions {
            if let Action::Log(text)
            | Action::Annotate(text)
            | Action::Queue(Measure::Drain(text)) = action
            {
                *text = one_line(if text.is_empty() { message } else { text });
            }
        }
        (actions, called.transpose().map(drop))
    }
}
