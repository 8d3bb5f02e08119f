//! The `--peers` file: a line for each host, `NAME [ADDRESS[:PORT]...] [zone=Z] [pool=P] [control=ADDRESS[:PORT]]`.

use std::net::IpAddr;

use keelwatch_input::{host_and_port, is_host_name};

const MAX_PEERS: usize = 20_000;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Peer {
    pub name: String,
    /// Hosts and ports. The first address of each family is probed.
    pub addresses: Vec<(String, u16)>,
    /// The address on which the agent accepts tasks, if that is not its first address.
    pub control: Option<(String, u16)>,
    pub zone: Option<String>,
    pub pool: Option<String>,
}

/// An error starts with its line number.
pub fn parse_peers(text: &str, default_port: u16) -> Result<Vec<Peer>, String> {
    let mut peers = std::collections::BTreeMap::new();
    for (line, number) in text.lines().zip(1..) {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let Some(name) = words.next() else { continue };
        let peer = parse_line(name, words, default_port).map_err(|problem| format!("{number}: {problem}"))?;
        if let Some((first, _)) = peers.insert(name, (number, peer)) {
            return Err(format!("{number}: {name} is already on line {first}"));
        }
        if peers.len() > MAX_PEERS {
            return Err(format!("{number}: there are more than {MAX_PEERS} hosts"));
        }
    }
    if peers.is_empty() {
        return Err("1: it lists no host; write a line for each, such as `node-1 10.0.0.1`".to_owned());
    }
    Ok(peers.into_values().map(|(_, peer)| peer).collect())
}

fn parse_line<'a>(
    name: &str,
    words: impl Iterator<Item = &'a str>,
    default_port: u16,
) -> Result<Peer, String> {
    if !is_host_name(name) || name.parse::<IpAddr>().is_ok() {
        return Err(format!(
            "{name:?} is not a host name: write NAME, then its addresses, separated by spaces"
        ));
    }
    let mut peer = Peer { name: name.to_owned(), ..Default::default() };
    for word in words {
        match word.split_once('=') {
            None => peer.addresses.push(address(word, default_port)?),
            Some(("control", value)) => peer.control = Some(address(value, default_port)?),
            Some(("zone", value)) if !value.is_empty() => peer.zone = Some(value.to_owned()),
            Some(("pool", value)) if !value.is_empty() => peer.pool = Some(value.to_owned()),
            Some(_) => return Err(format!("{word:?} is not zone=NAME, pool=NAME or control=ADDRESS")),
        }
    }
    if peer.addresses.is_empty() {
        peer.addresses.push((name.to_owned(), default_port));
    }
    Ok(peer)
}

fn address(text: &str, default_port: u16) -> Result<(String, u16), String> {
    host_and_port(text, Some(default_port)).ok_or_else(|| format!("{text:?} is not ADDRESS or ADDRESS:PORT"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_has_a_name_addresses_and_options() {
        let peers =
            parse_peers("# rack 1\n\nb\t10.0.0.2:7 fd00::2 zone=z1 control=mgmt-b # new\na", 9).unwrap();
        assert_eq!(peers[0].addresses, [("a".to_owned(), 9)]);
        assert_eq!(peers[1].addresses, [("10.0.0.2".to_owned(), 7), ("fd00::2".to_owned(), 9)]);
        assert_eq!(
            (peers[1].zone.as_deref(), &peers[1].control),
            (Some("z1"), &Some(("mgmt-b".to_owned(), 9)))
        );
    }

    #[test]
    fn mistakes_get_their_line() {
        for (text, expected) in [
            ("a\n\na", "3: a is already on line 1"),
            ("a\nb 10.0.0.256", "2: \"10.0.0.256\" is not ADDRESS"),
            ("a,10.0.0.1", "1: \"a,10.0.0.1\" is not a host name"),
            ("10.0.0.1 a", "1: \"10.0.0.1\" is not a host name"),
            ("a rack=1", "1: \"rack=1\" is not zone="),
            ("# none", "1: it lists no host"),
        ] {
            let message = parse_peers(text, 9).unwrap_err();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
