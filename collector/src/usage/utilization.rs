//! Divides the whole cluster's time into allocated, down, planned down and idle.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::Name;
use anthill_protocol::api::usage::UsageQuery;
use anthill_protocol::api::utilization::{ResourceTime, Utilization};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::splitting::SampledCurves;
use super::{LiveUsage, UsagePass, UsageReporter};
use crate::promql::NodeOffer;
use crate::storage::availability::{Amounts, Span};

/// The amounts that jobs held, multiplied by the seconds for which they did.
#[derive(Default)]
struct Allocated {
    own: Amounts,
    imported: Amounts,
    /// When the cluster's first job started. A node whose joining was not recorded counts from then.
    first_job_ms: i64,
}

impl Allocated {
    fn divide(&self, spans: &[Span]) -> Utilization {
        let [cpus, gpus, memory_bytes] = std::array::from_fn(|kind| {
            let total = |amounts: fn(&Span) -> Amounts| {
                let seconds =
                    |span: &Span| (span.period_ms.end - span.period_ms.start) as f64 / 1e3;
                spans.iter().fold(0.0, |sum, span| sum + amounts(span)[kind] * seconds(span))
            };
            ResourceTime {
                allocated: self.own[kind] + self.imported[kind],
                down: total(|span| span.down),
                planned_down: total(|span| span.planned_down),
                // Jobs that share CPUs can be allocated more than the nodes offer.
                idle: (total(Span::available) - self.own[kind]).max(0.0),
            }
        });
        Utilization { cpus, gpus, memory_bytes, has_imported_jobs: self.imported[0] > 0.0 }
    }
}

impl UsagePass<'_> {
    fn allocated(&self, sampled: &SampledCurves) -> Allocated {
        let mut allocated = Allocated { first_job_ms: self.lifetime_ms.0, ..Allocated::default() };
        let mut pieces = Vec::new();
        for (id, entry) in self.jobs() {
            self.split(id, entry, sampled, &mut pieces);
            let sum = if entry.is_imported { &mut allocated.imported } else { &mut allocated.own };
            for piece in pieces.iter().map(|piece| &piece.sum) {
                *sum = [sum[0] + piece.allocated, sum[1] + piece.gpus, sum[2] + piece.memory];
            }
        }
        allocated
    }
}

impl UsageReporter {
    /// Reports on the part of `period` that has passed. `nodes` are those of today.
    pub async fn utilization(
        &self,
        period: Range<Timestamp>,
        nodes: BTreeMap<Name, NodeOffer>,
        live: LiveUsage,
    ) -> Result<Utilization, ApiError> {
        // This also corrects the ends of lost jobs. If the disk is full, the report is made without
        // those corrections.
        let _ = self.fill_in_unmeasured().await;
        let now = Timestamp::now();
        let period_ms = period.start.as_millisecond()..period.end.min(now).as_millisecond();
        let query =
            UsageQuery { from: Some(period.start), to: Some(period.end), ..UsageQuery::default() };
        let allocated =
            self.with_curves(query, live, now, |pass, sampled| Ok(pass.allocated(sampled))).await?;
        self.store
            .blocking(move |store| {
                let index = store.journal.job_index.read()?;
                let today = nodes.iter().map(|(name, offer)| {
                    let joined_ms = Some(offer.joined_ms).filter(|at_ms| *at_ms > 0);
                    (name, joined_ms.unwrap_or(allocated.first_job_ms), offer.status())
                });
                let spans = index.node_spans(today, &period_ms).into_values().flatten();
                Ok(allocated.divide(&Vec::from_iter(spans)))
            })
            .await
    }
}
