//! The certificate that a machine presents, and whether it still counts after the cluster's
//! authority has been replaced.
//!
//! A collector's TLS handshake accepts the former authorities too, so that a machine which has not
//! moved yet can fetch its new certificate or be told why it is refused. Every connection to or
//! from a collector must therefore also pass [`LeafCertificate::is_trusted`].

use anthill_protocol::config::keys::KeyReport;
use anthill_protocol::config::settings::Settings;
use anthill_protocol::{Identity, Revision};
use bytes::Bytes;
use parking_lot::Mutex;
use quinn::Connection;
use ring::digest;
use rustls::pki_types::CertificateDer;

use super::credentials::{Credentials, chains_to, read_names};
use crate::error::LinkError;

pub struct LeafCertificate {
    identity: Identity,
    /// The certificate, followed by the intermediate certificates that came with it.
    chain: Vec<CertificateDer<'static>>,
    fingerprint: Bytes,
    /// A rotation, and whether its authority issued the certificate. Every change to the settings
    /// checks every connection, which must not cost a signature each.
    verified: Mutex<Option<(Revision, bool)>>,
}

impl LeafCertificate {
    pub fn new(chain: Vec<CertificateDer<'static>>) -> Result<Self, LinkError> {
        let leaf = chain.first().ok_or(LinkError::UnknownPeer)?;
        let (identity, _) = read_names(leaf).ok_or(LinkError::UnknownPeer)?;
        let parsed = webpki::EndEntityCert::try_from(leaf).map_err(|_| LinkError::UnknownPeer)?;
        let fingerprint = digest::digest(&digest::SHA256, &parsed.subject_public_key_info());
        let fingerprint = Bytes::copy_from_slice(fingerprint.as_ref());
        Ok(Self { identity, chain, fingerprint, verified: Mutex::default() })
    }

    pub fn of_peer(connection: &Connection) -> Result<Self, LinkError> {
        let chain = connection.peer_identity().and_then(|chain| chain.downcast::<Vec<_>>().ok());
        Self::new(*chain.ok_or(LinkError::UnknownPeer)?)
    }

    pub fn of_own(credentials: &Credentials) -> Result<Self, LinkError> {
        Self::new(credentials.chain())
    }

    /// Returns the latest rotation, if its authority issued the certificate. A later authority
    /// that it has endorsed counts too, or a collector that missed a rotation could never hear of
    /// it.
    fn issuing_rotation(&self, settings: &Settings) -> Option<Revision> {
        let rotation = settings.keys.rotation.as_ref()?;
        let mut verified = self.verified.lock();
        verified.take_if(|(revision, _)| *revision != rotation.revision);
        let verify = || (rotation.revision, chains_to(&self.chain, &rotation.authority));
        let (revision, is_issuer) = *verified.get_or_insert_with(verify);
        is_issuer.then_some(revision)
    }

    /// Whether a certificate that TLS has accepted can be trusted. It cannot if the holder of a
    /// replaced authority's key could have forged it.
    pub fn is_trusted(&self, settings: &Settings) -> bool {
        let Some(rotation) = &settings.keys.rotation else { return true };
        let Identity { role, machine, enrolment, .. } = &self.identity;
        let has_recorded_key = settings
            .recorded_key(*role, machine)
            .is_some_and(|key| key.enrolment == *enrolment && key.fingerprint == self.fingerprint);
        has_recorded_key && !rotation.is_finished || self.issuing_rotation(settings).is_some()
    }

    pub fn report(&self, settings: &Settings) -> KeyReport {
        let Identity { role, machine, enrolment, .. } = self.identity.clone();
        let fingerprint = self.fingerprint.clone();
        KeyReport {
            role,
            machine,
            enrolment,
            fingerprint,
            rotation: self.issuing_rotation(settings),
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::Role;
    use anthill_protocol::config::keys::{RecordedKey, Rotation};
    use anthill_protocol::config::settings::NodeEntry;
    use jiff::Timestamp;

    use super::*;
    use crate::tls::authority::Authority;

    fn enrol(authority: &Authority, role: Role, index: u64) -> Credentials {
        authority.enrol((role, &"n1".parse().unwrap(), Revision { epoch: 0, index }), 60).unwrap()
    }

    fn leaf(credentials: &Credentials) -> LeafCertificate {
        LeafCertificate::of_own(credentials).unwrap()
    }

    fn rotate(settings: &mut Settings, authority: &Authority, is_finished: bool) {
        settings.revision.index += 1;
        settings.keys.rotation = Some(Rotation {
            revision: settings.revision,
            began_at: Timestamp::UNIX_EPOCH,
            authority: authority.certificate().clone(),
            is_finished,
        });
    }

    #[test]
    fn an_old_certificate_counts_only_for_the_recorded_key_and_only_until_the_rotation_ends() {
        let old = Authority::generate("c".parse().unwrap()).unwrap();
        let new = old.successor().unwrap();
        let genuine = enrol(&old, Role::Workstation, 0);
        let mut settings = Settings::default();
        let KeyReport { role, machine, enrolment, fingerprint, .. } =
            leaf(&genuine).report(&settings);
        settings.nodes.insert(machine.clone(), NodeEntry { enrolment, role, is_trusted: false });
        let recorded = RecordedKey { enrolment, fingerprint, has_moved: false };
        settings.keys.nodes.insert(machine, recorded);

        let mut promoted = genuine.clone();
        promoted.identity.role = Role::Node;
        let forged = [
            enrol(&old, Role::Workstation, 0),
            enrol(&old, Role::Collector, 0),
            enrol(&old, Role::Collector, 999),
            enrol(&old, Role::Guest, 0),
            old.reissue(&promoted, 60).unwrap(),
        ]
        .map(|credentials| leaf(&credentials));
        let moved = leaf(&new.reissue(&genuine, 60).unwrap());
        let genuine = leaf(&genuine);
        assert!(forged.iter().all(|one| one.is_trusted(&settings)));
        for is_finished in [false, true] {
            rotate(&mut settings, &new, is_finished);
            assert!(!forged.iter().any(|one| one.is_trusted(&settings)));
            assert_eq!(genuine.is_trusted(&settings), !is_finished);
            assert_eq!(genuine.report(&settings).rotation, None);
            assert!(moved.is_trusted(&settings));
            assert_eq!(moved.report(&settings).rotation, Some(settings.revision));
        }
        rotate(&mut settings, &new.successor().unwrap(), true);
        assert!(!moved.is_trusted(&settings));
    }

    #[test]
    fn a_collector_is_recognised_by_a_machine_that_has_missed_up_to_four_rotations() {
        let mut authority = Authority::generate("c".parse().unwrap()).unwrap();
        let mut settings = Settings::default();
        rotate(&mut settings, &authority, true);
        for missed in 1..=5 {
            authority = authority.successor().unwrap();
            let collector = leaf(&enrol(&authority, Role::Collector, 0));
            assert_eq!(collector.is_trusted(&settings), missed <= 4, "{missed}");
        }
    }
}
