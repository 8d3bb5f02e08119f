//! Decides what becomes of each file. One is replaced only if it is exactly what an earlier `init` wrote.

use std::{
    collections::BTreeMap,
    path::{Component, Path},
};

use anyhow::{Result, ensure};
use keelwatch_results::text::some_of;
use sha2::{Digest, Sha256};

use super::files::File;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Create,
    Upgrade,
    Remove,
    Current,
    KeepUsers,
    /// keelwatch has another version of it, and the user has changed it or wrote it.
    KeepEdited,
}

pub struct Plan {
    pub actions: Vec<(String, Action)>,
    pub hashes: BTreeMap<String, String>,
}

pub fn plan(
    folder: &str,
    wanted: &BTreeMap<String, File>,
    recorded: &BTreeMap<String, String>,
    present: &dyn Fn(&str) -> Result<Option<String>>,
) -> Result<Plan> {
    let mut plan = Plan { actions: Vec::new(), hashes: BTreeMap::new() };
    for (path, file) in wanted {
        let new = hash(&file.text);
        let old = recorded.get(path);
        let action = match present(path)?.map(|text| hash(&text)) {
            None => Action::Create,
            Some(_) if file.is_users => Action::KeepUsers,
            Some(now) if now == new => Action::Current,
            Some(now) if Some(&now) == old => Action::Upgrade,
            Some(_) if old == Some(&new) => Action::KeepUsers,
            Some(_) => Action::KeepEdited,
        };
        let kept = if action == Action::KeepEdited { old.cloned() } else { Some(new) };
        plan.hashes.extend(kept.filter(|_| !file.is_users).map(|hash| (path.clone(), hash)));
        plan.actions.push((path.clone(), action));
    }
    for (path, old) in
        recorded.iter().filter(|(path, _)| !wanted.contains_key(*path) && may_be_ours(folder, path))
    {
        let action = |text: String| if hash(&text) == *old { Action::Remove } else { Action::KeepEdited };
        plan.actions.extend(present(path)?.map(|text| (path.clone(), action(text))));
    }
    // A chart whose files are of two versions might render, and be wrong.
    let chart = format!("{folder}/chart/");
    let edited = plan
        .actions
        .iter()
        .filter(|(path, action)| *action == Action::KeepEdited && path.starts_with(&chart));
    let edited = Vec::from_iter(edited.map(|(path, _)| path));
    ensure!(
        edited.is_empty(),
        "nothing was written, because these files of the chart are not as keelwatch left them: {}. Move them away \
         and run the same command again, or choose another --folder",
        some_of(&edited)
    );
    Ok(plan)
}

/// Anyone who can open a pull request can edit the record.
fn may_be_ours(folder: &str, path: &str) -> bool {
    Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
        && (Path::new(path).starts_with(folder) || path.starts_with(".github/workflows/keelwatch-"))
}

/// An editor or Git may have changed the end of the file.
fn hash(text: &str) -> String {
    Sha256::digest(text.trim_end())[..12].iter().map(|byte| format!("{byte:02x}")).collect()
}
