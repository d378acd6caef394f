//! The launcher's readers and writers: its own standard streams, and the connection to each node.

use std::io::{self, Read, Write};

use anthill_protocol::rpc::message::MAX_MESSAGE_BYTES;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use bytes::Bytes;
use tokio::io::ReadHalf;
use tokio::sync::mpsc;

use super::wire::{FromDaemon, StepConnection};

pub(super) enum LauncherEvent {
    FromNode(usize, Result<FromDaemon, LinkError>),
    Input(Bytes),
    OutputFailed(io::Error),
}

/// Reads one node's messages. Output goes through its own channel, so that a slow reader of it
/// delays no signal.
pub(super) async fn read_node_messages(
    part: usize,
    mut connection: ReadHalf<StepConnection>,
    output_sender: mpsc::Sender<(bool, Bytes)>,
    event_sender: mpsc::Sender<LauncherEvent>,
) {
    loop {
        let message = link::receive(&mut connection, MAX_MESSAGE_BYTES).await;
        let has_failed = message.is_err();
        let is_delivered = match message {
            Ok(FromDaemon::Output { is_error, bytes }) => {
                output_sender.send((is_error, bytes)).await.is_ok()
            }
            message => event_sender.send(LauncherEvent::FromNode(part, message)).await.is_ok(),
        };
        if has_failed || !is_delivered {
            return;
        }
    }
}

/// Writes the tasks' output. Returns the first error, after which that stream's output is dropped.
pub(super) fn write_output(
    mut output_receiver: mpsc::Receiver<(bool, Bytes)>,
    outputs: [Box<dyn Write + Send>; 2],
    event_sender: &mpsc::Sender<LauncherEvent>,
) -> Option<io::Error> {
    let mut outputs = outputs.map(Some);
    let mut failure = None;
    while let Some((is_error, bytes)) = output_receiver.blocking_recv() {
        let output = &mut outputs[usize::from(is_error)];
        if let Some(Err(error)) =
            output.as_mut().map(|output| output.write_all(&bytes).and_then(|()| output.flush()))
        {
            *output = None;
            let _ = event_sender.blocking_send(LauncherEvent::OutputFailed(io::Error::new(
                error.kind(),
                error.to_string(),
            )));
            failure.get_or_insert(error);
        }
    }
    failure
}

/// Reads standard input in pieces. After each piece, waits for `taken` to say that the first task
/// has received it.
pub(super) fn read_input(
    mut input: impl Read,
    event_sender: &mpsc::Sender<LauncherEvent>,
    taken: &std::sync::mpsc::Receiver<()>,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = input.read(&mut buffer).unwrap_or(0);
        let is_sent = event_sender
            .blocking_send(LauncherEvent::Input(Bytes::copy_from_slice(&buffer[..length])))
            .is_ok();
        if length == 0 || !is_sent || taken.recv().is_err() {
            return;
        }
    }
}
