//! The `import slurm-conf` command, which turns a Slurm site's configuration into the queue's rules.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note, or_dash};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::{JobView, NodeView};
use anthill_protocol::config::rules::{DEFAULT, Rules, RulesView};
use anthill_protocol::rpc::request::{AdminRequest, Request};
use anthill_protocol::rpc::validation;
use anthill_protocol::units::format_count;
use anthill_scheduler::Scheduler;
use anthill_slurm::config::{Difference, Effect, SlurmConfig, Target, Translation};
use anyhow::{Context, Result};
use nix::unistd::{Gid, Group, User};
use serde_json::{Value, json};

use super::admin::send_admin_request;
use super::rule_diff::{self, PlannedChange};

/// The limit on all the files together, including those that `slurm.conf` includes.
const MAX_INPUT_BYTES: u64 = 64 << 20;

/// Reads a file as text, and takes its size from `remaining_bytes`.
fn read_file(path: &Path, remaining_bytes: &mut u64) -> io::Result<String> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    let size = input.take(*remaining_bytes + 1).read_to_end(&mut bytes)?;
    let left = remaining_bytes.checked_sub(size as u64);
    *remaining_bytes =
        left.ok_or_else(|| io::Error::other("the files have over 64 MiB together"))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns a function that lists a group's members. A group does not list the users whose primary
/// group it is, so those are looked for among `users`.
fn group_lookup(users: BTreeSet<String>) -> impl Fn(&str) -> Option<BTreeSet<String>> {
    let primary_groups = std::cell::LazyCell::new(move || {
        let found = users.iter().filter_map(|name| User::from_name(name).ok().flatten());
        found.map(|user| (user.name, user.gid)).collect::<Vec<(String, Gid)>>()
    });
    move |name| {
        let group = Group::from_name(name).ok().flatten()?;
        let primary = primary_groups.iter().filter(|(_, gid)| *gid == group.gid);
        Some(primary.map(|(user, _)| user).chain(&group.mem).cloned().collect())
    }
}

/// Whether the cluster or this machine knows the user. If the lookup fails, the collector decides.
fn is_user(view: &RulesView, name: &str) -> bool {
    view.users.contains_key(name)
        || view.rules.accounts.values().any(|account| account.manager_uids.contains_key(name))
        || !matches!(User::from_name(name), Ok(None))
}

async fn translate(client: &Client, config: SlurmConfig, view: &RulesView) -> Result<Translation> {
    let nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    let nodes = nodes.into_iter().map(|node| node.name).collect();
    let filter = JobFilter { partition: Some(DEFAULT.into()), ..JobFilter::default() };
    let jobs: Vec<JobView> = client.request(Request::Jobs(filter)).await?;
    let group_members = group_lookup(config.users());
    let has_jobs_in_default = !jobs.is_empty();
    Ok(config.translate(&Target {
        rules: &view.rules,
        nodes: &nodes,
        has_jobs_in_default,
        group_members: &group_members,
        is_user: &|name: &str| is_user(view, name),
    })?)
}

/// Tries every change on a copy of the rules, so that even a preview names a bad one.
fn check(rules: &Rules, changes: &[PlannedChange]) -> Result<()> {
    let mut trial = Scheduler::with_rules(rules.clone());
    for change in changes {
        let context =
            || format!("nothing was changed, because the {} would be refused", change.subject());
        validation::rule_change(&change.request).with_context(context)?;
        trial.change_rules(change.request.clone()).with_context(context)?;
    }
    Ok(())
}

/// Cuts a long setting, which would widen every row of the table.
fn shortened(setting: &str) -> String {
    if setting.chars().count() > 50 { format!("{setting:.49}…") } else { setting.into() }
}

/// The table's rows. Differences that have the same key and explanation share a row, since a dump
/// can repeat one for thousands of users.
fn difference_rows(differences: &[Difference]) -> Vec<Vec<String>> {
    const MAX_SEPARATE_ROWS: usize = 10;
    let mut groups = BTreeMap::<_, Vec<&Difference>>::new();
    for one in differences {
        let key = one.setting.as_deref().and_then(|setting| setting.split('=').next());
        groups.entry((one.effect, one.why, key)).or_default().push(one);
    }
    let mut rows = Vec::new();
    for ((effect, why, key), group) in groups {
        let row = |subject: String, setting: Option<&str>| {
            vec![effect.to_string(), subject, or_dash(setting.map(shortened)), why.into()]
        };
        let separate = group.iter().take(MAX_SEPARATE_ROWS);
        rows.extend(separate.map(|one| row(one.subject.clone(), one.setting.as_deref())));
        if group.len() > MAX_SEPARATE_ROWS {
            rows.push(row(format!("{} more; see --json", group.len() - MAX_SEPARATE_ROWS), key));
        }
    }
    rows
}

fn print_plan(changes: &[PlannedChange], translation: &Translation, format: Format) -> Result<()> {
    let Translation { differences, ignored, .. } = translation;
    let difference_values = differences.iter().map(|Difference { effect, subject, setting, place, why }| {
        json!({"effect": effect.to_string(), "subject": subject, "setting": setting, "place": place, "detail": why})
    });
    match format {
        Format::Json => output::json(&json!({
            "changes": changes,
            "differences": Value::from_iter(difference_values),
            "ignored": ignored,
        })),
        Format::Csv => {
            let changes = changes.iter().map(|change| {
                json!({"effect": change.action, "subject": change.subject(), "detail": change.summary})
            });
            output::csv("effect subject setting place detail", changes.chain(difference_values))
        }
        Format::Table => {
            if !changes.is_empty() {
                let rows = changes
                    .iter()
                    .map(|one| vec![one.action.into(), one.subject(), one.summary.clone()]);
                output::table("ACTION WHAT SETTINGS", rows)?;
                writeln!(io::stdout())?;
            }
            if !differences.is_empty() {
                output::table("EFFECT WHERE SLURM ANTHILL", difference_rows(differences))?;
            }
            if !ignored.is_empty() {
                note(format_args!("Not needed: {}", output::list(ignored).replace(',', ", ")));
            }
            Ok(())
        }
    }
}

/// Shows what the files would change, and with `applies` changes it.
pub(super) async fn import(
    client: &Client,
    files: &[PathBuf],
    applies: bool,
    format: Format,
) -> Result<()> {
    let mut config = SlurmConfig::default();
    let mut remaining_bytes = MAX_INPUT_BYTES;
    for path in files {
        config.add_file(path, &mut |path: &Path| read_file(path, &mut remaining_bytes))?;
    }
    let view: Box<RulesView> = client.request(Request::Rules).await?;
    let translation = translate(client, config, &view).await?;
    let changes = rule_diff::changes(&view.rules, &translation.rules);
    let checked = check(&view.rules, &changes);
    // A preview is useful even if one of its changes would be refused.
    if checked.is_ok() || !applies {
        // A reader such as `head` must not keep the changes from being made.
        output::ignore_closed_stdout(print_plan(&changes, &translation, format))?;
    }
    checked?;
    let looser = translation.differences.iter().filter(|one| one.effect == Effect::Looser).count();
    if looser > 0 {
        let count = format_count(looser as u64, "way");
        note(format_args!("anthill: warning: these rules are looser than Slurm's in {count}"));
    }
    let count = format_count(changes.len() as u64, "change");
    if changes.is_empty() {
        note("The rules need no change.");
    } else if applies {
        let requests = changes.into_iter().map(|change| change.request).collect();
        send_admin_request(client, AdminRequest::Rules(requests))
            .await
            .context("the changes are made all at once or not at all")?;
        note(format_args!("Made {count}."));
    } else {
        note(format_args!("Nothing was changed. Add --apply to make {count}."));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_imported_files_share_one_limit_on_their_size() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("slurm.conf");
        std::fs::write(&path, "12345").unwrap();
        for (mut remaining_bytes, fits) in [(10, true), (9, false)] {
            assert_eq!(read_file(&path, &mut remaining_bytes).unwrap(), "12345");
            assert_eq!(read_file(&path, &mut remaining_bytes).is_ok(), fits);
        }
    }

    #[test]
    fn over_ten_alike_differences_are_counted_in_one_row() {
        for (count, last) in [(10, "user 9"), (11, "1 more; see --json")] {
            let difference = |number| Difference {
                effect: Effect::Looser,
                subject: format!("user {number}"),
                setting: Some(format!("GrpWall={number}")),
                place: None,
                why: "",
            };
            let rows = difference_rows(&Vec::from_iter((0..count).map(difference)));
            assert_eq!((rows.len(), rows[count - 1][1].as_str()), (count, last));
        }
    }
}
