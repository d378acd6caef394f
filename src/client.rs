//! Puts requests to the cluster, through the socket of any of this machine's daemons.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anthill_agent::JobDir;
use anthill_protocol::link;
use anthill_protocol::message::{Asked, MAX_ANSWER_BYTES};
use anthill_protocol::request::{Action, Answer, FromResponse, Refusal, Request};
use anthill_protocol::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, Name};
use tokio::signal::unix::{SignalKind, signal};

use crate::local::{LocalCluster, is_trusted};
use crate::machine::{Daemon, Machine, PLUGINS};

const ANSWER_DEADLINE: Duration = Duration::from_secs(60);
/// How long to repeat a request while daemons are busy, or drop it as they do when killed.
const RETRY_FOR: Duration = Duration::from_secs(10);
/// How long `wait` bears with a cluster that has stopped answering.
const WAIT_PATIENCE: Duration = Duration::from_secs(300);
const PAUSE: Duration = Duration::from_millis(200);

pub(crate) enum Unanswered {
    NotListening,
    Busy,
    TurnedAway(String),
    /// It may have been carried out.
    Dropped,
}

/// One try, at the daemon whose folder is `dir`.
pub(crate) async fn exchange(dir: &Path, asked: &Asked) -> Result<Answer, Unanswered> {
    let refused = |why: &str| Ok(Err(Refusal::Forbidden(format!("{} {why}", dir.display()))));
    let mut socket = match anthill_agent::socket::connect(dir).await {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return refused("belongs to another user");
        }
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Err(Unanswered::Busy),
        Err(error) if error.kind() == ErrorKind::ResourceBusy => {
            return Err(Unanswered::TurnedAway(error.to_string()));
        }
        socket => socket.map_err(|_| Unanswered::NotListening)?,
    };
    // A job carries the submitter's environment, which is for root's daemon or their own alone.
    let trusted = socket.peer_cred().is_ok_and(|daemon| is_trusted(daemon.uid()));
    if !trusted && (matches!(asked.request, Request::Submit { .. }) || asked.token.is_some()) {
        return refused("belongs to another user, so it cannot run your jobs");
    }
    let talk = async {
        // A daemon that refuses a request half way still says why.
        let _ = link::send(&mut socket, asked).await;
        link::receive(&mut socket, MAX_ANSWER_BYTES).await
    };
    let answer = tokio::time::timeout(ANSWER_DEADLINE, talk).await;
    answer.ok().and_then(Result::ok).ok_or(Unanswered::Dropped)
}

pub(crate) enum Site {
    Local(LocalCluster),
    Enrolled(Box<Machine>),
}

pub(crate) struct Client {
    pub(crate) site: Site,
    /// The one that must answer, if any.
    collector: Option<Name>,
}

impl From<&LocalCluster> for Client {
    fn from(cluster: &LocalCluster) -> Self {
        Self { site: Site::Local(cluster.clone()), collector: None }
    }
}

impl Client {
    pub(crate) fn find(collector: Option<Name>) -> anyhow::Result<Self> {
        let site = match Machine::find()? {
            machine if machine.is_enrolled() => Site::Enrolled(machine.into()),
            _ => Site::Local(LocalCluster::find()?),
        };
        Ok(Self { site, collector })
    }

    pub(crate) fn plugins_dir(&self) -> PathBuf {
        match &self.site {
            Site::Local(cluster) => cluster.dir().join(PLUGINS),
            Site::Enrolled(machine) => machine.plugins_dir(),
        }
    }

    pub(crate) fn local(&self) -> Option<&LocalCluster> {
        match &self.site {
            Site::Local(cluster) => Some(cluster),
            Site::Enrolled(_) => None,
        }
    }

    /// The folders of the collectors on this machine that may answer.
    pub(crate) fn collector_dirs(&self) -> Vec<PathBuf> {
        let is_meant =
            |dir: &PathBuf| self.collector.as_ref().is_none_or(|name| dir.ends_with(name.as_str()));
        match &self.site {
            Site::Local(cluster) => cluster.collector_dirs().filter(is_meant).collect(),
            Site::Enrolled(machine) => vec![machine.dir(Daemon::Collector)],
        }
    }

    /// A machine's own collector comes first, since only it can tell that root is an admin.
    fn daemon_dirs(&self) -> Vec<PathBuf> {
        let collectors = self.collector_dirs();
        match &self.site {
            Site::Local(_) if self.collector.is_some() && !collectors.is_empty() => collectors,
            Site::Local(cluster) => cluster.node_dirs().chain(collectors).collect(),
            Site::Enrolled(machine) => [collectors, vec![machine.dir(Daemon::Agent)]].concat(),
        }
    }

    pub(crate) async fn ask<T: FromResponse>(&self, request: Request) -> Result<T, Refusal> {
        let token = std::env::var("ANTHILL_TOKEN").ok().map(|token| token.trim().to_owned());
        let token = token.filter(|token| !token.is_empty() && self.local().is_none());
        if matches!(request, Request::Act { action: Action::Cancel | Action::Requeue, .. })
            && JobDir::current().is_some()
        {
            // A job that stops itself gets SIGTERM, maybe before our answer, and would think that
            // we had failed. The handler stays, and the job's SIGKILL still follows.
            drop(signal(SignalKind::terminate()));
        }
        let asked = Asked { request, collector: self.collector.clone(), token };
        let (since, mut may_have_arrived) = (Instant::now(), false);
        let why = 'tries: loop {
            // An agent would take seconds to find out that every collector is gone.
            if self.local().is_some_and(|cluster| cluster.is_running() && !cluster.has_collector())
            {
                break self.why_unreachable();
            }
            let (mut is_busy, mut limit) = (false, None);
            for dir in self.daemon_dirs() {
                match exchange(&dir, &asked).await {
                    Ok(Err(Refusal::NotNow(why))) => break 'tries why,
                    Ok(Err(Refusal::Unavailable(why))) => {
                        may_have_arrived = true;
                        break 'tries why;
                    }
                    Ok(answer) => return T::from_response(answer?),
                    Err(Unanswered::Dropped) => may_have_arrived = true,
                    Err(Unanswered::Busy) => is_busy = true,
                    Err(Unanswered::TurnedAway(why)) => (is_busy, limit) = (true, Some(why)),
                    Err(Unanswered::NotListening) => {}
                }
            }
            if !(is_busy || may_have_arrived) || since.elapsed() > RETRY_FOR {
                break limit.unwrap_or_else(|| self.why_unreachable());
            }
            tokio::time::sleep(PAUSE).await;
        };
        Err(Refusal::Unavailable(match asked.request {
            Request::Submit { .. } if may_have_arrived => {
                format!("{why}; the job may have been queued, so check `anthill jobs --all` first")
            }
            Request::Administer { .. }
            | Request::Act { .. }
            | Request::Reserve { .. }
            | Request::Rebook { .. }
                if may_have_arrived =>
            {
                format!("{why}; the change may yet take effect")
            }
            _ => why,
        }))
    }

    fn why_unreachable(&self) -> String {
        let cluster = match &self.site {
            Site::Local(cluster) => cluster,
            Site::Enrolled(machine) => {
                let daemons = [Daemon::Agent, Daemon::Collector].into_iter();
                let daemon =
                    daemons.min_by_key(|&one| (!machine.runs(one), !machine.dir(one).exists()));
                let (runs, name) =
                    daemon.map_or((false, ""), |one| (machine.runs(one), one.name()));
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

    /// Whether an answer may come later, without anyone starting the cluster.
    pub(crate) fn may_return(&self) -> bool {
        self.local().is_none_or(LocalCluster::is_running)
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
                    if answered_at.elapsed() < WAIT_PATIENCE && self.may_return() =>
                {
                    tokio::time::sleep(PAUSE).await;
                }
                Err(refusal) => return Err(refusal),
            }
        }
    }
}
