//! The names of functions in each language.

use std::fs;

use super::program::{Sample, Workshop, eventually, reading};
use crate::Unwinder;
use crate::symbols::readable_name;

#[test]
fn names_are_given_as_their_authors_wrote_them() {
    let cases = [
        ("_ZN9LAMMPS_NS9PairLJCut7computeEii", "LAMMPS_NS::PairLJCut::compute"),
        ("_Z3sumIdET_PKS0_m.isra.0.cold", "sum<double>"),
        ("_ZZNK4Mesh4walkEiENKUldE_clEd", "Mesh::walk::{lambda#1}::operator()"),
        ("_ZNK12_GLOBAL__N_14Mesh4sizeEv", "(anonymous namespace)::Mesh::size"),
        ("_ZNKR4Mesh4viewEv", "Mesh::view"),
        ("_Z1fT9223372036854775807", "f"),
        ("_ZN4Mesh4nameB5cxx11Ev", "Mesh::name"),
        ("_ZN4Mesh6refineEv._omp_fn.1", "Mesh::refine._omp_fn.1"),
        ("_ZN4demo5solve17h0123456789abcdefE.llvm.123", "demo::solve"),
        ("_RNvCs1234_4demo5solve", "demo::solve"),
        ("__grid_MOD_smooth.constprop.0", "grid::smooth"),
        ("grid_mp_smooth_", "grid::smooth"),
        ("_QMgridPsmooth", "grid::smooth"),
        ("MAIN__._omp_fn.0", "MAIN._omp_fn.0"),
        ("dgemm_", "dgemm_"),
        ("main._omp_fn.0", "main._omp_fn.0"),
        ("parse.part.0", "parse"),
        ("pthread_cond_wait@@GLIBC_2.3.2", "pthread_cond_wait"),
        ("runtime.main", "runtime.main"),
        ("f", "f"),
        ("_Znonsense", "_Znonsense"),
    ];
    for (symbol, name) in cases {
        assert_eq!(readable_name(symbol), name);
    }
}

#[test]
fn long_names_lose_their_template_arguments_and_then_their_ends() {
    let nested =
        |length: usize| readable_name(&format!("_Z1fI1AI{length}{}EEvv", "x".repeat(length)));
    assert_eq!(nested(113), format!("f<A<{}> >", "x".repeat(113)));
    assert_eq!(nested(114), "f<A<…> >");
    let operator = format!("_ZN1AI200{}ElsEi", "x".repeat(200));
    assert_eq!(readable_name(&operator), "A<…>::operator<<");
    assert_eq!(readable_name(&"é".repeat(128)), "é".repeat(128));
    assert_eq!(readable_name(&"é".repeat(129)), "é".repeat(126) + "…");
}

#[test]
fn a_name_that_is_nested_too_deeply_or_cut_short_is_outlined() {
    let nested = |depth: usize, end: &str| {
        readable_name(&format!("_ZN1n1AI{}i{}{end}", "1BI".repeat(depth), "E".repeat(depth)))
    };
    assert_eq!(nested(2, "E3runEv"), "n::A<B<B<int> > >::run");
    assert_eq!(nested(14, "E3runEv"), "n::A<…>::run");
    assert_eq!(nested(14, "Li3ELN1n4KindE2ES1_ED2Ev"), "n::A<…>::~A");
    assert_eq!(nested(14, "9cut"), "n::A<…>::…");
    // The demangler would take minutes to refuse this.
    let unbalanced = format!("_ZN1n1AI{}EE3runEv", "JRKS_I".repeat(18));
    assert_eq!(readable_name(&unbalanced), "n::A<…>::…");
}

#[test]
fn of_several_aliases_the_public_name_is_given() {
    let source = r#"KEEP void PMPI_Recv(void) { WAIT(); }
        void MPI_Recv(void) __attribute__((weak, alias("PMPI_Recv")));
        void __recv(void) __attribute__((alias("PMPI_Recv")));
        static void rcv(void) __attribute__((used, alias("PMPI_Recv")));
        int main(void) { PMPI_Recv(); return 0; }"#;
    assert_eq!(
        Workshop::new().cc("app", "-O1", source).start("app").stack().whole(),
        "main > MPI_Recv"
    );
}

#[test]
fn rust_functions_have_names_and_lines() {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel();
    let thread = std::thread::spawn(move || {
        sender.send((nix::unistd::gettid(), line!() + 1)).unwrap();
        std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
    });
    let (tid, line) = receiver.recv().unwrap();
    let registers = eventually(|| reading(format!("/proc/self/task/{tid}").as_ref(), ""));
    let mut unwinder = Unwinder::default();
    let memory = fs::File::open("/proc/self/mem").ok();
    let mut target = unwinder.attach(std::process::id() as i32, memory).unwrap();
    let stack = Sample::take(&mut unwinder, &mut target, tid.as_raw(), registers, &[]);
    drop(writer);
    thread.join().unwrap();
    let name = "anthill_unwind::tests::languages::rust_functions_have_names_and_lines::{{closure}}";
    assert!(stack.whole().contains(" > std::io::copy::copy"), "{}", stack.names());
    assert_eq!(stack.symbol(name).line, Some(line));
}

#[test]
#[ignore = "needs g++"]
fn inlined_cpp_methods_have_their_full_names() {
    let source = "namespace physics { template <class T> struct Solver {
            __attribute__((always_inline)) T step(T x) { WAIT(); return x; }
            KEEP T run(T x) { return step(x); }
        }; }
        int main(int count, char **) { return physics::Solver<double>().run(count); }";
    let stack = Workshop::new().compile("g++", "app", "-O2 -g", source).start("app").stack();
    assert_eq!(
        stack.whole(),
        "main > physics::Solver<double>::run > physics::Solver<double>::step"
    );
}

#[test]
#[ignore = "needs gfortran"]
fn fortran_procedures_are_named_with_their_modules() {
    let source = "module grid
        contains
          subroutine smooth(n)
            real :: work(n)
            print *
            flush(6)
            read *
            read *, work
          end subroutine
        end module
        program model
          use grid
          call smooth(100)
        end program";
    let workshop = Workshop::new();
    fs::write(workshop.path("app.f90"), source).unwrap();
    workshop.run("gfortran -O0 -g -fstack-arrays app.f90 -o app");
    let stack = workshop.start("app").stack();
    assert!(stack.whole().starts_with("main > MAIN > grid::smooth > "), "{}", stack.names());
    assert_eq!(stack.symbol("grid::smooth").line, Some(7));
}
