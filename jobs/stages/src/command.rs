//! The action of a plan file: a command, with placeholders for its item.

use std::collections::BTreeMap;

use keelwatch_results::{Name, stages::item_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Debug, Clone, Default, Serialize)]
pub struct Command {
    pub(crate) arguments: Vec<String>,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) pod: Pod,
}

/// Where and as whom it runs on Kubernetes.
#[derive(Debug, Clone, Default, Serialize)]
pub(crate) struct Pod {
    pub image: Option<String>,
    pub service_account: Option<String>,
    pub node: Option<String>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Toleration>,
    pub secrets: Vec<String>,
    pub run_as_user: Option<u32>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Toleration {
    key: Option<String>,
    operator: Option<String>,
    value: Option<String>,
    effect: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Placeholder<'a> {
    Run,
    Item,
    Field(&'a str),
}

impl Command {
    pub fn has_image(&self) -> bool {
        self.pod.image.is_some()
    }

    pub(crate) fn texts(&self) -> impl Iterator<Item = &String> {
        self.arguments
            .iter()
            .chain(self.env.values())
            .chain(&self.pod.node)
            .chain(self.pod.node_selector.values())
    }

    pub(crate) fn for_step(&self, run: &Name, item: Option<&Value>) -> Result<Self, String> {
        self.filled(|placeholder| match (placeholder, item) {
            (Placeholder::Run, _) => Ok(run.to_string()),
            (_, None) => Err("{{item}} needs withItems, withNodes or withParam".to_owned()),
            (Placeholder::Item, Some(item)) => Ok(item_text(item)),
            (Placeholder::Field(key), Some(item)) => {
                item.get(key).map(item_text).ok_or_else(|| format!("the item {item} has no `{key}`"))
            }
        })
    }

    /// Fills placeholders in one pass, so that an item that looks like a placeholder is left unchanged.
    pub(crate) fn filled(
        &self,
        mut value_of: impl FnMut(Placeholder) -> Result<String, String>,
    ) -> Result<Self, String> {
        let mut filled = self.clone();
        let Self { arguments, env, pod } = &mut filled;
        for text in arguments
            .iter_mut()
            .chain(env.values_mut())
            .chain(&mut pod.node)
            .chain(pod.node_selector.values_mut())
        {
            let piece = |(literal, inner): (&str, Option<&str>)| match inner.and_then(Placeholder::of) {
                Some(placeholder) => value_of(placeholder),
                None => Ok(literal.to_owned()),
            };
            *text = pieces(text).into_iter().map(piece).collect::<Result<_, _>>()?;
        }
        Ok(filled)
    }

    pub(crate) fn container(&self, default_image: Option<&str>) -> Value {
        // Kubernetes would expand $(NAME), and turn $$ into $.
        let literal = |text: &String| text.replace('$', "$$");
        let mut security =
            json!({"allowPrivilegeEscalation": false, "seccompProfile": {"type": "RuntimeDefault"}});
        if let Some(user) = self.pod.run_as_user {
            security["runAsUser"] = user.into();
            security["runAsNonRoot"] = (user != 0).into();
            security["capabilities"] = json!({"drop": Vec::from_iter((user != 0).then_some("ALL"))});
        }
        json!({
            "image": self.pod.image.as_deref().or(default_image),
            "command": Vec::from_iter(self.arguments.iter().map(literal)),
            "env": Vec::from_iter(self.env.iter().map(|(name, value)| json!({"name": name, "value": literal(value)}))),
            "envFrom": Vec::from_iter(self.pod.secrets.iter().map(|name| json!({"secretRef": {"name": name}}))),
            "securityContext": security,
        })
    }

    /// The fields that a PodSpec and an Argo template share. Those that are not set are null.
    pub(crate) fn placement(&self) -> Value {
        let on_the_node = |node| {
            let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
            json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}})
        };
        let pod = &self.pod;
        json!({"serviceAccountName": pod.service_account, "nodeSelector": pod.node_selector, "tolerations": pod.tolerations,
            "affinity": pod.node.as_ref().map(on_the_node)})
    }
}

impl<'a> Placeholder<'a> {
    /// Anything else between braces is left for the command, such as kubectl's Go templates.
    pub fn of(inner: &'a str) -> Option<Self> {
        match inner {
            "run" => Some(Self::Run),
            "item" => Some(Self::Item),
            _ => inner.strip_prefix("item.").map(Self::Field),
        }
    }
}

/// Splits the text into pieces. Each `{{…}}` piece comes with the text between its braces.
pub(crate) fn pieces(mut text: &str) -> Vec<(&str, Option<&str>)> {
    let mut pieces = Vec::new();
    while let Some(end) = text.find("}}").map(|close| close + 2) {
        let start = text[..end].rfind("{{").unwrap_or(end);
        pieces.push((&text[..start], None));
        pieces.extend((start < end).then(|| (&text[start..end], Some(text[start + 2..end - 2].trim()))));
        text = &text[end..];
    }
    pieces.push((text, None));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn placeholders_are_filled_once_and_other_braces_are_left() {
        let arguments =
            ["{{item.host}}:{{ item.port }}", "{{.metadata.name}} }} {{", "{\"a\":{{item.port}}}", "{{run}}"];
        let command = Command { arguments: arguments.map(str::to_owned).into(), ..Command::default() };
        let filled = command
            .for_step(&Name::resembling("r1"), Some(&json!({"host": "{{run}} $(x)", "port": 22})))
            .unwrap();
        assert_eq!(filled.arguments, ["{{run}} $(x):22", "{{.metadata.name}} }} {{", "{\"a\":22}", "r1"]);
        assert_eq!(filled.container(None)["command"][0], "{{run}} $$(x):22");
    }
}
