//! Denies a cgroup access to some devices, with a deny list in v1 and a BPF program in v2.

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anthill_protocol::encoding::disk::{self, PathContext};
use nix::sys::stat::{major, minor};

use super::cgroup::{Cgroup, write_control};
use crate::os::bpf;

/// Encodes a `struct bpf_insn` from its opcode, destination and source registers, offset and
/// constant.
fn instruction(code: u8, to: u8, from: u8, offset: i16, constant: u32) -> [u8; 8] {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    let [a, b] = offset.to_ne_bytes();
    let [c, d, e, f] = constant.to_ne_bytes();
    [code, registers, a, b, c, d, e, f]
}

/// Builds a BPF program that returns 0 (deny) for the `denied` character devices.
///
/// Register 1 points to `struct bpf_cgroup_dev_ctx`: a word with the device type in its low half,
/// then the major and minor numbers.
fn program(denied: &[(u32, u32)]) -> Vec<[u8; 8]> {
    const LOAD_WORD: u8 = 0x61;
    const AND: u8 = 0x57;
    const SKIP_UNLESS_EQUAL: u8 = 0x55;
    const SET: u8 = 0xb7;
    const EXIT: u8 = 0x95;
    const CHARACTER_DEVICE: u32 = 2;
    let answer = |verdict| [instruction(SET, 0, 0, 0, verdict), instruction(EXIT, 0, 0, 0, 0)];
    let mut program = vec![
        instruction(LOAD_WORD, 2, 1, 0, 0),
        instruction(AND, 2, 0, 0, 0xffff),
        instruction(LOAD_WORD, 3, 1, 4, 0),
        instruction(LOAD_WORD, 4, 1, 8, 0),
    ];
    for &(major, minor) in denied {
        program.extend([
            instruction(SKIP_UNLESS_EQUAL, 2, 0, 4, CHARACTER_DEVICE),
            instruction(SKIP_UNLESS_EQUAL, 3, 0, 3, major),
            instruction(SKIP_UNLESS_EQUAL, 4, 0, 2, minor),
        ]);
        program.extend(answer(0));
    }
    program.extend(answer(1));
    program
}

impl Cgroup {
    /// Denies access to `devices`, and returns whether all of them are denied. Denying a device
    /// needs root, and needs the device to exist.
    pub(crate) fn deny_devices<'a>(
        &self,
        devices: impl ExactSizeIterator<Item = &'a Path>,
    ) -> disk::Result<bool> {
        let wanted = devices.len();
        let found = devices.filter_map(|path| {
            path.metadata().ok().filter(|file| file.file_type().is_char_device())
        });
        let denied: Vec<(u32, u32)> =
            found.map(|file| (major(file.rdev()) as u32, minor(file.rdev()) as u32)).collect();
        match (self, self.unified()) {
            _ if denied.is_empty() || !nix::unistd::geteuid().is_root() => return Ok(false),
            (Self::V1 { devices: Some(dir), .. }, _) => {
                for (major, minor) in &denied {
                    write_control(dir, "devices.deny", format!("c {major}:{minor} rwm"))?;
                }
            }
            (_, Some(dir)) => {
                bpf::filter_devices(&File::open(dir).at(dir)?, &program(&denied)).at(dir)?
            }
            (_, None) => return Ok(false),
        }
        Ok(denied.len() == wanted)
    }
}
