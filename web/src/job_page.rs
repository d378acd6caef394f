//! A job's profile: the verdict, then used against requested, then the charts.

use anthill_protocol::job::JobState;
use anthill_protocol::profile::{self, Profile};
use anthill_protocol::request::Request;
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::view::{JobView, Rank};
use askama::Template;
use axum::Extension;
use axum::extract::Path;
use axum::response::Html;
use jiff::{SignedDuration, Timestamp};

use crate::charts::{self, Chart};
use crate::pages::{Frame, Page};
use crate::{Visitor, words};

/// A job's last samples arrive after its end, so its page stays live for this much longer.
const SETTLING: SignedDuration = SignedDuration::from_secs(3);

const SHOWN_RANKS: usize = 256;

/// One resource: what was used, against what was asked for.
struct Tile {
    name: &'static str,
    used: String,
    against: String,
    /// Used over requested.
    share: Option<f64>,
    detail: String,
}

#[derive(Template)]
#[template(path = "job.html")]
struct JobPage<'a> {
    frame: Frame,
    job: &'a JobView,
    tiles: [Tile; 4],
    charts: Vec<Chart>,
    interval_seconds: u64,
    caveat: Option<&'a str>,
}

impl<'a> JobPage<'a> {
    fn new(profile: &'a Profile, frame: Frame) -> Self {
        let (job, interval_seconds) = (&profile.job, profile.interval_seconds);
        let (charts, caveat) = (charts::of_job(profile), profile::caveat(&profile.series));
        Self { frame, job, tiles: tiles(job), charts, interval_seconds, caveat }
    }

    fn ranks(&self) -> &[Rank] {
        self.job.analysis.as_ref().map_or(&[], |analysis| &analysis.ranks)
    }

    /// What to say of the job's state, unless a finding says it better.
    fn state_note(&self) -> Option<String> {
        let job = self.job;
        match (job.state, &job.reason, job.exit_code) {
            (JobState::OutOfMemory, ..) if job.requested.tasks == 1 => None,
            (_, Some(reason), _) => Some(words::sentence(reason)),
            (JobState::Pending, ..) => Some("Waiting to start.".into()),
            (JobState::Failed, _, Some(code)) => {
                Some(format!("The command exited with status {code}."))
            }
            _ => None,
        }
    }
}

fn tiles(job: &JobView) -> [Tile; 4] {
    let (usage, requested) = (&job.usage, &job.requested);
    let share = |used: Option<f64>, requested: Option<u64>| Some(used? / requested? as f64);
    let against =
        |limit: Option<String>| limit.map_or("(no limit)".into(), |limit| format!("of {limit}"));
    let waited =
        job.started_at.map(|start| start.duration_since(job.submitted_at).as_secs_f64().max(0.0));
    [
        Tile {
            name: "CPU, on average",
            used: words::cores(job.cpu_cores()),
            against: against(Some(format_count(job.cpus(), "CPU"))),
            share: share(job.cpu_cores(), Some(job.cpus())),
            detail: format!("{} of CPU time", words::duration(usage.cpu_seconds)),
        },
        Tile {
            name: "Memory, at its peak",
            used: words::size(usage.memory_peak_bytes),
            against: against(requested.memory_bytes.map(format_size)),
            share: share(usage.memory_peak_bytes.map(|bytes| bytes as f64), requested.memory_bytes),
            detail: format!(
                "{}not counting page cache",
                if job.nodes.len() > 1 { "on any one node, " } else { "" }
            ),
        },
        Tile {
            name: "Run time",
            used: words::duration(job.elapsed_seconds),
            against: against(requested.time_seconds.map(|seconds| format_duration(seconds as f64))),
            share: share(job.elapsed_seconds, requested.time_seconds),
            detail: format!("after {} in the queue", words::duration(waited)),
        },
        Tile {
            name: "I/O",
            used: words::size(usage.written_bytes),
            against: "written".into(),
            share: None,
            detail: format!("and {} read", words::size(usage.read_bytes)),
        },
    ]
}

fn title(job: &JobView) -> String {
    format!("Job {}: {}", job.id, job.name)
}

pub(crate) async fn page(visitor: Extension<Visitor>, id: Path<String>) -> Page {
    let profile: Box<Profile> = visitor.ask(Request::Profile(id.parse()?)).await?;
    let live =
        profile.job.ended_at.is_none_or(|end| Timestamp::now().duration_since(end) < SETTLING);
    Ok(Html(JobPage::new(&profile, Frame::new(title(&profile.job), live)).render()?))
}

/// The job's page as one HTML file that needs no network.
pub fn report(profile: &Profile) -> std::io::Result<String> {
    let frame = Frame { offline: true, ..Frame::new(title(&profile.job), false) };
    JobPage::new(profile, frame).render().map_err(askama::Error::into_io_error)
}
