//! A Job that does one thing with a node's own files, prints its answer, and ends.

use std::{collections::HashMap, time::Duration};

use async_recursion::async_recursion as boxed;
use futures::{StreamExt, TryStreamExt, stream};
use keelwatch_kube::{Node, NodeJob, NodePod, PodState};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    time::{Instant, sleep, timeout},
};

use crate::{
    CREATES_AT_ONCE, Error, Fleet, cannot,
    on_node::{ANSWER, HOST_MOUNT, NODE_ADDRESS_VARIABLE, ORDER_VARIABLE, QUESTION, SECRET_MOUNT},
};

const SILENT: &str = "its kubelet has stopped reporting, so it cannot start a pod";
const LOG_TIME: Duration = Duration::from_secs(15);
const CONVERSATION_TIME: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct NodeTask<'a> {
    /// What follows `keelwatch on-node`, and the pod's component label.
    pub name: &'a str,
    /// The task's input. It is in the Job's spec, so it must not be secret.
    pub order: String,
    /// Host paths, with the hostPath type of each.
    pub mounts: &'a [(&'a str, &'a str)],
    pub may_write: bool,
    pub sees_processes: bool,
    pub secret: Option<&'a str>,
    /// How long the task may run after it has started.
    pub working_time: Duration,
    /// Produces the reply to each question that the task asks. Replies are sent to its stdin.
    pub reply: Option<&'a dyn Fn(&str) -> String>,
}

type TaskAnswer = Result<String, String>;

impl Fleet {
    /// Returns each node's answer, or the reason why there is none. A fleet can run only one task.
    #[boxed(?Send)]
    pub async fn run_task(&self, nodes: &[&Node], task: &NodeTask<'_>) -> Result<Vec<TaskAnswer>, Error> {
        let start_time = self.start_time(nodes.len());
        let start_by = Instant::now() + start_time;
        let create = async |(index, node): (usize, &&Node)| {
            if node.is_silent() {
                return Ok(Some(Err(SILENT.to_owned())));
            }
            let name = self.object_name(index);
            match self
                .host_jobs
                .create(self.task_job(&name, node, task, start_time + task.working_time))
                .await
            {
                Ok(()) => Ok(None),
                Err(cause) if cause.is_admission_refusal() => Ok(Some(Err(refused(&cause.to_string())))),
                Err(cause) => Err(cannot("create Jobs", &self.host_jobs)(cause)),
            }
        };
        let mut outcomes: Vec<_> = stream::iter(nodes.iter().enumerate().map(create))
            .buffered(CREATES_AT_ONCE)
            .try_collect()
            .await?;
        let mut history: Vec<_> = nodes.iter().map(|_| PodHistory::default()).collect();
        while outcomes.contains(&None) {
            sleep(Duration::from_millis(300 + 2 * nodes.len() as u64)).await;
            let mut pods =
                self.host_jobs.pods_by_job().await.map_err(cannot("list pods", &self.host_jobs))?;
            let mut refusals = HashMap::new();
            if pods.is_empty() {
                refusals = self.host_jobs.refusals().await.unwrap_or_default();
            }
            let open = outcomes
                .iter_mut()
                .zip(&mut history)
                .enumerate()
                .filter(|(_, (outcome, _))| outcome.is_none());
            let looks = open.map(|(index, (outcome, history))| {
                let pod = pods.remove(&self.object_name(index));
                let refusal = refusals.remove(&self.object_name(index));
                async move { *outcome = self.poll_task(pod, refusal, history, task, start_by).await }
            });
            stream::iter(looks).buffer_unordered(CREATES_AT_ONCE).count().await;
        }
        Ok(outcomes.into_iter().flatten().collect())
    }

    /// Returns `None` while the task has not finished or failed.
    async fn poll_task(
        &self,
        pod: Option<NodePod>,
        refusal: Option<PodState>,
        history: &mut PodHistory,
        task: &NodeTask<'_>,
        start_by: Instant,
    ) -> Option<TaskAnswer> {
        let state = match pod {
            Some(NodePod { name, exit_code: Some(0), .. }) => return Some(self.answer_of(&name).await),
            Some(pod) => pod.state,
            None if history.had_a_pod => PodState::Over("its pod was deleted".to_owned()),
            None => return Self::without_a_pod(refusal, start_by),
        };
        history.had_a_pod = true;
        match state {
            PodState::Running { pod, .. } => {
                let is_first_sight = !std::mem::replace(&mut history.has_run, true);
                if let Some(reply) = task.reply.filter(|_| is_first_sight) {
                    let talk = timeout(CONVERSATION_TIME, self.converse(&pod, reply)).await;
                    if let Err(cause) = talk.unwrap_or(Err("no answer".to_owned())) {
                        return Some(Err(format!("keelwatch could not attach to its pod: {cause}")));
                    }
                }
                let is_late = Instant::now() > start_by + task.working_time;
                is_late.then(|| Err("its pod did not finish in time, or its kubelet has stopped".to_owned()))
            }
            // A kubelet that has just restarted may report a running pod as waiting.
            PodState::Waiting(reason) => {
                let grace = if history.has_run { task.working_time } else { Duration::ZERO };
                (Instant::now() > start_by + grace).then_some(Err(reason))
            }
            PodState::Over(reason) | PodState::Refused(reason) => Some(Err(reason)),
        }
    }

    fn without_a_pod(refusal: Option<PodState>, start_by: Instant) -> Option<TaskAnswer> {
        match refusal {
            Some(PodState::Refused(cause)) => Some(Err(refused(&cause))),
            Some(PodState::Over(reason)) => Some(Err(reason)),
            _ if Instant::now() < start_by => None,
            Some(PodState::Waiting(reason)) => Some(Err(reason)),
            _ => Some(Err("its pod was not created".to_owned())),
        }
    }

    /// The task waits for a first line, so that it asks nothing before we are listening.
    async fn converse(&self, pod: &str, reply: &dyn Fn(&str) -> String) -> Result<(), String> {
        let (from, mut to) = self.host_jobs.attach(pod).await.map_err(|error| error.to_string())?;
        let mut lines = BufReader::new(from).lines();
        let mut next = String::new();
        loop {
            to.write_all(format!("{next}\n").as_bytes()).await.map_err(|error| error.to_string())?;
            let line = lines.next_line().await.map_err(|error| error.to_string())?;
            match line.as_ref().and_then(|line| line.strip_prefix(QUESTION)) {
                Some(question) => next = reply(question),
                None => return Ok(()),
            }
        }
    }

    /// The first read after a change of certificates can fail.
    async fn answer_of(&self, pod: &str) -> TaskAnswer {
        let give_up = Instant::now() + LOG_TIME;
        loop {
            match self.host_jobs.log(pod).await {
                Ok(log) => return Ok(log.lines().filter_map(|line| line.strip_prefix(ANSWER)).collect()),
                Err(error) if Instant::now() > give_up => {
                    return Err(format!("its log cannot be read: {error}"));
                }
                Err(_) => sleep(Duration::from_millis(500)).await,
            }
        }
    }

    fn task_job<'a>(
        &self,
        name: &'a str,
        node: &'a Node,
        task: &NodeTask,
        lifetime: Duration,
    ) -> NodeJob<'a> {
        let mut volumes = Vec::new();
        let mut mounts = Vec::new();
        for (index, (path, kind)) in task.mounts.iter().enumerate() {
            let name = format!("host-{index}");
            volumes.push(json!({"name": name, "hostPath": {"path": path, "type": kind}}));
            mounts.push(json!({"name": name, "mountPath": format!("{HOST_MOUNT}{path}"), "readOnly": !task.may_write}));
        }
        if let Some(secret) = task.secret {
            volumes.push(json!({"name": "keys", "secret": {"secretName": secret, "defaultMode": 0o400}}));
            mounts.push(json!({"name": "keys", "mountPath": SECRET_MOUNT, "readOnly": true}));
        }
        let security = match task.may_write || task.sees_processes {
            // SELinux and AppArmor allow only a privileged container to write these files, or to inspect and
            // signal the kubelet.
            true => json!({"privileged": true, "readOnlyRootFilesystem": true}),
            false => json!({
                "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "seLinuxOptions": {"type": "spc_t"},
                "capabilities": {"drop": ["ALL"], "add": ["DAC_READ_SEARCH"]},
            }),
        };
        let container = json!({
            "name": task.name,
            "image": self.options.image,
            "imagePullPolicy": self.options.pull_policy,
            "args": ["on-node", task.name],
            "env": [
                {"name": NODE_ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.hostIP"}}},
                {"name": ORDER_VARIABLE, "value": task.order},
            ],
            "stdin": task.reply.is_some(), "stdinOnce": task.reply.is_some(),
            "resources": self.options.resources("256Mi"),
            "terminationMessagePolicy": "FallbackToLogsOnError",
            "securityContext": security,
            "volumeMounts": mounts,
        });
        let mut pod = self.options.pod_with(container);
        let own: [(_, Value); 4] = [
            ("hostNetwork", true.into()),
            ("hostPID", task.sees_processes.into()),
            ("securityContext", json!({"runAsUser": 0, "runAsGroup": 0})),
            ("volumes", volumes.into()),
        ];
        own.into_iter().for_each(|(key, value)| pod[key] = value);
        NodeJob { name, node: node.name(), labels: self.options.labels_for(task.name), pod, lifetime }
    }
}

#[derive(Default)]
struct PodHistory {
    had_a_pod: bool,
    has_run: bool,
}

fn refused(cause: &str) -> String {
    format!("its pod was refused: {cause}")
}
