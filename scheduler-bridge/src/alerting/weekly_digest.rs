//! Decides who is sent the weekly digest and when, and gathers what it says.
//!
//! Each digest is an alert with one e-mail action. The alert's key depends only on the week and the
//! recipient, so no collector creates it twice, and another can finish what a failed one began.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{LiveUsage, Records, Repairer, UsageReporter};
use anthill_consensus::raft::Consensus;
use anthill_plugins::LocalPlugins;
use anthill_protocol::alert::{Alert, JobOwner, WEEKLY_DIGEST, is_valid_recipient};
use anthill_protocol::api::search::ANY_FINDING;
use anthill_protocol::api::usage::{Grouping, UsageOrder, UsageQuery, UsageReport};
use anthill_protocol::config::settings::DigestAudience;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, User};
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;
use jiff::{SignedDuration, Timestamp};
use tokio::time::{Instant, sleep};

use super::digest_text::{Digest, Section, WastefulJob, Week};
use super::notifications::{derived_id, message_alert};
use crate::control::live_usage::LiveUsageSource;
use crate::jobs::views::JobViews;
use crate::urls::Urls;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long after a week's end its digests are sent, so that its last jobs have been assessed.
const SEND_DELAY: SignedDuration = SignedDuration::from_hours(1);
/// The most digests that wait for the mail server. A digest is computed at each try to send it.
const MAX_UNSENT: usize = 16;
/// How long the running jobs' usage is reused, since fetching it asks every busy node.
const LIVE_USAGE_TTL: Duration = Duration::from_secs(60);
const MAX_MEMBERS: usize = 10;
const MAX_WASTEFUL_JOBS: usize = 3;

pub(crate) struct WeeklyDigests {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) repairer: Arc<Repairer>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
    pub(crate) usage_reporter: Arc<UsageReporter>,
    pub(crate) live_usage: Arc<LiveUsageSource>,
    pub(crate) views: Arc<JobViews>,
    pub(crate) plugins: Arc<LocalPlugins>,
    pub(crate) urls: Arc<Urls>,
    pub(crate) cached_live_usage: tokio::sync::Mutex<Option<(Instant, LiveUsage)>>,
}

/// The recipients that this collector has yet to look at.
struct Mailing {
    week: Week,
    audience: DigestAudience,
    recipients: BTreeSet<String>,
}

fn due_week(now: Timestamp) -> Week {
    Week::before(now - SEND_DELAY)
}

impl WeeklyDigests {
    pub(crate) async fn validate_audience(&self, audience: DigestAudience) -> Result<(), ApiError> {
        let plugins = self.plugins.clone();
        if audience == DigestAudience::Off || run_blocking(move || plugins.has_mail()).await {
            return Ok(());
        }
        Err(ApiError::Invalid(format!(
            "{} has no mail server; add a [mail] section to each collector's plugins directory first",
            self.mesh.own_name()
        )))
    }

    /// Without a quorum, a collector on the other side of a partition may be sending the digests.
    /// A collector that was away must first copy the journal, which shows the digests that were sent.
    fn is_in_charge(&self) -> bool {
        let own = self.mesh.reports().remove(self.mesh.own_name());
        own.is_some_and(|report| report.runs_reactions)
            && self.consensus.leader().is_some()
            && self.consensus.has_complete_copy()
            && self.repairer.has_read_journals()
    }

    /// Creates the digests that are due, for as long as this collector runs the reactions.
    pub(crate) async fn send_digests(&self) -> Infallible {
        let mut mailing = None;
        loop {
            sleep(CHECK_INTERVAL).await;
            let audience = self.mesh.settings().policy.weekly_digest;
            if audience == DigestAudience::Off || !self.is_in_charge() {
                mailing = None;
            } else if let Err(error) = self.continue_mailing(&mut mailing, audience).await {
                tracing::warn!(%error, "cannot prepare the weekly digests, and will try again");
            }
        }
    }

    async fn continue_mailing(
        &self,
        mailing: &mut Option<Mailing>,
        audience: DigestAudience,
    ) -> Result<(), ApiError> {
        let week = due_week(Timestamp::now());
        let Some(Mailing { recipients, .. }) =
            mailing.as_mut().filter(|it| (it.week, it.audience) == (week, audience))
        else {
            // Nothing is sent before the next round, which gives repair time to bring the digests
            // that another collector has sent.
            let recipients = self.recipients(week, audience).await?;
            *mailing = Some(Mailing { week, audience, recipients });
            return Ok(());
        };
        if recipients.is_empty() {
            return Ok(());
        }
        let open = self.history.open_alerts().await?;
        let mut unsent = open.iter().filter(|alert| alert.plugin == WEEKLY_DIGEST).count();
        while unsent < MAX_UNSENT
            && self.is_in_charge()
            && let Some(name) = recipients.first().cloned()
        {
            let new = self.history.unknown_alerts(vec![self.alert(week, &name)]).await?;
            if !new.is_empty() && self.has_news(week, &name).await? {
                self.history.store_alerts(new).await?;
                unsent += 1;
            }
            recipients.remove(&name);
        }
        Ok(())
    }

    fn alert(&self, week: Week, name: &str) -> Alert {
        let owner = JobOwner { user: name.into(), job_name: String::new() };
        let key = (week.end(), derived_id(&format!("{WEEKLY_DIGEST} {name}")));
        let headline = format!("Your week on the cluster, {week}");
        let mut alert =
            message_alert(WEEKLY_DIGEST, (None, owner), key, headline, [name.into()].into_iter());
        alert.subject.label = Some(("user".into(), name.into()));
        alert
    }

    async fn report(&self, week: Week, query: UsageQuery) -> Result<UsageReport, ApiError> {
        let live = {
            let mut cached = self.cached_live_usage.lock().await;
            match cached.as_ref().filter(|(at, _)| at.elapsed() < LIVE_USAGE_TTL) {
                Some((_, live)) => live.clone(),
                None => cached.insert((Instant::now(), self.live_usage.read().await)).1.clone(),
            }
        };
        let query = UsageQuery { from: Some(week.start()), to: Some(week.end()), ..query };
        self.usage_reporter.report(query, live).await
    }

    async fn recipients(
        &self,
        week: Week,
        audience: DigestAudience,
    ) -> Result<BTreeSet<String>, ApiError> {
        let query = UsageQuery { by: Grouping::Association, ..UsageQuery::default() };
        let report = self.report(week, query).await?;
        let scheduler = self.consensus.scheduler();
        let mut names = BTreeSet::new();
        for (account, user) in report.rows.iter().filter_map(|row| row.association()) {
            if let Some(account) = scheduler.rules().accounts.get(account) {
                names.extend(account.managers.iter().cloned());
            }
            if audience == DigestAudience::All {
                names.insert(user.to_owned());
            }
        }
        names.retain(|name| is_valid_recipient(name));
        Ok(names)
    }

    /// The recipient with their uid, because a user who is given a former user's name must not be
    /// sent that user's jobs.
    async fn recipient(&self, name: &str) -> Result<Option<User>, ApiError> {
        let as_manager = || {
            let scheduler = self.consensus.scheduler();
            let mut accounts = scheduler.rules().accounts.values();
            let uid = *accounts.find_map(|account| account.manager_uids.get(name))?;
            Some(User { name: name.into(), uid })
        };
        Ok(self.history.current_user(name).await?.or_else(as_manager))
    }

    /// Whether any job that the recipient may see ran in the week.
    async fn has_news(&self, week: Week, name: &str) -> Result<bool, ApiError> {
        let Some(user) = self.recipient(name).await? else { return Ok(false) };
        let query = UsageQuery {
            viewer: Some(self.views.restricted_viewer(&user)),
            ..UsageQuery::default()
        };
        Ok(!self.report(week, query).await?.rows.is_empty())
    }

    /// Reports on the jobs that `scope` selects, or returns `None` if none ran.
    async fn section(&self, week: Week, scope: UsageQuery) -> Result<Option<Section>, ApiError> {
        let ranked =
            |by, top| UsageQuery { by, top: Some(top), sort: UsageOrder::Wasted, ..scope.clone() };
        let mut members = self.report(week, ranked(Grouping::User, MAX_MEMBERS)).await?;
        let Some(total) = members.totals.pop().filter(|total| total.jobs > 0) else {
            return Ok(None);
        };
        let worst = UsageQuery {
            finding: Some(ANY_FINDING.into()),
            ..ranked(Grouping::Job, MAX_WASTEFUL_JOBS)
        };
        let mut jobs = Vec::new();
        for row in self.report(week, worst).await?.rows {
            let Ok(id) = row.key.parse::<JobId>() else { continue };
            let findings = self.history.assessment(id).await?.map(|it| it.findings);
            if let Some(finding) = findings.and_then(|all| all.into_iter().next()) {
                jobs.push(WastefulJob { row, finding, url: self.urls.job(id) });
            }
        }
        Ok(Some(Section {
            account: scope.account,
            total,
            members: members.rows,
            omitted_members: members.omitted_rows,
            jobs,
        }))
    }

    /// The digest of a user's own jobs, and of the accounts that they manage. An admin's digest
    /// says no more than anyone's, since e-mail is less private than the pages.
    async fn text(&self, week: Week, user: &User) -> Result<String, ApiError> {
        let viewer = self.views.restricted_viewer(user);
        let visible = UsageQuery { viewer: Some(viewer.clone()), ..UsageQuery::default() };
        let own =
            UsageQuery { user: Some(user.name.clone()), uid: Some(user.uid), ..visible.clone() };
        let mut sections = Vec::from_iter(self.section(week, own).await?);
        for account in viewer.managed_accounts {
            let scope = UsageQuery { account: Some(account), ..visible.clone() };
            sections.extend(self.section(week, scope).await?);
        }
        Ok(Digest { week, sections, base_url: &self.urls.base }.to_string())
    }

    /// What the user's digest of the last complete week says, whether or not digests are sent.
    pub(crate) async fn preview(&self, user: &User) -> Result<String, ApiError> {
        self.text(Week::before(Timestamp::now()), user).await
    }

    /// The body of the e-mail that a digest's alert sends.
    pub(crate) async fn mail_text(&self, alert: &Alert) -> String {
        let name = alert.owner.as_ref().map_or("", |owner| &owner.user);
        let text = async {
            let unknown = || ApiError::Invalid(format!("there is no user {name}"));
            let user = self.recipient(name).await?.ok_or_else(unknown)?;
            self.text(Week::before(alert.since), &user).await
        };
        text.await.unwrap_or_else(|error| {
            tracing::warn!(user = name, %error, "cannot compute a weekly digest");
            format!(
                "{}.\n\nThe figures could not be computed. `anthill digest` shows them.\n",
                alert.message
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_weeks_digest_is_due_from_an_hour_after_the_week() {
        let start = |now: &str| due_week(now.parse().unwrap()).start().to_string();
        assert_eq!(start("2027-03-08T00:59:59Z"), "2027-02-22T00:00:00Z");
        assert_eq!(start("2027-03-08T01:00:00Z"), "2027-03-01T00:00:00Z");
        assert_eq!(start("2027-03-15T00:59:59Z"), "2027-03-01T00:00:00Z");
    }
}
