//! The Rhai engine for reactions: the functions that a script can call, and limits tight enough for
//! code that runs every second.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use anthill_protocol::alert::{AlertAction, QueueAction, Subject, is_valid_recipient};
use parking_lot::Mutex;
use rhai::{Dynamic, Engine, EvalAltResult, NativeCallContext};

use crate::delivery::http;
use crate::reactions::finished_jobs::FinishedJob;
use crate::reactions::queries::{INSTANT_FUNCTIONS, MetricQuery, QueryFunction, WINDOW_FUNCTIONS};
use crate::reactions::snapshot::JobFacts;
use crate::reactions::windows::NEVER_SEEN;
use crate::scripting::sandbox;

const MAX_OPERATIONS: u64 = 5000;
const MAX_ACTIONS: usize = 16;
const MAX_URL_BYTES: usize = 2000;

pub(super) const TEXT_COMPARISON_ERROR: &str = "a number cannot be compared with text";

const FINDINGS_ERROR: &str = "only a finished job has findings; write fn fires(finished_job)";

pub(super) const READ_KNOWN: u8 = 1;
pub(super) const READ_UNKNOWN: u8 = 2;
pub(super) const READ_NEVER_SEEN: u8 = 4;

type Fallible<T> = Result<T, Box<EvalAltResult>>;

pub(crate) struct SubjectInfo {
    pub(crate) subject: Subject,
    pub(crate) job: Option<Arc<JobFacts>>,
}

/// The value that a script receives as its `node`, `job` or `cluster` argument.
pub(super) struct ScriptSubject {
    pub(super) subject_info: Arc<SubjectInfo>,
    pub(super) queries: Arc<[MetricQuery]>,
    pub(super) answers: Vec<f64>,
    pub(super) check_text: String,
    /// `READ_*` flags for the kinds of answer that the script has read.
    pub(super) read: AtomicU8,
}

impl ScriptSubject {
    fn answer(&self, function: QueryFunction, written: &[&str]) -> Fallible<f64> {
        let is_it = |query: &MetricQuery| query.function == function && query.written == written;
        let place = self.queries.iter().position(is_it);
        let answer =
            self.answers[place.ok_or(r#"ask with a dot and quotes, as in node.value("load1")"#)?];
        let unknown =
            if answer.to_bits() == NEVER_SEEN.to_bits() { READ_NEVER_SEEN } else { READ_UNKNOWN };
        self.read.fetch_or(if answer.is_nan() { unknown } else { READ_KNOWN }, Ordering::Relaxed);
        Ok(answer)
    }

    fn finished(&self) -> Option<&FinishedJob> {
        self.subject_info.job.as_ref()?.finished.as_ref()
    }

    fn field(&self, name: &str) -> Fallible<Dynamic> {
        let SubjectInfo { subject: Subject { node, label, .. }, job } = &*self.subject_info;
        if let Some(value) = self.finished().and_then(|finished| finished.field(name)) {
            return Ok(value);
        }
        Ok(match (name, job, node, label) {
            ("id", Some(job), ..) => job.id.to_string().into(),
            ("name", Some(job), ..) => job.name.clone().into(),
            ("user", Some(job), ..) => job.user.clone().into(),
            ("account", Some(job), ..) => job.account.clone().into(),
            ("partition", Some(job), ..) => job.partition.clone().into(),
            ("cpus", Some(job), ..) => i64::from(job.cpus).into(),
            ("gpus", Some(job), ..) => i64::from(job.gpus).into(),
            ("nodes", Some(job), ..) => i64::from(job.nodes).into(),
            ("name", None, Some(node), _) => node.to_string().into(),
            ("check_text", ..) => self.check_text.clone().into(),
            (.., Some((label, value))) if label == name => value.clone().into(),
            _ if self.finished().is_some() => {
                return Err(format!("there is no field {name} in a finished job").into());
            }
            ("findings", ..) => return Err(FINDINGS_ERROR.into()),
            _ => {
                return Err(format!(
                    r#"there is no field {name}; a metric is read as .value("{name}")"#
                )
                .into());
            }
        })
    }
}

/// Collects the actions that a script requests. It is attached as the tag of calls in which actions
/// are allowed.
#[derive(Clone)]
pub(super) struct ActionSink(pub(super) Arc<Mutex<Vec<AlertAction>>>);

fn push_action(context: &NativeCallContext, action: AlertAction) -> Fallible<()> {
    let sink = context.tag().and_then(|tag| tag.clone().try_cast::<ActionSink>());
    let ActionSink(sink) = sink.ok_or("actions can be called only from on_fire and on_recover")?;
    let mut sink = sink.lock();
    if sink.len() == MAX_ACTIONS {
        return Err(format!("a script may take at most {MAX_ACTIONS} actions at once").into());
    }
    sink.push(action);
    Ok(())
}

fn url(text: &str) -> Fallible<String> {
    let text = Some(text.trim()).filter(|text| text.len() <= MAX_URL_BYTES).unwrap_or_default();
    Ok(http::check_url(text).map(|_| text.into())?)
}

fn recipient(text: &str) -> Fallible<String> {
    let to = Some(text.trim()).filter(|to| is_valid_recipient(to));
    Ok(to.ok_or("write one e-mail address, or a user's name")?.into())
}

fn command(text: &str) -> Fallible<String> {
    let name = Some(text.to_ascii_lowercase()).filter(|name| sandbox::is_plugin_name(name));
    Ok(name.ok_or(
        "give the name that the command has under [commands] in the machine's plugins directory",
    )?)
}

/// An engine with stricter comparisons. With Rhai's own, NaN equals zero, and comparing a number
/// with text is silently false.
pub(super) fn strict_engine() -> Engine {
    use std::cmp::Ordering;
    use std::cmp::Ordering::{Equal, Greater, Less};
    const OPERATORS: [(&str, &[Ordering]); 6] = [
        ("==", &[Equal]),
        ("!=", &[Less, Greater]),
        ("<", &[Less]),
        ("<=", &[Less, Equal]),
        (">", &[Greater]),
        (">=", &[Greater, Equal]),
    ];
    let mut engine = engine();
    engine.set_fast_operators(false);
    for (operator, wanted) in OPERATORS {
        let holds = |a: f64, b: f64| {
            let is_close = (a - b).abs() <= f64::EPSILON * a.abs().max(b.abs());
            (if is_close { Some(Equal) } else { a.partial_cmp(&b) })
                .is_some_and(|push_action| wanted.contains(&push_action))
        };
        engine
            .register_fn(operator, holds)
            .register_fn(operator, move |a: f64, b: i64| holds(a, b as f64))
            .register_fn(operator, move |a: i64, b: f64| holds(a as f64, b))
            .register_fn(operator, |_: f64, _: &str| {
                Fallible::<bool>::Err(TEXT_COMPARISON_ERROR.into())
            })
            .register_fn(operator, |_: &str, _: f64| {
                Fallible::<bool>::Err(TEXT_COMPARISON_ERROR.into())
            });
    }
    engine
}

pub(super) fn engine() -> Engine {
    let mut engine = sandbox::engine();
    // Closures are disabled because captured values escape the size limits.
    engine
        .set_allow_anonymous_fn(false)
        .disable_symbol("curry")
        .set_max_operations(MAX_OPERATIONS)
        .set_max_call_levels(8)
        .set_max_variables(128)
        .set_max_string_size(8 << 10)
        .set_max_array_size(1024)
        .set_max_map_size(256);
    engine.register_type_with_name::<Arc<ScriptSubject>>("subject");
    engine.register_indexer_get(|script_subject: &mut Arc<ScriptSubject>, name: &str| {
        script_subject.field(name)
    });
    engine.register_fn("has_finding", |script_subject: &mut Arc<ScriptSubject>, kind: &str| {
        let finished = script_subject.finished().ok_or(FINDINGS_ERROR)?;
        Fallible::<bool>::Ok(finished.findings.iter().any(|finding| finding.kind == kind))
    });
    for (name, function) in INSTANT_FUNCTIONS {
        engine.register_fn(name, move |script_subject: &mut Arc<ScriptSubject>, metric: &str| {
            let answer = script_subject.answer(function, &[metric])?;
            Fallible::<Dynamic>::Ok(if function == QueryFunction::Absent {
                (answer == 1.0).into()
            } else {
                answer.into()
            })
        });
    }
    for (name, function) in WINDOW_FUNCTIONS {
        engine.register_fn(
            name,
            move |script_subject: &mut Arc<ScriptSubject>, metric: &str, window: &str| {
                script_subject.answer(function, &[metric, window])
            },
        );
    }

    type Make = fn(&str) -> Fallible<AlertAction>;
    // Called with no text, these three use the alert's message.
    let with_message: [(&str, Make); 3] = [
        ("log", |text| Ok(AlertAction::Log(text.into()))),
        ("annotate", |text| Ok(AlertAction::Annotate(text.into()))),
        ("drain", |text| Ok(AlertAction::Queue(QueueAction::Drain(text.into())))),
    ];
    let with_target: [(&str, Make); 4] = [
        ("webhook", |text| url(text).map(AlertAction::Webhook)),
        ("alertmanager", |text| url(text).map(AlertAction::Alertmanager)),
        ("email", |text| recipient(text).map(AlertAction::Email)),
        ("run", |text| command(text).map(AlertAction::Run)),
    ];
    for (name, make) in with_message {
        engine
            .register_fn(name, move |context: NativeCallContext| push_action(&context, make("")?));
    }
    for (name, make) in with_message.into_iter().chain(with_target) {
        engine.register_fn(name, move |context: NativeCallContext, text: &str| {
            push_action(&context, make(text)?)
        });
    }
    for action in
        [QueueAction::Resume, QueueAction::Suspend, QueueAction::Requeue, QueueAction::Cancel]
            .map(AlertAction::Queue)
    {
        engine.register_fn(action.name(), move |context: NativeCallContext| {
            push_action(&context, action.clone())
        });
    }
    engine
}
