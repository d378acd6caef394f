//! A job's assessment: what is worked out once, when the job has ended, so that lists and usage
//! reports never have to read its profile.

use anthill_protocol::JobId;
use anthill_protocol::api::profile::Severity;
use anthill_protocol::job::JobRecord;
use anthill_stacks::FunctionName;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The assessment of a finished job's last attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    pub job: JobId,
    /// When the attempt started, which distinguishes it from a later run of the same job.
    pub started_at: Timestamp,
    /// When the assessment was made, if reactions should see it. They do not see imported jobs, or
    /// jobs that ended long before they were assessed.
    pub announced_at: Option<Timestamp>,
    /// The command that used the most CPU time.
    pub command: Option<String>,
    /// The findings as another user would see them, with the main one first.
    pub findings: Vec<AssessedFinding>,
    /// What the job's call stacks show, if it has any.
    pub code: Option<CodeUse>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AssessedFinding {
    pub kind: String,
    pub severity: Severity,
    pub message: String,
    pub advice: String,
}

/// Where a job's CPU time went. The names are as private as the job's script. Amounts are fractions,
/// so that a forged profile cannot claim more time than its job was measured to use.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct CodeUse {
    /// The last part of the CPU time, which was spent spinning in a deadlock.
    pub deadlocked_fraction: f32,
    pub python_package: Option<String>,
    /// The busiest functions, each with its fraction of the CPU time before any deadlock.
    pub functions: Vec<(FunctionName, f32)>,
    pub libraries: Vec<(String, f32)>,
}

impl Assessment {
    /// Whether this describes the job as it is now. Slurm can run a finished job again.
    pub fn is_current(&self, job: &JobRecord) -> bool {
        job.state.is_finished() && job.started_at == Some(self.started_at)
    }
}
