//! A job's profile page. It shows the findings, then usage against requests, then where the time
//! went, then the functions, then the charts.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::listing::TaskSummary;
use anthill_protocol::api::profile::{Finding, Profile};
use anthill_protocol::api::stacks::{Snapshot, StackReport, StackSelection};
use anthill_protocol::api::steps::StepView;
use anthill_protocol::api::view::{Analysis, JobView, RankView};
use anthill_protocol::job::JobState;
use anthill_protocol::job::attempt_profile::{TimeSplit, TimelineEvent};
use anthill_protocol::job::stacks::{SnapshotTrigger, WallTime};
use anthill_protocol::reservation::{ReservationView, ViolationRecord};
use anthill_protocol::rpc::request::{ApiError, Request};
use anthill_transport::blocking::run_blocking;
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::{SignedDuration, Timestamp};

use super::selection::Selection;
use super::stacks::snapshot::Groups;
use super::stacks::{self, SavedReports, StackSection};
use super::{Frame, PageResult, Tile, array, format, render, tiles};
use crate::charts::{Chart, job as charts};
use crate::server::parameters;
use crate::server::state::Session;

/// How long a page stays live after its job ends, since the last samples arrive after the end.
const LIVE_AFTER_END: SignedDuration = SignedDuration::from_secs(3);
/// The most ranks that are listed. With more, the busiest and the idlest each fill half of the
/// list.
const SHOWN_RANKS: usize = 32;
const SHOWN_STEPS: usize = 100;
const SHOWN_ANNOTATIONS: usize = 3;

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    frame: Frame,
    profile: &'a Profile,
    job: &'a JobView,
    analysis: &'a Analysis,
    view: Selection,
    heat: &'a str,
    tiles: [Tile; 4],
    stack_section: StackSection,
    charts: Vec<Chart>,
    /// The job's script. This field and `output` are empty for a user who may not read them.
    script: String,
    output: String,
    /// The violations, if this is a reservation's page.
    intrusions: Vec<ViolationRecord>,
    /// For a reservation that is still on the calendar, its entry there.
    booking: Option<ReservationView>,
    /// The HTML of the buttons that act on the job.
    actions: String,
}

impl<'a> JobPage<'a> {
    fn new(profile: &'a Profile, frame: Frame, view: Selection) -> askama::Result<Self> {
        let job = &profile.job;
        let choices = charts::heat_choices(&profile.sketch);
        let chosen =
            choices.iter().find(|(name, _)| view.heat.as_deref() == Some(name)).or(choices.first());
        let heat = chosen.map_or("", |(name, _)| name);
        let analysis = job.analysis.as_ref().ok_or(askama::Error::Fmt)?;

        Ok(Self {
            frame,
            profile,
            job,
            analysis,
            view,
            heat,
            tiles: tiles::for_job(job, analysis),
            stack_section: StackSection::default(),
            charts: charts::for_job(profile, heat),
            script: String::new(),
            actions: String::new(),
            output: String::new(),
            intrusions: Vec::new(),
            booking: None,
        })
    }

    /// Returns the first few annotations. The timeline shows the rest.
    fn annotations(&self) -> Vec<&TimelineEvent> {
        self.job.annotations().take(SHOWN_ANNOTATIONS).collect()
    }

    fn zoomed(&self, from: i64, to: i64) -> String {
        self.view.link_to_period(from, to)
    }

    /// Returns whether a kept snapshot explains why the job timed out or hung. The page shows such
    /// a snapshot unfolded.
    fn is_telling(&self, snapshot: &Snapshot) -> bool {
        let has_hung = |finding: &Finding| matches!(&*finding.kind, "deadlock" | "stalled");
        let is_last = self.analysis.snapshots.last() == Some(snapshot);
        is_last
            && (snapshot.trigger == SnapshotTrigger::Timeout
                || self.job.findings().iter().any(has_hung))
    }

    /// Returns links that zoom and pan, for users who cannot drag on a chart.
    fn moves(&self) -> Vec<(&'static str, String)> {
        let from = self.profile.sketch.from;
        let to = self.profile.sketch.second(self.profile.sketch.points);
        let quarter = ((to - from) / 4).max(1);
        let mut moves =
            vec![("Zoom in", self.zoomed(from + quarter, (to - quarter).max(from + quarter + 2)))];
        if self.view.is_zoomed() {
            moves.extend([
                ("Zoom out", self.zoomed(from - 2 * quarter, to + 2 * quarter)),
                ("Earlier", self.zoomed(from - 2 * quarter, to - 2 * quarter)),
                ("Later", self.zoomed(from + 2 * quarter, to + 2 * quarter)),
                ("Whole run", self.view.link(|view| (view.from, view.to) = (None, None))),
            ]);
        }
        moves
    }

    /// Returns each heat map's title and link, and whether it is the one shown.
    fn heat_maps(&self) -> Vec<(&str, String, bool)> {
        let link = |name: &str| self.view.link(|view| view.heat = Some(name.into()));
        charts::heat_choices(&self.profile.sketch)
            .into_iter()
            .map(|(name, title)| (title, link(name), name == self.heat))
            .collect()
    }

    /// Returns a link that zooms to a finding's period, unless that is the whole run.
    fn finding_zoom_link(&self, finding: &Finding) -> Option<String> {
        let from = finding.from?.as_second();
        let to = finding.to?.as_second();
        (finding.from != self.job.started_at && !self.frame.offline)
            .then(|| self.zoomed(from - 1, to + 1))
    }

    fn wall_time(&self) -> Option<WallTime> {
        self.analysis.wall_time.filter(|time| time.total() >= 0.1)
    }

    /// Returns each kind of code in the split, with its colour's index and its share of the time.
    fn shares(split: &TimeSplit) -> Vec<(&'static str, usize, f64)> {
        let parts = TimeSplit::LABELS.into_iter().zip(split.parts()).enumerate();
        parts
            .map(|(place, (name, seconds))| (name, place, seconds / split.total()))
            .filter(|(.., share)| *share >= 0.005)
            .collect()
    }

    /// Returns the CPU time that belongs to no command that a supervisor saw, if that is
    /// significant.
    fn unlisted_cpu_seconds(&self) -> Option<f64> {
        let all = self.job.usage.cpu_seconds?;
        let listed = self.analysis.commands.iter().map(|one| one.cpu_seconds);
        Some(all - listed.sum::<f64>()).filter(|rest| *rest > 0.1 * all && *rest > 0.5)
    }

    fn steps(&self) -> Vec<&StepView> {
        StepView::most_telling(&self.analysis.steps, SHOWN_STEPS)
    }

    fn ranks(&self) -> Vec<&RankView> {
        let mut ranks: Vec<&RankView> = self.analysis.ranks.iter().collect();
        if ranks.len() > SHOWN_RANKS {
            ranks.sort_by(|a, b| {
                b.work_seconds.unwrap_or(0.0).total_cmp(&a.work_seconds.unwrap_or(0.0))
            });
            ranks.drain(SHOWN_RANKS / 2..ranks.len() - SHOWN_RANKS / 2);
        }
        ranks
    }

    /// Returns whether the job ended badly by itself, in which case its output comes first.
    fn has_failed(&self) -> bool {
        use JobState::{Failed, NodeFail, OutOfMemory, Timeout};
        matches!(self.job.state, Failed | OutOfMemory | Timeout | NodeFail)
    }

    /// Returns whether the job's output went only to the command that ran it. The directory is empty
    /// for other users, and for jobs that Anthill did not start.
    fn kept_no_log(&self) -> bool {
        let job = self.job;
        job.output.is_none() && job.slurm_id.is_none() && !job.folder.is_empty()
    }

    /// Returns a note about the job's state, unless a finding already explains it.
    fn state_note(&self) -> Option<String> {
        let job = self.job;
        match (job.state, &job.reason, job.exit_code) {
            (JobState::OutOfMemory, ..) if job.requested.tasks == 1 => None,
            (JobState::Timeout, ..)
                if job.findings().iter().any(|one| one.kind == "out_of_time") =>
            {
                None
            }
            (JobState::Pending, ..) if self.booking.is_some() => None,
            (_, Some(reason), _) => Some(format::sentence(reason)),
            (JobState::Pending, ..) => Some("Waiting to start.".into()),
            (JobState::Failed, _, Some(code)) => {
                Some(format!("The command exited with status {code}."))
            }
            _ => None,
        }
    }
}

fn title(job: &JobView) -> String {
    let kind = if job.id.is_reservation() { "Reservation" } else { "Job" };
    format!("{kind} {}: {}", job.id, job.name)
}

pub(super) async fn page(
    session: Extension<Session>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> PageResult {
    let id = id.parse()?;
    let view: Selection = parameters::read(query.as_deref())?;
    let (profile, script, output) = tokio::join!(
        session.request::<Box<Profile>>(Request::Profile(id, view.zoom().seconds()?)),
        session.request(Request::Script(id)),
        session.request(Request::Output(id)),
    );
    let profile = profile?;
    let script = script.unwrap_or_default();
    let output = output.unwrap_or_default();
    let live = profile
        .job
        .ended_at
        .is_none_or(|end| Timestamp::now().duration_since(end) < LIVE_AFTER_END);
    let frame = session.frame(title(&profile.job), live);
    if let Some(counts) = profile.job.array {
        return array::page(&session, frame, profile.job, counts, query.as_deref()).await;
    }
    let mut booking = None;
    if id.is_reservation() {
        booking = session.request::<ReservationView>(Request::Reservation(id)).await.ok();
    }
    let intrusions = booking.iter().flat_map(|one| one.intrusions.clone()).collect();
    let stack_section = StackSection::for_job(&session, &profile.job, &view).await?;
    let actions = super::job_actions::render(&session, &profile.job).await?;
    run_blocking(move || {
        let page = JobPage::new(&profile, frame, view)?;
        render(JobPage { stack_section, script, output, intrusions, booking, actions, ..page })
    })
    .await
}

/// The job's page as one HTML file that needs no network. It is for passing on, so it leaves out
/// the command line, all folders, the script and the output. `tasks` is awaited only for an array,
/// and `stacks` fetches a report on the job.
pub async fn report<Fetch>(
    mut profile: Profile,
    tasks: impl Future<Output = Result<Vec<TaskSummary>, ApiError>>,
    stacks: impl Fn(StackSelection) -> Fetch,
) -> Result<String, ApiError>
where
    Fetch: Future<Output = Result<Box<StackReport>, ApiError>>,
{
    let tasks = if profile.job.array.is_some() { tasks.await? } else { Vec::new() };
    let saved = SavedReports::fetch(&profile.job, stacks).await?;
    stacks::hide_folders(&mut profile.job);
    profile.job = profile.job.redacted();
    let rendered = run_blocking(move || {
        let frame = Frame { offline: true, ..Frame::new(title(&profile.job)) };
        if let Some(counts) = profile.job.array {
            return array::report(frame, profile.job, counts, tasks);
        }
        let stack_section = saved.section(&profile.job)?;
        JobPage { stack_section, ..JobPage::new(&profile, frame, Selection::default())? }.render()
    });
    rendered.await.map_err(|error| ApiError::Unavailable(format!("the page failed: {error}")))
}
