//! The one door: every request, from any front, comes in here, and its caller is established.

mod access;

use anthill_protocol::job::JobRecord;
use anthill_protocol::message::Relayed;
use anthill_protocol::request::{Administration, Answer, Refusal, Request, Response, Revocation};
use anthill_protocol::settings::Change;
use anthill_protocol::{Identity, RandomId, Role};
use jiff::Timestamp;

use crate::amendment::Amendment;
use crate::caller::Voucher;
use crate::listing::needs_complete_copy;
use crate::state::Decision;
use crate::tokens::{CODE_SECONDS, COOKIE_SECONDS, FEED_SECONDS};
use crate::{Bridge, Caller, Purpose};

pub(crate) fn forbidden<T>(why: impl ToString) -> Result<T, Refusal> {
    Err(Refusal::Forbidden(why.to_string()))
}

impl Bridge {
    /// Who holds this cookie or API token.
    pub fn authenticate(&self, purpose: Purpose, token: &str) -> Option<Caller> {
        self.tokens.check(purpose, token, &self.settings(), Timestamp::now())
    }

    fn issue(&self, purpose: Purpose, caller: &Caller, seconds: u64) -> String {
        let expires = Timestamp::now().as_second().saturating_add_unsigned(seconds);
        self.tokens.issue(purpose, caller, &self.settings(), expires)
    }

    /// Trades a sign-in code for a cookie and a booking key, and tells how many seconds they last.
    pub fn redeem(&self, code: &str) -> Option<(String, String, u64)> {
        let caller = self.authenticate(Purpose::Code, code)?;
        let cookie = self.issue(Purpose::Cookie, &caller, COOKIE_SECONDS);
        Some((cookie, self.booking_key(&caller), COOKIE_SECONDS))
    }

    /// Not for a caller who has only a cookie.
    pub fn booking_key(&self, caller: &Caller) -> String {
        self.issue(Purpose::Booking, caller, COOKIE_SECONDS)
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
                None => {
                    return forbidden(
                        "ANTHILL_TOKEN has expired or been revoked, or is not this cluster's",
                    );
                }
            },
            (None, Role::Workstation | Role::Guest | Role::Job) => {
                return forbidden(
                    "a workstation cannot vouch for its users; set ANTHILL_TOKEN to what \
                     `anthill token` prints on a managed node",
                );
            }
            (None, role) => {
                // A local cluster's nodes are all on its collectors' machine.
                let is_ours = role == Role::Collector || self.config.declared.is_some();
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
        match asked.collector.filter(|name| name != self.us()) {
            Some(collector) => self.pass_on(&collector, caller, asked.request).await,
            None => self.handle(&caller, asked.request).await,
        }
    }

    pub async fn handle(&self, caller: &Caller, request: Request) -> Answer {
        self.route(caller, request).await.map_err(|refusal| self.explain_refusal(caller, refusal))
    }

    async fn route(&self, caller: &Caller, mut request: Request) -> Answer {
        use Request::{Act, Administer, Attach, Import, Revoke, SignIn, Submit, Token};
        // A submission goes to the leader anyway, and catches up before it refuses.
        if !matches!(request, Submit { .. } | Request::Clock) {
            self.decisions.refresh().await;
        }
        self.authorize(caller, &request)?;
        request.validate(Timestamp::now())?;
        if needs_complete_copy(&request) {
            self.decisions.require_complete_copy(self.started).await?;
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
            Request::Job(id) => {
                Response::Job(self.history.describe(self.subject(caller, id).await?).await?.into())
            }
            Request::Wait(id) => Response::Job(self.wait(caller, id).await?.into()),
            Request::Profile(id, seconds) => Response::Profile(
                self.history.profile(self.subject(caller, id).await?, seconds).await?.into(),
            ),
            Request::Script(id) => Response::Text(self.script(caller, id).await?),
            Request::Output(id) => Response::Text(self.output(caller, id).await?),
            Request::Usage(query) => Response::Usage(self.usage(caller, query).await?),
            Import(jobs) => Response::Imported(self.import(caller, jobs).await?),
            Request::Scripts => Response::Scripts(self.scripts(caller)),
            Request::TryScript { kind, source, job } => Response::Findings(
                self.history.try_script(&kind, &source, self.subject(caller, job).await?).await?,
            ),
            Request::Alerts(filter) => Response::Alerts(self.alerts(caller, filter).await?),
            Request::Silences => {
                let settings = self.settings();
                let silences = settings.reactions.silences.values();
                let shown = silences.filter(|one| {
                    one.until > Timestamp::now() && (one.job.is_none() || self.sees_all(caller))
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
            Request::Reserve { id, wish } => {
                Response::Reservations(self.reserve(caller, id, wish).await?)
            }
            Request::Rebook { id, reservation, change } => {
                Response::Reservations(self.rebook(caller, id, reservation, change).await?)
            }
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
                    self.issue(Purpose::Code, caller, CODE_SECONDS)
                ))
            }
            Request::Feed => {
                let key = self.issue(Purpose::Feed, caller, FEED_SECONDS);
                Response::Text(format!("{}/reservations.ics?key={key}", self.url))
            }
            Token { lifetime_seconds, administers } => {
                let holder = Caller { may_administer: administers, ..caller.clone() };
                Response::Text(self.issue(Purpose::Api, &holder, lifetime_seconds))
            }
            Revoke(revocation) => {
                Response::Text(self.revoke(caller, revocation).await.map(|()| String::new())?)
            }
            Request::Settings => Response::Settings(self.settings_view(caller)),
            Request::Rules => Response::Rules(self.rules_view(caller).into()),
            Request::AdminLog(limit) => Response::AdminLog(self.admin_log(limit).await?),
            Administer { id, order } => Response::Text(self.administer(caller, id, order).await?),
        })
    }

    /// Whoever has a token may void it, as they could have used it.
    async fn revoke(&self, caller: &Caller, revocation: Revocation) -> Result<(), Refusal> {
        let change = match revocation {
            Revocation::Token(token) => self.tokens.revocation(token.trim()),
            Revocation::AllOf(Some(user)) if user != caller.user.name => {
                let order = Administration::Change(Change::RevokeTokensOf(user, None));
                return self.administer(caller, RandomId::generate(), order).await.map(drop);
            }
            Revocation::AllOf(_) => Some(Change::RevokeTokensOf(caller.user.name.clone(), None)),
        };
        let change = change
            .ok_or_else(|| Refusal::Invalid("that is not one of this cluster's tokens".into()))?;
        self.decisions.decide(Decision::Amend(Amendment::Change(change)), None).await.map(drop)
    }

    pub(crate) fn sees_all(&self, caller: &Caller) -> bool {
        self.is_admin(caller) || self.settings().policy.open_jobs
    }

    pub(crate) fn may_see(&self, caller: &Caller) -> impl Fn(&JobRecord) -> bool + use<> {
        let sees_all = self.sees_all(caller);
        let user = caller.user.clone();
        move |job| sees_all || user.owns(&job.user)
    }
}
