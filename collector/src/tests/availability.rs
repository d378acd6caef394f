//! Tests of the history of when nodes were down, and of the reports that use it.

use anthill_protocol::api::usage::UsageQuery;
use anthill_protocol::api::utilization::ResourceTime;
use anthill_protocol::reservation::NodeAllocation;

use super::*;
use crate::storage::entry::JournalEntry;

fn ms(second: i64) -> i64 {
    (*T0 + second) * 1000
}

fn status(node: &str, second: i64, cpus: u32, is_down: bool) -> JournalEntry {
    let status = NodeStatus { cpus, is_down, ..NodeStatus::default() };
    let node = node.parse().unwrap();
    JournalEntry::NodeStatus(StatusChange { node, at_ms: ms(second), status })
}

fn maintenance(rank: u64, seconds: Range<i64>) -> JournalEntry {
    JournalEntry::Maintenance(Maintenance {
        id: JobId::reservation(1),
        rank,
        period_ms: ms(seconds.start)..ms(seconds.end),
        nodes: vec![NodeAllocation { node: node(), cpus: 4, memory_bytes: 0, gpus: 0 }],
    })
}

/// A node of 4 CPUs joins at 0 s, and its first status is recorded at 50 s. It is down from 100 to
/// 200 s, and in maintenance from 180 to 300 s. A job holds one of its CPUs from 0 to 140 s. A
/// second node, of 2 CPUs, is in the cluster from 400 to 500 s.
fn entries() -> Vec<JournalEntry> {
    let ran = JobRecord { started_at: at(0.0), ended_at: at(140.0), ..job(1, JobState::Completed) };
    vec![
        JournalEntry::Job(ran.into()),
        status("node-1", 50, 4, false),
        status("node-1", 100, 4, true),
        maintenance(1, 180..900),
        status("node-1", 200, 4, false),
        maintenance(2, 180..300),
        status("gone", 400, 2, false),
        status("gone", 500, 0, false),
    ]
}

impl LoneCollector {
    fn cpu_time(&self, seconds: Range<i64>) -> [f64; 4] {
        let offer = NodeOffer { cpus: 4, gpus: 0, memory_bytes: 0, joined_ms: ms(0) };
        let period = at(seconds.start as f64).unwrap()..at(seconds.end as f64).unwrap();
        let nodes = [(node(), offer)].into();
        let report = self.history.usage.utilization(period, nodes, LiveUsage::default());
        let ResourceTime { allocated, down, planned_down, idle } =
            self.runtime.block_on(report).unwrap().cpus;
        [allocated, down, planned_down, idle].map(f64::round)
    }
}

#[test]
fn a_nodes_time_is_counted_once_whatever_the_order_in_which_its_history_arrives() {
    for is_reversed in [false, true] {
        let collector = LoneCollector::new();
        // Once the index is loaded, each entry must also be added to it.
        assert_eq!(collector.cpu_time(0..10), [0.0, 0.0, 0.0, 40.0]);
        let mut entries = entries();
        if is_reversed {
            entries.reverse();
        }
        for entry in entries {
            collector.history.store.journal.merge(vec![entry]).unwrap();
        }
        // Of the 400 CPU-seconds in which the node was down, 40 are the job's and 80 were planned.
        let whole = [140.0, 280.0, 480.0, 300.0 + 4.0 * 700.0 + 200.0];
        assert_eq!(collector.cpu_time(-100..1000), whole);
        assert_eq!(collector.cpu_time(150..190), [0.0, 120.0, 40.0, 0.0]);
        assert_eq!(collector.copy(&["journal"]).cpu_time(-100..1000), whole);
    }
}

#[test]
fn the_share_of_capacity_leaves_out_the_time_in_which_nodes_were_down() {
    let collector = LoneCollector::new();
    collector.history.store.journal.merge(entries()).unwrap();
    let query = UsageQuery { from: at(0.0), to: at(330.0), ..UsageQuery::default() };
    let live = LiveUsage { nodes: [(node(), 4)].into(), ..LiveUsage::default() };
    let report = collector.runtime.block_on(collector.history.usage.report(query, live)).unwrap();
    // The job held 140 CPU-seconds, and 420 more were idle.
    assert_eq!(report.totals[0].utilization, Some(0.25));
}
