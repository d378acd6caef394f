//! The metrics that a job writes to its `ANTHILL_METRICS_FILE`. Each keeps its last value.
//!
//! The keeper made the file, in a folder that the job cannot change, so it is nothing else.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use anthill_plugins::prometheus;
use anthill_protocol::JobId;
use anthill_protocol::metric::{PUBLISHED, SeriesKey};
use anthill_protocol::sample::Sample;
use nix::fcntl::{FallocateFlags, fallocate};

const MAX_SERIES: usize = 32;
const MAX_NAME_BYTES: usize = 200;
/// Only so much of its end is read.
const TAIL_BYTES: u64 = 16 << 10;
/// Past this on disk, all but its end is given back, for the sake of jobs that append.
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(crate) struct Published {
    path: PathBuf,
    /// Its size and time of change, and whether all of that has been read.
    seen: ((u64, i64, i64), bool),
    values: HashMap<SeriesKey, f64>,
    refused_lines: usize,
}

impl Published {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, seen: Default::default(), values: HashMap::new(), refused_lines: 0 }
    }

    fn read(&mut self) -> Option<()> {
        let found = self.path.metadata().ok().filter(|found| found.len() > 0)?;
        let stamp = (found.len(), found.ctime(), found.ctime_nsec());
        (self.seen != (stamp, true)).then_some(())?;
        // The job could hold up the whole node's sampling with a lease on the file.
        let (file, start) = (
            File::options()
                .read(true)
                .write(true)
                .custom_flags(nix::libc::O_NONBLOCK)
                .open(&self.path)
                .ok()?,
            found.len().saturating_sub(TAIL_BYTES),
        );
        let mut bytes = vec![0; (found.len() - start) as usize];
        file.read_exact_at(&mut bytes, start).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let text = if start > 0 { text.split_once('\n')?.1 } else { &text };
        // A last line without an end may be half written, until it has stayed so for a second.
        let whole = if self.seen.0 == stamp {
            text
        } else {
            &text[..text.rfind('\n').map_or(0, |end| end + 1)]
        };
        self.seen = (stamp, whole.len() == text.len());
        self.refused_lines = prometheus::lines(whole)
            .filter(|line| !line.as_ref().is_ok_and(|(key, value)| self.take(key, *value)))
            .count();
        // Emptying it instead would confuse a job that keeps its place in the file.
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        (found.blocks() * 512 > MAX_FILE_BYTES)
            .then(|| fallocate(&file, flags, 0, start as _).ok())?
    }

    fn take(&mut self, key: &SeriesKey, value: f64) -> bool {
        let name =
            format!("{PUBLISHED}{}", key.metric.strip_prefix(PUBLISHED).unwrap_or(&key.metric));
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

    fn values(published: &mut Published) -> HashMap<String, f64> {
        let mut sample = Sample::default();
        published.sample(JobId::new(1), &mut sample);
        sample
            .values
            .iter()
            .map(|(key, stored)| (key.metric.to_string(), key.value(*stored)))
            .collect()
    }

    fn read_once(text: &str) -> HashMap<String, f64> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, text).unwrap();
        values(&mut Published::new(file.path().into()))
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
