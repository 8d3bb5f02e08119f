//! Replaces a certificate and a key that are two files, so that the two match after every write.
//!
//! As in a Secret's volume, both become links through one more link, which one rename then points at the new pair.
//! They must never lead to the same file: the API server would keep one watch for both, and stop reloading the other.

use std::path::Path;

use keelwatch_node_files::{Root, paths};
use keelwatch_x509::{Certificate, PrivateKey};

use super::disk::{Content, Ownership, Write};

const MARK: &str = ".keelwatch-swap";
type Pair<'a> = (&'a Certificate, &'a PrivateKey);

pub struct KeySwap {
    certificate: String,
    key: String,
    /// The link to the folder that has the pair in use.
    switch: String,
}

pub fn is_part_of_a_swap(path: &Path) -> bool {
    path.to_string_lossy().contains(MARK)
}

impl KeySwap {
    pub fn of(certificate: &str) -> Self {
        let (folder, name) = certificate.rsplit_once('/').unwrap_or_default();
        Self {
            certificate: certificate.to_owned(),
            key: paths::key_beside(certificate),
            switch: format!("{folder}/.{name}{MARK}"),
        }
    }

    /// An earlier step was cut off in the middle of it.
    pub fn has_begun(&self, root: &Root) -> bool {
        self.temporary_paths().iter().any(|path| root.has(path))
    }

    pub fn writes(&self, root: &Root, old: Pair, new: Pair) -> Result<Vec<Write>, String> {
        let switch = paths::file_name(&self.switch);
        let link = |path: &str, target: String| Write {
            path: path.to_owned(),
            content: Content::Link(target.into()),
        };
        let mut writes = Vec::from(self.write_pair(root, &self.copies("old"), old)?);
        writes.push(link(&self.switch, format!("{switch}-old")));
        writes.push(link(&self.key, format!("{switch}/key")));
        writes.push(link(&self.certificate, format!("{switch}/certificate")));
        writes.extend(self.write_pair(root, &self.copies("new"), new)?);
        writes.push(link(&self.switch, format!("{switch}-new")));
        writes.extend(self.write_pair(root, &[self.key.clone(), self.certificate.clone()], new)?);
        writes.extend(self.temporary_paths().iter().map(|path| Write::removal(path)));
        Ok(writes)
    }

    /// Turns any link back into a file. Removing the copies last makes the API server watch the real files again.
    pub fn last_writes(&self, root: &Root, current: Pair) -> Result<Vec<Write>, String> {
        let mut writes =
            Vec::from(self.write_pair(root, &[self.key.clone(), self.certificate.clone()], current)?);
        writes.extend(
            self.temporary_paths().iter().filter(|path| root.has(path)).map(|path| Write::removal(path)),
        );
        Ok(writes)
    }

    fn write_pair(
        &self,
        root: &Root,
        [key_path, certificate_path]: &[String; 2],
        (certificate, key): Pair,
    ) -> Result<[Write; 2], String> {
        Ok([
            Write::file(key_path, key.expose_pem(), Ownership::of(root, &self.key)?),
            Write::file(certificate_path, certificate.to_pem(), Ownership::of(root, &self.certificate)?),
        ])
    }

    fn copies(&self, age: &str) -> [String; 2] {
        ["key", "certificate"].map(|name| format!("{}-{age}/{name}", self.switch))
    }

    fn temporary_paths(&self) -> Vec<String> {
        [self.switch.clone()].into_iter().chain(self.copies("old")).chain(self.copies("new")).collect()
    }
}
