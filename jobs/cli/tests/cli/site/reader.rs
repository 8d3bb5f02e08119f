//! A report in a browser, and what must hold for every page.

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::browser::Browser;
use serde_json::json;

use crate::support::User;

pub struct Reader {
    pub user: User,
    pub browser: Browser,
}

impl Reader {
    /// Writes the report, and opens its first page on a laptop's screen.
    pub fn of(user: User) -> Self {
        user.run("report --out site").exits(0);
        let reader = Self { user, browser: Browser::start("127.0.0.1") };
        reader.resize(1_280);
        reader.open("index.html");
        reader
    }

    #[track_caller]
    pub fn open(&self, page: &str) {
        self.browser.open_file(&self.user.path(&format!("site/{page}")));
        assert_eq!((self.browser.complaints(), self.browser.requests().len()), (vec![], 1), "{page}");
    }

    pub fn resize(&self, width: u32) {
        let screen = json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.browser.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    pub fn shown(&self, selector: &str) -> Vec<String> {
        let all = self.browser.shown(selector);
        all.iter().map(|text| Vec::from_iter(text.split_whitespace()).join(" ")).collect()
    }

    /// A date field cannot be typed into in the same way in every language.
    pub fn set(&self, name: &str, value: &str) {
        let input = format!("document.querySelector('[name={name}]')");
        self.browser
            .evaluate(&format!("{input}.value = '{value}', {input}.dispatchEvent(new Event('input'))"));
    }

    pub fn turn_scripts_off(&self) {
        self.browser.devtools("Emulation.setScriptExecutionDisabled", json!({"value": true}));
    }

    /// Every link leads somewhere, and at each width nothing that should be seen is off screen.
    #[track_caller]
    pub fn assert_page_is_whole(&self, name: &str) {
        let links = self.browser.evaluate("[...new Set([...document.links].map(it => it.href))]");
        for link in links.as_array().unwrap().iter().map(|link| link.as_str().unwrap()) {
            let (file, id) = link.split_once('#').unwrap_or((link, ""));
            let file = file.strip_prefix("file://").unwrap().split('?').next().unwrap();
            let text = std::fs::read_to_string(file).expect(link);
            assert!(id.is_empty() || text.contains(&format!("id=\"{id}\"")), "{link}");
        }
        let backgrounds = ["light", "dark"].map(|scheme| {
            let media = json!({"features": [{"name": "prefers-color-scheme", "value": scheme}]});
            self.browser.devtools("Emulation.setEmulatedMedia", media);
            for width in [390, 1_920, 1_280] {
                self.resize(width);
                // Only a table of details may scroll sideways, and only on a phone.
                let tables = if width > 390 { ", td" } else { "" };
                let outside = format!(
                    "[...document.querySelectorAll('main > *, figure svg, figure text, .lane *, .fleet td, .hosts td{tables}')]
                    .filter(it => it.checkVisibility()).filter(it => {{
                        const [own, frame] = [it, it.ownerSVGElement ?? it.closest('.scroll') ?? document.body].map(it => it.getBoundingClientRect());
                        return own.width && (own.left < frame.left - 3 || own.right > frame.right + 3);
                    }}).map(it => it.outerHTML.slice(0, 200))"
                );
                self.take_screenshot(&format!("{name}-{width}-{scheme}"));
                assert_eq!(self.browser.evaluate(&outside), json!([]), "{name} at {width}");
                assert!(self.browser.evaluate("document.documentElement.scrollWidth").as_u64() <= Some(width.into()));
            }
            self.browser.evaluate("getComputedStyle(document.body).backgroundColor")
        });
        assert_ne!(backgrounds[0], backgrounds[1]);
        assert_eq!(self.browser.complaints(), [""; 0]);
    }

    /// `SCREENSHOTS` names a folder for them.
    fn take_screenshot(&self, name: &str) {
        let Ok(folder) = std::env::var("SCREENSHOTS") else { return };
        let size = self.browser.evaluate("[innerWidth, document.documentElement.scrollHeight]");
        let clip = json!({"x": 0, "y": 0, "width": size[0], "height": size[1], "scale": 1});
        let image = self
            .browser
            .devtools("Page.captureScreenshot", json!({"captureBeyondViewport": true, "clip": clip}));
        std::fs::write(
            format!("{folder}/{name}.png"),
            STANDARD.decode(image["data"].as_str().unwrap()).unwrap(),
        )
        .unwrap();
    }
}
