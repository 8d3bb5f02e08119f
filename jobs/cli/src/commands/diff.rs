//! `keelwatch diff`: what changed between two runs, files or Git revisions.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use keelwatch_results::{
    Name, Run,
    compare::{self, Change, ChangeKind, Side},
};
use keelwatch_store::{JobFolder, RunFile};

use crate::{
    gate::Gate,
    output,
    reading::Sides,
    settings::{FailOn, Settings},
    shutdown::Shutdown,
    storage::Storage,
};

#[derive(Args)]
pub struct DiffArgs {
    /// A run's name, a Git revision, a file of results, or `baseline` [default: each job's run before its latest]
    from: Option<String>,

    /// What to compare it with, in the same forms
    #[arg(default_value = "HEAD")]
    to: String,
}

pub async fn run(args: &DiffArgs, settings: &Settings, storage: &Storage) -> Result<Gate> {
    let only = settings.cluster.as_deref().cloned();
    let reading = async {
        let before = match &args.from {
            Some(source) => Sides::read(source, only.clone(), storage).await?,
            None => previous_runs(only.clone(), storage).await?,
        };
        Ok((before, Sides::read(&args.to, only.clone(), storage).await?))
    };
    let (before, after) = Shutdown::listen()?.interrupt(reading).await?;
    let mut changes = compare_all(&before, &after)?;
    let waivers = settings.waivers();
    changes
        .iter_mut()
        .for_each(|change| waivers.mark(&mut change.finding, &change.cluster, Timestamp::now()));
    output::print_changes(&changes, settings.output.unwrap_or_default())?;

    let fail_on = settings.fail_on.unwrap_or(FailOn::Never);
    let mut worse =
        changes.iter().filter(|change| matches!(change.change, ChangeKind::New | ChangeKind::Worse));
    Ok(Gate::closed_if(worse.any(|change| fail_on.is_reached_by(&change.finding, None))))
}

fn compare_all(before: &Sides, after: &Sides) -> Result<Vec<Change>> {
    // A run or a file that was picked out is compared with its like, and not with everything else in the repo.
    let leading: Vec<_> =
        match [after, before].into_iter().find(|side| side.is_picked && !side.by_cluster.is_empty()) {
            Some(picked) => vec![picked],
            None => vec![before, after],
        };
    let mut clusters: BTreeSet<_> = leading.iter().flat_map(|side| side.by_cluster.keys().cloned()).collect();
    let unnamed = Name::resembling("baseline");
    if clusters.is_empty() && after.of(&unnamed, true).is_some() {
        clusters.insert(unnamed);
    }
    ensure!(!clusters.is_empty(), "there are no results on either side");

    let nothing = Side::Runs(Vec::new());
    let of_cluster = |cluster: &Name| {
        let [earlier, later] =
            [before, after].map(|side| side.of(cluster, clusters.len() == 1).unwrap_or(&nothing));
        let mut changes = compare::changes(cluster, earlier, later);
        if let (Side::Runs(runs), true) =
            (if after.is_picked { later } else { earlier }, before.is_picked != after.is_picked)
        {
            let is_its_job =
                |change: &Change| runs.iter().any(|run| run.job.as_str() == change.finding.key().job());
            changes.retain(is_its_job);
        }
        changes
    };
    Ok(clusters.iter().flat_map(of_cluster).collect())
}

async fn previous_runs(only: Option<Name>, storage: &Storage) -> Result<Sides> {
    let reading = storage.read(None, move |fleet| {
        let mut newest_two: BTreeMap<(Name, Name), Vec<Run>> = BTreeMap::new();
        let (histories, _) = fleet.histories(only.as_ref())?;
        let is_recent = |folder: &JobFolder, file: RunFile| {
            !histories.get(folder).is_some_and(|it| it.has_kept(file.name()))
        };
        fleet.read_runs_where(only.as_ref(), is_recent, |run| {
            let runs = newest_two.entry((run.cluster.clone(), run.job.clone())).or_default();
            if !run.scope.is_partial() && runs.iter().all(|kept| kept.order() != run.order()) {
                runs.push(run);
                runs.sort_by(|a, b| b.order().cmp(&a.order()));
                runs.truncate(2);
            }
        })?;
        Ok(Sides::of_runs(newest_two.into_values().filter_map(|runs| runs.into_iter().nth(1)), false))
    });
    reading.await
}
