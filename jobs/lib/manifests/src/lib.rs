//! The Kubernetes objects in the files and folders of `-f`, as a cluster would get them. docs/files.md has the rules.
//!
//! `Input::load` decides what to read and runs kustomize, once for all audits. `read` then gives an audit the objects
//! of each environment.

mod added;
mod definitions;
mod deployers;
mod environments;
mod input;
mod kinds;
mod kustomization;
mod reader;
mod render;
mod walk;

pub use added::Rendered;
pub use deployers::argo_overrides;
pub use environments::{Environment, findings_of_all};
pub use input::{DELETE_IT, Input, NOT_DEPLOYED};
pub use reader::{Collection, Object, Reading, each_object, each_rendered_object, read};

pub const PIPE_HELM: &str = "To judge a chart, pipe `helm template` or `helmfile template` to `-f -`.";
pub const PIPE_RENDERED: &str = "To judge what another tool renders or fills in, pipe its output to `-f -`.";
pub const PIPE_SOPS: &str = "To judge an encrypted file, pipe `sops decrypt FILE` to `-f -`.";
pub const GIT_CRYPT_HEADER: &[u8] = b"\0GITCRYPT";
const NOT_RENDERED: &str = "not rendered";

/// The remedy for a value that `keelwatch_input::manifests::placeholder` recognises.
pub fn placeholder_remedy(why: &str) -> &'static str {
    if why == keelwatch_input::manifests::ENCRYPTED { PIPE_SOPS } else { PIPE_RENDERED }
}

fn file_subject(path: &str) -> String {
    format!("file/{}", path.trim_start_matches("./").trim_start_matches('/'))
}
