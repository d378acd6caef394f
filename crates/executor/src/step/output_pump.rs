//! Forwards one of a task's output streams to the launcher, in whole and labelled lines if asked.

use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::channel::Channel;
use super::wire::FromDaemon;

const CHUNK_BYTES: usize = 1 << 16;
/// How long a partial line is held back while waiting for its end.
const PARTIAL_LINE_TIMEOUT: Duration = Duration::from_millis(200);
/// Once a task has ended, its output is read only until it pauses for this long, or for
/// [`LAST_OUTPUT_CHUNKS`] reads. The stream may never close, since a background process can keep it
/// open.
const LAST_OUTPUT_PAUSE: Duration = Duration::from_millis(100);
const LAST_OUTPUT_CHUNKS: u32 = 512;

pub(super) async fn pause_after_end(has_ended: &mut watch::Receiver<bool>) {
    let _ = has_ended.wait_for(|has_ended| *has_ended).await.map(drop);
    sleep(LAST_OUTPUT_PAUSE).await;
}

pub(super) struct OutputPump<'a> {
    pub(super) source: Option<Channel>,
    pub(super) is_error: bool,
    pub(super) by_lines: bool,
    pub(super) label: Option<&'a str>,
    pub(super) to_launcher: &'a mpsc::Sender<FromDaemon>,
}

impl OutputPump<'_> {
    pub(super) async fn run(self, mut has_ended: watch::Receiver<bool>) {
        let Some(source) = &self.source else { return };
        let mut buffer = vec![0; 4096];
        let mut held = Vec::new();
        let mut chunks_left = LAST_OUTPUT_CHUNKS;
        let mut is_at_line_start = true;
        loop {
            let length = tokio::select! {
                biased;
                length = source.read(&mut buffer) => Some(length),
                () = pause_after_end(&mut has_ended) => Some(0),
                () = sleep(PARTIAL_LINE_TIMEOUT), if !held.is_empty() => None,
            };
            held.extend(&buffer[..length.unwrap_or(0)]);
            // Grow the buffer only when needed. A node may have hundreds of quiet tasks, in a job
            // with a memory limit.
            if length == Some(buffer.len()) {
                buffer.resize(CHUNK_BYTES, 0);
            }
            chunks_left -= u32::from(*has_ended.borrow());
            let is_last = length == Some(0) || chunks_left == 0;
            let ready = match held.iter().rposition(|&byte| byte == b'\n') {
                _ if !self.by_lines || is_last || length.is_none() => held.len(),
                None if held.len() >= CHUNK_BYTES => held.len(),
                end => end.map_or(0, |end| end + 1),
            };
            let mut bytes = Vec::new();
            for line in held.drain(..ready).as_slice().split_inclusive(|&byte| byte == b'\n') {
                bytes
                    .extend(self.label.filter(|_| is_at_line_start).unwrap_or_default().as_bytes());
                bytes.extend(line);
                is_at_line_start = line.ends_with(b"\n");
            }
            let output = FromDaemon::Output { is_error: self.is_error, bytes: bytes.into() };
            if ready > 0 && self.to_launcher.send(output).await.is_err() {
                return;
            }
            if is_last {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use bytes::Bytes;

    use super::*;

    /// Runs a labelling pump alongside `task`, which gets the pipe's writing end and the forwarded
    /// messages.
    async fn pump_beside<T>(
        has_ended: bool,
        task: impl AsyncFnOnce(Channel, mpsc::Receiver<FromDaemon>) -> T,
    ) -> T {
        let (reader, writer) = io::pipe().unwrap();
        let (to_launcher, forwarded) = mpsc::channel(1);
        let ended = watch::Sender::new(has_ended);
        let source = Some(Channel::new(reader).unwrap());
        let pump = async move {
            let pump = OutputPump {
                source,
                is_error: false,
                by_lines: true,
                label: Some("0: "),
                to_launcher: &to_launcher,
            };
            pump.run(ended.subscribe()).await;
        };
        tokio::join!(pump, task(Channel::new(writer).unwrap(), forwarded)).1
    }

    async fn output(forwarded: &mut mpsc::Receiver<FromDaemon>) -> Option<Bytes> {
        let FromDaemon::Output { bytes, .. } = forwarded.recv().await? else { return None };
        Some(bytes)
    }

    #[tokio::test]
    async fn a_line_that_is_long_or_slow_goes_out_in_pieces_with_one_label() {
        let long = format!("{}\n", "x".repeat(3 * CHUNK_BYTES));
        let pieces = pump_beside(false, async |pipe, mut forwarded| {
            pipe.write_all(b"whole\nslow").await.unwrap();
            assert_eq!(output(&mut forwarded).await.unwrap(), "0: whole\n");
            assert_eq!(output(&mut forwarded).await.unwrap(), "0: slow");
            let rest = format!("ly\n{long}");
            let write = async move { pipe.write_all(rest.as_bytes()).await.unwrap() };
            let read = async {
                let mut pieces = Vec::new();
                while let Some(piece) = output(&mut forwarded).await {
                    pieces.push(piece);
                }
                pieces
            };
            tokio::join!(write, read).1
        });
        let pieces = pieces.await;
        assert!(pieces.concat() == format!("ly\n0: {long}").as_bytes());
        assert!(pieces.iter().all(|piece| piece.len() <= 2 * CHUNK_BYTES + 3));
    }

    #[tokio::test]
    async fn output_after_a_task_ends_is_read_until_a_pause_or_the_chunk_limit() {
        for (lines, expected) in [(3, 3), (2 * LAST_OUTPUT_CHUNKS, LAST_OUTPUT_CHUNKS)] {
            let count = pump_beside(true, async |pipe, mut forwarded| {
                let mut count = 0;
                loop {
                    if count < lines {
                        // Ignore the error that this write gives once the pump has stopped.
                        let _ = pipe.write_all(b"line\n").await;
                    }
                    if output(&mut forwarded).await.is_none() {
                        return count;
                    }
                    count += 1;
                }
            });
            assert_eq!(count.await, expected);
        }
    }
}
