//! Simulates power cuts, with machines whose directories are on loop-mounted images. A copy of an
//! image holds what a disk would after a power cut: nothing that was only in the page cache.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use anthill_protocol::telemetry::metric;
use anthill_test_support::enrolled::EnrolledCluster;
use anthill_test_support::harness::{
    Cluster, eventually, kill_and_wait, let_seconds_pass, named, now, succeeded, text,
};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::fake_agent::{credentials_in, frames, upload};

const MACHINES: [&str; 2] = ["c1", "n1"];
/// The long commit interval stops the file system from syncing by itself during the test.
const MOUNT: &str = "mount -o loop,commit=600 $m.img $m";

struct Disks(Cluster);

impl Disks {
    /// Runs the script once for each machine, with its name in `$m`.
    fn each(&self, script: &str) {
        succeeded(
            self.0
                .shell(&format!("set -e; for m in {}; do {script}; done", MACHINES.join(" ")))
                .output()
                .unwrap(),
        );
    }

    fn cut(&self, site: &mut EnrolledCluster, supervisor: u32) {
        for machine in MACHINES.iter() {
            site.signal(machine, Signal::SIGSTOP);
        }
        self.each(
            "echo lost >$m/unsynced; until cp $m.img $m.copy && cmp -s $m.img $m.copy; do :; done",
        );
        for machine in MACHINES.iter() {
            site.kill(machine);
        }
        kill_and_wait(supervisor);
        self.each(&format!(
            "umount -l $m; mv $m.copy $m.img; {MOUNT}; [ ! -s $m/unsynced ]; rm -f $m/unsynced"
        ));
        for machine in MACHINES.iter() {
            site.start(machine);
        }
        site.await_health();
    }
}

impl Drop for Disks {
    fn drop(&mut self) {
        self.each("umount -l $m || true");
    }
}

#[test]
#[ignore = "needs root and loop devices"]
fn nothing_acknowledged_is_lost_and_no_job_starts_again() {
    let site = EnrolledCluster::empty(None);
    let disks = Disks(site.on("disks"));
    disks.each(&format!("mkfs.ext4 -q $m.img 128M; mkdir $m; {MOUNT}"));
    let mut site = site.with(1, 1);
    // Sync `anthill.toml`, the only file that the test wrote and the product is not responsible
    // for.
    disks.each("sync $m/anthill.toml $m");
    let c1 = site.on("c1");
    let accepted = Mutex::new(Vec::new());
    let mut past = Vec::new();
    for round in 0..5 {
        let name = format!("long-{round}");
        let second = now() as i64 - 1000 * (round + 1);
        let long = c1.submit(
            &["--name", &name],
            "echo $ANTHILL_JOB_NAME >>starts; echo $PPID >$ANTHILL_JOB_NAME; exec sleep 600",
        );
        let supervisor = c1.pid_in(&name);
        let short = c1.finished(&c1.submit(&[], "exit 7"));
        let is_over = AtomicBool::new(false);
        let keep_submitting = || {
            for name in (0..2000)
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .map(|n| format!("held-{round}-{n}"))
            {
                let output = c1.output(&["submit", "--hold", "--name", &name, "--", "true"]);
                accepted
                    .lock()
                    .extend(output.status.success().then(|| (name, text(&output.stdout))));
            }
        };
        thread::scope(|scope| {
            scope.spawn(keep_submitting);
            let_seconds_pass(0.5 + 0.2 * round as f64);
            // These samples are in no spool, so nothing can send them again.
            let sent = frames(second..second + 100, &[(metric::LOAD_1.of_node(), 100)]);
            upload(&c1, credentials_in(&site.dir("n1")), &sent).unwrap();
            past.push(second);
            is_over.store(true, Ordering::Relaxed);
            disks.cut(&mut site, supervisor);
        });

        let jobs = c1.json(&["jobs"]);
        for (name, id) in accepted.lock().iter() {
            assert_eq!(named(&jobs, name)["id"], id.trim(), "{name}");
        }
        for &second in &past {
            assert_eq!(c1.missing_samples("n1", &Vec::from_iter(second..second + 100)), [0; 0]);
        }
        assert_eq!(c1.job(short["id"].as_str().unwrap())["exit_code"], 7);
        eventually("the running job has been given up", || c1.job(&long)["state"] == "node_fail");
        assert_eq!(site.starts(&name), 1);
    }
    assert!(accepted.lock().len() >= 5);
}
