//! Parses perf's *jitdump* format, in which Julia and other users of LLVM list their generated
//! functions. Linux specifies it in `tools/perf/Documentation/jitdump-specification.txt`.

use std::ffi::CStr;

const MAGIC: u32 = 0x4A69_5444;
const CODE_LOAD: u32 = 0;
/// Every record begins with its kind, its size and a timestamp.
const RECORD_HEADER_BYTES: usize = 16;

/// A runtime announces its dump by mapping the file, which has a name of this form.
pub(super) fn is_file_name(name: &str) -> bool {
    name.starts_with("jit-") && name.ends_with(".dump")
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

/// Calls `add` with the start, size and name of each function in `bytes`, which begin at a record
/// or at the file's header. Returns the length of the records that are whole.
pub(super) fn parse(bytes: &[u8], mut add: impl FnMut(u64, u64, &str)) -> usize {
    let mut parsed = 0;
    while let Some((kind, record)) = first_record(&bytes[parsed..]) {
        parsed += record.len();
        if kind == CODE_LOAD
            && let Some(start) = field(record, 32).map(u64::from_ne_bytes)
            && let Some(size) = field(record, 40).map(u64::from_ne_bytes)
            && let Some(name) = record.get(56..).and_then(|it| CStr::from_bytes_until_nul(it).ok())
        {
            add(start, size, &name.to_string_lossy());
        }
    }
    parsed
}

/// Returns the kind and the bytes of the first record. The file's header counts as a record.
fn first_record(bytes: &[u8]) -> Option<(u32, &[u8])> {
    let kind = u32::from_ne_bytes(field(bytes, 0)?);
    let size = u32::from_ne_bytes(field(bytes, if kind == MAGIC { 8 } else { 4 })?) as usize;
    Some((kind, bytes.get(..size).filter(|_| size >= RECORD_HEADER_BYTES)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(kind: u32, body: &[u8]) -> Vec<u8> {
        let size = (RECORD_HEADER_BYTES + body.len()) as u32;
        [&kind.to_ne_bytes()[..], &size.to_ne_bytes(), &[0; 8], body].concat()
    }

    #[test]
    fn only_whole_records_of_loaded_code_give_functions() {
        let header = [MAGIC, 1, 40, 62, 0, 7, 0, 0, 0, 0].map(u32::to_ne_bytes).concat();
        let numbers = [0, 0x1000, 0x1000, 2, 1].map(u64::to_ne_bytes).concat();
        let load = record(CODE_LOAD, &[&numbers[..], b"julia_solve_3\0\x90\xc3"].concat());
        let whole = [header, record(2, &numbers), load.clone()].concat();
        for rest in [&load[..load.len() - 1], &[0; 64]] {
            let mut functions = Vec::new();
            let parsed = parse(&[&whole, rest].concat(), |start, size, name| {
                functions.push((start, size, name.to_owned()));
            });
            assert_eq!(functions, [(0x1000, 2, "julia_solve_3".to_owned())]);
            assert_eq!(parsed, whole.len());
        }
    }
}
