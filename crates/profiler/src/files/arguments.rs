//! Follows a system call's pointers into the process's memory: paths, buffers, and the descriptors
//! that a call watches.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use nix::libc;

use crate::process::{descriptor, read_kernel_file};

/// The most descriptors that are examined to tell what a `poll`, `select` or `epoll` waits for.
const MAX_WATCHED: usize = 16;
/// The lowest value of a call's first argument that is taken to be a pointer. A smaller value is a
/// descriptor, since programs are not loaded this low in memory.
const LOWEST_POINTER: u64 = 1 << 20;

fn read_bytes(memory: Option<&File>, address: u64, length: usize) -> Option<Vec<u8>> {
    let mut bytes = vec![0; length];
    let length = memory?.read_at(&mut bytes, address).ok()?;
    bytes.truncate(length);
    Some(bytes)
}

fn read_string(memory: Option<&File>, address: u64) -> Option<String> {
    [256, libc::PATH_MAX as usize].into_iter().find_map(|length| {
        let bytes = read_bytes(memory, address, length)?;
        let end = bytes.iter().position(|&byte| byte == 0)?;
        Some(String::from_utf8_lossy(&bytes[..end]).into_owned())
    })
}

/// The absolute path that a call such as `stat` or `openat` names. Symbolic links are not resolved,
/// since that would touch the file system.
pub(super) fn path(
    pid: i32,
    memory: Option<&File>,
    [first, second, _]: [u64; 3],
) -> Option<String> {
    let (folder, address) = if first as i32 == libc::AT_FDCWD || first < LOWEST_POINTER {
        (first as i32, second)
    } else {
        (libc::AT_FDCWD, first)
    };
    let name = if address == 0 { String::new() } else { read_string(memory, address)? };
    let mut whole = match folder {
        _ if name.starts_with('/') => PathBuf::new(),
        libc::AT_FDCWD => fs::read_link(format!("/proc/{pid}/cwd")).ok()?,
        _ => descriptor::link(pid, folder)?,
    };
    for component in Path::new(&name).components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = whole.pop(),
            _ => whole.push(component),
        }
    }
    Some(whole.to_string_lossy().into_owned())
}

/// The total size of an array of `iovec`.
pub(super) fn vector_bytes(memory: Option<&File>, address: u64, count: u64) -> Option<u64> {
    let bytes = read_bytes(memory, address, count.min(libc::UIO_MAXIOV as u64) as usize * 16)?;
    let lengths = bytes.as_chunks().0.iter().skip(1).step_by(2);
    Some(lengths.map(|&length| u64::from_ne_bytes(length)).fold(0, u64::saturating_add))
}

pub(super) fn polled(memory: Option<&File>, [address, count, _]: [u64; 3]) -> Option<Vec<i32>> {
    if count == 0 {
        return Some(Vec::new());
    }
    let bytes = read_bytes(memory, address, count.min(MAX_WATCHED as u64) as usize * 8)?;
    let numbers = bytes.as_chunks().0.iter().step_by(2).map(|&fd| i32::from_ne_bytes(fd));
    Some(numbers.filter(|&number| number >= 0).collect())
}

pub(super) fn selected(memory: Option<&File>, [count, sets @ ..]: [u64; 3]) -> Option<Vec<i32>> {
    let count = (count as u32 as usize).min(libc::FD_SETSIZE);
    let mut numbers = Vec::new();
    for address in sets.into_iter().filter(|&address| address != 0 && count > 0) {
        let bits = read_bytes(memory, address, count.div_ceil(8))?;
        let is_set = |n: &usize| bits.get(n / 8).is_some_and(|byte| byte >> (n % 8) & 1 == 1);
        numbers.extend((0..count).filter(is_set).map(|number| number as i32));
    }
    numbers.truncate(MAX_WATCHED);
    Some(numbers)
}

/// Some of the descriptors that an epoll instance watches, and how many it watches in all.
pub(super) fn epolled(pid: i32, number: i32) -> Option<(Vec<i32>, usize)> {
    let info = read_kernel_file(descriptor::info_path(pid, number))?;
    let entries = info.lines().filter_map(|line| line.strip_prefix("tfd:"));
    let numbers = entries.clone().filter_map(|entry| entry.split_whitespace().next()?.parse().ok());
    Some((numbers.take(MAX_WATCHED).collect(), entries.count()))
}
