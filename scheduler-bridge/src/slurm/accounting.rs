//! Reads a file that `sacct` has printed, and that a spreadsheet may have saved since.

use std::collections::HashMap;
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
/// The columns whose values may hold the separator, the likeliest first.
const FREE_TEXTS: [&str; 6] =
    ["submitline", "constraints", "comment", "admincomment", "workdir", "jobname"];
/// Of the ways to share a row's surplus separators out among those.
const MAX_GUESSES: usize = 500;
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
    /// By job, what the steps used that a sort has moved away from it. None unless the file has
    /// been through [`Self::strays`].
    strays: Option<Strays>,
}

pub type Strays = HashMap<String, Result<Usage, String>>;

fn add(sum: Option<Result<Usage, String>>, more: Result<Usage, String>) -> Result<Usage, String> {
    Ok(sum.transpose()?.unwrap_or_default().plus(more?))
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
        let mut file = Self {
            input,
            line: 0,
            shape,
            columns,
            zone,
            cluster,
            ahead: None,
            unread: None,
            strays: None,
        };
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
            match (&self.shape, &self.free_texts()[..]) {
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
                (Shape::Separated(separator), texts @ [_, ..]) if found > wanted => {
                    cells = self.mend(&cells, texts, &char::from(*separator).to_string());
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

    fn free_texts(&self) -> Vec<usize> {
        FREE_TEXTS.into_iter().filter_map(|name| self.place(name)).collect()
    }

    /// Joins surplus cells to the columns of free text, in the first way that lets the rest be read.
    fn mend(&self, cells: &[String], texts: &[usize], separator: &str) -> Vec<String> {
        let surplus = cells.len() - self.columns.len();
        // For each surplus cell, its place among `texts`, in ascending order.
        let guesses = std::iter::successors(Some(vec![0; surplus]), |last: &Vec<usize>| {
            let place = last.iter().rposition(|&text| text + 1 < texts.len())?;
            Some([&last[..place], &vec![last[place] + 1; surplus - place]].concat())
        });
        let mut rows = guesses.take(MAX_GUESSES.min(1 + 10 * MAX_GUESSES / surplus)).map(|guess| {
            let mut cells = cells.iter().map(String::as_str);
            let width = |column| 1 + guess.iter().filter(|&&text| texts[text] == column).count();
            let joined = (0..self.columns.len()).map(|column| {
                cells.by_ref().take(width(column)).collect::<Vec<_>>().join(separator)
            });
            joined.collect::<Vec<String>>()
        });
        let is_sound = |cells: &Vec<String>| {
            let row = self.row(cells.clone());
            (row.step_of().is_some() || row.number().is_ok())
                && row.phase().is_ok()
                && row.span().is_ok()
                && row.nodes().is_ok()
                && usage(&row).is_ok()
        };
        let first = rows.next().unwrap_or_default();
        if is_sound(&first) { first } else { rows.find(is_sound).unwrap_or(first) }
    }

    fn row(&self, cells: Vec<String>) -> Row<'_> {
        Row { columns: &self.columns, cells, zone: &self.zone }
    }

    /// Reads the whole file for the steps that do not follow their jobs.
    pub fn strays(mut self) -> Result<Strays, AccountingError> {
        let (mut strays, mut last_job) = (Strays::new(), String::new());
        while let Some(cells) = self.next_cells()? {
            let Ok(row) = cells.map(|cells| self.row(cells)) else { continue };
            match row.step_of() {
                None => last_job = row.word("JobIDRaw JobID"),
                Some(job) if job != last_job => {
                    let sum = add(strays.remove(job), self.step_usage(&row));
                    strays.insert(job.into(), sum);
                }
                Some(_) => {}
            }
        }
        Ok(strays)
    }

    pub fn with_strays(self, strays: Strays) -> Self {
        Self { strays: Some(strays), ..self }
    }

    fn step_usage(&self, step: &Row) -> Result<Usage, String> {
        usage(step).map_err(|why| format!("in its step on line {}, {why}", self.line))
    }

    /// `None` at the end.
    pub fn next_job(&mut self) -> Result<Option<Result<ImportedJob, Passed>>, AccountingError> {
        let (first, line) = loop {
            let next =
                self.ahead.take().map_or_else(|| self.next_cells(), |ahead| Ok(Some(ahead)))?;
            match next {
                None => return Ok(None),
                Some(Ok(cells)) if self.row(cells.clone()).step_of().is_some() => {
                    if self.strays.is_none() {
                        let why = "this step does not follow its job; import it from a file".into();
                        return Ok(Some(Err(Passed::Faulty { line: self.line, why })));
                    }
                }
                Some(cells) => break (cells, self.line),
            }
        };
        let id = first.clone().map(|cells| self.row(cells).word("JobIDRaw JobID")).ok();
        let mut steps = id.as_ref().and_then(|id| self.strays.as_mut()?.remove(id));
        while let Some(next) = self.next_cells()? {
            let row = next.as_ref().ok().map(|cells| self.row(cells.clone()));
            match row.as_ref().and_then(|row| Some((row, row.step_of()?))) {
                Some((step, job)) if id.as_ref().is_none_or(|id| id == job) => {
                    steps = Some(add(steps, self.step_usage(step)))
                }
                Some(_) if self.strays.is_some() => {}
                _ => {
                    self.ahead = Some(next);
                    break;
                }
            }
        }
        let job = first.and_then(|cells| job(&self.row(cells), steps.transpose()?, &self.cluster));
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
    row.check_limits()?;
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

#[cfg(test)]
mod tests {
    use super::*;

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
}
