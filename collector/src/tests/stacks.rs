//! Tests of storing, merging and reporting on jobs' stack profiles.

use std::sync::atomic::{AtomicU32, Ordering};

use anthill_protocol::api::stacks::{STACKS_EXPIRED, StackReport, StackSelection};
use anthill_protocol::job::Outcome;
use anthill_protocol::job::stacks::{
    Activity, CodeKind, Frame, FrameKind, NodeSnapshot, SnapshotTrigger, ThreadStack,
};
use anthill_stacks::{Recorder, Sample, ThreadKey};
use bytes::Bytes;

use super::profiles::{input, job_lasting};
use super::*;
use crate::records::stack_profiles::{PIECE_BYTES, StackArchive};
use crate::storage::log::LogPosition;

const DAY_MS: i64 = 86_400_000;

fn node_of(rank: u32) -> Name {
    format!("node-{}", rank + 1).parse().unwrap()
}

fn frame(name: &str, kind: FrameKind) -> Frame {
    Frame { name: name.into(), module: None, file: None, line: None, kind, code: CodeKind::Program }
}

/// The profile of a node whose one rank spent `seconds` in each of the functions.
fn encoded(rank: u32, functions: &[String], seconds: f64, snapshots: &[NodeSnapshot]) -> Bytes {
    let mut recorder = Recorder::new(node_of(rank), at(0.0).unwrap(), 2);
    let command = String::from("app");
    let root = recorder.frame(frame(&command, FrameKind::Command));
    let name = command.clone();
    let thread =
        recorder.thread(ThreadKey { rank: Some(rank), step: None, command, thread: 0, name });
    for function in functions {
        let stack = &[root, recorder.frame(frame(function, FrameKind::Native))];
        let activity = Activity::Computing;
        recorder.add(Sample { thread, stack, activity, is_on_cpu: true, file: None, seconds });
    }
    recorder.end_interval(at(seconds * functions.len() as f64).unwrap(), false);
    recorder.encode(snapshots, &[]).into()
}

fn solving(rank: u32, seconds: f64) -> Bytes {
    encoded(rank, &["solve".into()], seconds, &[])
}

fn snapshot(rank: u32, trigger: SnapshotTrigger, functions: usize) -> NodeSnapshot {
    let thread = |number: usize| ThreadStack {
        rank: Some(rank + number as u32),
        command: "app".into(),
        thread: 0,
        activity: Activity::Mpi,
        frames: vec![frame(&format!("wait_{number}"), FrameKind::Native)],
        waited_seconds: 1.0,
    };
    let at = at(1.0).unwrap();
    let threads = (0..functions).map(thread).collect();
    NodeSnapshot { node: node_of(rank), trigger, at, progressed_at: at, threads }
}

fn running(nodes: usize) -> JobRecord {
    JobRecord { state: JobState::Running, ended_at: None, ..job_lasting(100.0, nodes) }
}

/// A job that has ended, given whether each node sent its final profile or was lost.
fn ended(finals: &[bool]) -> JobRecord {
    let mut job = job_lasting(100.0, finals.len());
    job.revision.index += 1;
    for (share, &has_stack_profile) in job.shares.iter_mut().zip(finals) {
        let state = if has_stack_profile { JobState::Completed } else { JobState::NodeFail };
        let outcome = Outcome::unmeasured(state, "", at(100.0).unwrap());
        share.outcome = Some(Outcome { has_stack_profile, ..outcome }.into());
    }
    job
}

impl LoneCollector {
    fn checkpoint(&self, job: &JobRecord, rank: u32, profile: Bytes) {
        let node = node_of(rank);
        let stored = self.history.records.store_checkpoint(&node, job.attempt_id(), profile);
        assert!(self.runtime.block_on(stored));
    }

    fn final_stacks(&self, job: &JobRecord, rank: u32, profile: Bytes) {
        let is_only_node = job.shares.len() == 1;
        let finals = vec![FinalStacks { attempt: job.attempt_id(), profile, is_only_node }];
        assert!(
            self.runtime.block_on(self.history.records.store_final_stacks(&node_of(rank), finals))
        );
    }

    fn archive(&self) {
        self.runtime.block_on(self.history.profiles.stacks.archive_ended()).unwrap();
    }

    fn input_with_stacks(&self, job: &JobRecord) -> ProfileInput {
        let stacks = self.runtime.block_on(self.history.profiles.stacks.stored(job)).unwrap();
        ProfileInput { stacks, ..input(job) }
    }

    fn report_on(&self, job: &JobRecord, rank: Option<u32>) -> Result<StackReport, StackError> {
        let selection = StackSelection { rank, ..StackSelection::default() };
        let input = self.input_with_stacks(job);
        self.runtime.block_on(self.history.profiles.stack_report(input, selection))
    }

    /// The whole seconds of CPU time in the job's stacks, and the report's notes.
    fn stacks_of(&self, job: &JobRecord) -> (f64, String) {
        let report = self.report_on(job, None).unwrap();
        (report.cpu_seconds.round(), report.notes.join(" "))
    }
}

#[test]
fn checkpoints_replace_each_other_and_become_one_archive_that_keeps_a_lost_nodes_last() {
    let collector = LoneCollector::new();
    let job = running(3);
    collector.record(vec![job.clone()]);
    for seconds in [10.0, 30.0] {
        collector.checkpoint(&job, 0, solving(0, seconds));
        collector.checkpoint(&job, 1, solving(1, seconds));
        collector.archive();
        assert_eq!(collector.files("checkpoints"), 2);
        assert_eq!(collector.stacks_of(&job).0, 2.0 * seconds);
    }
    assert_eq!(collector.copy(&["checkpoints"]).stacks_of(&job).0, 60.0);

    collector.final_stacks(&job, 0, solving(0, 100.0));
    collector.checkpoint(&job, 0, solving(0, 70.0));
    let job = ended(&[true, false, false]);
    let notes = "The stacks from node-2 stop at the last checkpoint, because no final profile \
        arrived. No stacks have arrived from node-3.";
    assert_eq!(collector.stacks_of(&job), (130.0, notes.into()));
    collector.record(vec![job.clone()]);
    collector.archive();
    assert_eq!(collector.files("checkpoints"), 0);
    for collector in [&collector, &collector.copy(&["journal"])] {
        assert_eq!(collector.stacks_of(&job), (130.0, notes.into()));
    }
    let error = collector.report_on(&job, Some(7)).unwrap_err();
    assert_eq!(error.to_string(), "job 1 has no stacks for rank 7; its ranks are 0-1");
    assert_eq!(collector.report_on(&job, Some(1)).unwrap().cpu_seconds.round(), 30.0);
}

#[test]
fn a_requeued_job_shows_its_lost_attempt_until_the_next_has_stacks() {
    let collector = LoneCollector::new();
    collector.checkpoint(&running(1), 0, solving(0, 10.0));
    let pending = JobRecord { state: JobState::Pending, shares: Vec::new(), ..running(1) };
    collector.record(vec![pending.clone()]);
    collector.archive();
    assert_eq!(collector.files("checkpoints"), 0);
    let second = JobRecord { attempt: 2, ..running(1) };
    for job in [&pending, &second] {
        let (seconds, notes) = collector.stacks_of(job);
        assert!(seconds == 10.0 && notes.contains("from attempt 1"), "{notes}");
    }
    collector.final_stacks(&second, 0, solving(0, 3.0));
    assert_eq!(collector.stacks_of(&second), (3.0, String::new()));
    assert_eq!(collector.files("checkpoints"), 0);
}

#[test]
fn a_bad_or_damaged_profile_costs_only_that_nodes_stacks() {
    let collector = LoneCollector::new();
    let job = ended(&[true; 3]);
    assert!(collector.stacks_of(&job).1.contains("on no collector that answers"));
    collector.final_stacks(&job, 0, solving(0, 10.0));
    collector.final_stacks(&job, 1, "nonsense".into());
    let third = solving(2, 10.0);
    collector.final_stacks(&job, 2, third.clone());
    let length = fs::metadata(collector.dir.path().join("checkpoints/1.1.node-3")).unwrap().len();
    collector.flip_a_byte("checkpoints/1.1.node-3", length as usize - 1);
    let notes = "No stacks have arrived from node-3. The stacks from node-2 could not be read.";
    assert_eq!(collector.stacks_of(&job), (10.0, notes.into()));
    assert_eq!(collector.history.store.checkpoints.losses(), 1);
    collector.final_stacks(&job, 2, third);
    assert_eq!(collector.stacks_of(&job).0, 20.0);
}

#[test]
fn an_archive_of_over_4_mib_is_stored_in_pieces() {
    for (bytes, blobs) in [(PIECE_BYTES, 1), (PIECE_BYTES + 1, 2), (2 * PIECE_BYTES + 1, 3)] {
        let collector = LoneCollector::new();
        let attempt = running(2).attempt_id();
        let profile = Bytes::from([&vec![1; bytes - 1][..], &[2]].concat());
        let archive = StackArchive { profile: profile.clone(), notes: Vec::new(), is_merged: true };
        let records = &collector.history.records;
        collector.runtime.block_on(records.store_stack_archive(attempt, 4, archive)).unwrap();
        assert_eq!(collector.history.store.catalog.all_blobs().count(), blobs);
        let read = collector.runtime.block_on(records.stack_archive(attempt)).unwrap();
        assert!(read.unwrap().profile == profile);
    }
}

#[test]
fn the_checkpoints_of_an_unknown_job_are_kept_for_7_days() {
    use crate::storage::checkpoints::{Checkpoint, CheckpointHeader, CheckpointVersion};
    for (age_ms, files) in [(7 * DAY_MS - 60_000, 1), (7 * DAY_MS + 60_000, 0)] {
        let collector = LoneCollector::new();
        let received_ms = Timestamp::now().as_millisecond() - age_ms;
        let version = CheckpointVersion { is_final: false, received_ms };
        let header = CheckpointHeader { attempt: running(1).attempt_id(), node: node(), version };
        let checkpoint = Checkpoint { header, profile: solving(0, 1.0) };
        collector.history.store.checkpoints.merge(vec![checkpoint]).unwrap();
        collector.archive();
        assert_eq!(collector.files("checkpoints"), files);
    }
}

#[test]
fn the_nodes_answers_are_reused_for_5_to_60_seconds() {
    let collector = LoneCollector::new();
    let stacks = &collector.history.profiles.stacks;
    for (attempt, nodes, seconds) in [(1, 1, 5), (2, 40, 10), (3, 300, 60)] {
        let job = JobRecord { attempt, ..running(nodes) };
        let queries = Arc::new(AtomicU32::new(0));
        with_paused_clock(async {
            for (wait_ms, expected) in [(0, 1), (1000 * seconds - 1, 1), (1, 2)] {
                tokio::time::advance(Duration::from_millis(wait_ms)).await;
                let counter = queries.clone();
                let ask = async move {
                    counter.fetch_add(1, Ordering::Relaxed);
                    NodeAnswers::new()
                };
                stacks.live(&job, ask, Patience::Long).await.unwrap();
                assert_eq!(queries.load(Ordering::Relaxed), expected, "{nodes} nodes");
            }
        });
    }
}

fn with_paused_clock(test: impl Future<Output = ()>) {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().unwrap().block_on(test);
}

#[test]
fn slow_nodes_are_awaited_briefly_or_for_5_seconds_unless_there_are_over_32() {
    for (nodes, patience, delay_ms, is_awaited) in [
        (32, Patience::Brief, 499, true),
        (32, Patience::Brief, 502, false),
        (32, Patience::Long, 4999, true),
        (32, Patience::Long, 5002, false),
        (33, Patience::Long, 100, false),
    ] {
        let collector = LoneCollector::new();
        let job = running(nodes);
        collector.checkpoint(&job, 0, solving(0, 10.0));
        collector.checkpoint(&job, 1, solving(1, 10.0));
        with_paused_clock(async {
            let ask = async move {
                tokio::time::sleep(Duration::from_millis(delay_ms)).await;
                [(node_of(0), Some(solving(0, 25.0)))].into()
            };
            let stacks = collector.history.profiles.stacks.live(&job, ask, patience).await;
            let stacks = stacks.unwrap().unwrap();
            let seconds = stacks.profile.report(&StackSelection::default(), &[]).cpu_seconds;
            let (expected, note) = match is_awaited {
                true => (35.0, "node-2 are from the last checkpoint, because no answer came"),
                false => (20.0, "node-[1-2] are from a checkpoint, which may be"),
            };
            assert_eq!(seconds.round(), expected, "{nodes} nodes, {delay_ms} ms");
            assert!(stacks.notes[0].contains(note), "{:?}", stacks.notes);
        });
    }
}

#[test]
fn the_checkpoints_of_over_32_nodes_are_premerged_every_5_minutes_until_the_job_ends() {
    let collector = LoneCollector::new();
    let stacks = &collector.history.profiles.stacks;
    let job = running(33);
    collector.checkpoint(&job, 0, solving(0, 10.0));
    collector.runtime.block_on(stacks.premerge(&running(32))).unwrap();
    assert_eq!(collector.files("premerged"), 0);
    collector.runtime.block_on(stacks.premerge(&job)).unwrap();
    collector.checkpoint(&job, 0, solving(0, 20.0));
    for (age_seconds, seconds) in [(290, 10.0), (300, 20.0)] {
        let file = fs::File::open(collector.dir.path().join("premerged/1.1")).unwrap();
        file.set_modified(std::time::SystemTime::now() - Duration::from_secs(age_seconds)).unwrap();
        collector.runtime.block_on(stacks.premerge(&job)).unwrap();
        let restarted = collector.copy(&["premerged"]);
        let live =
            restarted.history.profiles.stacks.live(&job, std::future::pending(), Patience::Long);
        let profile = &restarted.runtime.block_on(live).unwrap().unwrap().profile;
        assert_eq!(profile.report(&StackSelection::default(), &[]).cpu_seconds.round(), seconds);
    }
    for (job, files) in [(job, 1), (ended(&[false; 33]), 0)] {
        collector.record(vec![job]);
        collector.archive();
        assert_eq!(collector.files("premerged"), files);
    }
}

#[test]
fn an_analysis_has_10_functions_and_32_groups_and_none_for_another_user() {
    for (count, functions, groups) in [(10, 10, 10), (11, 10, 11), (32, 10, 32), (33, 10, 32)] {
        let collector = LoneCollector::new();
        let job = ended(&[true]);
        let names = Vec::from_iter((0..count).map(|number| format!("solve_{number}")));
        let snapshots = [SnapshotTrigger::Request, SnapshotTrigger::Timeout];
        let snapshots = snapshots.map(|trigger| snapshot(0, trigger, count));
        collector.final_stacks(&job, 0, encoded(0, &names, 1.0, &snapshots));
        let describe = |may_see_names| {
            let input = ProfileInput { may_see_names, ..collector.input_with_stacks(&job) };
            collector.runtime.block_on(collector.history.profiles.describe(input)).unwrap()
        };
        let analysis = describe(true).analysis.unwrap();
        assert_eq!(analysis.wall_time.unwrap().computing_seconds.round(), count as f64);
        assert_eq!(analysis.functions.len(), functions);
        let [kept] = &analysis.snapshots[..] else { panic!("{:?}", analysis.snapshots) };
        assert_eq!((kept.groups.len(), kept.omitted_threads), (groups, count - groups));
        let public = serde_json::to_string(&describe(false)).unwrap();
        assert!(!public.contains("solve_") && !public.contains("wait_0"), "{public}");
    }
}

#[test]
fn a_snapshot_is_of_now_while_a_job_runs_and_the_last_kept_one_afterwards() {
    let collector = LoneCollector::new();
    let stacks = &collector.history.profiles.stacks;
    let with = |trigger| encoded(0, &["solve".into()], 1.0, &[snapshot(0, trigger, 1)]);
    let job = running(2);
    let now = |trigger| {
        let answers = [(node_of(0), Some(with(trigger)))].into();
        collector.runtime.block_on(stacks.current_snapshot(&job, answers))
    };
    assert_eq!(now(SnapshotTrigger::Request).unwrap().notes, ["No stacks came from node-2."]);
    assert!(matches!(now(SnapshotTrigger::Stall), Err(StackError::NoAnswer(_))));

    let last = |job: &JobRecord| collector.runtime.block_on(stacks.last_snapshot(job));
    let pending = JobRecord { state: JobState::Pending, shares: Vec::new(), ..running(1) };
    assert!(matches!(last(&pending), Err(StackError::NotStarted(_))));
    for (attempt, trigger) in [(1, SnapshotTrigger::Request), (2, SnapshotTrigger::Stall)] {
        let job = JobRecord { attempt, ..ended(&[true]) };
        collector.final_stacks(&job, 0, with(trigger));
        assert_eq!(last(&job).is_ok(), trigger == SnapshotTrigger::Stall);
    }
}

impl LoneCollector {
    fn journal_bytes(&self) -> u64 {
        let files = fs::read_dir(self.dir.path().join("journal")).unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum()
    }

    /// Copies a peer's journal as repair does, from `cursor` on.
    fn pull_journal(&self, peer: &Self, cursor: &mut LogPosition) {
        while let Some(page) = peer.history.store.journal.page(*cursor).unwrap() {
            let entries = page.entries.into_iter().map(|(entry, _)| entry).collect();
            self.history.store.journal.merge(entries).unwrap();
            *cursor = page.next;
        }
    }

    /// Records a finished job of the given user, with stacks of about 15 KB.
    fn run_job(&self, number: u64, user: &str) -> JobRecord {
        let mut rng = fastrand::Rng::with_seed(number);
        let mut name = || String::from_iter((0..200).map(|_| rng.alphanumeric()));
        let names = Vec::from_iter((0..100).map(|_| name()));
        let user = User { name: user.into(), uid: 1000 };
        let job = JobRecord { id: JobId::new(number), user, ..ended(&[true]) };
        self.final_stacks(&job, 0, encoded(0, &names, 1.0, &[]));
        self.record(vec![job.clone()]);
        job
    }

    fn jobs_with_stacks(&self, jobs: &[JobRecord]) -> Vec<u64> {
        let has_stacks = |job: &&JobRecord| {
            assert_eq!(self.history.store.job(job.id).unwrap().as_ref(), Some(*job));
            let (seconds, notes) = self.stacks_of(job);
            assert_eq!(notes, if seconds > 0.0 { "" } else { STACKS_EXPIRED });
            seconds > 0.0
        };
        jobs.iter().filter(has_stacks).map(|job| job.id.number()).collect()
    }
}

#[test]
fn past_an_eighth_of_the_budget_stacks_expire_on_every_collector_and_their_space_is_freed() {
    let collector = LoneCollector::new();
    let peer = LoneCollector::new();
    let store = &collector.history.store;
    let mut jobs = Vec::from_iter(
        (1..=8)
            .map(|number| collector.run_job(number, if number <= 2 { "light" } else { "heavy" })),
    );
    let mut cursors = [LogPosition::default(); 2];
    peer.pull_journal(&collector, &mut cursors[0]);
    let stale = collector.copy(&["journal"]);
    let full_bytes = collector.journal_bytes();
    let stack_bytes: u64 = store.catalog.stack_blobs().unwrap().iter().map(|it| it.bytes).sum();
    for (collector, budget, may_choose) in [(&stale, 8 * stack_bytes, true), (&collector, 0, false)]
    {
        collector.history.store.expire_stacks(budget, may_choose).unwrap();
        assert_eq!(collector.jobs_with_stacks(&jobs).len(), 8);
    }

    store.expire_stacks(5 * stack_bytes, true).unwrap();
    for _ in 0..2 {
        let before = [&collector, &peer].map(LoneCollector::journal_bytes);
        peer.pull_journal(&collector, &mut cursors[0]);
        peer.history.store.expire_stacks(u64::MAX, true).unwrap();
        collector.pull_journal(&peer, &mut cursors[1]);
        collector.pull_journal(&stale, &mut LogPosition::default());
        assert_eq!(collector.journal_bytes(), before[0], "nothing comes back");
    }
    for one in [&collector, &peer, &collector.copy(&["journal"])] {
        assert_eq!(one.jobs_with_stacks(&jobs), [1, 2, 7, 8]);
        assert!(one.journal_bytes() < full_bytes * 2 / 3);
        let loss_token = one.history.store.catalog.loss_token().unwrap();
        one.history.store.journal.scrub(LogPosition::default()).unwrap();
        assert_eq!(one.history.store.catalog.loss_token().unwrap(), loss_token);
    }

    jobs.extend((9..=10).map(|number| collector.run_job(number, "heavy")));
    store.expire_stacks(5 * stack_bytes, true).unwrap();
    assert_eq!(collector.jobs_with_stacks(&jobs), [1, 2, 9, 10]);

    let profiles = &collector.history.profiles;
    let described = profiles.describe(collector.input_with_stacks(&jobs[2]));
    assert!(collector.runtime.block_on(described).unwrap().analysis.unwrap().have_stacks_expired);
    let snapshot = collector.runtime.block_on(profiles.stacks.last_snapshot(&jobs[2]));
    assert!(matches!(snapshot, Err(StackError::Expired(_))));
}

#[test]
fn a_journal_file_is_compacted_once_a_quarter_of_it_has_expired() {
    for (jobs, is_compacted) in [(3, true), (4, false)] {
        let collector = LoneCollector::new();
        for number in 1..=jobs {
            collector.run_job(number, "u1");
        }
        let kind = crate::storage::entry::BlobKind::Stacks(1);
        let expired = crate::records::stack_profiles::expired_stacks(JobId::new(1), kind);
        let before = collector.journal_bytes();
        collector.history.store.journal.merge(vec![expired]).unwrap();
        collector.history.store.journal.compact().unwrap();
        assert_eq!(collector.journal_bytes() < before, is_compacted);
    }
}

#[test]
fn a_catalog_that_has_forgotten_a_compaction_finds_the_moved_stacks() {
    let collector = LoneCollector::new();
    let jobs = [1, 2].map(|number| collector.run_job(number, "u1"));
    let LoneCollector { dir, history, runtime } = collector.copy(&["journal"]);
    history.store.catalog.flush().unwrap();
    drop((history, runtime));
    collector.history.store.expire_stacks(0, true).unwrap();
    for file in fs::read_dir(collector.dir.path().join("journal")).unwrap().flatten() {
        fs::copy(file.path(), dir.path().join("journal").join(file.file_name())).unwrap();
    }
    assert_eq!(LoneCollector::open(dir).jobs_with_stacks(&jobs), [2]);
}

#[test]
fn stacks_that_lack_over_30_s_of_the_run_say_which_period_they_cover() {
    for (seconds, has_note) in [(70.0, false), (69.0, true)] {
        let collector = LoneCollector::new();
        let mut job = ended(&[true]);
        job.shares[0].outcome.as_mut().unwrap().started_at = at(0.0);
        collector.final_stacks(&job, 0, solving(0, seconds));
        assert_eq!(collector.stacks_of(&job).1.contains("from node-1 cover only"), has_note);
    }
}

#[test]
fn a_reservations_report_says_that_it_has_no_stacks() {
    let reservation = JobRecord { id: anthill_protocol::JobId::reservation(1), ..running(1) };
    assert!(
        LoneCollector::new().stacks_of(&reservation).1.starts_with("A reservation has no call")
    );
}

#[test]
fn the_stacks_of_a_node_whose_clock_is_behind_are_moved_onto_the_jobs_clock() {
    let collector = LoneCollector::new();
    let mut job = ended(&[true, true]);
    for (share, skew) in job.shares.iter_mut().zip([0, -50]) {
        let outcome = share.outcome.as_deref().unwrap().clone();
        let clock_skew_seconds = Some(skew);
        share.outcome = Some(Outcome { clock_skew_seconds, started_at: at(0.0), ..outcome }.into());
    }
    for rank in [0, 1] {
        collector.final_stacks(&job, rank, solving(rank, 10.0));
    }
    let stacks = collector.input_with_stacks(&job).stacks.unwrap();
    let starts = Vec::from_iter(stacks.profile.periods().map(|(_, period)| Some(period.start)));
    assert_eq!(starts, [at(0.0), at(50.0)]);
}
