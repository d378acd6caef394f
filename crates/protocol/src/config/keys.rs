//! The public side of the cluster's keys: each machine's recorded key, and the latest replacement
//! of the certificate authority. Nothing here is secret.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::ids::identity::Role;
use crate::ids::{Name, Revision};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct KeyRegistry {
    pub collectors: BTreeMap<Name, RecordedKey>,
    pub nodes: BTreeMap<Name, RecordedKey>,
    /// The latest rotation, which is kept after it has finished.
    pub rotation: Option<Rotation>,
}

/// A machine's own public key. The holder of the authority's key can forge a certificate for any
/// name, but cannot use one that is for this key.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RecordedKey {
    pub enrolment: Revision,
    /// The SHA-256 of the public key.
    pub fingerprint: Bytes,
    /// Whether the machine has presented a certificate from the latest rotation's authority.
    pub has_moved: bool,
}

/// A replacement of the certificate authority, and with it of every key that is derived from it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    pub revision: Revision,
    /// No attempt that was running when the rotation began had started later than this.
    pub began_at: Timestamp,
    /// The new authority's certificate.
    pub authority: Bytes,
    /// Until this is set, a certificate from an earlier authority is accepted for a recorded key.
    pub is_finished: bool,
}

impl KeyRegistry {
    pub(crate) fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn of_role(&self, role: Role) -> &BTreeMap<Name, RecordedKey> {
        if role == Role::Collector { &self.collectors } else { &self.nodes }
    }

    pub fn rotation_revision(&self) -> Option<Revision> {
        self.rotation.as_ref().map(|rotation| rotation.revision)
    }
}

/// The key that a machine has shown to a collector.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyReport {
    pub role: Role,
    pub machine: Name,
    pub enrolment: Revision,
    pub fingerprint: Bytes,
    /// The latest rotation, if its authority issued the machine's certificate.
    pub rotation: Option<Revision>,
}
