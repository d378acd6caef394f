//! The `partition`, `account`, `user`, `qos`, `license` and `policy` commands.

use std::collections::BTreeSet;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, or_dash};
use anthill_protocol::RandomId;
use anthill_protocol::config::budget::{BudgetView, format_cpu_hours};
use anthill_protocol::config::rules::{
    EVERYONE, FairShareUsage, Limits, QueuePolicy, RuleChange, RulesView,
};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::time_sharing::TimeSharing;
use anthill_protocol::rpc::request::{AdminRequest, Request};
use anthill_protocol::units::{format_count, format_duration, format_size};
use anyhow::Result;
use serde_json::{Value, json};

use crate::cli::rules::{Edit, PolicyOptions, ReservationPolicyOptions, RulesCommand};

const USAGE_COLUMNS: &str = "shares max_jobs max_cpus max_gpus max_queued jobs cpus gpus queued decayed_cpu_seconds \
    max_reservations max_reserved_cpu_hours";
const USAGE_HEADER: &str = "SHARES RUNNING CPUS GPUS QUEUED USED MAY-BOOK";

pub(crate) async fn rules(command: RulesCommand, format: Format, client: &Client) -> Result<()> {
    use crate::cli::rules::RulesCommand::{Account, License, Partition, Policy, Qos, User};
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let rules = &view.rules;
    let user =
        |name: String| if name.eq_ignore_ascii_case("everyone") { EVERYONE.into() } else { name };
    let rule_change = match command {
        Partition { edit: None | Some(Edit::List) } => return partitions(&view, format),
        Account { edit: None | Some(Edit::List) } => return accounts(client, &view, format).await,
        RulesCommand::Budgets => return super::budgets::list(client, format).await,
        User { edit: None | Some(Edit::List) } => return users(&view, format),
        Policy { queue, terms }
            if (&queue, &terms)
                == (&PolicyOptions::default(), &ReservationPolicyOptions::default()) =>
        {
            return policy(&rules.policy, format);
        }
        Policy { queue, terms } => {
            RuleChange::Policy(terms.applied_to(queue.applied_to(rules.policy)))
        }
        Partition { edit: Some(Edit::Remove { name }) } => {
            RuleChange::Partition(name.to_ascii_lowercase(), None)
        }
        Account { edit: Some(Edit::Remove { name }) } => {
            RuleChange::Account(name.to_ascii_lowercase(), None)
        }
        Qos { edit: None | Some(Edit::List) } => return super::qos::classes(&view, format),
        Qos { edit: Some(Edit::Remove { name }) } => {
            RuleChange::Qos(name.to_ascii_lowercase(), None)
        }
        Qos { edit: Some(Edit::Set { name, options }) } => {
            let name = name.to_ascii_lowercase();
            let mut qos = rules.qos.get(&name).cloned().unwrap_or_default();
            options.apply_to(&mut qos);
            RuleChange::Qos(name, Some(qos))
        }
        License { edit: None | Some(Edit::List) } => return super::qos::licenses(&view, format),
        License { edit: Some(Edit::Remove { name }) } => {
            RuleChange::License(name.to_ascii_lowercase(), None)
        }
        License { edit: Some(Edit::Set { name, options }) } => {
            let license = anthill_protocol::config::qos::License { count: options.count };
            RuleChange::License(name.to_ascii_lowercase(), Some(license))
        }
        User { edit: Some(Edit::Remove { name }) } => RuleChange::User(user(name), None),
        Partition { edit: Some(Edit::Set { name, options }) } => {
            let name = name.to_ascii_lowercase();
            let mut partition = rules.partitions.get(&name).cloned().unwrap_or_default();
            options.apply_to(&mut partition);
            RuleChange::Partition(name, Some(partition))
        }
        Account { edit: Some(Edit::Set { name, options }) } => {
            let name = name.to_ascii_lowercase();
            let mut account = rules.accounts.get(&name).cloned().unwrap_or_default();
            // The view is restricted for everyone but an admin.
            let is_manager =
                view.restriction.as_ref().is_some_and(|it| account.managers.contains(&it.user));
            if let Some(members) = options.only_members().filter(|_| is_manager) {
                let id = RandomId::generate();
                client
                    .request::<String>(Request::SetMembers { id, account: name, members })
                    .await?;
                return Ok(());
            }
            options.apply_to(&mut account)?;
            RuleChange::Account(name, Some(account))
        }
        User { edit: Some(Edit::Set { name, options }) } => {
            let name = user(name);
            let mut limits = rules.users.get(&name).copied().unwrap_or_default();
            options.apply_to(&mut limits);
            RuleChange::User(name, Some(limits))
        }
    };
    super::admin::send_admin_request(client, AdminRequest::Rule(rule_change)).await.map(drop)
}

/// Merges several JSON objects into one.
pub(super) fn merged<const N: usize>(parts: [Value; N]) -> Value {
    parts
        .iter()
        .filter_map(Value::as_object)
        .flatten()
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

fn or_all(names: String) -> String {
    if names.is_empty() { "all".into() } else { names }
}

fn join_names(names: &BTreeSet<String>) -> String {
    names.iter().cloned().collect::<Vec<_>>().join(",")
}

/// Describes who may use a partition or a class of service.
pub(super) fn format_access(users: &BTreeSet<String>, accounts: &BTreeSet<String>) -> String {
    let accounts = join_names(accounts);
    let accounts = if accounts.is_empty() { accounts } else { format!("accounts {accounts}") };
    or_all([join_names(users), accounts].join(" ").trim().into())
}

pub(super) fn format_seconds(seconds: u64) -> String {
    format_duration(seconds as f64)
}

fn partitions(view: &RulesView, format: Format) -> Result<()> {
    let rows = view.rules.partitions.iter().map(|(name, one)| {
        let row = merged([json!({ "name": name }), json!(one)]);
        let cells = vec![
            format!("{name}{}", if one.is_default { "*" } else { "" }),
            or_all(hosts::fold(&one.nodes)),
            one.tier.to_string(),
            row["preemption"].as_str().unwrap_or_default().into(),
            or_dash(one.default_time_seconds.or(one.max_time_seconds).map(format_seconds)),
            or_dash(one.default_memory_per_cpu_bytes.map(format_size)),
            or_dash(one.max_time_seconds.map(format_seconds)),
            or_dash(one.max_nodes),
            or_dash(one.max_cpus),
            format_access(&one.users, &one.accounts),
            or_dash(one.time_sharing.is_enabled().then(|| {
                let TimeSharing { jobs_per_cpu, slice_ms, local_percent, .. } = one.time_sharing;
                match row["time_sharing"]["coscheduling"].as_str().unwrap_or_default() {
                    "none" => format!("{jobs_per_cpu} a CPU"),
                    how => {
                        format!("{jobs_per_cpu} a CPU, {how}, {slice_ms}ms, {local_percent}% local")
                    }
                }
            })),
        ];
        (row, cells)
    });
    output::rows(
        format,
        "name is_default nodes tier preemption default_time_seconds default_memory_per_cpu_bytes \
         max_time_seconds max_nodes max_cpus users accounts time_sharing.jobs_per_cpu \
         time_sharing.coscheduling time_sharing.slice_ms time_sharing.local_percent",
        "NAME NODES TIER PREEMPTION TIME MEM/CPU MAX-TIME MAX-NODES MAX-CPUS ACCESS TURNS",
        rows,
    )
}

/// Builds the JSON row and table cells for one user's or account's limits and usage.
fn usage_row(name: &str, limits: &Limits, usage: Option<&FairShareUsage>) -> (Value, Vec<String>) {
    let FairShareUsage { held, decayed_cpu_seconds } = usage.copied().unwrap_or_default();
    let of = |held: u64, most: Option<u32>| {
        most.map_or(held.to_string(), |most| format!("{held} of {most}"))
    };
    let shares = limits.shares.unwrap_or(1);
    let cells = vec![
        name.to_owned(),
        shares.to_string(),
        of(held.jobs.into(), limits.max_jobs),
        of(held.cpus, limits.max_cpus),
        of(held.gpus, limits.max_gpus),
        of(held.queued.into(), limits.max_queued),
        format!("{:.1} CPU-h", decayed_cpu_seconds / 3600.0),
        output::list(
            [
                limits.max_reservations.map(|most| format_count(most, "reservation")),
                limits.max_reserved_cpu_hours.map(|most| format!("{most} CPU-h")),
            ]
            .into_iter()
            .flatten(),
        ),
    ];
    let rest = json!({"shares": shares, "decayed_cpu_seconds": decayed_cpu_seconds});
    (merged([json!({ "name": name }), json!(limits), json!(held), rest]), cells)
}

async fn accounts(client: &Client, view: &RulesView, format: Format) -> Result<()> {
    let mut budgets: Vec<BudgetView> = Vec::new();
    if view.rules.accounts.values().any(|account| account.budget.is_some()) {
        budgets = client.request(Request::Budgets).await?;
    }
    let rows = view.rules.accounts.iter().map(|(name, account)| {
        let (row, mut cells) = usage_row(name, &account.allowance, view.accounts.get(name));
        cells.push(or_all(join_names(&account.users)));
        cells.push(output::list(&account.managers));
        let found = budgets.binary_search_by_key(&name, |one| &one.account);
        let budget = found.ok().map(|index| &budgets[index]);
        cells.push(or_dash(budget.map(|one| {
            let [left, all] = [one.balance_cpu_hours, one.budget.cpu_hours].map(format_cpu_hours);
            format!("{left} of {all} CPU-h")
        })));
        let rest = json!({
            "users": account.users,
            "managers": account.managers,
            "budget_cpu_hours": account.budget.map(|budget| budget.cpu_hours),
            "balance_cpu_hours": budget.map(|one| one.balance_cpu_hours),
            "runs_out_at": budget.and_then(|one| one.runs_out_at),
        });
        (merged([row, rest]), cells)
    });
    output::rows(
        format,
        &format!(
            "name {USAGE_COLUMNS} users managers budget_cpu_hours balance_cpu_hours runs_out_at"
        ),
        &format!("NAME {USAGE_HEADER} USERS MANAGERS BALANCE"),
        rows,
    )
}

fn users(RulesView { rules, users, .. }: &RulesView, format: Format) -> Result<()> {
    let names: BTreeSet<&String> = rules.users.keys().chain(users.keys()).collect();
    let rows = names.into_iter().map(|name| {
        usage_row(
            if name == EVERYONE { "everyone" } else { name },
            &rules.limits_of(name),
            users.get(name),
        )
    });
    output::rows(format, &format!("name {USAGE_COLUMNS}"), &format!("NAME {USAGE_HEADER}"), rows)
}

fn policy(policy: &QueuePolicy, format: Format) -> Result<()> {
    let rows = [
        ("policy", json!(policy.algorithm).as_str().unwrap_or_default().to_owned()),
        ("size-weight", policy.size_weight.to_string()),
        ("fair-share-weight", policy.fair_share_weight.to_string()),
        ("ageing", format_seconds(policy.ageing_seconds)),
        ("overdue", format_seconds(policy.overdue_seconds)),
        ("half-life", format_seconds(policy.half_life_seconds)),
        ("by-kind", if policy.places_by_kind { "on" } else { "off" }.into()),
        ("enforcement", json!(policy.enforcement).as_str().unwrap_or_default().to_owned()),
        ("warning", format_seconds(policy.warning_seconds)),
        ("no-show", policy.no_show_seconds.map_or("none".into(), format_seconds)),
        ("reminder", policy.reminder_seconds.map_or("none".into(), format_seconds)),
        ("max-reservation", policy.max_reservation_seconds.map_or("none".into(), format_seconds)),
        ("booking-horizon", policy.booking_horizon_seconds.map_or("none".into(), format_seconds)),
        ("offer-timeout", format_seconds(policy.offer_seconds)),
        ("public-queue", if policy.public_queue { "on" } else { "off" }.into()),
    ];
    output::record(format, policy, "SETTING VALUE", rows)
}
