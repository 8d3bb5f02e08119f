//! Runs each try as a Job, named after the run, the step and the try's number. Creating a Job that already
//! exists adopts it.

use std::time::Duration;

use keelwatch_kube::{Cluster, Error, JobState, Jobs};
use keelwatch_results::Name;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Cancel, Executor, MAX_OUTPUT_BYTES, OUT_OF_TIME, StepFailure, TAIL_LINES, Try, Why};
use crate::{Command, journal::short_hash};

/// A finished Job is the only record of its step until a runner has seen it.
const KEEP_FINISHED: Duration = Duration::from_secs(7 * 86_400);
/// The Job's own deadline is later by this much, so that a live runner stops the Job first and reports why.
const DEADLINE_MARGIN: Duration = Duration::from_secs(30);
const FIRST_POLL: Duration = Duration::from_millis(250);
const LAST_POLL: Duration = Duration::from_secs(3);

pub struct Kubernetes {
    jobs: Jobs,
    run: Name,
    identity: String,
    default_image: Option<String>,
}

impl Kubernetes {
    /// `identity` is the same for every runner of this journal, and for no other.
    pub fn new(cluster: &Cluster, run: &Name, identity: &str, default_image: Option<String>) -> Self {
        let identity = short_hash(identity);
        Self {
            jobs: Jobs::new(cluster, cluster.namespace(), &identity),
            run: run.clone(),
            identity,
            default_image,
        }
    }

    /// Call this only once the journal holds what the Jobs did.
    pub async fn remove_jobs(&self) -> Result<(), Error> {
        self.jobs.remove_all().await
    }

    fn job_name(&self, attempt: &Try<Command>) -> String {
        let step =
            short_hash(&json!([self.identity, attempt.stage, attempt.item, attempt.is_undo]).to_string());
        let readable: String =
            attempt.stage.as_str().to_lowercase().replace(['.', '_'], "-").chars().take(25).collect();
        format!("{}{readable}-{step}-{}", if attempt.is_undo { "undo-" } else { "" }, attempt.number)
    }

    fn spec(&self, command: &Command, time_left: Duration) -> Value {
        let mut pod = command.placement();
        let mut container = command.container(self.default_image.as_deref());
        container["name"] = "step".into();
        pod["containers"] = json!([container]);
        pod["restartPolicy"] = "Never".into();
        pod["automountServiceAccountToken"] = command.pod.service_account.is_some().into();
        pod["enableServiceLinks"] = false.into();
        pod["terminationGracePeriodSeconds"] = 5.into();
        let labels = json!({"app.kubernetes.io/name": "keelwatch", "app.kubernetes.io/component": "step", "sidecar.istio.io/inject": "false"});
        json!({
            "backoffLimit": 0,
            "activeDeadlineSeconds": (time_left + DEADLINE_MARGIN).as_secs(),
            "ttlSecondsAfterFinished": KEEP_FINISHED.as_secs(),
            "template": {"metadata": {"labels": labels, "annotations": {"linkerd.io/inject": "disabled"}}, "spec": pod},
        })
    }

    /// Keeps waiting while the API server is down. Only the stage's deadline ends the wait.
    async fn watch(&self, name: &str, spec: &Value, why_waiting: &mut Option<String>) -> Result<(), String> {
        let mut is_created = false;
        let mut pause = FIRST_POLL;
        loop {
            let state = match is_created {
                true => self.jobs.state(name).await,
                false => self.jobs.create(name, spec.clone()).await.map(|()| JobState::Waiting(None)),
            };
            is_created |= state.is_ok();
            *why_waiting = match state {
                Ok(JobState::Succeeded) => return Ok(()),
                Ok(JobState::Failed(cause)) => return Err(cause),
                Ok(JobState::Waiting(cause)) => cause,
                Err(error) if error.is_transient() => Some(error.to_string()),
                Err(error) => {
                    return Err(format!(
                        "its Job could not be {}: {error}",
                        if is_created { "read" } else { "created" }
                    ));
                }
            };
            sleep(pause).await;
            pause = LAST_POLL.min(pause.mul_f32(1.2));
        }
    }
}

impl Executor<Command> for Kubernetes {
    async fn run(&self, attempt: Try<'_, Command>, cancel: Cancel) -> Result<String, StepFailure> {
        let command = attempt.action.for_step(&self.run, attempt.item.as_ref()).map_err(StepFailure::new)?;
        let name = self.job_name(&attempt);
        let spec = self.spec(&command, attempt.time_left);
        let mut why_waiting = None;
        tracing::debug!("{} is the Job {name}", attempt.label());
        let ended = tokio::select! {
            ended = self.watch(&name, &spec, &mut why_waiting) => Ok(ended),
            why = cancel => Err(why),
        };
        let problem = match &ended {
            Ok(Ok(())) if !attempt.wants_output => return Ok(String::new()),
            Ok(Ok(())) => {
                let log = self.jobs.log(&name, None, MAX_OUTPUT_BYTES).await;
                return log
                    .map_err(|error| StepFailure::new(format!("its output could not be read: {error}")));
            }
            Err(Why::Stop) => return Err(StepFailure::new("its Job is left running")),
            Ok(Err(cause)) => cause.clone(),
            Err(Why::Deadline) => {
                why_waiting.map_or(OUT_OF_TIME.to_owned(), |cause| format!("{OUT_OF_TIME}: {cause}"))
            }
        };
        let log = self.jobs.log(&name, Some(TAIL_LINES), MAX_OUTPUT_BYTES).await.unwrap_or_default();
        // A failed Job is kept, to show the next runner that this try was used. Checks are too many to keep,
        // and safe to repeat.
        if (ended.is_err() || attempt.is_check)
            && let Err(error) = self.jobs.remove(&name).await
        {
            tracing::warn!("Could not delete the Job {name}, so it runs until it ends by itself: {error}");
        }
        Err(StepFailure::with_log(problem, &log))
    }
}
