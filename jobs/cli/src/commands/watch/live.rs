//! Logs each incident as it opens and closes. A terminal also gets a line that is always current.

use std::{collections::BTreeSet, time::Duration};

use keelwatch_results::{network::Incident, text::printable};
use tokio::time::sleep;

use super::session::Session;
use crate::logging;

const REFRESH: Duration = Duration::from_millis(500);

impl Session<'_> {
    pub async fn show_live<T>(&self) -> T {
        let mut logged = BTreeSet::new();
        let mut revision = 0;
        loop {
            sleep(REFRESH).await;
            if std::mem::replace(&mut revision, self.watch.revision()) != revision {
                let is_news = |it: &Incident| logged.insert((it.key(), it.severity, it.started, it.ended));
                self.watch.incidents().into_iter().filter(is_news).for_each(|incident| log(&incident));
            }
            if self.watch.has_begun() {
                logging::live(&|| printable(&self.watch.status()));
            }
        }
    }
}

fn log(incident: &Incident) {
    let what = printable(&format!("{} {} {}", incident.severity.as_str(), incident.code, incident.subject));
    match incident.ended {
        None => tracing::warn!("Open: {what}, from {}. {}", incident.times(), printable(&incident.evidence)),
        Some(_) => tracing::info!("Ended: {what}, from {}", incident.times()),
    }
}
