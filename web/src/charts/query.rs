//! Builds the chart of a PromQL query's result.

use anthill_formats::prometheus::api::selector_text;
use anthill_protocol::api::promql::PromqlSeries;

use super::{Chart, Style, Trace, Unit, node};

/// The Unix seconds at which a query was evaluated.
#[derive(Clone, Copy)]
pub(crate) struct Steps {
    pub(crate) from: i64,
    pub(crate) interval: i64,
    pub(crate) count: usize,
}

impl Steps {
    pub(crate) fn last(self) -> i64 {
        self.from + (self.count as i64 - 1) * self.interval
    }
}

/// Names each series by the labels that set it apart from the others.
fn names(all: &[PromqlSeries], title: &str) -> Vec<String> {
    let first = all.first().map_or(&[][..], |first| &first.labels);
    let shared =
        Vec::from_iter(first.iter().filter(|it| all.iter().all(|one| one.labels.contains(it))));
    let name = |series: &PromqlSeries| {
        let mut own =
            Vec::from_iter(series.labels.iter().filter(|it| !shared.contains(it)).cloned());
        // In node_exporter's series, `instance` repeats `node`.
        own.retain(|(name, value)| {
            name != "instance" || !series.labels.contains(&("node".into(), value.clone()))
        });
        match &own[..] {
            [] if series.labels.is_empty() => title.into(),
            [] => selector_text(&series.labels),
            [(_, value)] => value.clone(),
            _ => selector_text(&own),
        }
    };
    all.iter().map(name).collect()
}

pub(crate) fn chart(title: &str, unit: Unit, all: &[PromqlSeries], steps: Steps) -> Chart {
    let traces = all.iter().zip(names(all, title)).map(|(series, name)| {
        let mut values = vec![None; steps.count];
        for &(time_ms, value) in &series.points {
            if let Some(place) =
                values.get_mut(((time_ms / 1000 - steps.from) / steps.interval) as usize)
            {
                *place = Some(value).filter(|value| value.is_finite());
            }
        }
        let interval = steps.interval as u64;
        Trace { name, style: Style::Line, from: steps.from, interval, values, band: None }
    });
    let mut chart = node::limit_traces(Chart::new("query", title, "").with(traces)).in_units(unit);
    chart.is_wide = true;
    chart.span = (steps.from, steps.last().max(steps.from + 1));
    chart
}
