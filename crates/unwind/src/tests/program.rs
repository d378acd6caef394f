//! Builds and runs the programs whose stacks the tests read.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::{Location, Registers, Symbol, Target, Unwinder, Unwound};

/// `WAIT()` prints a line, and then blocks in `read` until the test answers or ends.
const PRELUDE: &str = r#"
#define _GNU_SOURCE 1
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#define KEEP __attribute__((noinline))
#define NO_TAIL_CALL __asm__ volatile("" ::: "memory")
#define WAIT() do { char c_; if (write(1, "\n", 1) != 1 || read(0, &c_, 1) != 1) _exit(0); } while (0)
"#;

pub(super) struct Workshop(TempDir);

impl Workshop {
    pub(super) fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A command that runs in the directory. Its words are separated by spaces.
    pub(super) fn command(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.0);
        command
    }

    pub(super) fn run(&self, line: &str) {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Compiles C into the file `name`, from the source file `NAME.c`.
    pub(super) fn cc(&self, name: &str, flags: &str, source: &str) -> &Self {
        self.compile("cc", name, flags, source)
    }

    pub(super) fn compile(&self, compiler: &str, name: &str, flags: &str, source: &str) -> &Self {
        fs::write(self.path("prelude.h"), PRELUDE).unwrap();
        fs::write(self.path(&format!("{name}.c")), source).unwrap();
        self.run(&format!("{compiler} -include prelude.h {name}.c -o {name} -pthread {flags}"));
        self
    }

    pub(super) fn start(&self, name: &str) -> Running {
        Running::start(Command::new(self.path(name)).current_dir(&self.0))
    }
}

pub(super) struct Running {
    child: Child,
    output: BufReader<ChildStdout>,
    pub(super) pid: i32,
}

impl Running {
    /// Returns once the program has printed its first line.
    pub(super) fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut running = Self { pid: child.id() as i32, child, output };
        running.read_line();
        running
    }

    fn read_line(&mut self) {
        assert!(self.output.read_line(&mut String::new()).unwrap() > 0, "the program has ended");
    }

    pub(super) fn answer(&mut self) {
        self.child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
    }

    /// Lets the program run on to its next `WAIT()`.
    pub(super) fn resume(&mut self) {
        self.answer();
        self.read_line();
    }

    pub(super) fn end(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub(super) fn attach(&self, unwinder: &mut Unwinder) -> Target {
        let memory = File::open(format!("/proc/{}/mem", self.pid)).unwrap();
        unwinder.attach(self.pid, Some(memory)).unwrap()
    }

    /// The registers of the thread that is blocked reading its standard input.
    pub(super) fn registers(&self) -> Registers {
        eventually(|| {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid)).unwrap();
            threads.find_map(|thread| reading(&thread.unwrap().path(), "0x0 "))
        })
    }

    pub(super) fn stack_with(&self, unwinder: &mut Unwinder, target: &mut Target) -> Sample {
        Sample::take(unwinder, target, self.pid, self.registers(), &[])
    }

    pub(super) fn stack(&self) -> Sample {
        let mut unwinder = Unwinder::default();
        let mut target = self.attach(&mut unwinder);
        self.stack_with(&mut unwinder, &mut target)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.end();
    }
}

/// The thread's registers, if it is blocked in a `read` whose arguments begin with `arguments`.
pub(super) fn reading(thread: &Path, arguments: &str) -> Option<Registers> {
    let text = fs::read_to_string(thread.join("syscall")).ok()?;
    let rest = text.strip_prefix(&format!("{} {arguments}", nix::libc::SYS_read))?;
    let mut numbers =
        rest.split_whitespace().rev().map(|it| u64::from_str_radix(&it[2..], 16).unwrap());
    Some(Registers { ip: numbers.next()?, sp: numbers.next()?, fp: None, lr: None })
}

pub(super) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[derive(Debug)]
pub(super) struct Sample {
    pub(super) unwound: Unwound,
    pub(super) locations: Vec<Location>,
    pub(super) symbols: Vec<Symbol>,
}

impl Sample {
    pub(super) fn take(
        unwinder: &mut Unwinder,
        target: &mut Target,
        tid: i32,
        registers: Registers,
        copied: &[u8],
    ) -> Self {
        let mut locations = Vec::new();
        let unwound = unwinder.unwind(target, tid, registers, copied, &mut locations);
        let symbols = locations.iter().flat_map(|&location| unwinder.resolve(location)).collect();
        Self { unwound, locations, symbols }
    }

    /// The names from `main` on, without those in the C library, which depend on its version.
    pub(super) fn names(&self) -> String {
        let own = self.symbols.iter().filter(|symbol| {
            let is_libc = symbol.module.as_deref().is_some_and(|it| it.starts_with("libc.so"));
            !is_libc && symbol.name != "_start"
        });
        own.map(|symbol| symbol.name.as_str()).collect::<Vec<_>>().join(" > ")
    }

    /// Like [`Self::names`], for a stack that must have reached its root.
    #[track_caller]
    pub(super) fn whole(&self) -> String {
        assert!(self.unwound.reached_root, "{:#?}", self.symbols);
        self.names()
    }

    #[track_caller]
    pub(super) fn symbol(&self, name: &str) -> &Symbol {
        let found = self.symbols.iter().find(|symbol| symbol.name == name);
        found.unwrap_or_else(|| panic!("{name} is not in {:#?}", self.symbols))
    }
}
