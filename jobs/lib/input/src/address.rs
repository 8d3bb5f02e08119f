//! `HOST:PORT`.

use std::net::{IpAddr, SocketAddr};

/// An IPv6 address needs brackets only if it has a port.
pub fn host_and_port(text: &str, default_port: Option<u16>) -> Option<(String, u16)> {
    let (host, port) = if let Ok(address) = text.parse::<SocketAddr>() {
        (address.ip().to_string(), address.port())
    } else if let Ok(ip) = text.trim_matches(['[', ']']).parse::<IpAddr>() {
        (ip.to_string(), default_port?)
    } else {
        let (host, port) =
            text.split_once(':').map_or((text, default_port), |(host, port)| (host, port.parse().ok()));
        // All digits and dots is a mistyped address, and not a name.
        let is_name = is_host_name(host) && host.contains(|c: char| c.is_ascii_alphabetic());
        (is_name.then_some(host)?.to_owned(), port?)
    };
    (port > 0).then_some((host, port))
}

pub fn is_host_name(text: &str) -> bool {
    (1..=253).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_given_or_the_default() {
        for (text, host, port) in
            [("a.b", "a.b", 9), ("a:1", "a", 1), ("fd00::1", "fd00::1", 9), ("[fd00::1]:2", "fd00::1", 2)]
        {
            assert_eq!(host_and_port(text, Some(9)), Some((host.to_owned(), port)));
            assert_eq!(host_and_port(text, None).is_some(), port != 9);
        }
        for text in ["", ":1", "a:", "a:0", "a:65536", "10.0.0.256", "a b", "http://a"] {
            assert_eq!(host_and_port(text, Some(9)), None, "{text}");
        }
    }
}
