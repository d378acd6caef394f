//! Describes a job's steps, for `anthill job`.

use anthill_protocol::api::steps::{StepView, WHY_STEPS_ARE_MISSING};
use anthill_protocol::api::view::Analysis;
use anthill_protocol::ids::hosts;
use anthill_protocol::units::{format_duration, format_size};

use super::summary::{describe_state, row};

const MAX_STEPS_SHOWN: usize = 20;

fn describe(step: &StepView) -> String {
    let mut parts = Vec::new();
    parts.extend((!step.name.is_empty()).then(|| step.name.clone()));
    parts.push(describe_state(step.state, step.reason.as_deref(), step.exit_code));
    let mut figures = vec![format_duration(step.elapsed_seconds)];
    figures.extend(step.cpu_seconds.map(|seconds| {
        let peak = step.memory_peak_bytes.map(|bytes| format!(" and {}", format_size(bytes)));
        format!("{} of CPU{}", format_duration(seconds), peak.unwrap_or_default())
    }));
    figures.extend((!step.nodes.is_empty()).then(|| format!("on {}", hosts::fold(&step.nodes))));
    format!("{} ({})", parts.join(" "), figures.join(", "))
}

pub(super) fn rows(analysis: &Analysis) -> Vec<Vec<String>> {
    let Analysis { steps, omitted_steps, are_steps_missing, .. } = analysis;
    let shown = StepView::most_telling(steps, MAX_STEPS_SHOWN).into_iter();
    let mut rows =
        Vec::from_iter(shown.map(|step| row(&format!("Step {}", step.number), describe(step))));
    if steps.len() > MAX_STEPS_SHOWN {
        rows.push(row("", format!("--json lists {} steps", steps.len())));
    }
    if *are_steps_missing {
        rows.push(row("Steps", format!("may be missing, because {WHY_STEPS_ARE_MISSING}")));
    }
    rows.extend(omitted_steps.describe().map(|text| row("", text)));
    rows
}
