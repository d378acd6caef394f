//! Recognises MPI, OpenMP, GPU drivers, maths libraries and the C runtime, by the names of their
//! files and functions.

use anthill_protocol::job::attempt_profile::MpiFamily;
use anthill_protocol::job::stacks::CodeKind;
use anthill_stacks::is_openmp_runtime;

/// Prefixes of the file names of the C runtime. This and the following lists are separated by
/// spaces.
const C_RUNTIME: &str = "libc.so libc- libpthread librt. librt- libdl ld- [vdso] linux-vdso";
const LANGUAGE_RUNTIMES: &str =
    "libpython python libstdc++ libc++ libgcc_s libgfortran libjvm libnode libjulia";
const GPU_DRIVERS: &str = "libcuda.so libamdhip64 libhsa-runtime libze_ libnvidia-opencl";
const MPI: &str = "libmpi.so libmpi_ libmpich libmpicxx libmpifort";
const OPEN_MPI: &str =
    "libmpi.so.20 libmpi.so.40 libmpi.so.80 libmpi_cxx libmpi_mpifh libmpi_usempi libopen-pal";
/// Intel MPI, MVAPICH and Cray's MPI share MPICH's interface.
const MPICH: &str = "libmpich libmpi.so.12 libmpi_cray libmpi_gnu libmpi_intel";
/// Libraries that MPI is built on. Programs without MPI also use some of them.
const MPI_DEPENDENCIES: &str = "libopen-pal libopen-rte libprrte libpmi mca_ libmca_ libevent libuc libfabric libpsm \
    libibverbs libmlx librdmacm libhcoll libhwloc libxpmem libcxi";
const MATHS: &str = "libm.so libm- libmvec libblas libcblas libopenblas libscipy_openblas libflexiblas libblis \
    libflame liblapack libscalapack libatlas libsatlas libtatlas libmkl libimf libsvml libamdlibm libarmpl \
    libsci libfftw libgsl libarpack libcholmod libumfpack libsuperlu libdmumps libpetsc libHYPRE libcublas \
    libcufft libcusolver libcusparse librocblas libdnnl libgmp libmpfr";

/// Prefixes of the names of start-up functions. Unlike file names, function names also identify
/// statically linked code.
const START_UP_FUNCTIONS: &str = "_start __libc_start_ clone __clone start_thread";
const SPIN_FUNCTIONS: &str = "sched_yield pthread_spin_lock pthread_mutex_lock pthread_cond_ pthread_barrier_wait \
    blas_thread_server exec_blas_async_wait";
const GPU_WAIT_FUNCTIONS: &str = "cudaDeviceSynchronize cudaStreamSynchronize cudaEventSynchronize cudaMemcpy \
    cuCtxSynchronize cuStreamSynchronize cuEventSynchronize hipDeviceSynchronize hipStreamSynchronize \
    hipEventSynchronize hipMemcpy clFinish clWaitForEvents";

/// What a frame says about the activity of a thread that is in it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    Ordinary,
    /// The C library, which works on behalf of its caller.
    CRuntime,
    /// A frame above `main` or a thread's function.
    StartUp,
    /// A function of MPI's standard interface.
    MpiCall,
    /// A call such as `MPI_Wtime` or `omp_get_wtime`, which never waits for others.
    Clock,
    MpiInternals,
    /// Part of MPI, in a process that has loaded MPI.
    MpiDependency,
    /// Code in which a thread only waits for other threads, unless it has called something else.
    ThreadWait,
    GpuWait,
}

fn has_any_prefix(name: &str, prefixes: &str) -> bool {
    prefixes.split_ascii_whitespace().any(|prefix| name.starts_with(prefix))
}

/// The family of the MPI library among a process's modules.
pub(super) fn mpi_family<'a>(modules: impl Iterator<Item = &'a str>) -> Option<MpiFamily> {
    let modules = Vec::from_iter(modules);
    let has = |prefixes| modules.iter().any(|name| has_any_prefix(name, prefixes));
    // The loader may not have mapped every library yet, so a library's absence proves nothing.
    if has(OPEN_MPI) { Some(MpiFamily::OpenMpi) } else { has(MPICH).then_some(MpiFamily::Mpich) }
}

/// The standard's spelling of an MPI call, given its C, profiling or Fortran symbol.
///
/// MPI reserves the prefix `MPI_` in C. A Fortran program's own `mpi_setup` is common, however, so
/// lower-case names count only inside an MPI library.
pub(super) fn mpi_call(function: &str, module: &str) -> Option<String> {
    // Open MPI's `MPI_Finalize` jumps to this function, and so has no frame of its own.
    let function = if function == "ompi_mpi_finalize" { "MPI_Finalize" } else { function };
    let in_c = function.strip_prefix('P').unwrap_or(function).strip_prefix("MPI_");
    let in_fortran = ["mpi_", "pmpi_", "ompi_"].iter().find_map(|it| function.strip_prefix(it));
    let in_fortran = in_fortran.filter(|rest| rest.ends_with('_') || rest.ends_with("_f"));
    let rest = in_c.or(in_fortran.filter(|_| has_any_prefix(module, MPI)))?.trim_end_matches('_');
    let rest = ["_f08ts", "_f08", "_f"].iter().find_map(|it| rest.strip_suffix(it)).unwrap_or(rest);
    let (first, others) = rest.split_at_checked(1)?;
    Some(format!("MPI_{}{}", first.to_ascii_uppercase(), others.to_ascii_lowercase()))
}

/// Classifies a native function. `is_executable` says whether `module` is the program itself.
pub(super) fn classify(function: &str, module: &str, is_executable: bool) -> (Role, CodeKind) {
    let is_in = |prefixes| has_any_prefix(module, prefixes);
    let is_named = |prefixes| has_any_prefix(function, prefixes);
    let call = mpi_call(function, module);
    match () {
        () if matches!(call.as_deref(), Some("MPI_Wtime" | "MPI_Wtick"))
            || is_named("omp_get_") =>
        {
            (Role::Clock, CodeKind::Runtime)
        }
        () if call.is_some() => (Role::MpiCall, CodeKind::Mpi),
        () if is_in(MPI) => (Role::MpiInternals, CodeKind::Mpi),
        () if is_in(MPI_DEPENDENCIES) => (Role::MpiDependency, CodeKind::Library),
        () if function == "_start" || is_named("__libc_start_") => {
            (Role::StartUp, CodeKind::Runtime)
        }
        () if is_in(C_RUNTIME) && is_named(START_UP_FUNCTIONS) => {
            (Role::StartUp, CodeKind::Runtime)
        }
        () if is_openmp_runtime(function, module) || is_named(SPIN_FUNCTIONS) => {
            (Role::ThreadWait, CodeKind::Runtime)
        }
        () if is_in(GPU_DRIVERS) || is_named(GPU_WAIT_FUNCTIONS) => {
            (Role::GpuWait, CodeKind::Library)
        }
        () if is_in(C_RUNTIME) => (Role::CRuntime, CodeKind::Runtime),
        () if is_in(LANGUAGE_RUNTIMES) || module == "node" => (Role::Ordinary, CodeKind::Runtime),
        () if is_in(MATHS) => (Role::Ordinary, CodeKind::Maths),
        () if is_executable => (Role::Ordinary, CodeKind::Program),
        () => (Role::Ordinary, CodeKind::Library),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_of_an_mpi_call_has_the_standards_name() {
        for (function, module) in [
            ("MPI_Comm_split", "a.out"),
            ("PMPI_Comm_split", "libmpi.so.40"),
            ("MPI_COMM_SPLIT", "libmpichfort.so.12"),
            ("mpi_comm_split_", "libmpichfort.so.12"),
            ("pmpi_comm_split__", "libmpi_mpifh.so.40"),
            ("ompi_comm_split_f", "libmpi_mpifh.so.40"),
            ("mpi_comm_split_f08_", "libmpi_usempif08.so.40"),
        ] {
            assert_eq!(mpi_call(function, module).as_deref(), Some("MPI_Comm_split"), "{function}");
        }
        assert_eq!(mpi_call("mpi_setup_", "a.out"), None);
        assert_eq!(mpi_call("ompi_request_default_wait", "libmpi.so.40"), None);
        assert_eq!(mpi_call("MPI_", "a.out"), None);
    }

    #[test]
    fn a_programs_own_functions_are_not_mistaken_for_the_runtimes() {
        for function in ["clone_mesh", "_start_solver", "start_threads", "main._omp_fn.0"] {
            assert_eq!(classify(function, "a.out", true), (Role::Ordinary, CodeKind::Program));
        }
        assert_eq!(classify("gomp_team_barrier_wait_end", "a.out", true).0, Role::ThreadWait);
        let code_in = |executable| classify("Scavenge", executable, true).1;
        assert_eq!(["node", "node_solver"].map(code_in), [CodeKind::Runtime, CodeKind::Program]);
        assert_eq!(classify("omp_get_wtime", "libgomp.so.1", false).0, Role::Clock);
    }

    #[test]
    fn the_mpi_family_comes_from_the_loaded_libraries() {
        let family = |modules: &[&str]| mpi_family(modules.iter().copied());
        assert_eq!(family(&["libevent_core-2.1.so.7"]), None);
        assert_eq!(family(&["libmpi_cxx.so.40"]), Some(MpiFamily::OpenMpi), "while loading");
        assert_eq!(family(&["libmpich.so.12"]), Some(MpiFamily::Mpich));
        assert_eq!(family(&["libmpi.so.40", "libopen-pal.so.40"]), Some(MpiFamily::OpenMpi));
    }
}
