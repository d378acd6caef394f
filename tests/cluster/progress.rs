//! Checks that a long command shows its progress, but only on a terminal.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anthill_test_support::harness::{Cluster, text};

#[test]
fn reading_a_slow_trace_shows_its_bytes_on_a_terminal_and_not_in_a_pipe() {
    let cluster = Cluster::stopped();
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut reading = (cluster.command(&["simulate", "-"]).env("TERM", "xterm"))
        .stdin(Stdio::piped())
        .stderr(terminal.slave)
        .spawn()
        .unwrap();
    let mut shown = BufReader::new(File::from(terminal.master));
    let mut line = Vec::new();
    shown.read_until(b'B', &mut line).unwrap();
    assert!(text(&line).contains("Reading 0 B"), "{}", text(&line));
    drop(reading.stdin.take());
    reading.wait().unwrap();

    let piped = cluster.shell("sleep 1 | $ANTHILL simulate -").output().unwrap();
    assert!(!text(&piped.stderr).contains("Reading"), "{}", text(&piped.stderr));
}
