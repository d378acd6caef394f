//! The pages that list jobs: the queue, the search page, and a user's page.

use anthill_protocol::api::listing::{QueueQuery, QueueView};
use anthill_protocol::api::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::api::usage::{Grouping, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::api::view::JobView;
use anthill_protocol::config::qos::LicenseUse;
use anthill_protocol::config::rules::RulesView;
use anthill_protocol::job::JobState;
use anthill_protocol::job::JobState::*;
use anthill_protocol::rpc::request::Request;
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::form::{FilterForm, FormPageResult};
use super::pager::{self, Pager};
use super::{Frame, PageResult, Tile, format, render, usage};
use crate::server::parameters::{self, SearchParameters};
use crate::server::state::Session;

const JOBS_PER_PAGE: usize = 100;
const QUEUE_ROWS: usize = 100;
const JOBS_ON_A_USERS_PAGE: usize = 25;
pub(super) const STATES: [JobState; 10] = [
    Pending,
    Running,
    Suspended,
    Completed,
    Failed,
    Cancelled,
    Timeout,
    OutOfMemory,
    NodeFail,
    Preempted,
];

#[derive(Template)]
#[template(path = "jobs.html")]
struct SearchPage {
    frame: Frame,
    form: FilterForm,
    search: SearchParameters,
    finding_kinds: Vec<String>,
    jobs: Vec<JobView>,
    /// The query string of the first page. `older` is that of the next page.
    newest: Option<String>,
    older: Option<String>,
}

pub(super) async fn search(session: Extension<Session>, mut form: FilterForm) -> FormPageResult {
    let search: SearchParameters = form.read();
    let [from, to] = form.period(None);
    let size = search.limit.unwrap_or(JOBS_PER_PAGE).clamp(1, MAX_JOBS_PER_PAGE - 1);
    // An array's tasks differ in state, node and findings, so list them separately when filtering
    // by those, or by the array.
    let folds_arrays = search.state.is_none()
        && search.node.is_none()
        && search.finding.is_none()
        && search.array.is_none();
    let filter = JobFilter {
        all: true,
        from,
        to,
        limit: Some(size + 1),
        is_live: true,
        includes_findings: true,
        folds_arrays,
        ..search.clone().filter()?
    };
    let mut jobs: Vec<JobView> =
        form.request(&session, Request::Jobs(filter)).await?.unwrap_or_default();
    let link = |before| form.link(&SearchParameters { before, ..search.clone() });
    let older = jobs.get(size).map(|_| link(Some(jobs[size - 1].id)));
    jobs.truncate(size);
    let newest = search.before.map(|_| link(None));
    let frame = session.frame("Jobs", search.before.is_none() && form.is_valid());
    let finding_kinds = usage::finding_kinds(&session).await?;
    Ok((
        form.status(),
        render(SearchPage { frame, form, search, finding_kinds, jobs, newest, older })?,
    ))
}

/// The page number within each of the queue's two lists.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct QueueParameters {
    waiting: Option<usize>,
    running: Option<usize>,
}

#[derive(Template)]
#[template(path = "queue.html")]
struct QueuePage {
    frame: Frame,
    queue: QueueView,
    waiting_pager: Pager,
    running_pager: Pager,
    licenses: Vec<LicenseUse>,
    /// Whether users see the outlines of each other's jobs.
    is_public: bool,
}

pub(super) async fn queue(session: Extension<Session>, RawQuery(query): RawQuery) -> PageResult {
    let pages: QueueParameters = parameters::read(query.as_deref())?;
    let query = QueueQuery {
        waiting_offset: pager::offset(pages.waiting, QUEUE_ROWS),
        running_offset: pager::offset(pages.running, QUEUE_ROWS),
        limit: QUEUE_ROWS,
    };
    let queue: QueueView = session.request(Request::Queue(query)).await?;
    let waiting_pager = Pager::new(pages.waiting, QUEUE_ROWS, queue.total_waiting_rows, |page| {
        parameters::written(&QueueParameters { waiting: Some(page), ..pages })
    });
    let running_pager = Pager::new(pages.running, QUEUE_ROWS, queue.total_running_jobs, |page| {
        parameters::written(&QueueParameters { running: Some(page), ..pages })
    });
    let rules: Box<RulesView> = session.request(Request::Rules).await?;
    let licenses = rules.license_uses().collect();
    render(QueuePage {
        licenses,
        is_public: rules.rules.policy.public_queue,
        frame: session.frame("Queue", true),
        queue,
        waiting_pager,
        running_pager,
    })
}

#[derive(Template)]
#[template(path = "user.html")]
struct UserPage {
    frame: Frame,
    name: String,
    tiles: [Tile; 4],
    wasteful: Vec<UsageRow>,
    jobs: Vec<JobView>,
}

pub(super) async fn user(session: Extension<Session>, Path(name): Path<String>) -> PageResult {
    let user = Some(name.clone());
    let from = Timestamp::now().checked_sub(SignedDuration::from_hours(30 * 24)).ok();
    let query = UsageQuery {
        by: Grouping::Job,
        user: user.clone(),
        from,
        top: Some(1),
        lists_most_wasteful: true,
        ..UsageQuery::default()
    };
    let report: UsageReport = session.request(Request::Usage(query)).await?;
    let filter = JobFilter {
        all: true,
        user,
        limit: Some(JOBS_ON_A_USERS_PAGE),
        is_live: true,
        includes_findings: true,
        folds_arrays: true,
        ..JobFilter::default()
    };
    let tiles = usage::tiles(&report);
    let jobs = session.request(Request::Jobs(filter)).await?;
    render(UserPage {
        frame: session.frame(&name, true),
        name,
        tiles,
        wasteful: usage::wasteful(&report),
        jobs,
    })
}
