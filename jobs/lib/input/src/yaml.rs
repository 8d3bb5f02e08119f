//! keelwatch's own YAML files. An error is ":LINE:COLUMN: cause", to follow the file's name.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use crate::{closest, limits, suggestion};

const SEVERAL_DOCUMENTS: &str = ": it holds more than one YAML document";

/// Returns the section in which a misplaced key belongs.
pub type Locate = fn(&str) -> Option<String>;

/// One segment of the path to a value.
#[derive(Debug, Clone, Copy)]
pub enum PathSegment {
    Key(&'static str),
    Index(usize),
}

/// Parses the only document that is not empty.
pub fn parse<T: DeserializeOwned>(yaml: &str, locate: Locate) -> Result<Option<T>, String> {
    limits::check(yaml)?;
    let mut found = None;
    for document in serde_yaml::Deserializer::from_str(yaml) {
        match Option::<T>::deserialize(document) {
            Ok(None) => {}
            Ok(Some(value)) if found.is_none() => found = Some(value),
            Ok(Some(_)) => return Err(SEVERAL_DOCUMENTS.to_owned()),
            Err(error) if is_merge_key_or_quoted_number(&error, yaml) => {
                return parse_leniently(yaml, locate);
            }
            Err(error) => return Err(describe(&error, yaml, locate)),
        }
    }
    Ok(found)
}

/// serde_yaml gives the better messages, with the path to the value, but reads neither of these.
fn is_merge_key_or_quoted_number(error: &serde_yaml::Error, yaml: &str) -> bool {
    let message = error.to_string();
    let quoted = message.split_once("invalid type: string \"").and_then(|(_, rest)| rest.split_once('"'));
    yaml.contains("<<:") || quoted.is_some_and(|(text, _)| text.parse::<f64>().is_ok())
}

fn parse_leniently<T: DeserializeOwned>(yaml: &str, locate: Locate) -> Result<Option<T>, String> {
    let mut all = serde_saphyr::from_multiple_with_options(yaml, limits::of(yaml)).map_err(|error| {
        let place = error.location().map_or(String::new(), |at| format!(":{}:{}", at.line(), at.column()));
        let message = error.without_snippet().to_string();
        let message = message.split(" at line ").next().unwrap_or_default();
        format!("{place}: {}", with_suggestion(message, locate).as_deref().unwrap_or(message))
    })?;
    if all.len() > 1 { Err(SEVERAL_DOCUMENTS.to_owned()) } else { Ok(all.pop()) }
}

/// Returns ":LINE:COLUMN" of a value, for an error that is found only after the whole file is parsed.
pub fn place_of(yaml: &str, path: &[PathSegment]) -> String {
    // serde_yaml reports a position only in an error, so the file is parsed again by a reader that fails at
    // that value.
    let failure = serde_yaml::Deserializer::from_str(yaml)
        .find_map(|document| FailAt(path).deserialize(document).err());
    failure
        .and_then(|error| error.location())
        .map_or(String::new(), |at| format!(":{}:{}", at.line(), at.column()))
}

fn describe(error: &serde_yaml::Error, yaml: &str, locate: Locate) -> String {
    let mut message = error.to_string();
    let place = error.location().map_or(String::new(), |at| {
        message = message.replacen(&format!(" at line {} column {}", at.line(), at.column()), "", 1);
        let line = yaml.lines().nth(at.line().saturating_sub(1)).unwrap_or_default();
        if line.trim_start_matches(' ').starts_with('\t') {
            message = "YAML is indented with spaces, and not tabs".to_owned();
        }
        format!(":{}:{}", at.line(), at.column())
    });
    format!("{place}: {}", with_suggestion(&message, locate).unwrap_or(message))
}

/// Rewrites serde's "PATH: unknown field `x`, expected one of `a`, `b`", which is the only form it comes in.
fn with_suggestion(message: &str, locate: Locate) -> Option<String> {
    let (kind, (path, rest)) = match message.split_once("unknown field `") {
        Some(parts) => ("key", parts),
        None => ("value", message.split_once("unknown variant `")?),
    };
    let (given, expected) = rest.rsplit_once("`, expected ")?;
    let known = expected.trim_start_matches("one of ").split([',', ' ']).map(|word| word.trim_matches('`'));
    let known = known.filter(|word| !word.is_empty() && *word != "or");
    let is_a_typo =
        closest(given, known.clone()).is_some_and(|near| strsim::damerau_levenshtein(given, near) == 1);
    let advice = match locate(given).filter(|_| kind == "key" && !is_a_typo) {
        Some(section) => format!("it belongs {section}"),
        None => suggestion(given, known),
    };
    Some(format!("{path}unknown {kind} `{given}`; {advice}"))
}

struct FailAt<'a>(&'a [PathSegment]);

impl<'de> DeserializeSeed<'de> for FailAt<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// A scalar fails by default, and is reached only at the end of the path.
impl<'de> Visitor<'de> for FailAt<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("nothing")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_none<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<(), M::Error> {
        while let ([PathSegment::Key(wanted), rest @ ..], Some(key)) = (self.0, map.next_key::<String>()?) {
            if key == *wanted {
                map.next_value_seed(FailAt(rest))?
            } else {
                map.next_value::<IgnoredAny>().map(drop)?
            }
        }
        Err(serde::de::Error::custom("here"))
    }

    fn visit_seq<S: SeqAccess<'de>>(self, mut list: S) -> Result<(), S::Error> {
        if let [PathSegment::Index(wanted), rest @ ..] = self.0 {
            (0..*wanted).try_for_each(|_| list.next_element::<IgnoredAny>().map(drop))?;
            list.next_element_seed(FailAt(rest))?;
        }
        Err(serde::de::Error::custom("here"))
    }
}
