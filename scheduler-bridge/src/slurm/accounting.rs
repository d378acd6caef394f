//! Reads a file that `sacct` has printed, and that a spreadsheet may have saved since.

use std::io::{self, BufRead, Read};
use std::ops::Range;

use anthill_protocol::import::{ImportedJob, Origin, Recording};
use anthill_protocol::job::{JobState, Usage};
use jiff::tz::TimeZone;

use super::row::{Phase, Row};

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_TITLE_LINES: u64 = 50;
const MAX_ROW_LINES: usize = 200;
const SEPARATORS: [u8; 4] = *b"|\t;,";
/// Each needs one of its names.
const NEEDED: [&str; 7] = [
    "JobID JobIDRaw",
    "User UID",
    "State",
    "Start",
    "End Elapsed ElapsedRaw",
    "NodeList",
    "AllocCPUS NCPUS AllocTRES",
];
const EXAMPLE: &str = "sacct --allusers --parsable2 --starttime 2020-01-01 --format ALL";

#[derive(Debug, thiserror::Error)]
pub enum AccountingError {
    #[error(transparent)]
    Unreadable(#[from] io::Error),
    #[error("it is not UTF-8 text; save it as that")]
    NotText,
    #[error("it has no header with JobID; make it with `{EXAMPLE}`")]
    NoHeader,
    #[error("it lacks the columns {0}; make it with `{EXAMPLE}`")]
    Lacks(String),
    #[error("line {0} is over {MAX_LINE_BYTES} bytes")]
    TooLong(u64),
}

/// Why a line gave no job.
#[derive(Debug, PartialEq, Eq)]
pub enum Passed {
    Unfinished,
    NeverRan,
    Faulty { line: u64, why: String },
}

enum Shape {
    Separated(u8),
    /// The characters of each column, as the dashes beneath the header mark them.
    Aligned(Vec<Range<usize>>),
}

/// Gives each job with its steps folded in, and holds only one at a time.
pub struct Accounting<R> {
    input: R,
    line: u64,
    shape: Shape,
    columns: Vec<String>,
    zone: TimeZone,
    cluster: String,
    /// The row that has ended the job before it.
    ahead: Option<Result<Vec<String>, String>>,
    /// A line that turned out not to continue the one before it.
    unread: Option<String>,
}

impl Shape {
    fn cells(&self, line: &str) -> Vec<String> {
        match self {
            // `sacct` itself quotes nothing, so a name may begin with a quote that never closes.
            Self::Separated(b'|') if !line.starts_with('"') => {
                line.split('|').map(Into::into).collect()
            }
            Self::Separated(separator) => {
                let mut reader = csv::ReaderBuilder::new();
                reader.has_headers(false).delimiter(*separator).buffer_capacity(line.len() + 1);
                let record = reader.from_reader(line.as_bytes()).into_records().next();
                record
                    .into_iter()
                    .flatten()
                    .flat_map(|all| Vec::from_iter(all.iter().map(Into::into)))
                    .collect()
            }
            // `sacct` pads by bytes.
            Self::Aligned(columns) => {
                let cell =
                    |at: &Range<usize>| line.as_bytes().get(at.start..at.end.min(line.len()));
                columns
                    .iter()
                    .map(|at| String::from_utf8_lossy(cell(at).unwrap_or_default()).into())
                    .collect()
            }
        }
    }

    fn of_dashes(line: &str) -> Self {
        let mut next = 0;
        let columns = line.split(' ').map(|dashes| {
            let start = next;
            next = start + dashes.len() + 1;
            start..start + dashes.len()
        });
        Self::Aligned(columns.filter(|at| !at.is_empty()).collect())
    }
}

fn is_id(name: &str) -> bool {
    ["jobid", "jobidraw"].iter().any(|id| name.trim().eq_ignore_ascii_case(id))
}

impl<R: BufRead> Accounting<R> {
    /// Times that name no zone are in `zone`, and jobs that name no cluster are `cluster`'s.
    pub fn open(input: R, zone: TimeZone, cluster: String) -> Result<Self, AccountingError> {
        let (shape, columns) = (Shape::Separated(b'|'), Vec::new());
        let mut file =
            Self { input, line: 0, shape, columns, zone, cluster, ahead: None, unread: None };
        while file.columns.is_empty() {
            let line = file.next_line()?.filter(|_| file.line <= MAX_TITLE_LINES);
            let line = line.ok_or(AccountingError::NoHeader)?;
            if line.contains('\0') {
                return Err(AccountingError::NotText);
            }
            let is_header =
                |cells: &[String]| cells.len() > 1 && cells.iter().any(|name| is_id(name));
            let mut shapes = SEPARATORS.into_iter().map(Shape::Separated);
            if let Some(shape) = shapes.find(|shape| is_header(&shape.cells(&line))) {
                file.shape = shape;
            } else if line.split_whitespace().any(is_id) && file.input.fill_buf()?.starts_with(b"-")
            {
                file.shape = Shape::of_dashes(&file.next_line()?.unwrap_or_default());
            } else {
                continue;
            }
            file.columns =
                file.shape.cells(&line).iter().map(|it| it.trim().to_lowercase()).collect();
        }
        let has = |name: &str| file.columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        let lacking = NEEDED.iter().filter(|names| !names.split(' ').any(has));
        match lacking.filter_map(|names| names.split(' ').next()).collect::<Vec<_>>() {
            names if names.is_empty() => Ok(file),
            names => Err(AccountingError::Lacks(names.join(", "))),
        }
    }

    /// Lines may end in LF, CRLF or CR.
    fn next_line(&mut self) -> Result<Option<String>, AccountingError> {
        let (mut bytes, mut limited) = (Vec::new(), (&mut self.input).take(MAX_LINE_BYTES));
        self.line += 1;
        if self.unread.is_some() {
            return Ok(self.unread.take());
        }
        let end = loop {
            let some = limited.fill_buf()?;
            let end = some.iter().position(|byte| b"\r\n".contains(byte));
            let (length, last) = (end.map_or(some.len(), |at| at + 1), end.map(|at| some[at]));
            bytes.extend(&some[..end.unwrap_or(length)]);
            limited.consume(length);
            if last.is_some() || length == 0 {
                break last;
            }
        };
        if end.is_none() && limited.limit() == 0 {
            return Err(AccountingError::TooLong(self.line));
        } else if end == Some(b'\r') && self.input.fill_buf()?.starts_with(b"\n") {
            self.input.consume(1);
        }
        let text = String::from_utf8_lossy(&bytes);
        Ok((end.is_some() || !bytes.is_empty()).then(|| text.trim_start_matches('\u{feff}').into()))
    }

    fn place(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column == name)
    }

    /// Passes over empty rows, and the headers of files that were joined.
    fn next_cells(&mut self) -> Result<Option<Result<Vec<String>, String>>, AccountingError> {
        while let Some(line) = self.next_line()? {
            let mut cells = self.shape.cells(&line);
            let is_filler = |cell: &String| cell.trim_matches([' ', '-', '\t']).is_empty();
            let id = self.place("jobid").or(self.place("jobidraw")).and_then(|at| cells.get(at));
            if cells.iter().all(is_filler) || id.is_some_and(|id| is_id(id)) {
                continue;
            }
            self.rejoin(line, &mut cells)?;
            let (found, wanted) = (cells.len(), self.columns.len());
            match (&self.shape, self.free_text()) {
                (Shape::Aligned(_), _) => {
                    let mut named = self.columns.iter().zip(&cells);
                    let is_cut = |(name, cell): &(&String, &String)| {
                        cell.ends_with('+') && !["state", "jobname"].contains(&name.as_str())
                    };
                    if let Some((name, _)) = named.find(is_cut) {
                        return Ok(Some(Err(format!("its {name} is cut short; use --parsable2"))));
                    }
                }
                _ if found >= wanted && cells[wanted..].iter().all(String::is_empty) => {}
                (Shape::Separated(separator), Some(at)) if found > wanted => {
                    let pieces: Vec<String> = cells.drain(at..=at + found - wanted).collect();
                    cells.insert(at, pieces.join(&char::from(*separator).to_string()));
                }
                _ => {
                    return Ok(Some(Err(format!(
                        "it has {found} columns, and the header {wanted}"
                    ))));
                }
            }
            return Ok(Some(Ok(cells)));
        }
        Ok(None)
    }

    /// `sacct` prints a command's line breaks as they are, and so does a spreadsheet within quotes.
    fn rejoin(&mut self, mut line: String, cells: &mut Vec<String>) -> Result<(), AccountingError> {
        let wanted = self.columns.len();
        let first_text =
            ["jobname", "submitline"].into_iter().filter_map(|it| self.place(it)).min();
        if first_text.is_none_or(|at| cells.len() <= at) {
            return Ok(());
        }
        for _ in 0..MAX_ROW_LINES {
            if cells.len() >= wanted || line.len() as u64 > MAX_LINE_BYTES {
                break;
            }
            let Some(next) = self.next_line()? else { break };
            if self.shape.cells(&next).len() >= wanted {
                (self.unread, self.line) = (Some(next), self.line - 1);
                break;
            }
            line.extend(["\n", &next]);
            *cells = self.shape.cells(&line);
        }
        Ok(())
    }

    /// The column to which separators within a value belong. A pipe is most often in a command.
    fn free_text(&self) -> Option<usize> {
        self.place("submitline").or(self.place("jobname"))
    }

    fn row(&self, cells: Vec<String>) -> Row<'_> {
        Row { columns: &self.columns, cells, zone: &self.zone }
    }

    /// `None` at the end.
    pub fn next_job(&mut self) -> Result<Option<Result<ImportedJob, Passed>>, AccountingError> {
        let (first, line) = loop {
            let next =
                self.ahead.take().map_or_else(|| self.next_cells(), |ahead| Ok(Some(ahead)))?;
            match next {
                None => return Ok(None),
                Some(Ok(cells)) if self.row(cells.clone()).step_of().is_some() => {}
                Some(cells) => break (cells, self.line),
            }
        };
        let mut steps = Vec::new();
        while let Some(next) = self.next_cells()? {
            let step = next.as_ref().ok().map(|cells| self.row(cells.clone()));
            let Some(step) = step.filter(|row| row.step_of().is_some()) else {
                self.ahead = Some(next);
                break;
            };
            let sum = [steps.pop(), usage(&step).ok()].into_iter().flatten().reduce(Usage::plus);
            steps.extend(sum);
        }
        let job = first.and_then(|cells| job(&self.row(cells), steps.pop(), &self.cluster));
        Ok(Some(job.unwrap_or_else(|why| Err(Passed::Faulty { line, why }))))
    }
}

/// `MaxRSS` is of a step's largest task, so it is taken for each of its tasks on a node.
fn usage(row: &Row) -> Result<Usage, String> {
    let tasks = row.count("NTasks")?.unwrap_or(1).max(1);
    let on_one_node = tasks.div_ceil(row.count("NNodes")?.unwrap_or(tasks).max(1));
    let all = |name| Ok::<_, String>(row.bytes(name)?.map(|each| each.saturating_mul(tasks)));
    let peak = row.bytes("MaxRSS")?.filter(|&bytes| bytes > 0);
    Ok(Usage {
        cpu_seconds: row.seconds("TotalCPU")?,
        memory_peak_bytes: peak.map(|bytes| bytes.saturating_mul(on_one_node)),
        read_bytes: all("AveDiskRead")?,
        written_bytes: all("AveDiskWrite")?,
        energy_joules: None,
    })
}

fn job(
    row: &Row,
    steps: Option<Usage>,
    cluster: &str,
) -> Result<Result<ImportedJob, Passed>, String> {
    let state = match row.phase()? {
        Phase::In(state) if state.is_finished() => state,
        Phase::Requeued => JobState::Preempted,
        _ => return Ok(Err(Passed::Unfinished)),
    };
    let (number, nodes) = (row.number()?, row.nodes()?);
    let Some((started_at, ended_at)) = row.span()?.filter(|_| !nodes.is_empty()) else {
        return Ok(Err(Passed::NeverRan));
    };
    let (own, steps) = (usage(row)?, steps.unwrap_or_default());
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
