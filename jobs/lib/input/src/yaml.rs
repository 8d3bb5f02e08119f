//! keelwatch's own YAML files. An error is ":LINE:COLUMN: cause", to follow the file's name.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

use crate::{closest, limits, suggestion};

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
        if let Some(value) =
            Option::<T>::deserialize(document).map_err(|error| describe(&error, yaml, locate))?
            && found.replace(value).is_some()
        {
            return Err(": it holds more than one YAML document".to_owned());
        }
    }
    Ok(found)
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
    let known = expected.split('`').skip(1).step_by(2);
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
