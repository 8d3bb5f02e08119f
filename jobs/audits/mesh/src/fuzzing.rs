//! What must hold for any annotation. ci/fuzz calls this.

use crate::ports::Ports;

/// A remedy repeats the list with a port added, so that must read back whole.
pub fn port_list(text: &str) {
    let (ports, _) = Ports::read(text, &|name| (name == "mysql").then_some(3306));
    let advised = ports.with([1]);
    assert!(advised.has(1) && Ports::read(&advised.to_string(), &|_| None) == (advised, Vec::new()));
}
