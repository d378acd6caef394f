//! Checks that a crate's top-level modules import only from the layers below them.
//!
//! Cargo already forbids cycles between crates. Test code may import from any layer.

#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::{Path, PathBuf};

/// Each crate's source directory and its top-level modules, from the lowest layer up. The crate's
/// root is above them all, so no module may import from it.
const LAYERS: &[(&str, &str)] = &[
    (
        "agent/src",
        "state_file sensors config connection coscheduling metering reservations inventory \
         external_jobs jobs workstation sampler local_reactions sample_writer",
    ),
    (
        "collector/src",
        "parallel error encoding storage replication records ingest query promql remote_write \
         profile usage maintenance history",
    ),
    ("crates/client/src", "terminal deployment upgrade_check client lifecycle job"),
    ("crates/consensus/src", "logging state storage raft"),
    ("crates/executor/src", "os containment usage attempt step supervisor"),
    ("crates/formats/src", "clustercockpit export prometheus"),
    ("crates/fuzz/src", ""),
    ("crates/profiler/src", "clock process syscall files sampling"),
    (
        "crates/promql/src",
        "error labels selector source answer column counter statistics plan eval query",
    ),
    (
        "crates/protocol/src",
        "units ids encoding telemetry job alert config reservation node api rpc",
    ),
    (
        "crates/scheduler/src",
        "state budgets jobs reservations update apply planner replay external",
    ),
    ("crates/slurm/src", "node_state size time job_state exit row sacct config"),
    ("crates/slurm-cli/src", "cluster args job_row selection priority format json commands"),
    (
        "crates/stacks/src",
        "file_io tables profile encoding recorder samples snapshots report cpu_use diagnosis",
    ),
    ("crates/test-support/src", "futures harness namespaces enrolled profiling"),
    ("crates/transport/src", "memory_budget error tls blocking link mesh answer_budget"),
    (
        "crates/unwind/src",
        "arch files location elf cfi symbols dwarf modules process walk python ptrace unwinder",
    ),
    ("plugins/src", "scripting delivery local_config reactions sensors findings"),
    (
        "scheduler-bridge/src",
        "urls error auth agents mesos jobs slurm control alerting cluster api server bridge",
    ),
    ("web/src", "server charts pages api"),
    ("src", "runtime cli daemon commands"),
];

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn is_test_code(path: &Path) -> bool {
    let stem = path.file_stem().unwrap().to_str().unwrap();
    stem.ends_with("tests") || stem == "fuzz"
}

fn children(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).filter(|path| !is_test_code(path))
}

/// The source files at `path`, each with its module's depth below the crate's root.
fn source_files(path: &Path, depth: usize) -> Vec<(PathBuf, usize)> {
    if path.is_dir() {
        return children(path).flat_map(|child| source_files(&child, depth + 1)).collect();
    }
    let depth = if path.ends_with("mod.rs") { depth - 1 } else { depth };
    path.extension()
        .is_some_and(|end| end == "rs")
        .then(|| (path.into(), depth))
        .into_iter()
        .collect()
}

/// The first segment of every path in `source` that starts at the crate's root.
fn names_from_root(source: &str, depth: usize) -> Vec<String> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = source.lines().filter(|line| !line.trim().starts_with("//")).collect();
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let mut names = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let mut nesting = 0;
        let mut starts_path = true;
        for token in rest.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_') {
            let word = token.trim_end_matches(|c: char| !c.is_alphanumeric() && c != '_');
            if starts_path && !word.is_empty() {
                names.push(word.to_owned());
                starts_path = false;
            }
            match token.chars().last() {
                Some('{') if nesting > 0 || starts_path => nesting += 1,
                Some('}') if nesting > 0 => nesting -= 1,
                Some(',') if nesting == 1 => starts_path = true,
                _ => {}
            }
            if nesting == 0 {
                break;
            }
        }
    }
    names
}

#[test]
fn paths_from_the_root_are_found_in_groups_and_through_super() {
    let source = "use crate::{a::{x, y}, B};\nuse super::super::c::D;\nuse super::e;\n\
        // crate::f\nfn g() { crate::h::i(j, k) }\n#[cfg(test)]\nmod tests { use crate::l; }";
    assert_eq!(names_from_root(source, 2), ["a", "B", "c", "h"]);
}

#[test]
fn modules_import_only_from_lower_layers() {
    let mut violations = Vec::new();
    for (dir, layers) in LAYERS {
        let layers: Vec<&str> = layers.split_whitespace().collect();
        for module in children(&repository().join(dir)) {
            let name = module.file_stem().unwrap().to_str().unwrap();
            if ["lib", "main"].contains(&name) {
                continue;
            }
            let level = layers.iter().position(|layer| *layer == name);
            let level = level.unwrap_or_else(|| panic!("add {name} to the layers of {dir}"));
            for (file, depth) in source_files(&module, 1) {
                for used in names_from_root(&fs::read_to_string(&file).unwrap(), depth) {
                    if !layers[..=level].contains(&used.as_str()) {
                        violations.push(format!("{} imports crate::{used}", file.display()));
                    }
                }
            }
        }
    }
    assert!(violations.is_empty(), "{violations:#?}");
}

#[test]
fn every_crate_has_its_layers_listed() {
    for path in children(&repository().join("crates")) {
        let dir = format!("crates/{}/src", path.file_name().unwrap().display());
        assert!(LAYERS.iter().any(|(listed, _)| *listed == dir), "add {dir} to LAYERS");
    }
}
