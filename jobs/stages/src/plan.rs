//! A graph of stages, checked before anything runs.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    num::NonZeroUsize,
    time::Duration,
};

use keelwatch_input::suggestion;
use keelwatch_results::{Name, stages::item_text};
use serde_json::Value;

/// This is far more than any real plan has, and the journal is still small enough to store.
pub const MAX_STEPS: usize = 50_000;

/// `A` is whatever the executor runs.
#[derive(Debug, Clone)]
pub struct Plan<A> {
    pub(crate) name: Name,
    pub parallelism: NonZeroUsize,
    pub(crate) stages: Vec<Stage<A>>,
    /// For each stage, the positions of those that it depends on, and of those that depend on it.
    pub(crate) needs: Vec<Vec<usize>>,
    pub(crate) dependents: Vec<Vec<usize>>,
    /// Every stage, after all that it depends on.
    pub(crate) in_order: Vec<usize>,
}

#[derive(Debug, Clone)]
pub struct Stage<A> {
    pub name: Name,
    pub depends: Vec<String>,
    pub action: Action<A>,
    pub undo: Option<A>,
    pub items: Items,
    /// How many of its steps may be under way, counting those between tries.
    pub parallelism: Option<NonZeroUsize>,
    pub retries: u32,
    /// The wait before the first retry. It doubles each time.
    pub backoff: Duration,
    /// The timeout for all of the stage's steps, counted from when the stage is ready to start.
    pub timeout: Duration,
    pub try_timeout: Option<Duration>,
    pub approval: bool,
    /// It runs once its dependencies have ended, however they did.
    pub always: bool,
    /// A value that changes whenever the action does, to detect a changed plan.
    pub fingerprint: String,
}

#[derive(Debug, Clone)]
pub enum Action<A> {
    Barrier,
    Run(A),
    /// Tried at this interval until it succeeds.
    Until(A, Duration),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Items {
    /// One step.
    None,
    List(Vec<Value>),
    /// The names of the nodes that match this selector when the stage starts.
    Nodes(String),
    /// The list that this earlier stage printed.
    OutputOf(String),
}

/// It has the path to the invalid value, which the file parser turns into a line number.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct PlanError {
    pub stage: usize,
    pub key: &'static str,
    pub entry: Option<usize>,
    pub message: String,
}

impl<A> Stage<A> {
    pub fn new(name: Name, action: Action<A>) -> Self {
        Self {
            name,
            depends: Vec::new(),
            // A check that hung would hold its slot, and so could starve what it waits for.
            try_timeout: matches!(action, Action::Until(..)).then_some(Duration::from_secs(60)),
            action,
            undo: None,
            items: Items::None,
            parallelism: None,
            retries: 0,
            backoff: Duration::from_secs(1),
            timeout: Duration::from_secs(3_600),
            approval: false,
            always: false,
            fingerprint: String::new(),
        }
    }
}

impl<A> Plan<A> {
    pub fn new(name: Name, parallelism: NonZeroUsize, stages: Vec<Stage<A>>) -> Result<Self, PlanError> {
        let positions = positions(&stages)?;
        let mut needs =
            (0..stages.len()).map(|at| needs_of(at, &stages, &positions)).collect::<Result<Vec<_>, _>>()?;
        let declared = Self::linked(name, parallelism, stages, needs.clone());
        declared.refuse_cycle()?;
        declared.check_items()?;
        for (at, implied) in declared.implied_needs() {
            needs[at] = implied;
        }
        let plan = Self::linked(declared.name, parallelism, declared.stages, needs);
        plan.refuse_cycle().map(|()| plan)
    }

    pub(crate) fn linked(
        name: Name,
        parallelism: NonZeroUsize,
        stages: Vec<Stage<A>>,
        needs: Vec<Vec<usize>>,
    ) -> Self {
        let mut dependents = vec![Vec::new(); stages.len()];
        for (at, needs) in needs.iter().enumerate() {
            needs.iter().for_each(|need| dependents[*need].push(at));
        }
        let mut unmet: Vec<_> = needs.iter().map(Vec::len).collect();
        let mut in_order: Vec<_> = (0..stages.len()).filter(|at| unmet[*at] == 0).collect();
        let mut next = 0;
        while let Some(at) = in_order.get(next).copied() {
            for dependent in &dependents[at] {
                unmet[*dependent] -= 1;
                in_order.extend((unmet[*dependent] == 0).then_some(*dependent));
            }
            next += 1;
        }
        Self { name, parallelism, stages, needs, dependents, in_order }
    }

    pub fn name(&self) -> &Name {
        &self.name
    }

    pub fn stages(&self) -> &[Stage<A>] {
        &self.stages
    }

    /// The stage whose output this one takes its items from.
    pub(crate) fn source_of(&self, at: usize) -> Option<usize> {
        let Items::OutputOf(name) = &self.stages[at].items else { return None };
        self.needs[at].iter().copied().find(|need| self.stages[*need].name.as_str() == name)
    }

    pub(crate) fn gives_output(&self, at: usize) -> bool {
        self.dependents[at].iter().any(|dependent| self.source_of(*dependent) == Some(at))
    }

    /// Returns the stages that depend on this one, directly or indirectly. The search stops at stages for
    /// which `should_follow` is false.
    pub(crate) fn downstream(&self, at: usize, should_follow: impl Fn(usize) -> bool) -> BTreeSet<usize> {
        let mut found = BTreeSet::new();
        let mut open = vec![at];
        while let Some(at) = open.pop() {
            open.extend(
                self.dependents[at].iter().filter(|next| found.insert(**next) && should_follow(**next)),
            );
        }
        found
    }

    /// An `always` stage with no `depends` runs after all other stages, except those that depend on such a
    /// stage.
    fn implied_needs(&self) -> Vec<(usize, Vec<usize>)> {
        let last: Vec<_> = (0..self.stages.len())
            .filter(|at| self.stages[*at].always && self.needs[*at].is_empty())
            .collect();
        let later: BTreeSet<_> =
            last.iter().flat_map(|at| self.downstream(*at, |_| true)).chain(last.clone()).collect();
        let is_an_end =
            |at: &usize| !later.contains(at) && self.dependents[*at].iter().all(|next| later.contains(next));
        let ends: Vec<_> = (0..self.stages.len()).filter(is_an_end).collect();
        last.into_iter().map(|at| (at, ends.clone())).collect()
    }

    fn refuse_cycle(&self) -> Result<(), PlanError> {
        let ordered: HashSet<_> = self.in_order.iter().collect();
        // Each stage that could not be ordered depends on another such stage, so following them must lead to
        // a cycle.
        let stuck_among = |stages: &[usize]| stages.iter().copied().find(|at| !ordered.contains(at));
        let mut path = Vec::new();
        let mut seen = HashMap::new();
        let mut next = stuck_among(&Vec::from_iter(0..self.stages.len()));
        while let Some(at) = next {
            if let Some(start) = seen.insert(at, path.len()) {
                let names: Vec<_> =
                    path[start..].iter().chain([&at]).map(|at| self.stages[*at].name.as_str()).collect();
                let message = format!("these stages depend on each other in a cycle: {}", names.join(" -> "));
                return Err(PlanError { stage: at, key: "depends", entry: None, message });
            }
            path.push(at);
            next = stuck_among(&self.needs[at]);
        }
        Ok(())
    }

    fn check_items(&self) -> Result<(), PlanError> {
        let mut steps = 0;
        for (at, stage) in self.stages.iter().enumerate() {
            let refuse = |key, entry, message| Err(PlanError { stage: at, key, entry, message });
            let items = if let Items::List(items) = &stage.items { &items[..] } else { &[] };
            let mut seen = HashSet::new();
            if let Some(entry) = items.iter().position(|item| !seen.insert(item_text(item))) {
                return refuse(
                    "withItems",
                    Some(entry),
                    format!("the item {} is listed twice", items[entry]),
                );
            }
            steps += items.len().max(1);
            if steps > MAX_STEPS {
                return refuse("name", None, format!("the plan has more than {MAX_STEPS} steps"));
            }
            if let Some(source) = self.source_of(at).map(|source| &self.stages[source])
                && (source.items != Items::None || matches!(source.action, Action::Barrier))
            {
                let message = format!(
                    "`{}` must be one step, with an action and no items, to print a list for `withParam`",
                    source.name
                );
                return refuse("withParam", None, message);
            }
        }
        Ok(())
    }
}

fn positions<A>(stages: &[Stage<A>]) -> Result<HashMap<&str, usize>, PlanError> {
    let mut positions = HashMap::new();
    for (at, Stage { name, .. }) in stages.iter().enumerate() {
        if let Some(first) = positions.insert(name.as_str(), at) {
            let message =
                format!("duplicate name: stage {} is `{name}` too; call this one `{name}-2`, say", first + 1);
            return Err(PlanError { stage: at, key: "name", entry: None, message });
        }
    }
    Ok(positions)
}

fn needs_of<A>(
    at: usize,
    stages: &[Stage<A>],
    positions: &HashMap<&str, usize>,
) -> Result<Vec<usize>, PlanError> {
    let stage = &stages[at];
    let source =
        if let Items::OutputOf(name) = &stage.items { Some(("withParam", None, name)) } else { None };
    let named =
        stage.depends.iter().enumerate().map(|(entry, name)| ("depends", Some(entry), name)).chain(source);
    let position = |(key, entry, name): (_, _, &String)| {
        positions.get(name.as_str()).copied().ok_or_else(|| {
            let others =
                stages.iter().map(|other| other.name.as_str()).filter(|other| *other != stage.name.as_str());
            let message = format!(
                "`{}` depends on the unknown stage `{name}`; {}",
                stage.name,
                suggestion(name, others)
            );
            PlanError { stage: at, key, entry, message }
        })
    };
    Ok(named.map(position).collect::<Result<BTreeSet<_>, _>>()?.into_iter().collect())
}
