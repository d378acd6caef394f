//! The rule that gives the caller's registers at one instruction.

use gimli::{
    BaseAddresses, CfaRule, Encoding, EvaluationResult, Expression, Format, FrameDescriptionEntry,
    LittleEndian, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection, Value,
};

use super::Reader;
use crate::arch::{self, Registers};

const MAX_EXPRESSION_BYTES: usize = 64;

/// How to find a value. The canonical frame address (CFA) is the caller's stack pointer.
#[derive(Debug)]
enum Recipe {
    Unchanged,
    Undefined,
    Unsupported,
    SavedAtCfa(i64),
    RegisterPlus(Register, i64),
    SavedAtExpression(Box<[u8]>),
    Expression(Box<[u8]>),
}

#[derive(Debug)]
pub(crate) struct Rule {
    cfa: Recipe,
    fp: Recipe,
    return_address: Recipe,
    /// Whether the "caller" is code that a signal interrupted.
    pub(crate) is_signal_return: bool,
    /// The bytes of registers that the function has pushed after its frame pointer.
    pub(crate) pushed_bytes: u64,
}

pub(crate) enum Caller {
    Found(Registers),
    /// The function says that it is the first of its thread.
    None,
    /// The rule needs a register or memory that is not known.
    Unknown,
}

impl Rule {
    pub(super) fn at<'a>(
        address: u64,
        entry: &FrameDescriptionEntry<Reader<'a>>,
        section: &impl UnwindSection<Reader<'a>>,
        bases: &BaseAddresses,
    ) -> Option<Self> {
        let mut context = UnwindContext::new();
        let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;
        let expression = |expression: UnwindExpression<usize>, recipe: fn(Box<[u8]>) -> Recipe| {
            let bytes = expression.get(section).ok().map(|expression| expression.0.slice());
            let bytes = bytes.filter(|bytes| bytes.len() <= MAX_EXPRESSION_BYTES);
            bytes.map_or(Recipe::Unsupported, |bytes| recipe(bytes.into()))
        };
        let recipe = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Recipe::Unchanged,
            Some(RegisterRule::Undefined) => Recipe::Undefined,
            Some(RegisterRule::Offset(offset)) => Recipe::SavedAtCfa(offset),
            Some(RegisterRule::Register(other)) => Recipe::RegisterPlus(other, 0),
            Some(RegisterRule::Expression(at)) => expression(at, Recipe::SavedAtExpression),
            Some(RegisterRule::ValExpression(value)) => expression(value, Recipe::Expression),
            Some(_) => Recipe::Unsupported,
        };
        let saved_at = row.registers().filter_map(|(_, rule)| match rule {
            RegisterRule::Offset(offset @ -256..0) => Some(offset.unsigned_abs()),
            _ => None,
        });
        let pushed_bytes = saved_at.max().unwrap_or(0).saturating_sub(16);
        Some(Self {
            cfa: match *row.cfa() {
                CfaRule::RegisterAndOffset { register, offset } => {
                    Recipe::RegisterPlus(register, offset)
                }
                CfaRule::Expression(value) => expression(value, Recipe::Expression),
            },
            fp: recipe(arch::FP),
            return_address: recipe(entry.cie().return_address_register()),
            is_signal_return: entry.is_signal_trampoline(),
            pushed_bytes: if arch::HAS_LINK_REGISTER { 0 } else { pushed_bytes },
        })
    }

    pub(crate) fn needs_frame_pointer(&self) -> bool {
        let names_it = |operation: u8| {
            let bases = [gimli::DW_OP_breg0, gimli::DW_OP_reg0];
            bases.iter().any(|base| u16::from(operation) == u16::from(base.0) + arch::FP.0)
        };
        match &self.cfa {
            Recipe::RegisterPlus(register, _) => *register == arch::FP,
            Recipe::Expression(bytes) => bytes.first().copied().is_some_and(names_it),
            _ => false,
        }
    }

    /// The stack pointer of an aarch64 function whose frame record is at `fp`.
    pub(crate) fn stack_pointer_from(&self, fp: u64) -> Option<u64> {
        let (Recipe::RegisterPlus(arch::SP, size), Recipe::SavedAtCfa(record)) =
            (&self.cfa, &self.fp)
        else {
            return None;
        };
        Some(fp.wrapping_sub_signed(*record).wrapping_sub_signed(*size))
    }

    /// Applies the rule. `read` gives a word of the stack.
    pub(crate) fn caller(
        &self,
        registers: &Registers,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Caller {
        if matches!(self.return_address, Recipe::Undefined) {
            return Caller::None;
        }
        let mut find = || {
            let cfa = self.cfa.value(None, registers, None, read)?;
            let ip = self.return_address.value(registers.lr, registers, Some(cfa), read)?;
            let fp = match self.fp {
                // The saved slot is below the stack pointer, so the epilogue has already restored
                // the register. Compilers do not update the rule for that.
                Recipe::SavedAtCfa(offset) if cfa.wrapping_add_signed(offset) < registers.sp => {
                    registers.fp
                }
                _ => self.fp.value(registers.fp, registers, Some(cfa), read),
            };
            Some(Registers { ip: arch::without_signature(ip), sp: cfa, fp, lr: None })
        };
        find().map_or(Caller::Unknown, Caller::Found)
    }
}

fn value_of(register: Register, registers: &Registers) -> Option<u64> {
    match register {
        arch::SP => Some(registers.sp),
        arch::FP => registers.fp,
        arch::RETURN_ADDRESS if arch::HAS_LINK_REGISTER => registers.lr,
        arch::RETURN_ADDRESS => Some(registers.ip),
        _ => None,
    }
}

impl Recipe {
    fn value(
        &self,
        current: Option<u64>,
        registers: &Registers,
        cfa: Option<u64>,
        read: &mut impl FnMut(u64) -> Option<u64>,
    ) -> Option<u64> {
        match self {
            Self::Unchanged => current,
            Self::Undefined | Self::Unsupported => None,
            Self::SavedAtCfa(offset) => read(cfa?.checked_add_signed(*offset)?),
            Self::RegisterPlus(register, offset) => {
                value_of(*register, registers)?.checked_add_signed(*offset)
            }
            Self::SavedAtExpression(bytes) => {
                let address = evaluate(bytes, registers, cfa, read)?;
                read(address)
            }
            Self::Expression(bytes) => evaluate(bytes, registers, cfa, read),
        }
    }
}

fn evaluate(
    expression: &[u8],
    registers: &Registers,
    cfa: Option<u64>,
    read: &mut impl FnMut(u64) -> Option<u64>,
) -> Option<u64> {
    let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 4 };
    let mut evaluation = Expression(Reader::new(expression, LittleEndian)).evaluation(encoding);
    evaluation.set_max_iterations(MAX_EXPRESSION_BYTES as u32);
    if let Some(cfa) = cfa {
        evaluation.set_initial_value(cfa);
    }
    let mut state = evaluation.evaluate();
    loop {
        state = match state.ok()? {
            EvaluationResult::Complete => return evaluation.value_result()?.to_u64(!0).ok(),
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(read(address)?))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                evaluation.resume_with_register(Value::Generic(value_of(register, registers)?))
            }
            _ => return None,
        };
    }
}
