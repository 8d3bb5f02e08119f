//! A real image registry, in a temporary folder.

use std::{
    fs::{self, File},
    net::TcpStream,
    process::Command,
};

use serde_json::json;
use tempfile::TempDir;

use crate::process::{Background, wait_for};

pub struct Registry {
    pub address: String,
    _server: Background,
    _folder: TempDir,
}

impl Registry {
    /// `htpasswd` is the content of such a file, for a registry that wants a login.
    pub fn start(address: &str, htpasswd: Option<&str>) -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name| folder.path().join(name);
        let storage = json!({"filesystem": {"rootdirectory": path("data")}});
        let mut config = json!({"version": "0.1", "storage": storage, "http": {"addr": address}});
        if let Some(users) = htpasswd {
            fs::write(path("users"), users).unwrap();
            config["auth"] = json!({"htpasswd": {"realm": "test", "path": path("users")}});
        }
        fs::write(path("config.yaml"), config.to_string()).unwrap();
        let log = File::create(path("log")).unwrap();
        let mut serve = Command::new("docker-registry");
        let server = Background::start(
            serve.arg("serve").arg(path("config.yaml")).stdout(log.try_clone().unwrap()).stderr(log),
        );
        wait_for("the registry to listen", 30, || TcpStream::connect(address).ok());
        Self { address: address.to_owned(), _server: server, _folder: folder }
    }
}
