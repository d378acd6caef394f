//! Merges a thread's Python frames into its native stack.
//!
//! Each native frame of the evaluation function runs a group of Python frames, and is replaced by
//! them. The interpreter's other frames are dropped, so their time is that of a Python line.

use super::frames::Frame;
use crate::location::PythonLine;

/// What a native frame is to the interpreter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Role {
    Evaluation,
    /// Unnamed code whose frame is the same size as the evaluation function's, and which may
    /// therefore be part of that function. The compiler moves the function's rare paths elsewhere,
    /// and a stripped file does not say where.
    PossibleEvaluation,
    Interpreter,
    /// An extension, a library, or the program that embeds the interpreter.
    Other,
}

/// A frame of the merged stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Merged {
    /// The frame with this index in the native stack.
    Native(usize),
    Python(PythonLine),
}

/// Merges the stacks, which both run from the innermost frame out, as `out` will. Returns false if
/// they disagree in a way that matters, because the thread moved on between the two readings. `out`
/// then has the whole Python stack, with only the native frames that are inside or outside it all.
pub(super) fn interleave(
    roles: &[Role],
    python: &[Frame],
    are_whole: (bool, bool),
    out: &mut Vec<Merged>,
) -> bool {
    let (is_native_whole, is_python_whole) = are_whole;
    let groups = || python.split_inclusive(|frame| frame.is_entry);
    let group_count = groups().count();
    let count = |wanted: Role| roles.iter().filter(|role| **role == wanted).count();
    let certain = count(Role::Evaluation);
    let uses_possible = certain + count(Role::PossibleEvaluation) <= group_count;
    let is_evaluation = |role: &Role| {
        *role == Role::Evaluation || (uses_possible && *role == Role::PossibleEvaluation)
    };
    let evaluations = roles.iter().filter(|role| is_evaluation(role)).count();
    let do_agree = (evaluations >= group_count || !is_native_whole)
        && (evaluations <= group_count || !is_python_whole);

    out.clear();
    let mut groups = groups();
    let mut evaluations_left = evaluations;
    let mut has_guessed = false;
    for (index, role) in roles.iter().enumerate() {
        if is_evaluation(role) {
            evaluations_left -= 1;
            let taken = if do_agree { 1 } else { usize::MAX };
            out.extend(
                groups.by_ref().take(taken).flatten().map(|frame| Merged::Python(frame.line)),
            );
            if !is_python_whole && groups.clone().next().is_none() {
                break;
            }
        } else if *role == Role::Other {
            let is_outside = evaluations > 0 && evaluations_left == 0;
            let is_inside = evaluations_left == evaluations;
            has_guessed |= !do_agree && !is_outside;
            if do_agree || is_inside || is_outside {
                out.push(Merged::Native(index));
            }
        }
    }
    out.extend(groups.flatten().map(|frame| Merged::Python(frame.line)));
    !has_guessed
}
