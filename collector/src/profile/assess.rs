//! Makes a finished job's assessment from its analysis and its call stacks.

use anthill_protocol::api::profile::Finding;
use anthill_stacks::CpuUse;
use jiff::{SignedDuration, Timestamp};

use super::{ProfileInput, Profiles};
use crate::error::Result;
use crate::storage::assessment::{AssessedFinding, Assessment, CodeUse};

/// The kind of finding that reports a deadlock. CPU time after the deadlock began counts as wasted.
const DEADLOCK: &str = "deadlock";
/// The most functions, and the most libraries, that are kept of a job.
const MAX_HOTSPOTS: usize = 8;
/// The smallest share of a job's CPU time for which a function or a library is kept.
const MIN_HOTSPOT_SHARE: f64 = 0.01;
/// The smallest share of a job's CPU time for which a Python package names its application.
const MIN_PACKAGE_SHARE: f64 = 0.2;
const MAX_NAME_CHARS: usize = 200;
const MAX_TEXT_CHARS: usize = 1000;
/// Reactions do not see a job that had been over for longer than this when it was assessed.
const MAX_ANNOUNCEMENT_DELAY: SignedDuration = SignedDuration::from_hours(24);

/// Bounds a text that a job's user may have chosen, and removes its control characters.
fn clean(text: &str, max_chars: usize) -> String {
    text.chars().take(max_chars).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

fn clean_name(name: &str) -> String {
    clean(name, MAX_NAME_CHARS)
}

fn busiest<Name>(ranked: &[(Name, f64)], all_seconds: f64) -> impl Iterator<Item = (&Name, f32)> {
    let shares = ranked.iter().map(move |(name, seconds)| (name, seconds / all_seconds));
    let large = shares.take_while(|(_, share)| *share >= MIN_HOTSPOT_SHARE);
    large.take(MAX_HOTSPOTS).map(|(name, share)| (name, share as f32))
}

fn code_use(cpu: &CpuUse) -> CodeUse {
    let package = cpu.python_packages.first();
    let package = package.filter(|(_, seconds)| *seconds >= MIN_PACKAGE_SHARE * cpu.seconds);
    let functions = busiest(&cpu.functions, cpu.seconds).map(|((name, module), share)| {
        ((clean_name(name), module.as_deref().map(clean_name)), share)
    });
    let libraries = busiest(&cpu.libraries, cpu.seconds);
    let spinning = (cpu.total_seconds - cpu.seconds) / cpu.total_seconds.max(f64::MIN_POSITIVE);
    CodeUse {
        deadlocked_fraction: spinning.clamp(0.0, 1.0) as f32,
        python_package: package.map(|(name, _)| clean_name(name)),
        functions: functions.collect(),
        libraries: libraries.map(|(name, share)| (clean_name(name), share)).collect(),
    }
}

fn shortened(finding: &Finding) -> AssessedFinding {
    AssessedFinding {
        kind: finding.kind.clone(),
        severity: finding.severity,
        message: clean(&finding.message, MAX_TEXT_CHARS),
        advice: clean(&finding.advice, MAX_TEXT_CHARS),
    }
}

impl Profiles {
    /// Assesses a finished job. Its findings are made as they are for another user, because the
    /// account's managers and the site's reactions read them.
    pub async fn assess(&self, input: ProfileInput) -> Result<Assessment> {
        let record = &input.record;
        let started_at = record.started_at.unwrap_or(record.submitted_at);
        let now = Timestamp::now();
        let is_recent = |end| now.duration_since(end) <= MAX_ANNOUNCEMENT_DELAY;
        let is_announced = record.origin.is_none()
            && !record.id.is_reservation()
            && record.ended_at.is_some_and(is_recent);
        let job = record.id;
        let stacks = input.stacks.clone().filter(|stacks| !stacks.have_expired());
        let input = ProfileInput { view: input.view.redacted(), may_see_names: false, ..input };
        let view = self.describe(input).await?;
        let deadlock = view.findings().iter().find(|finding| finding.kind == DEADLOCK);
        let cpu = match stacks {
            Some(stacks) => {
                Some(self.stacks.cpu_use(stacks, deadlock.and_then(|it| it.from)).await)
            }
            None => None,
        };
        let busiest = view.analysis.as_ref().and_then(|analysis| analysis.commands.first());
        // A job that only waited has no busiest command.
        let command = busiest.map(|it| &it.name).or_else(|| cpu.as_ref()?.longest_command.as_ref());
        Ok(Assessment {
            job,
            started_at,
            announced_at: is_announced.then_some(now),
            command: command.map(|name| clean_name(name)),
            findings: view.findings().iter().map(shortened).collect(),
            code: cpu.as_ref().map(code_use),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_most_8_libraries_are_kept_and_each_has_1_percent_of_the_time() {
        let kept = |seconds: &[f64]| {
            let libraries = seconds.iter().map(|&seconds| ("lib".into(), seconds)).collect();
            code_use(&CpuUse { seconds: 100.0, libraries, ..CpuUse::default() }).libraries.len()
        };
        assert_eq!([kept(&[5.0; 8]), kept(&[5.0; 9])], [8, 8]);
        assert_eq!([kept(&[50.0, 1.0]), kept(&[50.0, 0.99])], [2, 1]);
    }

    #[test]
    fn names_and_texts_are_cut_at_their_limits() {
        let kept = |count, limit| clean(&"é".repeat(count), limit).chars().count();
        assert_eq!([200, 201].map(|count| kept(count, MAX_NAME_CHARS)), [200, 200]);
        assert_eq!([1000, 1001].map(|count| kept(count, MAX_TEXT_CHARS)), [1000, 1000]);
        assert_eq!(clean_name("a\0b\nc"), "a b c");
    }

    #[test]
    fn a_python_package_names_the_application_from_20_percent_of_the_time() {
        let is_named = |seconds| {
            let python_packages = vec![("numpy".into(), seconds)];
            let cpu = CpuUse { seconds: 100.0, python_packages, ..CpuUse::default() };
            code_use(&cpu).python_package.is_some()
        };
        assert_eq!([19.9, 20.0].map(is_named), [false, true]);
    }
}
