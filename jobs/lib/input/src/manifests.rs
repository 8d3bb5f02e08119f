//! Other programs' YAML and JSON. An error never quotes the input, which may hold a key.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use crate::limits;

pub struct Document {
    /// The number of the document's first line that is neither blank nor a comment, counted from 1.
    pub line: usize,
    pub content: Result<Value, String>,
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
        let content = serde_json::from_str(piece)
            .or_else(|_| serde_saphyr::from_str_with_options(piece, limits::of(piece)));
        let content = content.map_err(|error| {
            let (row, column) =
                error.location().map_or((0, 1), |at| ((at.line() as usize).saturating_sub(1), at.column()));
            let message = error.without_snippet().to_string().to_lowercase();
            let cause = match piece.lines().nth(row).unwrap_or_default() {
                _ if message.contains("duplicate") => "repeats a key",
                _ if limits::caused(&error) => limits::EXCEEDED,
                text if text.contains("{{") => "is a template that has not been rendered",
                text if text.contains('\t') => "is not valid YAML: indent with spaces, not tabs",
                _ => "is not valid YAML",
            };
            format!("line {} {cause} (column {column})", first_line + row)
        });
        (content != Ok(Value::Null)).then_some(Document {
            line,
            content,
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
    fn words_that_kubernetes_would_take_for_booleans_stay_text() {
        let value = json!({"name": "no", "long": "A".repeat(500), "empty": {}});
        assert_eq!(only_document(&to_yaml(&value).unwrap()).unwrap(), value);
    }
}
