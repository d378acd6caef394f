//! Keeps a cgroup from opening some devices: by a list in v1, and by a BPF program in v2.

use std::fs::File;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anthill_protocol::disk::{self, At};
use nix::sys::stat::{major, minor};

use super::Cgroup;
use super::cgroup::set;
use crate::sys;

/// `struct bpf_insn`, from its opcode, destination and source registers, offset and constant.
fn instruction(code: u8, to: u8, from: u8, offset: i16, constant: u32) -> [u8; 8] {
    let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
    let ([a, b], [c, d, e, f]) = (offset.to_ne_bytes(), constant.to_ne_bytes());
    [code, registers, a, b, c, d, e, f]
}

/// Register 1 points to `struct bpf_cgroup_dev_ctx`: the kind of device in the low half of a word,
/// and then its major and minor numbers. Returning 0 denies.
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
    /// Returns whether all are now denied. One that does not exist cannot be, nor any without root.
    pub(crate) fn deny<'a>(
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
                    set(dir, "devices.deny", format!("c {major}:{minor} rwm"))?;
                }
            }
            (_, Some(dir)) => {
                sys::filter_devices(&File::open(dir).at(dir)?, &program(&denied)).at(dir)?
            }
            (_, None) => return Ok(false),
        }
        Ok(denied.len() == wanted)
    }
}
