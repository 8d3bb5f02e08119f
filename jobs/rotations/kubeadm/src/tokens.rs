//! Finds ServiceAccount tokens in text. Only public facts about them are kept.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use keelwatch_x509::with_base64_decoded;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::credential::Signer;

/// The base64 of `{"`, with which every JSON Web Token starts.
const START: &str = "eyJ";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenFacts {
    /// It is empty in a legacy token from an old Kubernetes.
    pub kid: String,
    /// The ServiceAccount's namespace and name.
    pub account: (String, String),
    pub expires: Option<Timestamp>,
}

impl TokenFacts {
    pub fn all_in(bytes: &[u8]) -> Vec<Self> {
        let text = with_base64_decoded(bytes);
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && !"-_.".contains(letter));
        words.filter_map(|word| Self::of(&word[word.find(START)?..])).collect()
    }

    pub fn of(token: &str) -> Option<Self> {
        let mut parts = token.trim().split('.');
        let mut next = || serde_json::from_slice::<Value>(&URL_SAFE_NO_PAD.decode(parts.next()?).ok()?).ok();
        let header = next()?;
        let claims = next()?;
        let (namespace, name) =
            claims["sub"].as_str()?.strip_prefix("system:serviceaccount:")?.split_once(':')?;
        Some(Self {
            kid: header["kid"].as_str().unwrap_or_default().to_owned(),
            account: (namespace.to_owned(), name.to_owned()),
            expires: claims["exp"].as_i64().and_then(|second| Timestamp::from_second(second).ok()),
        })
    }

    /// Whether it still works, and would stop if these keys were dropped. One with no `kid` may be from any key.
    pub fn depends_on(&self, keys: &[Signer], now: Timestamp) -> bool {
        self.expires.is_none_or(|end| end > now)
            && keys.iter().any(|key| self.kid.is_empty() || key.id() == self.kid)
    }
}

#[cfg(test)]
pub fn unsigned_token(kid: &str, claims: Value) -> String {
    let parts = [serde_json::json!({"alg": "RS256", "kid": kid}), claims];
    parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".") + ".c2ln"
}

#[cfg(test)]
mod tests {
    use keelwatch_x509::{KeyType, PrivateKey};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_token_is_found_in_any_text_and_counts_only_while_an_old_key_makes_it_work() {
        let old = [Signer::Key(PrivateKey::generate(KeyType::Ecdsa(256)).unwrap().public_key().unwrap())];
        let now = Timestamp::now();
        let kid = old[0].id();
        let account = "system:serviceaccount:kube-system:calico";
        for (kid, claims, counts) in [
            (kid.as_str(), json!({"sub": account, "exp": now.as_second() + 60}), true),
            (&kid, json!({"sub": account}), true),
            ("", json!({"sub": account}), true),
            (&kid, json!({"sub": account, "exp": now.as_second() - 60}), false),
            ("another", json!({"sub": account}), false),
            (&kid, json!({"sub": "a-person"}), false),
        ] {
            let token = unsigned_token(kid, claims.clone());
            for text in
                [format!("token: {token}\r\n"), json!({"a": format!("x\n{token}")}).to_string(), token]
            {
                let found = TokenFacts::all_in(text.as_bytes());
                assert_eq!(found.iter().any(|token| token.depends_on(&old, now)), counts, "{kid} {claims}");
            }
        }
    }
}
