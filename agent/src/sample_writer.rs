//! Completes each sample with the values of admins' sensors and the node's problems, shows it to
//! the local reactions and the workstation policy, and writes it to the spool.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anthill_plugins::CustomSensors;
use anthill_protocol::RandomId;
use anthill_protocol::node::{Digest, MAX_PROBLEM_BYTES, MAX_PROBLEMS};
use anthill_protocol::telemetry::sample::Encoder;
use tokio::sync::oneshot;

use crate::connection::collector_client::CollectorClient;
use crate::jobs::attempts::Attempts;
use crate::local_reactions::LocalReactions;
use crate::sampler::Round;
use crate::sensors;
use crate::workstation::OwnerPolicy;

/// Starts the writer's thread, which ends once the sampler has stopped and `samples` is empty.
/// The returned channel closes then.
pub(crate) fn start(
    samples: Receiver<Round>,
    client: Arc<CollectorClient>,
    attempts: Arc<Attempts>,
    local_reactions: Arc<LocalReactions>,
    owner_policy: Option<Arc<OwnerPolicy>>,
) -> oneshot::Receiver<()> {
    let (running, ended) = oneshot::channel();
    std::thread::spawn(move || {
        let _running = running;
        let mut encoder = Encoder::new(RandomId::generate());
        let mut custom_sensors = CustomSensors::new(local_reactions.local.clone());
        let mut has_warned = false;
        for Round { mut sample, mut exported, digest } in samples {
            let problems = attempts
                .watchers
                .problem()
                .into_iter()
                .chain(attempts.watchdog.problems())
                .chain(local_reactions.problems())
                .chain(custom_sensors.read(&mut sample))
                .chain(sample.overflow_warning())
                .take(MAX_PROBLEMS)
                .map(|text| text[..text.floor_char_boundary(MAX_PROBLEM_BYTES)].into())
                .collect();
            let dropped = sensors::fit(&mut exported, &sample);
            if dropped > 0 && !std::mem::replace(&mut has_warned, true) {
                tracing::warn!(dropped, "this node has too many of node_exporter's series");
            }
            local_reactions.record_sample(&sample, &exported);
            let spare = owner_policy
                .as_ref()
                .map(|policy| policy.on_sample(&digest, &attempts, client.is_connected()));
            let presences = attempts.reservations.presences();
            let digest = Digest { problems, presences, spare, ..digest };
            client.spool().append(encoder.encode_with(&sample, &exported), digest);
        }
    });
    ended
}
