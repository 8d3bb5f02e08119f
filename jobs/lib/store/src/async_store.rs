//! Runs the store's blocking calls on another thread, under a deadline.

use std::{sync::Arc, time::Duration};

use crate::{Error, Location, Store};

/// This lets the store report a deadline itself, which it does in more detail.
const DEADLINE_MARGIN: Duration = Duration::from_secs(1);

pub struct AsyncStore(Arc<Store>);

impl AsyncStore {
    pub fn new(store: Store) -> Self {
        Self(Arc::new(store))
    }

    pub fn location(&self) -> &Location {
        self.0.location()
    }

    /// libgit2 cannot be interrupted, so at the deadline its thread is left behind.
    pub async fn call<T: Send + 'static>(
        &self,
        call: impl FnOnce(&Store) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let store = Arc::clone(&self.0);
        let calling = tokio::task::spawn_blocking(move || call(&store));
        match tokio::time::timeout(self.0.timeout() + DEADLINE_MARGIN, calling).await {
            Ok(finished) => finished.map_err(Error::Crashed)?,
            Err(_) => Err(Error::TimedOut),
        }
    }
}

impl Drop for AsyncStore {
    fn drop(&mut self) {
        self.0.abandon_calls();
    }
}
