//! How long a request waits for Raft, and how far behind a copy of the queue may be.

use std::sync::Arc;
use std::time::Duration;

use anthill_collector::Vote;
use anthill_protocol::link::{Authority, Credentials, Endpoint};
use anthill_protocol::request::Refusal;
use anthill_protocol::{Name, Revision};
use tempfile::TempDir;
use tokio::time::{Instant, pause, sleep};

use super::leader::ERRANDS_AT_ONCE;
use crate::{Bridge, Config, SlurmConfig, folder};

/// A cluster's only collector, which leads and serves nobody. Slurm's commands are in its folder.
pub(crate) struct LoneLeader {
    pub(crate) bridge: Arc<Bridge>,
    pub(crate) dir: TempDir,
}

impl LoneLeader {
    pub(crate) async fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let name: Name = "c1".parse().unwrap();
        let authority = Authority::generate(name.clone()).unwrap();
        let reachable_at = ("127.0.0.1:1".parse().unwrap(), String::new());
        folder::found(dir.path(), &authority, &name, reachable_at).unwrap();
        let credentials = Credentials::load(dir.path()).unwrap().unwrap();
        let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
        let config = Config {
            dir: dir.path().into(),
            owner_uid: 0,
            disk_budget_bytes: None,
            url: None,
            pages_port: 0,
            plugins: Vec::new(),
            slurm: SlurmConfig { commands: Some(dir.path().into()), interval: None },
            declared: None,
        };
        let lone = Self { bridge: Bridge::start(config, endpoint).await.unwrap(), dir };
        lone.leading(lone.bridge.decisions.catch_up()).await.unwrap();
        lone
    }

    /// Keeps the mandate and our report up to date, but only while `work` runs.
    pub(crate) async fn leading<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            done = work => done,
            failure = self.bridge.decisions.run() => panic!("{failure}"),
        }
    }

    pub(crate) fn applied(&self) -> Revision {
        self.bridge.decisions.applied().unwrap()
    }

    /// Makes the leader's report say that it has applied more decisions than our copy has.
    fn fall_behind(&self, count: u64) {
        let decisions = &self.bridge.decisions;
        let ours = self.applied();
        let applied = Some(Revision { index: ours.index + count, ..ours });
        decisions
            .mesh
            .amend_report(|report| report.vote = report.vote.map(|vote| Vote { applied, ..vote }));
    }
}

/// The outcome, and the tenths of a second that it took.
pub(crate) async fn timed<T>(work: impl Future<Output = T>) -> (T, u128) {
    let since = Instant::now();
    (work.await, since.elapsed().as_millis() / 100)
}

#[tokio::test]
async fn a_request_waits_10_s_for_a_leader_and_two_and_a_half_without_a_majority() {
    let lone = LoneLeader::start().await;
    let decisions = &lone.bridge.decisions;
    pause();
    decisions.leaders.send_replace(None);
    assert!(matches!(timed(decisions.catch_up()).await, (Err(Refusal::NotNow(_)), 100)));
    decisions.mesh.amend_report(|report| report.vote = None);
    assert!(matches!(timed(decisions.catch_up()).await, (Err(Refusal::NotNow(_)), 25)));
}

#[tokio::test]
async fn a_request_waits_30_s_for_a_leader_whose_disk_is_busy() {
    let lone = LoneLeader::start().await;
    let decisions = &lone.bridge.decisions;
    pause();
    for (seconds, is_answered) in [(29, true), (31, false)] {
        let turns = decisions.errands.acquire_many(ERRANDS_AT_ONCE as u32).await.unwrap();
        let stall = async {
            sleep(Duration::from_secs(seconds)).await;
            drop(turns);
        };
        let (answer, ()) = lone.leading(async { tokio::join!(decisions.catch_up(), stall) }).await;
        assert_eq!(answer.is_ok(), is_answered, "{answer:?}");
    }
}

#[tokio::test]
async fn a_list_waits_two_and_a_half_seconds_for_a_copy_that_is_behind() {
    let lone = LoneLeader::start().await;
    let list = || timed(lone.bridge.decisions.require_complete_copy(lone.bridge.started));
    pause();
    lone.fall_behind(0);
    assert!(matches!(list().await, (Ok(()), 0)));
    lone.fall_behind(1);
    assert!(matches!(list().await, (Err(Refusal::NotNow(_)), 25)));
}

#[tokio::test]
async fn a_copy_is_current_until_it_is_1000_decisions_behind() {
    let lone = LoneLeader::start().await;
    let is_current = |count| {
        lone.fall_behind(count);
        lone.bridge.decisions.is_current()
    };
    assert_eq!([999, 1000].map(is_current), [true, false]);
}
