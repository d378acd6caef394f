//! The pages that list jobs: the queue, a search, and a user's.

use anthill_protocol::job::JobState::{self, *};
use anthill_protocol::listing::{QueueQuery, QueueView};
use anthill_protocol::request::Request;
use anthill_protocol::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::usage::{Grouping, Ranking, UsageQuery, UsageReport, UsageRow};
use anthill_protocol::view::JobView;
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::pager::{self, Pager};
use super::{Frame, Page, Tile, shown, usage};
use crate::parameters::{self, Search};
use crate::{Visitor, words};

const JOBS_PER_PAGE: usize = 100;
const QUEUE_ROWS: usize = 500;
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
    search: Search,
    jobs: Vec<JobView>,
    /// The queries of the first page and of the next.
    newest: Option<String>,
    older: Option<String>,
}

pub(super) async fn search(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let search: Search = parameters::read(query.as_deref())?;
    let size = search.limit.unwrap_or(JOBS_PER_PAGE).clamp(1, MAX_JOBS_PER_PAGE - 1);
    // Tasks differ in these.
    let folds_arrays = search.state.is_none() && search.node.is_none() && search.array.is_none();
    let filter = JobFilter {
        all: true,
        limit: Some(size + 1),
        is_live: true,
        folds_arrays,
        ..search.clone().filter()?
    };
    let mut jobs: Vec<JobView> = visitor.ask(Request::Jobs(filter)).await?;
    let from = |before| parameters::written(&Search { before, ..search.clone() });
    let older = jobs.get(size).map(|_| from(Some(jobs[size - 1].id)));
    jobs.truncate(size);
    let (newest, is_live) = (search.before.map(|_| from(None)), search.before.is_none());
    shown(SearchPage { frame: visitor.frame("Jobs", is_live), search, jobs, newest, older })
}

/// The page that is shown of each of the queue's two lists.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct QueuePages {
    waiting: Option<usize>,
    running: Option<usize>,
}

#[derive(Template)]
#[template(path = "queue.html")]
struct Queue {
    frame: Frame,
    queue: QueueView,
    waiting_pager: Pager,
    running_pager: Pager,
}

pub(super) async fn queue(visitor: Extension<Visitor>, RawQuery(query): RawQuery) -> Page {
    let pages: QueuePages = parameters::read(query.as_deref())?;
    let query = QueueQuery {
        waiting_offset: pager::offset(pages.waiting, QUEUE_ROWS),
        running_offset: pager::offset(pages.running, QUEUE_ROWS),
        limit: QUEUE_ROWS,
    };
    let queue: QueueView = visitor.ask(Request::Queue(query)).await?;
    let waiting_pager = Pager::new(pages.waiting, QUEUE_ROWS, queue.total_waiting_rows, |page| {
        parameters::written(&QueuePages { waiting: Some(page), ..pages })
    });
    let running_pager = Pager::new(pages.running, QUEUE_ROWS, queue.total_running_jobs, |page| {
        parameters::written(&QueuePages { running: Some(page), ..pages })
    });
    shown(Queue { frame: visitor.frame("Queue", true), queue, waiting_pager, running_pager })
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

pub(super) async fn user(visitor: Extension<Visitor>, Path(name): Path<String>) -> Page {
    let (user, from) = (
        Some(name.clone()),
        Timestamp::now().checked_sub(SignedDuration::from_hours(30 * 24)).ok(),
    );
    let query = UsageQuery {
        by: Grouping::Job,
        user: user.clone(),
        from,
        sort: Ranking::Wasted,
        top: Some(5),
        ..UsageQuery::default()
    };
    let report: UsageReport = visitor.ask(Request::Usage(query)).await?;
    let filter = JobFilter {
        all: true,
        user,
        limit: Some(JOBS_ON_A_USERS_PAGE),
        is_live: true,
        folds_arrays: true,
        ..JobFilter::default()
    };
    let (tiles, jobs) = (usage::tiles(&report), visitor.ask(Request::Jobs(filter)).await?);
    shown(UserPage {
        frame: visitor.frame(&name, true),
        name,
        tiles,
        wasteful: usage::wasteful(report),
        jobs,
    })
}
