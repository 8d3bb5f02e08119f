//! The `data` of a certificate audit.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    RunData, Status,
    data::{Figures, figure, list},
};

pub const JOB: &str = "certs";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertsData {
    /// The time at which they were judged.
    pub at: Timestamp,
    /// Each distinct certificate, in the order of the places where they are.
    pub certificates: Vec<CertificateRecord>,
    /// How many more were judged, and left out because the result was too large to store.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unlisted: Option<usize>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

impl RunData for CertsData {
    const JOB: &'static str = JOB;

    fn figures(data: &Value) -> Figures {
        let time = |value: &Value| Timestamp::deserialize(value).ok();
        let all = list(data, "certificates");
        let first_end = all.iter().filter_map(|own| time(&own["not_after"])).min();
        let left = first_end
            .zip(time(&data["at"]))
            .map(|(end, at)| end.duration_since(at).as_secs().div_euclid(86_400));
        let count = all.len() as u64 + data["unlisted"].as_u64().unwrap_or(0).min(u32::MAX.into());
        [figure("certificates", [count]), figure("fewest_days_left", left)].into_iter().flatten().collect()
    }
}

impl CertsData {
    /// Keeps those that matter most, in their order: those with a problem, then CAs, then the next to expire.
    pub fn keep_most_urgent(&mut self, count: usize) {
        let mut ranked = Vec::from_iter(std::mem::take(&mut self.certificates).into_iter().enumerate());
        ranked.sort_by_key(|(_, it)| (std::cmp::Reverse(it.status), !it.ca, it.not_after));
        self.unlisted = Some(self.unlisted.unwrap_or(0) + ranked.len().saturating_sub(count));
        ranked.truncate(count);
        ranked.sort_by_key(|(position, _)| *position);
        self.certificates = ranked.into_iter().map(|(_, record)| record).collect();
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{MAX_RESULT_BYTES, Name, Run, testing};

    #[test]
    fn a_result_that_is_too_large_is_stored_without_its_least_urgent_certificates() {
        let record = |number: i64| CertificateRecord {
            subject: number.to_string(),
            issuer: "x".repeat(MAX_RESULT_BYTES / 10_000),
            sha256: String::new(),
            id: String::new(),
            not_before: Timestamp::UNIX_EPOCH,
            not_after: testing::hour(number),
            sans: Vec::new(),
            key_type: String::new(),
            ca: false,
            signed_by: None,
            status: if number == 11_999 { Status::Fail } else { Status::Pass },
            found_in: Vec::new(),
            places: 1,
        };
        let certificates = (0..12_000).map(record).collect();
        let data = CertsData { at: testing::hour(0), certificates, unlisted: None, notes: Vec::new() };
        let run =
            Run { job: Name::resembling(JOB), data: serde_json::json!(data).into(), ..testing::run(0, &[]) };
        let stored: CertsData =
            Run::decode(run.encode_for_storage().unwrap().as_bytes()).unwrap().data_of().unwrap();
        let last_two = Vec::from_iter(stored.certificates[998..].iter().map(CertificateRecord::name));
        assert_eq!((stored.unlisted, last_two), (Some(11_000), vec!["998", "11999"]));
    }
}
