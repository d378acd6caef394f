//! The one door: every request, from any front, is authorised and answered here.
//!
//! Admins see and may cancel every job, and other users their own. Someone else's job is
//! answered as if it did not exist.

use std::collections::BTreeMap;
use std::time::Duration;

use anthill_protocol::job::JobRecord;
use anthill_protocol::message::Relayed;
use anthill_protocol::profile::Series;
use anthill_protocol::request::{
    Answer, JobFilter, MAX_JOBS_PER_PAGE, Query, Refusal, Request, Response,
};
use anthill_protocol::view::JobView;
use anthill_protocol::{Identity, JobId, Name, RandomId, Role};
use anthill_scheduler::Event;
use jiff::Timestamp;

use crate::state::Decision;
use crate::tokens::{CODE_SECONDS, COOKIE_SECONDS};
use crate::{Bridge, Caller, Purpose};

const WAIT_ROUND: Duration = Duration::from_secs(1);

pub(crate) fn forbidden<T>(why: impl ToString) -> Result<T, Refusal> {
    Err(Refusal::Forbidden(why.to_string()))
}

impl Bridge {
    /// Who holds this cookie or API token.
    pub fn authenticate(&self, purpose: Purpose, token: &str) -> Option<Caller> {
        self.tokens.check(purpose, token, self.settings().token_generation, Timestamp::now())
    }

    fn issue(&self, purpose: Purpose, caller: &Caller, seconds: u64) -> String {
        let expires = Timestamp::now().as_second().saturating_add_unsigned(seconds);
        self.tokens.issue(purpose, caller, self.settings().token_generation, expires)
    }

    /// Trades a sign-in code for a cookie, and tells how many seconds that will last.
    pub fn redeem(&self, code: &str) -> Option<(String, u64)> {
        let caller = self.authenticate(Purpose::Code, code)?;
        Some((self.issue(Purpose::Cookie, &caller, COOKIE_SECONDS), COOKIE_SECONDS))
    }

    /// Answers a user of this collector's own machine.
    pub async fn handle_local(&self, relayed: Relayed) -> Answer {
        self.handle_relayed(self.endpoint.identity(), relayed).await
    }

    /// Answers a user for whom `machine` vouches, if it may.
    pub(crate) async fn handle_relayed(&self, machine: &Identity, relayed: Relayed) -> Answer {
        let Relayed { user, asked } = relayed;
        let caller = match (&asked.token, machine.role) {
            (Some(token), _) => match self.authenticate(Purpose::Api, token) {
                Some(caller) => caller,
                None => return forbidden("ANTHILL_TOKEN has expired, or is not this cluster's"),
            },
            (None, Role::Workstation | Role::Guest) => {
                return forbidden(
                    "a workstation cannot vouch for its users; set ANTHILL_TOKEN to what \
                     `anthill token` prints on a managed node",
                );
            }
            (None, role) => {
                // A local cluster's nodes are all on its collectors' machine.
                let is_ours = role == Role::Collector || self.config.declared.is_some();
                let is_collectors_root = is_ours && [0, self.config.owner_uid].contains(&user.uid);
                let machine = Some(machine.machine.clone());
                Caller { user, machine, is_collectors_root, read_only: false }
            }
        };
        match asked.collector.filter(|name| name != self.us()) {
            Some(collector) => self.pass_on(&collector, caller, asked.request).await,
            None => self.handle(&caller, asked.request).await,
        }
    }

    pub async fn handle(&self, caller: &Caller, request: Request) -> Answer {
        use Request::{Administer, Cancel, Hold, Release, SignIn, Submit, Token};
        let changes =
            matches!(request, Submit { .. } | Cancel(_) | Hold(_) | Release(_) | Administer { .. });
        if caller.read_only && (changes || matches!(request, SignIn(_) | Token { .. })) {
            return forbidden("a cookie only reads, so this needs a bearer token");
        }
        self.decisions.refresh().await;
        let by = caller.user.name.clone();
        Ok(match request {
            Request::Status => Response::Status(self.status()),
            Request::Nodes => {
                let is_admin = self.is_admin(caller);
                Response::Nodes(self.node_views(|job| is_admin || job.user.uid == caller.user.uid))
            }
            Submit { id, mut spec } => {
                spec.resources.shares_cpus &= self.is_admin(caller);
                let user = caller.user.clone();
                let admitted = self.decisions.scheduler().admits(&user, &spec);
                // What we know of the nodes may be out of date, and then the cause is another.
                admitted.map_err(|refusal| self.decisions.lack_of_quorum().unwrap_or(refusal))?;
                let job =
                    self.decisions.commit(Event::Submit { request: id, user, spec }).await?.job;
                let job = job.ok_or_else(|| Refusal::Invalid("the queue created no job".into()))?;
                Response::Job(self.job_view(&self.record(caller, job).await?).into())
            }
            Cancel(jobs) => {
                let event = Event::Cancel { jobs: jobs.clone(), by };
                Response::Jobs(self.act_on(caller, &jobs, "cancelled", event).await?)
            }
            Hold(jobs) => {
                let event = Event::Hold { jobs: jobs.clone(), by };
                Response::Jobs(self.act_on(caller, &jobs, "held", event).await?)
            }
            Release(jobs) => {
                let event = Event::Release(jobs.clone());
                Response::Jobs(self.act_on(caller, &jobs, "released", event).await?)
            }
            Request::Jobs(filter) => Response::Jobs(self.jobs(caller, filter).await?),
            Request::Record(id) => {
                Response::Job(self.job_view(&self.record(caller, id).await?).into())
            }
            Request::Job(id) => {
                let record = self.record(caller, id).await?;
                Response::Job(self.history.describe(&record, self.job_view(&record)).await?.into())
            }
            Request::Wait(id) => Response::Job(self.wait(caller, id).await?.into()),
            Request::Profile(id) => {
                let record = self.record(caller, id).await?;
                Response::Profile(
                    self.history.profile(&record, self.job_view(&record)).await?.into(),
                )
            }
            Request::Query(query) => Response::Series(self.query(caller, query).await?),
            SignIn(job) => {
                let page = match job {
                    Some(id) => self.job_url(self.record(caller, id).await?.id),
                    None => format!("{}/", self.url),
                };
                Response::Text(format!(
                    "{page}?code={}",
                    self.issue(Purpose::Code, caller, CODE_SECONDS)
                ))
            }
            // Or a stolen one would never expire.
            Token { .. } if caller.machine.is_none() => {
                return forbidden("a token cannot make another");
            }
            Token { lifetime_seconds } => {
                Response::Text(self.issue(Purpose::Api, caller, lifetime_seconds))
            }
            Request::Settings => Response::Settings(self.settings_view(caller)),
            Request::AdminLog(limit) => Response::AdminLog(self.admin_log(caller, limit).await?),
            Administer { id, order } => Response::Text(self.administer(caller, id, order).await?),
        })
    }

    pub(crate) fn is_admin(&self, caller: &Caller) -> bool {
        caller.is_collectors_root || self.settings().admins.contains(&caller.user.name)
    }

    /// The newest of what the replicated state and history have. A job leaves that state only once
    /// two collectors have its last record, but we may not be one of them yet.
    async fn record(&self, caller: &Caller, id: JobId) -> Result<JobRecord, Refusal> {
        let current = self.decisions.record(id);
        let is_current = current.is_some();
        let newest = |records: [Option<JobRecord>; 2]| {
            records.into_iter().flatten().max_by_key(|record| record.revision)
        };
        let mut record = newest([current, self.history.job(id).await?]);
        if !is_current && record.as_ref().is_none_or(|record| !record.state.is_finished()) {
            record = newest([record, self.history.job_from_peers(id).await]);
        }
        if record.is_none()
            && self.decisions.lack_of_quorum().is_some()
            && !self.decisions.scheduler().has_issued(id)
        {
            let why = format!(
                "{} knows of no job {id}, but has no quorum and may be out of date",
                self.us()
            );
            return Err(Refusal::NotNow(why));
        }
        let is_admin = self.is_admin(caller);
        record
            .filter(|job| is_admin || job.user.uid == caller.user.uid)
            .ok_or(Refusal::NoSuchJob(id))
    }

    /// Acts on all of `jobs`, or on none if one is unknown. Returns them as they were.
    async fn act_on(
        &self,
        caller: &Caller,
        jobs: &[JobId],
        verb: &str,
        event: Event,
    ) -> Result<Vec<JobView>, Refusal> {
        let (mut views, mut others) = (Vec::new(), Vec::new());
        for &id in jobs {
            let record = self.record(caller, id).await?;
            if record.user.uid != caller.user.uid && !record.state.is_finished() {
                others.push(format!("job {id} of {}", record.user.name));
            }
            views.push(self.job_view(&record));
        }
        if views.iter().any(|job| !job.state.is_finished()) {
            let more = others.split_off(others.len().min(100)).len();
            others.extend((more > 0).then(|| format!("{more} more")));
            let action = (!others.is_empty()).then(|| {
                caller.action(RandomId::generate(), format!("{verb} {}", others.join(", ")))
            });
            self.decisions.decide(Decision::Queue(event), action).await?;
        }
        Ok(views)
    }

    async fn wait(&self, caller: &Caller, id: JobId) -> Result<JobView, Refusal> {
        self.record(caller, id).await?;
        let is_finished = |_: &_| {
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
            // Taken first, since a record leaves it only once history has it.
            let mut others = self.decisions.unpublished().0;
            others.retain(|job| {
                job.id < before && user.as_ref().is_none_or(|user| job.user.name == *user)
            });
            for record in others.into_iter().chain(self.history.jobs(user, before, limit).await?) {
                if records.get(&record.id).is_none_or(|known| known.revision < record.revision) {
                    records.insert(record.id, record);
                }
            }
        }
        let is_admin = self.is_admin(caller);
        let visible =
            records.values().rev().filter(|job| is_admin || job.user.uid == caller.user.uid);
        Ok(visible.take(limit).map(|record| self.job_view(record)).collect())
    }

    async fn query(&self, caller: &Caller, query: Query) -> Result<Vec<Series>, Refusal> {
        let job = match query.job {
            Some(id) => Some(self.record(caller, id).await?),
            None => None,
        };
        let mut nodes: Vec<Name> = match &job {
            Some(job) => job.nodes.clone(),
            None => self.settings().nodes.keys().cloned().collect(),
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
        self.history.query(&query, &nodes, job.as_ref()).await
    }
}
