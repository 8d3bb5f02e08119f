//! Decodes text from files, and formats text for people.

use std::borrow::Cow;

use jiff::Timestamp;

use crate::{Finding, Severity};

/// A file's text as editors and shells save it: UTF-8, or UTF-16 with a BOM; LF or CRLF.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        return Err(format!("line {} is not {} text", 1 + before.matches('\n').count(), encoding.name()));
    }
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n").into() } else { text })
}

/// Replaces the characters that could control a terminal or break XML.
pub fn printable(text: &str) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if steers(c) { ' ' } else { c }).collect()
}

/// The size of a time difference, in the units that a person would pick.
pub fn duration(milliseconds: i64) -> String {
    let ms = milliseconds.unsigned_abs();
    let two_units = |total: u64, per_large: u64, large: &str, small: &str| match total % per_large {
        0 => format!("{} {large}", total / per_large),
        rest => format!("{} {large} {rest} {small}", total / per_large),
    };
    let rounded = |unit: u64| (ms + unit / 2) / unit;
    match ms {
        0..1_000 => format!("{ms} ms"),
        1_000..120_000 => format!("{} s", rounded(10) as f64 / 100.0),
        120_000..3_599_500 => two_units(rounded(1_000), 60, "min", "s"),
        3_599_500..86_370_000 => two_units(rounded(60_000), 60, "h", "min"),
        _ => two_units(rounded(3_600_000), 24, "d", "h"),
    }
}

pub fn latency(microseconds: u32) -> String {
    match microseconds {
        0..1_000 => format!("{microseconds} µs"),
        1_000..100_000 => format!("{:.1} ms", f64::from(microseconds) / 1e3),
        _ => duration((microseconds / 1_000).into()),
    }
}

/// A time difference with its sign.
pub fn offset(milliseconds: i64) -> String {
    let sign = ["-", "", "+"][(milliseconds.signum() + 1) as usize];
    format!("{sign}{}", duration(milliseconds))
}

/// "1 node", "2 nodes", "3 tries".
pub fn count(number: usize, noun: &str) -> String {
    let before_y = noun.strip_suffix('y').filter(|stem| !stem.ends_with(['a', 'e', 'o', 'u']));
    match (number, before_y) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{number} {stem}ies"),
        _ => format!("{number} {noun}s"),
    }
}

/// "1 failure, 2 warnings, 1 waived", or "no findings".
pub fn tally<'a>(findings: impl IntoIterator<Item = &'a Finding>) -> String {
    let (waived, counted): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.waiver.is_some());
    let nouns = [
        (Severity::Fail, "failure"),
        (Severity::Warn, "warning"),
        (Severity::Unknown, "unknown"),
        (Severity::Info, "note"),
    ];
    let numbers =
        nouns.map(|(severity, noun)| (counted.iter().filter(|f| f.severity == severity).count(), noun));
    let mut parts: Vec<_> =
        numbers.iter().filter(|(number, _)| *number > 0).map(|(n, noun)| count(*n, noun)).collect();
    parts.extend((!waived.is_empty()).then(|| format!("{} waived", waived.len())));
    if parts.is_empty() { "no findings".to_owned() } else { parts.join(", ") }
}

/// Formats a time to the minute.
pub fn time(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}

/// The time from one moment to a later one, in whole seconds.
pub fn time_between(from: Timestamp, to: Timestamp) -> String {
    duration(to.duration_since(from).as_secs().max(1) * 1_000)
}

pub fn time_to_the_second(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

/// Truncates the text to `max_chars`, with an ellipsis.
pub fn clipped(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some(_) => text.chars().take(max_chars.saturating_sub(1)).chain(['…']).collect(),
        None => text.to_owned(),
    }
}

/// The first few names, and how many more there are.
pub fn some_of<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 5;
    let shown = names.iter().take(SHOWN).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_use_the_units_a_person_would() {
        for (ms, text) in [
            (0, "0 ms"),
            (-999, "999 ms"),
            (10_000, "10 s"),
            (45_012, "45.01 s"),
            (310_000, "5 min 10 s"),
            (3_599_990, "1 h"),
            (5_400_000, "1 h 30 min"),
            (172_799_000, "2 d"),
        ] {
            assert_eq!(duration(ms), text);
        }
        assert_eq!([offset(-1500), offset(0), offset(7)], ["-1.5 s", "0 ms", "+7 ms"]);
    }

    #[test]
    fn utf16_from_powershell_reads_as_utf8_does() {
        let bytes: Vec<u8> = "\u{feff}a: é\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&bytes).unwrap(), "a: é\n");
    }

    #[test]
    fn bytes_that_are_not_text_name_their_line() {
        assert_eq!(decode(b"a\nb\xe9\n").unwrap_err(), "line 2 is not UTF-8 text");
    }

    #[test]
    fn escape_sequences_do_not_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2Jb\nc"), "a [2Jb c");
    }
}
