//! Authenticates each request, from any interface, and routes it to its handler.

use anthill_consensus::state::Command;
use anthill_consensus::state::settings_change::SettingsCommand;
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::message::RelayedRequest;
use anthill_protocol::rpc::request::{
    AdminRequest, Answer, ApiError, Request, Response, Revocation, forbidden,
};
use anthill_protocol::{Identity, RandomId, Role};
use jiff::Timestamp;

use super::listing::needs_complete_copy;
use crate::Bridge;
use crate::auth::caller::{Caller, Voucher};
use crate::auth::tokens::{CODE_SECONDS, COOKIE_SECONDS, FEED_SECONDS, TokenPurpose};

impl Bridge {
    /// Returns the caller that a cookie or API token identifies, if it is valid.
    pub fn authenticate(&self, purpose: TokenPurpose, token: &str) -> Option<Caller> {
        self.tokens.verify(purpose, token, &self.settings(), Timestamp::now())
    }

    fn issue_token(&self, purpose: TokenPurpose, caller: &Caller, seconds: u64) -> String {
        let expires = Timestamp::now().as_second().saturating_add_unsigned(seconds);
        self.tokens.issue(purpose, caller, &self.settings(), expires)
    }

    /// Exchanges a sign-in code for a cookie, a booking key, and their lifetime in seconds.
    pub fn redeem_sign_in_code(&self, code: &str) -> Option<(String, String, u64)> {
        let caller = self.authenticate(TokenPurpose::Code, code)?;
        let cookie = self.issue_token(TokenPurpose::Cookie, &caller, COOKIE_SECONDS);
        Some((cookie, self.booking_key(&caller), COOKIE_SECONDS))
    }

    /// Issues a key that lets a page change reservations. Do not call this for a caller who has
    /// only a cookie.
    pub fn booking_key(&self, caller: &Caller) -> String {
        self.issue_token(TokenPurpose::Booking, caller, COOKIE_SECONDS)
    }

    /// Handles a request from a user on this collector's own machine.
    pub async fn handle_local(&self, relayed: RelayedRequest) -> Answer {
        self.handle_relayed(self.endpoint.identity(), relayed).await
    }

    /// Handles a request that `machine` relays. The user is identified by a token, or else by the
    /// machine if it may vouch for users.
    pub(crate) async fn handle_relayed(
        &self,
        machine: &Identity,
        relayed: RelayedRequest,
    ) -> Answer {
        let RelayedRequest { user, asked } = relayed;
        let caller = match (&asked.token, machine.role) {
            (Some(token), _) => match self.authenticate(TokenPurpose::Api, token) {
                Some(caller) => caller,
                None => {
                    return forbidden(
                        "ANTHILL_TOKEN has expired or been revoked, or is not this cluster's",
                    );
                }
            },
            (None, Role::Workstation | Role::Guest | Role::Job) => {
                return forbidden(
                    "a workstation is not trusted to identify its users; set ANTHILL_TOKEN to \
                     what `anthill token` prints on a managed node",
                );
            }
            (None, role) => {
                // A local cluster's nodes are all on its collectors' machine, so they count as
                // collectors here.
                let is_ours = role == Role::Collector || self.config.static_membership.is_some();
                let is_collectors_root = is_ours && [0, self.config.owner_uid].contains(&user.uid);
                let voucher = if is_ours {
                    Voucher::Collector
                } else {
                    Voucher::Node { name: machine.machine.clone(), enrolment: machine.enrolment }
                };
                let machine = Some(machine.machine.clone());
                Caller {
                    user,
                    machine,
                    is_collectors_root,
                    may_administer: true,
                    read_only: false,
                    may_book: false,
                    voucher,
                    token: None,
                }
            }
        };
        match asked.collector.filter(|name| name != self.own_name()) {
            Some(collector) => self.forward_request(&collector, caller, asked.request).await,
            None => self.handle(&caller, asked.request).await,
        }
    }

    /// Authorises a request and answers it. Every interface ends up here.
    pub async fn handle(&self, caller: &Caller, request: Request) -> Answer {
        self.route(caller, request).await.map_err(|error| self.explain_error(caller, error))
    }

    async fn route(&self, caller: &Caller, mut request: Request) -> Answer {
        use anthill_protocol::rpc::request::Request::{
            Act, Administer, Attach, Import, Revoke, SignIn, Submit, Token,
        };
        // A submission needs no refresh: it goes to the leader anyway, and catches up before it is
        // rejected.
        if !matches!(request, Submit { .. } | Request::Clock) {
            self.consensus.refresh().await;
        }
        self.authorize(caller, &request)?;
        request.validate(Timestamp::now())?;
        if needs_complete_copy(&request) {
            self.consensus.require_complete_copy(self.started).await?;
        }
        self.resolve_aliases(request.jobs_mut()).await?;
        Ok(match request {
            Request::Status => Response::Status(self.status()),
            Request::Clock => Response::Clock(Timestamp::now()),
            Request::Nodes => Response::Nodes(self.node_views(caller)),
            Submit { id, spec } => {
                self.wait_for_archiving(caller, id, &spec).await?;
                Response::Job(self.submit(caller, id, *spec).await?.into())
            }
            Act { id, jobs, action } => {
                Response::Jobs(self.act_on(caller, id, jobs, action).await?)
            }
            Attach(id) => Response::Layout(self.attach(caller, id).await?),
            Request::Jobs(filter) => Response::Jobs(self.jobs(caller, filter).await?),
            Request::Queue(query) => Response::Queue(self.queue_view(caller, query).await),
            Request::ArrayTasks(id) => Response::Tasks(self.array_tasks(caller, id).await?),
            Request::Record(id) => {
                Response::Job(self.view_for(caller, &self.record(caller, id).await?).into())
            }
            Request::Job(id) => Response::Job(
                self.history
                    .profiles
                    .describe(self.profile_subject(caller, id).await?)
                    .await?
                    .into(),
            ),
            Request::Wait(id) => Response::Job(self.wait(caller, id).await?.into()),
            Request::Profile(id, seconds) => Response::Profile(
                self.history
                    .profiles
                    .profile(self.profile_subject(caller, id).await?, seconds)
                    .await?
                    .into(),
            ),
            Request::Script(id) => Response::Text(self.script(caller, id).await?),
            Request::Output(id) => Response::Text(self.output(caller, id).await?),
            Request::Usage(query) => Response::Usage(self.usage(caller, query).await?),
            Import(jobs) => Response::Imported(self.import(caller, jobs).await?),
            Request::Scripts => Response::Scripts(self.scripts(caller)),
            Request::TryScript { kind, source, job } => Response::Findings(
                self.history
                    .profiles
                    .try_script(&kind, &source, self.profile_subject(caller, job).await?)
                    .await?,
            ),
            Request::Alerts(filter) => Response::Alerts(self.alerts(caller, filter).await?),
            Request::Silences => {
                let settings = self.settings();
                let silences = settings.reactions.silences.values();
                let shown = silences.filter(|one| {
                    one.until > Timestamp::now()
                        && (one.job.is_none() || self.sees_all_jobs(caller))
                });
                Response::Silences(shown.cloned().collect())
            }
            Request::Replay(replay) => Response::Alerts(self.replay(*replay).await?),
            Request::Reservations(period) => {
                Response::Reservations(self.reservations(caller, period))
            }
            Request::Reservation(id) => {
                Response::Reservations(self.reservation_views(caller, id, false)?)
            }
            Request::Reserve { id, request: reservation_request } => {
                Response::Reservations(self.reserve(caller, id, reservation_request).await?)
            }
            Request::Rebook { id, reservation, change } => Response::Reservations(
                self.update_reservation(caller, id, reservation, change).await?,
            ),
            Request::Frameworks => Response::Frameworks(self.framework_views(caller)),
            Request::MetricNames(node) => Response::Names(self.metric_names(node).await?),
            Request::CaCertificate => Response::Text(self.authority.certificate_pem()),
            Request::Exposition => Response::Text(self.exposition(caller).await?),
            Request::Query(query) => Response::Series(self.query(caller, query).await?),
            SignIn(job) => {
                let page = match job {
                    Some(id) => self.job_url(self.record(caller, id).await?.id),
                    None => format!("{}/", self.url),
                };
                Response::Text(format!(
                    "{page}?code={}",
                    self.issue_token(TokenPurpose::Code, caller, CODE_SECONDS)
                ))
            }
            Request::Feed => {
                let key = self.issue_token(TokenPurpose::Feed, caller, FEED_SECONDS);
                Response::Text(format!("{}/reservations.ics?key={key}", self.url))
            }
            Token { lifetime_seconds, administers } => {
                let holder = Caller { may_administer: administers, ..caller.clone() };
                Response::Text(self.issue_token(TokenPurpose::Api, &holder, lifetime_seconds))
            }
            Revoke(revocation) => {
                Response::Text(self.revoke(caller, revocation).await.map(|()| String::new())?)
            }
            Request::Settings => Response::Settings(self.settings_view(caller)),
            Request::Rules => Response::Rules(self.rules_view(caller).into()),
            Request::AdminLog(limit) => Response::AdminLog(self.admin_log(limit).await?),
            Administer { id, order: admin_command } => {
                Response::Text(self.administer(caller, id, admin_command).await?)
            }
        })
    }

    /// Revokes tokens. Anyone who holds a token may revoke it, since they could also have used it.
    async fn revoke(&self, caller: &Caller, revocation: Revocation) -> Result<(), ApiError> {
        let change = match revocation {
            Revocation::Token(token) => self.tokens.revocation(token.trim()),
            Revocation::AllOf(Some(user)) if user != caller.user.name => {
                let admin_command =
                    AdminRequest::Change(SettingsChange::RevokeTokensOf(user, None));
                return self
                    .administer(caller, RandomId::generate(), admin_command)
                    .await
                    .map(drop);
            }
            Revocation::AllOf(_) => {
                Some(SettingsChange::RevokeTokensOf(caller.user.name.clone(), None))
            }
        };
        let change = change
            .ok_or_else(|| ApiError::Invalid("that is not one of this cluster's tokens".into()))?;
        self.consensus
            .propose(Command::Settings(SettingsCommand::Change(change)), None)
            .await
            .map(drop)
    }

    pub(crate) fn sees_all_jobs(&self, caller: &Caller) -> bool {
        self.is_admin(caller) || self.settings().policy.open_jobs
    }

    pub(crate) fn may_see(&self, caller: &Caller) -> impl Fn(&JobRecord) -> bool + use<> {
        let sees_all_jobs = self.sees_all_jobs(caller);
        let user = caller.user.clone();
        move |job| sees_all_jobs || user.owns(&job.user)
    }
}
