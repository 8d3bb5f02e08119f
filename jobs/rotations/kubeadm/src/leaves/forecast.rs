//! The plan of a renewal.

use keelwatch_results::Outcome;
use keelwatch_rotation_driver::{Error, Record, Request, RotationStore};
use keelwatch_x509::Certificate;

use super::{
    LeavesActions,
    actions::{first_end, signing_cas},
    due, leftovers,
    runbook::{Leaves, lasting_until},
};
use crate::{
    flags::{CONTROLLER_MANAGER, SCHEDULER},
    planning::{Planning, Plans},
};

impl Plans<Leaves> for LeavesActions {
    async fn forecast(
        &self,
        store: &RotationStore,
        record: Option<&Record<Leaves>>,
        request: &Request<Leaves>,
        with_hosts: bool,
    ) -> Result<Outcome, Error> {
        let client = &self.client;
        let mut planning = Planning::begin(client, store, record, request, with_hosts).await?;
        planning.add_hosts(|node| match node.is_control_plane() {
            true => &["kubelet", CONTROLLER_MANAGER, SCHEDULER],
            false => &["kubelet"],
        });
        let mut advice = Vec::from_iter(leftovers::readers(client, &planning.snapshot.pods, |pod| {
            planning.files_on(&pod.node)
        }));
        if with_hosts {
            let reports = &planning.reports;
            let cas = signing_cas(reports)?;
            let leaves = Vec::from_iter(reports.values().flat_map(|report| due::leaves(report, &cas)));
            let is_a_copy = |copy: &Certificate| {
                leaves.iter().any(|(_, leaf)| leaf.subject == copy.subject && leaf.issuer == copy.issuer)
            };
            advice.extend(leftovers::ending_cas(reports, &cas));
            advice.extend(leftovers::externally_managed(reports, &cas));
            advice.extend(leftovers::copies(client, reports, &cas, is_a_copy).await);
            planning.data.from_name = first_end(reports, &cas).map(lasting_until);
        }
        planning.data.advice.extend(advice);
        Ok(planning.finish())
    }
}
