//! Walks up a stack, from each frame to its caller.
//!
//! Nearly every frame has a rule that gives its caller. For the others, and when a rule needs a
//! register that is not known, `search` looks for the caller on the stack.

mod calls;
mod search;
mod stack;

use std::sync::Arc;
use std::time::Instant;

pub(crate) use calls::CallCache;
pub(crate) use stack::Stack;

use crate::arch::{self, Registers};
use crate::cfi::{Caller, Rule};
use crate::location::{Location, LocationKind, ModuleId};
use crate::modules::{Modules, Process, Site};
use crate::process::{AddressSpace, Code, Confidence, JitNames, PerfMap};

/// The most frames that are walked in one stack. A deeper stack is reported as not having reached
/// its root.
pub(crate) const MAX_WALKED_FRAMES: usize = 8192;

/// A frame that the walk has found.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NativeFrame {
    pub(crate) location: Location,
    /// The address in the process. For a caller, it lies within the call.
    pub(crate) address: u64,
    /// The frame's own variables lie from here up to the next frame's `sp`.
    pub(crate) sp: u64,
}

#[derive(Clone)]
enum FrameCode {
    Module {
        id: ModuleId,
        bias: u64,
        site: Arc<Site>,
    },
    /// The code of a module whose file could not be read.
    Unreadable {
        id: ModuleId,
        bias: u64,
    },
    Generated,
}

#[derive(Clone)]
struct Frame {
    registers: Registers,
    /// Whether `ip` is where the thread was stopped, and not a return address.
    is_interrupted: bool,
    code: FrameCode,
    lost_fp: Option<LostFramePointer>,
}

/// A function without rules may have changed the frame pointer. Its caller's value is then either
/// still in the register, or among the words that the function saved below its return address.
#[derive(Clone, Copy)]
struct LostFramePointer {
    register: u64,
    saved_below: u64,
}

impl Frame {
    /// The address by which the frame is looked up. For a caller, this is the byte before the
    /// return address, which itself may belong to the next function or line.
    fn address(&self) -> u64 {
        self.registers.ip.wrapping_sub((!self.is_interrupted).into())
    }

    fn site(&self) -> Option<&Site> {
        match &self.code {
            FrameCode::Module { site, .. } => Some(site),
            FrameCode::Unreadable { .. } | FrameCode::Generated => None,
        }
    }

    fn rule(&self) -> Option<&Rule> {
        self.site()?.rule.as_ref()
    }

    fn is_signal_return(&self) -> bool {
        self.rule().is_some_and(|rule| rule.is_signal_return)
    }
}

enum Step {
    Caller(Frame),
    Root,
    /// Only a search could find the caller, and searches are already nested as deeply as is
    /// allowed.
    Undecided,
    Lost,
}

pub(crate) struct Walk {
    pub(crate) reached_root: bool,
    pub(crate) is_after_syscall: bool,
}

pub(crate) struct Walker<'a> {
    pub(crate) process: Process<'a>,
    pub(crate) space: &'a mut AddressSpace,
    pub(crate) perf_map: &'a mut PerfMap,
    pub(crate) modules: &'a mut Modules,
    pub(crate) jit_names: &'a mut JitNames,
    pub(crate) calls: &'a mut CallCache,
    pub(crate) stack: Stack<'a>,
    pub(crate) now: Instant,
    /// The work that searches have done for this sample.
    pub(crate) effort: u32,
}

impl Walker<'_> {
    /// Fills `frames`, from the innermost out.
    pub(crate) fn walk(&mut self, registers: Registers, frames: &mut Vec<NativeFrame>) -> Walk {
        frames.clear();
        let Some(mut frame) = self.locate(registers, true, Confidence::Executing) else {
            let location = Location(LocationKind::Unknown);
            frames.push(NativeFrame { location, address: registers.ip, sp: registers.sp });
            return Walk { reached_root: false, is_after_syscall: false };
        };
        let is_after_syscall =
            frame.site().is_some_and(|site| arch::ends_with_syscall(&site.code[..7]));
        let reached_root = loop {
            let location = Location(self.place(&frame));
            frames.push(NativeFrame { location, address: frame.address(), sp: frame.registers.sp });
            match self.step(&frame, 0) {
                Step::Caller(caller) if frames.len() < MAX_WALKED_FRAMES => frame = caller,
                Step::Root => break true,
                _ => break false,
            }
        };
        Walk { reached_root, is_after_syscall }
    }

    fn place(&mut self, frame: &Frame) -> LocationKind {
        match frame.code {
            _ if frame.is_signal_return() => LocationKind::Signal,
            FrameCode::Module { id, bias, .. } | FrameCode::Unreadable { id, bias } => {
                LocationKind::Native { module: id, address: frame.address().wrapping_sub(bias) }
            }
            FrameCode::Generated => {
                self.perf_map.poll(self.process.pid, self.space, self.jit_names, self.now);
                LocationKind::Jit(self.perf_map.name_at(frame.address()))
            }
        }
    }

    /// Returns `None` if there is no code at `registers.ip`.
    fn locate(
        &mut self,
        registers: Registers,
        is_interrupted: bool,
        confidence: Confidence,
    ) -> Option<Frame> {
        let address = registers.ip.checked_sub((!is_interrupted).into())?;
        let mut code = self.code_at(address, confidence)?;
        if let FrameCode::Unreadable { id, .. } = code
            && self.modules.get(id).elf.is_some()
        {
            self.space.forget_module(address);
            code = self.code_at(address, confidence)?;
        }
        Some(Frame { registers, is_interrupted, code, lost_fp: None })
    }

    fn code_at(&mut self, address: u64, confidence: Confidence) -> Option<FrameCode> {
        let code = self.space.code_at(address, confidence, self.process, self.modules, self.now)?;
        let Code::Module { id, bias } = code else { return Some(FrameCode::Generated) };
        Some(match self.modules.site(id, self.process, bias, address.wrapping_sub(bias)) {
            Some(site) => FrameCode::Module { id, bias, site },
            None => FrameCode::Unreadable { id, bias },
        })
    }

    /// Finds the caller of `frame`. `nesting` is the number of searches in progress, each of which
    /// is unwinding further in order to check a guess.
    fn step(&mut self, frame: &Frame, nesting: u32) -> Step {
        let Some(rule) = frame.rule() else {
            return match frame.code {
                FrameCode::Unreadable { .. } => Step::Lost,
                _ if self.is_entry_point(frame) => Step::Root,
                _ => self.step_without_rule(frame, nesting),
            };
        };
        let confidence = if nesting == 0 { Confidence::ReturnAddress } else { Confidence::Guess };
        match rule.caller(&frame.registers, &mut |address| self.stack.word(address)) {
            Caller::None => Step::Root,
            Caller::Found(registers) => match self.caller_frame(frame, registers, confidence) {
                Some(caller) => Step::Caller(caller),
                // The rule gave a bad caller. In an interrupted frame, search instead, since
                // assembly may have rules that ignore what it pushes. In any other frame, the stack
                // has changed since the sample, and a search would invent a caller.
                None if frame.is_interrupted => self.find_return_address(frame, nesting),
                None => Step::Lost,
            },
            Caller::Unknown if frame.registers.fp.is_none() && rule.needs_frame_pointer() => {
                self.find_frame_pointer(frame, nesting)
            }
            Caller::Unknown => self.find_return_address(frame, nesting),
        }
    }

    /// Checks the registers that `frame`'s rule gave.
    fn caller_frame(
        &mut self,
        frame: &Frame,
        registers: Registers,
        confidence: Confidence,
    ) -> Option<Frame> {
        let is_signal_return = frame.is_signal_return();
        // A signal handler may have a stack of its own, and an aarch64 leaf may use none.
        let has_advanced = registers.sp > frame.registers.sp
            || is_signal_return
            || (frame.is_interrupted && registers.sp == frame.registers.sp);
        let caller =
            has_advanced.then(|| self.locate(registers, is_signal_return, confidence))??;
        Some(Frame { lost_fp: frame.lost_fp.filter(|_| registers.fp.is_none()), ..caller })
    }

    /// Whether the frame is in the code at which a process starts. Such code may have no unwinding
    /// rules, as in the dynamic loader and in some programs.
    fn is_entry_point(&self, frame: &Frame) -> bool {
        let FrameCode::Module { id, bias, .. } = frame.code else { return false };
        let module = self.modules.get(id);
        let entry = module.elf.as_ref().map_or(0, |elf| elf.layout.entry);
        let length = if module.is_loader() { 128 } else { 48 };
        (module.is_executable || module.is_loader())
            && frame.address().wrapping_sub(bias).wrapping_sub(entry) < length
    }
}
