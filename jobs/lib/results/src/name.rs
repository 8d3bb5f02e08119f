//! Names that become one part of a path.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 128;

/// A cluster, job or run name: letters, digits, `.`, `_` and `-`, with a letter or digit first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(extend("pattern" = "^[A-Za-z0-9][A-Za-z0-9._-]{0,127}$"))]
pub struct Name(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} cannot name a folder: use up to {MAX_LENGTH} letters, digits, '.', '_' and '-', \
     with a letter or digit first"
)]
pub struct InvalidName(String);

impl Name {
    /// Returns the nearest valid name for arbitrary text, such as a kubeconfig context.
    pub fn resembling(text: &str) -> Self {
        let replaced: String = text.chars().map(|c| if is_allowed(c) { c } else { '-' }).collect();
        // Generated context names differ at the end, so that is the part to keep.
        let tail = &replaced[replaced.len().saturating_sub(MAX_LENGTH)..];
        match tail.trim_matches(|c: char| !c.is_ascii_alphanumeric()) {
            "" => Self("unnamed".to_owned()),
            name => Self(name.to_owned()),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

impl TryFrom<String> for Name {
    type Error = InvalidName;

    fn try_from(text: String) -> Result<Self, InvalidName> {
        let valid = text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.len() <= MAX_LENGTH
            && text.chars().all(is_allowed);
        if valid { Ok(Self(text)) } else { Err(InvalidName(text)) }
    }
}

impl FromStr for Name {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_leave_its_folder() {
        for text in ["", "..", "../x", "a/b", "a\\b", ".git", "-rf", "a\nb", &"a".repeat(129)] {
            assert!(text.parse::<Name>().is_err(), "{text:?}");
            assert!(Name::resembling(text).as_str().parse::<Name>().is_ok(), "{text:?}");
        }
    }

    #[test]
    fn context_names_keep_what_tells_them_apart() {
        for (context, name) in [
            ("kubernetes-admin@kubernetes", "kubernetes-admin-kubernetes"),
            ("gke_shop_europe-west1_prod", "gke_shop_europe-west1_prod"),
            ("arn:aws:eks:eu-west-1:1:cluster/prod", "arn-aws-eks-eu-west-1-1-cluster-prod"),
            ("生产", "unnamed"),
        ] {
            assert_eq!(Name::resembling(context).as_str(), name);
        }
    }
}
