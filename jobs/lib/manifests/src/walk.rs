//! Lists the files of a folder that may hold manifests, and what is left out.

use std::path::{Path, PathBuf};

use keelwatch_node_files::read_limited;
use keelwatch_results::{Location, Skipped, text};
use walkdir::{DirEntry, WalkDir};

use crate::{NOT_RENDERED, PIPE_HELM, PIPE_RENDERED, file_subject, kustomization};

const MANIFEST_ENDINGS: [&str; 3] = [".yaml", ".yml", ".json"];
const TEMPLATE_ENDINGS: [&str; 8] = [".gotmpl", ".j2", ".jinja", ".tmpl", ".tpl", ".template", ".erb", ".in"];
const PROGRAM_ENDINGS: [&str; 2] = [".jsonnet", ".cue"];
const NAME_IT: &str = "To judge a hidden or linked folder, name it with `-f`.";
/// How far a folder that is left out is searched for a reason to mention it.
const MAX_PEEKED_FILES: usize = 500;

#[derive(Default)]
pub struct Listing {
    pub files: Vec<PathBuf>,
    pub skipped: Vec<Skipped>,
    /// What could not be listed, and why.
    pub errors: Vec<(String, String)>,
}

impl Listing {
    pub fn add_folder(&mut self, folder: &Path) {
        let mut walk = WalkDir::new(folder).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            match entry {
                Ok(entry) if entry.path().is_dir() => {
                    if !self.should_enter(&entry) && entry.file_type().is_dir() {
                        walk.skip_current_dir();
                    }
                }
                Ok(entry) => self.add_file(entry.into_path()),
                Err(error) => self.errors.push((
                    error.path().unwrap_or(folder).display().to_string(),
                    error.io_error().map_or(error.to_string(), ToString::to_string),
                )),
            }
        }
    }

    fn should_enter(&mut self, folder: &DirEntry) -> bool {
        let path = folder.path();
        let name = folder.file_name().to_string_lossy();
        if path.join("Chart.yaml").is_file() {
            self.skip("Helm chart", path, NOT_RENDERED, PIPE_HELM);
        }
        let why = match () {
            _ if folder.depth() == 0 => return true,
            _ if name == ".git" || is_part_of_chart(path) => return false,
            _ if name.starts_with('.') => "hidden",
            _ if folder.path_is_symlink() => "a link",
            _ => return true,
        };
        let files = WalkDir::new(path).into_iter().flatten().take(MAX_PEEKED_FILES);
        if files
            .filter(|file| has_ending(file.path(), &MANIFEST_ENDINGS))
            .any(|file| has_objects(file.path()))
        {
            self.skip("folder", path, why, NAME_IT);
        }
        false
    }

    fn add_file(&mut self, path: PathBuf) {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if ["helmfile.yaml", "helmfile.yml", "helmfile.yaml.gotmpl"].contains(&&*name) {
            self.skip("helmfile", &path, NOT_RENDERED, PIPE_HELM);
        } else if has_ending(&path, &MANIFEST_ENDINGS) || kustomization::is_called_one(&path) {
            self.files.push(path);
        } else if has_ending(&path, &PROGRAM_ENDINGS)
            || has_ending(&path, &TEMPLATE_ENDINGS) && has_objects(&path)
        {
            self.skip("template", &path, NOT_RENDERED, PIPE_RENDERED);
        }
    }

    fn skip(&mut self, kind: &str, path: &Path, why: &str, remedy: &str) {
        let path = path.display().to_string();
        let skipped = Skipped::one(kind, file_subject(&path), why).with_remedy(remedy);
        self.skipped.push(skipped.at(Some(Location::of(&path))));
    }
}

fn is_part_of_chart(folder: &Path) -> bool {
    folder.ends_with("templates") && folder.with_file_name("Chart.yaml").is_file()
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    let name = path.to_string_lossy().to_lowercase();
    endings.iter().any(|ending| name.ends_with(ending))
}

pub fn has_objects(path: &Path) -> bool {
    let has_both = |text: &str| text.contains("apiVersion") && text.contains("kind");
    read_limited(path).is_ok_and(|bytes| text::decode(&bytes).is_ok_and(|text| has_both(&text)))
}
