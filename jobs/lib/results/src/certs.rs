//! The `data` of a certificate audit.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RunData;
use crate::Status;

pub const JOB: &str = "certs";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertsData {
    /// The time at which they were judged.
    pub at: Timestamp,
    /// Each distinct certificate, in the order of the places where they are.
    pub certificates: Vec<CertificateRecord>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl RunData for CertsData {
    const JOB: &'static str = JOB;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertificateRecord {
    pub subject: String,
    pub issuer: String,
    /// Of its DER. This is what tells certificates apart.
    pub sha256: String,
    /// As StarlingX shows it: a hash of the issuer, a dash, and the serial in decimal.
    pub id: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub sans: Vec<String>,
    pub key_type: String,
    pub ca: bool,
    /// The `sha256` of the certificate that signed it, if that was found. A root has its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed_by: Option<String>,
    /// By its dates alone.
    pub status: Status,
    /// The subjects of the first 50 places that hold it.
    pub found_in: Vec<String>,
    /// How many places hold it.
    pub places: usize,
}

impl CertificateRecord {
    /// A certificate may have no subject.
    pub fn name(&self) -> &str {
        let mut names = [&self.subject].into_iter().chain(&self.sans).chain([&self.sha256]);
        names.find(|name| !name.is_empty()).map_or("", String::as_str)
    }

    /// The result is negative once the certificate has expired.
    pub fn days_left(&self, at: Timestamp) -> i64 {
        self.not_after.duration_since(at).as_secs().div_euclid(86_400)
    }

    /// Returns the first place that holds the certificate, and how many more there are.
    pub fn place(&self) -> String {
        let first = self.found_in.first().cloned().unwrap_or_default();
        if self.places > 1 { format!("{first} and {} more", self.places - 1) } else { first }
    }
}
