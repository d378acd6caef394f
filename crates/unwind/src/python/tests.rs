//! Checks the merging of stacks, and compares real interpreters' stacks with their own tracebacks.
//!
//! The ignored tests use `/usr/bin/python3`, and any others in `ANTHILL_TEST_PYTHONS`, which is a
//! list of paths like `PATH`.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use super::code::{
    CodeCache, Instruction, MAX_CACHE_BYTES, MAX_LINE_TABLE_BYTES, MAX_NAME_CHARACTERS,
    NAME_LIFETIME, Position, Reader,
};
use super::frames::{Frame, MAX_FRAMES, Stack};
use super::functions::{Function, Functions, MAX_NAME_BYTES, OTHER_LINE, installed_package};
use super::interleave::{Merged, Role, interleave};
use super::layout::Layout;
use super::line_table::find_line;
use super::threads::{MAX_STATES, Runtime, SEARCH_INTERVAL, Threads};
use crate::location::PythonLine;
use crate::{Registers, Symbol, SymbolKind, Unwinder, Unwound};

const DEADLINE: Duration = Duration::from_secs(60);

/// Both stacks are written from the innermost frame out. In `native`, `E` is the evaluation
/// function, `?` may be, `i` is the rest of the interpreter, and other letters are other code.
/// `python` has a digit for each frame, and a space after each group.
fn merge(native: &str, python: &str, are_whole: (bool, bool)) -> (String, bool) {
    let role = |letter| match letter {
        'E' => Role::Evaluation,
        '?' => Role::PossibleEvaluation,
        'i' => Role::Interpreter,
        _ => Role::Other,
    };
    let frames = python.split(' ').flat_map(|group| {
        group.bytes().enumerate().map(|(index, digit)| Frame {
            line: PythonLine { function: digit.into(), number: 0 },
            is_entry: index + 1 == group.len(),
        })
    });
    let roles: Vec<Role> = native.chars().map(role).collect();
    let mut merged = Vec::new();
    let do_agree = interleave(&roles, &frames.collect::<Vec<_>>(), are_whole, &mut merged);
    let letters = merged.iter().map(|frame| match frame {
        Merged::Native(index) => native.as_bytes()[*index] as char,
        Merged::Python(line) => line.function as u8 as char,
    });
    (letters.collect(), do_agree)
}

#[test]
fn each_evaluation_frame_is_replaced_by_its_python_frames() {
    assert_eq!(merge("abiEicEim", "12 34", (true, true)), ("ab12c34m".into(), true));
    assert_eq!(merge("ai?cEm", "1 2", (true, true)), ("a1c2m".into(), true));
    assert_eq!(merge("a?bEcEm", "1 2", (true, true)), ("ab1c2m".into(), true));
}

#[test]
fn stacks_that_disagree_keep_every_python_frame() {
    assert_eq!(merge("iEiEm", "1", (true, true)), ("1m".into(), true));
    assert_eq!(merge("aEbEm", "1", (true, true)), ("a1m".into(), false));
    assert_eq!(merge("aEm", "1 23", (true, true)), ("a123m".into(), false));
}

#[test]
fn truncated_stacks_are_aligned_at_their_innermost_frames() {
    assert_eq!(merge("aEb", "1 2 3", (false, true)), ("a1b23".into(), true));
    assert_eq!(merge("a", "1 2", (false, true)), ("a12".into(), true));
    assert_eq!(merge("aEbEcEm", "1 2", (true, false)), ("a1b2".into(), true));
}

#[test]
fn installed_files_belong_to_their_top_level_package() {
    for (file, package) in [
        ("/env/lib/python3.12/site-packages/numpy/linalg/_linalg.py", Some("numpy")),
        ("/usr/lib/python3/dist-packages/six.py", Some("six")),
        ("/usr/lib64/python3.9/json/decoder.py", Some("json")),
        ("<frozen importlib._bootstrap>", Some("importlib")),
        ("/home/ada/python3.9/train.py", None),
        ("<string>", None),
    ] {
        assert_eq!(installed_package(file), package);
    }
}

#[test]
fn line_tables_of_any_bytes_are_read_without_a_panic() {
    for version in [9, 10, 11] {
        for byte in 0..=255 {
            find_line(version, &[0xe8, byte, byte, byte, byte, byte, byte, byte, 0xff], 40);
        }
    }
}

#[test]
fn functions_share_one_name_once_the_names_fill_their_memory() {
    let mut functions = Functions::default();
    let function = |name: &str, bytes| Function { name: name.into(), file: "f".repeat(bytes) };
    assert_eq!(functions.intern(function("a", MAX_NAME_BYTES - 1000)), Some(0));
    assert_eq!(functions.intern(function("b", 1000)), Some(1));
    assert_eq!(functions.intern(function("c", 1)), None);
    assert_eq!(functions.intern(function("b", 1000)), Some(1));
    assert_eq!(functions.resolve(OTHER_LINE).name, "[other Python functions]");
}

/// The memory of a made-up Python 3.9, in a file.
struct FakeProcess {
    memory: File,
    layout: Layout,
    functions: Functions,
    codes: CodeCache,
    now: Instant,
}

impl FakeProcess {
    const TYPES: [(u64, &[u8]); 3] = [(0x100, b"code\0"), (0x200, b"str\0"), (0x300, b"bytes\0")];
    const NAME: u64 = 0x1000;
    const LINE_TABLE: u64 = 0x10_0000;

    fn new() -> Self {
        let process = Self {
            memory: tempfile::tempfile().unwrap(),
            layout: Layout::of(9, &[]).unwrap(),
            functions: Functions::default(),
            codes: CodeCache::default(),
            now: Instant::now(),
        };
        for (address, name) in Self::TYPES {
            process.put_words(address, &[(24, address + 32)]);
            process.put(address + 32, name);
        }
        process.set_name("first");
        process.set_line_table_bytes(0);
        process.memory.set_len(2 * Self::LINE_TABLE).unwrap();
        process
    }

    fn put(&self, address: u64, bytes: &[u8]) {
        std::os::unix::fs::FileExt::write_all_at(&self.memory, bytes, address).unwrap();
    }

    fn put_words(&self, address: u64, fields: &[(u64, u64)]) {
        fields.iter().for_each(|(offset, word)| self.put(address + offset, &word.to_ne_bytes()));
    }

    fn set_name(&self, name: &str) {
        self.put_words(Self::NAME, &[(8, 0x200), (16, name.len() as u64), (32, 0x64)]);
        self.put(Self::NAME + 48, name.as_bytes());
    }

    fn set_line_table_bytes(&self, bytes: usize) {
        self.put_words(Self::LINE_TABLE, &[(8, 0x300), (16, bytes as u64)]);
    }

    fn put_code(&self, address: u64) {
        self.put_words(
            address,
            &[(8, 0x100), (40, 7), (104, Self::NAME), (112, Self::NAME), (120, Self::LINE_TABLE)],
        );
    }

    /// Makes a code object, and names it a little later than the last one.
    fn symbol(&mut self, code: u64, later: Duration, is_innermost: bool) -> Symbol {
        self.put_code(code);
        self.now += later + Duration::from_nanos(1);
        let mut reader = Reader {
            memory: &self.memory,
            layout: &self.layout,
            functions: &mut self.functions,
            now: self.now,
        };
        let position = Position { code, instruction: Instruction::Offset(0) };
        let line = self.codes.line(&mut reader, position, is_innermost).unwrap();
        self.functions.resolve(line)
    }

    /// Reads a chain of frames that each have a caller, a code object, and whether they are running.
    fn read(&mut self, frames: &[(u64, u64, bool)]) -> Option<usize> {
        for (index, (previous, code, is_running)) in frames.iter().enumerate() {
            self.put_words(
                0x8000 + 0x100 * index as u64,
                &[(24, *previous), (32, *code), (116, (*is_running).into())],
            );
        }
        let mut reader = Reader {
            memory: &self.memory,
            layout: &self.layout,
            functions: &mut self.functions,
            now: self.now,
        };
        let mut stack = Stack::default();
        stack.read_links(&reader, 0x8000, false)?;
        stack.name_frames(&mut reader, &mut self.codes).map(|()| stack.frames.len())
    }
}

#[test]
fn a_chain_of_frames_that_changed_while_it_was_read_is_refused() {
    let mut process = FakeProcess::new();
    process.put_code(0x4000);
    assert_eq!(process.read(&[(0x8100, 0x4000, true), (0, 0x4000, true)]), Some(2));
    assert_eq!(
        process.read(&[(0x8100, 0x4000, true), (0, 0x4000, false)]),
        None,
        "it has returned"
    );
    assert_eq!(
        process.read(&[(0x8100, 0x4000, true), (0x8000, 0x4000, true)]),
        None,
        "it is a loop"
    );
    assert_eq!(process.read(&[(0, FakeProcess::NAME, true)]), None, "it has no code object");
    assert_eq!(process.read(&[(u64::MAX, 0x4000, true)]), None, "its caller is nowhere");
}

#[test]
fn the_names_of_outer_frames_are_read_again_after_a_second() {
    let mut process = FakeProcess::new();
    assert_eq!(process.symbol(0x4000, Duration::ZERO, false).name, "first");
    process.set_name("second");
    assert_eq!(process.symbol(0x4000, NAME_LIFETIME / 2, false).name, "first");
    assert_eq!(process.symbol(0x4000, NAME_LIFETIME / 2, false).name, "second");
    process.set_name("third");
    assert_eq!(process.symbol(0x4000, Duration::ZERO, true).name, "third");
}

#[test]
fn python_names_line_tables_and_cached_code_are_bounded() {
    let mut process = FakeProcess::new();
    for characters in [MAX_NAME_CHARACTERS, MAX_NAME_CHARACTERS + 1] {
        process.set_name(&"n".repeat(characters));
        assert_eq!(process.symbol(0x4000, Duration::ZERO, true).name.len(), MAX_NAME_CHARACTERS);
    }
    process.set_line_table_bytes(MAX_LINE_TABLE_BYTES + 1);
    assert_eq!(process.symbol(0x4100, Duration::ZERO, true).line, None);
    process.set_line_table_bytes(MAX_LINE_TABLE_BYTES);
    let fitting = MAX_CACHE_BYTES / MAX_LINE_TABLE_BYTES;
    for index in 0..fitting {
        assert_eq!(
            process.symbol(0x5000 + 0x100 * index as u64, Duration::ZERO, true).line,
            Some(7)
        );
    }
    assert_eq!(process.codes.len(), 2 + fitting);
    process.symbol(0x6000, Duration::ZERO, true);
    assert_eq!(process.codes.len(), 1);
}

#[test]
fn the_search_for_a_python_thread_is_bounded_in_length_and_rate() {
    const TID: i32 = i32::MAX;
    let process = FakeProcess::new();
    let runtime = Runtime { address: 0x4000, layout: process.layout };
    let state = |index: usize| 0x20_0000 + 0x100 * index as u64;
    process.put_words(0x4000, &[(32, 0x4100), (0x108, state(1))]);
    (1..=MAX_STATES)
        .for_each(|index| process.put_words(state(index), &[(8, state(index + 1)), (176, 0)]));
    process.put(0x5000 + if cfg!(target_arch = "aarch64") { 208 } else { 720 }, &TID.to_ne_bytes());
    let mut threads = Threads::default();
    let mut find =
        |later| threads.current_frame(&process.memory, &runtime, TID, false, process.now + later);
    process.put_words(state(MAX_STATES), &[(24, 0x8000), (176, 0x5000)]);
    assert_eq!(find(Duration::ZERO), None);
    process.put_words(state(MAX_STATES - 1), &[(24, 0x8100), (176, 0x5000)]);
    assert_eq!(find(SEARCH_INTERVAL / 2), None);
    assert_eq!(find(SEARCH_INTERVAL), Some(0x8100));
}

/// A real interpreter that runs a function of `scenarios.py`.
struct Scenario {
    child: Child,
    reports: BufReader<ChildStdout>,
    unwinder: Unwinder,
    targets: BTreeMap<i32, crate::Target>,
}

/// A thread's stack as Python gives it.
struct Report {
    pid: i32,
    tid: i32,
    frames: Vec<String>,
}

fn interpreters() -> Vec<PathBuf> {
    let others = env::var_os("ANTHILL_TEST_PYTHONS");
    others.iter().flat_map(env::split_paths).chain(["/usr/bin/python3".into()]).collect()
}

fn python_frames(stack: &[Symbol]) -> Vec<String> {
    let python = stack.iter().filter(|symbol| matches!(symbol.kind, SymbolKind::Python { .. }));
    python
        .map(|it| format!("{} {}:{}", it.name, it.file.as_ref().unwrap(), it.line.unwrap()))
        .collect()
}

impl Scenario {
    fn start(interpreter: &Path, name: &str) -> Self {
        println!("{}", interpreter.display());
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/python/scenarios.py");
        let mut command = Command::new(interpreter);
        let mut child = command
            .arg("-Wignore")
            .arg(script)
            .arg(name)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let reports = BufReader::new(child.stdout.take().unwrap());
        Self { child, reports, unwinder: Unwinder::default(), targets: BTreeMap::new() }
    }

    fn next_report(&mut self) -> Option<Report> {
        let line = (&mut self.reports).lines().next()?.unwrap();
        let [pid, tid, frames] = line.split('\t').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let frames = frames.split(';').map(str::to_owned).collect();
        Some(Report { pid: pid.parse().unwrap(), tid: tid.parse().unwrap(), frames })
    }

    fn unwind(
        &mut self,
        report: &Report,
        registers: Registers,
        copied: &[u8],
    ) -> (Vec<Symbol>, Unwound) {
        let target = self.targets.entry(report.pid).or_insert_with(|| {
            let memory = File::open(format!("/proc/{}/mem", report.pid)).ok();
            self.unwinder.attach(report.pid, memory).unwrap()
        });
        let mut locations = Vec::new();
        let unwound = self.unwinder.unwind(target, report.tid, registers, copied, &mut locations);
        (
            locations.into_iter().flat_map(|location| self.unwinder.resolve(location)).collect(),
            unwound,
        )
    }

    /// Waits until the thread reads its standard input, and returns its registers there.
    fn wait_until_parked(report: &Report) -> Registers {
        let started = Instant::now();
        loop {
            let call = fs::read_to_string(format!("/proc/{}/syscall", report.tid)).unwrap();
            if let [number, "0x0", .., sp, ip] = call.split_whitespace().collect::<Vec<_>>()[..]
                && number == nix::libc::SYS_read.to_string()
            {
                let parse = |text: &str| u64::from_str_radix(&text[2..], 16).unwrap();
                return Registers { ip: parse(ip), sp: parse(sp), fp: None, lr: None };
            }
            assert!(started.elapsed() < DEADLINE, "{call}");
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn resume(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"x").unwrap();
    }

    /// Returns the next stack at which the program parks, both as it reports it and as it is read.
    fn next_parked(&mut self) -> Option<(Report, Vec<Symbol>, Unwound)> {
        let report = self.next_report()?;
        let (stack, unwound) = self.unwind(&report, Self::wait_until_parked(&report), &[]);
        self.resume();
        Some((report, stack, unwound))
    }
}

impl Drop for Scenario {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
#[ignore = "needs Python"]
fn blocked_threads_have_the_stacks_that_python_reports() {
    for interpreter in interpreters() {
        let mut scenario = Scenario::start(&interpreter, "blocked");
        while let Some((report, stack, unwound)) = scenario.next_parked() {
            assert_eq!(python_frames(&stack), report.frames);
            assert!(unwound.reached_root && unwound.is_after_syscall, "{unwound:?} {stack:#?}");
            assert!(
                stack.last().unwrap().module.as_ref().unwrap().starts_with("libc"),
                "{stack:#?}"
            );
            assert!(!stack.iter().any(|symbol| symbol.name.starts_with("_PyEval")), "{stack:#?}");
        }
        assert!(scenario.child.wait().unwrap().success());
    }
}

#[test]
#[ignore = "needs Python"]
fn native_frames_lie_between_the_python_frames_that_call_them_and_that_they_call() {
    for interpreter in interpreters() {
        let (_, stack, _) = Scenario::start(&interpreter, "through_qsort").next_parked().unwrap();
        let names = stack.iter().map(|symbol| symbol.name.as_str());
        let mut order: Vec<_> = names
            .filter(|name| ["<module>", "through_qsort", "ffi_call", "park"].contains(name))
            .collect();
        order.dedup();
        assert_eq!(order, ["<module>", "through_qsort", "ffi_call", "park"], "{stack:#?}");
    }
}

#[test]
#[ignore = "needs Python"]
fn python_frames_are_whole_when_the_native_stack_is_lost() {
    for interpreter in interpreters() {
        let mut scenario = Scenario::start(&interpreter, "größe");
        let report = scenario.next_report().unwrap();
        let registers = Registers { sp: 8, ..Scenario::wait_until_parked(&report) };
        let (stack, unwound) = scenario.unwind(&report, registers, &[]);
        assert!(!unwound.reached_root);
        assert_eq!(python_frames(&stack), report.frames);
    }
}

#[test]
#[ignore = "needs Python"]
fn a_python_stack_over_the_limit_loses_its_outer_frames() {
    for interpreter in interpreters() {
        let mut scenario = Scenario::start(&interpreter, "limits");
        for is_whole in [true, false] {
            let (report, stack, unwound) = scenario.next_parked().unwrap();
            assert_eq!(report.frames.len() < MAX_FRAMES, is_whole);
            assert_eq!(unwound.reached_root, is_whole);
            assert_eq!(python_frames(&stack)[0] == report.frames[0], is_whole);
            assert_eq!(python_frames(&stack).last(), report.frames.last());
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs Python"]
fn a_running_loop_has_its_time_in_its_own_functions() {
    const SAMPLES: usize = 500;
    const POSSIBLE: [&str; 4] = [
        "<module> busy",
        "<module> busy left",
        "<module> busy left left_leaf",
        "<module> busy right",
    ];
    for interpreter in interpreters() {
        let mut scenario = Scenario::start(&interpreter, "busy");
        let report = scenario.next_report().unwrap();
        let mut interrupter = crate::Interrupter::default();
        let mut counts = BTreeMap::<String, usize>::new();
        let started = Instant::now();
        while counts.values().sum::<usize>() < SAMPLES {
            assert!(started.elapsed() < DEADLINE);
            thread::sleep(Duration::from_micros(200));
            interrupter.request(report.pid, report.tid).unwrap();
            if let Some(sample) = interrupter.collect(DEADLINE) {
                let (stack, _) = scenario.unwind(&report, sample.registers, &sample.stack);
                let frames = python_frames(&stack);
                let names: Vec<_> =
                    frames.iter().filter_map(|frame| frame.split(' ').next()).collect();
                *counts.entry(names.join(" ")).or_default() += 1;
            }
        }
        println!("{counts:?}");
        let found = POSSIBLE.map(|stack| counts.get(stack).copied().unwrap_or(0));
        assert!(
            found.iter().all(|count| *count > 0)
                && found.iter().sum::<usize>() >= SAMPLES * 98 / 100
        );
    }
}
