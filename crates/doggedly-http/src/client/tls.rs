//! TLS settings whose system roots are read at the first handshake.
//!
//! Reading them takes longer than a small plain-HTTP batch does, and fails on a machine that has none.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use rustls_platform_verifier::Verifier;

use super::{ClientError, text};

/// Whom to trust: the system's roots, and any others given.
#[derive(Clone, Debug)]
pub struct Tls(Arc<LazyVerifier>);

impl Default for Tls {
    fn default() -> Self {
        Self::trusting(Vec::new())
    }
}

impl Tls {
    /// Trusts the certificates in this PEM file besides the system's.
    pub fn with_cacert(path: &Path) -> Result<Self, ClientError> {
        let refuse = |cause: String| ClientError::Certificates { path: path.to_owned(), cause };
        let pem = text::read_to_string(path, None).map_err(|error| refuse(error.to_string()))?;
        let roots = CertificateDer::pem_slice_iter(pem.as_bytes())
            .collect::<Result<Vec<_>, _>>()
            .map_err(|error| refuse(error.to_string()))?;
        if roots.is_empty() {
            return Err(refuse("it holds no certificate".into()));
        }
        for root in &roots {
            RootCertStore::empty().add(root.clone()).map_err(|error| refuse(error.to_string()))?;
        }
        Ok(Self::trusting(roots))
    }

    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but builds wherever a C compiler is"
    )]
    fn trusting(extra_roots: Vec<CertificateDer<'static>>) -> Self {
        Self(Arc::new(LazyVerifier {
            provider: Arc::new(crypto::ring::default_provider()),
            extra_roots,
            loaded: OnceLock::new(),
        }))
    }

    pub(super) fn config(&self) -> ClientConfig {
        let mut config = ClientConfig::builder_with_provider(self.0.provider.clone())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default TLS versions")
            .dangerous()
            .with_custom_certificate_verifier(self.0.clone())
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        config
    }
}

/// The platform's verifier, made when it is first needed.
#[derive(Debug)]
struct LazyVerifier {
    provider: Arc<CryptoProvider>,
    extra_roots: Vec<CertificateDer<'static>>,
    loaded: OnceLock<Result<Verifier, rustls::Error>>,
}

impl LazyVerifier {
    fn verifier(&self) -> Result<&Verifier, rustls::Error> {
        self.loaded
            .get_or_init(|| {
                Verifier::new_with_extra_roots(self.extra_roots.clone(), self.provider.clone())
            })
            .as_ref()
            .map_err(Clone::clone)
    }
}

impl ServerCertVerifier for LazyVerifier {
    fn verify_server_cert(
        &self,
        end_entity: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        server_name: &ServerName<'_>,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.verifier()?.verify_server_cert(
            end_entity,
            intermediates,
            server_name,
            ocsp_response,
            now,
        )
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier()?.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier()?.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
