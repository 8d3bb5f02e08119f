//! Reads kubeconfigs as kubectl does. kube is stricter, so it is given only the parts in use, tidied.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use http::{HeaderValue, Uri};
use keelwatch_input::{
    files::{MAX_FILE_BYTES, read_text},
    manifests,
};
use keelwatch_results::text;
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use secrecy::ExposeSecret;
use serde_json::{Map, Value, json};

const PATH_FIELDS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

/// Each file, and its content.
struct Files<'a>(Vec<(&'a Path, Value)>);

/// Also returns the name of the context.
pub async fn load(paths: &[PathBuf], context: Option<&str>) -> Result<(Config, String), String> {
    let files = Files::read(paths)?;
    let source = Vec::from_iter(paths.iter().map(|path| path.display().to_string())).join(", ");
    let load = async {
        let name = files.context_name(context)?;
        let options = KubeConfigOptions { context: Some(name.clone()), ..Default::default() };
        let config = Config::from_custom_kubeconfig(files.narrowed_to(&name)?, &options).await;
        let config = config.map_err(|error| error.to_string())?;
        check_token(&config)?;
        Ok((config, name))
    };
    load.await.map_err(|problem: String| format!("{source}: {problem}"))
}

fn read(path: &Path) -> Result<Vec<Value>, String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    let checked = |document: manifests::Document| match document.content {
        Ok(content) if content.is_object() => Ok(content),
        Ok(_) => Err(format!("not a valid kubeconfig: line {} is not a mapping", document.line)),
        Err(problem) => Err(format!("not a valid kubeconfig: {problem}")),
    };
    manifests::documents(&text::decode(&bytes)?).map(checked).collect()
}

pub fn context_names(paths: &[PathBuf]) -> Result<Vec<String>, String> {
    Ok(Files::read(paths)?.context_names())
}

impl<'a> Files<'a> {
    fn read(paths: &'a [PathBuf]) -> Result<Self, String> {
        let mut files = Vec::new();
        for path in paths {
            let documents = read(path).map_err(|problem| format!("{}: {problem}", path.display()))?;
            files.extend(documents.into_iter().map(|document| (path.as_path(), document)));
        }
        Ok(Self(files))
    }

    fn context_names(&self) -> Vec<String> {
        self.all("context").filter_map(|(_, item)| scalar(&item["name"])).collect()
    }

    fn context_name(&self, given: Option<&str>) -> Result<String, String> {
        let current = || {
            self.0.iter().filter_map(|(_, it)| scalar(&it["current-context"])).find(|name| !name.is_empty())
        };
        let known = self.context_names();
        match given.filter(|name| !name.is_empty()).map(str::to_owned).or_else(current) {
            Some(name) if known.contains(&name) => Ok(name),
            missing => {
                let problem =
                    missing.map_or("no current context".to_owned(), |name| format!("no context {name:?}"));
                Err(format!("{problem}; --context may be one of {known:?}"))
            }
        }
    }

    /// A context whose user is missing is anonymous.
    fn narrowed_to(&self, name: &str) -> Result<Kubeconfig, String> {
        let context = self.section("context", name).unwrap_or_default();
        let [cluster, user, namespace] =
            ["cluster", "user", "namespace"].map(|key| context.get(key).and_then(scalar));
        let mut user = user.and_then(|name| self.section("user", &name)).unwrap_or_default();
        let mut cluster = cluster
            .and_then(|name| self.section("cluster", &name))
            .filter(|cluster| cluster.contains_key("server"))
            .ok_or(format!("the context {name:?} has no cluster with a server"))?;
        let written = scalar(&cluster["server"]).unwrap_or_default();
        if !written.contains("://") {
            // kubectl takes this for plain HTTP, and sends no credentials there.
            cluster.insert("server".to_owned(), format!("http://{written}").into());
            user.clear();
        }
        let server = scalar(&cluster["server"]).and_then(|url| url.parse::<Uri>().ok());
        if !server.is_some_and(|url| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|it| !it.is_empty())
        }) {
            return Err(format!(
                "the server of the context {name:?} is not a URL such as https://10.0.0.1:6443"
            ));
        }
        trim_token_file(&mut user);
        let narrowed = json!({
            "clusters": [{"name": "used", "cluster": cluster}],
            "users": [{"name": "used", "user": user}],
            "contexts": [{"name": name, "context": {"cluster": "used", "user": "used", "namespace": namespace}}],
        });
        // serde's message would quote the value, which may be a credential.
        serde_json::from_value(narrowed).map_err(|error| {
            let expected =
                error.to_string().rsplit_once(", expected ").map(|(_, it)| format!(": it should be {it}"));
            format!(
                "a field of the context {name:?}, its cluster or its user is not valid{}",
                expected.unwrap_or_default()
            )
        })
    }

    fn all(&self, kind: &str) -> impl Iterator<Item = (&Path, &Value)> {
        let list = format!("{kind}s");
        self.0
            .iter()
            .flat_map(move |(path, it)| it[&list].as_array().into_iter().flatten().map(|item| (*path, item)))
    }

    /// The first file that has the name wins.
    fn section(&self, kind: &str, name: &str) -> Option<Map<String, Value>> {
        let (path, item) =
            self.all(kind).find(|(_, item)| scalar(&item["name"]).is_some_and(|own| own == name))?;
        Some(tidied(item[kind].as_object()?, path.parent().unwrap_or(Path::new(""))))
    }
}

/// An empty field is unset, base64 may be wrapped, and a relative path starts at its own file's folder.
fn tidied(section: &Map<String, Value>, folder: &Path) -> Map<String, Value> {
    let is_set = |value: &Value| !value.is_null() && *value != "";
    let tidy = |(key, value): (&String, &Value)| {
        let is_a_path =
            |text: &str| PATH_FIELDS.contains(&key.as_str()) || key == "command" && text.contains('/');
        let value = match value {
            Value::String(text) if key.ends_with("-data") => text.replace(char::is_whitespace, "").into(),
            Value::String(text) if is_a_path(text) => {
                let path = folder.join(text);
                std::path::absolute(&path).unwrap_or(path).to_string_lossy().into()
            }
            Value::Object(exec) if key == "exec" => tidied(exec, folder).into(),
            Value::Array(arguments) if key == "args" => arguments.iter().filter_map(scalar).collect(),
            Value::Number(number) => number.to_string().into(),
            other => other.clone(),
        };
        (key.clone(), value)
    };
    section.iter().filter(|(_, value)| is_set(value)).map(tidy).collect()
}

/// kube would send the file's final line break. A file without one is left to kube, which rereads it.
fn trim_token_file(user: &mut Map<String, Value>) {
    let text = user.get("tokenFile").and_then(|path| read_text(Path::new(path.as_str()?)).ok());
    if let Some(text) = text.filter(|text| text.trim() != text) {
        user.remove("tokenFile");
        user.insert("token".to_owned(), text.trim().into());
    }
}

fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// kube panics on a token that cannot be sent.
fn check_token(config: &Config) -> Result<(), String> {
    let user = &config.auth_info;
    let of_provider = user
        .auth_provider
        .iter()
        .flat_map(|provider| ["id-token", "access-token"].map(|key| provider.config.get(key)));
    let mut tokens =
        user.token.iter().map(ExposeSecret::expose_secret).chain(of_provider.flatten().map(String::as_str));
    match tokens.all(|token| HeaderValue::from_str(token).is_ok()) {
        true => Ok(()),
        false => Err("the user's token has a line break or another control character in it".to_owned()),
    }
}
