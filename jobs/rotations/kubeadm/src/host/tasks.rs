//! Carries out a `Task`, and reports on the host.

use jiff::Timestamp;
use keelwatch_node_files::Inventory;
use keelwatch_x509::{Bundle, seal::Sealed};

use super::{
    Filesystem, ThisHost, apply_step, backup,
    changes::key_in,
    clean_up,
    disk::{RealDisk, Write},
    etcd::Etcd,
    extensions,
    health::{self, admin_client, api_server_address},
    keyring::Keyring,
    other_holders::{other_holders, token_files},
    processes::{controller_manager, stale_processes},
    renewal, restore_program, signer_changes,
    signer_refusals::refusals,
};
use crate::{
    credential::{Credential, Signer, cas_among},
    files::all_cas,
    new_ca::CaWishes,
    task::{Action, ActionOutcome, HostReport, SignerGoal},
};

pub fn carry_out(action: &Action, host: &ThisHost) -> Result<HostReport, String> {
    let files = &host.files;
    let _lock = action.may_write().then(|| backup::lock(&files.root)).transpose()?;
    let controller_manager_before = controller_manager().map(|process| process.pid);
    let mut outcome = ActionOutcome::default();
    match action {
        Action::Look { cas } => return report(host, cas),
        Action::AskExtensions(all) => outcome.extension_answers = extensions::ask(host, all)?,
        Action::Sign(signing) => outcome.signed = renewal::sign(files, signing, Timestamp::now())?,
        Action::SealKeys(addresses) => {
            let keyring = Keyring(&files.whole_host);
            outcome.sealed =
                addresses.iter().map(|address| keyring.seal_for(address)).collect::<Result<_, _>>()?;
        }
        Action::KeepKeys { sealed, generate } => {
            outcome.generated = keep_keys(files, sealed.clone(), generate.as_ref())?
        }
        Action::Snapshot => {
            outcome.snapshot = Some(Etcd::of(files)?.ok_or("this host runs no etcd")?.save_snapshot(files)?)
        }
        Action::Renew { rotation, certificates } => renew(host, rotation, certificates)?,
        Action::TakeRenewalBack { rotation } => take_renewal_back(host, rotation)?,
        Action::Reach(goal) => reach(host, goal)?,
        Action::CleanUp => clean_up(files)?,
    }
    outcome.restarted_controller_manager = controller_manager_before.is_some()
        && controller_manager().map(|process| process.pid) != controller_manager_before;
    Ok(HostReport { outcome, ..files_report(host)? })
}

fn renew(host: &ThisHost, rotation: &str, certificates: &Bundle) -> Result<(), String> {
    let files = &host.files;
    if let Some(invalid) = certificates.iter().find(|new| !new.is_valid_at(Timestamp::now())) {
        return Err(format!("{} is not valid by this host's clock; no file was changed", invalid.label()));
    }
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let mut writes = Vec::from_iter(renewal::remember_replaced(files, &inventory, rotation, certificates)?);
    writes.extend(renewal::replacements(files, &inventory, certificates)?);
    step(host, &format!("{rotation}-renew"), &writes)
}

fn take_renewal_back(host: &ThisHost, rotation: &str) -> Result<(), String> {
    let files = &host.files;
    let earlier = renewal::replaced_by(files, rotation)?;
    if let Some(expired) = earlier.iter().find(|old| !old.is_valid_at(Timestamp::now())) {
        return Err(format!("{} has expired, so it is not put back; no file was changed", expired.label()));
    }
    let writes = renewal::replacements(files, &Inventory::on_disk(&files.root, &files.layout), &earlier)?;
    step(host, &format!("{rotation}-rollback"), &writes)
}

fn reach(host: &ThisHost, goal: &SignerGoal) -> Result<(), String> {
    let files = &host.files;
    let writes = signer_changes::writes_towards(goal, files, Timestamp::now())?;
    if files.credential.restarts_the_api_server() && !writes.is_empty() {
        require_others_to_carry_on(host, goal).map_err(|cause| format!("{cause}; no file was changed"))?;
    }
    step(host, &format!("{}-{}-{:?}", goal.rotation, goal.target.key_id().short(), goal.phase), &writes)
}

fn require_others_to_carry_on(host: &ThisHost, goal: &SignerGoal) -> Result<(), String> {
    if host.files.credential == Credential::EtcdCa {
        Etcd::of(&host.files)?.ok_or("this host runs no etcd")?.require_others_healthy()?;
    }
    let admin = admin_client(host)?;
    let is_down = |address: &&String| {
        !admin.get(&format!("https://{address}/readyz"), &[]).is_ok_and(|answer| answer.is_ok())
    };
    match goal.other_api_servers.iter().find(is_down) {
        Some(address) => {
            Err(format!("the API server at {address} is not ready, so this one is not restarted"))
        }
        None => Ok(()),
    }
}

/// A host that joined during the rotation has not been through the preflight, so each step repeats its refusals.
fn step(host: &ThisHost, name: &str, writes: &[Write]) -> Result<(), String> {
    if let Some(refusal) = files_report(host)?.refusals.first() {
        return Err(format!("{refusal}; no file was changed"));
    }
    restore_program::install_restore_program(&host.files.root)?;
    apply_step(name, writes, &RealDisk(&host.files.root), host)
}

fn keep_keys(
    files: &Filesystem,
    sealed: Option<Sealed>,
    generate: Option<&CaWishes>,
) -> Result<Option<Signer>, String> {
    let keyring = Keyring(&files.root);
    keyring.ensure_address()?;
    keyring.keep(&signer_changes::key_in_use(files)?)?;
    sealed.map(|sealed| keyring.keep_sealed(sealed)).transpose()?;
    let Some(wishes) = generate else { return Ok(None) };
    let new = signer_changes::generate(files, wishes, Timestamp::now())?;
    keyring.keep(&new).map(|()| Some(new.signer))
}

/// What the files alone show.
fn files_report(host: &ThisHost) -> Result<HostReport, String> {
    let files = &host.files;
    let inventory = Inventory::on_disk(&files.root, &files.layout);
    let keyring = Keyring(&files.whole_host);
    let mut refusals = refusals(files, &inventory)?;
    refusals.extend(host.supervisor.clone().err());
    Ok(HostReport {
        api_server: api_server_address(host)?,
        refusals,
        trusted: files.trusted_signers().unwrap_or_default(),
        key: key_in(&files.root, &files.credential.key_file(&files.layout)).ok().flatten().map(|key| key.id),
        kept_keys: keyring.all()?.into_iter().map(|kept| kept.key.id).collect(),
        address: keyring.address(),
        inventory,
        ..HostReport::default()
    })
}

fn report(host: &ThisHost, cas: &Bundle) -> Result<HostReport, String> {
    let files = &host.files;
    let mut report = files_report(host)?;
    report.stale_processes = stale_processes(files)?.into_iter().map(|(stale, _)| stale).collect();
    report.health_problems = health::health_problems(host);
    report.holds_the_vip = health::holds_the_vip(host);
    match files.credential {
        Credential::ServiceAccountKey => {
            (report.token_files, report.unread_files) = token_files(files, &report.inventory)
        }
        Credential::EtcdCa | Credential::FrontProxyCa => {
            let cas = cas_among(&report.trusted).with(cas);
            (report.other_holders, report.unread_files) =
                other_holders(files, &report.inventory, &cas, files.is_control_plane());
        }
        Credential::Leaves => {
            let cas = all_cas(&report.inventory);
            (report.other_holders, report.unread_files) =
                other_holders(files, &report.inventory, &cas, files.is_control_plane());
        }
        Credential::RootCa => {}
    }
    report.leads_etcd = files.credential == Credential::EtcdCa
        && Etcd::of(files).ok().flatten().is_some_and(|etcd| etcd.is_leader());
    Ok(report)
}
