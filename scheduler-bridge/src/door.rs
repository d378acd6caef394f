//! The one door: every request, from any front, is authorised and answered here.
//!
//! Admins see and may cancel every job, and other users their own. Someone else's job is
//! answered as if it did not exist.

use std::collections::BTreeMap;
use std::time::Duration;

use anthill_collector::History;
use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{
    Answer, JobFilter, MAX_JOBS_PER_PAGE, Query, Refusal, Request, Response,
};
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, Name};
use anthill_scheduler::Event;
use jiff::Timestamp;

use crate::tokens::{CODE_SECONDS, COOKIE_SECONDS};
use crate::{Bridge, Caller, Purpose};

const WAIT_ROUND: Duration = Duration::from_secs(1);

impl Bridge {
    /// Who holds this cookie or API token.
    pub fn authenticate(&self, purpose: Purpose, token: &str) -> Option<Caller> {
        let user = self.tokens.check(purpose, token, Timestamp::now())?;
        Some(Caller { user, read_only: purpose != Purpose::Api })
    }

    /// Trades a sign-in code for a cookie, and tells how many seconds that will last.
    pub fn redeem(&self, code: &str) -> Option<(String, u64)> {
        let user = self.authenticate(Purpose::Code, code)?.user;
        Some((
            self.tokens.issue(Purpose::Cookie, &user, COOKIE_SECONDS, Timestamp::now()),
            COOKIE_SECONDS,
        ))
    }

    pub async fn handle(&self, caller: &Caller, request: Request) -> Answer {
        use Request::{Cancel, SignIn, Submit, Token};
        if caller.read_only
            && matches!(request, Submit { .. } | Cancel(_) | SignIn(_) | Token { .. })
        {
            return Err(Refusal::Forbidden(
                "a cookie only reads, so this needs a bearer token".into(),
            ));
        }
        let issue =
            |purpose, seconds| self.tokens.issue(purpose, &caller.user, seconds, Timestamp::now());
        Ok(match request {
            Request::Status => Response::Status(self.status()),
            Request::Nodes => Response::Nodes(self.node_views(|job| self.may_see(caller, job))),
            Submit { id, mut spec } => {
                spec.resources.shares_cpus &= self.is_admin(caller);
                self.decisions.scheduler().admits(&spec)?;
                let event = Event::Submit { request: id, user: caller.user.clone(), spec };
                let job = self.decisions.commit(event).await?;
                let job = job.ok_or_else(|| Refusal::Invalid("the queue created no job".into()))?;
                Response::Job(self.job_view(&self.record(caller, job).await?).into())
            }
            Cancel(jobs) => Response::Jobs(self.cancel(caller, jobs).await?),
            Request::Jobs(filter) => Response::Jobs(self.jobs(caller, filter).await?),
            Request::Record(id) => {
                Response::Job(self.job_view(&self.record(caller, id).await?).into())
            }
            Request::Job(id) => {
                let record = self.record(caller, id).await?;
                let mut view = self.job_view(&record);
                let described = move |history: &History| {
                    Ok(history.describe(&record, &mut view).map(|()| view)?)
                };
                Response::Job(self.with_history(described).await?.into())
            }
            Request::Wait(id) => Response::Job(self.wait(caller, id).await?.into()),
            Request::Profile(id) => {
                let record = self.record(caller, id).await?;
                let view = self.job_view(&record);
                Response::Profile(
                    self.with_history(move |history| history.profile(&record, view)).await?.into(),
                )
            }
            Request::Query(query) => Response::Series(self.query(caller, query).await?),
            SignIn(job) => {
                let page = match job {
                    Some(id) => self.job_url(self.record(caller, id).await?.id),
                    None => format!("{}/", self.config.url),
                };
                Response::Text(format!("{page}?code={}", issue(Purpose::Code, CODE_SECONDS)))
            }
            Token { lifetime_seconds } => Response::Text(issue(Purpose::Api, lifetime_seconds)),
        })
    }

    /// Runs `work` off the async threads.
    pub(crate) async fn with_history<T: Send + 'static>(
        &self,
        work: impl FnOnce(&History) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let history = self.history.clone();
        let done = tokio::task::spawn_blocking(move || work(&history)).await;
        done.map_err(|error| Refusal::Invalid(format!("the collector failed: {error}")))?
    }

    fn is_admin(&self, caller: &Caller) -> bool {
        caller.user.uid == 0 || self.config.admins.contains(&caller.user.uid)
    }

    fn may_see(&self, caller: &Caller, job: &JobRecord) -> bool {
        self.is_admin(caller) || job.user.uid == caller.user.uid
    }

    /// The replicated state comes first: a job leaves it only once history has its last record.
    async fn record(&self, caller: &Caller, id: JobId) -> Result<JobRecord, Refusal> {
        let current = self.decisions.scheduler().jobs().get(&id).map(|job| job.record.clone());
        let record = match current {
            Some(record) => Some(record),
            None => self.with_history(move |history| Ok(history.job(id)?)).await?,
        };
        record.filter(|record| self.may_see(caller, record)).ok_or(Refusal::NoSuchJob(id))
    }

    /// Cancels all of `jobs`, or none if one is unknown. Returns them as they were.
    async fn cancel(&self, caller: &Caller, jobs: Vec<JobId>) -> Result<Vec<JobView>, Refusal> {
        let mut views = Vec::new();
        for &id in &jobs {
            views.push(self.job_view(&self.record(caller, id).await?));
        }
        if views.iter().any(|job| !job.state.is_finished()) {
            self.decisions.commit(Event::Cancel { jobs, by: caller.user.name.clone() }).await?;
        }
        Ok(views)
    }

    async fn wait(&self, caller: &Caller, id: JobId) -> Result<JobView, Refusal> {
        self.record(caller, id).await?;
        let is_finished = |_: &()| {
            self.decisions
                .scheduler()
                .jobs()
                .get(&id)
                .is_none_or(|job| job.record.state.is_finished())
        };
        let mut changes = self.decisions.changes();
        let _ = tokio::time::timeout(WAIT_ROUND, changes.wait_for(is_finished)).await;
        Ok(self.job_view(&self.record(caller, id).await?))
    }

    async fn jobs(&self, caller: &Caller, filter: JobFilter) -> Result<Vec<JobView>, Refusal> {
        let user = match filter.user {
            _ if self.is_admin(caller) => filter.user,
            Some(other) if other != caller.user.name => return Ok(Vec::new()),
            _ => Some(caller.user.name.clone()),
        };
        let before = filter.before.unwrap_or(JobId(u64::MAX));
        let limit = filter.limit.unwrap_or(MAX_JOBS_PER_PAGE).min(MAX_JOBS_PER_PAGE);
        let mut records: BTreeMap<JobId, JobRecord> = {
            let scheduler = self.decisions.scheduler();
            let records = scheduler.jobs().range(..before).rev().map(|(_, job)| &job.record);
            let wanted = records.filter(|record| {
                (filter.all || !record.state.is_finished())
                    && user.as_ref().is_none_or(|user| record.user.name == *user)
            });
            wanted.take(limit).map(|record| (record.id, record.clone())).collect()
        };
        if filter.all {
            let stored = self
                .with_history(move |history| Ok(history.jobs(user.as_deref(), before, limit)?));
            for record in stored.await? {
                records.entry(record.id).or_insert(record);
            }
        }
        let visible = records.values().rev().filter(|record| self.may_see(caller, record));
        Ok(visible.take(limit).map(|record| self.job_view(record)).collect())
    }

    async fn query(&self, caller: &Caller, query: Query) -> Result<Vec<Series>, Refusal> {
        let job = match query.job {
            Some(id) => Some(self.record(caller, id).await?),
            None => None,
        };
        let mut nodes: Vec<Name> = match &job {
            Some(job) => job.nodes.clone(),
            None => self.config.nodes.iter().cloned().collect(),
        };
        if let Some(node) = &query.node {
            nodes.retain(|name| name == node);
            match &job {
                _ if !nodes.is_empty() => {}
                Some(job) => {
                    return Err(Refusal::Invalid(format!("job {} has not run on {node}", job.id)));
                }
                None => return Err(Refusal::NoSuchNode(node.clone())),
            }
        }
        self.with_history(move |history| history.query(&query, &nodes, job.as_ref())).await
    }
}
