//! Parses the Standard Workload Format of the Parallel Workloads Archive. Each line is one job, as
//! eighteen numbers in which -1 means unknown. Lines that begin with `;` are comments.

use std::collections::BTreeMap;

/// The number of fields up to the requested time. The only later field that is used is the user,
/// which may be unknown.
const NEEDED_FIELDS: usize = 9;
const FIELDS: usize = 18;
const MAX_FIELD_VALUE: f64 = 1e10;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TraceError {
    #[error("line {line} has {found} fields, where the Standard Workload Format has {FIELDS}")]
    Fields { line: usize, found: usize },
    #[error("line {line}: field {field} is {text:?}, which is not a number up to 10,000,000,000")]
    Number { line: usize, field: usize, text: String },
    #[error("it has no jobs in the Standard Workload Format")]
    Empty,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TracedJob {
    pub number: i64,
    pub submit_second: i64,
    pub run_seconds: u64,
    pub processors: u32,
    pub limit_seconds: u64,
    pub user: i64,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub jobs: Vec<TracedJob>,
    /// The processor count from the header's `MaxProcs`.
    pub processors: Option<u32>,
    /// The number of jobs that cannot be replayed, by reason.
    pub skipped: BTreeMap<&'static str, usize>,
    lines: usize,
}

impl Trace {
    pub fn read_line(&mut self, line: &str) -> Result<(), TraceError> {
        self.lines += 1;
        let line = line.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}' || c == '"');
        if let Some(comment) = line.strip_prefix([';', '#']) {
            let (name, value) = comment.split_once(':').unwrap_or_default();
            if name.trim().eq_ignore_ascii_case("MaxProcs") {
                self.processors = value.trim().parse().ok().filter(|&count| count > 0);
            }
            return Ok(());
        }
        // Spreadsheets put commas, semicolons or tabs between cells, and leave unknown ones empty.
        let separator =
            [';', ','].into_iter().find(|&c| line.matches(c).count() >= NEEDED_FIELDS - 1);
        let fields: Vec<&str> = match separator {
            Some(separator) => {
                line.split(separator).map(|cell| cell.trim_matches([' ', '"'])).collect()
            }
            None => line.split(';').next().unwrap_or(line).split_whitespace().collect(),
        };
        let is_before_first_job = self.jobs.is_empty() && self.skipped.is_empty();
        let is_title =
            fields.first().is_some_and(|first| !first.starts_with(|c: char| c.is_ascii_digit()));
        if fields.iter().all(|field| field.is_empty()) || is_before_first_job && is_title {
            return Ok(());
        }
        if fields.len() < FIELDS {
            return Err(TraceError::Fields { line: self.lines, found: fields.len() });
        }
        let number = |field: usize| match fields[field - 1] {
            "" => Ok(-1),
            text => (text.parse::<f64>().ok().filter(|number| number.abs() <= MAX_FIELD_VALUE))
                .map(|number| number.round() as i64)
                .ok_or_else(|| TraceError::Number {
                    line: self.lines,
                    field,
                    text: format!("{text:.40}"),
                }),
        };
        let submit_second = number(2)?;
        let run = number(4)?;
        let limit = number(9)?;
        let processors = [number(8)?, number(5)?].into_iter().find(|&count| count > 0);
        let job = TracedJob {
            number: number(1)?,
            submit_second,
            // A job is killed at its limit. A job with no limit is assumed to have requested its
            // exact run time.
            run_seconds: if limit > 0 { run.min(limit) } else { run }.max(0) as u64,
            processors: processors.unwrap_or(0).min(u32::MAX.into()) as u32,
            limit_seconds: if limit > 0 { limit } else { run.max(1) } as u64,
            user: number(12)?,
        };
        match () {
            () if submit_second < 0 => self.skip("with no submit time"),
            () if processors.is_none() => self.skip("with no processor count"),
            () if run <= 0 => self.skip("that never ran"),
            () => self.jobs.push(job),
        }
        Ok(())
    }

    pub(crate) fn skip(&mut self, why: &'static str) {
        *self.skipped.entry(why).or_default() += 1;
    }

    pub fn finish(self) -> Result<Self, TraceError> {
        if self.jobs.is_empty() && self.skipped.is_empty() {
            Err(TraceError::Empty)
        } else {
            Ok(self)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_traces_are_replayed_or_refused() {
        let seed = "; MaxProcs: 8\n1 0 5 100 4 -1 -1 4 200 -1 1 3 1 1 1 1 1 1\n2 7 0 50 8 -1 -1 8 60 -1 1 4 1 1 1 1 1 1\n";
        anthill_fuzz::fuzz_text(&[seed, &seed.replace(" -1 ", ",-1,").replace(' ', ",")], |text| {
            let mut trace = Trace::default();
            let is_read = text.lines().all(|line| trace.read_line(line).is_ok());
            let count = trace.jobs.len();
            let processors = trace.processors.unwrap_or(8);
            let replay = crate::replay::simulation::replay(trace, processors, Default::default());
            replay.inspect(|replay| assert!(replay.scores().jobs <= count)).is_ok() && is_read
        });
    }
}
