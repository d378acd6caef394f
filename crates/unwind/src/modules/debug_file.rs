//! Finds the separate files that hold a stripped module's symbols and debug information, in the
//! places where GDB looks.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::elf::{Elf, FilePath};
use crate::files::{ReadAt, c_string};

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
/// The largest debug file whose checksum is computed. A larger one is used only if it has the
/// module's build id.
const MAX_CHECKSUMMED_BYTES: u64 = 256 << 20;

fn path_by_build_id(build_id: &[u8]) -> Option<PathBuf> {
    let hex: String = build_id.iter().map(|byte| format!("{byte:02x}")).collect();
    let (directory, name) = hex.split_at_checked(2)?;
    Some(format!("{DEBUG_DIRECTORY}/.build-id/{directory}/{name}.debug").into())
}

/// Reads a section that holds a file's name, a NUL, and then what identifies the file.
fn read_link(elf: &Elf, section: &str) -> Option<(PathBuf, Vec<u8>)> {
    let bytes = elf.read_section(elf.section(section)?, 4096)?;
    let name = c_string(&bytes);
    Some((OsStr::from_bytes(name).into(), bytes.get(name.len() + 1..)?.to_vec()))
}

fn find(paths: Vec<PathBuf>, pid: i32, is_wanted: impl FnMut(&Elf) -> bool) -> Option<Elf> {
    paths.into_iter().flat_map(|path| Elf::candidates(FilePath::library(path), pid)).find(is_wanted)
}

fn checksum(elf: &Elf) -> Option<u32> {
    const BLOCK_BYTES: u64 = 1 << 20;
    let size = Some(elf.stamp()?.size).filter(|&size| size <= MAX_CHECKSUMMED_BYTES)?;
    let mut hasher = crc32fast::Hasher::new();
    for offset in (0..size).step_by(BLOCK_BYTES as usize) {
        hasher.update(&elf.read_up_to(offset, BLOCK_BYTES));
    }
    Some(hasher.finalize())
}

pub(super) fn find_debug_file(module: &Elf, pid: i32) -> Option<Elf> {
    let build_id = module.layout.build_id.as_deref();
    let mut paths = Vec::from_iter(build_id.and_then(path_by_build_id));
    let link = read_link(module, ".gnu_debuglink");
    if let Some((name, _)) = &link
        && let Some(directory) = module.path().and_then(|it| it.path.parent())
    {
        let mirror = Path::new(DEBUG_DIRECTORY).join(directory.strip_prefix("/").ok()?);
        paths.extend([directory, &directory.join(".debug"), &mirror].map(|it| it.join(name)));
    }
    let wanted_checksum = link.and_then(|(_, rest)| Some(u32::from_le_bytes(*rest.last_chunk()?)));
    find(paths, pid, |found| {
        let is_same_build = match (build_id, found.layout.build_id.as_deref()) {
            (Some(wanted), Some(found)) => wanted == found,
            _ => wanted_checksum.is_some() && checksum(found) == wanted_checksum,
        };
        is_same_build && found.stamp() != module.stamp()
    })
}

/// Finds the file into which `dwz` moved what several modules' debug information has in common.
pub(super) fn find_shared_file(debug_file: &Elf, pid: i32) -> Option<Elf> {
    let (name, build_id) = read_link(debug_file, ".gnu_debugaltlink")?;
    let mut paths = vec![debug_file.path()?.path.parent()?.join(name)];
    paths.extend(path_by_build_id(&build_id));
    find(paths, pid, |found| found.layout.build_id.as_deref() == Some(&build_id))
}
