//! Reading several branches or repos as one.

use std::collections::{BTreeMap, BTreeSet};

use keelwatch_results::{Baseline, HistoryFile, Name, Run, decode_document};

use crate::{Error, JobFolder, RunFile, Skipped, Snapshot, layout::Owner};

/// A cluster may be in several of these, as it is after a move to a branch of its own.
pub struct Fleet(Vec<Source>);

pub struct Source {
    /// The repo and the branch, for messages.
    pub name: String,
    pub snapshot: Snapshot,
}

impl Fleet {
    /// Refuses two clusters of one name, since the newer one's pass would hide the other's failure.
    pub fn of(sources: Vec<Source>) -> Result<Self, Error> {
        let mut owners = BTreeMap::new();
        for Source { name, snapshot } in sources.iter().filter(|_| sources.len() > 1) {
            for cluster in BTreeSet::from_iter(snapshot.job_folders(None)?.into_iter().map(|it| it.cluster)) {
                let Some(uid) = uid_of(&cluster, snapshot)? else { continue };
                if let Some((_, other)) =
                    owners.insert(cluster.clone(), (uid.clone(), name)).filter(|it| it.0 != uid)
                {
                    return Err(Error::SameName {
                        cluster: cluster.to_string(),
                        places: [other.clone(), name.clone()],
                    });
                }
            }
        }
        Ok(Self(sources))
    }

    /// That of the first source.
    pub fn branch(&self) -> Option<&str> {
        self.0.first()?.snapshot.branch()
    }

    pub fn read_runs_where(
        &self,
        only: Option<&Name>,
        is_wanted: impl Fn(&JobFolder, RunFile) -> bool,
        mut visit: impl FnMut(Run),
    ) -> Result<Vec<Skipped>, Error> {
        let mut skipped = Vec::new();
        for source in &self.0 {
            let own = source.snapshot.read_runs_where(only, &is_wanted, &mut visit)?;
            skipped.extend(own.into_iter().map(|file| self.placed(file, source)));
        }
        Ok(skipped)
    }

    pub fn histories(
        &self,
        only: Option<&Name>,
    ) -> Result<(BTreeMap<JobFolder, HistoryFile>, Vec<Skipped>), Error> {
        let (mut histories, mut skipped) = (BTreeMap::<_, HistoryFile>::new(), Vec::new());
        for source in &self.0 {
            let misnamed = source.snapshot.misnamed_folders()?.into_iter().filter(|_| only.is_none());
            skipped.extend(misnamed.map(|file| self.placed(file, source)));
            for folder in source.snapshot.job_folders(only)? {
                match source.snapshot.history(&folder) {
                    Ok(history) => histories.entry(folder).or_default().merge(history),
                    Err(file) => skipped.push(self.placed(file, source)),
                }
            }
        }
        Ok((histories, skipped))
    }

    /// Of several, it is the one beside the cluster's newest run, because that is where reviews write.
    pub fn baseline(&self, cluster: &Name) -> Result<Option<Baseline>, Error> {
        let (path, folder) = (Baseline::path(cluster), format!("{cluster}/"));
        let mut newest = None;
        for Source { snapshot, .. } in &self.0 {
            let Some(baseline) = snapshot.read(&path, Baseline::decode)? else { continue };
            let own =
                snapshot.files()?.range(folder.clone()..).map_while(|(path, _)| path.strip_prefix(&folder));
            let dated =
                own.filter_map(|path| Some(path.split_once('/')?.1)).filter(|path| path.contains('/')).max();
            if newest.as_ref().is_none_or(|(other, _)| dated > *other) {
                newest = Some((dated, baseline));
            }
        }
        Ok(newest.map(|(_, baseline)| baseline))
    }

    pub fn baselines(&self) -> Result<BTreeMap<Name, Baseline>, Error> {
        let mut clusters = BTreeSet::<Name>::new();
        for source in &self.0 {
            let paths = source.snapshot.files()?.keys();
            clusters
                .extend(paths.filter_map(|path| path.strip_suffix("/baseline.json")?.parse::<Name>().ok()));
        }
        clusters
            .into_iter()
            .map(|name| Ok((name.clone(), self.baseline(&name)?.unwrap_or_default())))
            .collect()
    }

    fn placed(&self, file: Skipped, source: &Source) -> Skipped {
        match self.0.len() {
            1 => file,
            _ => Skipped { path: format!("{} in {}", file.path, source.name), ..file },
        }
    }
}

/// People are told to delete `cluster.json` after a rebuild, so a run's own word is taken until it is back.
fn uid_of(cluster: &Name, snapshot: &Snapshot) -> Result<Option<String>, Error> {
    if let Some(Owner { uid }) = snapshot.read(&Owner::path(cluster), decode_document)? {
        return Ok(Some(uid));
    }
    let mut newest = None;
    snapshot.read_runs_where(
        Some(cluster),
        |_, file| file.is_latest(),
        |run| {
            newest = newest.take().max(run.cluster_uid.map(|uid| (run.started, uid)));
        },
    )?;
    Ok(newest.map(|(_, uid)| uid))
}
