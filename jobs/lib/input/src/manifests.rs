//! Other programs' YAML and JSON. An error never quotes the input, which may hold a key.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use crate::limits;

pub const ENCRYPTED: &str = "SOPS";
pub const NOT_SUBSTITUTED: &str = "not yet substituted";

pub struct Document {
    /// The number of the document's first line that is neither blank nor a comment, counted from 1.
    pub line: usize,
    pub content: Result<Value, String>,
    /// The line of the first key that is repeated in its mapping. As with kubectl, the last value is used.
    pub repeated_key: Option<usize>,
    /// Where each item starts, if it is a List in block YAML.
    pub item_lines: Vec<usize>,
    /// The template named in the `# Source:` line that Helm puts above the document.
    pub template: Option<String>,
    /// The namespace in the last `# Namespace:` line above the document. Helm does not write a release's
    /// namespace into its objects.
    pub namespace: Option<String>,
}

/// Empty documents are left out, and a broken one does not hide those after it.
pub fn documents(text: &str) -> impl Iterator<Item = Document> {
    let is_content = |line: &str| !line.trim().is_empty() && !line.trim_start().starts_with(['#', '%']);
    let mut namespace = None;
    pieces(text).into_iter().filter_map(move |(first_line, piece)| {
        let heading = |label: &str| {
            let comments = piece.lines().take_while(|line| !is_content(line));
            comments.filter_map(|line| Some(line.strip_prefix(label)?.trim().to_owned())).last()
        };
        namespace = heading("# Namespace: ").or(namespace.take());
        let line = first_line + piece.lines().position(is_content)?;
        let row_of = |error: &serde_saphyr::Error| {
            error.location().map_or(0, |at| (at.line() as usize).saturating_sub(1))
        };
        let mut repeated_key = None;
        // kubectl also reads JSON objects one after another, as `jq -c` prints them.
        let several = |_| {
            serde_json::Deserializer::from_str(piece)
                .into_iter::<serde_json::Map<_, _>>()
                .map(|it| it.map(Value::Object))
                .collect()
        };
        let content = serde_json::from_str(piece).or_else(several).or_else(|_: serde_json::Error| {
            let mut options = limits::of(piece);
            match serde_saphyr::from_str_with_options(piece, options.clone()) {
                Err(error) if error.without_snippet().to_string().to_lowercase().contains("duplicate") => {
                    repeated_key = Some(first_line + row_of(&error));
                    options.duplicate_keys = DuplicateKeyPolicy::LastWins;
                    serde_saphyr::from_str_with_options(piece, options)
                }
                parsed => parsed,
            }
        });
        let content = content.map_err(|error| {
            let cause = match piece.lines().nth(row_of(&error)).unwrap_or_default() {
                _ if limits::caused(&error) => limits::EXCEEDED,
                text if text.contains("{{") => "is a template that has not been rendered",
                text if text.contains('\t') => "is not valid YAML: indent with spaces, not tabs",
                _ => "is not valid YAML",
            };
            let column = error.location().map_or(1, |at| at.column());
            format!("line {} {cause} (column {column})", first_line + row_of(&error))
        });
        (content != Ok(Value::Null)).then_some(Document {
            line,
            content,
            repeated_key,
            item_lines: item_lines(piece, first_line),
            template: heading("# Source: "),
            namespace: namespace.clone(),
        })
    })
}

/// Returns the objects of a document with their kinds and lines: the document itself, or the items of a List
/// or an array.
pub fn objects<'a>(
    content: &'a Value,
    line: usize,
    item_lines: &[usize],
) -> Vec<(&'a str, &'a Value, usize)> {
    let kind = content["kind"].as_str().unwrap_or_default();
    let items = content["items"].as_array().filter(|_| kind.ends_with("List")).or(content.as_array());
    let Some(items) = items else { return vec![(kind, content, line)] };
    let lines = item_lines.iter().copied().chain(std::iter::repeat(line));
    let kind_of = |item: &'a Value| item["kind"].as_str().unwrap_or(kind.trim_end_matches("List"));
    items.iter().zip(lines).map(|(item, line)| (kind_of(item), item, line)).collect()
}

pub fn only_document(text: &str) -> Result<Value, String> {
    let mut all = documents(text);
    match (all.next(), all.next()) {
        (Some(only), None) => only.content,
        (None, _) => Err("it is empty".to_owned()),
        (_, Some(second)) => Err(format!("line {} starts a second YAML document", second.line)),
    }
}

/// One key of a Secret. An empty one is a placeholder for a controller to fill, and counts as absent.
pub fn secret_entry(secret: &Value, key: &str) -> Option<Result<Vec<u8>, String>> {
    let plain = secret["stringData"][key].as_str().map(|text| Ok(text.as_bytes().to_vec()));
    plain
        .or(secret["data"][key].as_str().map(from_base64))
        .filter(|content| content.as_ref() != Ok(&Vec::new()))
}

/// Why a value is not yet what the cluster will get, if a later tool decrypts it or fills it in.
pub fn placeholder(value: &str) -> Option<&'static str> {
    // Vault's webhook, helm-secrets and vals, and Argo CD's Vault plugin.
    const PREFIXES: [&str; 3] = ["vault:", "ref+", "<"];
    // envsubst and Flux, kustomize and make, Go and Jinja templates, and token replacement in CI.
    const MARKERS: [&str; 6] = ["${", "$(", "{{", "#{", "<path:", "%%"];
    let value = value.trim();
    let is_variable =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if value.starts_with("ENC[") {
        return Some(ENCRYPTED);
    }
    let is_placeholder = PREFIXES.iter().any(|prefix| value.starts_with(prefix))
        || MARKERS.iter().any(|marker| value.contains(marker))
        || value.strip_prefix('$').is_some_and(is_variable)
        || value.strip_prefix("__").and_then(|rest| rest.strip_suffix("__")).is_some_and(is_variable);
    (is_placeholder && !value.contains("-----BEGIN ")).then_some(NOT_SUBSTITUTED)
}

/// Like `placeholder`, for one key of a Secret. A placeholder may be in base64 too.
pub fn secret_placeholder(secret: &Value, key: &str) -> Option<&'static str> {
    let written = secret["stringData"][key].as_str().or(secret["data"][key].as_str())?;
    placeholder(written).or_else(|| placeholder(str::from_utf8(&from_base64(written).ok()?).ok()?))
}

pub fn from_base64(text: &str) -> Result<Vec<u8>, String> {
    STANDARD.decode(text.replace(char::is_whitespace, "")).map_err(|_| "it is not base64".to_owned())
}

/// A long value stays on one line, as kubeadm writes it, because scripts read kubeconfigs with grep.
pub fn to_yaml(value: &Value) -> Result<String, String> {
    serde_saphyr::to_string_with_options(value, serde_saphyr::ser_options! { prefer_block_scalars: false })
        .map_err(|_| "it cannot be written as YAML".to_owned())
}

fn item_lines(text: &str, first_line: usize) -> Vec<usize> {
    let after_the_key =
        text.lines().zip(first_line..).skip_while(|(line, _)| line.trim_end() != "items:").skip(1);
    let mut entries = after_the_key.filter_map(|(line, number)| {
        let rest = line.trim_start();
        (rest.starts_with("- ") || rest == "-").then_some((line.len() - rest.len(), number))
    });
    let Some((indent, first)) = entries.next() else { return Vec::new() };
    [first].into_iter().chain(entries.filter(|(own, _)| *own == indent).map(|(_, number)| number)).collect()
}

/// Splits the text at `---` and `...`. YAML allows these markers at the start of a line only between
/// documents.
fn pieces(text: &str) -> Vec<(usize, &str)> {
    let mut pieces = Vec::new();
    let mut start = (1, 0);
    let mut offset = 0;
    for (line, number) in text.split_inclusive('\n').zip(1..) {
        let rest = line.strip_prefix("---").or(line.strip_prefix("..."));
        if rest.is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            pieces.push((start.0, &text[start.1..offset]));
            start = (number, offset + 3);
        }
        offset += line.len();
    }
    pieces.push((start.0, &text[start.1..]));
    pieces
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn documents_have_their_lines_and_a_broken_one_quotes_nothing() {
        let text = "---\n# one\na: 1\n---\n\n--- # three\nkey: \"SECRET\n  b: [\n---\n{\"c\": 2}";
        let read: Vec<_> = documents(text).map(|document| (document.line, document.content)).collect();
        assert_eq!(
            (&read[0], &read[2], read.len()),
            (&(3, Ok(json!({"a": 1}))), &(10, Ok(json!({"c": 2}))), 3)
        );
        assert!(read[1].1.as_ref().is_err_and(|problem| !problem.contains("SECRET")));
    }

    #[test]
    fn a_template_is_of_one_document_and_a_namespace_of_all_that_follow() {
        let text = "a: 0\n---\n# Namespace: shop\n---\n# Source: c/templates/a.yaml\r\na: 1\n# Source: no\n---\na: 2";
        let read = Vec::from_iter(documents(text).map(|document| (document.template, document.namespace)));
        let [template, shop] = ["c/templates/a.yaml", "shop"].map(|text| Some(text.to_owned()));
        assert_eq!(read, [(None, None), (template, shop.clone()), (None, shop)]);
    }

    #[test]
    fn the_last_of_a_repeated_key_wins() {
        let document = documents("---\na:\n  b: {c: 1}\n  b: {d: 2}\n").next().unwrap();
        assert_eq!((document.content, document.repeated_key), (Ok(json!({"a": {"b": {"d": 2}}})), Some(4)));
    }

    #[test]
    fn words_that_kubernetes_would_take_for_booleans_stay_text() {
        let value = json!({"name": "no", "long": "A".repeat(500), "empty": {}});
        assert_eq!(only_document(&to_yaml(&value).unwrap()).unwrap(), value);
    }
}
