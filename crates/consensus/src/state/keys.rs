//! Records the machines' public keys, and moves a rotation of the cluster's keys from its start to
//! its end. The new private key never enters the log.

use anthill_protocol::config::keys::{KeyReport, RecordedKey, Rotation};
use anthill_protocol::config::settings::Settings;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, Revision, Role};
use anthill_scheduler::{EventStamp, Scheduler};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum KeyCommand {
    Record(Vec<KeyReport>),
    /// Makes this certificate the cluster's authority, and voids every invitation and token.
    Begin {
        authority: Bytes,
        /// The latest rotation that the proposer knew. If a later rotation has begun since, its
        /// authority has not endorsed this one, so the machines that had moved to it could not move
        /// again.
        after: Option<Revision>,
    },
    /// Locks out the nodes that have not moved.
    Finish,
}

/// Returns what the report would make the machine's recorded key, if that is a change.
pub fn new_record(settings: &Settings, report: &KeyReport) -> Option<RecordedKey> {
    let KeyReport { role, machine, enrolment, fingerprint, rotation } = report.clone();
    // Once the keys have been replaced, only a certificate from the new authority proves anything.
    if settings.enrolment_of(role, &machine) != Some(enrolment)
        || rotation != settings.keys.rotation_revision()
    {
        return None;
    }
    let record = RecordedKey { enrolment, fingerprint, has_moved: rotation.is_some() };
    // A node keeps its key for as long as it is enrolled, so a second key is a forger's. A collector
    // reports only its own key, and makes a new one if its credentials are damaged.
    let may_change = record.has_moved || role == Role::Collector;
    let old = settings.recorded_key(role, &machine);
    old.is_none_or(|old| may_change && *old != record).then_some(record)
}

/// Whether the machine has a certificate from the latest rotation's authority.
pub fn has_moved(settings: &Settings, role: Role, machine: &Name) -> bool {
    settings.enrolment_of(role, machine) > settings.keys.rotation_revision()
        || settings.recorded_key(role, machine).is_some_and(|key| key.has_moved)
}

/// The jobs that have a supervisor, and so may have step daemons.
pub fn running_jobs(scheduler: &Scheduler) -> impl Iterator<Item = &JobRecord> {
    let records = scheduler.jobs().values().map(|job| &job.record);
    records.filter(|job| {
        job.state != JobState::Pending
            && !job.state.is_finished()
            && job.array.is_none()
            && !job.is_external()
    })
}

pub(super) fn apply(
    settings: &mut Settings,
    stamp: EventStamp,
    command: KeyCommand,
) -> Result<(), ApiError> {
    match command {
        KeyCommand::Record(reports) => record(settings, reports),
        KeyCommand::Begin { authority, after } => begin(settings, stamp, authority, after)?,
        KeyCommand::Finish => {
            if settings.keys.rotation.is_none() {
                return Err(ApiError::Invalid("the keys are not being replaced".into()));
            }
            let lacks_keys = |name: &&Name| !has_moved(settings, Role::Collector, name);
            if let Some(name) = settings.collectors.keys().find(lacks_keys) {
                return Err(ApiError::Invalid(format!(
                    "the collector {name} does not have the new keys yet; start it or revoke it"
                )));
            }
            finish(settings);
        }
    }
    Ok(())
}

fn record(settings: &mut Settings, reports: Vec<KeyReport>) {
    for report in reports {
        let Some(record) = new_record(settings, &report) else { continue };
        let keys = &mut settings.keys;
        let is_collector = report.role == Role::Collector;
        let records = if is_collector { &mut keys.collectors } else { &mut keys.nodes };
        records.insert(report.machine, record);
    }
    settings.keys.collectors.retain(|name, _| settings.collectors.contains_key(name));
    settings.keys.nodes.retain(|name, _| settings.nodes.contains_key(name));
}

fn begin(
    settings: &mut Settings,
    stamp: EventStamp,
    authority: Bytes,
    after: Option<Revision>,
) -> Result<(), ApiError> {
    if after != settings.keys.rotation_revision() {
        let why = "another command has just begun to replace the keys; see `anthill keys`";
        return Err(ApiError::Invalid(why.into()));
    }
    // A collector that is leaving is still a member, and would be sent the new keys.
    if let Some((name, _)) = settings.collectors.iter().find(|(_, one)| one.leaving.is_some()) {
        return Err(ApiError::Invalid(format!(
            "the collector {name} is still leaving; wait until `anthill status` no longer lists it"
        )));
    }
    let keys = &mut settings.keys;
    for key in keys.collectors.values_mut().chain(keys.nodes.values_mut()) {
        key.has_moved = false;
    }
    let EventStamp { revision, at } = stamp;
    keys.rotation = Some(Rotation { revision, began_at: at, authority, is_finished: false });
    settings.invitations.clear();
    // The new key alone makes the tokens invalid, but step daemons know only of revocations.
    super::settings_change::revoke_all_tokens(settings, stamp);
    Ok(())
}

/// Makes the rotation begin after every running job, even if the leader's clock has gone back.
/// Collectors tell by that time which jobs' step daemons know only an earlier authority.
pub(super) fn postdate_running_jobs(scheduler: &Scheduler, settings: &mut Settings) {
    if let Some(rotation) = &mut settings.keys.rotation {
        let starts = running_jobs(scheduler).filter_map(|job| job.started_at);
        rotation.began_at = starts.fold(rotation.began_at, Ord::max);
    }
}

fn finish(settings: &mut Settings) {
    // Forget the keys of the nodes that are locked out, or the next rotation would let them in.
    settings.keys.nodes.retain(|_, key| key.has_moved);
    if let Some(rotation) = &mut settings.keys.rotation {
        rotation.is_finished = true;
    }
}

/// Ends a rotation once its last machine has moved, or has been revoked or enrolled again.
pub(super) fn finish_if_all_have_moved(settings: &mut Settings) {
    if settings.keys.rotation.as_ref().is_some_and(|rotation| !rotation.is_finished)
        && settings.machines().all(|(role, name)| has_moved(settings, role, name))
    {
        finish(settings);
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::{
        CollectorEntry, Departure, NodeEntry, SettingsChange,
    };
    use jiff::Timestamp;

    use super::super::settings_change::{self, SettingsCommand};
    use super::*;

    /// Settings with the collectors `c1` and `c2` and the node `n1`, whose keys are recorded.
    fn cluster() -> Settings {
        let mut settings = Settings::default();
        let enrolment = Revision::default();
        for name in ["c1", "c2"] {
            let address = format!("{name}:1").parse().unwrap();
            let entry = CollectorEntry { enrolment, address, url: String::new(), leaving: None };
            settings.collectors.insert(name.parse().unwrap(), entry);
        }
        let node = NodeEntry { enrolment, role: Role::Node, is_trusted: false };
        settings.nodes.insert("n1".parse().unwrap(), node);
        for name in ["c1", "c2", "n1"] {
            show_key(&mut settings, name, "genuine", None);
        }
        settings
    }

    fn commit(settings: &mut Settings, command: SettingsCommand) -> Result<Revision, String> {
        let revision = Revision { epoch: 0, index: settings.revision.index + 1 };
        let stamp = EventStamp { revision, at: Timestamp::UNIX_EPOCH };
        settings_change::apply(settings, stamp, command).map_err(|error| error.to_string())?;
        settings.revision = revision;
        Ok(revision)
    }

    fn rotate(settings: &mut Settings, after: Option<Revision>) -> Result<Revision, String> {
        commit(settings, SettingsCommand::Keys(KeyCommand::Begin { authority: "ca".into(), after }))
    }

    fn show_key(settings: &mut Settings, name: &str, key: &'static str, under: Option<Revision>) {
        let report = KeyReport {
            role: if name.starts_with('c') { Role::Collector } else { Role::Node },
            machine: name.parse().unwrap(),
            enrolment: Revision::default(),
            fingerprint: key.into(),
            rotation: under,
        };
        commit(settings, SettingsCommand::Keys(KeyCommand::Record(vec![report]))).unwrap();
    }

    fn node_key(settings: &Settings) -> Option<Bytes> {
        Some(settings.recorded_key(Role::Node, &"n1".parse().unwrap())?.fingerprint.clone())
    }

    fn is_finished(settings: &Settings) -> bool {
        settings.keys.rotation.as_ref().unwrap().is_finished
    }

    #[test]
    fn an_old_certificate_cannot_change_a_nodes_key_or_record_one_during_a_rotation() {
        let mut settings = cluster();
        show_key(&mut settings, "n1", "forged", None);
        assert_eq!(node_key(&settings).unwrap(), "genuine");
        settings.keys.nodes.clear();
        rotate(&mut settings, None).unwrap();
        let before = settings.keys.clone();
        show_key(&mut settings, "n1", "forged", None);
        show_key(&mut settings, "c1", "forged", None);
        assert_eq!(settings.keys, before);
    }

    #[test]
    fn a_rotation_voids_invitations_and_tokens_and_ends_when_the_last_machine_has_moved() {
        let mut settings = cluster();
        let invite = SettingsChange::Invite {
            name: "rack".parse().unwrap(),
            role: None,
            hosts: Some(["n2".parse().unwrap()].into()),
            replaces: false,
            lifetime_seconds: None,
            created_with: None,
        };
        commit(&mut settings, SettingsCommand::Change(invite)).unwrap();
        let first = rotate(&mut settings, None).ok();
        assert!(settings.invitations.is_empty() && settings.token_generation > 0);
        show_key(&mut settings, "n1", "genuine", first);
        // A move to the first authority does not count toward the second, even if it arrives late.
        let second = rotate(&mut settings, first).ok();
        show_key(&mut settings, "n1", "genuine", first);
        for name in ["c1", "c2", "n1"] {
            assert!(!is_finished(&settings), "{name}");
            show_key(&mut settings, name, "genuine", second);
        }
        assert!(is_finished(&settings));
    }

    #[test]
    fn a_rotation_is_refused_beside_a_leaving_collector_or_another_rotation() {
        let mut settings = cluster();
        let c2: Name = "c2".parse().unwrap();
        let revoke = SettingsChange::RevokeCollector(c2.clone(), Departure::HandingOver);
        commit(&mut settings, SettingsCommand::Change(revoke)).unwrap();
        let before = settings.clone();
        assert!(rotate(&mut settings, None).unwrap_err().contains("c2 is still leaving"));
        assert_eq!(settings, before);
        commit(&mut settings, SettingsCommand::Left(c2)).unwrap();
        rotate(&mut settings, None).unwrap();
        assert!(rotate(&mut settings, None).unwrap_err().contains("another command"));
    }

    #[test]
    fn finishing_early_waits_for_collectors_and_locks_out_nodes_for_good() {
        let mut settings = cluster();
        let finish = |settings: &mut _| commit(settings, SettingsCommand::Keys(KeyCommand::Finish));
        assert!(finish(&mut settings).unwrap_err().contains("not being replaced"));
        let rotation = rotate(&mut settings, None).ok();
        show_key(&mut settings, "c1", "genuine", rotation);
        assert!(finish(&mut settings).unwrap_err().contains("the collector c2"));
        show_key(&mut settings, "c2", "genuine", rotation);

        let mut revoked = settings.clone();
        let revoke = SettingsChange::RevokeNode("n1".parse().unwrap());
        commit(&mut revoked, SettingsCommand::Change(revoke)).unwrap();
        assert!(is_finished(&revoked) && !is_finished(&settings));
        finish(&mut settings).unwrap();
        assert!(is_finished(&settings));
        rotate(&mut settings, rotation).unwrap();
        assert_eq!(node_key(&settings), None);
    }
}
