//! Runs a command beside a simulated cluster or node, or writes a history. ci/bench uses it.

use std::process::{Command, ExitCode};

use keelwatch_testkit::{fake::Scenario, gitea::Gitea, history, kubelet::SimulatedNode, secrets};

const USAGE: &str = "usage: simulate cluster NODES COMMAND...   a fake API server on which n1 is 45 s fast
       simulate node OFFSET_MS COMMAND...   the node `simulated` on the cluster in KUBECONFIG
       simulate secrets NUMBER COMMAND...   a fake API server with TLS Secrets, of which the first has expired
       simulate gitea NAME COMMAND...       a real Gitea, whose repo has the URL RESULTS_URL and the folder RESULTS_PATH
       simulate history RUNS                a results repo, for `git fast-import`";

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [kind, runs] = &arguments[..]
        && kind == "history"
    {
        history::write(runs.parse()?, std::io::stdout().lock())?;
        return Ok(ExitCode::SUCCESS);
    }
    let [kind, number, program, rest @ ..] = &arguments[..] else { return Err(USAGE.into()) };
    let mut command = Command::new(program);
    command.args(rest);
    let status = match kind.as_str() {
        "cluster" => {
            let offsets: Vec<i64> =
                (0..number.parse()?).map(|index: usize| if index == 0 { 45_000 } else { 0 }).collect();
            let cluster = Scenario { lease_seconds: 40, ..Scenario::with_offsets(&offsets) }.start();
            command.env("KUBECONFIG", cluster.kubeconfig()).status()?
        }
        "secrets" => {
            let mut scenario = Scenario::with_offsets(&[]);
            scenario.lists.insert("/api/v1/secrets", secrets::many(number.parse()?));
            let cluster = scenario.start();
            command.env("KUBECONFIG", cluster.kubeconfig()).status()?
        }
        "gitea" => {
            let gitea = Gitea::start("127.0.0.1", None);
            let url = gitea.with_login(&gitea.create_repo(number));
            command.env("RESULTS_URL", url).env("RESULTS_PATH", gitea.repo_path(number)).status()?
        }
        "node" => {
            let _node = SimulatedNode::join("simulated", number.parse()?);
            command.status()?
        }
        _ => return Err(USAGE.into()),
    };
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
