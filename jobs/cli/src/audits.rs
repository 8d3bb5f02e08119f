//! The one list of audits. The flags, the config file, the schemas, the chart and the pipelines all follow it.

use clap::{
    Args,
    builder::{PossibleValue, PossibleValuesParser},
};
use keelwatch_audit::{About, Audit, NodeJobs};
use serde_json::{Value, json};

use crate::settings::Settings;

/// Calls the macro `$then` with each audit's name and settings, in the order in which they run.
macro_rules! with_the_audits {
    ($then:ident) => {
        $then! {
            clock: keelwatch_clock::ClockSettings,
            network: keelwatch_network::NetworkSettings,
            certs: keelwatch_certs::CertsSettings,
            mesh: keelwatch_mesh::MeshSettings,
        }
    };
}
pub(crate) use with_the_audits;

macro_rules! define_flags {
    ($($audit:ident: $settings:ty,)*) => {
        #[derive(Clone, Args)]
        pub struct AuditFlags {
            $(
                #[command(flatten, next_help_heading = <$settings>::default().about().heading)]
                $audit: $settings,
            )*
        }

        impl AuditFlags {
            pub fn copy_into(&self, settings: &mut Settings) {
                $(settings.$audit = self.$audit.clone();)*
            }
        }

        impl Settings {
            pub fn audits(&self) -> Vec<&dyn Audit> {
                vec![$(&self.$audit),*]
            }
        }
    };
}
with_the_audits!(define_flags);

pub fn all() -> Vec<About> {
    Settings::default().audits().iter().map(|audit| audit.about()).collect()
}

pub fn name_parser() -> PossibleValuesParser {
    PossibleValuesParser::new(all().iter().map(|about| PossibleValue::new(about.name()).help(about.summary)))
}

/// The content of manifests/keelwatch/audits.json, which the chart, helmfile and the pipelines read.
pub fn for_the_chart() -> Value {
    let describe = |audit: &dyn Audit| {
        let about = audit.about();
        json!({
            "name": about.name(),
            "readOnly": audit.node_jobs() == NodeJobs::None,
            "clusterRules": Vec::from_iter(about.cluster_rules.lines()),
        })
    };
    json!({"audits": Vec::from_iter(Settings::default().audits().into_iter().map(describe))})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_audits_config_section_has_its_name() {
        macro_rules! sections {
            ($($audit:ident: $settings:ty,)*) => { [$(stringify!($audit)),*] };
        }
        assert_eq!(Vec::from_iter(all().iter().map(About::name)), with_the_audits!(sections));
    }
}
