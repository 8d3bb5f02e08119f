use std::{
    fs,
    io::{BufRead, BufReader},
    net::{TcpListener, TcpStream},
    process::Command,
};

use keelwatch_testkit::process::{stdout_of, wait_for};
use serde_json::{Value, json};

use super::{GATEWAY, SHELL_IMAGE, admin, kubectl, source_root};
use crate::support::{Finish, User, signal};

const RUN: &str = "stages run plan.yaml --executor kubernetes --run-id r1 --cluster lab -o json";

/// Each step calls this and says who it is, and ends when the call is dropped.
struct Witness(TcpListener);

impl Witness {
    fn next_call(&self) -> (String, TcpStream) {
        let (stream, _) = wait_for("a step to call", 120, || self.0.accept().ok());
        stream.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
        (BufReader::new(&stream).lines().next().unwrap().unwrap(), stream)
    }

    fn hear(&self, calls: usize) -> Vec<String> {
        (0..calls).map(|_| self.next_call().0).collect()
    }
}

/// `SAY` in the stages is a command that calls the witness with the argument after it.
fn with_plan(stages: &str) -> (User, Witness) {
    stdout_of(Command::new(source_root().join("ci/lab")).args(["image", SHELL_IMAGE, "/bin/bash"]));
    let user = admin();
    let listener = TcpListener::bind((GATEWAY, 0)).unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let say = format!("bash, -c, 'exec 3<>/dev/tcp/{GATEWAY}/{port} && echo \"$0\" >&3 && cat <&3'");
    user.write(
        "plan.yaml",
        format!("name: lab\nimage: {SHELL_IMAGE}\nstages:{}", stages.replace("SAY", &say)),
    );
    (user, Witness(listener))
}

/// By its words, since the pod of the step before may still be listed as running.
fn node_of_step(words: &str) -> Value {
    let pods: Value =
        serde_json::from_str(&kubectl("get pods -l app.kubernetes.io/component=step -o json")).unwrap();
    let says_them = |pod: &&Value| pod["spec"]["containers"].to_string().contains(words);
    pods["items"].as_array().unwrap().iter().find(says_them).unwrap()["spec"]["nodeName"].clone()
}

fn wait_until_nothing_is_left() {
    wait_for("the run's objects to go", 90, || {
        kubectl("get jobs,pods,leases -l app.kubernetes.io/name=keelwatch -o name").is_empty().then_some(())
    });
}

#[test]
#[ignore = "needs the lab"]
fn a_killed_runner_is_followed_by_one_that_adopts_its_jobs_and_each_step_runs_once() {
    let (user, witness) = with_plan(
        r#"
- {name: nodes, withNodes: '!node-role.kubernetes.io/control-plane', node: '{{item}}', parallelism: 1, serviceAccount: default,
   run: [SAY, 'on {{item}}'], undo: [SAY, 'off {{item}}']}
- {name: list, depends: [nodes], run: [bash, -c, 'echo "[\"\$(X) \$\$\"]"']}
- {name: go-ahead, depends: [list], approval: true}
- {name: each, depends: [go-ahead], withParam: list, runAsUser: 65532, run: [SAY, 'do {{item}}'], undo: [SAY, 'undo {{item}}']}"#,
    );
    let start = |flags: &str| user.keelwatch(&format!("{RUN} {flags}")).spawn().unwrap();

    let first = start("");
    assert_eq!(witness.hear(1), ["on w1"]);
    let (second_step, call) = witness.next_call();
    assert_eq!(second_step, "on w2");
    assert_eq!(node_of_step(&second_step), "w2");
    user.run(RUN).exits(2).says("another runner is already running r1: the Lease");
    signal(&first, "KILL");
    first.ran();

    let lease_holder =
        || kubectl("get leases -l app.kubernetes.io/name=keelwatch -o jsonpath={..holderIdentity}");
    let killed = lease_holder();
    let second = start("");
    wait_for("the Lease to be taken over", 90, || (lease_holder() != killed).then_some(()));
    drop(call);
    assert_eq!(second.ran().exits(0).findings(), ["info stages.approval stage/lab/go-ahead"]);

    let approved = start("--approve go-ahead");
    assert_eq!(witness.hear(1), ["do $(X) $$"]);
    assert_eq!(approved.ran().exits(0).result()["data"]["state"], "succeeded");
    let undoing = start("--undo");
    assert_eq!(witness.hear(3), ["undo $(X) $$", "off w2", "off w1"]);
    assert_eq!(undoing.ran().exits(0).result()["data"]["state"], "undone");
    assert!(witness.0.accept().is_err(), "a step ran twice");
    wait_until_nothing_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn a_job_that_fails_or_cannot_start_says_why_and_a_lost_lease_stops_the_runner() {
    let (user, witness) = with_plan(
        "
- {name: fails, run: [bash, -c, 'echo disk on fire >&2; exit 3'], retries: 1}
- {name: nowhere, run: [bash], nodeSelector: {pool: none}, timeout: 10s}
- {name: nobody, run: [bash], serviceAccount: missing, timeout: 10s}
- {name: slow, run: [SAY, slow]}",
    );
    let first = user.keelwatch(RUN).spawn().unwrap();
    let call = witness.next_call();
    kubectl("delete leases -l app.kubernetes.io/name=keelwatch");
    first.ran().exits(2).says("stopped by the loss of the Lease");
    drop(call);

    let result = user.run(RUN).exits(1).says("  disk on fire").result();
    let said = Vec::from_iter(
        result["data"]["steps"].as_array().unwrap().iter().map(|step| step["error"].as_str().unwrap_or("ok")),
    );
    for (said, expected) in
        said.iter().zip(["exited with code 3", "Unschedulable", "\"missing\" not found", "ok"])
    {
        assert!(said.contains(expected), "{said}");
    }
    assert!(said.len() == 4 && witness.0.accept().is_err());
    wait_until_nothing_is_left();
}

#[test]
#[ignore = "needs the lab"]
fn exported_workflows_pass_strict_validation_against_argos_crd() {
    let user = admin();
    let Some(crd) = keelwatch_testkit::samples::shared("samples/schemas/argo-workflow-crd.yaml.gz") else {
        return;
    };
    user.write("crd.yaml", stdout_of(Command::new("gzip").arg("-dc").arg(crd)));
    kubectl(&format!("apply --server-side -f {}", user.path("crd.yaml").display()));
    // `kubectl wait` fails outright on a CRD that has no conditions yet.
    wait_for("the CRD to be served", 60, || {
        user.command("kubectl").args(["get", "workflows"]).ran().code.filter(|code| *code == 0)
    });
    let create = |workflow: &str| {
        user.write("workflow.json", workflow);
        user.command("kubectl")
            .args("create --dry-run=server --validate=strict -f workflow.json".split(' '))
            .ran()
    };

    let list = json!({"name": "1_List", "until": ["x"], "env": {"A": "{{run}}"}, "secrets": ["s"], "runAsUser": 1, "serviceAccount": "a"});
    let each = json!({"name": "each", "withParam": "1_List", "run": ["x"], "node": "{{item}}", "nodeSelector": {"a": "b"}, "tolerations": [{"operator": "Exists"}]});
    user.write("rest.yaml", json!({"name": "The_Rest", "stages": [list, each]}).to_string());
    let examples =
        fs::read_dir(source_root().join("manifests/plans")).unwrap().map(|file| file.unwrap().path());
    for plan in examples.chain([user.path("rest.yaml")]) {
        let workflow = user.keelwatch("stages argo --image i").arg(&plan).ran().exits(0).stdout;
        create(&workflow).exits(0);
        create(&user.keelwatch("stages argo --rbac -n default").arg(&plan).ran().exits(0).stdout).exits(0);
        create(&workflow.replace("retryPolicy", "retryPolcy")).exits(1).says("unknown field");
    }
    kubectl("delete crd workflows.argoproj.io");
}
