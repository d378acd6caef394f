//! Names code that was compiled at run time, from the file `/tmp/perf-PID.map` that the JVM and
//! Node can write. Each line has a start and a size in hexadecimal, and then a name. A process
//! that has no such file may have a jitdump instead.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use rustc_hash::FxHashMap;

use super::{AddressSpace, jitdump};
use crate::files::{Metadata, ReadAt, Stamp, in_root_of, open_regular};
use crate::location::JitName;
use crate::symbols::shortened;

/// The file is checked for new lines this often, while its process runs generated code.
const POLL_PERIOD: Duration = Duration::from_millis(50);
/// The most bytes of the file that are read in one check.
const MAX_READ_BYTES: u64 = 4 << 20;
/// The most generated functions that are named in one process.
const MAX_FUNCTIONS: usize = 200_000;
/// The most memory that the names of a job's generated functions take.
const MAX_NAME_BYTES: usize = 16 << 20;
/// How many of the last bytes read are kept. They are compared with the file at the next check, to
/// tell a file that has grown from one that was rewritten.
const TAIL_BYTES: usize = 256;

/// The names of a job's generated functions, each stored once.
#[derive(Default)]
pub(crate) struct JitNames {
    names: Vec<Arc<str>>,
    ids: FxHashMap<Arc<str>, JitName>,
    bytes: usize,
}

impl JitNames {
    fn intern(&mut self, name: &str) -> Option<JitName> {
        if let Some(&id) = self.ids.get(name) {
            return Some(id);
        }
        if self.bytes >= MAX_NAME_BYTES {
            return None;
        }
        self.bytes += name.len() + 64;
        let id = JitName(self.names.len() as u32);
        let name: Arc<str> = name.into();
        self.names.push(name.clone());
        self.ids.insert(name, id);
        Some(id)
    }

    pub(crate) fn get(&self, id: JitName) -> &str {
        &self.names[id.0 as usize]
    }
}

/// What tells a process's own map from a file that another user, or an earlier process, left.
struct Writer {
    path: PathBuf,
    is_jitdump: bool,
    user: u32,
    started_at: SystemTime,
}

impl Writer {
    fn of(pid: i32) -> Option<Self> {
        let process = procfs::process::Process::new(pid).ok()?;
        let status = process.status().ok()?;
        let own_pid = status.nspid.and_then(|pids| pids.last().copied()).unwrap_or(pid);
        let uptime = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).ok()?;
        let started_ms = process.stat().ok()?.starttime * 1000 / procfs::ticks_per_second();
        let age = Duration::from(uptime).saturating_sub(Duration::from_millis(started_ms));
        Some(Self {
            path: in_root_of(pid, format!("/tmp/perf-{own_pid}.map").as_ref()),
            is_jitdump: false,
            user: status.euid,
            // Allow an extra second, since some file systems keep times only in whole seconds.
            started_at: SystemTime::now().checked_sub(age + Duration::from_secs(1))?,
        })
    }

    fn wrote(&self, metadata: &Metadata) -> bool {
        metadata.is_file()
            && metadata.uid() == self.user
            && metadata.modified().is_some_and(|time| time >= self.started_at)
    }
}

#[derive(Default)]
pub(crate) struct PerfMap {
    writer: Option<Writer>,
    polled_at: Option<Instant>,
    /// The file's stamp when it had been read to its end.
    stamp: Option<Stamp>,
    offset: u64,
    tail: Vec<u8>,
    /// The end and the name of each function, by its start. No two overlap.
    functions: BTreeMap<u64, (u64, Option<JitName>)>,
}

impl PerfMap {
    pub(crate) fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    pub(crate) fn name_at(&self, address: u64) -> Option<JitName> {
        let (_, &(end, name)) = self.functions.range(..=address).next_back()?;
        name.filter(|_| address < end)
    }

    pub(crate) fn poll(
        &mut self,
        pid: i32,
        space: &AddressSpace,
        names: &mut JitNames,
        now: Instant,
    ) {
        if self.polled_at.is_some_and(|time| now < time + POLL_PERIOD) {
            return;
        }
        self.polled_at = Some(now);
        self.writer = self.writer.take().or_else(|| Writer::of(pid));
        if self.offset == 0
            && let Some(writer) = self.writer.as_mut().filter(|it| Metadata::at(&it.path).is_none())
            && let Some((_, dump)) = space.files().find(|(_, it)| jitdump::is_file_name(&it.name))
        {
            writer.path = in_root_of(pid, &dump.path.path);
            writer.is_jitdump = true;
        }
        if let Some(writer) = &self.writer
            && let Some(listed) = Metadata::at(&writer.path)
            && writer.wrote(&listed)
            && self.stamp != Some(Stamp::of(&listed))
            && let Some((file, opened)) = open_regular(&writer.path)
            && (opened.dev(), opened.ino()) == (listed.dev(), listed.ino())
        {
            self.read(&file, Stamp::of(&opened), names);
        }
    }

    fn read(&mut self, file: &File, stamp: Stamp, names: &mut JitNames) {
        // Check that the file has only grown, since the JVM rewrites all of it each time that it is
        // asked.
        let tail_length = self.tail.len() as u64;
        if file.read_up_to(self.offset - tail_length, tail_length) != self.tail {
            self.functions.clear();
            self.offset = 0;
            self.tail.clear();
        }
        let unread = stamp.size.saturating_sub(self.offset);
        self.stamp = Some(stamp).filter(|_| unread <= MAX_READ_BYTES);
        let bytes = file.read_up_to(self.offset, unread.min(MAX_READ_BYTES));
        let parsed = if self.writer.as_ref().is_some_and(|writer| writer.is_jitdump) {
            jitdump::parse(&bytes, |start, size, name| {
                self.add(start, size, name, names);
            })
        } else {
            self.add_whole_lines(&bytes, names)
        };
        if parsed == 0 {
            self.stamp = Some(stamp);
            return;
        }
        let bytes = &bytes[..parsed];
        self.offset += bytes.len() as u64;
        self.tail = bytes[bytes.len().saturating_sub(TAIL_BYTES)..].to_vec();
    }

    /// Returns the length of the lines that were added. The last line may not be whole yet.
    fn add_whole_lines(&mut self, bytes: &[u8], names: &mut JitNames) -> usize {
        let length = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for line in String::from_utf8_lossy(&bytes[..length]).lines() {
            self.add_line(line, names);
        }
        length
    }

    fn add_line(&mut self, line: &str, names: &mut JitNames) -> Option<()> {
        let hex = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        let mut fields = line.splitn(3, ' ');
        self.add(hex(fields.next()?)?, hex(fields.next()?)?, fields.next()?, names)
    }

    fn add(&mut self, start: u64, size: u64, name: &str, names: &mut JitNames) -> Option<()> {
        let end = start.checked_add(size).filter(|&end| end > start)?;
        let name = function_name(name)?;
        // New code has taken the place of whatever it overlaps.
        while let Some((&old_start, &(old_end, _))) = self.functions.range(..end).next_back()
            && old_end > start
        {
            self.functions.remove(&old_start);
        }
        if self.functions.len() < MAX_FUNCTIONS {
            self.functions.insert(start, (end, names.intern(&shortened(&name))));
        }
        Some(())
    }
}

/// Drops what differs between the compilations of one function, and a Java method's types.
fn function_name(text: &str) -> Option<String> {
    let text = text.trim();
    let v8 = ["JS:", "LazyCompile:", "Function:", "Script:", "Eval:", "InterpretedFunction:"];
    let name = if let Some(rest) = v8.iter().find_map(|kind| text.strip_prefix(kind)) {
        let rest = rest.trim_start_matches(['*', '~', '^', '+']);
        if rest.starts_with(' ') { format!("(anonymous){rest}") } else { rest.to_owned() }
    } else if let Some((signature, _)) = text.strip_suffix(')').and_then(|it| it.split_once('('))
        && let Some((_, method)) = signature.split_once(' ')
        && method.contains('.')
    {
        method.to_owned()
    } else if let Some(rest) = text.strip_prefix("julia_") {
        rest.trim_end_matches(|c: char| c.is_ascii_digit()).trim_end_matches('_').to_owned()
    } else {
        text.to_owned()
    };
    Some(name).filter(|name| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_functions_are_named_up_to_the_limits() {
        let mut names = JitNames::default();
        let mut map = PerfMap::default();
        let last = MAX_FUNCTIONS as u64 - 1;
        map.functions = (0..last).map(|start| (start, (start + 1, None))).collect();
        let is_named = [last, last + 1].map(|start| {
            map.add_line(&format!("{start:x} 1 f"), &mut names);
            map.name_at(start).is_some()
        });
        assert_eq!(is_named, [true, false]);

        names.bytes = MAX_NAME_BYTES - 1;
        assert_eq!(["g", "h", "f"].map(|name| names.intern(name).is_some()), [true, false, true]);
    }

    #[test]
    fn each_compilation_of_a_function_has_the_same_name() {
        let cases = [
            ("JS:*solve /job/app.js:3:15", "solve /job/app.js:3:15"),
            ("JS:~ /job/app.js:1:1", "(anonymous) /job/app.js:1:1"),
            ("double Solver.step(int, double[])", "Solver.step"),
            ("julia_solve!_1234", "solve!"),
            ("StubRoutines (1)", "StubRoutines (1)"),
        ];
        for (text, name) in cases {
            assert_eq!(function_name(text).as_deref(), Some(name));
        }
    }
}
