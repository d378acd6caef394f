//! Tests of torn, corrupt and undecodable records in the journal and in segments.

use std::collections::BTreeMap;
use std::io::Write;

use anthill_protocol::encoding::{codec, disk};

use super::*;
use crate::storage::entry::JournalEntry;
use crate::storage::log::{Log, LogPosition, Page};
use crate::storage::segment::Resolution;

const FIRST_FILE: &str = "journal/000000000000";

fn finished(id: u64) -> JobRecord {
    JobRecord { id: JobId::new(id), ..job(9, JobState::Completed) }
}

/// A record with a valid checksum, of a kind that no release has.
fn undecodable_record() -> Vec<u8> {
    let mut record = Vec::new();
    disk::put_record(&mut record, &codec::encode(&BTreeMap::from([("Unknown", 1)])));
    record
}

impl LoneCollector {
    fn append_bytes(&self, file: &str, bytes: &[u8]) {
        let file = fs::File::options().append(true).open(self.dir.path().join(file));
        file.unwrap().write_all(bytes).unwrap();
    }

    fn scrub_journal(&self) {
        let mut next = Some(LogPosition::default());
        while let Some(from) = next {
            next = self.history.store.journal.scrub(from).unwrap();
        }
    }

    fn journal_files(&self) -> Vec<String> {
        let files = fs::read_dir(self.dir.path().join("journal")).unwrap().flatten();
        let mut names = Vec::from_iter(files.map(|file| file.file_name().into_string().unwrap()));
        names.sort();
        names
    }

    fn has_invalidated_bookmarks(&self) -> bool {
        self.history.store.catalog.loss_token().unwrap().is_some()
    }
}

#[test]
fn a_torn_tail_is_skipped_without_rewriting_the_journal() {
    let crashed = LoneCollector::new();
    crashed.record(vec![finished(1)]);
    crashed.append_bytes(FIRST_FILE, &undecodable_record()[..12]);
    let collector = crashed.copy(&["journal"]);
    collector.scrub_journal();
    assert_eq!(collector.journal_files(), ["000000000000"]);
    assert_eq!(collector.jobs_of("u1"), [finished(1)]);
    assert!(collector.has_invalidated_bookmarks(), "a damaged length looks the same");

    collector.flip_a_byte(FIRST_FILE, 20);
    collector.scrub_journal();
    assert_eq!(collector.journal_files(), ["000000000000.damaged", "000000000001"]);
    assert_eq!(collector.copy(&["journal"]).jobs_of("u1"), [finished(1)]);
}

#[test]
fn an_undecodable_record_triggers_repair_and_is_never_deleted() {
    let written = LoneCollector::new();
    written.record(vec![finished(1)]);
    written.store(&frames(0..3, two_busy_cores));
    assert!(!written.copy(&["journal", "log"]).has_invalidated_bookmarks());
    written.append_bytes("log/000000000000", &undecodable_record());
    assert!(written.copy(&["log"]).has_invalidated_bookmarks());
    written.append_bytes(FIRST_FILE, &undecodable_record());
    let collector = written.copy(&["journal"]);
    assert!(collector.has_invalidated_bookmarks());

    // Corruption in another file causes the whole journal to be rewritten.
    collector.record(vec![finished(2)]);
    collector.flip_a_byte("journal/000000000001", 20);
    collector.scrub_journal();
    let kept = fs::read(collector.dir.path().join("journal/000000000000.damaged")).unwrap();
    assert!(kept.ends_with(&undecodable_record()));
    assert_eq!(collector.copy(&["journal"]).jobs_of("u1"), [finished(2), finished(1)]);
}

#[test]
fn a_rewrite_does_not_undo_what_was_merged_while_it_ran() {
    let collector = LoneCollector::new();
    let read_earlier = job(5, JobState::Running);
    collector.record(vec![read_earlier.clone(), finished(1)]);
    collector
        .history
        .store
        .journal
        .append_again(vec![JournalEntry::Job(read_earlier.into())])
        .unwrap();
    assert_eq!(collector.jobs_of("u1"), [finished(1)]);
}

#[test]
fn corruption_at_the_start_of_a_segment_loses_no_samples_and_is_repaired() {
    let collector = LoneCollector::new();
    collector.store(&frames(20..620, two_busy_cores));
    collector.seal(Duration::ZERO);
    collector.flip_a_byte("segments/000000000000", 20);
    assert_eq!(collector.values("samples", 21..620, None), [Some(1.0); 599]);
    collector.history.store.samples.segments(Resolution::Raw).scrub(0).unwrap();
    assert!(collector.dir.path().join("segments/000000000000.damaged").exists());
    assert_eq!(collector.copy(&["segments"]).values("samples", 21..620, None), [Some(1.0); 599]);
}

#[test]
fn a_rewrite_of_several_batches_keeps_every_record() {
    let collector = LoneCollector::new();
    collector.record((1..=600).map(finished).collect());
    collector.flip_a_byte(FIRST_FILE, 20);
    collector.scrub_journal();
    assert_eq!(collector.copy(&["journal"]).jobs_of("u1").len(), 600);
}

#[test]
fn a_log_is_read_whole_across_pages_and_files() {
    let dir = tempfile::tempdir().unwrap();
    let mut log = Log::open(dir.path().into()).unwrap();
    let mut record = Vec::new();
    disk::put_record(&mut record, &codec::encode(&bytes::Bytes::from(vec![0; 7 << 20])));
    for _ in 0..11 {
        log.append(&record).unwrap();
    }
    let mut files = Vec::new();
    let is_intact = log.replay(LogPosition::default(), |page: Page<bytes::Bytes>| {
        files.extend(page.entries.iter().map(|(_, (file, _))| *file));
        Ok::<_, disk::FileError>(())
    });
    assert!(is_intact.unwrap());
    assert_eq!(files, [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1]);
}

#[test]
fn a_deleted_journal_file_is_written_again_and_peers_are_asked_for_what_it_held() {
    for deleted in [FIRST_FILE, "journal/000000000001"] {
        let earlier = LoneCollector::new();
        earlier.record(vec![finished(1)]);
        let collector = earlier.copy(&["journal"]);
        collector.record(vec![finished(2)]);
        collector.scrub_journal();
        assert!(!collector.has_invalidated_bookmarks());

        fs::remove_file(collector.dir.path().join(deleted)).unwrap();
        collector.scrub_journal();
        assert!(collector.has_invalidated_bookmarks());
        assert_eq!(collector.copy(&["journal"]).jobs_of("u1"), [finished(2), finished(1)]);
        collector.scrub_journal();
        assert_eq!(collector.journal_files(), ["000000000002"], "it is rewritten only once");
    }
}
