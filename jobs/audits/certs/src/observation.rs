//! What the audit read, as plain data: each place that holds certificates, and what it uses them for.

use jiff::Timestamp;
use keelwatch_ca_holders::Holder;
use keelwatch_node_files::{Entry, KeyFile, TokenKeys};
use keelwatch_results::{Finding, Location, Severity, Skipped};
use keelwatch_x509::{Bundle, Certificate, KeyId};

#[derive(Default)]
pub struct Observation {
    pub cert_sources: Vec<CertSource>,
    /// Findings for the places that could not be read.
    pub findings: Vec<Finding>,
    pub measured: Vec<String>,
    pub notes: Vec<String>,
    /// Certificates that could not be judged, and sources that were not asked for.
    pub skipped: Vec<Skipped>,
    /// Charts and encrypted files, which may or may not hold certificates.
    pub unrendered: Vec<Skipped>,
    /// How many Kubernetes objects the files had.
    pub objects: usize,
    pub rotation: Option<UnfinishedRotation>,
    /// Every CA that a completed rotation had to do with, including the one that it kept.
    pub rotated_cas: Bundle,
    /// What holds a CA that such a rotation dropped, or a certificate from it.
    pub holders: Vec<Holder>,
    pub processes: Vec<RunningProcess>,
    pub token_issuers: Vec<TokenIssuer>,
}

/// An API server's keys for ServiceAccount tokens.
pub struct TokenIssuer {
    /// As in `CaGroup`.
    pub copy_folder: String,
    pub signing_file: CertLocation,
    pub signs_with: KeyId,
    /// The first, if it has several.
    pub verifying_file: CertLocation,
    pub accepts: Vec<KeyId>,
}

/// A process that reads its certificates only when it starts.
pub struct RunningProcess {
    pub subject: String,
    /// By its node's clock, like the times of the files.
    pub started: Timestamp,
    pub files: Vec<Entry>,
}

/// A root CA rotation that has not completed.
pub struct UnfinishedRotation {
    pub description: String,
    /// The CA that it replaces, if it replaces one.
    pub ca_kind: Option<CaKind>,
    /// The CAs that the rotation may have installed anywhere. It is empty if they are not known.
    pub cas: Bundle,
}

#[derive(Debug, Clone, Default)]
pub struct CertLocation {
    /// Locations sort by rank first, so that a finding names the best place to fix the problem.
    pub rank: Rank,
    pub subject: String,
    /// The part of the subject that holds the certificate, such as a key of a Secret.
    pub field: Option<String>,
    pub location: Option<Location>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    /// A CA's own file on a control-plane host.
    Origin,
    #[default]
    File,
    Served,
    RootConfigMap,
    Object,
    /// A copy that is generated from another source, or embedded in another file.
    Copy,
}

#[derive(Debug, Clone, Default)]
pub struct CertSource {
    pub place: CertLocation,
    pub role: Role,
    /// For a `Role::Identity`, the leaf certificate comes first.
    pub certificates: Vec<Certificate>,
    pub key: Option<KeyId>,
    pub ca_group: Option<CaGroup>,
    /// The CAs stored with the certificate, and whether they are known to be meant as its issuers.
    pub given_cas: Option<(Bundle, bool)>,
    pub renewal: Renewal,
    /// For a served certificate, this is the file that it should come from, and the certificate in that file.
    pub on_disk: Option<(String, Certificate)>,
    /// For a caBundle, the name of the Service that it must verify, such as `webhook.shop.svc`.
    pub trusts_service: Option<String>,
    /// It is empty if that is not known.
    pub used_as: &'static [TlsSide],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TlsSide {
    Server,
    Client,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// A certificate and its chain.
    #[default]
    Identity,
    /// CAs to trust.
    Trust,
    /// CAs to trust, in the file that this host's other certificates are issued from.
    Issuer,
    /// CAs to trust, in a place where a cluster may validly use a completely different CA.
    TrustOrSeparate,
}

/// Identifies a group of certificate sources that must agree on their CAs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct CaGroup {
    /// The pki folder of a copy of /etc/kubernetes, so that each copy is checked separately. It is empty for
    /// the live cluster.
    pub copy_folder: String,
    pub ca_kind: CaKind,
    pub node: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum CaKind {
    Cluster,
    FrontProxy,
    Etcd,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub enum Renewal {
    #[default]
    ByHand,
    Automatic {
        by: String,
        due: Timestamp,
    },
    /// Nothing verifies it, as with a kubelet's self-signed certificate.
    NotNeeded,
}

impl Observation {
    pub fn add(&mut self, entry: Entry, mut cert_source: CertSource) {
        if let Some(problem) = &entry.problem {
            self.unreadable(&cert_source.place, problem);
        }
        let leaf = entry.leaf().cloned().filter(|_| cert_source.role == Role::Identity);
        cert_source.certificates = Bundle::from_iter(leaf.into_iter().chain(entry.certificates)).to_vec();
        cert_source.key = entry.key;
        self.cert_sources.extend((!cert_source.certificates.is_empty()).then_some(cert_source));
    }

    pub fn add_token_keys(
        &mut self,
        keys: &TokenKeys,
        copy_folder: &str,
        place_of: impl Fn(&str) -> CertLocation,
    ) {
        let mut read = |file: &KeyFile| {
            file.keys.clone().inspect_err(|problem| self.unreadable(&place_of(&file.path), problem)).ok()
        };
        let signing = read(&keys.signing).and_then(|keys| keys.into_iter().next());
        let accepted: Option<Vec<_>> = keys.verifying.iter().map(read).collect();
        if let (Some(signs_with), Some(accepted), Some(first)) = (signing, accepted, keys.verifying.first()) {
            self.token_issuers.push(TokenIssuer {
                copy_folder: copy_folder.to_owned(),
                signing_file: place_of(&keys.signing.path),
                signs_with,
                verifying_file: place_of(&first.path),
                accepts: accepted.concat(),
            });
        }
    }

    /// A CA that the cluster still publishes is not retired, whatever a record says.
    pub fn retired_cas(&self) -> Bundle {
        let current = self.current_cas();
        if current.is_empty() { Bundle::default() } else { self.rotated_cas.without(&current) }
    }

    pub fn current_cas(&self) -> Bundle {
        let mut published =
            self.cert_sources.iter().filter(|cert_source| cert_source.place.rank == Rank::RootConfigMap);
        published
            .find(|cert_source| cert_source.place.subject.contains("/kube-system/"))
            .map(CertSource::bundle)
            .unwrap_or_default()
    }

    pub fn skip(&mut self, kind: &str, place: &CertLocation, why: &str, remedy: &str) {
        self.skipped.push(place.skipped(kind, why, remedy));
    }

    pub fn unreadable(&mut self, place: &CertLocation, cause: &str) {
        let remedy =
            "Fix this error, then run the audit again. Until then, the certificates there are not checked.";
        self.findings.push(place.finding(
            "certs.unreadable",
            Severity::Unknown,
            format!("Cannot read {place}: {cause}"),
            remedy,
        ));
    }
}

impl CertLocation {
    pub fn new(rank: Rank, subject: impl Into<String>) -> Self {
        Self { rank, subject: subject.into(), field: None, location: None }
    }

    pub fn at(&self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self.clone() }
    }

    /// The object or file that it is a field of, or else its folder.
    pub fn container(&self) -> &str {
        let is_a_whole_file = self.field.is_none() && self.subject.starts_with("file/");
        self.subject.rsplit_once('/').filter(|_| is_a_whole_file).map_or(&self.subject, |(folder, _)| folder)
    }

    /// Whether it is a field that Kubernetes gives a meaning, and hands to a client or a server by itself.
    pub fn is_read_by_kubernetes(&self) -> bool {
        self.field.as_ref().is_some_and(|field| field == "tls.crt" || field.starts_with("caBundle"))
    }

    /// One level further into the field.
    pub fn within(&self, key: &str) -> Self {
        self.at(self.field.as_ref().map_or(key.to_owned(), |field| format!("{field} > {key}")))
    }

    pub fn skipped(&self, kind: &str, why: &str, remedy: &str) -> Skipped {
        Skipped::one(kind, &self.subject, why).with_remedy(remedy).at(self.location.clone())
    }

    /// Sorts kube-system first. Every cluster has it, so a finding's subject stays the same when other
    /// namespaces are created or deleted.
    pub fn order(&self) -> (Rank, bool, &str) {
        (self.rank, !self.subject.contains("/kube-system/"), &self.subject)
    }

    pub fn finding(&self, code: &str, severity: Severity, message: String, remedy: &str) -> Finding {
        // Two environments' files may each define the subject.
        let item = self.location.as_ref().map(|it| format!("{} {}", self.subject, it.to_edit().0));
        let finding = Finding::new(code, severity, &self.subject, message, remedy).standing_for(item);
        Finding { location: self.location.clone(), ..finding }
    }
}

impl std::fmt::Display for CertLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.subject)?;
        self.field.as_ref().map_or(Ok(()), |field| write!(f, " ({field})"))
    }
}

impl CertSource {
    pub fn new(place: CertLocation, role: Role, ca_group: Option<CaGroup>) -> Self {
        Self { place, role, ca_group, ..Self::default() }
    }

    pub fn used_as(self, used_as: &'static [TlsSide]) -> Self {
        Self { used_as, ..self }
    }

    pub fn leaf(&self) -> Option<&Certificate> {
        self.certificates.first().filter(|_| self.role == Role::Identity)
    }

    pub fn bundle(&self) -> Bundle {
        self.certificates.iter().cloned().collect()
    }

    pub fn is_verified_by(&self, cas: &Bundle) -> bool {
        self.leaf().is_some_and(|leaf| cas.verifies(leaf, &self.certificates[1..]))
    }

    pub fn has_wrong_key(&self) -> bool {
        self.key.as_ref().is_some_and(|key| !self.certificates.iter().any(|own| own.key_id == *key))
    }
}

impl CaGroup {
    pub fn live(ca_kind: CaKind) -> Option<Self> {
        Some(Self { copy_folder: String::new(), ca_kind, node: None })
    }
}
