//! The requests that replace the cluster's keys, and the view of their progress.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::identity::Role;
use crate::ids::{JobId, Name};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyAction {
    Replace,
    /// Stops waiting for the nodes that have not moved to the new keys.
    Finish,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KeysView {
    /// When the keys were last replaced, if ever.
    pub replaced_at: Option<Timestamp>,
    /// Whether machines may still move from the old keys to the new.
    pub is_in_progress: bool,
    pub machines: Vec<MachineKeyView>,
    /// The running jobs that started before the keys were replaced.
    pub older_jobs: Vec<JobId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct MachineKeyView {
    pub name: Name,
    pub role: Role,
    pub is_up: bool,
    pub state: KeyState,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// The machine's own key is not recorded yet, so a replacement now would lock it out.
    Unrecorded,
    /// The machine has a certificate from the cluster's present authority.
    Current,
    /// The machine moves to the new keys when it next connects.
    Waiting,
    /// The machine is refused until it is enrolled again.
    LockedOut,
}
