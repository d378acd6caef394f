//! Finds the caller of a frame whose rule is missing, or needs a register that is not known.
//!
//! A stack is full of return addresses that earlier calls left in what are now local variables. So
//! a word counts only if the call before it could have led to the frame's function, and if
//! unwinding on from it works.

use std::collections::BTreeSet;

use super::{Frame, FrameCode, LostFramePointer, Step, Walker};
use crate::arch::{self, Reach, Registers};
use crate::cfi::Caller;
use crate::files::span;
use crate::process::Confidence;

/// How far up the stack a caller is searched for. OpenBLAS's kernels have frames of over 32 KiB.
const MAX_SEARCHED_BYTES: u64 = 256 << 10;
/// How far up the stack the caller is looked for in code that a runtime such as the JVM has
/// generated. Guesses cannot be checked there, so the search is only long enough to get through a
/// small stub.
const MAX_SEARCHED_RUNTIME_BYTES: u64 = 32;
/// How far below its return address a function without rules is assumed to save registers.
const MAX_SAVED_BYTES: u64 = 256;
/// The most frames that are unwound to check a guess. A guess that leads through this many is not
/// checked further.
const CHECKED_FRAMES: u32 = 512;
/// The most searches that may be in progress at once. Checking a guess may need a second search,
/// but checking the second search's guesses may not start a third.
const MAX_NESTING: u32 = 2;
/// The limit on the work of searching for one sample. Each word examined costs 1, and each frame
/// that is tried costs [`EFFORT_PER_FRAME`].
const MAX_EFFORT: u32 = 150_000;
const EFFORT_PER_FRAME: u32 = 20;

/// How well the rest of the stack supports a guess.
#[derive(PartialEq, Eq)]
enum Support {
    None,
    /// The stack unwinds from the guess, but the guess is used only if no better one is found. A
    /// rival whose call is not certain, such as a call through a pointer, counts only if its stack
    /// pointer is at most `rivals_until`. Above that, it belongs to an outer frame.
    Weak {
        rivals_until: u64,
    },
    Strong,
}

impl Frame {
    /// Whether the frame has the size that its prologue gave it. This checks a guessed frame
    /// pointer. A rule that uses the frame pointer works with any outer frame's record too, so only
    /// the size shows that the record was this frame's own.
    fn has_usual_size(&self, caller: &Self) -> bool {
        let (Some(site), Some(rule)) = (self.site(), self.rule()) else { return true };
        let size = site.reserved_bytes.saturating_add(rule.pushed_bytes + 16);
        self.lost_fp.is_none()
            || !rule.needs_frame_pointer()
            || caller.registers.sp.wrapping_sub(self.registers.sp) == size
    }
}

impl Walker<'_> {
    pub(super) fn step_without_rule(&mut self, frame: &Frame, nesting: u32) -> Step {
        // Try the frame pointer first, but check the caller that it gives. Code that does not use
        // the frame pointer leaves an outer function's value in it.
        let by_record = frame.registers.fp.and_then(|fp| self.frame_from_record(frame, fp));
        if let Some(caller) = &by_record {
            let needed = if frame.is_interrupted { Reach::Certain } else { Reach::Possible };
            let is_chained = caller.rule().is_none() && caller.follows_call();
            if is_chained || self.call(caller, frame) >= needed {
                return by_record.map_or(Step::Lost, Step::Caller);
            }
        }
        match (self.find_return_address(frame, nesting), by_record) {
            (Step::Lost, Some(caller)) if caller.follows_call() => Step::Caller(caller),
            (step, _) => step,
        }
    }

    /// The caller that a frame record gives: the caller's frame pointer, then the return address.
    fn frame_from_record(&mut self, frame: &Frame, record: u64) -> Option<Frame> {
        let distance = record.checked_sub(frame.registers.sp)?;
        if distance > MAX_SEARCHED_BYTES || !record.is_multiple_of(8) {
            return None;
        }
        let fp = self.stack.word(record)?;
        let ip = arch::without_signature(self.stack.word(record.checked_add(8)?)?);
        let registers = Registers { ip, sp: record.checked_add(16)?, fp: Some(fp), lr: None };
        let mut caller = self.locate(registers, false, Confidence::Guess)?;
        // On aarch64 the record need not be at the top of the frame.
        if let Some(sp) = caller.rule().and_then(|rule| rule.stack_pointer_from(fp))
            && arch::HAS_LINK_REGISTER
        {
            caller.registers.sp = sp.max(registers.sp);
        }
        Some(caller)
    }

    pub(super) fn find_return_address(&mut self, frame: &Frame, nesting: u32) -> Step {
        let Registers { sp, fp, lr, .. } = frame.registers;
        let from_link = lr.and_then(|lr| {
            let registers = Registers { ip: arch::without_signature(lr), sp, fp, lr: None };
            self.locate(registers, false, Confidence::Guess)
        });
        if let Some(mut caller) = from_link
            && self.call(&caller, frame) >= Reach::Possible
        {
            let exact_sp = fp.and_then(|fp| caller.rule()?.stack_pointer_from(fp));
            caller.registers.sp = exact_sp.unwrap_or(sp).max(sp);
            if self.support(&caller, frame, Reach::Certain, nesting) == Support::Strong {
                return Step::Caller(caller);
            }
        }
        let is_runtime = matches!(frame.code, FrameCode::Generated)
            && (!self.perf_map.is_empty()
                || self.space.files().any(|(_, it)| it.name == "libjvm.so"));
        let length = if is_runtime { MAX_SEARCHED_RUNTIME_BYTES } else { MAX_SEARCHED_BYTES };
        // Be strict while checking another search's guess. A wrong guess often leads to a frame
        // that needs a search, and a lenient search would then seem to confirm that guess.
        let needed = if nesting == 0 { Reach::Unlikely } else { Reach::Certain };
        self.search(frame, words(sp, length), needed, nesting, |walker, slot, ip| {
            if arch::HAS_LINK_REGISTER {
                return walker.frame_from_record(frame, slot.checked_sub(8)?);
            }
            let registers = Registers { ip, sp: slot + 8, fp: None, lr: None };
            let mut caller = walker.locate(registers, false, Confidence::Guess)?;
            caller.lost_fp = fp.map(|register| LostFramePointer { register, saved_below: slot });
            if slot == sp {
                caller.registers.fp = fp;
            } else if caller.rule().is_none() {
                // Guess that the frame pointer was saved just below the return address. This is
                // safe because `step_without_rule` checks the value before using it.
                caller.registers.fp = walker.stack.word(slot.checked_sub(8)?);
            }
            Some(caller)
        })
    }

    /// Finds the caller by the frame's rule, trying each place where its frame record may be.
    pub(super) fn find_frame_pointer(&mut self, frame: &Frame, nesting: u32) -> Step {
        let (Some(site), Some(rule)) = (frame.site(), frame.rule()) else { return Step::Lost };
        let guess = |walker: &mut Self, slot: u64, _| {
            let registers = Registers { fp: Some(slot.checked_sub(8)?), ..frame.registers };
            match rule.caller(&registers, &mut |address| walker.stack.word(address)) {
                Caller::Found(found) => walker.caller_frame(frame, found, Confidence::Guess),
                Caller::None | Caller::Unknown => None,
            }
        };
        // The prologue tells where the record is, unless the function has grown its frame since.
        let after_pushes = frame.registers.sp.saturating_add(rule.pushed_bytes + 8);
        if let Some(LostFramePointer { register, saved_below }) = frame.lost_fp {
            let saved = words(saved_below.saturating_sub(MAX_SAVED_BYTES), MAX_SAVED_BYTES);
            let values = saved.filter_map(|slot| self.stack.word(slot)).chain([register]);
            let possible = span(after_pushes, MAX_SEARCHED_BYTES);
            let slots = values.map(|fp| fp.wrapping_add(8)).filter(|it| possible.contains(it));
            let slots = BTreeSet::from_iter(slots).into_iter();
            return self.search(frame, slots, Reach::Unlikely, nesting, guess);
        }
        let expected = after_pushes.saturating_add(site.reserved_bytes);
        let mut above = words(expected, MAX_SEARCHED_BYTES);
        let slots = above.next().into_iter().chain(words(after_pushes, 8)).chain(above);
        self.search(frame, slots, Reach::Unlikely, nesting, guess)
    }

    /// Tries each of `slots` that holds an address of code. `guess` makes a caller out of the slot
    /// and that address.
    fn search(
        &mut self,
        frame: &Frame,
        slots: impl Iterator<Item = u64>,
        needed: Reach,
        nesting: u32,
        mut guess: impl FnMut(&mut Self, u64, u64) -> Option<Frame>,
    ) -> Step {
        if nesting >= MAX_NESTING {
            return Step::Undecided;
        }
        let mut fallback = None;
        let mut last_rival = u64::MAX;
        let mut last_slot = u64::MAX;
        for slot in slots {
            self.effort += 1;
            let word =
                self.stack.word(slot).filter(|_| slot < last_slot && self.effort < MAX_EFFORT);
            let Some(address) = word.map(arch::without_signature) else { break };
            if !self.space.may_be_code(address) {
                continue;
            }
            self.effort += EFFORT_PER_FRAME;
            let Some(caller) = guess(self, slot, address) else { continue };
            let call = match self.call(&caller, frame) {
                // On aarch64, accept any address that follows a call. A blocked leaf function has
                // its caller only in a register that `/proc` omits, so the stack starts one frame
                // further out.
                _ if arch::HAS_LINK_REGISTER && caller.follows_call() => Reach::Possible,
                call if call < needed => continue,
                call => call,
            };
            if call < Reach::Certain && caller.registers.sp > last_rival {
                continue;
            }
            match self.support(&caller, frame, call, nesting) {
                Support::Strong => return Step::Caller(caller),
                // Prefer a later plausible guess to an earlier one. Stale return addresses lie
                // mostly among the function's own variables, below the true caller.
                Support::Weak { rivals_until } if fallback.is_none() || call >= Reach::Possible => {
                    fallback = Some(caller);
                    last_rival = last_rival.min(rivals_until);
                    if call >= Reach::Possible {
                        last_slot = last_rival;
                    }
                }
                Support::Weak { .. } | Support::None => {}
            }
        }
        fallback.map_or(Step::Lost, Step::Caller)
    }

    fn support(&mut self, caller: &Frame, callee: &Frame, call: Reach, nesting: u32) -> Support {
        let function = callee.function().unwrap_or_default();
        let mut support = Support::Strong;
        let mut frame = caller.clone();
        for depth in 0..CHECKED_FRAMES {
            self.effort += EFFORT_PER_FRAME;
            let next = match self.step(&frame, nesting + 1) {
                Step::Caller(next) => next,
                Step::Root | Step::Undecided => break,
                Step::Lost => return Support::None,
            };
            if !next.is_interrupted && self.call(&next, &frame) == Reach::Impossible {
                return Support::None;
            }
            // Doubt the guess if the same function appears further up the stack. The guess may then
            // be a stale word inside that call's frame.
            let is_within = function.contains(&frame.address());
            let is_called = next.direct_call_target().is_some_and(|it| function.contains(&it));
            let is_doubtful = match call {
                Reach::Certain => depth == 0 && is_called && !is_within,
                Reach::Possible => {
                    is_within || is_called || (depth == 0 && !frame.has_usual_size(&next))
                }
                Reach::Unlikely | Reach::Impossible => true,
            };
            if is_doubtful && support == Support::Strong {
                support = Support::Weak { rivals_until: next.registers.sp };
            }
            frame = next;
        }
        support
    }
}

/// The addresses of the words in `length` bytes from `start`.
fn words(start: u64, length: u64) -> impl Iterator<Item = u64> {
    (start..start.saturating_add(length).min(u64::MAX - 16)).step_by(8)
}
