//! Reads the metrics that a job writes to its `ANTHILL_METRICS_FILE`. Each series keeps its last
//! value.
//!
//! Root can open this path safely: the job cannot write to its directory, so cannot swap in a
//! symlink or FIFO.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use anthill_formats::prometheus::parse;
use anthill_protocol::JobId;
use anthill_protocol::telemetry::metric::{CUSTOM_PREFIX, SeriesKey};
use anthill_protocol::telemetry::sample::Sample;
use nix::fcntl::{FallocateFlags, fallocate};

const MAX_SERIES: usize = 32;
const MAX_NAME_BYTES: usize = 200;
/// How much of the end of the file is read.
const TAIL_BYTES: u64 = 16 << 10;
/// Once the file takes more disk space than this, all but its end is deallocated, so that a job can
/// append forever.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(crate) struct CustomMetrics {
    path: PathBuf,
    /// The file's size and change time, and whether that version has been read in full.
    seen: ((u64, i64, i64), bool),
    values: HashMap<SeriesKey, f64>,
    refused_lines: usize,
}

impl CustomMetrics {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, seen: Default::default(), values: HashMap::new(), refused_lines: 0 }
    }

    fn read(&mut self) -> Option<()> {
        let found = self.path.metadata().ok().filter(|found| found.len() > 0)?;
        let stamp = (found.len(), found.ctime(), found.ctime_nsec());
        (self.seen != (stamp, true)).then_some(())?;
        // Open without blocking, or the job could stall the whole node's sampling by taking a lease
        // on the file.
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(nix::libc::O_NONBLOCK)
            .open(&self.path)
            .ok()?;
        let start = found.len().saturating_sub(TAIL_BYTES);
        let mut bytes = vec![0; (found.len() - start) as usize];
        file.read_exact_at(&mut bytes, start).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let text = if start > 0 { text.split_once('\n')?.1 } else { &text };
        // A last line with no newline may be half written. Use it only once the file has stayed
        // unchanged for a sample.
        let whole = if self.seen.0 == stamp {
            text
        } else {
            &text[..text.rfind('\n').map_or(0, |end| end + 1)]
        };
        self.seen = (stamp, whole.len() == text.len());
        self.refused_lines = parse::parse_lines(whole)
            .filter(|line| !line.as_ref().is_ok_and(|(key, value)| self.insert(key, *value)))
            .count();
        // Punch a hole rather than truncate, which would confuse a job that keeps its offset in the
        // file.
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        (found.blocks() * 512 > MAX_FILE_BYTES)
            .then(|| fallocate(&file, flags, 0, start as _).ok())?
    }

    fn insert(&mut self, key: &SeriesKey, value: f64) -> bool {
        let name = format!(
            "{CUSTOM_PREFIX}{}",
            key.metric.strip_prefix(CUSTOM_PREFIX).unwrap_or(&key.metric)
        );
        let bytes = name.len()
            + key.labels.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>();
        let key = SeriesKey { metric: name.into(), ..key.clone() };
        let fits = bytes <= MAX_NAME_BYTES
            && (self.values.len() < MAX_SERIES || self.values.contains_key(&key));
        self.values.extend(fits.then_some((key, value)));
        fits
    }

    pub(crate) fn sample(&mut self, job: JobId, sample: &mut Sample) {
        self.read();
        let refused = (self.refused_lines > 0).then(|| {
            (SeriesKey::external("app_refused_lines", Vec::new()), self.refused_lines as f64)
        });
        let values = self.values.iter().map(|(key, value)| (key.clone(), *value)).chain(refused);
        for (key, value) in values.filter(|(_, value)| value.is_finite()) {
            sample.put_float(SeriesKey { job: Some(job), ..key }, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn values(metrics: &mut CustomMetrics) -> HashMap<String, f64> {
        let mut sample = Sample::default();
        metrics.sample(JobId::new(1), &mut sample);
        sample
            .values
            .iter()
            .map(|(key, stored)| (key.metric.to_string(), key.value(*stored)))
            .collect()
    }

    fn read_once(text: &str) -> HashMap<String, f64> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        values(&mut CustomMetrics::new(file.path().into()))
    }

    #[test]
    fn a_name_and_its_labels_may_have_200_bytes() {
        let line = |bytes: usize| format!("a{{b={}}} 1\n", "x".repeat(bytes - "app_ab".len()));
        assert_eq!(read_once(&line(200)), [("app_a".into(), 1.0)].into());
        assert_eq!(read_once(&line(201)), [("app_refused_lines".into(), 1.0)].into());
    }

    #[test]
    fn a_line_that_is_cut_by_the_start_of_the_tail_does_not_become_another_series() {
        let text = |bytes: usize| format!("first 1\n{:1$}\nlast 2\n", "#", bytes - 16);
        let last = ("app_last".to_owned(), 2.0);
        assert_eq!(read_once(&text(16 << 10)), [("app_first".into(), 1.0), last.clone()].into());
        assert_eq!(read_once(&text((16 << 10) + 1)), [last].into());
    }
}
