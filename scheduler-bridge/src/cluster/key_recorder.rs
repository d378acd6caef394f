//! Commits the public keys that machines show to this collector. A rotation, which replaces the
//! certificate authority, needs these keys to distinguish a machine from someone who has forged its
//! certificate. The reports also show which machines have moved to the new authority.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_consensus::state::Command;
use anthill_consensus::state::keys::{KeyCommand, new_record};
use anthill_consensus::state::settings_change::SettingsCommand;
use anthill_protocol::config::keys::KeyReport;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::node::is_first_release;
use anthill_protocol::{Name, Role};
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::leaf::LeafCertificate;
use parking_lot::Mutex;

/// Reports are committed in batches, since every node reconnects at once during a rotation.
const BATCH_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct KeyRecorder {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    /// The reports about nodes that are not committed yet, at most one for each.
    pub(crate) pending: Mutex<BTreeMap<Name, KeyReport>>,
}

/// Whether the report changes the settings, or may do so once they have the machine's enrolment.
fn is_news(settings: &Settings, report: &KeyReport) -> bool {
    report.enrolment > settings.revision || new_record(settings, report).is_some()
}

impl KeyRecorder {
    /// Notes the key of a node that has joined or connected. Each collector reports its own.
    pub(crate) fn note(&self, certificate: &LeafCertificate) {
        let settings = self.mesh.settings();
        let report = certificate.report(&settings);
        if !matches!(report.role, Role::Node | Role::Workstation) || !is_news(&settings, &report) {
            return;
        }
        let mut pending = self.pending.lock();
        let supersedes = |earlier: &KeyReport| {
            (report.enrolment, report.rotation) > (earlier.enrolment, earlier.rotation)
        };
        if pending.get(&report.machine).is_none_or(supersedes) {
            pending.insert(report.machine.clone(), report);
        }
    }

    /// Whether every collector can read the log entry, which the first release cannot. Once a key
    /// is recorded, the log has such an entry already.
    fn can_record(&self, settings: &Settings) -> bool {
        let mut versions = settings.collectors.keys().map(|name| self.mesh.version_of(name));
        !settings.keys.collectors.is_empty()
            || versions.all(|version| version.is_some_and(|version| !is_first_release(&version)))
    }

    fn unrecorded(&self, settings: &Settings) -> Vec<KeyReport> {
        let own = LeafCertificate::of_own(&self.endpoint.credentials()).ok();
        let own = own.map(|certificate| certificate.report(settings));
        let mut pending = self.pending.lock();
        pending.retain(|_, report| is_news(settings, report));
        let reports = own.iter().chain(pending.values());
        reports.filter(|report| new_record(settings, report).is_some()).cloned().collect()
    }

    pub(crate) async fn record_keys(&self) -> Infallible {
        loop {
            tokio::time::sleep(BATCH_INTERVAL).await;
            let settings = self.mesh.settings();
            if self.consensus.leader().is_none() || !self.can_record(&settings) {
                continue;
            }
            let reports = self.unrecorded(&settings);
            if reports.is_empty() {
                continue;
            }
            let command = Command::Settings(SettingsCommand::Keys(KeyCommand::Record(reports)));
            if let Err(error) = self.consensus.propose(command, None).await {
                tracing::debug!(%error, "cannot record machines' keys yet");
            }
        }
    }
}
