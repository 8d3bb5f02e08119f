//! Headless Chromium, driven through chromedriver. It can resolve no name, so it reaches nothing but this machine.

use std::{
    net::TcpStream,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{Background, free_port, stdout_of, wait_for};

pub struct Browser {
    session: String,
    _driver: Background,
    _profile: TempDir,
}

impl Browser {
    pub fn start(address_to_allow: &str) -> Self {
        let port = free_port();
        let profile = TempDir::new().unwrap();
        let driver = Background::start(
            Command::new("chromedriver").arg(format!("--port={port}")).stdout(Stdio::null()),
        );
        wait_for("chromedriver to listen", 60, || TcpStream::connect(("127.0.0.1", port)).ok());
        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking \
            --disable-component-update --disable-sync --no-proxy-server";
        let mut arguments: Vec<_> = flags.split_whitespace().map(str::to_owned).collect();
        arguments.push(format!("--user-data-dir={}", profile.path().display()));
        arguments.push(format!("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {address_to_allow}"));
        // Chromium refuses to start as root with its sandbox on.
        arguments.extend((profile.path().metadata().unwrap().uid() == 0).then(|| "--no-sandbox".to_owned()));
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL", "performance": "ALL"}});
        let sessions = format!("http://127.0.0.1:{port}/session");
        let made = call("POST", &sessions, json!({"capabilities": {"alwaysMatch": wanted}}));
        Self {
            session: format!("{sessions}/{}", made["sessionId"].as_str().unwrap()),
            _driver: driver,
            _profile: profile,
        }
    }

    /// Forgets what was logged before.
    pub fn open(&self, url: &str) {
        self.post("url", json!({"url": "about:blank"}));
        let _ = (self.complaints(), self.requests());
        self.post("url", json!({"url": url}));
    }

    pub fn open_file(&self, file: &Path) {
        self.open(&format!("file://{}", file.display()));
    }

    pub fn evaluate(&self, expression: &str) -> Value {
        self.post("execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// The text of each element that matches and can be seen.
    pub fn shown(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(
            self.evaluate(&format!("{all}.filter(e => e.checkVisibility()).map(e => e.innerText)")),
        )
        .unwrap()
    }

    pub fn click(&self, selector: &str) {
        self.post(&format!("element/{}/click", self.element(selector)), json!({}));
    }

    pub fn type_in(&self, selector: &str, text: &str) {
        self.post(&format!("element/{}/value", self.element(selector)), json!({"text": text}));
    }

    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// Errors and warnings on the console since the last look.
    pub fn complaints(&self) -> Vec<Value> {
        self.log("browser")
            .into_iter()
            .filter(|entry| entry["level"] == "SEVERE" || entry["level"] == "WARNING")
            .collect()
    }

    /// The URLs that were asked for since the last look.
    pub fn requests(&self) -> Vec<String> {
        let events = self
            .log("performance")
            .into_iter()
            .map(|entry| serde_json::from_str::<Value>(entry["message"].as_str().unwrap()).unwrap());
        let sent = events.filter(|event| event["message"]["method"] == "Network.requestWillBeSent");
        let urls =
            sent.map(|event| event["message"]["params"]["request"]["url"].as_str().unwrap().to_owned());
        urls.filter(|url| !url.starts_with("data:")).collect()
    }

    fn log(&self, kind: &str) -> Vec<Value> {
        serde_json::from_value(self.post("se/log", json!({"type": kind}))).unwrap()
    }

    fn element(&self, selector: &str) -> String {
        let found = self.post("element", json!({"using": "css selector", "value": selector}));
        found.as_object().unwrap().values().next().unwrap().as_str().unwrap().to_owned()
    }

    fn post(&self, command: &str, body: Value) -> Value {
        call("POST", &format!("{}/{command}", self.session), body)
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = curl("DELETE", &self.session).output();
    }
}

fn curl(method: &str, url: &str) -> Command {
    let mut curl = Command::new("curl");
    curl.args(["-sS", "--fail-with-body", "--noproxy", "*", "--max-time", "180", "-X", method, url]);
    curl
}

fn call(method: &str, url: &str, body: Value) -> Value {
    serde_json::from_str::<Value>(&stdout_of(curl(method, url).args(["--json", &body.to_string()]))).unwrap()
        ["value"]
        .take()
}
