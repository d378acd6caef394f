//! Finds and describes the changes that turn one set of the queue's rules into another.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::config::rules::{EVERYONE, RuleChange, Rules};
use anthill_protocol::ids::hosts;
use anthill_protocol::units::{format_duration, format_size};
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Serialize)]
pub(super) struct PlannedChange {
    /// `create`, `change` or `remove`.
    pub(super) action: &'static str,
    kind: &'static str,
    name: Option<String>,
    /// The whole new entry.
    value: Value,
    /// The fields that change, for a person to read.
    #[serde(skip)]
    pub(super) summary: String,
    #[serde(skip)]
    pub(super) request: RuleChange,
}

impl PlannedChange {
    pub(super) fn subject(&self) -> String {
        match self.name.as_deref() {
            Some(EVERYONE) => format!("{} everyone", self.kind),
            Some(name) => format!("{} {name}", self.kind),
            None => self.kind.into(),
        }
    }
}

fn describe_value(field: &str, value: &Value) -> String {
    let number = value.as_u64();
    match value {
        Value::Null => "none".into(),
        Value::String(text) => text.clone(),
        Value::Array(items) if items.is_empty() => "none".into(),
        Value::Array(items) => {
            let names = Vec::from_iter(items.iter().filter_map(Value::as_str));
            match field {
                "nodes" => hosts::fold(&Vec::<Name>::from_iter(
                    names.iter().filter_map(|name| name.parse().ok()),
                )),
                _ if names.len() > 6 => {
                    format!("{} and {} more", names[..5].join(","), names.len() - 5)
                }
                _ => names.join(","),
            }
        }
        _ => match number {
            Some(seconds) if field.ends_with("_seconds") => format_duration(seconds as f64),
            Some(bytes) if field.ends_with("_bytes") => format_size(bytes),
            _ => value.to_string(),
        },
    }
}

/// Adds `field value` for each field of `new` that differs from `old`.
fn describe_fields(prefix: &str, old: &Value, new: &Value, parts: &mut Vec<String>) {
    let field_names = |value: &Value| {
        Vec::from_iter(value.as_object().into_iter().flat_map(|all| all.keys().cloned()))
    };
    // An empty field may be left out of an entry's JSON.
    let dropped = field_names(old).into_iter().filter(|field| new.get(field).is_none());
    for field in field_names(new).into_iter().chain(dropped) {
        let label = field.trim_end_matches("_seconds").trim_end_matches("_bytes").replace('_', "-");
        match &new[&field] {
            value if *value == old[&field] => {}
            value @ Value::Object(_) if ["allowance", "time_sharing"].contains(&field.as_str()) => {
                describe_fields(prefix, &old[&field], value, parts)
            }
            value @ Value::Object(_) => {
                describe_fields(&format!("{prefix}{label} "), &old[&field], value, parts)
            }
            value if old[&field].is_null() && *value == json!(0.0) => {}
            value => parts.push(format!("{prefix}{label} {}", describe_value(&field, value))),
        }
    }
}

fn plan<T: Serialize + Default>(
    (kind, name): (&'static str, Option<&String>),
    old: Option<&T>,
    new: Option<&T>,
    request: RuleChange,
) -> PlannedChange {
    let action = match (old, new) {
        (None, _) => "create",
        (_, None) => "remove",
        _ => "change",
    };
    let value = json!(new);
    let mut parts = Vec::new();
    if new.is_some() {
        describe_fields("", &json!(old.unwrap_or(&T::default())), &value, &mut parts);
    }
    let summary = if parts.is_empty() { "-".into() } else { parts.join("; ") };
    PlannedChange { action, kind, name: name.cloned(), value, summary, request }
}

/// The changes to one kind of entry, with the removals last.
fn entry_changes<T: Serialize + Default + Clone + PartialEq>(
    kind: &'static str,
    old: &BTreeMap<String, T>,
    new: &BTreeMap<String, T>,
    request: fn(String, Option<T>) -> RuleChange,
) -> Vec<PlannedChange> {
    let names = new.keys().chain(old.keys().filter(|name| !new.contains_key(*name)));
    let changed = names.filter(|name| old.get(*name) != new.get(*name));
    let planned = changed.map(|name| {
        let entry = new.get(name);
        plan((kind, Some(name)), old.get(name), entry, request(name.clone(), entry.cloned()))
    });
    planned.collect()
}

/// The changes in an order that the scheduler accepts: accounts come before whatever lists them.
pub(super) fn changes(old: &Rules, new: &Rules) -> Vec<PlannedChange> {
    let mut changes = entry_changes("account", &old.accounts, &new.accounts, RuleChange::Account);
    changes.extend(entry_changes("user", &old.users, &new.users, RuleChange::User));
    changes.extend(entry_changes("class", &old.qos, &new.qos, RuleChange::Qos));
    changes.extend(entry_changes("license", &old.licenses, &new.licenses, RuleChange::License));
    changes.extend(entry_changes(
        "partition",
        &old.partitions,
        &new.partitions,
        RuleChange::Partition,
    ));
    if old.policy != new.policy {
        let request = RuleChange::Policy(new.policy);
        changes.push(plan(("policy", None), Some(&old.policy), Some(&new.policy), request));
    }
    changes
}
