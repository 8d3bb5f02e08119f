//! `keelwatch results import-nwpd`: network-problem-detector's records as results.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use keelwatch_network::nwpd;
use keelwatch_results::{Name, Run, network::Overview, text::printable};

use super::batch::Batch;
use crate::{
    gate::Gate,
    output,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

pub async fn run(folder: &Path, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let imported = nwpd::import(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    for problem in &imported.problems {
        tracing::warn!("{}", printable(problem));
    }
    ensure!(!imported.outcomes.is_empty(), "{} holds no observations in .records files", folder.display());

    let cluster = settings.cluster.as_deref().cloned().unwrap_or(Name::resembling("nwpd"));
    let mut batch = Batch::new(settings, storage);
    for outcome in imported.outcomes {
        // The name comes from the content, so that importing the same records again adds nothing.
        let observations = Overview::of(&outcome.data).observations;
        batch.runs.push(Run::new(cluster.clone(), None, outcome, observations as u16));
    }
    let statuses = batch.print_and_store(output::print_verdicts, &mut Shutdown::listen()?).await?;
    Ok(Gate::after(&statuses, settings.fail_on.unwrap_or(FailOn::Never)))
}
