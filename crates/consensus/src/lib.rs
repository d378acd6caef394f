//! Replicates the queue and the settings among collectors with Raft. Internal to Anthill.
//!
//! From the lowest layer up:
//!
//! - `logging`: names commands in logs without showing their contents.
//! - [`state`]: the replicated state, the commands that change it, and this collector's committed
//!   copy.
//! - [`storage`]: Raft's log, snapshots and directory on disk, and recovery from them.
//! - [`raft`]: the running Raft member: proposals, elections, membership and the RPCs between
//!   collectors.
//!
//! Start with [`raft::Consensus::propose`].

mod logging;
pub mod raft;
pub mod state;
pub mod storage;

pub use logging::variant_name;
