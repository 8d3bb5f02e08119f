//! Label selectors, against objects whose labels the manifests may not show.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelwatch_results::Severity;

/// In this order, `min` is "and" and `max` is "or".
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Answer {
    No,
    /// The manifests do not show it.
    Maybe,
    Yes,
}

#[derive(Debug, Clone, Default)]
pub struct Labels {
    pub known: BTreeMap<String, String>,
    pub are_complete: bool,
}

impl Answer {
    pub fn of(is_true: bool) -> Self {
        if is_true { Self::Yes } else { Self::No }
    }

    pub fn any(answers: impl IntoIterator<Item = Self>) -> Self {
        answers.into_iter().max().unwrap_or(Self::No)
    }

    pub fn negated(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }

    /// The severity of a finding, if this answers whether there is a fault.
    pub fn severity(self) -> Option<Severity> {
        match self {
            Self::No => None,
            Self::Maybe => Some(Severity::Unknown),
            Self::Yes => Some(Severity::Fail),
        }
    }
}

impl Labels {
    /// Returns the labels of the plainest object that the selector selects.
    pub fn selected_by(selector: Option<&LabelSelector>) -> Self {
        let wanted = requirements(selector).filter(|(_, operator, _)| ["In", "Exists"].contains(operator));
        let label = |(key, _, values): (&String, _, &[String])| {
            (key.clone(), values.first().cloned().unwrap_or_default())
        };
        Self { known: wanted.map(label).collect(), are_complete: true }
    }

    /// No selector matches everything. If the selector asks for a label that is not known, the answer is what
    /// `has_unknown_label` gives for its values.
    pub fn match_with(
        &self,
        selector: Option<&LabelSelector>,
        has_unknown_label: impl Fn(&[String]) -> Answer,
    ) -> Answer {
        let judge = |(key, operator, values): (&String, &str, &[String])| {
            let is_wanted = ["In", "Exists"].contains(&operator);
            match self.known.get(key) {
                Some(value) => Answer::of(is_wanted == (values.is_empty() || values.contains(value))),
                None if self.are_complete => Answer::of(!is_wanted),
                None if is_wanted => has_unknown_label(values),
                None => Answer::Maybe,
            }
        };
        requirements(selector).map(judge).min().unwrap_or(Answer::Yes)
    }

    /// A label that the selector asks for, and that is not known, is taken to be absent.
    pub fn match_opt_in(&self, selector: Option<&LabelSelector>) -> Answer {
        self.match_with(selector, |_| Answer::No)
    }
}

fn requirements(selector: Option<&LabelSelector>) -> impl Iterator<Item = (&String, &str, &[String])> {
    let labels = selector.into_iter().flat_map(|selector| selector.match_labels.iter().flatten());
    let expressions = selector.into_iter().flat_map(|selector| selector.match_expressions.iter().flatten());
    labels.map(|(key, value)| (key, "In", std::slice::from_ref(value))).chain(
        expressions.map(|it| (&it.key, it.operator.as_str(), it.values.as_deref().unwrap_or_default())),
    )
}
