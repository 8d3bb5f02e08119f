//! The manual's sections for the codes on a page. The rest of the manual is not in the site, so links to it become text.

use std::collections::BTreeSet;

use keelwatch_results::manual;
use pulldown_cmark::{Event, Parser, Tag, TagEnd, html::push_html};
use serde::Serialize;

#[derive(Serialize)]
pub struct Explanation<'a> {
    code: &'a str,
    title: &'static str,
    anchor: String,
    html: String,
}

pub fn of<'a>(codes: &BTreeSet<&'a str>) -> Vec<Explanation<'a>> {
    let on_the_page = BTreeSet::from_iter(codes.iter().map(|code| format!("#{}", manual::anchor(code))));
    let explanation = |code: &&'a str| {
        let (title, body) = manual::title_and_body(code)?;
        let mut is_live = false;
        let events = Parser::new(body).filter(|event| match event {
            Event::Start(Tag::Link { dest_url, .. }) => {
                is_live = on_the_page.contains(&**dest_url);
                is_live
            }
            Event::End(TagEnd::Link) => is_live,
            _ => true,
        });
        let mut html = String::new();
        push_html(&mut html, events);
        Some(Explanation { code, title, anchor: manual::anchor(code), html })
    };
    codes.iter().filter_map(explanation).collect()
}
