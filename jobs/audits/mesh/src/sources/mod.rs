//! Where objects are read from.

pub mod cluster;
pub mod files;
