//! Tests that unwind real programs.

mod changing_files;
mod damaged_files;
mod generated_code;
mod languages;
mod program;
mod source_lines;
mod stacks;
#[cfg(target_arch = "x86_64")]
mod stepping;

/// Blocks in `main > outer > inner`.
const NESTED: &str = "KEEP static void inner(void) { WAIT(); }
    KEEP void outer(void) { inner(); NO_TAIL_CALL; }
    int main(void) { outer(); return 0; }";
