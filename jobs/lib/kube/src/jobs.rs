//! Jobs with deterministic names, so that a later process can find them.

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::{
    Cluster, Collection, Error, PodState, RUN_LABEL,
    node_jobs::refusals,
    pod_state::{SlimPod, state_of},
};

pub struct Jobs {
    cluster: Cluster,
    namespace: String,
    run: String,
}

#[derive(Debug, PartialEq)]
pub enum JobState {
    /// The Job has not finished. The value is the reason, unless the Job is simply running.
    Waiting(Option<String>),
    Succeeded,
    Failed(String),
}

impl Jobs {
    /// `run` labels every Job.
    pub fn new(cluster: &Cluster, namespace: &str, run: &str) -> Self {
        Self { cluster: cluster.clone(), namespace: namespace.to_owned(), run: run.to_owned() }
    }

    /// If a Job with this name already exists, it is left unchanged.
    pub async fn create(&self, name: &str, mut spec: Value) -> Result<(), Error> {
        let labels = &mut spec["template"]["metadata"]["labels"];
        labels[RUN_LABEL] = self.run.as_str().into();
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name, "labels": labels}, "spec": spec});
        self.cluster.create::<IgnoredAny>(&self.collection(), name, &job).await.map(drop)
    }

    pub async fn state(&self, name: &str) -> Result<JobState, Error> {
        let Some(job) = self.cluster.get::<Job>(&self.collection().object(name)).await? else {
            return Ok(JobState::Failed("its Job was deleted".to_owned()));
        };
        let status = job.status.unwrap_or_default();
        let failure = status
            .conditions
            .into_iter()
            .flatten()
            .find(|condition| condition.type_ == "Failed" && condition.status == "True");
        if status.succeeded > Some(0) {
            return Ok(JobState::Succeeded);
        } else if failure.is_none() && status.ready > Some(0) {
            return Ok(JobState::Waiting(None));
        }
        let pod = self.pod_of(name).await?;
        Ok(match (pod.as_ref().and_then(SlimPod::exit_code), pod, failure) {
            (Some(0), _, None) => JobState::Succeeded,
            (Some(code), _, _) if code != 0 => JobState::Failed(format!("it exited with code {code}")),
            (_, _, Some(failure)) => {
                JobState::Failed(format!("its Job failed: {}", failure.reason.unwrap_or_default()))
            }
            (_, Some(pod), None) => state_of(pod).into(),
            // Only Events show why a Job has no pod, and we may not be allowed to read them.
            (_, None, None) => {
                let refused = refusals(&self.cluster, &self.namespace)
                    .await
                    .ok()
                    .and_then(|mut all| all.remove(&job.metadata.uid?));
                refused.map_or(JobState::Waiting(Some("its Job has no pod".to_owned())), JobState::from)
            }
        })
    }

    pub async fn log(
        &self,
        name: &str,
        tail_lines: Option<usize>,
        max_bytes: usize,
    ) -> Result<String, Error> {
        let pod = self.pod_of(name).await?.ok_or_else(|| Error::from_status(404, "its pod is gone", None))?;
        self.cluster.log(&self.namespace, pod.name(), tail_lines, max_bytes).await
    }

    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.cluster.delete(&self.collection().object(name)).await
    }

    /// Deletes the Jobs with their pods, and everything else that they own.
    pub async fn remove_all(&self) -> Result<(), Error> {
        let selector = format!("{RUN_LABEL}={}", self.run);
        self.cluster.delete_all(&self.collection().with_labels(selector.as_str())).await
    }

    /// A terminating pod belongs to an earlier Job with the same name, so it is skipped.
    async fn pod_of(&self, job: &str) -> Result<Option<SlimPod>, Error> {
        let selector = format!("job-name={job}");
        let collection = Collection::namespaced::<Pod>(&self.namespace).with_labels(selector.as_str());
        let (pods, _) = self.cluster.list::<SlimPod>(&collection).await?;
        Ok(pods.into_iter().find(|pod| !pod.is_deleted()))
    }

    fn collection(&self) -> Collection {
        Collection::namespaced::<Job>(&self.namespace)
    }
}

impl From<PodState> for JobState {
    fn from(pod: PodState) -> Self {
        match pod {
            PodState::Running { .. } => Self::Waiting(None),
            PodState::Waiting(reason) => Self::Waiting(Some(reason)),
            PodState::Over(reason) => Self::Failed(reason),
            PodState::Refused(reason) => Self::Failed(format!("its pod was refused: {reason}")),
        }
    }
}
