//! One runner's view of a rotation, which a kind's actions work with.

use std::cell::{Cell, RefCell};

use jiff::{SignedDuration, Timestamp};
use keelwatch_kube::{Cluster, Node};
use keelwatch_results::{Name, Outcome};
use tokio::sync::Mutex;

use crate::{
    Decision, Error, History, Kind, Record, Request, RotationStore, history::Milestone, nodes::NodeTracker,
    progress::Progress, status, store::RecordWriter,
};

pub struct Rotation<'a, K: Kind> {
    pub store: &'a RotationStore,
    pub request: &'a Request<K>,
    history: &'a History,
    clock_correction: SignedDuration,
    /// `None` until the first stage has passed.
    record: RefCell<Option<Record<K>>>,
    /// The lock keeps writes in order when steps run side by side.
    writer: Mutex<RecordWriter<'a>>,
    /// The last milestone that this runner added to the history.
    milestone: RefCell<Option<Milestone>>,
    /// The stored record has changed since that milestone.
    is_history_behind: Cell<bool>,
    pub(crate) nodes: NodeTracker<K>,
    pub(crate) progress: RefCell<Progress>,
}

impl<'a, K: Kind> Rotation<'a, K> {
    /// Reads the record and decides what the request means for it. It writes nothing.
    pub(crate) async fn load(
        store: &'a RotationStore,
        request: &'a Request<K>,
        history: &'a History,
        runner: &'a str,
    ) -> Result<(Self, Decision), Error> {
        let (record, writer) = store.record_for_update(runner).await?;
        let clock_correction = store.cluster().clock_correction().await;
        let (decision, record) = request.apply_to(record, Timestamp::now() + clock_correction)?;
        let is_repeated = |id: &&Name| decision == Decision::Begin && writer.was_completed::<K>(id.as_str());
        if let Some(id) = request.id.as_ref().filter(is_repeated) {
            return Err(Error::Refused(format!(
                "{id} was completed earlier: give the next rotation a new --id"
            )));
        }
        let rotation = Self {
            store,
            request,
            history,
            clock_correction,
            record: RefCell::new(record),
            writer: Mutex::new(writer),
            milestone: RefCell::default(),
            is_history_behind: Cell::default(),
            nodes: NodeTracker::default(),
            progress: RefCell::default(),
        };
        Ok((rotation, decision))
    }

    pub fn cluster(&self) -> &Cluster {
        self.store.cluster()
    }

    /// By the API server's clock.
    pub fn now(&self) -> Timestamp {
        Timestamp::now() + self.clock_correction
    }

    pub fn has_record(&self) -> bool {
        self.record.borrow().is_some()
    }

    /// Takes a value from the record.
    pub fn read<T>(&self, take: impl FnOnce(&Record<K>) -> T) -> Result<T, Error> {
        self.record.borrow().as_ref().map(take).ok_or_else(no_record)
    }

    pub fn credentials(&self) -> Result<K::Credentials, Error> {
        self.read(|record| record.credentials.clone())
    }

    /// The first stage calls this last. The record is saved when that stage finishes.
    pub fn create_record(&self, credentials: K::Credentials, nodes: &[Node]) {
        let id = self.request.id.as_ref().map_or("", |id| id.as_str());
        self.record.replace(Some(Record::new(id, credentials, nodes)));
    }

    /// Changes the record in memory, so that the change is saved in the same write as the end of the step.
    pub fn amend<T>(&self, change: impl FnOnce(&mut Record<K>) -> T) -> Result<T, Error> {
        self.record.borrow_mut().as_mut().map(change).ok_or_else(no_record)
    }

    /// Changes the record and saves it.
    pub async fn update<T>(&self, change: impl FnOnce(&mut Record<K>) -> T) -> Result<T, Error> {
        let mut writer = self.writer.lock().await;
        let result = self.amend(change)?;
        let record = self.read(Record::clone)?;
        writer.save(&record).await?;
        let milestone = Some(Milestone::of(&record));
        let is_new = *self.milestone.borrow() != milestone;
        if is_new {
            self.history.add(self.outcome());
            self.milestone.replace(milestone);
        }
        self.is_history_behind.set(!is_new);
        Ok(result)
    }

    /// The record keeps times in whole seconds.
    pub(crate) fn whole_seconds(&self) -> Timestamp {
        let now = self.now();
        Timestamp::from_second(now.as_second()).unwrap_or(now)
    }

    pub(crate) async fn claim(&self) -> Result<(), Error> {
        self.writer.lock().await.claim().await
    }

    pub(crate) fn outcome(&self) -> Outcome {
        let record = self.record.borrow();
        status::outcome(record.as_ref(), record.as_ref().map(|record| record.is_running), self.now())
    }

    /// Makes the last result in Git show where this runner stopped, even between two milestones.
    pub(crate) fn complete_history(&self) {
        if self.is_history_behind.take() {
            self.history.add(self.outcome());
        }
    }
}

fn no_record() -> Error {
    Error::Failed("the rotation has not started".to_owned())
}
