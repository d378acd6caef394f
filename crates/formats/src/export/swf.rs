//! Writes jobs as a trace in the Standard Workload Format, in which names are replaced by numbers.

use std::collections::HashMap;
use std::io::{self, Write};

use anthill_protocol::api::usage::{JobColumns, UsageReport, UsageRow};
use anthill_protocol::job::JobState;

const UNKNOWN: i64 = -1;

/// Writes the jobs that started in the report's period and have ended, each with its whole run
/// time.
pub(super) fn write(report: &UsageReport) -> io::Result<Vec<u8>> {
    let jobs = report.rows.iter().filter_map(|row| Some((row, row.job.as_ref()?)));
    let mut jobs: Vec<(&UsageRow, &JobColumns)> =
        jobs.filter(|(row, job)| row.jobs_started > 0 && job.state.is_finished()).collect();
    jobs.sort_by_key(|(_, job)| job.submitted_at);
    let zero = jobs.first().map_or(0, |(_, job)| job.submitted_at.as_second());
    let processors = jobs.iter().map(|(_, job)| job.cpus).fold(report.cpus.max(1), u64::max);
    let mut out = Vec::new();
    writeln!(out, "; Version: 2.2\n; MaxJobs: {}\n; UnixStartTime: {zero}", jobs.len())?;
    writeln!(out, "; TimeZoneString: {}\n; MaxProcs: {processors}", report.zone)?;
    let mut numbers: [HashMap<&str, usize>; 4] = Default::default();
    for (number, (row, job)) in (1..).zip(jobs) {
        let mut names =
            numbers.iter_mut().zip([&job.user, &job.account, &job.name, &job.partition]);
        let [user, group, program, partition] = [(); 4].map(|()| {
            names.next().map_or(0, |(known, name)| {
                let next = known.len() + 1;
                *known.entry(name).or_insert(next)
            })
        });
        let submit = job.submitted_at.as_second();
        let start = job.started_at.as_second();
        let run = job.elapsed_seconds.ceil().max(1.0);
        let cpus = if job.cpus > 0 { job.cpus as i64 } else { UNKNOWN };
        let busy = row
            .cpu_seconds
            .map(|used| used / row.cpu_seconds_allocated)
            .filter(|busy| busy.is_finite());
        let used = busy.map_or(UNKNOWN, |busy| (busy * job.elapsed_seconds).round() as i64);
        let limit = job.time_limit_seconds.map_or(UNKNOWN, |seconds| seconds as i64);
        let status = match job.state {
            JobState::Completed => 1,
            JobState::Cancelled => 5,
            _ => 0,
        };
        let wait = (start - submit).max(0);
        let submit = submit - zero;
        writeln!(
            out,
            "{number} {submit} {wait} {run} {cpus} {used} -1 {cpus} {limit} -1 {status} {user} {group} {program} -1 {partition} -1 -1"
        )?;
    }
    Ok(out)
}
