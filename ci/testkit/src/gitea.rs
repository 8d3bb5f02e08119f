//! A real Gitea with one user, in a temporary folder.

use std::{
    fs::{self, File},
    net::TcpStream,
    path::PathBuf,
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    process::{Background, free_port, stdout_of, wait_for},
    tls::Identity,
};

pub const USER: &str = "ops";

pub struct Gitea {
    /// With no final slash.
    pub url: String,
    pub token: String,
    pub ssh_port: u16,
    http_address: (String, u16),
    server: Option<Background>,
    folder: TempDir,
}

impl Gitea {
    /// HTTPS if it is given an identity, whose CA is then in `ca_file`.
    pub fn start(address: &str, tls: Option<&Identity>) -> Self {
        let folder = TempDir::new().unwrap();
        let port = free_port();
        let ssh_port = free_port();
        let root = folder.path().display();
        let scheme = if tls.is_some() { "https" } else { "http" };
        if let Some(tls) = tls {
            for (name, pem) in
                [("ca.crt", &tls.ca_pem), ("tls.crt", &tls.certificate_pem), ("tls.key", &tls.key_pem)]
            {
                fs::write(folder.path().join(name), pem).unwrap();
            }
        }
        let url = format!("{scheme}://{address}:{port}");
        let config = format!(
            "I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true\n\
             [server]\nPROTOCOL = {scheme}\nHTTP_ADDR = {address}\nHTTP_PORT = {port}\nROOT_URL = {url}/\n\
             CERT_FILE = {root}/tls.crt\nKEY_FILE = {root}/tls.key\nOFFLINE_MODE = true\n\
             START_SSH_SERVER = true\nBUILTIN_SSH_SERVER_USER = git\nSSH_LISTEN_HOST = {address}\nSSH_PORT = {ssh_port}\n\
             SSH_ROOT_PATH = {root}/ssh\n\
             [database]\nDB_TYPE = sqlite3\nSQLITE_JOURNAL_MODE = WAL\nSQLITE_TIMEOUT = 20000\n\
             [security]\nINSTALL_LOCK = true\n\
             [cron.update_checker]\nENABLED = false\n\
             [log]\nLEVEL = Warn\n"
        );
        fs::write(folder.path().join("app.ini"), config).unwrap();

        let http_address = (address.to_owned(), port);
        let mut gitea = Self { url, token: String::new(), ssh_port, http_address, server: None, folder };
        stdout_of(gitea.command().arg("migrate"));
        let create = ["admin", "user", "create", "--username", USER, "--random-password", "--access-token"];
        let created = stdout_of(gitea.command().args(create).args([
            "--email",
            "ops@example.com",
            "--must-change-password=false",
        ]));
        gitea.token = created.split_whitespace().find(|word| word.len() == 40).unwrap().to_owned();
        gitea.resume();
        gitea
    }

    pub fn stop(&mut self) {
        self.server = None;
    }

    pub fn resume(&mut self) {
        let log = File::create(self.folder.path().join("web.log")).unwrap();
        self.server =
            Some(Background::start(self.command().arg("web").stderr(log.try_clone().unwrap()).stdout(log)));
        wait_for("Gitea to listen", 90, || TcpStream::connect(&self.http_address).ok());
    }

    pub fn ca_file(&self) -> PathBuf {
        self.folder.path().join("ca.crt")
    }

    /// Makes an empty private repo and returns its HTTP URL.
    pub fn create_repo(&self, name: &str) -> String {
        self.api("POST", "user/repos", Some(json!({"name": name, "private": true})));
        format!("{}/{USER}/{name}.git", self.url)
    }

    pub fn with_login(&self, url: &str) -> String {
        url.replace("://", &format!("://{USER}:{}@", self.token))
    }

    /// The repo as Gitea stores it, for Git itself to judge.
    pub fn repo_path(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("data/gitea-repositories/{USER}/{name}.git"))
    }

    pub fn api(&self, method: &str, path: &str, body: Option<Value>) -> Value {
        serde_json::from_str(&self.request(method, path, body)).unwrap_or_default()
    }

    pub fn request(&self, method: &str, path: &str, body: Option<Value>) -> String {
        stdout_of(&mut self.curl(method, path, body))
    }

    /// `None` if it is refused.
    pub fn try_request(&self, method: &str, path: &str, body: Option<Value>) -> Option<()> {
        self.curl(method, path, body).output().unwrap().status.success().then_some(())
    }

    fn curl(&self, method: &str, path: &str, body: Option<Value>) -> Command {
        let mut curl = Command::new("curl");
        curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--max-time", "60", "-X", method]);
        curl.args([
            "-H",
            "Content-Type: application/json",
            "-H",
            &format!("Authorization: token {}", self.token),
        ]);
        if self.ca_file().exists() {
            curl.arg("--cacert").arg(self.ca_file());
        }
        curl.args(body.iter().flat_map(|body| ["--data-binary".to_owned(), body.to_string()]));
        curl.arg(format!("{}/api/v1/{path}", self.url));
        curl
    }

    fn command(&self) -> Command {
        let mut command = Command::new("gitea");
        command
            .arg("--work-path")
            .arg(self.folder.path())
            .arg("--config")
            .arg(self.folder.path().join("app.ini"));
        command.env("HOME", self.folder.path());
        command
    }
}
