//! Parses the executable mappings out of `/proc/PID/maps`.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use crate::elf::FilePath;
use crate::modules::FileMapping;

const MAX_MAPS_BYTES: u64 = 8 << 20;

pub(super) struct Listing {
    /// Sorted by address. Code that has no file was compiled at run time.
    pub(super) code: Vec<(Range<u64>, Option<FileMapping>)>,
    /// The size of the text, on which the cost of reading it depends.
    pub(super) bytes: usize,
}

struct Line<'a> {
    addresses: Range<u64>,
    is_executable: bool,
    offset: u64,
    device: u64,
    inode: u64,
    path: &'a [u8],
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let mut field = || str::from_utf8(fields.next()?).ok();
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = field()?.split_once('-')?;
        let is_executable = field()?.contains('x');
        let offset = hex(field()?)?;
        // Keep only executable mappings, and those that map the start of a file.
        if !is_executable && offset != 0 {
            return None;
        }
        let (major, minor) = field()?.split_once(':')?;
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            is_executable,
            offset,
            device: (hex(major)? << 32) | hex(minor)?,
            inode: field()?.parse().ok()?,
            path: fields.next().unwrap_or_default().trim_ascii_start(),
        })
    }
}

impl Listing {
    /// Returns `None` once an exiting process has released its memory.
    pub(super) fn read(pid: i32) -> Option<Self> {
        let executable = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        let mut text = Vec::with_capacity(16 << 10);
        let file = File::open(format!("/proc/{pid}/maps")).ok()?;
        file.take(MAX_MAPS_BYTES).read_to_end(&mut text).ok()?;
        Some(Self::parse(&text, executable.as_os_str().as_bytes())).filter(|it| !it.code.is_empty())
    }

    pub(super) fn parse(text: &[u8], executable: &[u8]) -> Self {
        let listed_at = SystemTime::now();
        let mut code = Vec::new();
        let mut header = None;
        for line in text.split(|&byte| byte == b'\n').filter_map(Line::parse) {
            let has_file = line.inode != 0 || line.path == b"[vdso]";
            if has_file && line.offset == 0 {
                header = Some((line.device, line.inode, line.addresses.start));
            }
            if !line.is_executable {
                continue;
            }
            let header =
                header.filter(|&(device, inode, _)| (device, inode) == (line.device, line.inode));
            let file = header.filter(|_| has_file).map(|(.., header_address)| {
                let path = without_deletion_mark(line.path);
                let is_executable = path == without_deletion_mark(executable);
                FileMapping {
                    name: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
                    path: FilePath { path: path.into(), is_executable },
                    device: line.device,
                    inode: line.inode,
                    offset: line.offset,
                    header_address,
                    listed_at,
                }
            });
            code.push((line.addresses, file));
        }
        // The kernel writes the list a page at a time, and the process may change it meanwhile.
        code.sort_by_key(|(addresses, _)| addresses.start);
        Self { code, bytes: text.len() }
    }
}

fn without_deletion_mark(path: &[u8]) -> &Path {
    OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).as_ref()
}
