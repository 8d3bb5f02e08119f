//! Turns an observation into findings. It does no I/O and reads no clock.

mod agreement;
mod catalogue;
mod constraints;
mod dates;
mod leftovers;
pub mod locked_out;
mod pairs;
#[cfg(test)]
mod tests;
mod token_keys;
mod webhooks;

use jiff::Timestamp;
use keelwatch_results::{Finding, Status, certs::CertsData};

pub use self::agreement::without_a_ca;
use self::catalogue::Catalogue;
use crate::{Options, observation::Observation};

pub fn decide(seen: &Observation, options: &Options, now: Timestamp) -> (Vec<Finding>, CertsData) {
    let at = options.at.unwrap_or(Timestamp::from_second(now.as_second()).unwrap_or(now));
    let catalogue = Catalogue::of(&seen.cert_sources);
    let dates = dates::judge(&catalogue, options, at, now);
    let agreement = agreement::judge(&seen.cert_sources, seen.rotation.as_ref());

    let statuses =
        dates.iter().map(|verdict| verdict.as_ref().map_or(Status::Pass, |verdict| verdict.severity.into()));
    let data = CertsData {
        at,
        certificates: catalogue.records(statuses),
        unlisted: None,
        notes: seen.notes.clone(),
    };
    let findings = [
        seen.findings.clone(),
        dates::findings(&catalogue, &dates),
        pairs::wrong_keys(&seen.cert_sources, &agreement.swapped),
        pairs::wrong_usages(&seen.cert_sources),
        token_keys::judge(&seen.token_issuers),
        pairs::wrong_chains(&seen.cert_sources),
        constraints::judge(&catalogue),
        webhooks::wrong_ca_bundles(&seen.cert_sources),
        pairs::stale_servers(&seen.cert_sources),
        pairs::weak(&catalogue),
        leftovers::stale_processes(&seen.processes, options, at),
        leftovers::left_behind(seen, at),
        agreement.findings,
    ];
    (Finding::one_for_each_key(findings.concat()), data)
}
