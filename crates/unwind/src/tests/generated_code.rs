//! Code that is compiled at run time, and named by a perf map.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::program::{Running, Workshop, eventually};
use crate::{SymbolKind, Unwinder};

/// Removes a process's perf map when the test ends.
struct MapFile(PathBuf);

impl MapFile {
    fn of(program: &Running) -> Self {
        Self(format!("/tmp/perf-{}.map", program.pid).into())
    }
}

impl Drop for MapFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// Blocks in a function that is called by a copy of `template` at address 0x10000000.
fn start_generator(workshop: &Workshop) -> Running {
    let source = "KEEP void blocks(void) { WAIT(); }
        KEEP void template(void (*function)(void)) { function(); }
        int main(void) {
            int all = PROT_READ | PROT_WRITE | PROT_EXEC;
            char *code = mmap((void *)0x10000000, 4096, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            memcpy(code, template, 64);
            __builtin___clear_cache(code, code + 64);
            ((void (*)(void (*)(void)))code)(blocks);
        }";
    workshop.cc("app", "-O0", source).start("app")
}

#[test]
fn generated_code_has_the_last_name_that_its_perf_map_gave() {
    let workshop = Workshop::new();
    let program = start_generator(&workshop);
    let map = MapFile::of(&program);
    let mut unwinder = Unwinder::default();
    let mut target = program.attach(&mut unwinder);
    let mut await_name = |name: &str| {
        let stack = eventually(|| {
            let stack = program.stack_with(&mut unwinder, &mut target);
            (stack.whole() == format!("main > {name} > blocks")).then_some(stack)
        });
        assert_eq!(stack.symbol(name).kind, SymbolKind::Jit);
    };
    await_name("[generated code]");
    let mut file = File::create(&map.0).unwrap();
    file.write_all(b"nonsense\n10000000 40 first\n10000004 40 sec").unwrap();
    await_name("first");
    file.write_all(b"ond\n").unwrap();
    await_name("second");
    file.write_all(b"fffffff 6 overlaps\n").unwrap();
    await_name("[generated code]");
    let java =
        "0x0000000010000000 0x0000000000000040 long demo.Solver.step(int, java.lang.String)\n";
    fs::write(&map.0, java).unwrap();
    await_name("demo.Solver.step");
}

#[test]
fn a_perf_map_that_is_a_link_or_older_than_its_process_is_ignored() {
    let workshop = Workshop::new();
    let program = start_generator(&workshop);
    let map = MapFile::of(&program);
    let is_used = || program.stack().whole().contains("named");
    fs::write(&map.0, "10000000 40 named\n").unwrap();
    assert!(is_used());
    fs::copy(&map.0, workshop.path("map")).unwrap();
    File::open(&map.0).unwrap().set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();
    assert!(!is_used());
    fs::remove_file(&map.0).unwrap();
    std::os::unix::fs::symlink(workshop.path("map"), &map.0).unwrap();
    assert!(!is_used());
}

#[test]
#[ignore = "needs root"]
fn another_users_perf_map_is_ignored() {
    let workshop = Workshop::new();
    let program = start_generator(&workshop);
    let map = MapFile::of(&program);
    fs::write(&map.0, "10000000 40 named\n").unwrap();
    std::os::unix::fs::chown(&map.0, Some(65534), None).unwrap();
    assert_eq!(program.stack().whole(), "main > [generated code] > blocks");
}

#[test]
#[ignore = "needs root and Node"]
fn javascript_functions_are_named_inside_a_container() {
    let workshop = Workshop::new();
    let source = "const fs = require('fs');
        function inner() { fs.writeSync(1, '\\n'); fs.readSync(0, Buffer.alloc(1)); }
        function outer() { inner(); }
        outer();";
    let script = "mount -t tmpfs tmpfs /tmp && cd /tmp &&
        exec node --perf-basic-prof --interpreted-frames-native-stack -e \"$0\"";
    let mut command = workshop.command("unshare --mount --pid --kill-child sh -c");
    let mut program = Running::start(command.args([script, source]));
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", program.pid));
    program.pid = children.unwrap().trim().parse().unwrap();
    let names = program.stack().whole();
    assert!(names.contains(" > outer [eval]:3:23 > inner [eval]:2:23 > "), "{names}");
}
