//! Why a rotation stopped. The variant decides the exit code, so nothing converts into one implicitly.

use keelwatch_kube::Error as ApiError;

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// The rotation cannot be done as asked, or keelwatch lacks the access for it. Exit 2.
    #[error("{0}")]
    Refused(String),
    /// The cluster did not get through a stage. A result is printed, and the chart does not retry. Exit 1.
    #[error("{0}")]
    Failed(String),
    /// The runner lost the API server or the lock, or was told to stop. The same command continues. Exit 2.
    #[error("{0}")]
    Interrupted(String),
    /// A check has sent the record back to an earlier stage. The driver repeats it, and fails if that keeps happening.
    #[error("{0}")]
    SentBack(String),
    /// A gate is waiting for people to do something. The same command continues. Exit 0.
    #[error("{0}")]
    Paused(String),
}

impl Error {
    /// Classifies a failed API call by what the API server's answer says about the cluster.
    pub fn from_api(message: String, cause: &ApiError) -> Self {
        if cause.is_rejection() {
            Self::Failed(message)
        } else if cause.is_transient() {
            Self::Interrupted(message)
        } else {
            Self::Refused(message)
        }
    }
}

/// For `map_err` on an API call. `action` completes the sentence "cannot …".
pub fn cannot(action: impl std::fmt::Display) -> impl FnOnce(ApiError) -> Error {
    move |cause| Error::from_api(format!("cannot {action}: {cause}"), &cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_denial_fails_the_stage_and_missing_access_or_an_outage_does_not() {
        let status =
            |code, message: &str| ApiError::Status { code, message: message.to_owned(), retry_after: None };
        let forbidden = |message: &str| ApiError::Forbidden(message.to_owned());
        let denied = r#"admission webhook "guard.example.com" denied the request: not now"#;
        for (cause, expected) in [
            (status(400, denied), Error::Failed as fn(String) -> Error),
            (forbidden(denied), Error::Failed),
            (
                status(422, "ValidatingAdmissionPolicy 'guard' with binding 'guard' denied request"),
                Error::Failed,
            ),
            (
                status(500, r#"Internal error occurred: failed calling webhook "guard.example.com""#),
                Error::Failed,
            ),
            (
                forbidden(r#"pods "a" is forbidden: User "ci" cannot create resource "pods/eviction""#),
                Error::Refused,
            ),
            (ApiError::Unauthorized, Error::Refused),
            (status(429, "Too many requests"), Error::Interrupted),
            (status(500, "etcdserver: request timed out"), Error::Interrupted),
            (ApiError::Transport("connection refused".to_owned()), Error::Interrupted),
        ] {
            assert_eq!(Error::from_api(cause.to_string(), &cause), expected(cause.to_string()));
        }
    }
}
