use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
};

use keelwatch_testkit::{fake::FakeCluster, process::stdout_of};
use serde_json::Value;
use tempfile::TempDir;

pub const NONE: [&str; 0] = [];

pub fn source_root() -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn path_with_keelwatch() -> String {
    format!(
        "{}:{}",
        env!("CARGO_BIN_EXE_keelwatch").trim_end_matches("/keelwatch"),
        env::var("PATH").unwrap()
    )
}

/// A user with a folder and a home of their own.
pub struct User {
    folder: TempDir,
    kubeconfig: Option<PathBuf>,
}

impl User {
    pub fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), kubeconfig: None }
    }

    pub fn of(cluster: &FakeCluster) -> Self {
        Self::with_kubeconfig(cluster.kubeconfig())
    }

    pub fn with_kubeconfig(file: impl Into<PathBuf>) -> Self {
        Self { kubeconfig: Some(file.into()), ..Self::new() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// `arguments` are split at spaces.
    pub fn keelwatch(&self, arguments: &str) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_keelwatch"));
        command.args(arguments.split_whitespace());
        command
    }

    /// With its clock off by `offset`, such as "+1h".
    pub fn keelwatch_at(&self, offset: &str, arguments: &str) -> Command {
        let mut command = self.command("faketime");
        command.args(["-f", offset, env!("CARGO_BIN_EXE_keelwatch")]).args(arguments.split_whitespace());
        command
    }

    /// The path of a copy without debug information, as a release is.
    pub fn stripped_keelwatch(&self) -> String {
        let copy = self.path("programs/keelwatch");
        stdout_of(Command::new("install").args(["-D", "-s", env!("CARGO_BIN_EXE_keelwatch")]).arg(&copy));
        copy.display().to_string()
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.keelwatch(arguments).ran()
    }

    pub fn git(&self, repo: impl AsRef<Path>, arguments: &str) -> String {
        let mut git = self.command("git");
        git.arg("-C").arg(repo.as_ref()).args(["-c", "user.name=test", "-c", "user.email=test@example.com"]);
        stdout_of(git.args(arguments.split_whitespace()))
    }

    /// The run files on a branch, as Git itself lists them.
    pub fn stored_runs(&self, repo: impl AsRef<Path>, branch: &str) -> Vec<String> {
        let files = self.git(repo, &format!("ls-tree -r --name-only {branch}"));
        files.lines().filter(|path| path.split('/').count() == 6).map(str::to_owned).collect()
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", env::var_os("PATH").unwrap()).env("HOME", self.folder.path());
        command.envs(self.kubeconfig.iter().map(|file| ("KUBECONFIG", file))).current_dir(self.folder.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Keeps a test that fills every core apart from one that needs them, until the guard is dropped.
pub fn reserve_the_cores() -> std::sync::MutexGuard<'static, ()> {
    static CORES: std::sync::Mutex<()> = std::sync::Mutex::new(());
    CORES.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

pub trait Finish {
    fn ran(self) -> Ran;
}

impl Finish for &mut Command {
    fn ran(self) -> Ran {
        self.spawn().unwrap().ran()
    }
}

impl Finish for Child {
    fn ran(self) -> Ran {
        let Output { status, stdout, stderr } = self.wait_with_output().unwrap();
        Ran {
            code: status.code(),
            stdout: String::from_utf8(stdout).unwrap(),
            stderr: String::from_utf8(stderr).unwrap(),
        }
    }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "no {text:?} in:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "no {text:?} in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn never_shows(self, secret: &str) -> Self {
        assert!(!self.stdout.contains(secret) && !self.stderr.contains(secret), "{self:?}");
        self
    }

    /// The one result of `-o json`, which must fit the published schema.
    #[track_caller]
    pub fn result(&self) -> Value {
        let [result]: [Value; 1] = serde_json::from_str(&self.stdout).unwrap_or_else(|_| panic!("{self:?}"));
        let schema =
            serde_json::from_str(include_str!("../../../../manifests/schemas/result.schema.json")).unwrap();
        jsonschema::validate(&schema, &result).unwrap();
        result
    }

    #[track_caller]
    pub fn findings(&self) -> Vec<String> {
        findings(&self.result())
    }
}

/// Each finding as "severity code subject".
pub fn findings(result: &Value) -> Vec<String> {
    let line =
        |finding: &Value| ["severity", "code", "subject"].map(|key| finding[key].as_str().unwrap()).join(" ");
    result["findings"].as_array().unwrap().iter().map(line).collect()
}

pub fn node<'a>(result: &'a Value, name: &str) -> &'a Value {
    result["data"]["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap()
}

/// The margin is for a machine that is busy with other tests. ci/bench measures the real accuracy.
#[track_caller]
pub fn assert_offset(clock: &Value, true_ms: i64) {
    let [offset, uncertainty] = ["offset_ms", "uncertainty_ms"].map(|key| clock[key].as_i64().unwrap());
    assert!((offset - true_ms).abs() <= uncertainty + 300, "{clock} should be about {true_ms}");
}

pub fn signal(child: &Child, name: &str) {
    stdout_of(Command::new("kill").args(["-s", name, &child.id().to_string()]));
}
