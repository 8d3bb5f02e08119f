//! What a repo shows of how it is deployed, and of its CI.

use std::path::{Path, PathBuf};

use keelwatch_input::{files::read_text, manifests::documents};

use super::{Ci, Deployer, files::GITLAB_ROOT};
use crate::render::HELMFILE_NAMES;

pub struct Detected {
    pub deploy_with: Deployer,
    pub ci: Ci,
    pub flux_source: [String; 2],
}

/// `files` are relative to `repo`.
pub fn detect(repo: &Path, files: &[PathBuf], origin: Option<&str>) -> Detected {
    let has = |is_it: &dyn Fn(&str) -> bool| files.iter().any(|file| is_it(&file.to_string_lossy()));
    let mut has_applications = false;
    let mut flux_sources = Vec::new();
    let mut has_flux = false;
    for file in files.iter().filter(|file| file.extension().is_some_and(|it| it == "yaml" || it == "yml")) {
        let text = read_text(&repo.join(file)).unwrap_or_default();
        let may_deploy = text.contains("fluxcd.io/") || text.contains("argoproj.io/");
        for object in
            documents(if may_deploy { &text } else { "" }).filter_map(|document| document.content.ok())
        {
            let text_at = |pointer| object.pointer(pointer).and_then(|it| it.as_str()).unwrap_or_default();
            has_applications |= text_at("/apiVersion").starts_with("argoproj.io/")
                && text_at("/kind").starts_with("Application");
            has_flux |= text_at("/apiVersion").contains(".toolkit.fluxcd.io/");
            // A repo may also name other repos as sources.
            let tail = |url: &str| {
                Vec::from_iter(url.trim_end_matches(".git").rsplit(['/', ':']).take(2).map(str::to_owned))
            };
            if text_at("/kind") == "GitRepository"
                && origin.is_some_and(|origin| tail(origin) == tail(text_at("/spec/url")))
            {
                flux_sources.push(["/metadata/namespace", "/metadata/name"].map(text_at).map(str::to_owned));
            }
        }
    }
    let has_helmfile =
        has(&|file| HELMFILE_NAMES.iter().any(|name| file.ends_with(name)) || file.contains("helmfile.d/"));
    let deploy_with = match () {
        _ if has_flux => Deployer::Flux,
        _ if has_applications => Deployer::Argocd,
        _ if has_helmfile => Deployer::Helmfile,
        _ => Deployer::Helm,
    };
    let is_on = |forge| origin.is_some_and(|url| url.contains(forge));
    let ci = match () {
        _ if has(&|file| file.rsplit('/').next().is_some_and(|name| name.starts_with("cloudbuild"))) => {
            Ci::Cloudbuild
        }
        _ if has(&|file| file == GITLAB_ROOT) => Ci::Gitlab,
        _ if has(&|file| file.starts_with(".github/workflows/")) || is_on("github") => Ci::Github,
        _ if is_on("gitlab") => Ci::Gitlab,
        _ => Ci::None,
    };
    let named = flux_sources.into_iter().find(|source| source.iter().all(|part| !part.is_empty()));
    Detected { deploy_with, ci, flux_source: named.unwrap_or(["flux-system"; 2].map(str::to_owned)) }
}
