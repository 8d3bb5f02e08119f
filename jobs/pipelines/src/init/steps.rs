//! What the user still has to do after a first `init`.

use super::{Action, Choices, Ci, Deployer, files::GITLAB_ROOT};

/// Each step is a sentence, followed by its commands on lines of their own. The choices hold no text that a shell expands.
pub fn remaining_steps(folder: &str, choices: &Choices, actions: &[(String, Action)]) -> Vec<String> {
    let Choices { namespace, release, cluster, .. } = choices;
    let with_ci = if choices.ci == Ci::None { "" } else { " --ci" };
    let mut steps = vec![format!(
        "Push the image, unless it is there already.\nkeelwatch image push {}{with_ci}",
        choices.image()
    )];
    let file = choices.release_file(folder).unwrap_or_default();
    steps.push(match choices.deploy_with {
        Deployer::Helmfile => format!("Install keelwatch.\nhelmfile --file {file} sync"),
        Deployer::Helm => format!(
            "Install keelwatch.\nhelm upgrade --install {release} ./{folder}/chart --namespace {namespace} --create-namespace --values {folder}/values.yaml"
        ),
        Deployer::Argocd | Deployer::Flux => format!(
            "Commit the new files and merge them. Then add {file} to what your cluster syncs, or apply it once.\nkubectl apply --filename {file}"
        ),
    });
    let create = format!("kubectl --namespace {namespace} create secret generic {}", choices.secret());
    steps.push(match choices.has_results_over_http() {
        true => format!("Store a token that may push to the results repo.\n{create} --from-file=token=$HOME/keelwatch-token"),
        false => format!(
            "Store a key that may push to the results repo.\n{create} --from-file=ssh-privatekey=$HOME/keelwatch-key --from-file=known_hosts=$HOME/.ssh/known_hosts"
        ),
    });
    let pipeline = choices.pipeline_file(folder).unwrap_or_default();
    let has_own_gitlab_ci =
        actions.iter().any(|(path, action)| path == GITLAB_ROOT && *action != Action::Create);
    let required = format!("To block bad pull requests, require the status keelwatch/{cluster}.");
    steps.push(match choices.ci {
        Ci::None => "Commit the new files. For a verdict on each pull request, run `keelwatch check` in your CI, or run `keelwatch init --ci` with cloudbuild, github or gitlab.".to_owned(),
        Ci::Github => format!("Commit the new files. {required}"),
        Ci::Gitlab => {
            let include = if has_own_gitlab_ci { format!("Add `- local: {pipeline}` under `include:` in {GITLAB_ROOT}. ") } else { String::new() };
            format!("{include}Set the CI/CD variable KEELWATCH_FORGE_TOKEN to a token with the `api` scope, and commit the new files.")
        }
        Ci::Cloudbuild => format!(
            "Store a token that may comment, commit the new files, and make a pull request trigger for {pipeline}. {required}\ngcloud secrets create keelwatch-forge-token --data-file $HOME/keelwatch-forge-token"
        ),
    });
    steps
}
