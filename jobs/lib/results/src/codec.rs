//! Encodes and decodes results.

use std::borrow::Cow;

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, value::RawValue};

use crate::{Run, SCHEMA_VERSION, certs::CertsData, formats::Format, text};

/// Many times the result of a 5,000-node audit.
pub const MAX_RESULT_BYTES: usize = 32 << 20;

/// Wide enough for the measurements of one node, or one edge, to be one line of a diff.
const LINE_WIDTH: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error(
        "it has result schema {0}, and this keelwatch reads up to schema {SCHEMA_VERSION}: \
         upgrade keelwatch to read it"
    )]
    NewerSchema(u64),
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it is larger than the limit of {} MiB", MAX_RESULT_BYTES >> 20)]
    TooLarge,
}

/// Any file of the results repo that has a `schema`.
pub fn decode_document<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let json = to_text(bytes)?;
    refuse_newer(schema_of(&json))?;
    serde_json::from_str(&json).map_err(|error| DecodeError::Damaged(error.to_string()))
}

fn to_text(bytes: &[u8]) -> Result<Cow<'_, str>, DecodeError> {
    if bytes.len() > MAX_RESULT_BYTES {
        return Err(DecodeError::TooLarge);
    }
    text::decode(bytes).map_err(DecodeError::Damaged)
}

/// A newer schema may have any shape, so its number is read on its own.
fn schema_of(json: &str) -> Option<u64> {
    #[derive(Deserialize)]
    struct Version {
        schema: u64,
    }

    serde_json::from_str::<Version>(json).ok().map(|version| version.schema)
}

fn refuse_newer(schema: Option<u64>) -> Result<(), DecodeError> {
    schema
        .filter(|schema| *schema > SCHEMA_VERSION.into())
        .map_or(Ok(()), |schema| Err(DecodeError::NewerSchema(schema)))
}

impl Run {
    /// One result, or the array that `-o json` prints.
    pub fn decode_all(bytes: &[u8]) -> Result<Vec<Self>, DecodeError> {
        let json = to_text(bytes)?;
        if !json.trim_start().starts_with('[') {
            return Ok(vec![Self::decode(bytes)?]);
        }
        let each: Vec<&RawValue> =
            serde_json::from_str(&json).map_err(|error| DecodeError::Damaged(error.to_string()))?;
        let numbered = |number: usize, error| match error {
            DecodeError::Damaged(cause) => DecodeError::Damaged(format!("in result {number}: {cause}")),
            other => other,
        };
        each.iter()
            .zip(1..)
            .map(|(one, number)| Self::decode(one.get().as_bytes()).map_err(|e| numbered(number, e)))
            .collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, DecodeError> {
        let json = to_text(bytes)?;
        let parsed = serde_json::from_str::<Self>(&json);
        refuse_newer(parsed.as_ref().map_or_else(|_| schema_of(&json), |run| Some(run.schema.into())))?;
        let run = parsed.map_err(|error| DecodeError::Damaged(error.to_string()))?;
        if let Some(format) = Format::of_job(run.job.as_str()) {
            (format.validate)(&run.data).map_err(|error| DecodeError::Damaged(format!("data: {error}")))?;
        }
        Ok(run)
    }

    pub fn encode(&self) -> String {
        let mut out = String::new();
        self.write(&mut out, 0);
        out + "\n"
    }

    /// Returns `None` if it is too large to read back. A certificate audit first leaves out healthy certificates.
    pub fn encode_for_storage(&self) -> Option<String> {
        const LISTED_CERTIFICATES: [usize; 3] = [10_000, 1_000, 0];
        let fits = |json: &String| json.len() <= MAX_RESULT_BYTES;
        Some(self.encode()).filter(fits).or_else(|| {
            let mut data: CertsData = self.data_of()?;
            let mut shortened = LISTED_CERTIFICATES.into_iter().map(|count| {
                data.keep_most_urgent(count);
                Self { data: serde_json::json!(data).into(), ..self.clone() }.encode()
            });
            shortened.find(fits)
        })
    }

    /// The array that `-o json` prints.
    pub fn encode_all(runs: &[Self]) -> String {
        let mut out = "[".to_owned();
        for (index, run) in runs.iter().enumerate() {
            out.push_str(if index == 0 { "\n  " } else { ",\n  " });
            run.write(&mut out, 1);
        }
        out + if runs.is_empty() { "]\n" } else { "\n]\n" }
    }

    /// `data` is written in place, without a copy.
    fn write(&self, out: &mut String, depth: usize) {
        let envelope = serde_json::json!(Self { data: Default::default(), ..self.clone() });
        // An empty `skipped` is a claim, which only a run that says what it judged can make.
        let is_claimed = |key: &str| key != "skipped" || !self.judged.is_empty() || !self.skipped.is_empty();
        let fields = envelope.as_object().into_iter().flatten().filter(|(key, _)| is_claimed(key));
        let fields = fields.map(|(key, field)| (label(key), if key == "data" { &*self.data } else { field }));
        write_members(out, ('{', fields.collect(), '}'), depth);
    }
}

/// Indented JSON in which a list or object that fits on a line stays on one.
pub fn to_reviewable_json(value: &impl Serialize) -> String {
    let value = serde_json::to_value(value).expect("result types have only string keys");
    let mut out = String::new();
    write_value(&mut out, &value, 0);
    out.push('\n');
    out
}

fn write_value(out: &mut String, value: &Value, depth: usize) {
    let Some((open, members, close)) = members(value) else {
        return out.push_str(&value.to_string());
    };
    if let Some(line) =
        one_line(value).filter(|line| members.is_empty() || depth > 0 && line.len() <= LINE_WIDTH)
    {
        return out.push_str(&line);
    }
    write_members(out, (open, members, close), depth);
}

fn write_members(out: &mut String, (open, members, close): (char, Vec<JsonMember>, char), depth: usize) {
    out.push(open);
    for (index, (label, member)) in members.iter().enumerate() {
        out.push_str(if index == 0 { "\n" } else { ",\n" });
        out.push_str(&"  ".repeat(depth + 1));
        out.push_str(label);
        write_value(out, member, depth + 1);
    }
    out.push('\n');
    out.push_str(&"  ".repeat(depth));
    out.push(close);
}

/// Returns `None` for a list of objects, whose entries each get their own line.
fn one_line(value: &Value) -> Option<String> {
    let Some((open, members, close)) = members(value) else { return Some(value.to_string()) };
    let parts = members.iter().map(|(label, member)| {
        if member.is_object() { None } else { Some(format!("{label}{}", one_line(member)?)) }
    });
    Some(format!("{open}{}{close}", parts.collect::<Option<Vec<_>>>()?.join(", ")))
}

fn label(key: &str) -> String {
    format!("{}: ", Value::from(key))
}

type JsonMember<'a> = (String, &'a Value);

fn members(value: &Value) -> Option<(char, Vec<JsonMember<'_>>, char)> {
    match value {
        Value::Array(items) => Some(('[', items.iter().map(|item| (String::new(), item)).collect(), ']')),
        Value::Object(fields) => {
            Some(('{', fields.iter().map(|(key, field)| (label(key), field)).collect(), '}'))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Severity, run::tests::run_at};

    fn example() -> Run {
        run_at("2026-12-25T09:00:00Z", &[Severity::Warn])
    }

    #[test]
    fn a_result_reads_the_same_however_it_was_saved() {
        let clean = example().encode();
        for saved in [
            clean.clone(),
            format!("\u{feff}{clean}"),
            clean.replace('\n', "\r\n"),
            format!("\n\n{clean}\n\n"),
            clean.trim_end().to_owned(),
            clean.replacen('{', "{\"added_later\": 1,", 1),
        ] {
            assert_eq!(Run::decode(saved.as_bytes()).unwrap(), example());
        }
    }

    #[test]
    fn a_newer_schema_is_not_called_damaged() {
        let same_shape = example().encode().replace("\"schema\": 1", "\"schema\": 2");
        for json in [same_shape.as_str(), r#"{"findings": 7, "schema": 2}"#] {
            let message = Run::decode(json.as_bytes()).unwrap_err().to_string();
            assert!(message.contains("schema 2") && message.contains("upgrade"), "{message}");
        }
    }

    #[test]
    fn damage_is_reported_with_its_place() {
        let message = Run::decode(&example().encode().as_bytes()[..40]).unwrap_err().to_string();
        assert!(message.contains("damaged") && message.contains("line 4"), "{message}");
    }

    #[test]
    fn a_result_cannot_name_a_path_outside_its_folder() {
        let json = example().encode().replace("\"prod\"", "\"../prod\"");
        assert!(matches!(Run::decode(json.as_bytes()), Err(DecodeError::Damaged(_))));
    }

    #[test]
    fn each_entry_of_a_list_of_objects_is_one_line() {
        let value = json!({"none": [], "nodes": [{"name": "a\"", "at": [1, 2]}, {"name": "b"}]});
        let expected = r#"{
  "none": [],
  "nodes": [
    {"name": "a\"", "at": [1, 2]},
    {"name": "b"}
  ]
}
"#;
        assert_eq!(to_reviewable_json(&value), expected);
    }
}
