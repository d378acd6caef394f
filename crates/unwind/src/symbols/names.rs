//! Turns a linker's name for a function into the name that its author would use.

use std::fmt::{self, Write};
use std::panic::catch_unwind;

use cpp_demangle::{DemangleOptions, ParseOptions};

use super::outline::outline;

/// The length above which a name loses its template arguments, starting with the most deeply
/// nested.
const LONG_NAME_BYTES: usize = 120;
const MAX_NAME_BYTES: usize = 256;
/// The most output that a demangler may write. A short mangled name can stand for an exponentially
/// long one.
const MAX_DEMANGLED_BYTES: usize = 64 << 10;
/// The C++ demangler's recursion limit. Each level of templates uses about five levels of
/// recursion. The time taken to refuse a name doubles with each level, and reaches seconds at twice
/// this limit.
const MAX_PARSING_DEPTH: u32 = 56;
/// What compilers append, after a dot, to the copies and parts that they make of a function.
const CLONE_SUFFIXES: [&str; 10] = [
    "isra",
    "part",
    "cold",
    "constprop",
    "lto_priv",
    "localalias",
    "clone",
    "llvm",
    "specialized",
    "__uniq",
];

pub(crate) fn readable_name(symbol: &str) -> String {
    let symbol = symbol.split('@').next().filter(|name| !name.is_empty()).unwrap_or(symbol);
    let symbol = without_clone_suffixes(symbol.strip_prefix("__GI_").unwrap_or(symbol));
    let name = rust_name(symbol).unwrap_or_else(|| {
        // The rest says which part of the function this is, as in `main._omp_fn.0`.
        let (function, part) = symbol.split_at(symbol.find('.').unwrap_or(symbol.len()));
        // Catch panics, since the demangler overflows on some numbers that no compiler writes.
        let demangled = catch_unwind(|| cpp_name(function)).ok().flatten();
        let name = demangled.or_else(|| outline(function)).or_else(|| fortran_name(function));
        name.map_or_else(|| symbol.to_owned(), |name| name + part)
    });
    shortened(&without_deep_templates(name))
}

/// Cuts a name to the greatest length that is kept.
pub(crate) fn shortened(name: &str) -> String {
    if name.len() <= MAX_NAME_BYTES {
        return name.to_owned();
    }
    format!("{}…", &name[..name.floor_char_boundary(MAX_NAME_BYTES - '…'.len_utf8())])
}

fn without_clone_suffixes(mut symbol: &str) -> &str {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    while let Some((rest, suffix)) = symbol.rsplit_once('.') {
        let is_numbered_region = rest.ends_with("_omp_fn") || rest.contains("omp_outlined");
        let is_clone =
            CLONE_SUFFIXES.contains(&suffix) || (is_number(suffix) && !is_numbered_region);
        if !is_clone || rest.is_empty() {
            break;
        }
        symbol = rest;
    }
    symbol
}

#[derive(Default)]
struct BoundedText(String);

impl Write for BoundedText {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_DEMANGLED_BYTES {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}

fn rust_name(symbol: &str) -> Option<String> {
    let name = rustc_demangle::try_demangle(symbol).ok().filter(|_| symbol.starts_with('_'))?;
    let mut text = BoundedText::default();
    // Ignore an overflow. The part that was written is already longer than any name that is kept.
    let _ = write!(text, "{name:#}");
    Some(text.0)
}

fn cpp_name(symbol: &str) -> Option<String> {
    // Without this check, a C function named `f` would be demangled as the type `float`.
    if !symbol.starts_with("_Z") {
        return None;
    }
    let parsing = ParseOptions::default().recursion_limit(MAX_PARSING_DEPTH);
    let parsed = cpp_demangle::Symbol::new_with_options(symbol, &parsing).ok()?;
    let options = DemangleOptions::new().no_params().no_return_type().recursion_limit(192);
    let mut text = BoundedText::default();
    parsed.structured_demangle(&mut text, &options).ok()?;
    Some(without_parameters(&text.0.replace("[abi:cxx11]", "")))
}

/// Removes the parameter lists that the demangler leaves in a name: those of a lambda, and of the
/// function that holds the lambda.
fn without_parameters(name: &str) -> String {
    let mut result = String::new();
    let mut depth = 0;
    for character in name.chars() {
        let opens_list = || {
            let follows_name = result.ends_with(|c: char| c.is_alphanumeric() || "_>)".contains(c));
            follows_name && !result.ends_with("operator")
        };
        match character {
            '(' if depth > 0 || opens_list() => depth += 1,
            ')' if depth > 0 => depth -= 1,
            _ if depth == 0 => result.push(character),
            _ => {}
        }
    }
    let unqualified =
        result.trim_end_matches(" &&").trim_end_matches(" &").trim_end_matches(" const");
    unqualified.replace(" const::", "::")
}

fn fortran_name(symbol: &str) -> Option<String> {
    if ["MAIN__", "_QQmain"].contains(&symbol) {
        return Some("MAIN".to_owned());
    }
    let gnu = || symbol.strip_prefix("__")?.split_once("_MOD_");
    let intel = || symbol.strip_suffix('_')?.split_once("_mp_");
    let flang = || symbol.strip_prefix("_QM")?.split_once('P');
    let (module, procedure) = gnu().or_else(intel).or_else(flang)?;
    module.starts_with(char::is_lowercase).then(|| format!("{module}::{procedure}"))
}

fn without_deep_templates(name: String) -> String {
    if name.len() <= LONG_NAME_BYTES {
        return name;
    }
    let shorter = [2, 1].into_iter().map(|depth| with_template_depth(&name, depth));
    let fitting = shorter.into_iter().find(|name| name.len() <= LONG_NAME_BYTES);
    // In Rust, the outer brackets of `<T as Trait>::method` hold the name of the type.
    fitting.unwrap_or_else(|| with_template_depth(&name, usize::from(name.starts_with('<'))))
}

/// Replaces what is within more than `kept_depth` pairs of angle brackets by an ellipsis.
fn with_template_depth(name: &str, kept_depth: usize) -> String {
    let mut result = String::new();
    let mut depth = 0;
    for (index, character) in name.char_indices() {
        let before = &name[..index];
        let is_operator =
            || before.strip_suffix(['<', '>']).unwrap_or(before).ends_with("operator");
        if character == '>' && depth > 0 && !is_operator() && !before.ends_with('-') {
            depth -= 1;
        }
        if depth <= kept_depth {
            result.push(character);
        }
        if character == '<' && !is_operator() {
            depth += 1;
            if depth == kept_depth + 1 {
                result.push('…');
            }
        }
    }
    result
}
