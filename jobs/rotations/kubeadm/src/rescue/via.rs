//! Running commands on a host through `--via`.
//!
//! ssh passes its arguments through a shell and nsenter does not, so every argument is a word that needs no quoting.
//! All else goes through stdin.

use std::{env, fs, process::Stdio, time::Duration};

use keelwatch_results::text::printable;
use tokio::{io::AsyncWriteExt, process::Command, sync::OnceCell, time::timeout};

use super::protocol::{ANSWER, Envelope, RESCUE_FOLDER, RescueAnswer, RescueOrder};
use crate::host::restore_program::OwnProgram;

const PLACEHOLDER: &str = "{host}";
const SHORT: Duration = Duration::from_secs(60);
/// For a copy of the program or of etcd's data, and for the restart of every workload.
const LONG: Duration = Duration::from_secs(30 * 60);

pub struct Connection {
    pub name: String,
    /// The words that come before a command. There are none for this machine.
    via: Vec<String>,
    /// The words that run keelwatch there.
    program: Vec<String>,
    has_a_copy: bool,
}

/// This program's files, one after another, with the name and length of each.
#[derive(Default)]
pub struct Payload(OnceCell<(OwnProgram, Vec<u8>, Vec<usize>)>);

impl Connection {
    pub fn to_this_machine() -> Result<Self, String> {
        let program = env::current_exe().map_err(|error| format!("cannot find this program: {error}"))?;
        Ok(Self {
            name: "this host".to_owned(),
            via: Vec::new(),
            program: vec![program.display().to_string()],
            has_a_copy: false,
        })
    }

    pub fn through(via: &str, host: &str) -> Result<Self, String> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || ".-_:".contains(letter);
        if host.is_empty() || host.starts_with('-') || !host.chars().all(is_plain) {
            return Err(format!("--host {host:?} is not a host's name or address"));
        }
        let words = shlex::split(via).ok_or("--via has a quote that is not closed")?;
        if !words.iter().any(|word| word.contains(PLACEHOLDER)) {
            return Err(format!("--via must have {PLACEHOLDER} in it, as in 'ssh root@{PLACEHOLDER}'"));
        }
        let via = words.iter().map(|word| word.replace(PLACEHOLDER, host)).collect();
        Ok(Self { name: host.to_owned(), via, program: vec!["keelwatch".to_owned()], has_a_copy: false })
    }

    /// Copies this program to the host, unless it has this version of keelwatch.
    pub async fn prepare(&mut self, payload: &Payload) -> Result<(), String> {
        if self.via.is_empty() {
            return Ok(());
        }
        let system = self.script("uname -sm; id -u").await?;
        let lines = Vec::from_iter(system.lines().rev().take(2));
        let [user, system] = lines[..] else {
            return Err(format!("{}: --via did not run a command there", self.name));
        };
        if user != "0" {
            return Err(format!(
                "{}: --via must run commands as root, as with 'ssh USER@{PLACEHOLDER} sudo'",
                self.name
            ));
        } else if self.exchange(RescueOrder::Look).await.is_ok() {
            return Ok(());
        } else if env::consts::OS != "linux" || system != format!("Linux {}", env::consts::ARCH) {
            return Err(format!(
                "{}: this program does not run on {}: install the same version of keelwatch there",
                self.name,
                printable(system)
            ));
        }
        self.has_a_copy = true;
        self.copy(payload).await
    }

    pub async fn ask(&self, order: RescueOrder) -> Result<RescueAnswer, String> {
        self.exchange(order).await?.map_err(|cause| format!("{}: {}", self.name, printable(&cause)))
    }

    /// The folder itself stays if it holds a backup.
    pub async fn remove_copy(&self) {
        let script = format!("rm -rf {RESCUE_FOLDER}/program; rmdir {RESCUE_FOLDER} 2>/dev/null || true");
        if self.has_a_copy
            && let Err(cause) = self.script(&script).await
        {
            tracing::warn!("The program's copy is left in {RESCUE_FOLDER}: {cause}");
        }
    }

    async fn copy(&mut self, payload: &Payload) -> Result<(), String> {
        let (program, bytes, lengths) = payload.0.get_or_try_init(async || read_own_program()).await?;
        let folder = format!("{RESCUE_FOLDER}/program");
        // A copy from an earlier try may still be running, so its files are removed and not overwritten.
        self.script(&format!("umask 077; rm -rf {folder}; mkdir -p {folder}")).await?;
        self.run(&["dd".to_owned(), format!("of={folder}/all"), "bs=1048576".to_owned()], bytes, LONG)
            .await?;
        let mut script = format!("cd {folder}; [ \"$(wc -c <all)\" -eq {} ]\n", bytes.len());
        let mut start = 1;
        for ((_, name), length) in program.files.iter().zip(lengths) {
            let name = shlex::try_quote(name).map_err(|error| error.to_string())?;
            script += &format!("tail -c +{start} all | head -c {length} >{name}; chmod 700 {name}\n");
            start += length;
        }
        self.script(&(script + "rm all")).await?;
        self.program = program.command_in(&folder);
        Ok(())
    }

    /// The outer error is that keelwatch could not be run there.
    async fn exchange(&self, order: RescueOrder) -> Result<Result<RescueAnswer, String>, String> {
        let limit = if matches!(order, RescueOrder::Look | RescueOrder::Sign(_)) { SHORT } else { LONG };
        let envelope = serde_json::json!(Envelope { version: env!("CARGO_PKG_VERSION").to_owned(), order });
        let words = [self.program.clone(), vec!["on-node".to_owned(), "rescue".to_owned()]].concat();
        let output = self.run(&words, envelope.to_string().as_bytes(), limit).await?;
        let answer = output.lines().find_map(|line| serde_json::from_str(line.strip_prefix(ANSWER)?).ok());
        answer.ok_or(format!("{}: its answer cannot be read", self.name))
    }

    async fn script(&self, text: &str) -> Result<String, String> {
        self.run(&["sh".to_owned()], format!("set -e\n{text}\n").as_bytes(), SHORT).await
    }

    async fn run(&self, words: &[String], input: &[u8], limit: Duration) -> Result<String, String> {
        let all = [&self.via[..], words].concat();
        let failed = |cause: String| format!("{}: `{}` {cause}", self.name, all.join(" "));
        let mut command = Command::new(&all[0]);
        command
            .args(&all[1..])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        let mut child = command.spawn().map_err(|error| failed(format!("cannot be run: {error}")))?;
        let stdin = child.stdin.take();
        // A command that ends early says why on stderr, so a broken pipe adds nothing.
        let feed = async { stdin?.write_all(input).await.ok() };
        let finished = timeout(limit, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
        let output = finished.map_err(|_| failed(format!("did not finish in {} s", limit.as_secs())))?;
        let output = output.map_err(|error| failed(error.to_string()))?;
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
            false => Err(failed(format!(
                "ended with {}: {}",
                output.status,
                printable(String::from_utf8_lossy(&output.stderr).trim())
            ))),
        }
    }
}

fn read_own_program() -> Result<(OwnProgram, Vec<u8>, Vec<usize>), String> {
    let program = OwnProgram::find()?;
    let read = |(source, _): &(String, String)| {
        fs::read(source).map_err(|error| format!("cannot read {source}: {error}"))
    };
    let contents = program.files.iter().map(read).collect::<Result<Vec<_>, _>>()?;
    let lengths = contents.iter().map(Vec::len).collect();
    Ok((program, contents.concat(), lengths))
}
