//! Names the place in a program that some stacks have in common: the innermost function that the
//! user can change, and what it called.

use anthill_protocol::job::stacks::{CodeKind, Frame, FrameKind};
use serde::{Deserialize, Serialize};

use super::{largest, sum_by_key, sum_where};
use crate::profile::{StackProfile, is_program};
use crate::tables::EMPTY_STACK;

/// The most stacks that are examined to find what a place calls. Those with the most time are
/// chosen.
const MAX_EXAMINED_STACKS: usize = 256;
/// The folders of system headers, standard libraries and Rust dependencies. Their code is compiled
/// into a program, but is not the user's to change.
const SYSTEM_SOURCES: [&str; 4] = ["/usr/include/", "/usr/lib/", "/rustc/", "/.cargo/registry/"];
const SYSTEM_NAMESPACES: [&str; 4] = ["std::", "core::", "alloc::", "__gnu_cxx::"];
/// The endings of the functions through which Python enters an extension module.
const PYTHON_CALL_SUFFIXES: [&str; 2] = ["_vectorcall", "_fastcall"];

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Place {
    pub function: String,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The function that `function` was calling for most of the time.
    pub callee: Option<String>,
    /// The library function that was innermost for most of the time, if that is not the callee.
    pub leaf: Option<String>,
    /// All of the above, as a phrase.
    pub text: String,
}

/// The place with the most time among some stacks.
pub(super) struct Hotspot {
    pub place: Place,
    pub seconds: f64,
    /// Whether most of the time was in the user's own code, as opposed to a library's or that of a
    /// program without symbols.
    pub is_own: bool,
}

pub(super) fn is_function(frame: &Frame) -> bool {
    !matches!(frame.kind, FrameKind::Command | FrameKind::Note)
}

fn has_symbol(frame: &Frame) -> bool {
    !frame.name.contains("+0x") && !frame.name.starts_with('[')
}

fn is_users(frame: &Frame) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    is_program(frame)
        && !SYSTEM_SOURCES.iter().any(|folder| file.contains(folder))
        && !SYSTEM_NAMESPACES.iter().any(|namespace| frame.name.starts_with(namespace))
}

/// Whether a user would know the function from their source code or a library's manual.
fn is_worth_naming(frame: &Frame) -> bool {
    let is_internal = frame.code == CodeKind::Runtime && frame.name.starts_with('_');
    let is_glue = PYTHON_CALL_SUFFIXES.iter().any(|suffix| frame.name.ends_with(suffix));
    is_function(frame) && has_symbol(frame) && !is_internal && !is_glue
}

/// Lookup tables for naming places. Most are indexed by stack, and give a prefix of that stack: its
/// frames from the outermost to a certain one. See [`StackProfile::innermost`].
pub(super) struct Places<'a> {
    pub profile: &'a StackProfile,
    functions: Vec<u32>,
    /// For each stack, the prefix that ends in the innermost of the user's own functions.
    pub users: Vec<u32>,
    /// For each stack, the prefix that ends in the innermost function outside the language's
    /// runtime.
    pub working: Vec<u32>,
    /// For each stack, the prefix that ends in the innermost frame that is a function.
    named: Vec<u32>,
    /// For each stack, the prefix that ends in Python's import function, or the empty stack if no
    /// module is being imported.
    pub importing: Vec<u32>,
}

impl<'a> Places<'a> {
    pub(super) fn new(profile: &'a StackProfile) -> Self {
        Self {
            profile,
            functions: profile.function_ids(),
            users: profile.innermost(is_users),
            working: profile.innermost(|it| is_function(it) && it.code != CodeKind::Runtime),
            named: profile.innermost(is_function),
            importing: profile.innermost(|frame| frame.name == "_find_and_load"),
        }
    }

    /// Returns a stack's anchor: the prefix that ends in the function to blame, which is the user's
    /// own if possible. The anchor is the empty stack if no function is known.
    pub(super) fn anchor(&self, stack: u32) -> u32 {
        let choices = [&self.users, &self.working, &self.named].map(|it| it[stack as usize]);
        choices.into_iter().find(|&part| part != EMPTY_STACK).unwrap_or(EMPTY_STACK)
    }

    /// A number for a stack's innermost function, which is the same at each of its lines.
    pub(super) fn function(&self, stack: u32) -> u32 {
        self.functions[self.profile.stacks[stack as usize].frame as usize]
    }

    /// The frames that the anchor called, from the innermost out.
    fn called(&self, stack: u32) -> impl Iterator<Item = &'a Frame> {
        let anchor = self.anchor(stack);
        let profile = self.profile;
        let below = profile.ancestors(stack).take_while(move |&part| part != anchor);
        below.map(move |part| profile.leaf(part))
    }

    pub(super) fn place(&self, stacks: &[(u32, f64)]) -> Option<Place> {
        Some(self.hotspot(stacks)?.place)
    }

    /// Finds the place with the most time in `stacks`. To find where two sets of stacks differ,
    /// give one set negative times.
    pub(super) fn hotspot(&self, stacks: &[(u32, f64)]) -> Option<Hotspot> {
        let known = || stacks.iter().copied().filter(|it| self.anchor(it.0) != EMPTY_STACK);
        let function_of = |stack| self.function(self.anchor(stack));
        let (function, seconds) = largest(sum_by_key(known().map(|(it, t)| (function_of(it), t))))?;
        let inside = sum_by_key(known().filter(|it| function_of(it.0) == function));
        let mut inside = Vec::from_iter(inside.into_iter().filter(|it| it.1 > 0.0));

        let frame_of = |stack| self.profile.stacks[self.anchor(stack) as usize].frame;
        let (line, _) = largest(sum_by_key(inside.iter().map(|&(it, t)| (frame_of(it), t))))?;
        let frame = &*self.profile.frames[line as usize];
        inside.retain(|it| frame_of(it.0) == line);
        inside.sort_by(|a, b| b.1.total_cmp(&a.1));
        inside.truncate(MAX_EXAMINED_STACKS);
        let half = 0.5 * sum_where(&inside, |_| true);

        let named = |stack| self.called(stack).filter(|it| is_worth_naming(it));
        let usual = |frame_of: &dyn Fn(u32) -> Option<&'a Frame>| {
            let names = inside.iter().filter_map(|&(it, t)| Some((&frame_of(it)?.name, t)));
            largest(sum_by_key(names)).filter(|it| it.1 >= half).map(|(name, _)| name.clone())
        };
        let callee = usual(&|stack| named(stack).last());
        let leaf = usual(&|stack| named(stack).find(|it| it.code != CodeKind::Runtime));
        let leaf = leaf.filter(|leaf| Some(leaf) != callee.as_ref());
        let is_own_work = |called: &Frame| match called.code {
            CodeKind::Runtime | CodeKind::Program => true,
            CodeKind::Maths => frame.kind != FrameKind::Python,
            CodeKind::Library | CodeKind::Mpi => !is_function(called),
        };
        let own = sum_where(&inside, |stack| self.called(stack as u32).all(is_own_work));
        let is_own = own > half && is_users(frame) && has_symbol(frame);
        Some(Hotspot { place: Place::new(frame, callee, leaf), seconds, is_own })
    }
}

impl Place {
    fn new(frame: &Frame, callee: Option<String>, leaf: Option<String>) -> Self {
        let module = frame.module.as_ref().filter(|_| !has_symbol(frame));
        let mut text = module.unwrap_or(&frame.name).clone();
        if let Some(file) = frame.file.as_ref().and_then(|file| file.rsplit('/').next()) {
            let line = frame.line.map(|line| format!(":{line}")).unwrap_or_default();
            text.push_str(&format!(" ({file}{line})"));
        }
        match (&callee, &leaf) {
            (Some(callee), Some(leaf)) => {
                text.push_str(&format!(", calling {callee} and through it {leaf}"));
            }
            (Some(only), None) | (None, Some(only)) => text.push_str(&format!(", calling {only}")),
            (None, None) => {}
        }
        let Frame { name, file, line, .. } = frame.clone();
        Self { function: name, file, line, callee, leaf, text }
    }
}
