//! This host's etcd member, and through it the others.

use std::{
    fs::{self, File},
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
    time::Duration,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_node_files::{Entry, StaticPod, paths, tls};
use keelwatch_x509::Bundle;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use url::Url;

use super::{Filesystem, STATE_FOLDER, http::Https};
use crate::flags::{API_SERVER, ETCD};

const SNAPSHOT_TIME: Duration = Duration::from_secs(300);
/// A snapshot ends with the SHA-256 of all that comes before.
const CHECKSUM_BYTES: usize = 32;

pub struct Etcd {
    pub trusted: Bundle,
    /// Its client port, then its peer port: the URL of each, and the certificate that it should serve there.
    pub ports: [(String, String); 2],
    /// It has the API server's own client certificate.
    client: Https,
}

impl Etcd {
    /// Returns `None` on a host that does not run etcd as a static pod.
    pub fn of(files: &Filesystem) -> Result<Option<Self>, String> {
        let pods = StaticPod::read(&files.root, ETCD)?.zip(StaticPod::read(&files.root, API_SERVER)?);
        let Some((etcd, api_server)) = pods else { return Ok(None) };
        let flag = |pod: &StaticPod, name: &str| {
            let first = pod.flags.get(name).and_then(|list| list.split(',').next());
            first.map(str::to_owned).ok_or(format!("{} has no --{name}", pod.path))
        };
        let certificate = flag(&api_server, "etcd-certfile")?;
        let pair = [files.read(&certificate)?, files.read(&paths::key_beside(&certificate))?].join(&b'\n');
        let trusted = Bundle::read(&files.read(&flag(&api_server, "etcd-cafile")?)?)?;
        Ok(Some(Self {
            ports: [
                (flag(&etcd, "advertise-client-urls")?, flag(&etcd, "cert-file")?),
                (flag(&etcd, "initial-advertise-peer-urls")?, flag(&etcd, "peer-cert-file")?),
            ],
            client: Https::new(Some(&trusted), Some(&pair))?,
            trusted,
        }))
    }

    /// It serves the certificates that are on disk, and can read from a quorum.
    pub fn require_working(&self, files: &Filesystem) -> Result<(), String> {
        for (url, file) in &self.ports {
            let parsed = Url::parse(url).map_err(|error| format!("etcd's address {url}: {error}"))?;
            let host = parsed.host_str().unwrap_or_default().trim_matches(['[', ']']);
            let chain = tls::served_chain(host, parsed.port().unwrap_or(443))
                .map_err(|cause| format!("etcd does not answer: {cause}"))?;
            if chain.first() != Entry::of(file, files.read(file)).leaf() {
                return Err(format!("etcd does not serve {file}"));
            }
        }
        self.require_healthy(&self.ports[0].0)
    }

    /// Stopping this member must not cost the quorum, so every other member must be healthy.
    pub fn require_others_healthy(&self) -> Result<(), String> {
        let list = self
            .call("cluster/member/list")
            .map_err(|cause| format!("cannot list etcd's members: {cause}"))?;
        let members = list["members"].as_array().ok_or("etcd lists no member")?;
        for member in members.iter().filter(|member| member["ID"] != list["header"]["member_id"]) {
            let name = member["name"].as_str().unwrap_or("that has not started");
            let url = member["clientURLs"][0].as_str().ok_or("it has no address".to_owned());
            url.and_then(|url| self.require_healthy(url)).map_err(|cause| {
                format!("the etcd member {name} is not healthy, so this one is not restarted: {cause}")
            })?;
        }
        Ok(())
    }

    pub fn is_leader(&self) -> bool {
        self.call("maintenance/status").is_ok_and(|status| status["leader"] == status["header"]["member_id"])
    }

    /// Returns the file's path and size. It gets its name only once it has been read back and its checksum holds.
    pub fn save_snapshot(&self, files: &Filesystem) -> Result<(String, u64), String> {
        let path = format!("{STATE_FOLDER}/etcd-snapshot.db");
        let cannot = |error: std::io::Error| format!("cannot write {path}: {error}");
        let place = files.root.locate(&path).map_err(cannot)?;
        let draft = place.with_extension("part");
        let save = || {
            let mut file = File::options()
                .write(true)
                .create(true)
                .truncate(true)
                .mode(0o600)
                .open(&draft)
                .map_err(cannot)?;
            let mut pending = Vec::new();
            self.client.stream(&self.url("maintenance/snapshot"), SNAPSHOT_TIME, |chunk| {
                pending.extend(chunk);
                while let Some(end) = pending.iter().position(|byte| *byte == b'\n') {
                    file.write_all(&blob_in(pending.drain(..=end).as_slice())?).map_err(cannot)?;
                }
                Ok(())
            })?;
            file.sync_all().map_err(cannot)?;
            let size = verify_snapshot(File::open(&draft).map_err(cannot)?)?;
            fs::rename(&draft, &place).map(|()| size).map_err(cannot)
        };
        // A part of a snapshot would only fill the disk.
        let size = save().inspect_err(|_| drop(fs::remove_file(&draft)))?;
        Ok((path, size))
    }

    fn require_healthy(&self, url: &str) -> Result<(), String> {
        match self.client.json(&format!("{url}/health"), None)?["health"].as_str() {
            Some("true") => Ok(()),
            _ => Err(format!("etcd at {url} has no quorum, or has an alarm")),
        }
    }

    fn call(&self, method: &str) -> Result<Value, String> {
        self.client.json(&self.url(method), Some(&json!({})))
    }

    fn url(&self, method: &str) -> String {
        format!("{}/v3/{method}", self.ports[0].0)
    }
}

fn blob_in(line: &[u8]) -> Result<Vec<u8>, String> {
    let message: Value = serde_json::from_slice(line).unwrap_or_default();
    let blob = message["result"]["blob"].as_str().and_then(|blob| STANDARD.decode(blob).ok());
    blob.ok_or_else(|| format!("etcd stopped sending its snapshot: {}", message["error"]))
}

/// Returns the snapshot's size.
fn verify_snapshot(mut file: File) -> Result<u64, String> {
    let mut check = || {
        let size = file.metadata()?.len();
        let mut database = (&mut file).take(size.saturating_sub(CHECKSUM_BYTES as u64));
        let mut hash = Sha256::new();
        let mut buffer = vec![0; 1 << 16];
        while let length @ 1.. = database.read(&mut buffer)? {
            hash.update(&buffer[..length]);
        }
        let mut checksum = Vec::new();
        file.read_to_end(&mut checksum)?;
        std::io::Result::Ok((size > CHECKSUM_BYTES as u64 && hash.finalize()[..] == checksum).then_some(size))
    };
    let verified = check().map_err(|error| format!("cannot read the snapshot back: {error}"))?;
    verified.ok_or("the snapshot is cut short or damaged: its checksum does not match".to_owned())
}

#[cfg(test)]
mod tests {
    use std::io::Seek;

    use super::*;

    #[test]
    fn a_snapshot_that_is_empty_cut_short_or_damaged_does_not_verify() {
        let database = vec![7; 200_000];
        let whole = [&database[..], &Sha256::digest(&database)[..]].concat();
        let verify = |bytes: &[u8]| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
            verify_snapshot(file).ok()
        };
        assert_eq!(verify(&whole), Some(200_032));
        for broken in
            [&[][..], &Sha256::digest([])[..], &database, &whole[1..], &[&[8], &whole[1..]].concat()]
        {
            assert_eq!(verify(broken), None);
        }
        assert!(blob_in(br#"{"error": {"message": "no space"}}"#).unwrap_err().contains("no space"));
    }
}
