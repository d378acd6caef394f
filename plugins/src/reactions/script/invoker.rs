//! Calls a reaction's functions repeatedly, reusing Rhai's caches. Rhai's usual call API looks each
//! function up afresh every time.

use std::sync::atomic::Ordering;
use std::sync::{Arc, LazyLock};

use anthill_protocol::alert::{AlertAction, QueueAction};
use rhai::{Caches, Dynamic, Engine, EvalContext, GlobalRuntimeState, Scope};

use super::diagnostic::{Diagnostic, explain};
use super::engine::{
    self, ActionSink, READ_KNOWN, READ_NEVER_SEEN, READ_UNKNOWN, ScriptSubject, SubjectInfo,
};
use super::{MESSAGE, Reaction};

const MAX_TEXT_CHARS: usize = 200;

pub(super) static ENGINE: LazyLock<Engine> = LazyLock::new(engine::engine);
static STRICT_ENGINE: LazyLock<Engine> = LazyLock::new(engine::strict_engine);

/// Shortens text to one line with no control characters, since it may include a user's job name.
pub(crate) fn one_line(text: &str) -> String {
    text.chars().take(MAX_TEXT_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub(crate) struct Invoker<'a> {
    reaction: &'a Reaction,
    state: GlobalRuntimeState,
    /// One cache for the normal engine, and one for the strict engine.
    caches: [Caches; 2],
    scope: Scope<'static>,
    is_strict: bool,
    /// The subject's field `check_text` in the next calls.
    pub(crate) check_text: String,
}

impl<'a> Invoker<'a> {
    /// An invoker that uses the slower, strict engine only when some answer is unknown.
    pub(crate) fn new(reaction: &'a Reaction) -> Self {
        let mut state = ENGINE.new_global_runtime_state();
        let scope = reaction.constants.clone();
        state.lib.push(reaction.script.shared_lib().clone());
        Self {
            reaction,
            state,
            caches: [Caches::new(), Caches::new()],
            scope,
            is_strict: false,
            check_text: String::new(),
        }
    }

    pub(crate) fn strict(reaction: &'a Reaction) -> Self {
        Self { is_strict: true, ..Self::new(reaction) }
    }

    /// Calls one function. Returns its result, and flags for the kinds of answer that it read.
    fn call(
        &mut self,
        function: &str,
        subject_info: &Arc<SubjectInfo>,
        answers: &[f64],
        tag: Dynamic,
    ) -> Result<(Dynamic, u8), Diagnostic> {
        let is_strict = self.is_strict || answers.iter().any(|answer| answer.is_nan());
        let engine = if is_strict { &STRICT_ENGINE } else { &ENGINE };
        let caches = &mut self.caches[usize::from(is_strict)];
        let subject_info = subject_info.clone();
        let queries = self.reaction.queries.clone();
        let answers = answers.to_vec();
        let check_text = self.check_text.clone();
        let script_subject =
            Arc::new(ScriptSubject { subject_info, queries, answers, check_text, read: 0.into() });
        self.state.tag = tag;
        self.state.num_operations = Default::default();
        let mut context = EvalContext::new(engine, &mut self.state, caches, &mut self.scope, None);
        match context.call_fn_raw(
            function,
            false,
            false,
            &mut [&mut Dynamic::from(script_subject.clone())],
        ) {
            Ok(result) => Ok((result, script_subject.read.load(Ordering::Relaxed))),
            // Rhai gives no line number when a script exceeds its limit on operations, depth or
            // size.
            Err(error) if error.unwrap_inner().position().is_none() => {
                Err(self.error_with_line(function, &explain(&error)))
            }
            Err(error) => Err(Diagnostic::Runtime(format!("in {function}, {}", explain(&error)))),
        }
    }

    fn error_with_line(&self, function: &str, why: &str) -> Diagnostic {
        Diagnostic::at(&self.reaction.source, function, format!("in {function}, {why}"))
    }

    /// Evaluates a condition, and returns `None` if the result is unknown.
    ///
    /// Every comparison with an unknown value is false, so a false result that depends on such a
    /// value is treated as unknown. However, a metric that the subject has never had is ignored if
    /// the script also read known values.
    pub(crate) fn evaluate_condition(
        &mut self,
        function: &str,
        subject_info: &Arc<SubjectInfo>,
        answers: &[f64],
    ) -> Result<Option<bool>, Diagnostic> {
        let (result, read) = self.call(function, subject_info, answers, Dynamic::UNIT)?;
        let holds = result.as_bool().map_err(|other| {
            self.error_with_line(
                function,
                &format!("the result must be true or false, and is {other}"),
            )
        })?;
        let is_unsure =
            read & READ_UNKNOWN != 0 || read & (READ_NEVER_SEEN | READ_KNOWN) == READ_NEVER_SEEN;
        Ok((holds || !is_unsure).then_some(holds))
    }

    pub(crate) fn message(
        &mut self,
        subject_info: &Arc<SubjectInfo>,
        answers: &[f64],
    ) -> Result<Option<String>, Diagnostic> {
        let called = self
            .reaction
            .defines(MESSAGE)
            .then(|| self.call(MESSAGE, subject_info, answers, Dynamic::UNIT));
        Ok(called.transpose()?.map(|(text, _)| one_line(&text.to_string())))
    }

    /// Calls a handler, and returns the actions that it requested, even if it then failed.
    pub(crate) fn actions(
        &mut self,
        function: &str,
        subject_info: &Arc<SubjectInfo>,
        answers: &[f64],
        message: &str,
    ) -> (Vec<AlertAction>, Result<(), Diagnostic>) {
        let sink = ActionSink(Arc::default());
        let called = self
            .reaction
            .defines(function)
            .then(|| self.call(function, subject_info, answers, Dynamic::from(sink.clone())));
        let mut actions = std::mem::take(&mut *sink.0.lock());
        for action in &mut actions {
            if let AlertAction::Log(text)
            | AlertAction::Annotate(text)
            | AlertAction::Queue(QueueAction::Drain(text)) = action
            {
                *text = one_line(if text.is_empty() { message } else { text });
            }
        }
        (actions, called.transpose().map(drop))
    }
}
