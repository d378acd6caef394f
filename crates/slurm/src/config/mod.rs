//! Reads a site's Slurm configuration, and translates it into the queue's rules.
//!
//! `slurm_conf` and `database` parse the files into lists of `setting`s. `translate` takes from
//! those lists what it can express, and reports whatever is left, so that nothing is lost silently.

mod database;
mod setting;
mod slurm_conf;
#[cfg(test)]
mod tests;
mod translate;

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use database::Database;
pub use setting::ConfigError;
use slurm_conf::SlurmConf;
pub use translate::{Difference, Effect, Target, Translation};

/// Returns the text of a file. The caller supplies it, because this crate opens no files.
pub type ReadFile<'a> = &'a mut dyn FnMut(&Path) -> io::Result<String>;

/// The files that have been read so far.
#[derive(Default)]
pub struct SlurmConfig {
    conf: Option<SlurmConf>,
    database: Database,
}

impl SlurmConfig {
    /// Reads a `slurm.conf`, a file from `sacctmgr dump`, or the output of
    /// `sacctmgr --parsable2 show qos`. Its first line tells which it is.
    pub fn add_file(&mut self, path: &Path, read_file: ReadFile) -> Result<(), ConfigError> {
        let text = setting::read_text(path, read_file)?;
        let mut lines = text.lines().map(str::trim);
        let first = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
        let first = first.ok_or_else(|| ConfigError::Empty(path.into()))?;
        if database::is_dump_line(first) {
            self.database.add_dump(path, &text)
        } else if database::is_table_header(first) {
            self.database.add_qos_table(path, &text)
        } else if !first.contains(['=', '\\']) && !first.to_ascii_lowercase().starts_with("include")
        {
            Err(ConfigError::UnknownKind(path.into()))
        } else if self.conf.is_some() {
            Err(ConfigError::SecondConf(path.into()))
        } else {
            self.conf = Some(SlurmConf::parse(path, &text, read_file)?);
            Ok(())
        }
    }

    /// The users who have an association.
    pub fn users(&self) -> BTreeSet<String> {
        self.database.users.iter().map(|user| user.name.clone()).collect()
    }
}
