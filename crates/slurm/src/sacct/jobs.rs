//! Converts the rows of a file of `sacct` output into jobs, merging each job's steps into it.

use std::collections::BTreeMap;
use std::io::BufRead;

use anthill_protocol::api::import::{ImportedJob, ImportedMetrics};
use anthill_protocol::job::record::Origin;
use anthill_protocol::job::{JobState, Usage};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::file::{RawRow, SacctError, SacctFile};
use crate::exit::ExitStatus;
use crate::row::dates::DateOrder;
use crate::row::{Phase, RowError, SlurmRow};

const ID_COLUMNS: &str = "JobIDRaw JobID";
/// How far a step's start may lie outside the run that it belongs to, since a spreadsheet may have
/// dropped the seconds.
const STEP_SLACK_SECONDS: u64 = 60;

/// Why a row produced no job.
#[derive(Debug, PartialEq, Eq)]
pub enum SkippedRow {
    Unfinished,
    NeverRan,
    Invalid { line: u64, why: RowError },
}

/// Reads jobs from `sacct` output, each with its steps merged in. Only one job is in memory at a
/// time.
pub struct SacctReader<R> {
    file: SacctFile<R>,
    cluster: String,
    /// A row that was read ahead while looking for the previous job's steps.
    lookahead: Option<RawRow>,
    first_pass: FirstPass,
}

/// The results of a first pass over a file. Input from a pipe gets no first pass.
#[derive(Default)]
pub struct FirstPass {
    /// The steps that sorting has separated from their job, by job id.
    steps: BTreeMap<String, Vec<StepRow>>,
    /// The line numbers of those steps, in ascending order.
    lines: Vec<u64>,
    date_order: DateOrder,
}

struct StepRow {
    line: u64,
    /// The start as written, because the first pass does not yet know the file's date order.
    start: String,
    usage: Result<Usage, RowError>,
}

impl StepRow {
    fn of(row: &SlurmRow, line: u64) -> Self {
        let usage = row.usage().map_err(|why| RowError::InStep { line, why: why.into() });
        Self { line, start: row.short_text("Start"), usage }
    }
}

/// One run of a job. With `--duplicates`, a requeued job has a row for each run, all with the same
/// id.
struct JobRun {
    id: String,
    span: Option<(Timestamp, Timestamp)>,
}

impl JobRun {
    fn of(row: &SlurmRow) -> Self {
        Self { id: row.short_text(ID_COLUMNS), span: row.span().ok().flatten() }
    }

    /// Whether a step of this job belongs to this run, given the step's possible start times.
    fn covers(&self, step_starts: Option<[Timestamp; 2]>) -> bool {
        let Some(((start, end), starts)) = self.span.zip(step_starts) else { return true };
        let distance = |at: Timestamp| at.clamp(start, end).as_second().abs_diff(at.as_second());
        starts.into_iter().any(|at| distance(at) <= STEP_SLACK_SECONDS)
    }

    fn has(&self, step: &SlurmRow) -> bool {
        step.parent_job_id() == Some(&self.id) && self.covers(step.instants("Start").ok().flatten())
    }
}

impl<R: BufRead> SacctReader<R> {
    /// Opens the input. Times without a zone are in `zone`, and jobs without a cluster belong to
    /// `cluster`.
    pub fn open(input: R, zone: TimeZone, cluster: String) -> Result<Self, SacctError> {
        let file = SacctFile::open(input, zone)?;
        Ok(Self { file, cluster, lookahead: None, first_pass: FirstPass::default() })
    }

    /// Reads the whole file to learn its date order and to collect the steps that do not follow
    /// their jobs.
    pub fn first_pass(mut self) -> Result<FirstPass, SacctError> {
        let mut found = FirstPass::default();
        let mut run = None;
        while let Some(RawRow { line, cells }) = self.file.next_record()? {
            let Ok(row) = cells.map(|cells| self.file.row(cells)) else {
                run = None;
                continue;
            };
            for text in ["Submit", "Start", "End"].iter().filter_map(|name| row.text(name)) {
                found.date_order.learn(text);
            }
            match row.parent_job_id() {
                None => run = Some(JobRun::of(&row)),
                Some(_) if run.as_ref().is_some_and(|run| run.has(&row)) => {}
                Some(job) => {
                    found.lines.push(line);
                    found.steps.entry(job.into()).or_default().push(StepRow::of(&row, line));
                }
            }
            self.file.date_order = found.date_order;
        }
        Ok(found)
    }

    pub fn with_first_pass(mut self, first_pass: FirstPass) -> Self {
        self.file.date_order = first_pass.date_order;
        Self { first_pass, ..self }
    }

    /// Returns the next row, skipping the steps that the first pass collected.
    fn next_record(&mut self) -> Result<Option<RawRow>, SacctError> {
        if self.lookahead.is_some() {
            return Ok(self.lookahead.take());
        }
        while let Some(record) = self.file.next_record()? {
            if self.first_pass.lines.binary_search(&record.line).is_err() {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// Takes the steps of a run: those that were separated from it, and those that follow its row.
    fn take_steps(&mut self, run: &JobRun) -> Result<Vec<StepRow>, SacctError> {
        let mut steps = Vec::new();
        if let Some(separated) = self.first_pass.steps.get_mut(&run.id) {
            let belongs_to_run = |step: &mut StepRow| run.covers(self.file.instants(&step.start));
            steps.extend(separated.extract_if(.., belongs_to_run));
        }
        while let Some(record) = self.next_record()? {
            let row = record.cells.clone().map(|cells| self.file.row(cells));
            match row {
                Ok(row) if row.parent_job_id() == Some(&run.id) => {
                    steps.push(StepRow::of(&row, record.line))
                }
                _ => {
                    self.lookahead = Some(record);
                    break;
                }
            }
        }
        Ok(steps)
    }

    /// After the last row, reports each step that belonged to no job.
    fn next_orphan(&mut self) -> Option<SkippedRow> {
        loop {
            let mut job = self.first_pass.steps.first_entry()?;
            if let Some(StepRow { line, .. }) = job.get_mut().pop() {
                let why = RowError::StepWithoutJob(job.key().clone());
                return Some(SkippedRow::Invalid { line, why });
            }
            job.remove();
        }
    }

    /// Returns the next job or the reason for skipping a row, and `None` at the end of the input.
    pub fn next_job(&mut self) -> Result<Option<Result<ImportedJob, SkippedRow>>, SacctError> {
        let Some(RawRow { line, cells }) = self.next_record()? else {
            return Ok(self.next_orphan().map(Err));
        };
        let invalid = |why| Err(SkippedRow::Invalid { line, why });
        let row = match cells {
            Ok(cells) => self.file.row(cells),
            Err(why) => return Ok(Some(invalid(why))),
        };
        if row.parent_job_id().is_some() {
            return Ok(Some(invalid(RowError::StepOutOfOrder)));
        }
        let run = JobRun::of(&row);
        let cells = row.cells;
        let mut steps = self.take_steps(&run)?.into_iter();
        let used = steps.try_fold(Usage::default(), |sum, step| Ok(sum.plus(step.usage?)));
        let job = used.and_then(|used| job(&self.file.row(cells), used, &self.cluster));
        Ok(Some(job.unwrap_or_else(invalid)))
    }
}

fn job(
    row: &SlurmRow,
    steps: Usage,
    cluster: &str,
) -> Result<Result<ImportedJob, SkippedRow>, RowError> {
    let state = match row.phase()? {
        Phase::In(state) if state.is_finished() => state,
        Phase::Requeued => JobState::Preempted,
        // With `--duplicates`, the part of a run before the job was resized has its own row.
        Phase::Transitional
            if row.text("State") == Some("RESIZING") && row.text("End").is_some() =>
        {
            JobState::Preempted
        }
        _ => return Ok(Err(SkippedRow::Unfinished)),
    };
    let number = row.number()?;
    let nodes = row.nodes()?;
    let Some((started_at, ended_at)) = row.span()?.filter(|_| !nodes.is_empty()) else {
        return Ok(Err(SkippedRow::NeverRan));
    };
    row.check_limits()?;
    let own = row.usage()?;
    let energy = row.count("ConsumedEnergyRaw")?.filter(|joules| (1..1 << 60).contains(joules));
    let cluster = row.text("Cluster").map_or(cluster.into(), |_| row.short_text("Cluster"));
    Ok(Ok(ImportedJob {
        origin: Origin { cluster, sub_cluster: None, job: number },
        name: row.short_text("JobName"),
        user: row.user()?,
        account: row.short_text("Account").to_ascii_lowercase(),
        partition: row.short_text("Partition").to_ascii_lowercase(),
        state,
        exit_code: row.exit_status().map(ExitStatus::shell_code),
        suspended_seconds: row.seconds("Suspended")?.unwrap_or(0.0) as u64,
        submitted_at: row.instant("Submit")?,
        started_at,
        ended_at,
        is_exclusive: false,
        gpus: row.gpus(nodes.len()),
        memory_bytes: row.memory_bytes(nodes.len())?,
        nodes,
        time_seconds: row.time_limit(),
        usage: Usage {
            // Slurm prints zero when steps are left out or it gathers no usage, so treat zero as
            // unknown.
            cpu_seconds: own
                .cpu_seconds
                .filter(|&all| all > 0.0)
                .or(steps.cpu_seconds)
                .filter(|&all| all > 0.0),
            memory_peak_bytes: own.memory_peak_bytes.max(steps.memory_peak_bytes),
            energy_joules: energy.map(|joules| joules as f64),
            ..steps
        },
        script: None,
        recording: ImportedMetrics::default(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "JobID|User|State|Start|ElapsedRaw|NodeList|NCPUS|JobName";
    const JOB: &str = "7|u1|COMPLETED|2025-03-01T10:00:00|600|n1|4|";

    /// Returns the number of unreadable lines in a file, using both passes.
    fn faults(text: &str) -> Result<usize, SacctError> {
        let open = || SacctReader::open(text.as_bytes(), TimeZone::UTC, "old".into());
        let mut file = open()?.with_first_pass(open()?.first_pass()?);
        Ok(std::iter::from_fn(|| file.next_job().unwrap()).filter(Result::is_err).count())
    }

    #[test]
    fn a_file_is_read_up_to_each_limit_and_refused_past_it() {
        let titled = |lines| faults(&format!("{}{HEADER}\n{JOB}", "title\n".repeat(lines)));
        assert!(matches!([titled(49), titled(50)], [Ok(0), Err(SacctError::NoHeader)]));
        let broken = |breaks| faults(&format!("{HEADER}\n{JOB}{}", "\nx".repeat(breaks)));
        assert!(matches!([broken(1999), broken(2000)], [Ok(0), Ok(1)]));
        let long = |bytes| faults(&format!("{HEADER}\n{JOB}{}", "x".repeat(bytes - JOB.len())));
        let around = [long((1 << 20) - 1), long(1 << 20)];
        assert!(matches!(around, [Ok(0), Err(SacctError::TooLong(2))]));
    }

    #[test]
    fn a_step_belongs_to_a_run_if_it_starts_within_a_minute_of_it() {
        let step = |start| {
            faults(&format!("{HEADER}\n{JOB}\n7.0||COMPLETED|2025-03-01T{start}|1|n1|4|")).unwrap()
        };
        assert_eq!(["09:58:59", "09:59:00", "10:11:00", "10:11:01"].map(step), [1, 0, 0, 1]);
    }

    #[test]
    fn fuzzed_files_are_read_or_refused() {
        let seed = "JobID|User|State|Submit|Start|End|Elapsed|Timelimit|NodeList|NTasks|AllocTRES|TotalCPU|MaxRSS|ExitCode\n\
            41_2|u1|COMPLETED|2025-03-01T09:00:00|2025-03-01T10:00:00|2025-03-01T12:00:00|02:00:00|1-00:00:00|n[01-02]||cpu=8,gres/gpu=2,mem=16G,node=2|12:00:00||0:0\n\
            41_2.0||COMPLETED|2025-03-01T10:00:00|2025-03-01T10:00:00|2025-03-01T12:00:00|02:00:00||n01|8|cpu=8|00:01.500|1.50G|0:15\n";
        let aligned = "JobID    User     State               Start                 End NodeList NCPUS\n\
            ----- ------- --------- ------------------- ------------------- -------- -----\n\
            7          u1 COMPLETED 2025-03-01T10:00:00 2025-03-01T12:00:00      n01     4\n";
        anthill_fuzz::fuzz(&[seed, &seed.replace('|', ";"), aligned], |bytes| {
            let open = || SacctReader::open(bytes, TimeZone::UTC, "old".into());
            let Ok((file, first_pass)) = open().and_then(|file| Ok((file, open()?.first_pass()?)))
            else {
                return false;
            };
            let mut file = file.with_first_pass(first_pass);
            std::iter::from_fn(|| file.next_job().ok()?).flatten().count() == 1
        });
    }

    #[test]
    fn up_to_500_assignments_of_a_rows_surplus_separators_are_tried() {
        // With all 13 free-text columns, the 500th way to distribute four separators gives two to
        // Constraints, one to JobName and one to Extra. The 501st gives the last to Container.
        let header = "Constraints|State|JobName|Start|Extra|End|Container|JobID|User|NodeList|NCPUS|\
        SubmitLine|Comment|AdminComment|WorkDir|SystemComment|StdOut|StdErr|StdIn|WCKey";
        let unread = |(extra, container)| {
            let row = format!(
                "x|x|x|COMPLETED|x|x|2025-03-01T10:00:00|{extra}|2025-03-01T11:00:00|{container}|7|u1|n1|4"
            );
            faults(&format!("{header}\n{row}{}", "|x".repeat(9))).unwrap()
        };
        assert_eq!([("x|x", "x"), ("x", "x|x")].map(unread), [0, 1]);
    }
}
