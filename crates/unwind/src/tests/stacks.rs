//! Whole stacks of blocked threads, however the program was built.

use super::NESTED;
use super::program::{Running, Sample, Workshop};
use crate::files::ReadAt;
use crate::unwinder::{INNER_FRAMES, OUTER_FRAMES};
use crate::walk::MAX_WALKED_FRAMES;
use crate::{SymbolKind, Unwinder};

fn stack_of(flags: &str, source: &str) -> Sample {
    Workshop::new().cc("app", flags, source).start("app").stack()
}

#[test]
fn a_blocked_thread_unwinds_to_its_root_however_the_program_was_built() {
    let builds = [
        "-O2 -fomit-frame-pointer",
        "-O2 -fno-omit-frame-pointer",
        "-O0",
        "-O2 -no-pie",
        "-O2 -g -fno-asynchronous-unwind-tables",
        "-O0 -fno-asynchronous-unwind-tables",
        "-O2 -Wl,--no-eh-frame-hdr",
    ];
    for flags in builds {
        let stack = stack_of(flags, NESTED);
        assert_eq!(stack.whole(), "main > outer > inner", "{flags}");
        assert_eq!(stack.symbol("inner").kind, SymbolKind::Native { is_executable: true });
        assert_eq!(stack.symbol("read").kind, SymbolKind::Native { is_executable: false });
        assert!(stack.unwound.is_after_syscall && stack.unwound.read_live_memory);
    }
}

#[test]
fn a_static_program_unwinds() {
    let names = stack_of("-O2 -static", NESTED).whole();
    assert!(names.contains(" > main > outer > inner > read"), "{names}");
}

#[test]
fn a_thread_unwinds_to_its_own_root() {
    let source = "KEEP void *work(void *unused) { WAIT(); return unused; }
        int main(void) { pthread_t t; pthread_create(&t, 0, work, 0); pthread_join(t, 0); }";
    assert_eq!(stack_of("-O2", source).whole(), "work");
}

#[test]
fn a_signal_handler_on_its_own_stack_leads_to_the_interrupted_code() {
    let source = "KEEP void handler(int number) { WAIT(); }
        KEEP void crash(volatile int *at) { *at = 1; }
        int main(void) {
            stack_t own = { .ss_sp = malloc(1 << 16), .ss_size = 1 << 16 };
            struct sigaction action = { .sa_handler = handler, .sa_flags = SA_ONSTACK };
            sigaltstack(&own, 0);
            sigaction(SIGSEGV, &action, 0);
            crash(mmap(0, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
            return 0;
        }";
    assert_eq!(stack_of("-O2", source).whole(), "main > crash > [signal] > handler");
}

#[test]
fn frames_that_earlier_calls_left_in_a_variable_are_not_taken_for_callers() {
    // Each program fills the memory that the array will take with frames that unwind properly.
    let source = "volatile int size = 4096;
        KEEP void deep(int n) { if (n) deep(n - 1); NO_TAIL_CALL; }
        void (*volatile pointer)(int) = deep;
        KEEP void through_pointer(int n) { if (n) through_pointer(n - 1); pointer(3); NO_TAIL_CALL; }
        KEEP void blocks(int unused) {
            through_pointer(20);
            pointer(20);
            char array[SIZE];
            __asm__ volatile(\"\" :: \"r\"(array) : \"memory\");
            WAIT();
        }
        void (*volatile entry)(int) = blocks;
        KEEP void caller(void) { through_pointer(30); CALL(0); NO_TAIL_CALL; }
        int main(void) { caller(); return 0; }";
    let builds = [
        "-O0 -DSIZE=4096 -DCALL=blocks",
        "-O0 -DSIZE=4096 -DCALL=entry",
        "-O0 -DSIZE=size -DCALL=blocks",
        "-O0 -DSIZE=size -DCALL=entry",
        "-O2 -DSIZE=size -DCALL=blocks",
    ];
    for flags in builds {
        assert_eq!(stack_of(flags, source).whole(), "main > caller > blocks", "{flags}");
    }
}

#[test]
fn a_function_that_was_reached_by_a_tail_call_finds_its_frame() {
    let source = "volatile int size = 100;
        KEEP void blocks(void) { char a[size]; __asm__ volatile(\"\" :: \"r\"(a)); WAIT(); }
        KEEP void jumps(void) { size++; blocks(); }
        KEEP void caller(void) { jumps(); NO_TAIL_CALL; }
        int main(void) { caller(); return 0; }";
    assert_eq!(stack_of("-O2", source).whole(), "main > caller > blocks");
}

#[test]
fn a_caller_is_looked_for_within_256_kib() {
    let reaches_root = |kib: u32| {
        let source = "volatile int size = KIB << 10;
            KEEP void blocks(void) { char a[size]; __asm__ volatile(\"\" :: \"r\"(a)); WAIT(); }
            int main(void) { blocks(); return 0; }";
        let stack = stack_of(&format!("-O2 -DKIB={kib}"), source);
        assert!(stack.names().ends_with("blocks"));
        stack.unwound.reached_root
    };
    assert_eq!([250, 260].map(reaches_root), [true, false]);
}

#[test]
fn a_deep_stack_keeps_both_ends_until_it_is_too_deep_to_walk() {
    let workshop = Workshop::new();
    let source = "KEEP void down(int n) { if (n) down(n - 1); else WAIT(); NO_TAIL_CALL; }
        int main(int count, char **words) { down(atoi(words[1])); return 0; }";
    workshop.cc("app", "-O1", source);
    let stack_at = |depth: usize| {
        let mut command = workshop.command(&format!("{} {depth}", workshop.path("app").display()));
        Running::start(&mut command).stack()
    };
    let kept = OUTER_FRAMES + INNER_FRAMES;
    let others = stack_at(0).locations.len();
    assert!(!stack_at(kept - others).whole().contains("omitted"));
    for depth in [kept + 1, MAX_WALKED_FRAMES] {
        let stack = stack_at(depth - others);
        assert_eq!(stack.locations.len(), kept + 1);
        assert!(stack.whole().starts_with("main > down"));
        assert!(stack.whole().contains("down > [frames omitted] > down"));
    }
    assert!(!stack_at(MAX_WALKED_FRAMES + 1 - others).unwound.reached_root);
}

#[test]
fn a_copied_stack_unwinds_after_its_process_has_gone_and_a_short_one_is_not_whole() {
    let workshop = Workshop::new();
    let mut program = workshop.cc("app", "-O2", NESTED).start("app");
    let mut unwinder = Unwinder::default();
    let mut target = program.attach(&mut unwinder);
    let registers = program.registers();
    let copied = target.memory().unwrap().read_up_to(registers.sp, 32 << 10);
    program.end();
    let mut take = |copied| Sample::take(&mut unwinder, &mut target, 0, registers, copied);
    let whole = take(&copied);
    assert_eq!(whole.whole(), "main > outer > inner");
    assert!(!whole.unwound.read_live_memory);
    assert!(!take(&copied[..16]).unwound.reached_root);
    assert!(!take(&[0; 4096]).unwound.reached_root);
}

#[test]
fn processes_with_different_load_addresses_have_the_same_locations() {
    let workshop = Workshop::new();
    workshop.cc("app", "-O2", NESTED);
    let mut unwinder = Unwinder::default();
    let [first, second] = [workshop.start("app"), workshop.start("app")].map(|program| {
        let mut target = program.attach(&mut unwinder);
        assert!(target.module_names().any(|name| name == "app"));
        program.stack_with(&mut unwinder, &mut target).locations
    });
    assert_eq!(first, second);
}

#[test]
fn a_stripped_program_gives_what_it_exports_and_else_the_start_of_the_function() {
    let source = "KEEP void exported(void) { WAIT(); }
        KEEP static void hidden(void) { exported(); WAIT(); }
        int main(void) { hidden(); return 0; }";
    let workshop = Workshop::new();
    let mut program = workshop.cc("app", "-O1 -s -rdynamic", source).start("app");
    let first = program.stack().whole();
    program.resume();
    let second = program.stack().whole();
    assert!(second.starts_with("main > app+0x"), "{second}");
    assert_eq!(first, second + " > exported");
}
