//! The reports of what accounts and users were allocated.

use std::collections::BTreeMap;

use anthill_client::client::Client;
use anthill_protocol::api::usage::{Grouping, UsageRow};
use anthill_protocol::api::utilization::Utilization;
use anthill_slurm::CLUSTER;
use anyhow::Result;
use nix::unistd::User;

use super::Invocation;
use super::amounts::TimeFormat;
use super::conditions::Conditions;
use crate::format::columns::{FieldOf, TableLayout, field};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Report {
    AccountsByUser,
    UsersByAccount,
    TopUsers,
}

/// One user's usage in one account.
struct Association<'a> {
    account: &'a str,
    user: &'a str,
    usage: &'a UsageRow,
}

/// The usage that a report adds up under one account and user, either of which may be empty.
struct Group<'a> {
    account: String,
    user: &'a str,
    parts: Vec<&'a UsageRow>,
}

/// A group's use of one resource.
struct Row {
    account: String,
    user: String,
    tres: &'static str,
    seconds: f64,
    energy_joules: Option<f64>,
    /// How much of the resource the nodes offer today.
    offered: f64,
    /// The cluster's whole time in the period, which percentages are relative to.
    reported_seconds: f64,
    time_format: TimeFormat,
}

impl Row {
    fn proper_name(&self) -> String {
        let Ok(Some(user)) = User::from_name(&self.user) else { return String::new() };
        user.gecos.to_string_lossy().split(',').next().unwrap_or_default().into()
    }

    /// Formats the energy. Slurm divides joules by the unit of time, as it does the other amounts.
    fn energy(&self) -> String {
        let format = self.time_format.without_percentage();
        let joules = self.energy_joules.filter(|_| format.has_unit());
        joules.map_or(String::new(), |joules| format.format(joules, joules))
    }
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Row>] = &[
    field("account accounts", "Account", 15, |row| row.account.clone()),
    field("cluster", "Cluster", 9, |_| CLUSTER.into()),
    field("energy", "Energy", 0, Row::energy),
    field("login", "Login", 9, |row| row.user.clone()),
    field("proper", "Proper Name", 15, Row::proper_name),
    field("trescount cpucount count", "TRES Count", 10, |row| format!("{:.0}", row.offered)),
    field("tresname", "TRES Name", 14, |row| row.tres.into()),
    field("used", "Used", 0, |row| row.time_format.format(row.seconds, row.reported_seconds)),
];

fn group<'a>(account: String, user: &'a str, members: &[Association<'a>]) -> Group<'a> {
    Group { account, user, parts: members.iter().map(|member| member.usage).collect() }
}

/// Lists the cluster's total as the account `root`, and each account's total before its users. A
/// total is left out unless it would be complete.
fn accounts_by_user<'a>(
    all: &[Association<'a>],
    conditions: &Conditions,
    is_restricted: bool,
) -> Vec<Group<'a>> {
    let has_totals = !is_restricted && !conditions.names_users();
    let has_root = has_totals && !conditions.names_accounts() && !all.is_empty();
    let mut groups = Vec::from_iter(has_root.then(|| group("root".into(), "", all)));
    let indented = |account: &str, depth: usize| {
        " ".repeat(if conditions.is_tree { depth } else { 0 }) + account
    };
    for members in all.chunk_by(|a, b| a.account == b.account) {
        let account = members[0].account;
        groups.extend(has_totals.then(|| group(indented(account, has_root.into()), "", members)));
        let depth = usize::from(has_root) + usize::from(has_totals);
        groups
            .extend(members.chunks(1).map(|one| group(indented(account, depth), one[0].user, one)));
    }
    groups
}

/// Lists each user once for each account or, with `groups_accounts`, once in all.
fn users<'a>(all: Vec<Association<'a>>, groups_accounts: bool) -> Vec<Group<'a>> {
    let mut by_user = BTreeMap::<(&str, &str), Vec<Association>>::new();
    for one in all {
        let account = if groups_accounts { "" } else { one.account };
        by_user.entry((one.user, account)).or_default().push(one);
    }
    let groups = by_user.into_iter().map(|((user, _), members)| {
        let accounts = Vec::from_iter(members.iter().map(|member| member.account));
        group(accounts.join(", "), user, &members)
    });
    groups.collect()
}

impl Report {
    fn default_format(self, names_tres: bool) -> String {
        let owners = match self {
            Self::AccountsByUser => "cluster,account,login,proper",
            Self::UsersByAccount | Self::TopUsers => "cluster,login,proper,account",
        };
        let amounts = if names_tres { "tresname,used" } else { "used,energy" };
        format!("{owners},{amounts}")
    }

    fn title(self, invocation: &Invocation) -> String {
        let name = match (self, invocation.conditions.top_count) {
            (Self::AccountsByUser, _) => "Cluster/Account/User Utilization".into(),
            (Self::UsersByAccount, _) => "Cluster/User/Account Utilization".into(),
            (Self::TopUsers, usize::MAX) => "Top ALL Users".into(),
            (Self::TopUsers, count) => format!("Top {count} Users"),
        };
        format!("{name} {}", invocation.period_and_length())
    }
}

pub(super) async fn print(client: &Client, report: Report, invocation: &Invocation) -> Result<()> {
    let Invocation { options, conditions, time_format, tres } = invocation;
    let names_tres = !tres.is_empty();
    let mut format = conditions.format.clone().unwrap_or(report.default_format(names_tres));
    if conditions.is_tree && conditions.format.is_none() {
        format = format.replace("account", "account%-20");
    }
    let mut layout = TableLayout::ruled(FIELDS, &format, options)?;

    let usage = invocation.usage(client, Grouping::Association).await?;
    let tres = invocation.counted_tres(client).await?;
    let utilization = if time_format.has_percentage() {
        invocation.utilization(client).await?
    } else {
        Utilization::default()
    };
    let associations = usage.rows.iter().filter_map(|usage| {
        let (account, user) = usage.association()?;
        conditions.selects(account, user).then_some(Association { account, user, usage })
    });
    let associations = Vec::from_iter(associations);
    let mut groups = match report {
        Report::AccountsByUser => accounts_by_user(&associations, conditions, usage.is_restricted),
        Report::UsersByAccount => users(associations, false),
        Report::TopUsers => users(associations, conditions.groups_accounts),
    };
    if matches!(report, Report::UsersByAccount | Report::TopUsers) {
        let used =
            |group: &Group| group.parts.iter().copied().map(tres[0].0.allocated).sum::<f64>();
        groups.sort_by(|a, b| used(b).total_cmp(&used(a)));
    }
    if report == Report::TopUsers {
        groups.truncate(conditions.top_count);
    }

    let mut rows = Vec::new();
    for Group { account, user, parts } in groups {
        for &(tres, offered) in &tres {
            let seconds = parts.iter().copied().map(tres.allocated).fold(0.0, |a, b| a + b);
            rows.push(Row {
                account: account.clone(),
                user: user.into(),
                tres: tres.name,
                seconds,
                energy_joules: parts.iter().filter_map(|it| it.energy_joules).reduce(|a, b| a + b),
                offered,
                reported_seconds: (tres.time)(&utilization).total(),
                time_format: *time_format,
            });
        }
    }
    let largest = rows.iter().map(|row| row.seconds.max(row.energy_joules.unwrap_or(0.0)));
    layout.set_open_widths(time_format.width(largest.fold(0.0, f64::max)));
    invocation.print_heading(&report.title(invocation), invocation.usage_units())?;
    layout.print_all(options, &rows)
}
