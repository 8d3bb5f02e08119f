//! Signing in as a GitHub App: its key signs a JWT, which buys a token for one repo.

use std::time::Duration;

use aws_lc_rs::{
    rand::SystemRandom,
    signature::{RSA_PKCS1_SHA256, RsaKeyPair},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use jiff::Timestamp;
use keelwatch_http::{Error, Http, Repeat};
use reqwest::Method;
use rustls::pki_types::{PrivateKeyDer, pem::PemObject};
use secrecy::SecretString;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Forge, Repo, api::parse};

pub struct GitHubApp {
    id: String,
    key: RsaKeyPair,
}

pub struct AppToken {
    pub token: SecretString,
    pub lifetime: Duration,
}

#[derive(Deserialize)]
struct Installation {
    id: u64,
}

#[derive(Deserialize)]
struct Issued {
    token: String,
    expires_at: Timestamp,
}

impl GitHubApp {
    /// `id` is the App's ID or its client ID.
    pub fn new(id: &str, pem: &str) -> Result<Self, Error> {
        let key = match PrivateKeyDer::from_pem_slice(pem.as_bytes()) {
            Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
            Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
            _ => None,
        };
        let key =
            key.ok_or_else(|| Error::Setting("it is not an unencrypted RSA private key in PEM".to_owned()))?;
        Ok(Self { id: id.trim().to_owned(), key })
    }

    /// The token reaches this repo alone.
    pub async fn token_for(&self, http: Http, repo: &Repo) -> Result<AppToken, Error> {
        let as_app = Forge::new(http, repo.clone(), &self.jwt(Timestamp::now())?)?;
        let found = as_app.call::<Installation>(Method::GET, &repo.url("/installation"), None).await;
        let installation = found.map_err(|error| match error.is_status(404) {
            true => Error::Setting(format!("the App {} is not installed on {}", self.id, repo.name)),
            false => error,
        })?;
        let url = format!("{}/app/installations/{}/access_tokens", repo.api, installation.id);
        let wanted: Value = json!({"repositories": [repo.name.rsplit('/').next()]});
        let issued: Issued = parse(&as_app.send(Method::POST, &url, Some(wanted), Repeat::Safe).await?)?;
        let lifetime = issued.expires_at.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        Ok(AppToken { token: issued.token.into(), lifetime })
    }

    /// GitHub accepts at most ten minutes, and advises starting one minute early in case the clocks differ.
    fn jwt(&self, now: Timestamp) -> Result<SecretString, Error> {
        let claims = json!({"iss": self.id, "iat": now.as_second() - 60, "exp": now.as_second() + 8 * 60});
        let parts = [json!({"alg": "RS256", "typ": "JWT"}), claims];
        let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; self.key.public_modulus_len()];
        self.key
            .sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature)
            .map_err(|_| Error::Setting("the App's key cannot sign".to_owned()))?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)).into())
    }
}
