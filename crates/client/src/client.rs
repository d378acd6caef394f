//! Sends requests to the cluster, through the Unix socket of any daemon on this machine.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_executor::attempt::job_dir::JobDir;
use anthill_protocol::api::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::message::{ClientRequest, MAX_ANSWER_BYTES};
use anthill_protocol::rpc::request::{Answer, ApiError, FromResponse, JobAction, Request};
use anthill_protocol::{JobId, Name};
use anthill_transport::link;
use tokio::signal::unix::{SignalKind, signal};

use crate::deployment::local::{LocalCluster, is_trusted};
use crate::deployment::machine::{Daemon, Machine, PLUGINS_DIR};
use crate::upgrade_check;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long to retry a request while daemons are busy, or drop the connection as they do when
/// killed.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// How long `wait` keeps trying after the cluster stops responding.
const WAIT_OUTAGE_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Why a daemon gave no response.
pub(crate) enum NoResponse {
    NotListening,
    Busy,
    OverLimit(String),
    /// The connection was lost or timed out, so the request may have been carried out.
    Dropped,
}

/// Sends a request once to the daemon whose directory is `dir`, and reads the response.
pub(crate) async fn exchange(dir: &Path, asked: &ClientRequest) -> Result<Answer, NoResponse> {
    let refused = |why: &str| Ok(Err(ApiError::Forbidden(format!("{} {why}", dir.display()))));
    let mut socket = match anthill_agent::connection::local_socket::connect(dir).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return refused("belongs to another user");
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(NoResponse::Busy),
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            return Err(NoResponse::OverLimit(error.to_string()));
        }
        socket => socket.map_err(|_| NoResponse::NotListening)?,
    };
    // A submission carries the user's environment, so it may only go to a daemon run by root or by
    // the same user. The same goes for a token.
    let trusted = socket.peer_cred().is_ok_and(|daemon| is_trusted(daemon.uid()));
    if !trusted && (matches!(asked.request, Request::Submit { .. }) || asked.token.is_some()) {
        return refused("belongs to another user, so it cannot run your jobs");
    }
    let talk = async {
        // Ignore a failed send: a daemon that rejects a request before reading all of it still
        // replies with the reason.
        let _ = link::send(&mut socket, asked).await;
        link::receive(&mut socket, MAX_ANSWER_BYTES).await
    };
    let answer = tokio::time::timeout(RESPONSE_TIMEOUT, talk).await;
    answer.ok().and_then(Result::ok).ok_or(NoResponse::Dropped)
}

/// The cluster that commands go to: a local one, or the one that this machine is enrolled in.
pub enum Deployment {
    Local(LocalCluster),
    Enrolled(Box<Machine>),
}

/// A client of the cluster, which tries each daemon on this machine in turn.
pub struct Client {
    pub deployment: Deployment,
    /// The collector that must answer, if the user named one.
    collector: Option<Name>,
}

impl From<&LocalCluster> for Client {
    fn from(cluster: &LocalCluster) -> Self {
        Self { deployment: Deployment::Local(cluster.clone()), collector: None }
    }
}

impl Client {
    pub fn find(collector: Option<Name>) -> anyhow::Result<Self> {
        let deployment = match Machine::find()? {
            machine if machine.is_enrolled() => Deployment::Enrolled(machine.into()),
            _ => Deployment::Local(LocalCluster::find()?),
        };
        Ok(Self { deployment, collector })
    }

    pub fn plugins_dir(&self) -> PathBuf {
        match &self.deployment {
            Deployment::Local(cluster) => cluster.dir().join(PLUGINS_DIR),
            Deployment::Enrolled(machine) => machine.plugins_dir(),
        }
    }

    pub fn local(&self) -> Option<&LocalCluster> {
        match &self.deployment {
            Deployment::Local(cluster) => Some(cluster),
            Deployment::Enrolled(_) => None,
        }
    }

    /// Returns the directories of the collectors on this machine that may answer.
    pub fn collector_dirs(&self) -> Vec<PathBuf> {
        let is_selected =
            |dir: &PathBuf| self.collector.as_ref().is_none_or(|name| dir.ends_with(name.as_str()));
        match &self.deployment {
            Deployment::Local(cluster) => cluster.collector_dirs().filter(is_selected).collect(),
            Deployment::Enrolled(machine) => vec![machine.dir(Daemon::Collector)],
        }
    }

    /// Returns the daemons' directories in the order to try them. On an enrolled machine the
    /// collector comes first, because only it can establish that root is an admin.
    fn daemon_dirs(&self) -> Vec<PathBuf> {
        let collectors = self.collector_dirs();
        match &self.deployment {
            Deployment::Local(_) if self.collector.is_some() && !collectors.is_empty() => {
                collectors
            }
            Deployment::Local(cluster) => cluster.node_dirs().chain(collectors).collect(),
            Deployment::Enrolled(machine) => {
                [collectors, vec![machine.dir(Daemon::Agent)]].concat()
            }
        }
    }

    /// Sends a request and returns the response. Fails if a daemon is too old for any part of it.
    pub async fn request<T: FromResponse>(&self, request: Request) -> Result<T, ApiError> {
        if let Some(part) = upgrade_check::newer_part(&request) {
            // The first release cannot read a request for the budgets, so that request shows
            // whether a daemon of that release handles this client's requests.
            self.send(Request::Budgets, part).await?;
        }
        T::from_response(self.send(request, "this command").await?)
    }

    /// Sends a request, retrying while the daemons are busy or restarting. `what` names the request
    /// if a daemon is too old for it.
    async fn send(&self, request: Request, what: &str) -> Answer {
        let token = std::env::var("ANTHILL_TOKEN").ok().map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && self.local().is_none());
        if matches!(request, Request::Act { action: JobAction::Cancel | JobAction::Requeue, .. })
            && JobDir::current().is_some()
        {
            // A job that cancels or requeues itself may get SIGTERM before the response arrives,
            // which would make this command look as if it had failed. Ignore SIGTERM from here on;
            // the job's SIGKILL still follows.
            drop(signal(SignalKind::terminate()));
        }
        let asked = ClientRequest { request, collector: self.collector.clone(), token };
        let since = Instant::now();
        let mut may_have_arrived = false;
        let why = 'tries: loop {
            // If a local cluster has no collector left, fail at once. An agent would take seconds
            // to discover that every collector is gone.
            if self.local().is_some_and(|cluster| cluster.is_running() && !cluster.has_collector())
            {
                break self.unreachable_reason();
            }
            let mut is_busy = false;
            let mut limit = None;
            for dir in self.daemon_dirs() {
                let answer = exchange(&dir, &asked).await;
                match answer.map(|it| it.map_err(|error| upgrade_check::explain(error, what))) {
                    Ok(Err(ApiError::NotNow(why))) => break 'tries why,
                    Ok(Err(ApiError::Unavailable(why))) => {
                        may_have_arrived = true;
                        break 'tries why;
                    }
                    Ok(answer) => return answer,
                    Err(NoResponse::Dropped) => may_have_arrived = true,
                    Err(NoResponse::Busy) => is_busy = true,
                    Err(NoResponse::OverLimit(why)) => {
                        is_busy = true;
                        limit = Some(why);
                    }
                    Err(NoResponse::NotListening) => {}
                }
            }
            if !(is_busy || may_have_arrived) || since.elapsed() > RETRY_TIMEOUT {
                break limit.unwrap_or_else(|| self.unreachable_reason());
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        };
        Err(ApiError::Unavailable(match asked.request {
            Request::Submit { .. } if may_have_arrived => {
                format!("{why}; the job may have been queued, so check `anthill jobs --all` first")
            }
            Request::Administer { .. }
            | Request::Act { .. }
            | Request::Reserve { .. }
            | Request::Rebook { .. }
                if may_have_arrived =>
            {
                format!("{why}; the change may still take effect")
            }
            _ => why,
        }))
    }

    fn unreachable_reason(&self) -> String {
        let cluster = match &self.deployment {
            Deployment::Local(cluster) => cluster,
            Deployment::Enrolled(machine) => {
                let daemons = [Daemon::Agent, Daemon::Collector].into_iter();
                let daemon = daemons
                    .min_by_key(|&one| (!machine.is_running(one), !machine.dir(one).exists()));
                let (runs, name) =
                    daemon.map_or((false, ""), |one| (machine.is_running(one), one.name()));
                return match (machine.has_systemd(), runs) {
                    (true, _) => format!(
                        "this machine's {name} does not answer; see `systemctl status anthill-{name}`"
                    ),
                    (false, true) => {
                        format!("this machine's {name} is running, but does not answer")
                    }
                    (false, false) => format!(
                        "this machine's {name} does not answer, because `anthill {name}` is not running"
                    ),
                };
            }
        };
        let dir = cluster.dir().display();
        let why = match &self.collector {
            _ if !cluster.is_running() => {
                return format!("no cluster is running in {dir}; start one with `anthill up`");
            }
            _ if !cluster.has_collector() => "no collector is running".into(),
            Some(name) => format!("{name} does not answer"),
            None => "no daemon answers".into(),
        };
        format!("the cluster in {dir} is unreachable because {why}; try `anthill up`")
    }

    /// Returns whether the cluster may respond again without anyone having to start it.
    pub fn may_recover(&self) -> bool {
        self.local().is_none_or(LocalCluster::is_running)
    }

    /// Returns every job that matches the filter, oldest first.
    pub async fn jobs(&self, mut filter: JobFilter) -> Result<Vec<JobView>, ApiError> {
        let mut jobs = Vec::new();
        loop {
            let page: Vec<JobView> = self.request(Request::Jobs(filter.clone())).await?;
            filter.before = page.get(MAX_JOBS_PER_PAGE - 1).map(|job| job.id);
            jobs.extend(page);
            if filter.before.is_none() {
                jobs.reverse();
                return Ok(jobs);
            }
        }
    }

    /// Waits for a job to finish, across restarts of the agent and the collector. Meanwhile,
    /// `watch` is called with the job about once a second.
    pub async fn wait(
        &self,
        id: JobId,
        mut watch: impl FnMut(&JobView),
    ) -> Result<Box<JobView>, ApiError> {
        let mut answered_at = Instant::now();
        loop {
            match self.request::<Box<JobView>>(Request::Wait(id)).await {
                Ok(job) if job.state.is_finished() => return Ok(job),
                Ok(job) => {
                    watch(&job);
                    answered_at = Instant::now();
                }
                Err(ApiError::Unavailable(_))
                    if answered_at.elapsed() < WAIT_OUTAGE_TIMEOUT && self.may_recover() =>
                {
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
                Err(refusal) => return Err(refusal),
            }
        }
    }
}
