use std::{error::Error as StdError, io, time::Duration};

use keelwatch_results::text::printable;
use rustls::CertificateError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Kubeconfig(String),
    #[error("the API server did not accept the credentials (401): they may have expired")]
    Unauthorized,
    #[error("{0}")]
    Forbidden(String),
    #[error("the API server answered {code}: {message}")]
    Status { code: u16, message: String, retry_after: Option<Duration> },
    /// TLS failed on the dates of the server's certificate, by this machine's clock.
    #[error("{0}")]
    CertificateDates(String),
    /// TLS or authentication failed in a way that trying again will not change.
    #[error("{0}")]
    Untrusted(String),
    #[error("{0}")]
    Transport(String),
    #[error("the API server gave no answer in {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("the answer is not a Kubernetes API server's: {0}")]
    Malformed(String),
}

impl Error {
    pub fn is_status(&self, wanted: u16) -> bool {
        matches!(self, Self::Status { code, .. } if *code == wanted)
    }

    /// The API server understood the request and would not carry it out, as when an admission webhook denies it.
    /// This is false when keelwatch has no access, and when the API server is unreachable or overloaded.
    pub fn is_rejection(&self) -> bool {
        match self {
            Self::Forbidden(_) => !self.is_lack_of_access(),
            Self::Status { code: 400..500, .. } => !self.is_status(429),
            Self::Status { message, .. } => message.contains("webhook"),
            _ => false,
        }
    }

    /// Every authorizer's message has the form `User "name" cannot VERB resource`.
    pub fn is_lack_of_access(&self) -> bool {
        matches!(self, Self::Forbidden(message) if message.contains("\" cannot "))
    }

    /// Admission will never allow this pod. A refusal by RBAC or by a full quota does not count.
    pub fn is_admission_refusal(&self) -> bool {
        match self {
            Self::Forbidden(message) => {
                !message.contains("cannot create resource") && !message.contains("exceeded quota")
            }
            other => other.is_status(400) || other.is_status(422),
        }
    }

    /// Whether the same request may work a moment later.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Transport(_) | Self::TimedOut(_) | Self::Status { code: 429 | 500.., .. })
    }

    pub(crate) fn from_status(code: u16, message: &str, retry_after: Option<Duration>) -> Self {
        let message = printable(message).chars().take(400).collect();
        match code {
            401 => Self::Unauthorized,
            403 => Self::Forbidden(message),
            _ => Self::Status { code, message, retry_after },
        }
    }

    /// Keeps only the root cause: kube's own layers each repeat it.
    pub(crate) fn from_transport(error: &(dyn StdError + 'static)) -> Self {
        let root = causes(error).last().unwrap_or(error);
        match root.downcast_ref::<rustls::Error>() {
            Some(rustls::Error::InvalidCertificate(
                CertificateError::Expired
                | CertificateError::ExpiredContext { .. }
                | CertificateError::NotValidYet
                | CertificateError::NotValidYetContext { .. },
            )) => Self::CertificateDates(root.to_string()),
            Some(_) => Self::Untrusted(format!("TLS failed: {root}")),
            None => Self::Transport(root.to_string()),
        }
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::from_status(status.code, &status.message, None),
            kube::Error::Auth(cause) => Self::Untrusted(credential_problem(&cause)),
            other => Self::from_transport(&other),
        }
    }
}

fn credential_problem(error: &kube::client::AuthError) -> String {
    let cause = match error {
        // kube would print the plugin's stdout, which may hold a token.
        kube::client::AuthError::AuthExecRun { out, .. } => {
            // In a terminal the plugin has written to stderr itself.
            let said = String::from_utf8_lossy(&out.stderr);
            format!("its exec plugin ended with {}. {}", out.status, said.trim()).trim_end().to_owned()
        }
        other => other.to_string(),
    };
    format!("the kubeconfig gave no credentials: {}", printable(&cause))
}

/// `io::Error::source` skips the error that it wraps, which is where rustls' errors are.
pub fn causes<'a>(error: &'a (dyn StdError + 'static)) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |error| match error.downcast_ref::<io::Error>() {
        Some(io) => io.get_ref().map(|inner| inner as &dyn StdError),
        None => (*error).source(),
    })
}
