//! The directories, sockets and environment through which the agent, the supervisor and the job
//! communicate. An attempt is one run of a job, which has several if it is requeued.

pub(crate) mod agent_request;
pub mod attempt_dir;
pub mod environment;
pub mod foreground;
pub mod job_dir;
pub(crate) mod mpi_support;

use anthill_protocol::AttemptId;

/// The span in which the agent and the supervisor log about one attempt. It is at debug level, so
/// it costs nothing by default.
pub fn span(attempt: AttemptId) -> tracing::Span {
    tracing::debug_span!("attempt", job = %attempt.job, number = attempt.number)
}
