//! A job's profile: the verdict, then used against requested, then where the time went, then the
//! charts.

use anthill_protocol::blocking::off_thread;
use anthill_protocol::dossier::Moment;
use anthill_protocol::dossier::TimeSplit;
use anthill_protocol::job::JobState;
use anthill_protocol::profile::{Finding, Profile};
use anthill_protocol::request::Request;
use anthill_protocol::reservation::{Intrusion, ReservationView};
use anthill_protocol::view::{Analysis, JobView, Rank};
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Frame, Page, Tile, array, shown, tiles};
use crate::charts::{Chart, job as charts};
use crate::parameters::{self, Zoom};
use crate::{Visitor, words};

/// A job's last samples arrive after its end, so its page stays live for this much longer.
const SETTLING: SignedDuration = SignedDuration::from_secs(3);
/// Of more ranks, half of these are the busiest and half the idlest.
const SHOWN_RANKS: usize = 32;
const SHOWN_ANNOTATIONS: usize = 3;

#[derive(Clone, Default, Serialize, Deserialize)]
struct View {
    #[serde(flatten)]
    zoom: Zoom,
    /// The metric of the heat map.
    heat: Option<String>,
}

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    frame: Frame,
    profile: &'a Profile,
    job: &'a JobView,
    analysis: &'a Analysis,
    view: View,
    heat: &'a str,
    tiles: [Tile; 4],
    charts: Vec<Chart>,
    /// These two are empty for whoever may not read them.
    script: String,
    output: String,
    /// On a reservation.
    intrusions: Vec<Intrusion>,
}

impl<'a> JobPage<'a> {
    fn new(profile: &'a Profile, frame: Frame, view: View) -> askama::Result<Self> {
        let (job, choices) = (&profile.job, charts::heat_choices(&profile.sketch));
        let chosen =
            choices.iter().find(|(name, _)| view.heat.as_deref() == Some(name)).or(choices.first());
        let (heat, analysis) =
            (chosen.map_or("", |(name, _)| name), job.analysis.as_ref().ok_or(askama::Error::Fmt)?);
        let (script, output) = Default::default();
        Ok(Self {
            frame,
            profile,
            job,
            analysis,
            view,
            heat,
            tiles: tiles::of(job, analysis),
            charts: charts::of(profile, heat),
            script,
            output,
            intrusions: Vec::new(),
        })
    }

    /// The timeline has the rest.
    fn annotations(&self) -> Vec<&Moment> {
        self.job.annotations().take(SHOWN_ANNOTATIONS).collect()
    }

    fn link(&self, view: View) -> String {
        format!("{}/jobs/{}?{}", self.frame.base, self.job.id, parameters::written(&view))
    }

    fn zoomed(&self, from: i64, to: i64) -> String {
        self.link(View {
            zoom: Zoom { from: Some(from.to_string()), to: Some(to.to_string()) },
            ..self.view.clone()
        })
    }

    fn is_zoomed(&self) -> bool {
        self.view.zoom.from.is_some() || self.view.zoom.to.is_some()
    }

    /// What dragging on a chart does, for those who cannot.
    fn moves(&self) -> Vec<(&'static str, String)> {
        let (from, to) =
            (self.profile.sketch.from, self.profile.sketch.second(self.profile.sketch.points));
        let quarter = ((to - from) / 4).max(1);
        let mut moves =
            vec![("Zoom in", self.zoomed(from + quarter, (to - quarter).max(from + quarter + 2)))];
        if self.is_zoomed() {
            moves.extend([
                ("Zoom out", self.zoomed(from - 2 * quarter, to + 2 * quarter)),
                ("Earlier", self.zoomed(from - 2 * quarter, to - 2 * quarter)),
                ("Later", self.zoomed(from + 2 * quarter, to + 2 * quarter)),
                ("Whole run", self.link(View { zoom: Zoom::default(), ..self.view.clone() })),
            ]);
        }
        moves
    }

    /// Each with its title, its link, and whether it is the one shown.
    fn heats(&self) -> Vec<(&str, String, bool)> {
        let link = |name: &str| self.link(View { heat: Some(name.into()), ..self.view.clone() });
        charts::heat_choices(&self.profile.sketch)
            .into_iter()
            .map(|(name, title)| (title, link(name), name == self.heat))
            .collect()
    }

    /// The link to a finding's time, unless that is the whole run.
    fn occasion(&self, finding: &Finding) -> Option<String> {
        let (from, to) = (finding.from?.as_second(), finding.to?.as_second());
        (finding.from != self.job.started_at && !self.frame.offline)
            .then(|| self.zoomed(from - 1, to + 1))
    }

    /// Each owner's name, its place among the colours, and its share.
    fn shares(split: &TimeSplit) -> Vec<(&'static str, usize, f64)> {
        let parts = TimeSplit::OWNERS.into_iter().zip(split.parts()).enumerate();
        parts
            .map(|(place, (name, seconds))| (name, place, seconds / split.total()))
            .filter(|(.., share)| *share >= 0.005)
            .collect()
    }

    /// What was not in any command that a keeper saw.
    fn unlisted_cpu_seconds(&self) -> Option<f64> {
        let (all, listed) =
            (self.job.usage.cpu_seconds?, self.analysis.commands.iter().map(|one| one.cpu_seconds));
        Some(all - listed.sum::<f64>()).filter(|rest| *rest > 0.1 * all && *rest > 0.5)
    }

    fn ranks(&self) -> Vec<&Rank> {
        let mut ranks: Vec<&Rank> = self.analysis.ranks.iter().collect();
        if ranks.len() > SHOWN_RANKS {
            ranks.sort_by(|a, b| {
                b.work_seconds.unwrap_or(0.0).total_cmp(&a.work_seconds.unwrap_or(0.0))
            });
            ranks.drain(SHOWN_RANKS / 2..ranks.len() - SHOWN_RANKS / 2);
        }
        ranks
    }

    /// What to say of the job's state, unless a finding says it better.
    fn state_note(&self) -> Option<String> {
        let job = self.job;
        match (job.state, &job.reason, job.exit_code) {
            (JobState::OutOfMemory, ..) if job.requested.tasks == 1 => None,
            (JobState::Timeout, ..)
                if job.findings().iter().any(|one| one.kind == "out_of_time") =>
            {
                None
            }
            (_, Some(reason), _) => Some(words::sentence(reason)),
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
    visitor: Extension<Visitor>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> Page {
    let (id, view): (_, View) = (id.parse()?, parameters::read(query.as_deref())?);
    let (profile, script, output) = tokio::join!(
        visitor.ask::<Box<Profile>>(Request::Profile(id, view.zoom.seconds()?)),
        visitor.ask(Request::Script(id)),
        visitor.ask(Request::Output(id)),
    );
    let (profile, script, output) =
        (profile?, script.unwrap_or_default(), output.unwrap_or_default());
    let live =
        profile.job.ended_at.is_none_or(|end| Timestamp::now().duration_since(end) < SETTLING);
    let frame = visitor.frame(title(&profile.job), live);
    if let Some(counts) = profile.job.array {
        return array::page(&visitor, frame, profile.job, counts, query.as_deref()).await;
    }
    let mut intrusions = Vec::new();
    if id.is_reservation() {
        let booked = visitor.ask::<ReservationView>(Request::Reservation(id)).await;
        intrusions.extend(booked.into_iter().flat_map(|booked| booked.intrusions));
    }
    off_thread(move || {
        shown(JobPage { script, output, intrusions, ..JobPage::new(&profile, frame, view)? })
    })
    .await
}

/// The job's page as one HTML file that needs no network. It is for passing on, so it leaves out
/// the command line, the paths, the script and the output.
pub fn report(profile: &Profile) -> std::io::Result<String> {
    let profile = Profile { job: profile.job.clone().redacted(), ..profile.clone() };
    let frame = Frame { offline: true, ..Frame::new(title(&profile.job)) };
    JobPage::new(&profile, frame, View::default())
        .and_then(|page| page.render())
        .map_err(askama::Error::into_io_error)
}
