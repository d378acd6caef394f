//! The part of each job's assessment that the job index holds in memory.

use anthill_protocol::api::profile::Severity;
use anthill_protocol::api::search::ANY_FINDING;

use super::assessment::Assessment;
use super::job_index::{Interner, Symbol};

/// Joins a function's name and its module into one interned name. Neither can hold this character.
pub(crate) const MODULE_SEPARATOR: char = '\0';

#[derive(Clone)]
pub(crate) struct IndexedAssessment {
    pub(crate) start_ms: i64,
    pub(crate) command: Option<Symbol>,
    /// The command with its Python package if it has one, as in `python3 (numpy)`.
    pub(crate) application: Option<Symbol>,
    /// The fraction of the job's CPU time that came after a deadlock began. NaN for a job without
    /// call stacks.
    pub(crate) deadlocked_fraction: f32,
    pub(crate) findings: Box<[(Symbol, Severity)]>,
    /// The busiest functions, as symbols of the index's `code_names`, each with its fraction of the
    /// CPU time. `libraries` has the same form.
    pub(crate) functions: Box<[(Symbol, f32)]>,
    pub(crate) libraries: Box<[(Symbol, f32)]>,
}

impl IndexedAssessment {
    pub(super) fn new(
        stored: &Assessment,
        names: &mut Interner,
        code_names: &mut Interner,
    ) -> Self {
        let code = stored.code.as_ref();
        let package = code.and_then(|code| code.python_package.as_ref());
        let application = stored.command.as_ref().map(|command| match package {
            Some(package) => names.intern(&format!("{command} ({package})")),
            None => names.intern(command),
        });
        let functions = code.into_iter().flat_map(|code| &code.functions);
        let functions = functions.map(|((name, module), fraction)| {
            let module = module.as_deref().unwrap_or_default();
            (code_names.intern(&format!("{name}{MODULE_SEPARATOR}{module}")), *fraction)
        });
        let functions = functions.collect();
        let libraries = code.into_iter().flat_map(|code| &code.libraries);
        Self {
            start_ms: stored.started_at.as_millisecond(),
            command: stored.command.as_ref().map(|command| names.intern(command)),
            application,
            deadlocked_fraction: code.map_or(f32::NAN, |code| code.deadlocked_fraction),
            findings: stored
                .findings
                .iter()
                .map(|it| (names.intern(&it.kind), it.severity))
                .collect(),
            functions,
            libraries: libraries.map(|(name, part)| (code_names.intern(name), *part)).collect(),
        }
    }
}

/// A filter by finding, with its kind looked up once.
#[derive(Clone, Copy)]
pub(crate) enum FindingFilter {
    Off,
    Any,
    /// `None` means that no job has had the kind.
    Kind(Option<Symbol>),
}

impl FindingFilter {
    pub(crate) fn new(kind: Option<&str>, names: &Interner) -> Self {
        match kind {
            None => Self::Off,
            Some(ANY_FINDING) => Self::Any,
            Some(kind) => Self::Kind(names.find(kind)),
        }
    }

    pub(crate) fn matches(self, assessment: Option<&IndexedAssessment>) -> bool {
        let findings = || assessment.map_or(&[][..], |assessment| &assessment.findings);
        match self {
            Self::Off => true,
            Self::Any => !findings().is_empty(),
            Self::Kind(wanted) => findings().iter().any(|(kind, _)| Some(*kind) == wanted),
        }
    }
}
