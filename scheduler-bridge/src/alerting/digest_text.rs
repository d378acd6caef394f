//! Writes the text of the weekly digest.

use std::fmt;

use anthill_collector::AssessedFinding;
use anthill_protocol::api::usage::UsageRow;
use anthill_protocol::units::{format_count, format_hours};
use jiff::Timestamp;

const DAY_SECONDS: i64 = 24 * 3600;
const WEEK_SECONDS: i64 = 7 * DAY_SECONDS;
/// The first Monday after the Unix epoch.
const FIRST_MONDAY: i64 = 4 * DAY_SECONDS;

/// A week from Monday to Sunday. Weeks are in UTC, so that collectors in different time zones agree
/// on them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Week {
    end_second: i64,
}

impl Week {
    /// The last week that was complete at `at`.
    pub(super) fn before(at: Timestamp) -> Self {
        Self {
            end_second: at.as_second() - (at.as_second() - FIRST_MONDAY).rem_euclid(WEEK_SECONDS),
        }
    }

    fn before_end(self, seconds: i64) -> Timestamp {
        Timestamp::from_second(self.end_second - seconds).unwrap_or_default()
    }

    pub(super) fn start(self) -> Timestamp {
        self.before_end(WEEK_SECONDS)
    }

    pub(super) fn end(self) -> Timestamp {
        self.before_end(0)
    }
}

impl fmt::Display for Week {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sunday = self.before_end(DAY_SECONDS);
        write!(f, "{} to {}", self.start().strftime("%F"), sunday.strftime("%F"))
    }
}

pub(super) struct WastefulJob {
    pub(super) row: UsageRow,
    pub(super) finding: AssessedFinding,
    pub(super) url: String,
}

/// The part of a digest about the recipient's own jobs, or about an account that they manage.
pub(super) struct Section {
    pub(super) account: Option<String>,
    pub(super) total: UsageRow,
    /// The users who wasted the most.
    pub(super) members: Vec<UsageRow>,
    pub(super) omitted_members: u64,
    pub(super) jobs: Vec<WastefulJob>,
}

pub(super) struct Digest<'a> {
    pub(super) week: Week,
    pub(super) sections: Vec<Section>,
    pub(super) base_url: &'a str,
}

/// Puts a user's text on one short line, so that it cannot add lines to another user's e-mail.
fn inline(text: &str) -> String {
    format!("{:.80}", text.replace(|c: char| c.is_control() || c.is_whitespace(), " "))
}

fn figures(row: &UsageRow) -> String {
    let held = format!(
        "{} held {} core-hours",
        format_count(row.jobs, "job"),
        format_hours(row.cpu_seconds_allocated)
    );
    match row.efficiency.zip(row.cpu_seconds_wasted) {
        Some((efficiency, wasted)) => {
            format!(
                "{held}, at an efficiency of {:.0}% ({} wasted)",
                100.0 * efficiency,
                format_hours(wasted)
            )
        }
        None => format!("{held}, of which the use is unknown"),
    }
}

impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.account {
            Some(account) => writeln!(f, "ACCOUNT {}", inline(account))?,
            None => writeln!(f, "YOUR JOBS")?,
        }
        writeln!(f, "\n{}.", figures(&self.total))?;
        if self.total.gpu_seconds_allocated > 0.0 {
            writeln!(
                f,
                "They also held {} GPU-hours.",
                format_hours(self.total.gpu_seconds_allocated)
            )?;
        }
        if self.account.is_some() {
            writeln!(f)?;
            for member in &self.members {
                writeln!(f, "  {}: {}", inline(&member.key), figures(member))?;
            }
            if self.omitted_members > 0 {
                writeln!(f, "  and {}", format_count(self.omitted_members, "other user"))?;
            }
        }
        if !self.jobs.is_empty() {
            writeln!(f, "\nThe jobs with a finding that wasted the most:")?;
        }
        for WastefulJob { row, finding, url } in &self.jobs {
            let Some(job) = &row.job else { continue };
            write!(f, "\n  Job {} ({}) of {}", row.key, inline(&job.name), inline(&job.user))?;
            if let Some(wasted) = row.cpu_seconds_wasted {
                let held = format_hours(row.cpu_seconds_allocated);
                write!(f, " wasted {} of {held} core-hours", format_hours(wasted))?;
            }
            writeln!(f, ".\n  {}\n  {}\n  {url}", finding.message, finding.advice)?;
        }
        Ok(())
    }
}

impl fmt::Display for Digest<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Your week on the cluster, {} (UTC).\n", self.week)?;
        if self.sections.is_empty() {
            writeln!(f, "No job of yours, or of an account that you manage, ran in this week.\n")?;
        }
        for section in &self.sections {
            writeln!(f, "{section}")?;
        }
        let [from, to] = [self.week.start(), self.week.end()];
        writeln!(f, "All the figures: {}/usage?from={from}&to={to}&by=finding", self.base_url)
    }
}
