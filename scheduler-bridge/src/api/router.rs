//! Authorises each request, from any interface, and routes it to its handler.

use anthill_consensus::variant_name;
use anthill_protocol::api::usage::UsageReport;
use anthill_protocol::encoding::codec;
use anthill_protocol::rpc::message::RelayedRequest;
use anthill_protocol::rpc::request::{Answer, ApiError, Request, Response};
use anthill_protocol::{Identity, Name};
use anthill_transport::mesh::{CallError, Service};
use futures_util::future::BoxFuture;
use jiff::Timestamp;
use tracing::Instrument;

use super::Api;
use super::listing::needs_complete_copy;
use crate::auth::caller::Caller;
use crate::auth::tokens::{CODE_SECONDS, TokenPurpose};

impl Api {
    /// Handles a request that `machine` relays for one of its users.
    pub(crate) async fn handle_relayed(
        &self,
        machine: &Identity,
        relayed: RelayedRequest,
    ) -> Answer {
        let RelayedRequest { user, asked } = relayed;
        let caller = self.auth.identify(machine, user, asked.token.as_deref())?;
        match asked.collector.filter(|name| name != self.mesh.own_name()) {
            Some(collector) => self.forward_request(&collector, caller, asked.request).await,
            None => self.handle(&caller, asked.request).await,
        }
    }

    /// Authorises a request and answers it. Every interface ends up here.
    pub(crate) async fn handle(&self, caller: &Caller, mut request: Request) -> Answer {
        let job = request.jobs_mut().first().copied();
        let span = tracing::debug_span!("request", kind = %variant_name(&request), user = caller.name(), job = job.map(tracing::field::display));
        let answer = self.boxed_route(caller, request).instrument(span.clone()).await;
        // Only the kind of an error is logged, because its text may quote the request.
        span.in_scope(|| {
            tracing::debug!(error = answer.as_ref().err().map(variant_name), "answered")
        });
        answer.map_err(|error| self.auth.explain_error(caller, error))
    }

    /// The future of [`Self::route`] holds the state of every handler. Unboxed, a page that makes
    /// several requests at once would overflow its thread's stack.
    fn boxed_route<'a>(&'a self, caller: &'a Caller, request: Request) -> BoxFuture<'a, Answer> {
        Box::pin(self.route(caller, request))
    }

    async fn route(&self, caller: &Caller, mut request: Request) -> Answer {
        use anthill_protocol::rpc::request::Request::{
            Act, Administer, Attach, Import, Revoke, SignIn, Submit, Token,
        };
        // A submission does not need this collector's copy of the state to be refreshed. The leader
        // applies the submission, and its handler catches up before rejecting one.
        if !matches!(request, Submit { .. } | Request::Clock) {
            self.consensus.refresh().await;
        }
        self.auth.authorize(caller, &request)?;
        request.validate(Timestamp::now())?;
        self.list_credential_in_use(caller).await;
        if needs_complete_copy(&request) {
            self.consensus.require_complete_copy(self.started).await?;
        }
        self.lookup.resolve_aliases(request.jobs_mut()).await?;
        Ok(match request {
            Request::Status => Response::Status(self.status()),
            Request::Clock => Response::Clock(Timestamp::now()),
            Request::Nodes => Response::Nodes(self.node_views(caller)),
            Submit { id, spec } => {
                self.publisher.wait_for_archiving(caller, id, &spec).await?;
                Response::Job(self.submit(caller, id, *spec).await?.into())
            }
            Act { id, jobs, action } => {
                Response::Jobs(self.act_on(caller, id, jobs, action).await?)
            }
            Request::DryRun(spec) => Response::DryRun(self.dry_run(caller, *spec).await?),
            Request::Priorities(query) => Response::Priorities(self.priorities(caller, &query)),
            Request::UpdateJob { id, job, change } => {
                Response::UpdatedJob(self.update_job(caller, id, job, *change).await?.into())
            }
            Attach(id) => Response::Layout(self.attach(caller, id).await?),
            Request::Steps(jobs) => Response::Steps(self.steps(caller, jobs).await?),
            Request::SignalStep { job, signal } => {
                Response::Text(self.signal_step(caller, job, signal).await.map(|()| String::new())?)
            }
            Request::Jobs(filter) => Response::Jobs(self.jobs(caller, filter).await?),
            Request::Queue(query) => Response::Queue(self.queue_view(caller, query).await),
            Request::ArrayTasks(id) => Response::Tasks(self.array_tasks(caller, id).await?),
            Request::Record(id) => Response::Job(
                self.views.view_for(caller, &self.views.record(caller, id).await?).into(),
            ),
            Request::Job(id) => Response::Job(
                self.profiles.describe(self.profile_input(caller, id).await?).await?.into(),
            ),
            Request::Wait(id) => Response::Job(self.wait(caller, id).await?.into()),
            Request::Profile(id, seconds) => Response::Profile(
                self.profiles.profile(self.profile_input(caller, id).await?, seconds).await?.into(),
            ),
            Request::StackReport { job, selection } => {
                Response::StackReport(self.stack_report(caller, job, selection).await?.into())
            }
            Request::Stacks(id) => Response::Snapshot(self.snapshot(caller, id).await?.into()),
            Request::Script(id) => Response::Text(self.script(caller, id).await?),
            Request::Output(id) => Response::Text(self.output(caller, id).await?),
            Request::Usage(query) => Response::Usage(UsageReport {
                is_restricted: !self.auth.sees_all_jobs(caller),
                ..self.usage(caller, query).await?
            }),
            Request::Hotspots(query) => Response::Hotspots(self.hotspots(caller, query).await?),
            Request::Utilization(period) => {
                Response::Utilization(self.utilization(caller, period).await?.into())
            }
            Request::JobSizes(query) => Response::JobSizes(self.job_sizes(caller, query).await?),
            Request::WeeklyDigest => Response::Text(self.digests.preview(&caller.user).await?),
            Import(jobs) => Response::Imported(self.import(caller, jobs).await?),
            Request::Scripts => Response::Scripts(self.alerting.scripts(caller)),
            Request::TryScript { kind, source, job } => Response::Findings(
                self.profiles
                    .try_script(&kind, &source, self.profile_input(caller, job).await?)
                    .await?,
            ),
            Request::Alerts(filter) => {
                Response::Alerts(self.alerting.alerts(caller, filter).await?)
            }
            Request::Silences => {
                let settings = self.mesh.settings();
                let silences = settings.reactions.silences.values();
                let shown = silences.filter(|one| {
                    one.until > Timestamp::now()
                        && (one.job.is_none() || self.auth.sees_all_jobs(caller))
                });
                Response::Silences(shown.cloned().collect())
            }
            Request::Replay(replay) => Response::Alerts(self.alerting.replay(*replay).await?),
            Request::Reservations(period) => {
                Response::Reservations(self.reservations(caller, period))
            }
            Request::Reservation(id) => {
                Response::Reservations(self.reservation_views(caller, id, false)?)
            }
            Request::Reserve { id, request, repeat, may_start_late } => Response::Reservations(
                self.reserve(caller, id, request, repeat, may_start_late).await?,
            ),
            Request::Rebook { id, reservation, change, if_sequence } => Response::Reservations(
                self.update_reservation(caller, id, reservation, change, if_sequence).await?,
            ),
            Request::Frameworks => Response::Frameworks(self.framework_views(caller)),
            Request::MetricNames(node) => Response::Names(self.metric_names(node).await?),
            Request::CaCertificate => Response::Text(self.keyring.current()?.certificate_pem()),
            Request::Keys => Response::Keys(self.keys_view()?),
            Request::ChangeKeys { id, action } => {
                Response::Keys(self.change_keys(caller, id, action).await?)
            }
            Request::Exposition(wanted) => Response::Text(self.exposition(caller, wanted).await?),
            Request::Query(query) => Response::Series(self.query(caller, query).await?),
            Request::Promql(request) => Response::Promql(self.promql(caller, request).await),
            Request::Timeline(period) => {
                Response::Timeline(self.timeline(caller, period).await?.into())
            }
            SignIn(job) => {
                let page = match job {
                    Some(id) => self.urls.job(self.views.record(caller, id).await?.id),
                    None => format!("{}/", self.urls.base),
                };
                Response::Text(format!(
                    "{page}?code={}",
                    self.auth.issue_token(TokenPurpose::Code, caller, CODE_SECONDS)
                ))
            }
            Request::Feed => Response::Text(self.issue_feed_link(caller).await),
            Token { lifetime_seconds, administers, name } => {
                let holder = Caller { may_administer: administers, ..caller.clone() };
                Response::Text(self.issue_api_token(&holder, lifetime_seconds, name).await)
            }
            Request::Credentials(user) => {
                Response::Credentials(self.credential_views(caller, user.as_deref()))
            }
            Revoke(revocation) => {
                Response::Text(self.revoke(caller, revocation).await.map(|()| String::new())?)
            }
            Request::Settings => Response::Settings(self.settings_view(caller)),
            Request::Rules => Response::Rules(self.rules_view(caller).into()),
            Request::Budgets => {
                Response::Budgets(self.consensus.scheduler().budget_views(Timestamp::now()))
            }
            Request::SetMembers { id, account, members } => {
                Response::Text(self.set_members(caller, id, account, members).await?)
            }
            Request::AdminLog(limit) => Response::AdminLog(self.admin_log(limit).await?),
            Administer { id, order: admin_command } => {
                Response::Text(self.administer(caller, id, admin_command).await?)
            }
        })
    }

    /// Forwards a request to the collector that the caller named.
    pub(crate) async fn forward_request(
        &self,
        collector: &Name,
        caller: Caller,
        request: Request,
    ) -> Answer {
        let settings = self.mesh.settings();
        if !settings.collectors.contains_key(collector) {
            let names: Vec<&str> = settings.collectors.keys().map(Name::as_str).collect();
            let why =
                format!("there is no collector {collector}; this cluster has {}", names.join(", "));
            return Err(ApiError::Invalid(why));
        }
        let body = codec::encode(&(caller, request)).into();
        match self.mesh.call(collector, Service::Api, body).await {
            Ok(answer) => {
                codec::decode(&answer).map_err(|error| ApiError::Invalid(error.to_string()))?
            }
            Err(error @ CallError::Unreachable(_)) => Err(ApiError::NotNow(error.to_string())),
            Err(error) => Err(ApiError::Unavailable(error.to_string())),
        }
    }

    /// Returns the time on the first collector that is up, so that all collectors give the same
    /// clock.
    pub(crate) async fn cluster_time(&self) -> Answer {
        let settings = self.mesh.settings();
        let nobody = Caller::behind_proxy(String::new());
        let first = settings.collectors.keys().find(|name| self.mesh.is_alive(name));
        match first.filter(|name| *name != self.mesh.own_name()) {
            Some(first) => self.forward_request(first, nobody, Request::Clock).await,
            None => self.handle(&nobody, Request::Clock).await,
        }
    }
}
