//! Compares the `--json` output of Anthill's commands with a real Slurm's.

use serde_json::Value;

/// Parts of the paths at which values differ between two runs, or between the two clusters' settings.
/// Only the types are compared there.
const VARYING: &str = "/meta/command /meta/slurm/cluster /cluster /job_id /step/id /time/elapsed \
    /time/eligible /time/end /time/start /time/submission /time/total /eligible_time /end_time \
    /start_time /submit_time /priority /standard_ /stdout_ /stderr_ /working_directory \
    /current_working_directory /command /submit_line /reason/time /cpus/load /memory/free \
    /memory/minimum /memory/maximum /jobs/account /nodes/hostnames accounted.json/jobs/extra";
/// The lists of measurements, in which Slurm has more entries than Anthill.
const MEASURED: [&str; 2] = ["/tres/requested/max", "/tres/consumed/max"];

/// Describes each of our values that Slurm lacks, or has with another type or value. Slurm may have
/// more fields.
pub(super) fn differences(path: &str, ours: &Value, real: &Value) -> Vec<String> {
    let is_varying = VARYING.split(' ').chain(MEASURED).any(|part| path.contains(part));
    match (ours, real) {
        (Value::Object(fields), Value::Object(_)) => fields
            .iter()
            .flat_map(|(name, value)| differences(&format!("{path}/{name}"), value, &real[name]))
            .collect(),
        (Value::Array(ours), Value::Array(real)) if !is_varying && ours.len() == real.len() => {
            ours.iter().zip(real).flat_map(|(ours, real)| differences(path, ours, real)).collect()
        }
        _ if ours == real => Vec::new(),
        _ if is_varying && std::mem::discriminant(ours) == std::mem::discriminant(real) => {
            Vec::new()
        }
        _ => vec![format!("{path}: Anthill has {ours}, and Slurm {real}")],
    }
}
