//! The messages between a supervisor and its profiler process, and their framing.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;

use anthill_profiler::sampling::{ListedProcess, Totals};
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::job::stacks::MAX_STACK_PROFILE_BYTES;
use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const MAX_MESSAGE_BYTES: usize = 2 * MAX_STACK_PROFILE_BYTES;

/// A message from the supervisor. Where there is a `cpu_seconds`, it is the job's total so far.
#[derive(Serialize, Deserialize)]
pub(in crate::supervisor) enum Command {
    SetProcesses(Vec<ListedProcess>),
    SetFrozen(bool),
    EndInterval {
        cpu_seconds: Option<f64>,
        /// The time of the `anthill mark` that ends the interval, if one does.
        mark: Option<Timestamp>,
    },
    /// The job is asleep, and no interval will end until about a second after it wakes.
    Doze,
    /// Asks for the profile now, with a snapshot of where the threads are.
    SendProfile,
    /// The job is about to be stopped at its time limit.
    Timeout,
    Finish {
        cpu_seconds: Option<f64>,
    },
}

/// A message from the profiler process.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    Totals(Totals),
    /// The encoded stack profile so far.
    Profile(Bytes),
    /// The answer to [`Command::SendProfile`].
    RequestedProfile(Bytes),
    Finished,
}

pub(super) fn append(buffer: &mut Vec<u8>, message: &impl Serialize) {
    disk::put_record(buffer, &codec::encode(message));
}

/// The bytes that have been received, and do not yet make a whole message.
#[derive(Default)]
pub(super) struct Inbox(Vec<u8>);

impl Inbox {
    /// Reads once from `socket`, and returns the messages that are now whole. Returns `None` if the
    /// other process has gone, or has sent something that is not a message.
    pub(super) fn receive<T: DeserializeOwned>(
        &mut self,
        mut socket: &UnixStream,
    ) -> Option<Vec<T>> {
        let mut chunk = [0; 16 << 10];
        match socket.read(&mut chunk) {
            Ok(length @ 1..) => self.0.extend(&chunk[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            _ => return None,
        }
        let mut messages = Vec::new();
        let mut used = 0;
        for record in disk::records(&self.0) {
            let record = record?;
            messages.push(codec::decode(record).ok()?);
            used += disk::HEADER_BYTES + record.len();
        }
        if used > 0 {
            self.0 = self.0.split_off(used);
        }
        (self.0.len() <= MAX_MESSAGE_BYTES).then_some(messages)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_message_is_received_in_pieces_up_to_the_limit() {
        let is_received = |bytes: usize| {
            let (ours, mut theirs) = UnixStream::pair().unwrap();
            let mut message = Vec::new();
            append(&mut message, &Report::Profile(vec![7; bytes].into()));
            std::thread::spawn(move || theirs.write_all(&message));
            let mut inbox = Inbox::default();
            let mut reports = std::iter::from_fn(|| inbox.receive(&ours)).flatten();
            matches!(reports.next(), Some(Report::Profile(profile)) if profile.len() == bytes)
        };
        assert_eq!(
            [MAX_MESSAGE_BYTES - 100, MAX_MESSAGE_BYTES + 20_000].map(is_received),
            [true, false]
        );
    }
}
