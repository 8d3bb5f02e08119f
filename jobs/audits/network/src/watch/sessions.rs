//! Keeps a connection to each agent, and fetches its observations every second.

use std::{collections::HashSet, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use keelwatch_agent::{Link, patrol::TICK_MS};
use keelwatch_node_jobs::Place;
use tokio::{
    sync::Semaphore,
    time::{MissedTickBehavior, interval, sleep},
};

use super::Watch;
use crate::site::SiteAgent;

const LOOK_FOR_AGENTS: Duration = Duration::from_millis(250);
const CONNECTS_AT_ONCE: usize = 200;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(4);
/// The revision of the agent protocol that added patrols.
const PATROL_REVISION: u32 = 2;

impl Watch {
    /// Returns once the watch is over, and the agents have been told.
    pub(super) async fn poll_agents(
        &self,
        connect: impl AsyncFn(&Place, &SiteAgent) -> Result<Link, String>,
    ) {
        let connecting = Semaphore::new(CONNECTS_AT_ONCE);
        let connect_in_turn = async |place: &Place, agent: &SiteAgent| {
            let _turn = connecting.acquire().await;
            connect(place, agent).await
        };
        let mut sessions = FuturesUnordered::new();
        let mut polled = HashSet::new();
        let mut looks = interval(LOOK_FOR_AGENTS);
        while !self.is_over.get() {
            tokio::select! {
                Some(place) = sessions.next() => drop(polled.remove(&place)),
                _ = looks.tick() => {
                    let new = self.running_agents().into_iter().filter(|place| polled.insert(place.clone()));
                    sessions.extend(new.map(|place| self.keep_polling(place, &connect_in_turn)));
                }
            }
        }
        while sessions.next().await.is_some() {}
    }

    /// Returns the place when it no longer has an agent.
    async fn keep_polling(
        &self,
        place: Place,
        connect: &impl AsyncFn(&Place, &SiteAgent) -> Result<Link, String>,
    ) -> Place {
        let mut pause = FIRST_RETRY;
        while let Some(agent) = self.agent_at(&place).filter(|_| !self.is_over.get()) {
            let polling = async {
                let link = connect(&place, &agent).await?;
                if link.hello().revision < PATROL_REVISION {
                    return Err("its agent is from an older keelwatch, which cannot watch".to_owned());
                }
                pause = FIRST_RETRY;
                self.poll(link, &place, &agent).await
            };
            if let Err(problem) = polling.await {
                tracing::debug!("{} on the {} network: {problem}", place.0, place.1.as_str());
                if let Some(contact) = self.observer.borrow_mut().contacts.by_place.get_mut(&place) {
                    contact.problem = problem;
                }
                sleep(pause).await;
                pause = SLOWEST_RETRY.min(2 * pause);
            }
        }
        place
    }

    async fn poll(&self, mut link: Link, place: &Place, agent: &SiteAgent) -> Result<(), String> {
        self.note_hello(link.hello());
        let mut ticks = interval(Duration::from_millis(TICK_MS));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let is_the_same = self.agent_at(place).is_some_and(|now| now.pod == agent.pod);
            let poll = self.observer.borrow().poll_for(place, fastrand::u32(..));
            let Some(poll) = poll.filter(|_| is_the_same && !self.is_over.get()) else { break };
            let report =
                link.poll(poll).await.map_err(|error| format!("keelwatch lost its agent: {error}"))?;
            self.observer.borrow_mut().take_report(place, report, self.clock.now());
        }
        let watch = self.observer.borrow().id;
        link.end_watch(watch).await;
        Ok(())
    }

    fn running_agents(&self) -> Vec<Place> {
        let observer = self.observer.borrow();
        observer.site.members.keys().map(|end| observer.place_of(*end)).collect()
    }

    fn agent_at(&self, place: &Place) -> Option<SiteAgent> {
        let observer = self.observer.borrow();
        observer.site.members.get(&observer.end_of(place)?).cloned()
    }
}
