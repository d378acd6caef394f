//! Handles the requests that replace the cluster's keys, and shows how far that has got.

use anthill_consensus::state::Command;
use anthill_consensus::state::keys::{KeyCommand, has_moved, running_jobs};
use anthill_consensus::state::settings_change::SettingsCommand;
use anthill_protocol::api::keys::{KeyAction, KeyState, KeysView, MachineKeyView};
use anthill_protocol::api::view::MachineState;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, RandomId, Role};

use super::Api;
use crate::auth::caller::Caller;

/// What the status says of one machine.
struct Machine {
    role: Role,
    name: Name,
    is_up: bool,
    version: Option<String>,
}

fn key_state(settings: &Settings, role: Role, name: &Name) -> KeyState {
    let is_recorded = settings.recorded_key(role, name).is_some();
    match &settings.keys.rotation {
        None if is_recorded => KeyState::Current,
        None => KeyState::Unrecorded,
        Some(_) if has_moved(settings, role, name) && is_recorded => KeyState::Current,
        Some(_) if has_moved(settings, role, name) => KeyState::Unrecorded,
        Some(rotation) if is_recorded && !rotation.is_finished => KeyState::Waiting,
        Some(_) => KeyState::LockedOut,
    }
}

/// Checks that the machine can take part in a rotation.
fn check_ready(machine: &Machine) -> Result<(), ApiError> {
    let Machine { role, name, is_up, version } = machine;
    let why = if version.as_deref().is_some_and(is_first_release) {
        "runs a release that cannot change its keys; upgrade it or revoke it first"
    } else if *role == Role::Collector && !is_up {
        // A collector that missed the rotation would trust forged peers when it came back.
        "is unreachable; start it or revoke it first"
    } else {
        return Ok(());
    };
    Err(ApiError::Invalid(format!("the {role} {name} {why}")))
}

/// Checks that a rotation which began now would lock out no running machine.
fn check_all_ready(settings: &Settings, machines: &[Machine]) -> Result<(), ApiError> {
    machines.iter().try_for_each(check_ready)?;
    // A sole collector has no peer to show its key to. It may also be unable to record the key, if
    // it was restored from a backup that lacks the latest authority.
    let has_peers = machines.iter().filter(|one| one.role == Role::Collector).count() > 1;
    let is_unrecorded = |one: &&Machine| {
        one.is_up
            && (has_peers || one.role != Role::Collector)
            && key_state(settings, one.role, &one.name) == KeyState::Unrecorded
    };
    match machines.iter().find(is_unrecorded) {
        None => Ok(()),
        Some(Machine { role, name, .. }) => Err(ApiError::Invalid(format!(
            "the key of the {role} {name} is not recorded yet; try again in a few seconds"
        ))),
    }
}

impl Api {
    fn machines(&self, settings: &Settings) -> Vec<Machine> {
        let status = self.status();
        let collectors = status.collectors.into_iter().map(|one| Machine {
            role: Role::Collector,
            name: one.name,
            is_up: one.state == MachineState::Up,
            version: one.version,
        });
        let nodes = status.nodes.into_iter().filter_map(|one| {
            let role = settings.nodes.get(&one.name)?.role;
            // A drained node's state does not say whether its agent is connected.
            let is_up = one.collector.is_some();
            Some(Machine { role, name: one.name, is_up, version: one.version })
        });
        collectors.chain(nodes).collect()
    }

    fn require_enrolled_cluster(&self) -> Result<(), ApiError> {
        if !self.is_local_cluster {
            return Ok(());
        }
        let why = "a local cluster's keys cannot be replaced; delete its directory to start afresh";
        Err(ApiError::Invalid(why.into()))
    }

    pub(super) fn keys_view(&self) -> Result<KeysView, ApiError> {
        self.require_enrolled_cluster()?;
        let settings = self.mesh.settings();
        let rotation = settings.keys.rotation.as_ref();
        let replaced_at = rotation.map(|rotation| rotation.began_at);
        let view = |Machine { role, name, is_up, .. }| {
            let state = key_state(&settings, role, &name);
            MachineKeyView { name, role, is_up, state }
        };
        let machines = self.machines(&settings).into_iter().map(view).collect();
        let older_jobs = running_jobs(&self.consensus.scheduler())
            .filter(|job| job.started_at.is_some() && job.started_at <= replaced_at)
            .map(|job| job.id)
            .collect();
        let is_in_progress = rotation.is_some_and(|rotation| !rotation.is_finished);
        Ok(KeysView { replaced_at, is_in_progress, machines, older_jobs })
    }

    pub(super) async fn change_keys(
        &self,
        caller: &Caller,
        id: RandomId,
        what: KeyAction,
    ) -> Result<KeysView, ApiError> {
        self.require_enrolled_cluster()?;
        self.consensus.catch_up().await?;
        let description = match what {
            KeyAction::Replace => "replaced the cluster's keys",
            KeyAction::Finish => "locked out the nodes that lack the new keys",
        };
        let action = caller.admin_action(id, description.into());
        let is_retry = self.consensus.state().previous_result(&action).is_some();
        let settings = self.mesh.settings();
        match what {
            _ if is_retry => {}
            KeyAction::Replace => {
                check_all_ready(&settings, &self.machines(&settings))?;
                self.rotator.begin(action).await?;
            }
            // Refuse this before it is proposed, since a collector of the first release could not
            // read the entry.
            KeyAction::Finish if settings.keys.rotation.is_none() => {
                return Err(ApiError::Invalid("the keys are not being replaced".into()));
            }
            KeyAction::Finish => {
                let command = Command::Settings(SettingsCommand::Keys(KeyCommand::Finish));
                self.consensus.propose(command, Some(action)).await?;
            }
        }
        self.keys_view()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_waits_for_upgrades_collectors_and_the_keys_of_running_machines() {
        let refusal = |role, is_up, version: &str| {
            let version = Some(version.into());
            let machine = Machine { role, name: "m".parse().unwrap(), is_up, version };
            let checked = check_all_ready(&Settings::default(), &[machine]);
            checked.err().map(|error| error.to_string()).unwrap_or_default()
        };
        assert!(refusal(Role::Collector, true, "0.1.0").contains("upgrade it"));
        assert!(refusal(Role::Node, false, "0.1.0").contains("upgrade it"));
        assert!(refusal(Role::Collector, false, "0.2.0").contains("is unreachable"));
        assert!(refusal(Role::Node, true, "0.2.0").contains("not recorded yet"));
        assert_eq!(refusal(Role::Node, false, "0.2.0"), "");
    }

    #[test]
    fn only_a_sole_collector_needs_no_recorded_key() {
        let collectors = ["c1", "c2"].map(|name| Machine {
            role: Role::Collector,
            name: name.parse().unwrap(),
            is_up: true,
            version: Some("0.2.0".into()),
        });
        assert!(check_all_ready(&Settings::default(), &collectors[..1]).is_ok());
        assert!(check_all_ready(&Settings::default(), &collectors).is_err());
    }
}
