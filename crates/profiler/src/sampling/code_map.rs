//! Classifies the code at each address of a process, by the names of the files that it maps.

use std::ops::Range;

use anthill_protocol::job::attempt_profile::MpiFamily;

use crate::process::read_kernel_file;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CodeKind {
    Program,
    Mpi,
    Maths,
    Library,
    /// The C library and related libraries, whose time is attributed to their caller.
    Runtime,
}

/// This and the following lists hold file name prefixes, separated by spaces.
const RUNTIME: &str = "libc.so libc- libpthread librt. librt- libdl ld- [vdso]";
const MPI: &str = "libmpi.so libmpi_ libmpich libmpicxx libmpifort";
/// Libraries that MPI is built on. Programs without MPI also use some of them.
const MPI_DEPENDENCIES: &str = "libopen-pal libopen-rte libprrte libpmi mca_ libmca_ libevent libuc libfabric libpsm \
    libibverbs libmlx librdmacm libhcoll libhwloc libxpmem libcxi";
const MATHS: &str = "libm.so libm- libmvec libblas libcblas libopenblas libscipy_openblas libflexiblas libblis \
    libflame liblapack libscalapack libatlas libsatlas libtatlas libmkl libimf libsvml libamdlibm libarmpl \
    libsci libfftw libgsl libarpack libcholmod libumfpack libsuperlu libdmumps libpetsc libHYPRE libcublas \
    libcufft libcusolver libcusparse librocblas libdnnl libgmp libmpfr";

fn has_any_prefix(name: &str, prefixes: &str) -> bool {
    prefixes.split(' ').any(|prefix| name.starts_with(prefix))
}

/// The executable address ranges of one process, each with the kind of code in it.
#[derive(Default)]
pub(super) struct CodeMap {
    /// Sorted by address.
    ranges: Vec<(Range<u64>, CodeKind)>,
    pub(super) mpi: Option<MpiFamily>,
}

impl CodeMap {
    /// Reads the process's map. Returns `None` once an exiting process has released its memory.
    pub(super) fn of(pid: i32) -> Option<Self> {
        Some(Self::parse(&read_kernel_file(format!("/proc/{pid}/maps"))?))
            .filter(|code| !code.ranges.is_empty())
    }

    fn parse(maps: &str) -> Self {
        let executable = maps.lines().filter_map(|line| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-').filter(|_| rest.get(2..3) == Some("x"))?;
            let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
            let path = rest.splitn(5, ' ').nth(4).unwrap_or_default().trim();
            Some((range, path.rsplit('/').next().unwrap_or(path)))
        });
        let executable: Vec<(Range<u64>, &str)> = executable.collect();
        let has = |prefixes| executable.iter().any(|(_, name)| has_any_prefix(name, prefixes));
        let mpi = has(MPI)
            .then(|| if has("libopen-pal") { MpiFamily::OpenMpi } else { MpiFamily::Mpich });
        let classify = |name: &str| match () {
            () if has_any_prefix(name, RUNTIME) => CodeKind::Runtime,
            () if mpi.is_some()
                && (has_any_prefix(name, MPI) || has_any_prefix(name, MPI_DEPENDENCIES)) =>
            {
                CodeKind::Mpi
            }
            () if has_any_prefix(name, MATHS) => CodeKind::Maths,
            () if name.contains(".so") => CodeKind::Library,
            // Code with no backing file was compiled at run time, and counts as the program's.
            () => CodeKind::Program,
        };
        Self {
            ranges: executable.into_iter().map(|(range, name)| (range, classify(name))).collect(),
            mpi,
        }
    }

    pub(super) fn kind_at(&self, address: u64) -> Option<CodeKind> {
        let (range, kind) =
            self.ranges.get(self.ranges.partition_point(|(range, _)| range.end <= address))?;
        range.contains(&address).then_some(*kind)
    }

    /// The kind of the innermost code that is not the runtime. There are no frame pointers to
    /// follow, so any stack word that points at code is taken as a return address.
    pub(super) fn caller(&self, address: u64, stack: &[u64]) -> Option<CodeKind> {
        let mut kinds = [address]
            .into_iter()
            .chain(stack.iter().copied())
            .filter_map(|word| self.kind_at(word));
        kinds.find(|&kind| kind != CodeKind::Runtime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(names: &[&str]) -> CodeMap {
        let line = |(n, name)| format!("{n}000-{n}fff r-xp 00001000 fe:00 42       /a b/{name}\n");
        CodeMap::parse(&(1..).zip(names).map(line).collect::<String>())
    }

    #[test]
    fn mpi_dependencies_count_as_mpi_only_in_an_mpi_process() {
        let names = [
            "solve (deleted)",
            "libc.so.6",
            "libevent_core-2.1.so.7",
            "libopenblasp-r0.3.21.so",
            "libmpich.so.12",
        ];
        let kinds = |code: &CodeMap| {
            [0x1010, 0x2010, 0x3010, 0x4010, 0x9010].map(|address| code.kind_at(address))
        };
        let plain = code(&names[..4]);
        let mpi = code(&names);
        assert_eq!(
            kinds(&plain),
            [
                Some(CodeKind::Program),
                Some(CodeKind::Runtime),
                Some(CodeKind::Library),
                Some(CodeKind::Maths),
                None
            ]
        );
        assert_eq!((plain.mpi, mpi.mpi), (None, Some(MpiFamily::Mpich)));
        assert_eq!(mpi.caller(0x2010, &[7, 0x2020, 0x3010, 0x1010]), Some(CodeKind::Mpi));
    }

    #[test]
    fn fuzzed_maps_are_parsed_or_skipped() {
        let seed =
            "1000-1fff r-xp 00001000 fe:00 42  /lib/libmpi.so.40\n3000-4000 r-xp 0 00:00 0\n";
        anthill_fuzz::fuzz_text(&[seed], |maps| {
            CodeMap::parse(maps).caller(9, &[0x1010]).is_some()
        });
    }
}
