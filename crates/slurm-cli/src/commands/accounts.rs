//! Read-only versions of `sacctmgr` and `sshare`.

use std::collections::BTreeSet;
use std::ffi::OsString;

use anthill_client::client::Client;
use anthill_protocol::config::budget::Budget;
use anthill_protocol::config::rules::{Limits, RulesView};
use anthill_protocol::rpc::request::Request;
use anthill_slurm::CLUSTER;
use anyhow::{Context, Result, bail, ensure};

use super::qos;
use crate::args::getopt::{self, ParsedOption};
use crate::cluster::current_user_name;
use crate::format::columns::{FieldOf, TableLayout, field};

/// An account, or a user within an account.
#[derive(Clone, Default)]
struct Association {
    account: String,
    /// The user's name, or empty in the row of the account itself.
    user: String,
    default_account: String,
    /// The classes of service that are open to the association.
    classes: String,
    allowance: Limits,
    /// The association's fraction of all shares. `usage` is likewise its fraction of all usage.
    share: f64,
    usage: f64,
    cpu_seconds: f64,
    /// The budget, in the row of the account itself.
    budget: Option<Budget>,
}

pub(super) fn number(value: Option<u32>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

fn limits(Association { allowance, .. }: &Association) -> String {
    qos::tres_limits(allowance.max_cpus, allowance.max_gpus, None)
}

#[rustfmt::skip]
static FIELDS: &[FieldOf<Association>] = &[
    field("account acct", "Account", 10, |it| it.account.clone()),
    field("cluster", "Cluster", 10, |_| CLUSTER.into()),
    field("defaultaccount", "Def Acct", 10, |it| it.default_account.clone()),
    field("defaultqos", "Def QOS", 9, |_| String::new()),
    field("description", "Descr", 20, |it| it.account.clone()),
    field("effectvusage", "EffectvUsage", 13, |it| format!("{:.6}", it.usage)),
    field("fairshare", "FairShare", 10, |it| format!("{:.6}", (-it.usage / it.share.max(1e-9)).exp2())),
    field("grpjobs", "GrpJobs", 7, |it| number(it.allowance.max_jobs)),
    field("grpsubmit grpsubmitjobs", "GrpSubmit", 9, |it| number(it.allowance.max_queued)),
    field("grptres", "GrpTRES", 13, limits),
    field("grptresmins", "GrpTRESMins", 13, |it| it.budget.map_or(String::new(), |it| format!("cpu={:.0}", it.cpu_hours * 60.0))),
    field("maxjobs", "MaxJobs", 7, |it| number(it.allowance.max_jobs)),
    field("maxsubmit maxsubmitjobs", "MaxSubmit", 9, |it| number(it.allowance.max_queued)),
    field("maxtres", "MaxTRES", 13, |_| String::new()),
    field("maxwall", "MaxWall", 11, |_| String::new()),
    field("normshares", "NormShares", 11, |it| format!("{:.6}", it.share)),
    field("organization", "Org", 20, |it| it.account.clone()),
    field("partition", "Partition", 10, |_| String::new()),
    field("qos", "QOS", 20, |it| it.classes.clone()),
    field("rawshares", "RawShares", 10, |it| it.allowance.shares.unwrap_or(1).to_string()),
    field("rawusage", "RawUsage", 11, |it| format!("{:.0}", it.cpu_seconds)),
    field("share shares", "Share", 9, |it| it.allowance.shares.unwrap_or(1).to_string()),
    field("user", "User", 10, |it| it.user.clone()),
];

/// Returns the users that the caller may see, including those of `named` that this machine knows.
fn visible_users(view: &RulesView, named: &[String]) -> BTreeSet<String> {
    if let Some(restriction) = &view.restriction {
        return [restriction.user.clone()].into();
    }
    let exists = |name: &&String| matches!(nix::unistd::User::from_name(name), Ok(Some(_)));
    let mut users = view.known_users();
    users.extend(named.iter().filter(exists).cloned().chain([current_user_name()]));
    users
}

/// Returns each account, followed by the users who may use it, limited to `named` unless that is
/// empty. As with Slurm's `PrivateData`, a user whose figures are hidden from the caller has no
/// row.
fn associations(view: &RulesView, named: &[String]) -> Vec<Association> {
    let RulesView { rules, accounts, users, restriction, .. } = view;
    let names = visible_users(view, named);
    let shares = |allowance: &Limits| f64::from(allowance.shares.unwrap_or(1));
    let all_shares: f64 = rules.accounts.values().map(|it| shares(&it.allowance)).sum();
    let all_used = accounts.values().map(|it| it.decayed_cpu_seconds).sum::<f64>().max(1e-9);
    let mut all = Vec::new();
    for (name, account) in &rules.accounts {
        let cpu_seconds = accounts.get(name).map_or(0.0, |it| it.decayed_cpu_seconds);
        let share = shares(&account.allowance) / all_shares;
        let usage = cpu_seconds / all_used;
        let whole = Association {
            account: name.clone(),
            classes: qos::open_to(rules, "", name),
            allowance: account.allowance,
            budget: account.budget,
            share,
            usage,
            cpu_seconds,
            ..Association::default()
        };
        let members = names.iter().filter(|user| {
            (named.is_empty() || named.contains(user))
                && (account.users.is_empty() || account.users.contains(*user))
        });
        let hidden_shares = restriction.as_ref().and_then(|it| it.others_shares.get(name));
        let members_shares = (view.shares_in(account, &names) + hidden_shares.unwrap_or(&0)) as f64;
        all.push(whole.clone());
        all.extend(members.map(|user| {
            let allowance = rules.limits_of(user);
            let cpu_seconds = users.get(user).map_or(0.0, |it| it.decayed_cpu_seconds);
            Association {
                user: user.clone(),
                classes: qos::open_to(rules, user, name),
                budget: None,
                default_account: rules.default_account(user).into(),
                share: share * shares(&allowance) / members_shares,
                usage: cpu_seconds / all_used,
                allowance,
                cpu_seconds,
                ..whole.clone()
            }
        }));
    }
    all
}

pub(crate) async fn sacctmgr(client: &Client, args: Vec<OsString>) -> Result<()> {
    const SUPPORTED: &str = "it can list or show user, association, account, cluster and qos; admins change them with `anthill account`";
    let (options, args) = getopt::parse_simple(
        "associations,s immediate,i noheader,n parsable,p parsable2,P quiet,Q readonly,r",
        &[],
        args,
    )?;
    let [verb, kind, rest @ ..] = &args[..] else { bail!(SUPPORTED) };
    let is_prefix_of = |typed: &str, word: &str| {
        !typed.is_empty() && word.starts_with(&typed.to_ascii_lowercase())
    };
    ensure!(
        is_prefix_of(verb, "list") || is_prefix_of(verb, "show"),
        "Anthill's sacctmgr cannot {verb:.50}; {SUPPORTED}"
    );
    let kind = ["users", "associations", "accounts", "clusters", "qos"]
        .into_iter()
        .find(|it| is_prefix_of(kind, it))
        .context(SUPPORTED)?;
    let mut has_associations =
        kind == "associations" || options.iter().any(|it| it.name == "associations");
    let mut format = None;
    let mut users = Vec::new();
    let mut accounts = Vec::new();
    let mut classes = Vec::new();
    for word in rest.iter().filter(|word| !word.eq_ignore_ascii_case("where")) {
        let (key, list) = word.split_once('=').unwrap_or(("names", word));
        let key = if is_prefix_of(key, "names") { kind } else { key };
        match list.split(',').map(String::from) {
            _ if word.eq_ignore_ascii_case("withassoc") => has_associations = true,
            _ if is_prefix_of(key, "format") => format = Some(list),
            names if is_prefix_of(key, "users") => users.extend(names),
            names if is_prefix_of(key, "accounts") => {
                accounts.extend(names.map(|name| name.to_ascii_lowercase()))
            }
            names if kind == "qos" && key == kind => classes.extend(names),
            _ if is_prefix_of(key, "clusters") => crate::cluster::ensure_this_cluster(list)?,
            _ => bail!("Anthill's sacctmgr cannot choose by {word:.50}"),
        }
    }
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    if kind == "qos" {
        return qos::print_classes(&view.rules, &classes, format, &options);
    }
    let mut rows = associations(&view, &users);
    rows.retain(|it| accounts.is_empty() || accounts.contains(&it.account));
    let default_format = match kind {
        "users" if has_associations => {
            "user,defaultaccount,cluster,account,share,maxjobs,maxsubmit,grptres,qos"
        }
        "users" => "user,defaultaccount",
        _ if has_associations => {
            "cluster,account,user,partition,share,maxjobs,maxsubmit,grptres,qos"
        }
        "accounts" => "account,description,organization",
        _ => "cluster",
    };
    match kind {
        "clusters" => rows = vec![Association::default()],
        "users" => rows.retain(|it| {
            !it.user.is_empty() && (has_associations || it.account == it.default_account)
        }),
        _ if has_associations => rows.retain(|it| users.is_empty() || !it.user.is_empty()),
        _ => rows.retain(|it| it.user.is_empty()),
    }
    TableLayout::ruled(FIELDS, format.unwrap_or(default_format), &options)?
        .print_all(&options, &rows)
}

pub(crate) async fn sshare(client: &Client, args: Vec<OsString>) -> Result<()> {
    let table =
        "accounts,A= all,a format,o= long,l noheader,n parsable,p parsable2,P users,u= Users,U";
    let (options, stray) = getopt::parse_simple(table, &[], args)?;
    ensure!(stray.is_empty(), "{:.100?} is not an option", stray[0]);
    let get = |name| getopt::last(&options, name);
    let own = || get("all").is_none().then(current_user_name).into_iter().collect();
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let named: Vec<String> = get("users").map_or_else(own, |it| it.list().collect());
    let mut rows = associations(&view, &named);
    rows.retain(|row| {
        (get("Users").is_none() || !row.user.is_empty())
            && get("accounts")
                .is_none_or(|it| it.list().any(|name| name.eq_ignore_ascii_case(&row.account)))
    });
    let default_format = "account%-20,user,rawshares,normshares,rawusage,effectvusage,fairshare";
    TableLayout::ruled(FIELDS, get("format").map_or(default_format, ParsedOption::text), &options)?
        .print_all(&options, &rows)
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::rules::{Account, Rules};

    use super::*;

    #[test]
    fn hidden_users_have_no_row_and_still_count_in_the_callers_share() {
        let mut rules = Rules::default();
        let lab = Account { users: ["ann".into(), "bob".into()].into(), ..Account::default() };
        rules.accounts = [("lab".into(), lab)].into();
        rules.users.insert("bob".into(), Limits { shares: Some(3), ..Limits::default() });
        let mut view = RulesView {
            rules,
            accounts: [].into(),
            users: [].into(),
            qos: [].into(),
            licenses: [].into(),
            restriction: None,
        };
        let shares = |view: &RulesView, named: &[String]| {
            let rows = associations(view, named).into_iter().filter(|row| !row.user.is_empty());
            Vec::from_iter(rows.map(|row| format!("{} {}", row.user, row.share)))
        };
        assert_eq!(shares(&view, &[]), ["ann 0.25", "bob 0.75"]);
        assert_eq!(shares(&view, &["ann".into()]), ["ann 0.25"]);
        view.restrict_to("ann");
        assert_eq!(shares(&view, &[]), ["ann 0.25"]);
        assert!(shares(&view, &["bob".into()]).is_empty());
    }
}
