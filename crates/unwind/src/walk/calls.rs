//! Checks whether the instruction before a return address could have called a function.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Frame, FrameCode, Walker};
use crate::arch::{self, CallBytes, Jump};
use crate::files::ReadAt;
use crate::location::ModuleId;
use crate::process::Confidence;

const MAX_CACHED_CALLS: usize = 4096;
/// This much of a function is searched for a tail call.
const MAX_SEARCHED_CODE_BYTES: u64 = 16 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Call {
    /// There is no call, or it is a call of another function.
    Impossible,
    /// The call is through a pointer.
    Possible,
    /// The call names the function, or another that jumps to it.
    Certain,
}

/// The answers so far, by the caller's return address and the start of the called function.
#[derive(Default)]
pub(crate) struct CallCache(FxHashMap<[(ModuleId, u64); 2], Call>);

impl Frame {
    /// The addresses of the frame's function in the process.
    pub(super) fn function(&self) -> Option<Range<u64>> {
        let FrameCode::Module { bias, site, .. } = &self.code else { return None };
        let end = site.function.end.min(site.function.start.saturating_add(1 << 32));
        Some(site.function.start.wrapping_add(*bias)..end.wrapping_add(*bias))
    }

    pub(super) fn follows_call(&self) -> bool {
        self.site().is_none_or(|site| is_call(&site.code))
    }
}

fn is_call(code: &CallBytes) -> bool {
    arch::direct_call_target(code, 0).is_some() || arch::is_indirect_call(code)
}

impl Walker<'_> {
    pub(super) fn call(&mut self, caller: &Frame, callee: &Frame) -> Call {
        let FrameCode::Module { id, bias, site } = &caller.code else { return Call::Possible };
        if caller.is_signal_return() || arch::is_indirect_call(&site.code) {
            return Call::Possible;
        }
        let Some(target) = arch::direct_call_target(&site.code, caller.registers.ip) else {
            return Call::Impossible;
        };
        let (FrameCode::Module { id: callee_id, site: callee_site, .. }, Some(function)) =
            (&callee.code, callee.function())
        else {
            return Call::Impossible;
        };
        let key = [
            (*id, caller.registers.ip.wrapping_sub(*bias)),
            (*callee_id, callee_site.function.start),
        ];
        if let Some(&call) = self.calls.0.get(&key) {
            return call;
        }
        let Some(call) = self.leads_to(target, &function, 2) else { return Call::Possible };
        if self.calls.0.len() >= MAX_CACHED_CALLS {
            self.calls.0.clear();
        }
        self.calls.0.insert(key, call);
        call
    }

    /// Whether the code at `target` goes on to `function`, through at most `stubs` PLT stubs.
    /// Returns `None` if the process's memory was needed, and has gone.
    fn leads_to(&mut self, target: u64, function: &Range<u64>, stubs: u32) -> Option<Call> {
        if function.contains(&target) {
            return Some(Call::Certain);
        }
        let Some(FrameCode::Module { id, bias, site }) = self.code_at(target, Confidence::Guess)
        else {
            return Some(Call::Impossible);
        };
        let address = target.wrapping_sub(bias);
        let length = site.function.end.saturating_sub(address).min(MAX_SEARCHED_CODE_BYTES);
        let code = self.modules.code(id, self.process, bias, address, length);
        self.effort += code.len() as u32;
        if let Some(slot) = arch::stub_slot(&code, target)
            && stubs > 0
        {
            return self.leads_to(self.process.memory?.read_u64(slot)?, function, stubs - 1);
        }
        Some(match arch::may_jump_to(&code, target, function) {
            Some(Jump::Direct) => Call::Certain,
            Some(Jump::Indirect) => Call::Possible,
            None => Call::Impossible,
        })
    }
}
