//! Makes jobs of the rows of a file that `sacct` has printed, and folds their steps into them.

use std::collections::BTreeMap;
use std::io::BufRead;

use anthill_protocol::import::{ImportedJob, Origin, Recording};
use anthill_protocol::job::{JobState, Usage};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::dates::DateOrder;
use super::row::{Phase, Row};
use super::sacct_file::{AccountingError, Record, SacctFile};

const ID: &str = "JobIDRaw JobID";
/// How far a step's start may lie outside the run that it belongs to. A spreadsheet may have
/// dropped the seconds.
const STEP_SLACK_SECONDS: u64 = 60;

/// Why a line gave no job.
#[derive(Debug, PartialEq, Eq)]
pub enum Passed {
    Unfinished,
    NeverRan,
    Faulty { line: u64, why: String },
}

/// Gives each job with its steps folded in, and holds only one at a time.
pub struct Accounting<R> {
    file: SacctFile<R>,
    cluster: String,
    /// The row that has ended the job before it.
    ahead: Option<Record>,
    strays: Strays,
}

/// What a first pass over a file has found. A pipe gets no such pass.
#[derive(Default)]
pub struct Strays {
    /// By job, the steps that a sort has moved away from it.
    steps: BTreeMap<String, Vec<Step>>,
    /// The lines of those steps, in ascending order.
    lines: Vec<u64>,
    date_order: DateOrder,
}

struct Step {
    line: u64,
    /// As written, because the first pass does not yet know the order of the file's dates.
    start: String,
    usage: Result<Usage, String>,
}

impl Step {
    fn of(row: &Row, line: u64) -> Self {
        let usage = usage(row).map_err(|why| format!("in its step on line {line}, {why}"));
        Self { line, start: row.word("Start"), usage }
    }
}

/// One run of a job. With `--duplicates`, a requeued job has a row for each, all with one id.
struct Run {
    id: String,
    span: Option<(Timestamp, Timestamp)>,
}

impl Run {
    fn of(row: &Row) -> Self {
        Self { id: row.word(ID), span: row.span().ok().flatten() }
    }

    /// Whether a step of this job belongs to this run, given the times at which it may have begun.
    fn covers(&self, step_starts: Option<[Timestamp; 2]>) -> bool {
        let Some(((start, end), starts)) = self.span.zip(step_starts) else { return true };
        let distance = |at: Timestamp| at.clamp(start, end).as_second().abs_diff(at.as_second());
        starts.into_iter().any(|at| distance(at) <= STEP_SLACK_SECONDS)
    }

    fn has(&self, step: &Row) -> bool {
        step.step_of() == Some(&self.id) && self.covers(step.instants("Start").ok().flatten())
    }
}

impl<R: BufRead> Accounting<R> {
    /// Times that name no zone are in `zone`, and jobs that name no cluster are `cluster`'s.
    pub fn open(input: R, zone: TimeZone, cluster: String) -> Result<Self, AccountingError> {
        let file = SacctFile::open(input, zone)?;
        Ok(Self { file, cluster, ahead: None, strays: Strays::default() })
    }

    /// Reads the whole file for the order of its dates, and for the steps that do not follow
    /// their jobs.
    pub fn strays(mut self) -> Result<Strays, AccountingError> {
        let mut found = Strays::default();
        let mut run = None;
        while let Some(Record { line, cells }) = self.file.next_record()? {
            let Ok(row) = cells.map(|cells| self.file.row(cells)) else {
                run = None;
                continue;
            };
            for text in ["Submit", "Start", "End"].iter().filter_map(|name| row.text(name)) {
                found.date_order.learn(text);
            }
            match row.step_of() {
                None => run = Some(Run::of(&row)),
                Some(_) if run.as_ref().is_some_and(|run| run.has(&row)) => {}
                Some(job) => {
                    found.lines.push(line);
                    found.steps.entry(job.into()).or_default().push(Step::of(&row, line));
                }
            }
            self.file.date_order = found.date_order;
        }
        Ok(found)
    }

    pub fn with_strays(mut self, strays: Strays) -> Self {
        self.file.date_order = strays.date_order;
        Self { strays, ..self }
    }

    /// Passes over the steps that the first pass has collected.
    fn next_record(&mut self) -> Result<Option<Record>, AccountingError> {
        if self.ahead.is_some() {
            return Ok(self.ahead.take());
        }
        while let Some(record) = self.file.next_record()? {
            if self.strays.lines.binary_search(&record.line).is_err() {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// The steps of a run: those that were moved away from it, and those that follow its row.
    fn take_steps(&mut self, run: &Run) -> Result<Vec<Step>, AccountingError> {
        let mut steps = Vec::new();
        if let Some(strays) = self.strays.steps.get_mut(&run.id) {
            let is_its = |step: &mut Step| run.covers(self.file.instants(&step.start));
            steps.extend(strays.extract_if(.., is_its));
        }
        while let Some(record) = self.next_record()? {
            let row = record.cells.clone().map(|cells| self.file.row(cells));
            match row {
                Ok(row) if row.step_of() == Some(&run.id) => {
                    steps.push(Step::of(&row, record.line))
                }
                _ => {
                    self.ahead = Some(record);
                    break;
                }
            }
        }
        Ok(steps)
    }

    /// After the last row, gives each step that no job has taken.
    fn next_orphan(&mut self) -> Option<Passed> {
        loop {
            let mut job = self.strays.steps.first_entry()?;
            if let Some(Step { line, .. }) = job.get_mut().pop() {
                let why = format!("no row of job {:.80} goes with this step", job.key());
                return Some(Passed::Faulty { line, why });
            }
            job.remove();
        }
    }

    /// `None` at the end.
    pub fn next_job(&mut self) -> Result<Option<Result<ImportedJob, Passed>>, AccountingError> {
        let Some(Record { line, cells }) = self.next_record()? else {
            return Ok(self.next_orphan().map(Err));
        };
        let faulty = |why| Err(Passed::Faulty { line, why });
        let row = match cells {
            Ok(cells) => self.file.row(cells),
            Err(why) => return Ok(Some(faulty(why))),
        };
        if row.step_of().is_some() {
            let why = "this step does not follow its job; import it from a file";
            return Ok(Some(faulty(why.into())));
        }
        let run = Run::of(&row);
        let cells = row.cells;
        let mut steps = self.take_steps(&run)?.into_iter();
        let used = steps.try_fold(Usage::default(), |sum, step| Ok(sum.plus(step.usage?)));
        let job = used.and_then(|used| job(&self.file.row(cells), used, &self.cluster));
        Ok(Some(job.unwrap_or_else(faulty)))
    }
}

/// `TotalCPU` is the sum of the other two, and a file may have either.
fn cpu_seconds(row: &Row) -> Result<Option<f64>, String> {
    if let Some(total) = row.seconds("TotalCPU")? {
        return Ok(Some(total));
    }
    let parts = [row.seconds("UserCPU")?, row.seconds("SystemCPU")?];
    Ok(parts.into_iter().flatten().reduce(|user, system| user + system))
}

/// `MaxRSS` is of a step's largest task, so it is taken for each of its tasks on a node.
pub(super) fn usage(row: &Row) -> Result<Usage, String> {
    let tasks = row.count("NTasks")?.unwrap_or(1).max(1);
    let on_one_node = tasks.div_ceil(row.count("NNodes")?.unwrap_or(tasks).max(1));
    let all = |name| Ok::<_, String>(row.bytes(name)?.map(|each| each.saturating_mul(tasks)));
    let peak = row.bytes("MaxRSS")?.filter(|&bytes| bytes > 0);
    Ok(Usage {
        cpu_seconds: cpu_seconds(row)?,
        memory_peak_bytes: peak.map(|bytes| bytes.saturating_mul(on_one_node)),
        read_bytes: all("AveDiskRead")?,
        written_bytes: all("AveDiskWrite")?,
        energy_joules: None,
    })
}

fn job(row: &Row, steps: Usage, cluster: &str) -> Result<Result<ImportedJob, Passed>, String> {
    let state = match row.phase()? {
        Phase::In(state) if state.is_finished() => state,
        Phase::Requeued => JobState::Preempted,
        // With `--duplicates`, the part of a run before the job changed size has its own row.
        Phase::Passing if row.text("State") == Some("RESIZING") && row.text("End").is_some() => {
            JobState::Preempted
        }
        _ => return Ok(Err(Passed::Unfinished)),
    };
    let (number, nodes) = (row.number()?, row.nodes()?);
    let Some((started_at, ended_at)) = row.span()?.filter(|_| !nodes.is_empty()) else {
        return Ok(Err(Passed::NeverRan));
    };
    row.check_limits()?;
    let own = usage(row)?;
    let energy = row.count("ConsumedEnergyRaw")?.filter(|joules| (1..1 << 60).contains(joules));
    let cluster = row.text("Cluster").map_or(cluster.into(), |_| row.word("Cluster"));
    Ok(Ok(ImportedJob {
        origin: Origin { cluster, sub_cluster: None, job: number },
        name: row.word("JobName"),
        user: row.user()?,
        account: row.word("Account").to_ascii_lowercase(),
        partition: row.word("Partition").to_ascii_lowercase(),
        state,
        exit_code: row.exit_code().map(|(code, _)| code),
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
            // Without its steps, or where Slurm gathers nothing, it prints zero.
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
        recording: Recording::default(),
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: &str = "JobID|User|State|Start|ElapsedRaw|NodeList|NCPUS|JobName";
    const JOB: &str = "7|u1|COMPLETED|2025-03-01T10:00:00|600|n1|4|";

    /// The number of lines that cannot be read, in a file that is read twice.
    fn faults(text: &str) -> Result<usize, AccountingError> {
        let open = || Accounting::open(text.as_bytes(), TimeZone::UTC, "old".into());
        let mut file = open()?.with_strays(open()?.strays()?);
        Ok(std::iter::from_fn(|| file.next_job().unwrap()).filter(Result::is_err).count())
    }

    #[test]
    fn a_file_is_read_up_to_each_limit_and_refused_past_it() {
        let titled = |lines| faults(&format!("{}{HEADER}\n{JOB}", "title\n".repeat(lines)));
        assert!(matches!([titled(49), titled(50)], [Ok(0), Err(AccountingError::NoHeader)]));
        let broken = |breaks| faults(&format!("{HEADER}\n{JOB}{}", "\nx".repeat(breaks)));
        assert!(matches!([broken(1999), broken(2000)], [Ok(0), Ok(1)]));
        let long = |bytes| faults(&format!("{HEADER}\n{JOB}{}", "x".repeat(bytes - JOB.len())));
        let around = [long((1 << 20) - 1), long(1 << 20)];
        assert!(matches!(around, [Ok(0), Err(AccountingError::TooLong(2))]));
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
        crate::mutation::fuzz(&[seed, &seed.replace('|', ";"), aligned], |bytes| {
            let open = || Accounting::open(bytes, TimeZone::UTC, "old".into());
            let Ok((file, strays)) = open().and_then(|file| Ok((file, open()?.strays()?))) else {
                return false;
            };
            let mut file = file.with_strays(strays);
            std::iter::from_fn(|| file.next_job().ok()?).flatten().count() == 1
        });
    }

    #[test]
    fn a_rows_stray_separators_are_read_in_up_to_500_ways() {
        // With all 13 columns of free text, the 500th way to share four separators out gives two to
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
