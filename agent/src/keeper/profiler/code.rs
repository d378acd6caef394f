//! Whose code lies at each address of a process, going by the names of the files that it maps.

use std::ops::Range;

use anthill_protocol::dossier::Mpi;

use crate::containment::read;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Owner {
    Program,
    Mpi,
    Maths,
    Library,
    /// The C library and its kin, which work for whoever called them.
    Runtime,
}

/// Each list has the beginnings of names, separated by spaces.
const RUNTIME: &str = "libc.so libc- libpthread librt. librt- libdl ld- [vdso]";
const MPI: &str = "libmpi.so libmpi_ libmpich libmpicxx libmpifort";
/// What MPI is built on. Other programs use some of these for their own ends.
const UNDER_MPI: &str = "libopen-pal libopen-rte libprrte libpmi mca_ libmca_ libevent libuc libfabric libpsm \
    libibverbs libmlx librdmacm libhcoll libhwloc libxpmem libcxi";
const MATHS: &str = "libm.so libm- libmvec libblas libcblas libopenblas libscipy_openblas libflexiblas libblis \
    libflame liblapack libscalapack libatlas libsatlas libtatlas libmkl libimf libsvml libamdlibm libarmpl \
    libsci libfftw libgsl libarpack libcholmod libumfpack libsuperlu libdmumps libpetsc libHYPRE libcublas \
    libcufft libcusolver libcusparse librocblas libdnnl libgmp libmpfr";

fn is_among(name: &str, beginnings: &str) -> bool {
    beginnings.split(' ').any(|beginning| name.starts_with(beginning))
}

#[derive(Default)]
pub(super) struct Code {
    /// In order.
    ranges: Vec<(Range<u64>, Owner)>,
    pub(super) mpi: Option<Mpi>,
}

impl Code {
    /// `None` once the process has let go of its memory.
    pub(super) fn of(pid: i32) -> Option<Self> {
        Some(Self::parse(&read(format!("/proc/{pid}/maps"))?))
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
        let has = |beginnings| executable.iter().any(|(_, name)| is_among(name, beginnings));
        let mpi = has(MPI).then(|| if has("libopen-pal") { Mpi::OpenMpi } else { Mpi::Mpich });
        let owner = |name: &str| match () {
            () if is_among(name, RUNTIME) => Owner::Runtime,
            () if mpi.is_some() && (is_among(name, MPI) || is_among(name, UNDER_MPI)) => Owner::Mpi,
            () if is_among(name, MATHS) => Owner::Maths,
            () if name.contains(".so") => Owner::Library,
            // Code that has no file was compiled as the program ran.
            () => Owner::Program,
        };
        Self {
            ranges: executable.into_iter().map(|(range, name)| (range, owner(name))).collect(),
            mpi,
        }
    }

    pub(super) fn owner(&self, address: u64) -> Option<Owner> {
        let (range, owner) =
            self.ranges.get(self.ranges.partition_point(|(range, _)| range.end <= address))?;
        range.contains(&address).then_some(*owner)
    }

    /// The first owner other than the runtime. With no frame pointers to follow, any word of the
    /// stack that points at code is taken for a return address.
    pub(super) fn caller(&self, address: u64, stack: &[u64]) -> Option<Owner> {
        let mut owners =
            [address].into_iter().chain(stack.iter().copied()).filter_map(|word| self.owner(word));
        owners.find(|&owner| owner != Owner::Runtime)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code(names: &[&str]) -> Code {
        let line = |(n, name)| format!("{n}000-{n}fff r-xp 00001000 fe:00 42       /a b/{name}\n");
        Code::parse(&(1..).zip(names).map(line).collect::<String>())
    }

    #[test]
    fn what_mpi_is_built_on_counts_as_mpi_only_in_an_mpi_process() {
        let names = [
            "solve (deleted)",
            "libc.so.6",
            "libevent_core-2.1.so.7",
            "libopenblasp-r0.3.21.so",
            "libmpich.so.12",
        ];
        let owners = |code: &Code| {
            [0x1010, 0x2010, 0x3010, 0x4010, 0x9010].map(|address| code.owner(address))
        };
        let (plain, mpi) = (code(&names[..4]), code(&names));
        assert_eq!(
            owners(&plain),
            [
                Some(Owner::Program),
                Some(Owner::Runtime),
                Some(Owner::Library),
                Some(Owner::Maths),
                None
            ]
        );
        assert_eq!((plain.mpi, mpi.mpi), (None, Some(Mpi::Mpich)));
        assert_eq!(mpi.caller(0x2010, &[7, 0x2020, 0x3010, 0x1010]), Some(Owner::Mpi));
    }

    #[test]
    fn fuzzed_maps_are_read_or_passed_over() {
        let seed =
            "1000-1fff r-xp 00001000 fe:00 42  /lib/libmpi.so.40\n3000-4000 r-xp 0 00:00 0\n";
        crate::mutation::fuzz_text(&[seed], |maps| {
            Code::parse(maps).caller(9, &[0x1010]).is_some()
        });
    }
}
