//! A real Alertmanager that passes every alert to one webhook at once.

use std::{
    fs,
    net::TcpStream,
    process::{Command, Stdio},
};

use serde_json::json;
use tempfile::TempDir;

use crate::process::{Background, free_port, wait_for};

pub struct Alertmanager {
    pub url: String,
    pub port: u16,
    _process: Background,
    _folder: TempDir,
}

impl Alertmanager {
    pub fn start(address: &str, webhook: &str) -> Self {
        let folder = TempDir::new().unwrap();
        let config = json!({
            "route": {"receiver": "pager", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "pager", "webhook_configs": [{"url": webhook}]}],
        });
        fs::write(folder.path().join("config.yaml"), config.to_string()).unwrap();
        let port = free_port();
        let mut command = Command::new("prometheus-alertmanager");
        command.current_dir(folder.path()).stderr(Stdio::null());
        command.args(["--config.file=config.yaml", "--storage.path=.", "--cluster.listen-address="]);
        let process = Background::start(command.arg(format!("--web.listen-address={address}:{port}")));
        wait_for("Alertmanager to listen", 60, || TcpStream::connect((address, port)).ok());
        Self { url: format!("http://{address}:{port}"), port, _process: process, _folder: folder }
    }
}
