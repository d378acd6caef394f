//! Puts requests to the cluster, through the socket of any of this machine's agents.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use anthill_protocol::JobId;
use anthill_protocol::link;
use anthill_protocol::message::MAX_ANSWER_BYTES;
use anthill_protocol::request::{
    Answer, FromResponse, JobFilter, MAX_JOBS_PER_PAGE, Refusal, Request,
};
use anthill_protocol::view::JobView;

use crate::local::{LocalCluster, is_trusted};

const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// How long to repeat a request while agents are busy, or drop it as they do when killed.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How long `wait` bears with a cluster that has stopped answering.
const WAIT_PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) enum Unanswered {
    NotListening,
    Busy,
    /// It may have been carried out.
    Dropped,
}

/// One try, at one agent.
pub(crate) async fn exchange(agent_dir: &Path, request: &Request) -> Result<Answer, Unanswered> {
    let refused = |why: &str| Ok(Err(Refusal::Forbidden(format!("{} {why}", agent_dir.display()))));
    let mut socket = match anthill_agent::socket::connect(agent_dir).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return refused("belongs to another user");
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Unanswered::Busy),
        socket => socket.map_err(|_| Unanswered::NotListening)?,
    };
    // A job carries the submitter's environment, which is for root's agent or their own alone.
    let trusted = socket.peer_cred().is_ok_and(|agent| is_trusted(agent.uid()));
    if !trusted && matches!(request, Request::Submit { .. }) {
        return refused("belongs to another user, so it cannot run your jobs");
    }
    let talk = async {
        // An agent that refuses a request half way still says why.
        let _ = link::send(&mut socket, request).await;
        link::receive(&mut socket, MAX_ANSWER_BYTES).await
    };
    let answer = tokio::time::timeout(ANSWER_DEADLINE, talk).await;
    answer.ok().and_then(Result::ok).ok_or(Unanswered::Dropped)
}

impl LocalCluster {
    pub(crate) async fn ask<T: FromResponse>(&self, request: Request) -> Result<T, Refusal> {
        let since = Instant::now();
        let (mut worth_retrying, mut may_have_arrived) = (false, false);
        let mut why = None;
        // An agent would take seconds to find out that the collector is gone.
        'tries: while self.collector_runs() || !self.is_running() {
            for agent in self.node_dirs() {
                match exchange(&agent, &request).await {
                    Ok(Err(Refusal::Unavailable(said))) => {
                        (why, may_have_arrived) = (self.collector_runs().then_some(said), true);
                        break 'tries;
                    }
                    Ok(answer) => return T::from_response(answer?),
                    Err(Unanswered::Dropped) => (worth_retrying, may_have_arrived) = (true, true),
                    Err(Unanswered::Busy) => worth_retrying = true,
                    Err(Unanswered::NotListening) => {}
                }
            }
            if !worth_retrying || since.elapsed() > RETRY_FOR {
                break;
            }
            tokio::time::sleep(PAUSE).await;
        }
        let mut why = why.unwrap_or_else(|| self.why_unreachable());
        if may_have_arrived && matches!(request, Request::Submit { .. }) {
            why.push_str("; the job may have been queued, so check `anthill jobs --all` first");
        }
        Err(Refusal::Unavailable(why))
    }

    fn why_unreachable(&self) -> String {
        let dir = self.dir().display();
        if !self.is_running() {
            return format!("no cluster is running in {dir}; start one with `anthill up`");
        }
        let why =
            if self.collector_runs() { "no agent answers" } else { "its collector has stopped" };
        format!("the cluster in {dir} is unreachable because {why}; try `anthill up`")
    }

    /// Every job that the filter selects, oldest first.
    pub(crate) async fn jobs(&self, mut filter: JobFilter) -> Result<Vec<JobView>, Refusal> {
        let mut jobs = Vec::new();
        loop {
            let page: Vec<JobView> = self.ask(Request::Jobs(filter.clone())).await?;
            filter.before = page.get(MAX_JOBS_PER_PAGE - 1).map(|job| job.id);
            jobs.extend(page);
            if filter.before.is_none() {
                jobs.reverse();
                return Ok(jobs);
            }
        }
    }

    /// Waits for a job to finish, through restarts of the agent and the collector. `watch` sees
    /// the job about once a second meanwhile.
    pub(crate) async fn wait(
        &self,
        id: JobId,
        mut watch: impl FnMut(&JobView),
    ) -> Result<Box<JobView>, Refusal> {
        let mut answered_at = Instant::now();
        loop {
            match self.ask::<Box<JobView>>(Request::Wait(id)).await {
                Ok(job) if job.state.is_finished() => return Ok(job),
                Ok(job) => {
                    watch(&job);
                    answered_at = Instant::now();
                }
                Err(Refusal::Unavailable(_))
                    if answered_at.elapsed() < WAIT_PATIENCE && self.is_running() =>
                {
                    tokio::time::sleep(PAUSE).await;
                }
                Err(refusal) => return Err(refusal),
            }
        }
    }
}
