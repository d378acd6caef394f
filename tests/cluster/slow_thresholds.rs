//! Tests both sides of the thresholds that take real time to reach, or need a large input.

mod digests;
mod sizes;
mod timed;
mod waits;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use anthill_test_support::harness::text;

fn sleep(seconds: u64) {
    thread::sleep(Duration::from_secs(seconds));
}

/// Runs the test with both numbers of seconds concurrently.
fn both_sides<T: Send>(seconds: [u64; 2], test: impl Fn(u64) -> T + Sync) -> [T; 2] {
    let test = &test;
    thread::scope(|scope| {
        seconds.map(|seconds| scope.spawn(move || test(seconds))).map(|side| side.join().unwrap())
    })
}

/// Sends the bytes, and returns what comes back until the server closes the connection.
fn read_until_closed(address: &str, sent: &[u8]) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    stream.write_all(sent).unwrap();
    let mut received = Vec::new();
    stream.read_to_end(&mut received).unwrap();
    text(&received)
}
