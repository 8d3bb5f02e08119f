//! Runs the user's `kustomize`, or else their `kubectl kustomize`.

use std::{
    fs, io,
    path::{Path, PathBuf},
    process::{Output, Stdio},
    time::Duration,
};

use serde_json::{Map, Value, json};
use tokio::{process::Command, time::timeout};

const PROGRAMS: [(&str, &str); 2] = [("kustomize", "build"), ("kubectl", "kustomize")];
const TIMEOUT: Duration = Duration::from_secs(60);
/// kustomize writes this on each object. It names the file that the object came from.
const ORIGIN: &str = "config.kubernetes.io/origin";

pub enum RenderError {
    NoProgram,
    Failed(String),
}

/// The kustomization that lays `overlay` over the canonical `folder`. Its paths are absolute.
pub fn wrapper(folder: &Path, overlay: &Map<String, Value>) -> Value {
    let mut wrapper = Value::Object(overlay.clone());
    wrapper["resources"] = json!([folder.to_string_lossy()]);
    wrapper["buildMetadata"] = json!(["originAnnotations"]);
    for component in wrapper.get_mut("components").and_then(Value::as_array_mut).into_iter().flatten() {
        let local = component.as_str().and_then(|path| fs::canonicalize(folder.join(path)).ok());
        *component = local.map_or(component.clone(), |path| path.to_string_lossy().into());
    }
    wrapper
}

/// The wrapper is written to a folder of its own, so nothing is added to the user's.
pub async fn render(wrapper: &Value) -> Result<String, RenderError> {
    let failed = |error: io::Error| RenderError::Failed(error.to_string());
    let scratch = tempfile::tempdir().map_err(failed)?;
    let folder = fs::canonicalize(scratch.path()).map_err(failed)?;
    fs::write(folder.join("kustomization.yaml"), relative_to(&folder, wrapper).to_string())
        .map_err(failed)?;
    for (program, verb) in PROGRAMS {
        let mut command = Command::new(program);
        command.arg(verb).arg(&folder).stdin(Stdio::null()).kill_on_drop(true);
        return match timeout(TIMEOUT, command.output()).await {
            Err(_) => {
                Err(RenderError::Failed(format!("{program} did not finish in {} s", TIMEOUT.as_secs())))
            }
            Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => continue,
            Ok(Err(error)) => Err(failed(error)),
            Ok(Ok(output)) if output.status.success() => {
                Ok(String::from_utf8_lossy(&output.stdout).into_owned())
            }
            Ok(Ok(output)) => Err(RenderError::Failed(root_cause(&output))),
        };
    }
    Err(RenderError::NoProgram)
}

/// kustomize refuses absolute paths.
fn relative_to(folder: &Path, wrapper: &Value) -> Value {
    let to_the_top = vec![".."; folder.components().count() - 1].join("/");
    let mut wrapper = wrapper.clone();
    for field in ["resources", "components"] {
        for path in wrapper.get_mut(field).and_then(Value::as_array_mut).into_iter().flatten() {
            *path = format!("{to_the_top}{}", path.as_str().unwrap_or_default()).into();
        }
    }
    wrapper
}

/// kustomize quotes its input, passwords and keys included, so only the kind of error is taken from what it says.
fn root_cause(output: &Output) -> String {
    const CAUSES: [(&str, &str); 10] = [
        ("cycle detected", "it includes itself"),
        ("security; file", "it loads a file from outside its own folder"),
        ("no such file", "a file or folder that it names does not exist"),
        ("already registered id", "it defines an object twice"),
        ("loading KV pairs", "a generator's literals or files are not valid"),
        ("unable to parse SM or JSON patch", "a patch is not valid"),
        ("no matches for Id", "a patch matches no object"),
        ("failed to find unique target", "a patch matches no object"),
        ("invalid Kustomization", "a kustomization has an unknown field, or one of the wrong type"),
        ("yaml:", "a file is not valid YAML"),
    ];
    let said = String::from_utf8_lossy(&output.stderr);
    let known = CAUSES.iter().find(|(sign, _)| said.contains(sign));
    known.map_or_else(|| format!("it ended with {}", output.status), |(_, cause)| (*cause).to_owned())
}

/// The absolute path of the file that a rendered object came from.
pub fn origin_of(object: &Value) -> Option<PathBuf> {
    let origin =
        keelwatch_input::manifests::only_document(object["metadata"]["annotations"][ORIGIN].as_str()?)
            .ok()?;
    let path = origin["path"].as_str().or(origin["configuredIn"].as_str())?;
    // The path is relative to the wrapper. It leads up to the top, unless it shares a parent with the wrapper.
    let scratch = fs::canonicalize(std::env::temp_dir()).ok()?;
    fs::canonicalize(scratch.join(path.strip_prefix("../")?)).ok()
}
