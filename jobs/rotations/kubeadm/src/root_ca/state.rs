//! What one runner of a root CA rotation is given, and what it remembers between steps.

use std::{cell::RefCell, collections::BTreeMap, rc::Rc};

use keelwatch_kube::{Cluster, Node};
use keelwatch_rotation_driver::{Error, Rotation};
use keelwatch_x509::{Certificate, issue::Authority};
use tokio::{sync::OnceCell, time::Instant};

use super::{credentials::RootCas, runbook::RootCa};
use crate::{RotationOptions, access::Access, files::RotatedFile, hosts::Survey, protocol::key_name};

pub struct RootCaActions<H> {
    pub(super) cluster: Cluster,
    pub(super) hosts: H,
    pub(super) options: RotationOptions,
    pub(super) access: RefCell<Access>,
    pub(super) preflight: RefCell<Option<Preflight>>,
    /// It is reused for a few seconds, unless a host is changed.
    pub(super) last_survey: RefCell<Option<(Instant, Rc<Survey>)>>,
    /// The UIDs of the static pods that are excluded. They are listed once.
    pub(super) excluded_static_pods: OnceCell<Vec<String>>,
    /// Each host's rotated files, as of its last answer.
    pub(super) host_files: RefCell<BTreeMap<String, Vec<RotatedFile>>>,
}

/// What the first stage's gate saw, for its change to use.
pub struct Preflight {
    pub nodes: Vec<Node>,
    pub survey: Survey,
    pub keys: Vec<Authority>,
}

impl RotationOptions {
    /// Records the flags that hold for the rest of a rotation once they have been given.
    pub(super) fn add_to(&self, cas: &mut RootCas) {
        cas.new_keys |= self.new_keys;
        cas.search_secrets |= self.search_secrets;
    }
}

impl<H> RootCaActions<H> {
    pub fn new(cluster: &Cluster, hosts: H, options: RotationOptions) -> Self {
        Self {
            cluster: cluster.clone(),
            access: RefCell::new(Access::new(cluster, options.kubeconfig_out.as_deref())),
            hosts,
            options,
            preflight: RefCell::default(),
            last_survey: RefCell::default(),
            excluded_static_pods: OnceCell::new(),
            host_files: RefCell::default(),
        }
    }

    pub(super) async fn change_access(
        &self,
        change: impl AsyncFnOnce(Access) -> Result<Access, Error>,
    ) -> Result<(), Error> {
        let access = self.access.borrow().clone();
        self.access.replace(change(access).await?);
        Ok(())
    }
}

pub async fn store_key(rotation: &Rotation<'_, RootCa>, ca: &Authority) -> Result<(), Error> {
    rotation.store.store_key(&key_name(ca.certificate()), ca.expose_pem().as_bytes()).await
}

pub async fn stored_key(rotation: &Rotation<'_, RootCa>, ca: &Certificate) -> Result<Authority, Error> {
    let pem = rotation.store.key(&key_name(ca)).await?;
    let authority = Authority::read(&pem).and_then(|stored| Authority::new(ca.clone(), stored.key().clone()));
    authority
        .map_err(|cause| Error::Failed(format!("the stored key of {} cannot be used: {cause}", ca.label())))
}
