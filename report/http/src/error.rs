use std::time::Duration;

/// No message holds a token, or the path of a URL: a webhook's is a secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error("{host} answered {code}: {message}")]
    Status { host: String, code: u16, message: String },
    #[error("{host} limits the rate of requests, and asks for a wait of {} s, which is past the deadline", wait.as_secs())]
    RateLimited { host: String, wait: Duration },
    #[error("cannot reach {host}: {cause}")]
    Transport { host: String, cause: String },
    #[error("{0}")]
    Unexpected(String),
}

impl Error {
    pub fn is_status(&self, wanted: u16) -> bool {
        matches!(self, Self::Status { code, .. } if *code == wanted)
    }

    /// Whether the request may work a moment later. The request that failed may also have taken effect.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Transport { .. } | Self::Status { code: 500.., .. })
    }
}
