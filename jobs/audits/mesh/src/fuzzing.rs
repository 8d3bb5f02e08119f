//! Properties that must hold for any annotation. ci/fuzz calls this.

use crate::ports::Ports;

/// A remedy repeats the list with one port added, so that list must parse without errors.
pub fn port_list(text: &str) {
    let (ports, _) = Ports::read(text, &|name| (name == "mysql").then_some(3306));
    let advised = ports.with([1]);
    assert!(advised.has(1) && Ports::read(&advised.to_string(), &|_| None) == (advised, Vec::new()));
}
