//! Tells apart the environments in one tree. It does no I/O.
//!
//! When two files define the same object, they are never applied together. The folders where their paths part are
//! then alternatives, such as `prod` and `staging`, and everything outside such folders is shared.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    path::{Path, PathBuf},
};

use keelwatch_results::{Finding, Part, Severity};

const MAX_NAMES: usize = 5;

pub struct Environment<T> {
    /// It is `None` if the input is one environment.
    pub name: Option<String>,
    pub objects: T,
}

/// `positions` has the path of each unit. Each of `conflicts` lists units that define the same object.
/// Returns the folders that are never applied together.
pub(crate) fn alternatives<'a>(
    positions: &[&Path],
    conflicts: impl Iterator<Item = &'a [usize]>,
) -> HashSet<PathBuf> {
    let mut alternatives = HashSet::new();
    for conflict in BTreeSet::from_iter(conflicts) {
        let sorted = Vec::from_iter(BTreeSet::from_iter(conflict.iter().map(|unit| positions[*unit])));
        for pair in sorted.windows(2) {
            let shared = pair[0].iter().zip(pair[1]).take_while(|(ours, theirs)| ours == theirs).count();
            alternatives.extend(pair.iter().map(|path| PathBuf::from_iter(path.iter().take(shared + 1))));
        }
    }
    alternatives
}

/// Returns the name of each environment, and its units in their order.
pub(crate) fn partition(
    positions: &[&Path],
    alternatives: &HashSet<PathBuf>,
) -> Vec<(Option<String>, Vec<usize>)> {
    // Only the names count, so `apps/prod` and `infrastructure/prod` are one environment.
    let mut by_name = BTreeMap::<Vec<_>, Vec<usize>>::new();
    for (unit, position) in positions.iter().enumerate() {
        let own = position.ancestors().filter(|path| alternatives.contains(*path));
        let mut name =
            Vec::from_iter(own.map(|path| path.iter().next_back().unwrap_or_default().to_string_lossy()));
        name.reverse();
        by_name.entry(name).or_default().push(unit);
    }
    let names = Vec::from_iter(by_name.keys());
    let is_innermost = |at: usize| names.get(at + 1).is_none_or(|next| !next.starts_with(names[at]));
    let environment = |name: &Vec<_>| {
        let inherited = (0..=name.len()).filter_map(|depth| by_name.get(&name[..depth]));
        let units = Vec::from_iter(BTreeSet::from_iter(inherited.flatten().copied()));
        ((!name.is_empty()).then(|| name.join("/")), units)
    };
    (0..names.len()).filter(|at| is_innermost(*at)).map(|at| environment(names[at])).collect()
}

/// Joins the findings of all environments. Each says where it applies, unless that is everywhere.
pub fn findings_of_all(each: Vec<(Option<&str>, Vec<Finding>)>) -> Vec<Finding> {
    let total = each.len();
    let mut distinct = BTreeMap::<_, (Finding, Vec<&str>)>::new();
    for (name, findings) in each {
        for finding in findings {
            let identity =
                (finding.key(), finding.all_parts(), finding.message.clone(), finding.remedy.clone());
            distinct.entry(identity).or_insert((finding, Vec::new())).1.extend(name);
        }
    }
    let with_names = |(mut finding, names): (Finding, Vec<&str>)| {
        let in_each = |(part, severity): (Part, Severity)| {
            names.iter().map(move |name| (Part { environment: (*name).to_owned(), ..part.clone() }, severity))
        };
        if !names.is_empty() {
            finding.parts = finding.all_parts().into_iter().flat_map(in_each).collect();
        }
        let place = match names.len() {
            count if total == 1 || count == total => return finding,
            ..=MAX_NAMES => names.join(", "),
            count => format!("{count} of {total} environments"),
        };
        Finding { message: format!("In {place}: {}", finding.message), ..finding }
    };
    Finding::one_for_each_key(distinct.into_values().map(with_names).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn environments(paths: &[&str], conflicts: &[&[usize]]) -> Vec<String> {
        let positions = Vec::from_iter(paths.iter().map(Path::new));
        let describe =
            |(name, units): (Option<String>, Vec<usize>)| format!("{}{units:?}", name.unwrap_or_default());
        partition(&positions, &alternatives(&positions, conflicts.iter().copied()))
            .into_iter()
            .map(describe)
            .collect()
    }

    #[test]
    fn without_a_conflict_all_files_are_applied_together() {
        assert_eq!(environments(&["a/x.yaml", "b/y.yaml"], &[]), ["[0, 1]"]);
    }

    #[test]
    fn an_alternative_keeps_its_other_files_and_shares_what_is_outside() {
        let paths = ["ns.yaml", "prod/db.yaml", "staging/db.yaml", "staging/server.yaml"];
        assert_eq!(environments(&paths, &[&[1, 2]]), ["prod[0, 1]", "staging[0, 2, 3]"]);
    }

    #[test]
    fn alternatives_of_one_name_belong_together_and_may_be_nested() {
        let paths = ["apps/prod/a", "apps/test/a", "infra/prod/b", "infra/test/b"];
        assert_eq!(environments(&paths, &[&[0, 1], &[2, 3]]), ["prod[0, 2]", "test[1, 3]"]);
        let paths = ["aws/all.yaml", "aws/nlb/all.yaml", "aws/extra.yaml", "kind/all.yaml"];
        assert_eq!(environments(&paths, &[&[0, 1, 3]]), ["aws/all.yaml[0, 2]", "aws/nlb[1, 2]", "kind[3]"]);
    }
}
