//! Tests how long a request waits for Raft, and what happens to a copy of the queue that is behind.

use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::config::settings::CollectorEntry;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{Name, Revision, Role};
use anthill_test_support::futures::{alongside, timed};
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::{ConsensusState, Mesh};
use anthill_transport::tls::authority::Authority;
use openraft::BasicNode;
use tempfile::TempDir;
use tokio::time::{Instant, pause, sleep, timeout};

use super::Consensus;
use super::proposal::MAX_CONCURRENT_PROPOSALS;
use crate::state::ReplicatedState;
use crate::state::committed::CommittedState;
use crate::storage::bootstrap;

const PATIENCE: Duration = Duration::from_secs(120);

/// A cluster's only member, which is therefore its leader.
struct LoneMember {
    consensus: Consensus,
    started: Instant,
    _dir: TempDir,
}

impl LoneMember {
    async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let name: Name = "c1".parse().unwrap();
        let mut state = ReplicatedState::default();
        let enrolment = state.settings.revision;
        let address = "127.0.0.1:1".parse().unwrap();
        let entry = CollectorEntry { enrolment, address, url: String::new(), leaving: None };
        state.settings.collectors.insert(name.clone(), entry);
        bootstrap::create_group(dir.path(), &state, &name).unwrap();

        let authority = Authority::generate(name.clone()).unwrap();
        let lifetime = state.settings.policy.certificate_lifetime_seconds;
        let credentials = authority.enrol((Role::Collector, &name, enrolment), lifetime).unwrap();
        let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
        let committed = CommittedState::new(state.settings, None);
        let mesh = Mesh::new(Arc::new(endpoint), committed.settings());
        let consensus = Consensus::open(dir.path(), committed, mesh).await.unwrap();
        let lone = Self { consensus, started: Instant::now(), _dir: dir };
        lone.leading(lone.consensus.catch_up()).await.unwrap();
        lone
    }

    /// Runs `work` while keeping the leader lease up to date.
    async fn leading<T>(&self, work: impl Future<Output = T>) -> T {
        alongside(self.consensus.run(), work).await
    }

    /// Adds a member that never answers, and takes a snapshot of entries that it lacks. Returns the
    /// snapshot's last index.
    async fn snapshot_ahead_of_a_dead_member(&self) -> u64 {
        let raft = &self.consensus.raft;
        let mut index = 0;
        // Each call appends an entry, and the member must lack more than the one that added it.
        for _ in 0..3 {
            let added = raft.add_learner(self.consensus.member ^ 1, BasicNode::new("dead"), false);
            index = added.await.unwrap().log_id.index;
        }
        raft.trigger().snapshot().await.unwrap();
        let mut metrics = raft.metrics();
        let taken = metrics.wait_for(|now| now.snapshot.is_some_and(|id| id.index >= index));
        timeout(PATIENCE, taken).await.unwrap().unwrap();
        index
    }

    /// Damages the snapshot file, so that Raft stops if it reads the file again.
    fn damage_snapshot(&self) {
        std::fs::write(self.consensus.dir.join("raft/snapshot"), "damaged").unwrap();
    }

    /// Makes the leader's report say that it has applied more log entries than our copy has.
    fn fall_behind(&self, count: u64) {
        let consensus = &self.consensus;
        let ours = self.consensus.applied().unwrap();
        let applied = Some(Revision { index: ours.index + count, ..ours });
        consensus.mesh.update_report(|report| {
            report.vote = report.vote.map(|vote| ConsensusState { applied, ..vote })
        });
    }
}

#[tokio::test]
async fn a_request_waits_10_s_for_a_leader_and_two_and_a_half_without_a_majority() {
    let lone = LoneMember::start().await;
    let consensus = &lone.consensus;
    pause();
    consensus.leaders.send_replace(None);
    assert!(matches!(timed(consensus.catch_up()).await, (Err(ApiError::NotNow(_)), 100)));
    consensus.mesh.update_report(|report| report.vote = None);
    assert!(matches!(timed(consensus.catch_up()).await, (Err(ApiError::NotNow(_)), 25)));
}

#[tokio::test]
async fn a_request_waits_30_s_for_a_leader_whose_disk_is_busy() {
    let lone = LoneMember::start().await;
    let consensus = &lone.consensus;
    pause();
    for (seconds, is_answered) in [(29, true), (31, false)] {
        let permits =
            consensus.proposal_permits.acquire_many(MAX_CONCURRENT_PROPOSALS as u32).await.unwrap();
        let stall = async {
            sleep(Duration::from_secs(seconds)).await;
            drop(permits);
        };
        let (answer, ()) = lone.leading(async { tokio::join!(consensus.catch_up(), stall) }).await;
        assert_eq!(answer.is_ok(), is_answered, "{answer:?}");
    }
}

#[tokio::test]
async fn a_list_waits_two_and_a_half_seconds_for_a_copy_that_is_behind() {
    let lone = LoneMember::start().await;
    let list = || timed(lone.consensus.require_complete_copy(lone.started));
    pause();
    lone.fall_behind(0);
    assert!(matches!(list().await, (Ok(()), 0)));
    lone.fall_behind(1);
    assert!(matches!(list().await, (Err(ApiError::NotNow(_)), 25)));
}

#[tokio::test]
async fn a_copy_is_current_until_it_is_1000_entries_behind() {
    let lone = LoneMember::start().await;
    let is_current = |count| {
        lone.fall_behind(count);
        lone.consensus.is_current()
    };
    assert_eq!([999, 1000].map(is_current), [true, false]);
}

#[tokio::test]
async fn the_snapshot_is_read_for_a_member_that_is_behind_the_purge() {
    let lone = LoneMember::start().await;
    let index = lone.snapshot_ahead_of_a_dead_member().await;
    lone.damage_snapshot();
    let raft = &lone.consensus.raft;
    raft.trigger().purge_log(index).await.unwrap();
    let mut metrics = raft.metrics();
    let stopped = metrics.wait_for(|now| now.running_state.is_err());
    timeout(PATIENCE, stopped).await.unwrap().unwrap();
}

#[tokio::test]
async fn the_snapshot_is_not_read_again_while_that_member_stays_dead() {
    let lone = LoneMember::start().await;
    let index = lone.snapshot_ahead_of_a_dead_member().await;
    let raft = &lone.consensus.raft;
    raft.trigger().purge_log(index).await.unwrap();
    let mut metrics = raft.metrics();
    let purged = metrics.wait_for(|now| now.purged.is_some_and(|id| id.index >= index));
    timeout(PATIENCE, purged).await.unwrap().unwrap();
    // A paused clock stands still while a file is read, so the first read ends within this sleep.
    pause();
    sleep(Duration::from_secs(10)).await;
    lone.damage_snapshot();
    sleep(Duration::from_secs(60)).await;
    assert_eq!(raft.metrics().borrow().running_state, Ok(()));
}
