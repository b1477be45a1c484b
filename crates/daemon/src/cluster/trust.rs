//! The cluster's own certificate authority, and mutual TLS on it.
//!
//! The authority is known by its public key alone. A certificate names its host's id and role as
//! DNS names, and is worth nothing once that id has left the roster.

use std::sync::Arc;
use std::time::Duration;

use qyard_model::cluster::HostRole;
use qyard_model::{Bytes, HostId, Refusal, Time};
use rcgen::{
    CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, PKCS_ED25519, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use serde::{Deserialize, Serialize};

use super::failed;
use super::standing::Joined;

pub(super) const PUBLIC_KEY_BYTES: usize = 32;
/// A certificate is valid from this long before it is issued, for hosts whose clocks are behind.
const BACKDATING: Duration = Duration::from_secs(30 * 24 * 3600);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Http,
    Custody,
}

impl Protocol {
    pub(super) fn alpn(self) -> &'static [u8] {
        match self {
            Self::Http => b"http/1.1",
            Self::Custody => b"qyard-custody/1",
        }
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Certificate {
    der: Bytes,
    pub(super) renew_at: Time,
    pub(super) ends_at: Time,
}

struct PublicKey<'a>(&'a [u8]);

impl PublicKeyData for PublicKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &PKCS_ED25519
    }
}

pub(super) fn new_key() -> Result<Bytes, Refusal> {
    Ok(Bytes(KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?.serialize_der()))
}

fn key_pair(key: &[u8]) -> Result<KeyPair, Refusal> {
    KeyPair::try_from(key).map_err(failed)
}

pub(super) fn public_key(key: &[u8]) -> Result<Bytes, Refusal> {
    Ok(key_pair(key)?.der_bytes().into())
}

fn named(name: &str, dns_names: Vec<String>) -> Result<CertificateParams, Refusal> {
    let mut params = CertificateParams::new(dns_names).map_err(failed)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    Ok(params)
}

fn authority_params() -> Result<CertificateParams, Refusal> {
    named("qyard cluster", Vec::new())
}

fn dns_name(host: HostId) -> String {
    format!("h{}.qyard", host.0)
}

pub(super) fn server_name(host: HostId) -> ServerName<'static> {
    ServerName::try_from(dns_name(host)).expect("it is a sound DNS name")
}

pub(super) fn issue(
    authority_key: &[u8],
    public_key: &[u8],
    (host, role): (HostId, HostRole),
    life: Duration,
) -> Result<Certificate, Refusal> {
    (public_key.len() == PUBLIC_KEY_BYTES).then_some(()).ok_or_else(|| Refusal::invalid("that is no public key"))?;
    let (now, mut params) = (Time::now(), named("qyard host", vec![dns_name(host), format!("{role}.role.qyard")])?);
    let moment = |at: Time| rcgen::date_time_ymd(1970, 1, 1) + at.since(Time(0));
    (params.not_before, params.not_after) = (moment(now - BACKDATING), moment(now + life));
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    let issuer = Issuer::new(authority_params()?, key_pair(authority_key)?);
    let der = (**params.signed_by(&PublicKey(public_key), &issuer).map_err(failed)?.der()).into();
    Ok(Certificate { der, renew_at: now + life / 3, ends_at: now + life })
}

/// Whom a certificate is for, once TLS has verified it.
pub(super) fn holder(certificate: &CertificateDer) -> Option<(HostId, HostRole)> {
    let certificate = webpki::EndEntityCert::try_from(certificate).ok()?;
    let id =
        certificate.valid_dns_names().find_map(|name| name.strip_prefix('h')?.strip_suffix(".qyard")?.parse().ok())?;
    let role = certificate.valid_dns_names().find_map(|name| name.strip_suffix(".role.qyard")?.parse().ok())?;
    Some((HostId(id), role))
}

/// Only the name and key of a trust anchor are ever read, so who signs it does not matter.
fn roots(authority: &[u8]) -> Result<Arc<RootCertStore>, Refusal> {
    let anybody = Issuer::new(authority_params()?, KeyPair::generate_for(&PKCS_ED25519).map_err(failed)?);
    let mut roots = RootCertStore::empty();
    roots
        .add(authority_params()?.signed_by(&PublicKey(authority), &anybody).map_err(failed)?.into())
        .map_err(failed)?;
    Ok(Arc::new(roots))
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but it is small and is in the program for mail already"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn client_builder(
    roots: Arc<RootCertStore>,
) -> Result<rustls::ConfigBuilder<ClientConfig, rustls::client::WantsClientCert>, Refusal> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13]);
    Ok(builder.map_err(failed)?.with_root_certificates(roots))
}

/// For a host that has only a token.
pub(super) fn stranger(authority: &[u8]) -> Result<Arc<ClientConfig>, Refusal> {
    Ok(Arc::new(client_builder(roots(authority)?)?.with_no_client_auth()))
}

pub(super) struct Tls {
    pub(super) server: Arc<ServerConfig>,
    clients: [Arc<ClientConfig>; 2],
}

impl Tls {
    pub(super) fn of(joined: &Joined) -> Result<Self, Refusal> {
        let (roots, chain) = (roots(&joined.authority)?, vec![CertificateDer::from(joined.certificate.der.0.clone())]);
        let key = PrivateKeyDer::Pkcs8(joined.key.0.clone().into());
        let mut verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
        if joined.office.is_some() {
            verifier = verifier.allow_unauthenticated();
        }
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(failed)?
            .with_client_cert_verifier(verifier.build().map_err(failed)?)
            .with_single_cert(chain.clone(), key.clone_key())
            .map_err(failed)?;
        let protocols = [Protocol::Http, Protocol::Custody];
        server.alpn_protocols = protocols.map(|protocol| protocol.alpn().into()).into();
        // A session that is resumed shows no certificate, and could outlive it.
        server.send_tls13_tickets = 0;
        let client = client_builder(roots)?.with_client_auth_cert(chain, key).map_err(failed)?;
        let speaking = |protocol: Protocol| {
            let mut client = client.clone();
            client.alpn_protocols = vec![protocol.alpn().into()];
            Arc::new(client)
        };
        Ok(Self { server: Arc::new(server), clients: protocols.map(speaking) })
    }

    pub(super) fn client(&self, protocol: Protocol) -> Arc<ClientConfig> {
        self.clients[protocol as usize].clone()
    }
}
