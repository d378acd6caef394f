//! What a reaction's script can call, and the tight limits of something that runs every second.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use anthill_protocol::alert::{Action, Measure, Subject, is_recipient};
use parking_lot::Mutex;
use rhai::{Dynamic, Engine, EvalAltResult, NativeCallContext};

use super::JobFacts;
use super::lines::LACKING;
use super::terms::{Function, OF_NOW, OF_WINDOWS, Term};
use crate::{http, sandbox};

const MAX_OPERATIONS: u64 = 5000;
const MAX_ACTIONS: usize = 16;
const MAX_URL_BYTES: usize = 2000;

pub(super) const TEXT_AND_NUMBER: &str = "a number cannot be compared with text";

pub(super) const KNOWN: u8 = 1;
pub(super) const MISSED: u8 = 2;
pub(super) const LACKED: u8 = 4;

type Fallible<T> = Result<T, Box<EvalAltResult>>;

pub(super) struct About {
    pub(super) subject: Subject,
    pub(super) job: Option<Arc<JobFacts>>,
}

/// What a script gets as its `node`, `job` or `cluster`.
pub(super) struct Seen {
    pub(super) about: Arc<About>,
    pub(super) terms: Arc<[Term]>,
    pub(super) answers: Vec<f64>,
    /// The kinds of answer that the script has been given.
    pub(super) read: AtomicU8,
}

impl Seen {
    fn ask(&self, function: Function, written: &[&str]) -> Fallible<f64> {
        let is_it = |term: &Term| term.function == function && term.written == written;
        let place = self.terms.iter().position(is_it);
        let answer =
            self.answers[place.ok_or(r#"ask with a dot and quotes, as in node.value("load1")"#)?];
        let unknown = if answer.to_bits() == LACKING.to_bits() { LACKED } else { MISSED };
        self.read.fetch_or(if answer.is_nan() { unknown } else { KNOWN }, Ordering::Relaxed);
        Ok(answer)
    }

    fn field(&self, name: &str) -> Fallible<Dynamic> {
        let About { subject: Subject { node, label, .. }, job } = &*self.about;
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
            (.., Some((label, value))) if label == name => value.clone().into(),
            _ => {
                return Err(format!(
                    r#"there is no field {name}; a metric is read as .value("{name}")"#
                )
                .into());
            }
        })
    }
}

/// The tag of a call in which actions may be taken, which collects them.
#[derive(Clone)]
pub(super) struct Orders(pub(super) Arc<Mutex<Vec<Action>>>);

fn order(context: &NativeCallContext, action: Action) -> Fallible<()> {
    let orders = context.tag().and_then(|tag| tag.clone().try_cast::<Orders>());
    let Orders(orders) = orders.ok_or("actions belong in on_fire and on_recover")?;
    let mut orders = orders.lock();
    if orders.len() == MAX_ACTIONS {
        return Err(format!("it may take {MAX_ACTIONS} actions at once").into());
    }
    orders.push(action);
    Ok(())
}

fn url(text: &str) -> Fallible<String> {
    let text = Some(text.trim()).filter(|text| text.len() <= MAX_URL_BYTES).unwrap_or_default();
    Ok(http::check_url(text).map(|_| text.into())?)
}

fn recipient(text: &str) -> Fallible<String> {
    let to = Some(text.trim()).filter(|to| is_recipient(to));
    Ok(to.ok_or("write one e-mail address, or a user's name")?.into())
}

fn command(text: &str) -> Fallible<String> {
    let name = Some(text.to_ascii_lowercase()).filter(|name| sandbox::is_plugin_name(name));
    Ok(name.ok_or(
        "give the name that the command has under [commands] in the machine's plugins folder",
    )?)
}

/// With comparisons of our own. In Rhai's, NaN equals zero, and a number is silently unlike any text.
pub(super) fn strict() -> Engine {
    use std::cmp::Ordering::{self, Equal, Greater, Less};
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
                .is_some_and(|order| wanted.contains(&order))
        };
        engine
            .register_fn(operator, holds)
            .register_fn(operator, move |a: f64, b: i64| holds(a, b as f64))
            .register_fn(operator, move |a: i64, b: f64| holds(a as f64, b))
            .register_fn(operator, |_: f64, _: &str| Fallible::<bool>::Err(TEXT_AND_NUMBER.into()))
            .register_fn(operator, |_: &str, _: f64| Fallible::<bool>::Err(TEXT_AND_NUMBER.into()));
    }
    engine
}

pub(super) fn engine() -> Engine {
    let mut engine = sandbox::engine();
    // What a closure has captured escapes the limits on size.
    engine
        .set_allow_anonymous_fn(false)
        .disable_symbol("curry")
        .set_max_operations(MAX_OPERATIONS)
        .set_max_call_levels(8)
        .set_max_variables(128)
        .set_max_string_size(8 << 10)
        .set_max_array_size(1024)
        .set_max_map_size(256);
    engine.register_type_with_name::<Arc<Seen>>("subject");
    engine.register_indexer_get(|seen: &mut Arc<Seen>, name: &str| seen.field(name));
    for (name, function) in OF_NOW {
        engine.register_fn(name, move |seen: &mut Arc<Seen>, metric: &str| {
            let answer = seen.ask(function, &[metric])?;
            Fallible::<Dynamic>::Ok(if function == Function::Absent {
                (answer == 1.0).into()
            } else {
                answer.into()
            })
        });
    }
    for (name, function) in OF_WINDOWS {
        engine.register_fn(name, move |seen: &mut Arc<Seen>, metric: &str, window: &str| {
            seen.ask(function, &[metric, window])
        });
    }

    type Make = fn(&str) -> Fallible<Action>;
    // With no text, these three have the alert's message.
    let worded: [(&str, Make); 3] = [
        ("log", |text| Ok(Action::Log(text.into()))),
        ("annotate", |text| Ok(Action::Annotate(text.into()))),
        ("drain", |text| Ok(Action::Queue(Measure::Drain(text.into())))),
    ];
    let aimed: [(&str, Make); 4] = [
        ("webhook", |text| url(text).map(Action::Webhook)),
        ("alertmanager", |text| url(text).map(Action::Alertmanager)),
        ("email", |text| recipient(text).map(Action::Email)),
        ("run", |text| command(text).map(Action::Run)),
    ];
    for (name, make) in worded {
        engine.register_fn(name, move |context: NativeCallContext| order(&context, make("")?));
    }
    for (name, make) in worded.into_iter().chain(aimed) {
        engine.register_fn(name, move |context: NativeCallContext, text: &str| {
            order(&context, make(text)?)
        });
    }
    for action in
        [Measure::Resume, Measure::Suspend, Measure::Requeue, Measure::Cancel].map(Action::Queue)
    {
        engine.register_fn(action.name(), move |context: NativeCallContext| {
            order(&context, action.clone())
        });
    }
    engine
}
