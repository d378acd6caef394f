//! What the pages show of a job's call stacks. `assets/flame.js` draws the flame graph, and
//! `assets/selection.js` acts on the menus.

mod details;
mod flame;
mod functions;
mod menus;
mod packed;
mod saved;
mod saved_parts;
pub(super) mod snapshot;

use anthill_formats::export::stacks::labels;
use anthill_protocol::JobId;
use anthill_protocol::api::stacks::{Clock, STACKS_EXPIRED, StackReport, StackSelection};
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::{ApiError, Request};
use askama::Template;

use super::selection::Selection;
use crate::server::error::HttpError;
use crate::server::parameters;
use crate::server::state::Session;
use details::Details;
use functions::{Difference, Functions};
use menus::Menu;

pub(super) use saved::{SavedReports, hide_folders};

/// How many rows a table shows before the user unfolds it.
const UNFOLDED_ROWS: usize = 10;
/// The most rows in a table. The commands and the API have the rest.
const MAX_ROWS: usize = 50;

/// The call-stack section of a page: the menus, the functions, the flame graph and the tables below
/// them. The default value shows nothing, but renders the empty elements that a live page fills
/// once the job has stacks.
#[derive(Default, Template)]
#[template(path = "stacks/section.html")]
pub(super) struct StackSection {
    menus: Vec<Menu>,
    /// The HTML of the functions, or of their difference.
    functions: String,
    /// The other views and trees of a saved report, as [`packed::SavedViews::packed`] returns them.
    packed_views: Option<String>,
    /// The flame graph's trees as JSON, each with the key by which a view names it.
    trees: Vec<(String, String)>,
    /// The HTML of the tables of MPI calls, files and totals.
    details: String,
    /// The URL that exports the selected stacks, once a format is appended.
    export: Option<String>,
    /// A link to the whole job, if only a part is selected.
    whole_job: Option<String>,
    /// What could not be sampled or read.
    notes: Vec<String>,
}

async fn fetch(
    session: &Session,
    job: JobId,
    selection: StackSelection,
) -> Result<Box<StackReport>, ApiError> {
    session.request(Request::StackReport { job, selection }).await
}

fn has_stacks(report: &StackReport) -> bool {
    !report.choices.commands.is_empty()
}

/// Returns the clock that a job's page opens with.
fn default_clock(job: &JobView) -> Clock {
    let wall_time = job.analysis.as_ref().and_then(|analysis| analysis.wall_time.as_ref());
    wall_time.map_or(Clock::Cpu, labels::telling_clock)
}

impl StackSection {
    /// Builds the section for a job that has no stacks to show, which says so if it once had them.
    fn without_stacks(job: &JobView) -> Self {
        let have_expired = job.analysis.as_ref().is_some_and(|it| it.have_stacks_expired);
        Self {
            notes: Vec::from_iter(have_expired.then(|| STACKS_EXPIRED.into())),
            ..Self::default()
        }
    }

    /// Builds the section for a job's page. A failed query becomes a note, since the rest of the
    /// page is still useful.
    pub(super) async fn for_job(
        session: &Session,
        job: &JobView,
        selection: &Selection,
    ) -> Result<Self, HttpError> {
        if job.analysis.as_ref().is_none_or(|analysis| analysis.wall_time.is_none()) {
            return Ok(Self::without_stacks(job));
        }
        let query = selection.stacks(selection.clock.unwrap_or_else(|| default_clock(job)))?;
        let ranks = selection.rank.zip(selection.against);
        let baseline = async {
            let Some((_, against)) = ranks else { return Ok(None) };
            let query = StackSelection { rank: Some(against), ..query.clone() };
            fetch(session, job.id, query).await.map(Some)
        };
        let whole_job = (!selection.is_whole_job()).then(|| {
            let Selection { heat, clock, .. } = selection.clone();
            Selection { heat, clock, ..Selection::default() }.link(|_| {})
        });
        let fetched = tokio::try_join!(fetch(session, job.id, query.clone()), baseline);
        let (report, baseline) = match fetched {
            Ok(reports) => reports,
            Err(ApiError::Forbidden(_)) => return Ok(Self::default()),
            Err(error) => {
                let notes = vec![format!("The call stacks cannot be shown: {error}.")];
                return Ok(Self { notes, whole_job, ..Self::default() });
            }
        };

        let functions = match ranks.zip(baseline.as_ref()) {
            Some((ranks, baseline)) => Difference::of_ranks(ranks, &report, baseline).render()?,
            None => Functions::new(&report, selection).render()?,
        };
        let exported = Selection { heat: None, against: None, ..selection.clone() };
        let exported = parameters::written(&Selection { clock: Some(query.clock), ..exported });
        let base = &session.state.base;
        Ok(Self {
            menus: menus::for_job(job, &report.choices, selection, query.clock),
            functions,
            packed_views: None,
            trees: flame::trees(&report, baseline.as_deref()),
            details: Details::new(&report, Some(selection)).render()?,
            export: Some(format!("{base}/api/v1/jobs/{}/functions?{exported}", job.id)),
            whole_job,
            notes: report.notes,
        })
    }

    /// Builds the section that shows how the second job differs from the first.
    pub(super) async fn for_comparison(
        session: &Session,
        [first, second]: [&JobView; 2],
        clock: Option<Clock>,
    ) -> Result<Self, HttpError> {
        let has_waited = [first, second].map(default_clock).contains(&Clock::Wall);
        let clock = clock.unwrap_or(if has_waited { Clock::Wall } else { Clock::Cpu });
        let query = Selection::default().stacks(clock)?;
        let fetched = tokio::try_join!(
            fetch(session, first.id, query.clone()),
            fetch(session, second.id, query)
        );
        let (baseline, report) = match fetched {
            Ok((baseline, report)) if has_stacks(&baseline) && has_stacks(&report) => {
                (baseline, report)
            }
            Ok(_) | Err(ApiError::Forbidden(_) | ApiError::Invalid(_)) => {
                return Ok(Self::default());
            }
            Err(error) => return Err(error.into()),
        };
        let names = [second, first].map(|job| format!("job {}", job.id));
        Ok(Self {
            menus: vec![menus::clock(clock)],
            functions: Difference::new(names, &report, &baseline).render()?,
            trees: flame::trees(&report, Some(&baseline)),
            ..Self::default()
        })
    }
}
