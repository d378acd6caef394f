//! Two jobs side by side.

use anthill_protocol::JobId;
use anthill_protocol::profile::Profile;
use anthill_protocol::request::Request;
use anthill_protocol::view::JobView;
use askama::Template;
use axum::Extension;
use axum::extract::{Path, RawQuery};
use serde::Deserialize;

use super::{Frame, Page, shown};
use crate::charts::{self, Chart};
use crate::{Visitor, parameters, words};

type Figure = (&'static str, fn(&JobView) -> Option<f64>, fn(Option<f64>) -> String);

fn size(bytes: Option<f64>) -> String {
    words::size(bytes.map(|bytes| bytes as u64))
}

fn whole(count: Option<f64>) -> String {
    words::known(&count)
}

const FIGURES: [Figure; 11] = [
    ("Run time", |job| job.elapsed_seconds, words::duration),
    ("Nodes", |job| Some(job.nodes.len() as f64), whole),
    ("CPUs held", |job| (job.cpus() > 0).then(|| job.cpus() as f64), whole),
    ("CPUs busy", JobView::cpu_cores, words::cores),
    ("CPU time", |job| job.usage.cpu_seconds, words::duration),
    (
        "Of that, in MPI",
        |job| job.analysis.as_ref()?.time.sampled.map(|split| split.mpi_seconds / split.total()),
        words::percent,
    ),
    ("Waiting for a CPU", |job| job.analysis.as_ref()?.time.cpu_wait_seconds, words::duration),
    ("Waiting for I/O", |job| job.analysis.as_ref()?.time.io_wait_seconds, words::duration),
    ("Peak memory", |job| Some(job.usage.memory_peak_bytes? as f64), size),
    ("Read", |job| Some(job.usage.read_bytes? as f64), size),
    ("Written", |job| Some(job.usage.written_bytes? as f64), size),
];

#[derive(Template)]
#[template(path = "comparison.html")]
struct Comparison {
    frame: Frame,
    jobs: [JobView; 2],
    charts: Vec<Chart>,
}

impl Comparison {
    /// Each figure's name, its two values, and the second over the first.
    fn rows(&self) -> impl Iterator<Item = [String; 4]> {
        FIGURES.iter().map(|(name, of, show)| {
            let [first, second] = self.jobs.each_ref().map(of);
            let ratio = first
                .zip(second)
                .map(|(first, second)| second / first)
                .filter(|ratio| ratio.is_finite());
            [
                name.to_string(),
                show(first),
                show(second),
                ratio.map(|ratio| format!("× {ratio:.2}")).unwrap_or_default(),
            ]
        })
    }
}

#[derive(Deserialize)]
struct Other {
    with: JobId,
}

pub(super) async fn page(
    visitor: Extension<Visitor>,
    id: Path<String>,
    RawQuery(query): RawQuery,
) -> Page {
    let (id, Other { with }): (JobId, _) = (id.parse()?, parameters::read(query.as_deref())?);
    let profile = |id| visitor.ask::<Box<Profile>>(Request::Profile(id, None));
    let (first, second) = tokio::try_join!(profile(id), profile(with))?;
    let (frame, charts) = (
        visitor.frame(format!("Jobs {id} and {with}"), false),
        charts::job::comparing([&first, &second]),
    );
    shown(Comparison { frame, jobs: [first.job, second.job], charts })
}
