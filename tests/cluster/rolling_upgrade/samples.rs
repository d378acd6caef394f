//! Compares what the collectors store with what the agents sampled, which their spools show.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::telemetry::sample::Frame;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{Cluster, eventually, named, now};
use parking_lot::Mutex;

use super::{ABSENT_NODE, NODES};
use crate::replication::each_alone;

/// Keeps every spool file open, so that it can be read after its agent has deleted it.
pub(super) struct SpoolRecorder {
    /// Keyed by node and inode, because a restarted agent reuses the files' names.
    files: Arc<Mutex<BTreeMap<(&'static str, u64), File>>>,
}

/// Returns the seconds in which a series has a value, and those values.
fn known_points(collector: &Cluster, query: &[&str], from: i64, to: i64) -> BTreeMap<i64, f64> {
    let [from, to] = [from, to].map(|second| second.to_string());
    let points = collector.points(&[query, &["--from", &from, "--to", &to]].concat());
    points.into_iter().filter_map(|(second, value)| Some((second, value?))).collect()
}

impl SpoolRecorder {
    pub(super) fn start(site: &EnrolledCluster) -> Self {
        let nodes = NODES.into_iter().chain([ABSENT_NODE]);
        let spools = Vec::from_iter(nodes.map(|node| (node, site.dir(node).join("spool"))));
        let recorder = Self { files: Arc::default() };
        let files = Arc::downgrade(&recorder.files);
        std::thread::spawn(move || {
            while let Some(files) = files.upgrade() {
                for (node, spool) in &spools {
                    let entries = fs::read_dir(spool).into_iter().flatten().flatten();
                    let chunks = entries.filter(|entry| entry.file_name() != "lost");
                    for file in chunks.filter_map(|entry| File::open(entry.path()).ok()) {
                        files.lock().entry((*node, file.metadata().unwrap().ino())).or_insert(file);
                    }
                }
                std::thread::sleep(Duration::from_millis(50));
            }
        });
        recorder
    }

    /// Returns the seconds in which the node's agents have taken a sample.
    fn sampled_seconds(&self, node: &str) -> BTreeSet<i64> {
        let mut seconds = BTreeSet::new();
        let mut baselines = 0;
        for (_, file) in self.files.lock().iter_mut().filter(|((owner, _), _)| *owner == node) {
            let mut bytes = Vec::new();
            file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
            for record in disk::records(&bytes).flatten() {
                let frame: Frame = codec::decode(record).unwrap();
                // An agent's first reading is only the baseline of its first sample's rates.
                if (frame.chunk.first, frame.index) == (0, 0) {
                    baselines += 1;
                } else {
                    seconds.insert(frame.second);
                }
            }
        }
        assert_eq!(baselines, 2, "{node} has had an old agent and a new one");
        seconds
    }

    /// Asserts that each collector has exactly the samples that were taken, and that `job`, which
    /// ran on `n1` throughout the upgrade, is in each sample of its run.
    pub(super) fn assert_all_stored(&self, site: &EnrolledCluster, job: &str) {
        let c1 = site.on("c1");
        let to = now() as i64 - 2;
        for node in NODES.into_iter().chain([ABSENT_NODE]) {
            eventually("the node has sampled again", || {
                self.sampled_seconds(node).last() >= Some(&to)
            });
            let sampled = self.sampled_seconds(node);
            let once_each = BTreeMap::from_iter(sampled.range(..to).map(|&second| (second, 1.0)));
            let from = *sampled.first().unwrap();
            let unsampled = (from..to).filter(|second| !sampled.contains(second)).count();
            println!("{node}: {} samples, and {unsampled} seconds without one", once_each.len());

            let stored = |it: &Cluster| known_points(it, &["samples", "--node", node], from, to);
            eventually(&format!("each collector has the samples of {node}: {sampled:?}"), || {
                each_alone(site, stored).iter().all(|stored| *stored == once_each)
            });
            assert_eq!(named(&site.status("c1")["nodes"], node)["lost_samples"], 0);
        }

        let record = c1.job(job);
        let second_of = |field: &str| {
            record[field].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second()
        };
        // The job's first and last seconds are left out, since it ran for only a part of each.
        let run = second_of("started_at") + 2..second_of("ended_at") - 1;
        let measured = known_points(&c1, &["memory_used_bytes", "--job", job], run.start, run.end);
        assert_eq!(
            Vec::from_iter(measured.keys()),
            Vec::from_iter(self.sampled_seconds("n1").range(run))
        );
    }
}
