//! The Python functions that have been seen in any of a job's processes.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::location::{PythonLine, Symbol, SymbolKind};

/// Once the names take this much memory, further functions share `OTHER_LINE`.
pub(super) const MAX_NAME_BYTES: usize = 8 << 20;
const ENTRY_BYTES: usize = 96;
pub(super) const OTHER_LINE: PythonLine = PythonLine { function: u32::MAX, number: 0 };
const OTHER_FUNCTIONS: &str = "[other Python functions]";

#[derive(PartialEq, Eq, Hash)]
pub(super) struct Function {
    pub name: String,
    pub file: String,
}

#[derive(Default)]
pub(super) struct Functions {
    list: Vec<Arc<Function>>,
    ids: FxHashMap<Arc<Function>, u32>,
    bytes: usize,
}

impl Functions {
    /// Returns nothing if the function is new and there is no room for it.
    pub(super) fn intern(&mut self, function: Function) -> Option<u32> {
        if let Some(id) = self.ids.get(&function) {
            return Some(*id);
        }
        if self.bytes >= MAX_NAME_BYTES {
            return None;
        }
        self.bytes += ENTRY_BYTES + function.name.len() + function.file.len();
        let id = self.list.len() as u32;
        let function = Arc::new(function);
        self.list.push(function.clone());
        self.ids.insert(function, id);
        Some(id)
    }

    pub(super) fn resolve(&self, line: PythonLine) -> Symbol {
        let function = self.list.get(line.function as usize);
        let file = function.map(|function| function.file.as_str());
        let package = file.and_then(installed_package);
        Symbol {
            name: function.map_or(OTHER_FUNCTIONS, |function| &function.name).to_owned(),
            module: package.or_else(|| file?.rsplit('/').next()).map(str::to_owned),
            file: file.map(str::to_owned),
            line: (line.number > 0).then_some(line.number),
            kind: SymbolKind::Python { is_installed: package.is_some() },
        }
    }
}

/// The top-level package of a file in the standard library, or in a directory of installed packages.
pub(super) fn installed_package(file: &str) -> Option<&str> {
    let in_standard_library = || {
        let (_, versioned) =
            file.rsplit_once("/lib/python3.").or_else(|| file.rsplit_once("/lib64/python3."))?;
        Some(versioned.split_once('/')?.1)
    };
    let inside = ["/site-packages/", "/dist-packages/"]
        .iter()
        .find_map(|directory| Some(file.rsplit_once(directory)?.1))
        .or_else(in_standard_library)
        .or_else(|| file.strip_prefix("<frozen "))?;
    inside.split(['/', '.', '>']).next()
}
