//! The page that compares two jobs side by side.

use anthill_protocol::JobId;
use anthill_protocol::api::profile::Profile;
use anthill_protocol::api::stacks::Clock;
use anthill_protocol::api::view::JobView;
use anthill_protocol::rpc::request::{ApiError, Request};
use askama::Template;
use axum::Extension;
use axum::extract::Path;
use serde::Deserialize;

use super::form::{FilterForm, FormPageResult};
use super::stacks::StackSection;
use super::{Frame, format, render};
use crate::charts::Chart;
use crate::server::state::Session;

type Figure = (&'static str, fn(&JobView) -> Option<f64>, fn(Option<f64>) -> String);

fn size(bytes: Option<f64>) -> String {
    format::size(bytes.map(|bytes| bytes as u64))
}

fn whole(count: Option<f64>) -> String {
    format::known(&count)
}

const FIGURES: [Figure; 11] = [
    ("Run time", |job| job.elapsed_seconds, format::duration),
    ("Nodes", |job| Some(job.nodes.len() as f64), whole),
    ("CPUs held", |job| (job.cpus() > 0).then(|| job.cpus() as f64), whole),
    ("CPUs busy", JobView::cpu_cores, format::cores),
    ("CPU time", |job| job.usage.cpu_seconds, format::duration),
    (
        "Share of CPU time in MPI",
        |job| job.analysis.as_ref()?.time.sampled.map(|split| split.mpi_seconds / split.total()),
        format::percent,
    ),
    ("Waiting for a CPU", |job| job.analysis.as_ref()?.time.cpu_wait_seconds, format::duration),
    ("Waiting for I/O", |job| job.analysis.as_ref()?.time.io_wait_seconds, format::duration),
    ("Peak memory", |job| Some(job.usage.memory_peak_bytes? as f64), size),
    ("Read", |job| Some(job.usage.read_bytes? as f64), size),
    ("Written", |job| Some(job.usage.written_bytes? as f64), size),
];

#[derive(Template)]
#[template(path = "comparison.html")]
struct ComparisonPage {
    frame: Frame,
    jobs: [JobView; 2],
    stack_section: StackSection,
    charts: Vec<Chart>,
}

impl ComparisonPage {
    /// Returns each figure's name, its two values, and the ratio of the second to the first.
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

/// Takes the comparison's place when there is no job to compare with.
#[derive(Template)]
#[template(path = "comparison_form.html")]
struct ComparisonFormPage {
    frame: Frame,
    id: JobId,
    form: FilterForm,
}

#[derive(Default, Deserialize)]
struct CompareParameters {
    clock: Option<Clock>,
}

pub(super) async fn page(
    session: Extension<Session>,
    id: Path<String>,
    mut form: FilterForm,
) -> FormPageResult {
    let id: JobId = id.parse()?;
    let CompareParameters { clock } = form.read();
    let with = form.typed("with").parse::<JobId>().map_err(|error| form.refuse(error));
    // If `with` is not an id, the form has an error, and so sends no request.
    let (first, second) = tokio::join!(
        session.request::<Box<Profile>>(Request::Profile(id, None)),
        form.request::<Box<Profile>>(&session, Request::Profile(with.unwrap_or(id), None)),
    );
    let first = first?;
    let second = match second {
        // The first job could be read, so these errors concern only the job in the form.
        Err(refusal @ (ApiError::Forbidden(_) | ApiError::NotNow(_))) => {
            form.refuse(refusal);
            None
        }
        second => second?,
    };
    let Some(second) = second else {
        let frame = session.frame(format!("Compare job {id}"), false);
        return Ok((form.status(), render(ComparisonFormPage { frame, id, form })?));
    };
    let frame = session.frame(format!("Jobs {id} and {}", second.job.id), false);
    let charts = crate::charts::job::comparison([&first, &second]);
    let stack_section =
        StackSection::for_comparison(&session, [&first.job, &second.job], clock).await?;
    let page = ComparisonPage { frame, jobs: [first.job, second.job], stack_section, charts };
    Ok((form.status(), render(page)?))
}
