//! `keelwatch rescue`: examine, confirm, carry out, print.

use std::path::PathBuf;

use anyhow::{Error, Result, bail};
use clap::Args;
use keelwatch_input::Span;
use keelwatch_kubeadm::rescue::{Rescue, RescueOptions};
use keelwatch_results::to_reviewable_json;

use crate::{
    confirm::confirm,
    gate::Gate,
    output,
    settings::{Format, Settings},
    shutdown::Shutdown,
};

#[derive(Args)]
pub struct RescueArgs {
    /// Every node of the cluster [default: this host alone]
    #[arg(long = "host", value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    hosts: Vec<String>,

    /// The command that runs another on a host, as root
    #[arg(long, value_name = "COMMAND", default_value = "ssh root@{host}", requires = "hosts")]
    via: String,

    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,

    /// Say what has expired and what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,

    /// Renew this kubeconfig too, or make it as the admin's
    #[arg(long, value_name = "FILE")]
    kubeconfig_out: Option<PathBuf>,

    /// How long new certificates last [default: a year, or as long as the old ones if that is longer]
    #[arg(long, value_name = "DURATION")]
    lifetime: Option<Span>,

    /// At a worker's console: the token that the rescue of the control plane printed
    #[arg(long, conflicts_with_all = ["hosts", "kubeconfig_out"])]
    token: Option<String>,

    /// Go on although the clocks disagree, because the hosts' are right
    #[arg(long)]
    trust_clocks: bool,
}

pub async fn run(args: &RescueArgs, settings: &Settings) -> Result<Gate> {
    let mut shutdown = Shutdown::listen()?;
    let is_json = match settings.output {
        None | Some(Format::Table) => false,
        Some(Format::Json) => true,
        Some(_) => bail!("a rescue prints a table or JSON"),
    };
    let mut rescue = Rescue::new(args.options()).map_err(Error::msg)?;
    let ran = shutdown.interrupt(examine_and_rescue(&mut rescue, args, is_json)).await;
    // After a signal a host may still be carrying out its order, and the next try replaces the copies anyway.
    if !shutdown.was_asked() {
        rescue.remove_copies().await;
    }
    ran?;
    let summary = &rescue.summary;
    if is_json {
        output::print(&to_reviewable_json(summary))?;
    } else if !args.dry_run || summary.steps.is_empty() {
        output::print(&summary.outcome_text())?;
    }
    Ok(Gate::closed_if(!summary.left_to_do.is_empty()))
}

async fn examine_and_rescue(rescue: &mut Rescue, args: &RescueArgs, is_json: bool) -> Result<()> {
    rescue.examine().await.map_err(Error::msg)?;
    let plan = rescue.summary.plan_text();
    match is_json {
        true => eprint!("{plan}"),
        false => output::print(&plan)?,
    }
    if args.dry_run {
        return Ok(());
    } else if !args.yes && !rescue.summary.steps.is_empty() {
        confirm("Rescue the cluster?", "read what it will do").await?;
    }
    rescue.carry_out().await.map_err(Error::msg)
}

impl RescueArgs {
    fn options(&self) -> RescueOptions {
        RescueOptions {
            hosts: self.hosts.clone(),
            via: self.via.clone(),
            kubeconfig_out: self.kubeconfig_out.clone(),
            lifetime: self.lifetime.map(|span| span.0),
            token: self.token.clone(),
            trust_clocks: self.trust_clocks,
        }
    }
}
