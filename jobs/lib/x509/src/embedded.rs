//! Certificates inside text of any format: a kubeconfig, JSON, Helm values or a script.

use base64::{
    Engine, alphabet,
    engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig},
};

use crate::{Bundle, Certificate};

/// YAML may fold a line at the space that follows this.
const BEGIN: &str = "-----BEGIN";
const LABEL: &str = "CERTIFICATE-----";
const END: &str = "-----END";
/// No certificate, key or token is shorter than this in base64.
const MIN_ENCODED_CHARS: usize = 160;
/// Programs wrap base64 at 64 or 76 characters.
const MIN_WRAPPED_LINE: usize = 60;
/// A Secret's manifest in a ConfigMap may hold a kubeconfig, which encodes its certificates once more.
const MAX_ENCODINGS: usize = 2;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns each chain as a bundle, and the other CAs as one more. Each base64 value is searched on its own.
pub fn embedded_certificates(bytes: &[u8]) -> Vec<Bundle> {
    search(bytes, MAX_ENCODINGS)
}

fn search(bytes: &[u8], encodings_left: usize) -> Vec<Bundle> {
    if let Ok(only) = Certificate::from_der(bytes) {
        return vec![Bundle::from(&only)];
    }
    let text = unescaped(&String::from_utf8_lossy(bytes));
    let mut found = bundles_in_pem(&text);
    if encodings_left == 0 {
        return found;
    }
    let search_in = |value: &str| search(&decoded(value), encodings_left - 1);
    found.extend(unwrapped_values(&text).flat_map(search_in));
    for bundle in wrapped_values(&text).iter().flat_map(|value| search_in(value)) {
        if !found.contains(&bundle) {
            found.push(bundle);
        }
    }
    found
}

/// The text, followed by whatever is encoded in it, for a search that needs no structure.
pub fn with_base64_decoded(bytes: &[u8]) -> String {
    let text = unescaped(&String::from_utf8_lossy(bytes));
    let wrapped = wrapped_values(&text);
    let values = unwrapped_values(&text).chain(wrapped.iter().map(String::as_str));
    let inner = Vec::from_iter(values.filter_map(|value| String::from_utf8(decoded(value)).ok()));
    [text, inner.join("\n")].join("\n")
}

/// It is empty if the value is not base64. A single letter too many is no part of it.
fn decoded(value: &str) -> Vec<u8> {
    BASE64.decode(&value[..value.len() - usize::from(value.len() % 4 == 1)]).unwrap_or_default()
}

fn unwrapped_values(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter| !is_base64(letter)).filter(|word| word.len() >= MIN_ENCODED_CHARS)
}

fn is_base64(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || "+/".contains(letter)
}

/// JSON and quoted YAML may escape line breaks, `/` and `+`.
fn unescaped(text: &str) -> String {
    const ESCAPES: [(&str, &str); 7] = [
        ("\\n", "\n"),
        ("\\r", "\r"),
        ("\\/", "/"),
        ("\\u002B", "+"),
        ("\\u002b", "+"),
        ("\\u003D", "="),
        ("\\u003d", "="),
    ];
    // In quoted YAML, a backslash at the end of a line joins the next line to it.
    let joined = String::from_iter(text.split("\\\n").map(|line| line.trim_start_matches(' ')));
    ESCAPES.iter().fold(joined, |text, (escape, letter)| text.replace(escape, letter))
}

/// Base64 that is spread over several lines, and is not the body of a PEM block.
fn wrapped_values(text: &str) -> Vec<String> {
    let outside_pem = text.split(BEGIN).enumerate().filter_map(|(index, piece)| match index {
        0 => Some(piece),
        _ => Some(piece.split_once(END)?.1),
    });
    let stretches = outside_pem
        .flat_map(|piece| piece.split(|letter: char| !is_base64(letter) && !letter.is_whitespace()));
    let mut values = Vec::new();
    for stretch in stretches.filter(|stretch| stretch.len() >= MIN_ENCODED_CHARS) {
        let lines = Vec::from_iter(stretch.split_whitespace());
        let runs = lines.split_inclusive(|line| line.len() < MIN_WRAPPED_LINE);
        values.extend(runs.filter(|run| run.len() > 2).map(|run| run.concat()));
    }
    values
}

/// A CA belongs to a chain only if no other text lies between it and a certificate that is not a CA.
fn bundles_in_pem(text: &str) -> Vec<Bundle> {
    let mut runs = vec![Vec::new()];
    for block in text.split(BEGIN).skip(1) {
        runs.last_mut()
            .into_iter()
            .zip(certificate_in_block(block))
            .for_each(|(run, certificate)| run.push(certificate));
        let after = block.split_once(END).and_then(|(_, end)| end.split_once("-----")).unwrap_or_default().1;
        if !without_line_breaks(after).is_empty() {
            runs.push(Vec::new());
        }
    }
    let (cas, chains): (Vec<_>, Vec<_>) = runs.into_iter().partition(|run| run.iter().all(|own| own.is_ca));
    [cas.concat()].into_iter().chain(chains).filter(|run| !run.is_empty()).map(Bundle::from_iter).collect()
}

fn certificate_in_block(block: &str) -> Option<Certificate> {
    let block = without_line_breaks(block.split_once(END)?.0);
    Certificate::from_der(&BASE64.decode(block.strip_prefix(LABEL)?).ok()?).ok()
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
        let encoded = BASE64.encode(&pem);
        let lines = Vec::from_iter(encoded.as_bytes().chunks(76).map(String::from_utf8_lossy));
        let quoted = format!("ca: {pem:?}");
        let folded = Vec::from_iter(quoted.as_bytes().chunks(7).map(String::from_utf8_lossy)).join("\\\n  ");
        for wrapped in [
            folded.into(),
            json!({"config": json!({"ca": pem}).to_string()}).to_string().into(),
            format!("ca: >-\n  {}\nnext: 1", lines.join("\n  ")).into(),
            json!({"ca": lines.join("\n")}).to_string().into(),
            json!({"ca": pem}).to_string().replace('+', "\\u002B").replace('/', "\\/").into(),
            format!("ca: {pem:?}").replace(" CERT", "\\\n  \\ CERT").into(),
            format!("ca: {}", pem.replace(" CERT", "\n  CERT")).into(),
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
        assert_eq!(embedded_certificates(format!("{BEGIN} {LABEL}\n{}", "A".repeat(400)).as_bytes()), []);
    }
}
