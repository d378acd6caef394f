//! The `keys` command, which replaces the cluster's keys and shows which machines have the new ones.

use std::time::{Duration, Instant};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note};
use anthill_client::terminal::progress;
use anthill_protocol::api::keys::{KeyAction, KeyState, KeysView, MachineKeyView};
use anthill_protocol::ids::hosts;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::format_count;
use anthill_protocol::{Name, RandomId, Role};
use anyhow::{Result, bail};
use serde_json::json;

use crate::cli::admin::KeysCommand;

/// How long `replace` waits for the running machines. They go on moving after it has returned.
const MOVE_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) async fn run(
    client: &Client,
    command: Option<KeysCommand>,
    format: Format,
) -> Result<()> {
    let change = |action| Request::ChangeKeys { id: RandomId::generate(), action };
    let view: KeysView = match command {
        None => client.request(Request::Keys).await?,
        Some(KeysCommand::Finish) => client.request(change(KeyAction::Finish)).await?,
        Some(KeysCommand::Replace { yes: false }) => {
            let view: KeysView = client.request(Request::Keys).await?;
            bail!(consequences(&view))
        }
        Some(KeysCommand::Replace { yes: true }) => {
            let begun = client.request(change(KeyAction::Replace)).await?;
            let view = await_moves(client, begun).await;
            note(
                "Take a new backup. Then make new tokens and diskless credentials, and give \
                 browsers and scripts the certificate that `anthill ca` now prints.",
            );
            view
        }
    };
    show(&view, format)
}

fn names(view: &KeysView, is_wanted: impl Fn(&MachineKeyView) -> bool) -> Vec<Name> {
    view.machines.iter().filter(|one| is_wanted(one)).map(|one| one.name.clone()).collect()
}

/// Says what replacing the keys would do, for an admin who has not confirmed it yet.
fn consequences(view: &KeysView) -> String {
    let collectors = hosts::fold(&names(view, |one| one.role == Role::Collector));
    let mut text = format!(
        "this ends every token, sign-in, calendar feed, invitation and diskless credential, and \
         gives the new keys to {collectors}; first revoke any machine that a thief has had, and \
         then run it with --yes"
    );
    let unrecorded = names(view, |one| one.state == KeyState::Unrecorded && !one.is_up);
    if !unrecorded.is_empty() {
        text += &format!(
            ". Also start {} first: a machine whose key is not recorded is locked out",
            hosts::fold(&unrecorded)
        );
    }
    text
}

/// Waits until every running machine has moved, and returns the latest view.
async fn await_moves(client: &Client, mut view: KeysView) -> KeysView {
    let _spinner = progress::spinner("Moving the machines to the new keys");
    let since = Instant::now();
    // A collector looks unreachable for a moment while its links are made again.
    let is_moving = |one: &MachineKeyView| {
        one.state == KeyState::Waiting && (one.is_up || one.role == Role::Collector)
    };
    while view.machines.iter().any(is_moving) && since.elapsed() < MOVE_TIMEOUT {
        tokio::time::sleep(POLL_INTERVAL).await;
        view = client.request(Request::Keys).await.unwrap_or(view);
    }
    view
}

/// One sentence for the state of the keys, and one for each thing that an admin must attend to.
fn summary(view: &KeysView) -> Vec<String> {
    let Some(at) = view.replaced_at else {
        return vec!["The cluster's keys have never been replaced.".into()];
    };
    let mut lines = vec![format!("The cluster's keys were replaced at {}.", local_time(at))];
    let waiting = names(view, |one| one.state == KeyState::Waiting);
    if !waiting.is_empty() {
        lines.push(format!(
            "Not moved yet: {}. Each moves when it next connects, unless you run `anthill keys \
             finish` first.",
            hosts::fold(&waiting)
        ));
    }
    let locked_out = names(view, |one| one.state == KeyState::LockedOut);
    if !locked_out.is_empty() {
        lines.push(format!(
            "Locked out: {}. Enrol each again with `anthill invite NAME --replace`.",
            hosts::fold(&locked_out)
        ));
    }
    if !view.older_jobs.is_empty() {
        lines.push(format!(
            "The old keys may still open a shell in {} from before then; `anthill keys --json` \
             lists them.",
            format_count(view.older_jobs.len() as u64, "running job")
        ));
    }
    lines
}

fn show(view: &KeysView, format: Format) -> Result<()> {
    match format {
        Format::Json => return output::json(view),
        Format::Table => output::single(format, "summary", summary(view).join("\n") + "\n")?,
        Format::Csv => {}
    }
    let rows = view.machines.iter().map(|one| {
        let keys = match one.state {
            KeyState::Unrecorded => "not recorded",
            KeyState::Current => "current",
            KeyState::Waiting => "waiting",
            KeyState::LockedOut => "locked out",
        };
        let state = if one.is_up { "up" } else { "unreachable" };
        (json!(one), vec![one.name.to_string(), one.role.to_string(), state.into(), keys.into()])
    });
    output::rows(format, "name role is_up state", "MACHINE ROLE STATE KEYS", rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_request_to_confirm_names_the_nodes_that_would_be_locked_out() {
        let warns = |state, is_up| {
            let name = "n7".parse().unwrap();
            let machines = vec![MachineKeyView { name, role: Role::Node, is_up, state }];
            let view =
                KeysView { replaced_at: None, is_in_progress: false, machines, older_jobs: vec![] };
            consequences(&view).contains("start n7 first")
        };
        assert!(warns(KeyState::Unrecorded, false));
        assert!(!warns(KeyState::Unrecorded, true) && !warns(KeyState::Current, false));
    }
}
