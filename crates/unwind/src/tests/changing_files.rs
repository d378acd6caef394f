//! Programs and libraries that are loaded, replaced or deleted while the job runs.

use std::fs;

use super::NESTED;
use super::program::{Running, Workshop, eventually};
use crate::Unwinder;
use crate::modules::MAX_OPEN_MODULES;

/// Loads `libplugin.so`, blocks in its `entry`, and unloads it, over and over.
const HOST: &str = "int main(void) {
    WAIT();
    for (;;) {
        void *library = dlopen(\"./libplugin.so\", RTLD_NOW);
        ((void (*)(void))dlsym(library, \"entry\"))();
        dlclose(library);
    } }";

fn build_plugin(workshop: &Workshop, name: &str, flags: &str) {
    let source = "KEEP void NAME(void) { WAIT(); }
        KEEP static void hidden(void) { NAME(); NO_TAIL_CALL; }
        void entry(void) { hidden(); NO_TAIL_CALL; }";
    workshop.cc("new", &format!("-O2 -shared -fPIC -DNAME={name} {flags}"), source);
    fs::rename(workshop.path("new"), workshop.path("libplugin.so")).unwrap();
}

/// Returns before the host has loaded its library.
fn start_host(workshop: &Workshop) -> Running {
    workshop.cc("host", "-O2 -ldl", HOST).start("host")
}

#[test]
fn a_rebuilt_or_deleted_program_keeps_its_own_names() {
    let workshop = Workshop::new();
    let old = workshop.cc("app", "-O2", NESTED).start("app");
    fs::remove_file(workshop.path("app")).unwrap();
    let new = workshop.cc("app", "-O2", &NESTED.replace("inner", "other")).start("app");
    let mut unwinder = Unwinder::default();
    let names = [&new, &old].map(|program| {
        let mut target = program.attach(&mut unwinder);
        program.stack_with(&mut unwinder, &mut target).whole()
    });
    assert_eq!(names, ["main > outer > other", "main > outer > inner"]);
}

#[test]
fn a_library_that_was_replaced_before_its_first_sample_is_read_from_memory() {
    for flags in ["-Wl,--hash-style=gnu", "-Wl,--hash-style=sysv,--build-id=none"] {
        let workshop = Workshop::new();
        build_plugin(&workshop, "first", flags);
        let mut host = start_host(&workshop);
        host.resume();
        let mut unwinder = Unwinder::default();
        let mut target = host.attach(&mut unwinder);
        build_plugin(&workshop, "other", flags);
        for stack in [host.stack_with(&mut unwinder, &mut target), host.stack()] {
            let names = stack.whole();
            assert!(names.starts_with("main > entry > libplugin.so+0x"), "{names}");
            assert!(names.ends_with(" > first"), "{names}");
        }
    }
}

#[test]
fn a_library_that_is_loaded_late_or_in_the_place_of_another_gets_its_own_names() {
    for flags in ["", "-Wl,--build-id=none"] {
        let workshop = Workshop::new();
        build_plugin(&workshop, "first", flags);
        let mut host = start_host(&workshop);
        let mut unwinder = Unwinder::default();
        let mut target = host.attach(&mut unwinder);
        host.resume();
        let mut names = |host: &Running| host.stack_with(&mut unwinder, &mut target).whole();
        assert_eq!(names(&host), "main > entry > hidden > first");

        build_plugin(&workshop, "other", flags);
        assert_eq!(names(&host), "main > entry > hidden > first");
        host.resume();
        eventually(|| (names(&host) == "main > entry > hidden > other").then_some(()));
    }
}

#[test]
fn a_file_that_is_overwritten_in_place_does_not_name_earlier_samples() {
    let workshop = Workshop::new();
    let mut program = workshop.cc("app", "-O2 -g", NESTED).start("app");
    let mut unwinder = Unwinder::default();
    let mut target = program.attach(&mut unwinder);
    let locations = program.stack_with(&mut unwinder, &mut target).locations;
    program.end();
    workshop.cc("other", "-O2 -g", &NESTED.replace("inner", "other"));
    for contents in [fs::read(workshop.path("other")).unwrap(), Vec::new()] {
        fs::write(workshop.path("app"), contents).unwrap();
        let symbols = locations.iter().flat_map(|&location| unwinder.resolve(location));
        let own: Vec<_> = symbols.filter(|it| it.module.as_deref() == Some("app")).collect();
        assert!(own.len() == 4 && own.iter().all(|it| it.name.starts_with("app+0x")), "{own:#?}");
    }
}

#[test]
fn only_128_modules_stay_open_and_the_others_are_opened_again() {
    let workshop = Workshop::new();
    let first = workshop.cc("app", "-O2", NESTED).start("app");
    let mut unwinder = Unwinder::default();
    let mut target = first.attach(&mut unwinder);
    let open_files = || {
        let links =
            fs::read_dir("/proc/self/fd").unwrap().flatten().map(|it| fs::read_link(it.path()));
        links.flatten().filter(|path| path.starts_with(workshop.path(""))).count()
    };
    for count in 2..=MAX_OPEN_MODULES + 2 {
        let name = format!("app{count}");
        fs::hard_link(workshop.path("app"), workshop.path(&name)).unwrap();
        workshop.start(&name).attach(&mut unwinder);
        assert_eq!(open_files(), count.min(MAX_OPEN_MODULES));
    }
    fs::remove_file(workshop.path("app")).unwrap();
    assert_eq!(first.stack_with(&mut unwinder, &mut target).whole(), "main > outer > inner");
}

#[test]
#[ignore = "needs root"]
fn files_are_found_in_the_processs_own_mount_namespace() {
    let workshop = Workshop::new();
    start_host(&workshop);
    build_plugin(&workshop, "first", "-g");
    workshop.run("mkdir image empty mounted");
    workshop.run("objcopy --only-keep-debug libplugin.so image/plugin.debug");
    workshop
        .run("objcopy -S --add-gnu-debuglink=image/plugin.debug libplugin.so image/libplugin.so");
    // We see another library at the same path.
    build_plugin(&workshop, "other", "-g");
    workshop.run("mv libplugin.so mounted");
    let script =
        "mount -t overlay overlay -o lowerdir=image:empty mounted && cd mounted && exec ../host";
    let mut host = Running::start(workshop.command("unshare --mount sh -c").arg(script));
    host.resume();
    let stack = host.stack();
    assert_eq!(stack.whole(), "main > entry > hidden > first");
    assert_eq!(stack.symbol("hidden").line, Some(2));
}
