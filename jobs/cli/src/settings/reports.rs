//! Settings that say how findings are judged and who is notified: waivers, the forge and webhooks.

use std::{num::NonZeroUsize, path::PathBuf, str::FromStr, time::Duration};

use clap::{Args, ValueEnum};
use jiff::{Timestamp, civil::Date};
use keelwatch_input::{Parsed, Span, closest, span_or};
use keelwatch_results::{Policy, Retention, Status, Waived, Waiver, Waivers, manual};
use schemars::JsonSchema;
use serde::Deserialize;

use keelwatch_input::fall_back;

use super::{FailOn, Settings};

const DAY: Duration = Duration::from_secs(86_400);
const CONFIRM_RUNS: usize = 2;

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of report settings")]
pub struct ReportSettings {
    /// Warn about a job that has not run for this long [default: three times its usual gap]
    #[arg(long, env = "KEELWATCH_MAX_AGE", value_name = "DURATION")]
    max_age: Option<Parsed<Span>>,

    /// Where the report is published, for comments, commit statuses and notifications to link to
    #[arg(id = "report-url", long, env = "KEELWATCH_REPORT_URL", value_name = "URL")]
    pub url: Option<Parsed<url::Url>>,
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of review settings")]
pub struct ReviewSettings {
    /// How many runs must agree on a clock or network finding to open or close the pull request [default: 2]
    #[arg(long, env = "KEELWATCH_CONFIRM_RUNS", value_name = "RUNS")]
    confirm_runs: Option<NonZeroUsize>,
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(
    default,
    deny_unknown_fields,
    rename_all = "camelCase",
    expecting = "a mapping of retention settings"
)]
pub struct PruneSettings {
    /// Keep every run for this long [default: 7d]
    #[arg(long, env = "KEELWATCH_KEEP_ALL", value_name = "DURATION")]
    keep_all: Option<Parsed<Span>>,

    /// Keep one run a day for this long, and one a week after that [default: 90d]
    #[arg(long, env = "KEELWATCH_KEEP_DAILY", value_name = "DURATION")]
    keep_daily: Option<Parsed<Span>>,
}

#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of forge settings")]
pub struct ForgeSettings {
    /// The kind of forge [default: from the CI's variables, or for a review from --results]
    #[arg(id = "forge", long, env = "KEELWATCH_FORGE", value_name = "KIND")]
    pub kind: Option<ForgeKind>,

    /// The forge's API, such as https://git.example.com/api/v1 [default: found as for --forge]
    #[arg(long, env = "KEELWATCH_API_URL", hide_env_values = true, value_name = "URL")]
    pub api_url: Option<String>,

    /// The repo that has the pull request [default: found as for --forge]
    #[arg(long, env = "KEELWATCH_REPO", value_name = "OWNER/NAME")]
    pub repo: Option<String>,

    /// A file that holds the token [default: the variable KEELWATCH_FORGE_TOKEN]
    #[arg(id = "forge-token-file", long, env = "KEELWATCH_FORGE_TOKEN_FILE", value_name = "FILE")]
    pub token_file: Option<PathBuf>,

    /// The account that the token writes as [default: ask the forge]
    #[arg(id = "forge-user", long, env = "KEELWATCH_FORGE_USER", value_name = "NAME")]
    pub user: Option<String>,

    /// CA certificates to trust for the forge, beside the system's [default: --git-ca-file]
    #[arg(id = "forge-ca-file", long, env = "KEELWATCH_FORGE_CA_FILE", value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// The deadline for all calls to the forge, with waits for its rate limits [default: 5m]
    #[arg(id = "forge-timeout", long, env = "KEELWATCH_FORGE_TIMEOUT", value_name = "DURATION")]
    pub timeout: Option<Parsed<Span>>,
}

#[derive(Debug, Clone, Copy, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ForgeKind {
    Github,
    Gitlab,
    Gitea,
}

/// The URLs are text, and hidden from --help, because each may be a secret that an error would quote.
#[derive(Debug, Clone, Default, Args, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "a mapping of alert settings")]
#[schemars(description = "Where an audit sends notifications and metrics.")]
#[command(about = None, long_about = None)]
pub struct AlertSettings {
    /// A Slack-compatible webhook, notified when a finding starts and when it ends
    #[arg(long, env = "KEELWATCH_NOTIFY_URL", hide_env_values = true, value_name = "URL")]
    #[arg(hide_short_help = true)]
    pub notify_url: Option<String>,

    /// An Alertmanager to send findings to as alerts; for its replicas, several with commas between them
    #[arg(long, env = "KEELWATCH_ALERTMANAGER_URL", hide_env_values = true, value_name = "URL")]
    #[arg(hide_short_help = true)]
    pub alertmanager_url: Option<String>,

    /// Notify of findings of this level or worse [default: fail]
    #[arg(long, env = "KEELWATCH_NOTIFY_ON", value_name = "LEVEL")]
    #[arg(hide_short_help = true)]
    notify_on: Option<NotifyOn>,

    /// Where the report is published, for notifications to link to
    #[arg(id = "alerts-report-url", long = "report-url", env = "KEELWATCH_REPORT_URL", value_name = "URL")]
    #[arg(hide_short_help = true)]
    #[serde(skip)]
    pub report_url: Option<Parsed<url::Url>>,

    /// Fetched after each stored run, for a service that alerts when that stops
    #[arg(long, env = "KEELWATCH_HEARTBEAT_URL", hide_env_values = true, value_name = "URL")]
    #[arg(hide_short_help = true)]
    pub heartbeat_url: Option<String>,

    /// A Prometheus Pushgateway to give each run's metrics to
    #[arg(long, env = "KEELWATCH_PUSHGATEWAY", hide_env_values = true, value_name = "URL")]
    #[arg(hide_short_help = true)]
    pub pushgateway: Option<String>,
}

#[derive(Debug, Clone, Copy, ValueEnum, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum NotifyOn {
    Fail,
    Warn,
    Unknown,
}

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a waiver, with code, subject, reason and expires")]
pub struct WaiverSetting {
    /// A finding code; * and ? are wildcards
    code: Parsed<CodePattern>,
    /// The whole subject, such as node/spot-*
    subject: Parsed<NotBlank>,
    reason: Parsed<NotBlank>,
    /// The last day on which it holds, in UTC
    expires: Parsed<Day>,
    /// Only these clusters [default: all]
    cluster: Option<Parsed<NotBlank>>,
}

#[derive(Debug, Clone)]
struct CodePattern(String);

#[derive(Debug, Clone)]
struct NotBlank(String);

#[derive(Debug, Clone)]
struct Day(Date);

impl FromStr for CodePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (manual::codes_matching(text).next(), closest(text, manual::codes_matching("*"))) {
            (Some(_), _) => Ok(Self(text.to_owned())),
            _ if is_of_own_check(text) => Ok(Self(text.to_owned())),
            (None, Some(near)) => Err(format!("there is no finding code {text:?}; did you mean {near}?")),
            (None, None) => Err(format!("there is no finding code {text:?}; `keelwatch explain` lists them")),
        }
    }
}

/// The codes of `results add` cannot be listed. A typo in the name of one of keelwatch's jobs is not one of them.
fn is_of_own_check(code: &str) -> bool {
    let Some((job, rest)) = code.split_once('.').filter(|(job, rest)| !job.is_empty() && !rest.is_empty())
    else {
        return false;
    };
    let is_a_typo = |near: &str| near == job || manual::section(&format!("{near}.{rest}")).is_some();
    !closest(job, manual::jobs()).is_some_and(is_a_typo)
}

impl FromStr for NotBlank {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Some(text.trim())
            .filter(|text| !text.is_empty())
            .map(|text| Self(text.to_owned()))
            .ok_or("it must not be empty")
    }
}

impl FromStr for Day {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("{text:?} is not a date: write it as 2027-01-31"))
    }
}

impl ReportSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: max_age, url)
    }
}

impl ReviewSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: confirm_runs)
    }
}

impl PruneSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: keep_all, keep_daily)
    }

    pub fn retention(&self) -> Retention {
        Retention { all: span_or(self.keep_all, 7 * DAY), daily: span_or(self.keep_daily, 90 * DAY) }
    }
}

impl ForgeSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: kind, api_url, repo, token_file, user, ca_file, timeout)
    }
}

impl AlertSettings {
    pub(super) fn or(self, fallback: Self) -> Self {
        fall_back!(self, fallback: notify_url, alertmanager_url, notify_on, report_url, heartbeat_url, pushgateway)
    }

    pub fn level(&self) -> Status {
        match self.notify_on {
            Some(NotifyOn::Fail) | None => Status::Fail,
            Some(NotifyOn::Warn) => Status::Warn,
            Some(NotifyOn::Unknown) => Status::Unknown,
        }
    }
}

impl Settings {
    pub fn waivers(&self) -> Waivers {
        let waiver = |WaiverSetting { code, subject, reason, expires, cluster }| Waiver {
            code: code.0.0,
            subject: subject.0.0,
            cluster: cluster.map(|pattern| pattern.0.0),
            terms: Waived { reason: reason.0.0, expires: expires.0.0 },
        };
        Waivers(self.waivers.clone().map(|all| all.into_iter().map(waiver).collect()))
    }

    pub fn needs_baseline(&self) -> bool {
        self.fail_on == Some(FailOn::New) || self.baseline.is_some()
    }

    pub fn policy(&self, now: Timestamp) -> Policy {
        Policy {
            now,
            waivers: self.waivers(),
            max_age: self.report.max_age.map(|span| span.0.0),
            confirm_runs: self.review.confirm_runs.map_or(CONFIRM_RUNS, usize::from),
        }
    }
}
