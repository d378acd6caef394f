//! How a job ended, as Slurm reports it.

use std::fmt;

use anthill_protocol::job::JobState;

/// Slurm reports this number, which is not a real signal, for a job that ran out of memory.
const OUT_OF_MEMORY_SIGNAL: i32 = 125;
const SIGKILL: i32 = 9;

/// An exit code and a signal, of which at least one is zero. It is displayed as `CODE:SIGNAL`.
#[derive(Clone, Copy)]
pub struct ExitStatus {
    pub code: i32,
    pub signal: i32,
}

impl ExitStatus {
    /// For a job that the scheduler stopped, Slurm gives its own status and leaves out the
    /// script's signal.
    pub fn of_job(state: JobState, exit_code: Option<i32>, signal: Option<i32>) -> Self {
        match (state, signal) {
            (JobState::OutOfMemory, _) => Self { code: 0, signal: OUT_OF_MEMORY_SIGNAL },
            (JobState::Cancelled | JobState::Timeout, _) => Self { code: 0, signal: 0 },
            (_, Some(signal)) => Self { code: 0, signal },
            _ => Self { code: exit_code.unwrap_or(0), signal: 0 },
        }
    }

    /// Parses `CODE:SIGNAL`.
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(':').map(|part| part.parse::<u16>().ok().map(i32::from));
        Some(Self { code: parts.next()??, signal: parts.next()?? })
    }

    /// `squeue` before 23.02 prints the status in the form that `wait(2)` gives.
    pub(crate) fn from_wait_status(status: u16) -> Self {
        Self { code: (status >> 8).into(), signal: (status & 0x7f).into() }
    }

    pub fn to_wait_status(self) -> i32 {
        self.code << 8 | self.signal
    }

    /// Returns the exit code that a shell would give, which for a signal is 128 plus its number.
    pub(crate) fn shell_code(self) -> i32 {
        match self.signal {
            0 => self.code,
            1..=64 => 128 + self.signal,
            _ => 128 + SIGKILL,
        }
    }
}

impl fmt::Display for ExitStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.code, self.signal)
    }
}
