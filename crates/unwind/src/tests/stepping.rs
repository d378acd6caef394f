//! Unwinds at every instruction of a program, as a sampler eventually does.

use std::collections::BTreeSet;

use nix::sys::ptrace;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::program::{Sample, Workshop};
use crate::files::ReadAt;
use crate::{Registers, Unwinder};

/// The distinct stacks from the program's `WAIT()` until it enters `finish`. All must be whole.
fn stacks_of(flags: &str, source: &str) -> BTreeSet<String> {
    let workshop = Workshop::new();
    let source = format!("KEEP void finish(void) {{ WAIT(); }}\n{source}");
    let mut program = workshop.cc("app", flags, &source).start("app");
    let mut unwinder = Unwinder::default();
    let mut target = program.attach(&mut unwinder);
    let pid = Pid::from_raw(program.pid);
    program.registers();
    ptrace::attach(pid).unwrap();
    program.answer();
    let mut stacks = BTreeSet::new();
    loop {
        assert!(matches!(waitpid(pid, None), Ok(WaitStatus::Stopped(..))));
        let all = ptrace::getregs(pid).unwrap();
        let registers = Registers { ip: all.rip, sp: all.rsp, fp: Some(all.rbp), lr: None };
        let copied = target.memory().unwrap().read_up_to(all.rsp, 32 << 10);
        let stack = Sample::take(&mut unwinder, &mut target, program.pid, registers, &copied);
        let names = stack.whole();
        if names.ends_with("finish") {
            return stacks;
        }
        stacks.insert(names);
        ptrace::step(pid, None).unwrap();
    }
}

#[test]
fn stubs_lazy_binding_and_the_vdso_unwind_at_every_instruction() {
    let source =
        "KEEP void now(void) { struct timespec t; clock_gettime(CLOCK_MONOTONIC_COARSE, &t); }
        int main(void) { WAIT(); now(); finish(); return 0; }";
    let stacks = stacks_of("-O2 -Wl,-z,lazy", source);
    assert!(stacks.iter().all(|it| it == "main" || it.starts_with("main > now")), "{stacks:#?}");
    assert!(stacks.contains("main > now > clock_gettime@plt"), "{stacks:#?}");
    assert!(stacks.contains("main > now > clock_gettime"), "{stacks:#?}");
}

#[test]
fn a_function_that_realigns_its_stack_unwinds_at_every_instruction() {
    let source = "volatile int size = 100;
        KEEP void leaf(char *a, char *b) { __asm__ volatile(\"\" :: \"r\"(a), \"r\"(b) : \"memory\"); }
        KEEP void aligned(void) { _Alignas(64) char a[64]; char b[size]; leaf(a, b); }
        int main(void) { WAIT(); aligned(); finish(); return 0; }";
    let expected = ["main", "main > aligned", "main > aligned > leaf"];
    assert_eq!(Vec::from_iter(stacks_of("-O2", source)), expected);
}

#[test]
fn assembly_without_rules_or_with_wrong_ones_unwinds_at_every_instruction() {
    // Like an OpenBLAS kernel, this reuses the frame pointer and moves the stack a long way.
    let source = r#"__asm__(".text; .globl kernel; .type kernel, @function; kernel: " START
            "push %rbx; push %rbp; mov %rsp, %rbx; sub $40000, %rsp; and $-4096, %rsp;"
            "mov $7, %ebp; nop; mov %rbx, %rsp; pop %rbp; pop %rbx; ret;" END ".size kernel, .-kernel");
        void kernel(void);
        void (*volatile pointer)(void) = kernel;
        KEEP void deep(int n) { if (n) deep(n - 1); NO_TAIL_CALL; }
        void (*volatile fill)(int) = deep;
        KEEP void earlier(int size) { char a[size]; __asm__ volatile("" :: "r"(a)); fill(200); }
        KEEP void driver(void) { kernel(); pointer(); NO_TAIL_CALL; }
        void (*volatile drive)(void) = driver;
        KEEP void outer(void) { drive(); NO_TAIL_CALL; }
        int main(void) { earlier(9000); WAIT(); outer(); finish(); return 0; }"#;
    let expected =
        ["main", "main > outer", "main > outer > driver", "main > outer > driver > kernel"];
    for rules in [r#"-DSTART="" -DEND="""#, r#"-DSTART=".cfi_startproc;" -DEND=".cfi_endproc;""#] {
        for level in ["-O0", "-O2"] {
            let flags = format!("{level} {rules}");
            assert_eq!(Vec::from_iter(stacks_of(&flags, source)), expected, "{flags}");
        }
    }
}
