//! `sacctmgr` and `sshare`, which only read.

use std::collections::BTreeSet;
use std::ffi::OsString;

use anthill_protocol::request::Request;
use anthill_protocol::rules::{Allowance, DEFAULT, RulesView};
use anyhow::{Context, Result, bail, ensure};

use super::columns::{Layout, Of, field};
use super::getopt::{self, Given};
use super::{CLUSTER, own_name};
use crate::client::Client;

/// An account, or a user in one.
#[derive(Clone, Default)]
struct Association {
    account: String,
    /// Empty for the account itself.
    user: String,
    default_account: String,
    allowance: Allowance,
    /// Its part of the shares, and of the use, of all accounts or of all users.
    share: f64,
    usage: f64,
    cpu_seconds: f64,
}

fn number(value: Option<u32>) -> String {
    value.map_or(String::new(), |value| value.to_string())
}

fn limits(Association { allowance, .. }: &Association) -> String {
    let all = [
        allowance.max_cpus.map(|n| format!("cpu={n}")),
        allowance.max_gpus.map(|n| format!("gres/gpu={n}")),
    ];
    all.into_iter().flatten().collect::<Vec<_>>().join(",")
}

#[rustfmt::skip]
static FIELDS: &[Of<Association>] = &[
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
    field("maxjobs", "MaxJobs", 7, |it| number(it.allowance.max_jobs)),
    field("maxsubmit maxsubmitjobs", "MaxSubmit", 9, |it| number(it.allowance.max_queued)),
    field("maxtres", "MaxTRES", 13, |_| String::new()),
    field("maxwall", "MaxWall", 11, |_| String::new()),
    field("name", "Name", 10, |_| "normal".into()),
    field("normshares", "NormShares", 11, |it| format!("{:.6}", it.share)),
    field("organization", "Org", 20, |it| it.account.clone()),
    field("partition", "Partition", 10, |_| String::new()),
    field("qos", "QOS", 20, |_| "normal".into()),
    field("rawshares", "RawShares", 10, |it| it.allowance.shares.unwrap_or(1).to_string()),
    field("rawusage", "RawUsage", 11, |it| format!("{:.0}", it.cpu_seconds)),
    field("share shares", "Share", 9, |it| it.allowance.shares.unwrap_or(1).to_string()),
    field("user", "User", 10, |it| it.user.clone()),
];

/// The users that the caller may see, with any of `named` that this machine knows.
fn visible_users(view: &RulesView, named: &[String]) -> BTreeSet<String> {
    if let Some(restriction) = &view.restriction {
        return [restriction.user.clone()].into();
    }
    let exists = |name: &&String| matches!(nix::unistd::User::from_name(name), Ok(Some(_)));
    let mut users = view.known_users();
    users.extend(named.iter().filter(exists).cloned().chain([own_name()]));
    users
}

/// Each account, and after it those of the `named` users, or of all, that may use it. As with
/// Slurm's `PrivateData`, a user whose figures are hidden from the caller has no row.
fn associations(view: &RulesView, named: &[String]) -> Vec<Association> {
    let RulesView { rules, accounts, users, restriction } = view;
    let names = visible_users(view, named);
    let shares = |allowance: &Allowance| f64::from(allowance.shares.unwrap_or(1));
    let all_shares: f64 = rules.accounts.values().map(|it| shares(&it.allowance)).sum();
    let all_used = accounts.values().map(|it| it.decayed_cpu_seconds).sum::<f64>().max(1e-9);
    let mut all = Vec::new();
    for (name, account) in &rules.accounts {
        let cpu_seconds = accounts.get(name).map_or(0.0, |it| it.decayed_cpu_seconds);
        let (share, usage) = (shares(&account.allowance) / all_shares, cpu_seconds / all_used);
        let whole = Association {
            account: name.clone(),
            allowance: account.allowance,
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
            let own = rules.accounts.iter().find(|(_, it)| it.users.contains(user));
            let (allowance, cpu_seconds) = (
                rules.allowance_of(user),
                users.get(user).map_or(0.0, |it| it.decayed_cpu_seconds),
            );
            Association {
                user: user.clone(),
                default_account: own.map_or(DEFAULT, |(name, _)| name).into(),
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

pub(super) async fn sacctmgr(client: &Client, words: Vec<OsString>) -> Result<()> {
    const CAN: &str = "it can list or show user, association, account, cluster and qos; admins change them with `anthill account`";
    let (options, words) = getopt::plain(
        "associations,s immediate,i noheader,n parsable,p parsable2,P quiet,Q readonly,r",
        &[],
        words,
    )?;
    let [verb, kind, rest @ ..] = &words[..] else { bail!(CAN) };
    let is = |typed: &str, word: &str| {
        !typed.is_empty() && word.starts_with(&typed.to_ascii_lowercase())
    };
    ensure!(is(verb, "list") || is(verb, "show"), "Anthill's sacctmgr cannot {verb:.50}; {CAN}");
    let kind = ["users", "associations", "accounts", "clusters", "qos"]
        .into_iter()
        .find(|it| is(kind, it))
        .context(CAN)?;
    let mut has_associations =
        kind == "associations" || options.iter().any(|it| it.name == "associations");
    let (mut format, mut users, mut accounts) = (None, Vec::new(), Vec::new());
    for word in rest.iter().filter(|word| !word.eq_ignore_ascii_case("where")) {
        let (key, list) = word.split_once('=').unwrap_or(("names", word));
        let key = if is(key, "names") { kind } else { key };
        match list.split(',').map(String::from) {
            _ if word.eq_ignore_ascii_case("withassoc") => has_associations = true,
            _ if is(key, "format") => format = Some(list),
            names if is(key, "users") => users.extend(names),
            names if is(key, "accounts") => {
                accounts.extend(names.map(|name| name.to_ascii_lowercase()))
            }
            _ if is(key, "clusters") => super::ensure_here(list)?,
            _ => bail!("Anthill's sacctmgr cannot choose by {word:.50}"),
        }
    }
    let view: Box<RulesView> = client.ask(Request::Rules).await?;
    let mut rows = associations(&view, &users);
    rows.retain(|it| accounts.is_empty() || accounts.contains(&it.account));
    let plain = match kind {
        "users" if has_associations => {
            "user,defaultaccount,cluster,account,share,maxjobs,maxsubmit,grptres,qos"
        }
        "users" => "user,defaultaccount",
        _ if has_associations => {
            "cluster,account,user,partition,share,maxjobs,maxsubmit,grptres,qos"
        }
        "accounts" => "account,description,organization",
        "clusters" => "cluster",
        _ => "name",
    };
    match kind {
        "clusters" | "qos" => rows = vec![Association::default()],
        "users" => rows.retain(|it| {
            !it.user.is_empty() && (has_associations || it.account == it.default_account)
        }),
        _ if has_associations => rows.retain(|it| users.is_empty() || !it.user.is_empty()),
        _ => rows.retain(|it| it.user.is_empty()),
    }
    Layout::ruled(FIELDS, format.unwrap_or(plain), &options)?.print_all(&options, &rows)
}

pub(super) async fn sshare(client: &Client, words: Vec<OsString>) -> Result<()> {
    let table =
        "accounts,A= all,a format,o= long,l noheader,n parsable,p parsable2,P users,u= Users,U";
    let (options, stray) = getopt::plain(table, &[], words)?;
    ensure!(stray.is_empty(), "{:.100?} is not an option", stray[0]);
    let get = |name| options.iter().rfind(|option| option.name == name);
    let own = || get("all").is_none().then(own_name).into_iter().collect();
    let view: Box<RulesView> = client.ask(Request::Rules).await?;
    let named: Vec<String> = get("users").map_or_else(own, |it| it.list().collect());
    let mut rows = associations(&view, &named);
    rows.retain(|row| {
        (get("Users").is_none() || !row.user.is_empty())
            && get("accounts")
                .is_none_or(|it| it.list().any(|name| name.eq_ignore_ascii_case(&row.account)))
    });
    let plain = "account%-20,user,rawshares,normshares,rawusage,effectvusage,fairshare";
    Layout::ruled(FIELDS, get("format").map_or(plain, Given::text), &options)?
        .print_all(&options, &rows)
}

#[cfg(test)]
mod tests {
    use anthill_protocol::rules::{Account, Rules};

    use super::*;

    #[test]
    fn hidden_users_have_no_row_and_still_count_in_the_callers_share() {
        let mut rules = Rules::default();
        let lab = Account { users: ["ann".into(), "bob".into()].into(), ..Account::default() };
        rules.accounts = [("lab".into(), lab)].into();
        rules.users.insert("bob".into(), Allowance { shares: Some(3), ..Allowance::default() });
        let mut view =
            RulesView { rules, accounts: [].into(), users: [].into(), restriction: None };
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
