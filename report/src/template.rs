//! The templates. Those that end in `.html` or `.xml` escape whatever is put into them.

use std::sync::LazyLock;

use minijinja::{Environment, UndefinedBehavior, value::Serde};
use serde::Serialize;

use crate::Error;

macro_rules! templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../templates/", $name)))),*] };
}

static ENVIRONMENT: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut environment = Environment::new();
    environment.set_undefined_behavior(UndefinedBehavior::Strict);
    for (name, source) in templates![
        "page.html",
        "parts.html",
        "fleet.html",
        "cluster.html",
        "strips.html",
        "findings.html",
        "timeline.html",
        "job.html",
        "grid.html",
        "timeline.css",
        "heat_map.xml",
        "palette.css",
        "page.css",
        "chart.css"
    ] {
        environment.add_template(name, source)?;
    }
    Ok(environment)
});

pub fn fill(name: &str, values: &impl Serialize) -> Result<String, Error> {
    let failed = |error: &minijinja::Error| Error(error.to_string());
    let environment = ENVIRONMENT.as_ref().map_err(failed)?;
    environment
        .get_template(name)
        .and_then(|template| template.render(Serde(values)))
        .map_err(|error| failed(&error))
}
