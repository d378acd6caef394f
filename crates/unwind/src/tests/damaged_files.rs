//! Fuzzes the readers of files that a job controls.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use anthill_fuzz::{fuzz, fuzz_text};

use super::program::Workshop;
use crate::elf::{Elf, FilePath};
use crate::files::ReadAt;
use crate::symbols::readable_name;
use crate::{Registers, Unwinder};

#[test]
fn a_damaged_library_never_causes_a_panic() {
    let workshop = Workshop::new();
    let source = "static inline __attribute__((always_inline)) void inlined(void) { WAIT(); }
        volatile int size = 64;
        KEEP void inner(void) { char a[size]; __asm__ volatile(\"\" :: \"r\"(a)); inlined(); }
        void outer(void) { inner(); NO_TAIL_CALL; }";
    workshop.cc("libdamaged.so", "-O2 -g -shared -fPIC", source);
    let main = "void outer(void); int main(void) { outer(); return 0; }";
    let program = workshop.cc("app", "-O2 ./libdamaged.so", main).start("app");
    let registers = program.registers();
    // The program stays blocked, so never runs the damaged code.
    let path = workshop.path("libdamaged.so");
    let file = File::options().write(true).open(&path).unwrap();
    let original = fs::read(&path).unwrap();
    let elf = Elf::candidates(FilePath::library(&path), program.pid).next().unwrap();
    let names = ".dynsym .symtab .eh_frame_hdr .eh_frame .debug_info .debug_abbrev .debug_line \
        .debug_aranges";
    let mut parts: Vec<_> =
        names.split(' ').map(|name| elf.section(name).unwrap().offsets.clone()).collect();
    let section_headers = original.read_u64(0x28).unwrap()..original.len() as u64;
    parts.extend([0..640, section_headers]);
    // A seed is the number of a part, and then its bytes. The file's other parts keep their places.
    let seeds = parts.iter().enumerate().map(|(number, part)| {
        [vec![number as u8], original.read_range(part, u64::MAX).unwrap()].concat()
    });
    fuzz(&seeds.collect::<Vec<_>>(), |input| {
        let Some((&number, bytes)) = input.split_first() else { return false };
        let part = &parts[usize::from(number) % parts.len()];
        file.write_all_at(&original, 0).unwrap();
        file.write_all_at(&bytes[..bytes.len().min((part.end - part.start) as usize)], part.start)
            .unwrap();
        let mut unwinder = Unwinder::default();
        let mut target = program.attach(&mut unwinder);
        let mut locations = Vec::new();
        unwinder.unwind(&mut target, program.pid, registers, &[], &mut locations);
        // Naming the C library's frames would take most of the time.
        let own = locations.iter().rev().skip(1).take(2);
        own.flat_map(|&it| unwinder.resolve(it)).any(|symbol| symbol.name == "inlined")
    });
}

#[test]
fn a_damaged_stack_never_causes_a_panic() {
    let workshop = Workshop::new();
    let program = workshop.cc("app", "-O0", super::NESTED).start("app");
    let mut unwinder = Unwinder::default();
    let mut target = program.attach(&mut unwinder);
    let registers = program.registers();
    let stack = target.memory().unwrap().read_up_to(registers.sp, 512);
    let seed = [&registers.ip.to_le_bytes()[..], &registers.sp.to_le_bytes(), &stack].concat();
    let mut locations = Vec::new();
    fuzz(&[seed], |input| {
        let (Some(ip), Some(sp)) = (input.read_u64(0), input.read_u64(8)) else { return false };
        let registers = Registers { ip, sp, fp: None, lr: None };
        unwinder.unwind(&mut target, 0, registers, &input[16..], &mut locations).reached_root
    });
}

#[test]
fn any_symbol_has_a_bounded_name() {
    let seeds = [
        "_ZNSt6vectorIS_IdSaIdEESaIS1_EE17_M_realloc_insertIJRKS1_EEEvN9__gnu_cxx17__normal_iteratorIPS1_S3_EEDpOT_",
        "_ZN4demo5solve17h0123456789abcdefE.llvm.123",
        "__grid_MOD_smooth.constprop.0",
    ];
    fuzz_text(&seeds, |symbol| {
        let name = readable_name(symbol);
        assert!(name.len() <= 256);
        name.contains("::")
    });
}
