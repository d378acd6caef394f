//! Findings: what a job's figures say about why it was slow or wasteful.
//!
//! A script sees `job`, in the form of `anthill job --json`. It returns nothing, or a map with
//! `severity`, `message` and `advice`. Its name is the finding's kind.

use anthill_protocol::profile::{Finding, Severity};
use anthill_protocol::view::JobView;
use rhai::{AST, Dynamic, Engine, Scope};
use serde::Deserialize;

use crate::sandbox;

macro_rules! shipped {
    ($($kind:literal),*) => {
        [$(($kind, include_str!(concat!("../findings/", $kind, ".rhai")))),*]
    };
}

#[derive(Debug, thiserror::Error)]
#[error("the script {kind} failed: {cause}")]
pub struct ScriptError {
    kind: &'static str,
    cause: String,
}

#[derive(Deserialize)]
struct Verdict {
    severity: Severity,
    message: String,
    advice: String,
}

pub struct Findings {
    engine: Engine,
    scripts: Vec<(&'static str, AST)>,
}

impl Findings {
    pub fn shipped() -> Result<Self, ScriptError> {
        Self::compile(&shipped![
            "out_of_memory",
            "serial_on_many_cores",
            "idle_cpus",
            "memory_overrequested",
            "time_overrequested"
        ])
    }

    fn compile(sources: &[(&'static str, &str)]) -> Result<Self, ScriptError> {
        let engine = sandbox::engine();
        let scripts = sources.iter().map(|&(kind, source)| match engine.compile(source) {
            Ok(script) => Ok((kind, script)),
            Err(error) => Err(ScriptError { kind, cause: error.to_string() }),
        });
        let scripts = scripts.collect::<Result<_, _>>()?;
        Ok(Self { engine, scripts })
    }

    /// One entry for each script that found something or failed.
    pub fn examine(&self, job: &JobView) -> Vec<Result<Finding, ScriptError>> {
        let job = rhai::serde::to_dynamic(job).unwrap_or_default().into_read_only();
        let results = self.scripts.iter().filter_map(|&(kind, ref script)| {
            let mut scope = Scope::new();
            scope.push_dynamic("job", job.clone());
            let verdict = self.engine.eval_ast_with_scope::<Dynamic>(&mut scope, script);
            match verdict.and_then(|verdict| rhai::serde::from_dynamic(&verdict)) {
                Ok(None) => None,
                Ok(Some(Verdict { severity, message, advice })) => {
                    Some(Ok(Finding { kind: kind.to_owned(), severity, message, advice }))
                }
                Err(error) => Some(Err(ScriptError { kind, cause: error.to_string() })),
            }
        });
        results.collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A job that used what it asked for, with `changes` laid over it.
    fn job(changes: &[(&str, Value)]) -> JobView {
        let mut job = json!({
            "id": "1", "name": "solve", "user": "u1", "attempt": 1, "nodes": [], "url": "",
            "state": "completed", "submitted_at": "2027-01-01T00:00:00Z", "elapsed_seconds": 3000.0,
            "partition": "", "account": "", "suspended_seconds": 0.0, "allocation": [],
            "command": "", "folder": "", "ranks": [], "findings": [],
            "requested": {"nodes": 1, "tasks": 1, "cpus_per_task": 8, "gpus": 0, "features": [], "exclusive": false,
                          "memory_bytes": 8_u64 << 30, "time_seconds": 3600},
            "usage": {"memory_peak_bytes": 6_u64 << 30},
            "metrics": {"cpu_used_cores": {"min": 1.0, "avg": 7.5, "max": 8.0}},
        });
        for (pointer, value) in changes {
            *job.pointer_mut(pointer).unwrap() = value.clone();
        }
        serde_json::from_value(job).unwrap()
    }

    fn findings(changes: &[(&str, Value)]) -> Vec<Finding> {
        let found = Findings::shipped().unwrap().examine(&job(changes));
        found.into_iter().map(Result::unwrap).collect()
    }

    #[test]
    fn a_healthy_or_unmeasured_job_has_no_findings() {
        assert_eq!(findings(&[]), []);
        assert_eq!(findings(&[("/metrics", json!({})), ("/usage", json!({}))]), []);
        assert_eq!(
            findings(&[("/state", json!("pending")), ("/elapsed_seconds", json!(null))]),
            []
        );
    }

    #[test]
    fn each_fault_gets_its_finding_and_what_to_ask_for() {
        let cpu = |avg, max| json!({"min": 0.0, "avg": avg, "max": max});
        for (change, kind, advice) in [
            (("/metrics/cpu_used_cores", cpu(0.98, 1.02)), "serial_on_many_cores", "--cpus 1"),
            (("/metrics/cpu_used_cores", cpu(2.2, 2.9)), "idle_cpus", "--cpus 3"),
            (("/state", json!("out_of_memory")), "out_of_memory", "--mem 16G"),
            (("/usage/memory_peak_bytes", json!(1 << 30)), "memory_overrequested", "--mem 1280M"),
            (("/requested/time_seconds", json!(86400)), "time_overrequested", "--time 75m"),
        ] {
            let found = findings(&[change]);
            assert!(matches!(&found[..], [one] if one.kind == kind), "{found:?}");
            assert!(found[0].advice.contains(advice), "{found:?}");
        }
    }

    #[test]
    fn a_runaway_script_is_stopped() {
        let found = Findings::compile(&[("spin", "loop {}")]).unwrap().examine(&job(&[]));
        assert!(found[0].as_ref().unwrap_err().to_string().contains("Too many operations"));
    }
}
