//! Checks whether the instruction before a return address could have called a function.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::{Frame, FrameCode, Walker};
use crate::arch::{self, Reach};
use crate::files::{ReadAt, span};
use crate::location::ModuleId;
use crate::process::Confidence;

const MAX_CACHED_CALLS: usize = 4096;
/// The search for a tail call reads at most this many bytes of a function's code.
const MAX_SEARCHED_CODE_BYTES: u64 = 16 << 10;

/// Caches whether a call instruction can reach a function. The key is the caller's return address
/// and the start of that function, each as a module and an address within it.
#[derive(Default)]
pub(crate) struct CallCache(FxHashMap<[(ModuleId, u64); 2], Reach>);

impl Frame {
    /// The addresses of the frame's function in the process.
    pub(super) fn function(&self) -> Option<Range<u64>> {
        let FrameCode::Module { bias, site, .. } = &self.code else { return None };
        let end = site.function.end.min(site.function.start.saturating_add(1 << 32));
        Some(site.function.start.wrapping_add(*bias)..end.wrapping_add(*bias))
    }

    pub(super) fn direct_call_target(&self) -> Option<u64> {
        arch::direct_call_target(&self.site()?.code, self.registers.ip)
    }

    pub(super) fn follows_call(&self) -> bool {
        self.direct_call_target().is_some()
            || self.site().is_none_or(|site| arch::is_indirect_call(&site.code))
    }
}

impl Walker<'_> {
    pub(super) fn call(&mut self, caller: &Frame, callee: &Frame) -> Reach {
        let FrameCode::Module { id, bias, site } = &caller.code else { return Reach::Possible };
        if caller.is_signal_return() || arch::is_indirect_call(&site.code) {
            return Reach::Possible;
        }
        let Some(target) = caller.direct_call_target() else {
            return Reach::Impossible;
        };
        let (FrameCode::Module { id: callee_id, site: callee_site, .. }, Some(function)) =
            (&callee.code, callee.function())
        else {
            return Reach::Unlikely;
        };
        let key = [
            (*id, caller.registers.ip.wrapping_sub(*bias)),
            (*callee_id, callee_site.function.start),
        ];
        if let Some(&call) = self.calls.0.get(&key) {
            return call;
        }
        let Some(call) = self.leads_to(target, &function, 2) else { return Reach::Possible };
        if self.calls.0.len() >= MAX_CACHED_CALLS {
            self.calls.0.clear();
        }
        self.calls.0.insert(key, call);
        call
    }

    /// Whether the code at `target` reaches `function`, through at most `stubs` PLT stubs. Returns
    /// `None` if a stub's destination can no longer be read from the process's memory.
    fn leads_to(&mut self, target: u64, function: &Range<u64>, stubs: u32) -> Option<Reach> {
        if function.contains(&target) {
            return Some(Reach::Certain);
        }
        let Some(FrameCode::Module { id, bias, site }) = self.code_at(target, Confidence::Guess)
        else {
            return Some(Reach::Impossible);
        };
        let address = target.wrapping_sub(bias);
        let length = site.function.end.saturating_sub(address).min(MAX_SEARCHED_CODE_BYTES);
        let code = self.modules.code(id, self.process, bias, address, length);
        self.effort += code.len() as u32 / 4;
        if let Some(slot) = arch::stub_slot(&code, target)
            && stubs > 0
        {
            // The loader binds a stub during its first call, so any stub may have led to the loader.
            let callee = self.code_at(function.start, Confidence::Guess);
            if matches!(callee, Some(FrameCode::Module { id, .. }) if self.modules.get(id).is_loader())
            {
                return Some(Reach::Possible);
            }
            return self.leads_to(self.process.memory?.read_u64(slot)?, function, stubs - 1);
        }
        let reach = arch::reach_by_jumps(&code, &span(target, length), function);
        let is_whole = site.rule.is_some() && length < MAX_SEARCHED_CODE_BYTES;
        Some(if is_whole { reach } else { reach.max(Reach::Unlikely) })
    }
}
