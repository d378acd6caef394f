//! The launcher's state while a step's tasks run: it answers their PMI requests, and decides from
//! their exits when and how the step ends.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anthill_transport::error::LinkError;
use anthill_transport::link;
use nix::libc::{SIGKILL, SIGTERM};
use tokio::io::WriteHalf;
use tokio::time::Instant;

use super::pmi::{PmiResponse, PmiServer};
use super::pmix::{PmixExchange, PmixOutcome, PmixRequest};
use super::route::JobRoute;
use super::wire::{FromDaemon, StepConnection, ToDaemon};
use crate::attempt::job_dir::{ENDS_STEP, OUT_OF_MEMORY};
use crate::os::signals;

/// The time between SIGTERM and SIGKILL for the remaining tasks, after one has failed.
const GRACE_PERIOD: Duration = Duration::from_secs(2);
/// How long an abort through PMIx waits for another failure to be reported. Open MPI aborts when it
/// loses a peer, and the peer's death is then the cause to name.
const ABORT_DELAY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct StepResult {
    pub exit_code: i32,
    pub reason: Option<String>,
}

/// The step's tasks on one node.
pub(super) struct NodeTasks {
    pub(super) share: usize,
    pub(super) first_rank: u32,
    pub(super) running: usize,
    pub(super) connection: WriteHalf<StepConnection>,
}

pub(super) struct RunningStep<'a> {
    pub(super) route: &'a JobRoute,
    pub(super) parts: Vec<NodeTasks>,
    pub(super) pmi: PmiServer,
    pub(super) pmix: PmixExchange,
    /// The first abort through PMIx, with the time at which it takes effect.
    pub(super) abort: Option<(Instant, StepResult)>,
    pub(super) is_ranked: bool,
    pub(super) keeps_going: bool,
    pub(super) takes_highest: bool,
    /// A rank that has exited without ending the step, and so will never reach a barrier.
    pub(super) exited_rank: Option<(usize, u32)>,
    pub(super) failure: Option<StepResult>,
    pub(super) is_ending: bool,
    pub(super) kill_at: Option<Instant>,
}

impl RunningStep<'_> {
    /// Sends a message to one node. A failed connection is reported by its reader instead.
    pub(super) async fn send(&mut self, part: usize, message: &ToDaemon) {
        let _ = link::send(&mut self.parts[part].connection, message).await;
    }

    pub(super) async fn signal(&mut self, number: i32) {
        for part in 0..self.parts.len() {
            self.send(part, &ToDaemon::Signal(number as u8)).await;
        }
    }

    /// Stops the tasks. The first failure becomes the step's result.
    pub(super) async fn end(&mut self, result: StepResult) {
        self.failure.get_or_insert(result);
        if !std::mem::replace(&mut self.is_ending, true) {
            self.kill_at = Some(Instant::now() + GRACE_PERIOD);
            self.signal(SIGTERM).await;
        }
    }

    fn rank_failure(&self, part: usize, rank: u32, exit_code: i32, what: &str) -> StepResult {
        let node = self.route.node(self.parts[part].share);
        StepResult {
            exit_code,
            reason: self.is_ranked.then(|| format!("rank {rank} on {node} {what}")),
        }
    }

    pub(super) async fn on_message(&mut self, part: usize, message: Result<FromDaemon, LinkError>) {
        let NodeTasks { share, first_rank, running, .. } = self.parts[part];
        match message {
            Ok(FromDaemon::Pmix(request)) => self.on_pmix_request(part, request).await,
            Ok(FromDaemon::Pmi { task, line }) => {
                self.on_pmi_request(part, first_rank + task as u32, &line).await
            }
            Ok(FromDaemon::Exit { task, status }) => {
                self.parts[part].running = running.saturating_sub(1);
                self.on_exit(part, first_rank + task as u32, ExitStatus::from_raw(status)).await;
            }
            Err(_) if running > 0 => {
                self.parts[part].running = 0;
                let reason = format!(
                    "the tasks on {} were lost, or the job has ended there",
                    self.route.node(share)
                );
                self.end(StepResult { exit_code: 1, reason: Some(reason) }).await;
            }
            _ => {}
        }
        if let Some((part, rank)) = self.exited_rank
            && (self.pmi.is_waiting() || self.pmix.is_waiting_for(rank))
        {
            self.end(self.rank_failure(
                part,
                rank,
                1,
                "exited while the others were waiting for it",
            ))
            .await;
        }
    }

    fn is_in_mpi(&self, rank: u32) -> bool {
        self.pmi.is_active(rank) || self.pmix.is_active(rank)
    }

    async fn on_exit(&mut self, part: usize, rank: u32, status: ExitStatus) {
        let has_flag = |flag: i32| status.into_raw() & flag != 0;
        let killed = |reason: String| StepResult { exit_code: 128 + SIGKILL, reason: Some(reason) };
        let failure = match (status.code(), status.signal()) {
            _ if has_flag(OUT_OF_MEMORY) => {
                let node = self.route.node(self.parts[part].share);
                killed(format!("the step went over its memory limit on {node}"))
            }
            _ if has_flag(ENDS_STEP) => killed("the step was cancelled".into()),
            (_, Some(number)) => self.rank_failure(
                part,
                rank,
                128 + number,
                &format!("was killed by {}", signals::name(number)),
            ),
            (Some(code @ 1..), _) => {
                self.rank_failure(part, rank, code, &format!("exited with code {code}"))
            }
            _ if self.is_ranked && self.is_in_mpi(rank) => {
                self.rank_failure(part, rank, 1, "exited without calling MPI_Finalize")
            }
            _ => return self.exited_rank = Some((part, rank)),
        };
        if self.keeps_going && !has_flag(ENDS_STEP) && !self.is_in_mpi(rank) {
            self.exited_rank = Some((part, rank));
            let counts = self.takes_highest && !self.is_ending;
            self.failure.take_if(|first| counts && first.exit_code < failure.exit_code);
            self.failure.get_or_insert(failure);
        } else {
            self.end(failure).await;
        }
    }

    async fn on_pmi_request(&mut self, part: usize, rank: u32, line: &str) {
        match self.pmi.handle_request(rank, line) {
            PmiResponse::Answers(answers) => {
                for (rank, line) in answers {
                    let part = self.parts.partition_point(|part| part.first_rank <= rank) - 1;
                    let task = (rank - self.parts[part].first_rank) as usize;
                    self.send(part, &ToDaemon::Pmi { task, line }).await;
                }
            }
            PmiResponse::Abort { exit_code } => self.end(self.aborted(part, rank, exit_code)).await,
        }
    }

    fn aborted(&self, part: usize, rank: u32, exit_code: i32) -> StepResult {
        let status = Some(exit_code & 0xff).filter(|&code| code > 0).unwrap_or(1);
        self.rank_failure(part, rank, status, &format!("called MPI_Abort with code {exit_code}"))
    }

    async fn on_pmix_request(&mut self, part: usize, request: PmixRequest) {
        match self.pmix.handle_request(part, request) {
            PmixOutcome::Replies(replies) => {
                for (part, reply) in replies {
                    self.send(part, &ToDaemon::Pmix(reply)).await;
                }
            }
            PmixOutcome::Abort { rank, exit_code } => {
                let result = self.aborted(part, rank, exit_code);
                self.abort.get_or_insert((Instant::now() + ABORT_DELAY, result));
            }
            // Without a server, each of several ranks would go on as rank 0 of 1.
            PmixOutcome::Failed(why) if self.is_ranked => {
                let node = self.route.node(self.parts[part].share);
                let reason = Some(format!("PMIx failed on {node}: {why}"));
                self.end(StepResult { exit_code: 1, reason }).await;
            }
            PmixOutcome::Failed(_) => {}
        }
    }

    pub(super) fn abort_at(&self) -> Option<Instant> {
        self.abort.as_ref().map(|(at, _)| *at)
    }

    pub(super) async fn finish_abort(&mut self) {
        if let Some((_, result)) = self.abort.take() {
            self.end(result).await;
        }
    }
}
