//! Values that are written as text, and read the same way from a flag and from the file.

use std::{borrow::Cow, fmt, marker::PhantomData, ops::Deref, str::FromStr, time::Duration};

use jiff::SpanRelativeTo;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de};

const MAX_SPAN: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Parses inside the deserialiser, which can then add the line and column to an error.
#[derive(Debug, Clone, Copy)]
pub struct Parsed<T>(pub T);

impl<T> Deref for Parsed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: FromStr> FromStr for Parsed<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        text.parse().map(Self)
    }
}

impl<'de, T: FromStr<Err: fmt::Display>> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor<T>(PhantomData<T>);

        impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for Visitor<T> {
            type Value = Parsed<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a single value")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Parsed<T>, E> {
                text.parse().map_err(E::custom)
            }
        }

        deserializer.deserialize_str(Visitor(PhantomData))
    }
}

impl<T> JsonSchema for Parsed<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        String::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

/// A length of time above zero, such as `500ms` or `1m30s`.
#[derive(Debug, Clone, Copy)]
pub struct Span(pub Duration);

#[derive(Debug, Clone, Copy)]
pub struct SpanOrZero(pub Duration);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let SpanOrZero(duration) = text.parse()?;
        if duration.is_zero() { Err(format!("{text:?} must be above zero")) } else { Ok(Self(duration)) }
    }
}

impl FromStr for SpanOrZero {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration =
            text.parse::<jiff::Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
        match duration.map(Duration::try_from) {
            Err(_) => Err(format!(
                "{text:?} is not a duration: write a number and a unit, such as 500ms, 10s or 5m"
            )),
            Ok(Ok(duration)) if duration <= MAX_SPAN => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} must be between zero and 100 years")),
        }
    }
}

pub fn span_or(span: Option<Parsed<Span>>, default: Duration) -> Duration {
    span.map_or(default, |span| span.0.0)
}

/// The name of a Kubernetes object, which is safe in a request's path.
#[derive(Debug, Clone)]
pub struct ObjectName(String);

impl FromStr for ObjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let valid = text.len() <= 253
            && text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text.chars().all(|c| is_alphanumeric(c) || c == '-' || c == '.');
        match valid {
            true => Ok(Self(text.to_owned())),
            false => {
                Err(format!("{text:?} is not a Kubernetes name: use lower-case letters, digits, '-' and '.'"))
            }
        }
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A section whose keys are all commented out is null in YAML.
pub fn empty_if_null<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

/// Builds `Self` from `$given`, and takes unset fields from `$fallback`. Leaving out a field is a compile
/// error.
#[macro_export]
macro_rules! fall_back {
    ($given:ident, $fallback:ident: $($field:ident),*) => { Self { $($field: $given.$field.or($fallback.$field)),* } };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_need_a_unit_and_must_be_positive() {
        for (text, ms) in
            [("300ms", 300), ("1.5s", 1_500), ("1m30s", 90_000), ("10 s", 10_000), ("1d", 86_400_000)]
        {
            assert_eq!(text.parse::<Span>().unwrap().0.as_millis(), ms);
        }
        for text in ["10", "", "soon", "0s", "-1s", "99999d"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
