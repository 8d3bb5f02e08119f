//! Where certificates are read from.

pub mod access;
pub mod api;
pub mod endpoints;
pub mod files;
pub mod hosts;
mod kubeadm;
mod kubeadm_copy;
pub mod left_behind;
mod manifests;
mod nested;
mod objects;
mod pairing;
mod processes;
