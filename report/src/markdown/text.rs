//! Escapes text from a cluster, so that Markdown shows it literally: no markup, link, mention or quick
//! action.

use keelwatch_results::text::{clipped, printable};

/// No row may crowd out the others.
const MAX_CHARS: usize = 1_000;
/// Forges look for mentions and references after removing escapes, so those are broken up with a zero-width
/// space.
const BREAK: char = '\u{200b}';

/// It has no line break, so it can start no block or quick action unless it is put first on a line.
pub fn plain(text: &str) -> String {
    let chars: Vec<_> =
        printable(&clipped(text, MAX_CHARS)).replace(['\u{2028}', '\u{2029}'], " ").chars().collect();
    let mut out = String::new();
    for (at, c) in chars.iter().enumerate() {
        out.extend("\\`*_[]<>|~&$#!{".contains(*c).then_some('\\'));
        out.push(*c);
        let is_before_a_word = chars.get(at + 1).is_some_and(|next| !next.is_whitespace());
        let ends_www = at >= 3 && chars[at - 3..=at].iter().map(char::to_ascii_lowercase).eq("www.".chars());
        let starts_a_url = chars[at..].starts_with(&[':', '/']);
        out.extend((is_before_a_word && "@#!~%&$".contains(*c) || ends_www || starts_a_url).then_some(BREAK));
    }
    out
}

/// Do not use this in a table cell, where a `|` would end the cell.
pub fn code(text: &str) -> String {
    let text = printable(&clipped(text, MAX_CHARS)).replace('`', "'").replace('@', &format!("@{BREAK}"));
    if text.trim().is_empty() { String::new() } else { format!("`{text}`") }
}

/// Formats keelwatch's own text, in which commands are between backticks.
pub fn with_code(text: &str) -> String {
    let parts: Vec<_> = text.split('`').collect();
    // Adjacent code spans would be read as one span with a double backtick in it.
    if parts.len() % 2 == 0 || text.len() > MAX_CHARS || text.contains("``") {
        return plain(text);
    }
    parts.iter().enumerate().map(|(at, part)| if at % 2 == 1 { code(part) } else { plain(part) }).collect()
}

pub fn link_target(url: &str) -> String {
    let encoded = |byte: u8| match byte.is_ascii_graphic() && !b"()<>\\\"`".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    url.bytes().map(encoded).collect()
}

#[cfg(test)]
mod tests {
    use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

    use super::*;

    #[test]
    fn nothing_that_a_cluster_can_say_becomes_markup_or_a_mention() {
        let pieces = [
            "@all",
            "\n/close",
            "`",
            "``",
            "\\",
            "<b>",
            "](x)",
            "[",
            "*",
            "_",
            "|",
            "#1",
            "&#64;a",
            " ",
            "http://a.example",
            "\n\n# h",
        ];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2_000 {
            let text: String = (0..6).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let markdown = format!("x {} {} {}", plain(&text), code(&text), with_code(&text));
            for event in Parser::new_ext(&markdown, Options::all() - Options::ENABLE_SMART_PUNCTUATION) {
                match event {
                    Event::Text(text) => assert!(!text.contains("#1") && !text.contains("://"), "{markdown}"),
                    Event::Code(_) | Event::Start(Tag::Paragraph) | Event::End(TagEnd::Paragraph) => {}
                    other => panic!("{other:?} in {markdown}"),
                }
            }
            assert!(!markdown.contains('\n') && !markdown.contains("@a"), "{markdown}");
        }
    }

    #[test]
    fn ordinary_text_reads_as_it_was() {
        assert_eq!(
            with_code("w1 is 45.01 s ahead (±2 ms): run `chronyc tracking`."),
            "w1 is 45.01 s ahead (±2 ms): run `chronyc tracking`."
        );
    }
}
