//! What was seen, as plain data: each place that holds certificates, and what it holds them for.

use jiff::Timestamp;
use keelwatch_node_files::Entry;
use keelwatch_results::{Finding, Location, Severity};
use keelwatch_x509::{Bundle, Certificate, KeyId};

#[derive(Default)]
pub struct Observation {
    pub cert_sources: Vec<CertSource>,
    /// What could not be read.
    pub findings: Vec<Finding>,
    pub measured: Vec<String>,
    pub notes: Vec<String>,
    pub rotation: Option<Rotation>,
}

/// A root CA rotation that has not completed.
pub struct Rotation {
    pub description: String,
    /// The CAs that it may have put anywhere. Empty where that is not known.
    pub cas: Bundle,
}

#[derive(Debug, Clone, Default)]
pub struct CertLocation {
    /// Sorts first, so that a finding names the place where the fault can be mended.
    pub rank: Rank,
    pub subject: String,
    /// Within the subject, such as a key of a Secret.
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
    /// A copy that something else makes, or that is embedded.
    Copy,
}

#[derive(Debug, Clone, Default)]
pub struct CertSource {
    pub place: CertLocation,
    pub role: Role,
    /// For a `Role::Identity`, its own comes first.
    pub certificates: Vec<Certificate>,
    pub key: Option<KeyId>,
    pub family: Option<Family>,
    /// The CAs that are kept with it, and whether they are known to be its issuer's.
    pub given_cas: Option<(Bundle, bool)>,
    pub renewal: Renewal,
    /// For what is served: the file that it should come from, and the certificate there.
    pub on_disk: Option<(String, Certificate)>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// A certificate and its chain.
    #[default]
    Identity,
    /// CAs to trust.
    Trust,
    /// The same, in the file that this host's other certificates are issued from.
    Issuer,
    /// The same, where a cluster may rightly use a wholly different CA.
    TrustOrSeparate,
}

/// Holdings that must agree.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Family {
    /// Empty for the live cluster. Each copy of /etc/kubernetes has its own.
    pub realm: String,
    pub authority: Authority,
    pub node: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Authority {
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

    /// Every cluster has kube-system, so a finding that names it keeps its subject as namespaces come and go.
    pub fn order(&self) -> (Rank, bool, &str) {
        (self.rank, !self.subject.contains("/kube-system/"), &self.subject)
    }

    pub fn finding(&self, code: &str, severity: Severity, message: String, remedy: &str) -> Finding {
        Finding {
            location: self.location.clone(),
            ..Finding::new(code, severity, &self.subject, message, remedy)
        }
    }
}

impl std::fmt::Display for CertLocation {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.subject)?;
        self.field.as_ref().map_or(Ok(()), |field| write!(f, " ({field})"))
    }
}

impl CertSource {
    pub fn new(place: CertLocation, role: Role, family: Option<Family>) -> Self {
        Self { place, role, family, ..Self::default() }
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

impl Family {
    pub fn live(authority: Authority) -> Option<Self> {
        Some(Self { realm: String::new(), authority, node: None })
    }
}
