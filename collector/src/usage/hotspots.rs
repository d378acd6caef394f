//! Totals the CPU time of a period's jobs by function and by library, from their assessments.

use anthill_protocol::api::usage::{Hotspot, Hotspots, UsageQuery};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::splitting::SampledCurves;
use super::sum::{known, plus};
use super::{LiveUsage, UsagePass, UsageReporter};
use crate::storage::assessment_index::MODULE_SEPARATOR;
use crate::storage::job_index::Symbol;

const DEFAULT_ROWS: usize = 20;

/// The CPU seconds and the number of jobs of each code name, by symbol.
struct Totals(Vec<(f64, u64)>);

impl Totals {
    fn add(&mut self, shares: &[(Symbol, f32)], cpu_seconds: f64) {
        for &(symbol, share) in shares {
            let (seconds, jobs) = &mut self.0[symbol as usize];
            *seconds += f64::from(share) * cpu_seconds;
            *jobs += 1;
        }
    }
}

impl UsageReporter {
    /// Reports on the jobs that the query's period and filters select. Only admins may see this.
    pub async fn hotspots(&self, query: UsageQuery, live: LiveUsage) -> Result<Hotspots, ApiError> {
        let query = UsageQuery { every: None, resume_at: None, ..query };
        self.with_curves(query, live, Timestamp::now(), |pass, sampled| Ok(pass.hotspots(sampled)))
            .await
    }
}

impl UsagePass<'_> {
    fn hotspots(&self, sampled: &SampledCurves) -> Hotspots {
        let empty = || Totals(vec![(0.0, 0); self.index.code_names.count()]);
        let mut functions = empty();
        let mut libraries = empty();
        let mut all_seconds = f64::NAN;
        let mut profiled_seconds = f64::NAN;
        let mut pieces = Vec::new();
        for (id, entry) in self.jobs() {
            self.split(id, entry, sampled, &mut pieces);
            // Only the pieces of an attempt with call stacks know whether it was deadlocked.
            let mut profiled = f64::NAN;
            for piece in pieces.iter().map(|piece| &piece.sum) {
                all_seconds = plus(all_seconds, piece.used);
                if !piece.deadlocked.is_nan() {
                    profiled = plus(profiled, piece.used);
                }
            }
            if let Some(assessment) = entry.assessment.as_ref().filter(|_| profiled > 0.0) {
                profiled_seconds = plus(profiled_seconds, profiled);
                functions.add(&assessment.functions, profiled);
                libraries.add(&assessment.libraries, profiled);
            }
        }
        Hotspots {
            cpu_seconds: known(all_seconds),
            cpu_seconds_profiled: known(profiled_seconds),
            functions: self.busiest(functions, all_seconds),
            libraries: self.busiest(libraries, all_seconds),
        }
    }

    fn busiest(&self, totals: Totals, all_seconds: f64) -> Vec<Hotspot> {
        let mut rows = Vec::from_iter((0..).zip(totals.0).filter(|(_, (_, jobs))| *jobs > 0));
        rows.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        rows.truncate(self.query.top.unwrap_or(DEFAULT_ROWS));
        let hotspot = |(symbol, (seconds, jobs)): (Symbol, (f64, u64))| {
            let text = self.index.code_names.text(symbol);
            let (name, module) = text.split_once(MODULE_SEPARATOR).unwrap_or((text, ""));
            Hotspot {
                name: name.into(),
                module: (!module.is_empty()).then(|| module.into()),
                cpu_seconds: known(seconds).unwrap_or(0.0),
                fraction: known(seconds / all_seconds).unwrap_or(0.0),
                jobs,
            }
        };
        rows.into_iter().map(hotspot).collect()
    }
}
