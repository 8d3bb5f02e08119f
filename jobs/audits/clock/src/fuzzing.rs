//! Properties that must hold for any response from a time server. ci/fuzz calls this.

use crate::{bounds::SECOND, observe::sntp::read_answer};

/// Only an answer to our request counts, and only from a server that is synchronised.
pub fn sntp(packet: &[u8]) {
    let echoed =
        packet.get(24..).and_then(|rest| rest.first_chunk()).map_or(0, |bytes| u64::from_be_bytes(*bytes));
    let now = 1_800_000_000 * SECOND;
    assert_eq!(read_answer(packet, !echoed, now, now + 1), None);
    if let Some(Ok(offset)) = read_answer(packet, echoed, now, now + 1) {
        assert!(packet[0] < 0xc0 && (1..16).contains(&packet[1]) && offset.at_least() <= offset.at_most());
    }
}
