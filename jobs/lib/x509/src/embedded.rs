//! Certificates inside text of any format: a kubeconfig, JSON, Helm values or a script.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use crate::{Bundle, Certificate};

const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END";
/// No certificate is shorter than this in base64.
const MIN_ENCODED_CHARS: usize = 200;
/// A Secret's manifest in a ConfigMap may hold a kubeconfig, which encodes its certificates once more.
const MAX_ENCODINGS: usize = 2;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns each chain as a bundle, and the other CAs as one more. Each base64 value is searched on its own.
pub fn embedded_certificates(bytes: &[u8]) -> Vec<Bundle> {
    search(bytes, MAX_ENCODINGS)
}

fn search(bytes: &[u8], encodings_left: usize) -> Vec<Bundle> {
    if let Ok(only) = Certificate::from_der(bytes) {
        return vec![Bundle::from(&only)];
    }
    let text = String::from_utf8_lossy(bytes);
    let mut found = bundles_in_pem(&text);
    if encodings_left > 0 {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"+/".contains(letter));
        for decoded in
            words.filter(|word| word.len() >= MIN_ENCODED_CHARS).flat_map(|word| BASE64.decode(word))
        {
            found.extend(search(&decoded, encodings_left - 1));
        }
    }
    found
}

/// A CA belongs to a chain only if no other text lies between it and a certificate that is not a CA.
fn bundles_in_pem(text: &str) -> Vec<Bundle> {
    let mut runs = vec![Vec::new()];
    for block in text.split(BEGIN).skip(1) {
        runs.last_mut()
            .into_iter()
            .zip(certificate_in_block(block))
            .for_each(|(run, certificate)| run.push(certificate));
        let after = block.split_once("CERTIFICATE-----").unwrap_or_default().1;
        if !without_line_breaks(after).is_empty() {
            runs.push(Vec::new());
        }
    }
    let (cas, chains): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.iter().all(|own| own.is_ca));
    [cas.concat()].into_iter().chain(chains).filter(|run| !run.is_empty()).map(Bundle::from_iter).collect()
}

fn certificate_in_block(block: &str) -> Option<Certificate> {
    Certificate::from_der(&BASE64.decode(without_line_breaks(block.split_once(END)?.0)).ok()?).ok()
}

/// The lines may be indented, as in YAML, or joined by escapes, as in JSON.
pub(crate) fn without_line_breaks(text: &str) -> String {
    let text = text.replace("\\n", "").replace("\\r", "");
    text.chars().filter(|letter| !letter.is_whitespace() && *letter != '\\').collect()
}

#[cfg(test)]
mod tests {
    use keelwatch_testkit::openssl::{EC, OpenSsl};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_certificate_is_found_however_it_is_wrapped() {
        let ssl = OpenSsl::new();
        ssl.ca("ca", "/CN=ca", 30, EC);
        let pem = ssl.text("ca.crt");
        let ca = Bundle::read(pem.as_bytes()).unwrap();
        let kubeconfig = format!("certificate-authority-data: {}\n", BASE64.encode(format!("# a\n{pem}")));
        for wrapped in [
            pem.clone().into_bytes(),
            ca[0].der.clone(),
            format!("ca: |\n  {}", pem.replace('\n', "\r\n  ")).into(),
            json!({"ca": pem}).to_string().into(),
            json!({"tlsClientConfig": {"caData": BASE64.encode(&pem)}}).to_string().into(),
            format!("data:\n  value: {}\n", BASE64.encode(&kubeconfig)).into(),
            kubeconfig.into(),
        ] {
            assert_eq!(embedded_certificates(&wrapped), std::slice::from_ref(&ca));
        }
        ssl.leaf("leaf", "ca", "/CN=leaf", 20, "basicConstraints=CA:FALSE");
        let sizes = |text: String| {
            Vec::from_iter(embedded_certificates(text.as_bytes()).iter().map(|bundle| bundle.len()))
        };
        assert_eq!(sizes(ssl.text("leaf.crt") + &pem), [2]);
        assert_eq!(sizes(json!({"cert": ssl.text("leaf.crt"), "ca": pem}).to_string()), [1, 1]);
        assert_eq!(embedded_certificates(format!("{BEGIN}\n{}", "A".repeat(400)).as_bytes()), []);
    }
}
