//! Source lines and inlined functions, wherever the debug information is kept.

use std::fs;

use super::program::{Sample, Workshop};
use crate::SymbolKind;

const INLINING: &str = "#define INLINE static inline __attribute__((always_inline))
    INLINE void innermost(void) {
        WAIT();
    }
    INLINE void middle(void) {
        innermost();
    }
    KEEP static void outer(void) {
        middle();
    }
    int main(void) {
        outer();
        return 0;
    }";
const LINES: &str = "main:12 outer:9 middle:6 innermost:3";

fn lines(stack: &Sample) -> String {
    let own =
        stack.symbols.iter().filter(|it| it.file.as_ref().is_some_and(|it| it.ends_with("/app.c")));
    own.map(|it| format!("{}:{}", it.name, it.line.unwrap())).collect::<Vec<_>>().join(" ")
}

#[test]
fn each_frame_has_the_line_of_its_call_in_every_form_of_debug_information() {
    for flags in ["-O0 -g", "-O2 -gdwarf-4", "-O2 -gdwarf-5", "-O2 -g -gz", "-O2 -g -flto"] {
        let workshop = Workshop::new();
        let stack = workshop.cc("app", flags, INLINING).start("app").stack();
        assert_eq!(lines(&stack), LINES, "{flags}");
        assert_eq!(stack.symbol("middle").kind, SymbolKind::Inlined { is_executable: true });
        assert_eq!(stack.symbol("outer").file.as_deref(), workshop.path("app.c").to_str());
        assert_eq!(stack.symbol("read").line, None);
    }
}

#[test]
fn units_are_found_without_their_index() {
    let workshop = Workshop::new();
    workshop.cc("app", "-O2 -g", INLINING).run("objcopy -R .debug_aranges app");
    assert_eq!(lines(&workshop.start("app").stack()), LINES);
}

#[test]
fn a_separate_debug_file_is_used_only_if_it_belongs_to_the_program() {
    for build_id in ["sha1", "none"] {
        let workshop = Workshop::new();
        let flags = format!("-O2 -g -Wl,--build-id={build_id}");
        workshop.cc("app", &flags, INLINING).run("objcopy --only-keep-debug app app.debug");
        workshop.run("objcopy --strip-all --add-gnu-debuglink=app.debug app");
        let program = workshop.start("app");
        assert_eq!(lines(&program.stack()), LINES);

        let other = INLINING.replace("outer", "other");
        workshop.cc("other", &flags, &other).run("objcopy --only-keep-debug other app.debug");
        assert!(program.stack().whole().split(" > ").all(|name| name.starts_with("app+0x")));

        // Opening a FIFO would block.
        fs::remove_file(workshop.path("app.debug")).unwrap();
        nix::unistd::mkfifo(&workshop.path("app.debug"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(lines(&program.stack()), "");
    }
}

#[test]
fn compressed_debug_information_is_read_up_to_32_mib() {
    let workshop = Workshop::new();
    let lines_with = |mib: u32| {
        let padding = format!(
            r#"__asm__(".pushsection .debug_str_offsets; .zero {mib} << 20; .popsection");"#
        );
        let flags = "-O2 -g -Wl,--compress-debug-sections=zlib";
        lines(&workshop.cc("app", flags, &(INLINING.to_owned() + &padding)).start("app").stack())
    };
    assert_eq!([31, 32].map(lines_with), [LINES, ""]);
}

#[test]
fn calls_are_shown_up_to_32_levels_of_inlining() {
    let mut source = "#define INLINE static inline __attribute__((always_inline))
        INLINE void level33(void) { WAIT(); }"
        .to_owned();
    for level in (1..33).rev() {
        source += &format!("\nINLINE void level{level}(void) {{ level{}(); }}", level + 1);
    }
    source += "int main(void) { level1(); return 0; }";
    let names = Workshop::new().cc("app", "-O1 -g", &source).start("app").stack().whole();
    assert!(names.ends_with("level31 > level32"), "{names}");
}
