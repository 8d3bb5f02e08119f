//! The real binary, in a scratch folder. Ignored tests need programs or the lab, which ci/test provides.
#![allow(clippy::unwrap_used)]

mod alerts;
mod certs;
mod clock;
mod comment;
mod compare;
mod deploy;
mod faults;
mod fleet;
mod fork;
mod git_servers;
mod import;
mod kubeconfigs;
mod lab;
mod limits;
mod local_store;
mod made_up;
mod manual;
mod mesh;
mod mesh_rules;
mod monitoring;
mod network;
mod released;
mod released_interface;
mod report;
mod repos;
mod review;
mod rotate;
mod settings;
mod site;
mod stages;
mod support;
mod watch;
