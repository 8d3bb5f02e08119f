use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use keelwatch_testkit::{
    gitea::Gitea,
    process::free_port,
    proxy::{Fault, FaultyProxy},
};

use super::{PRUNE, REPO, REVIEW, STORING, each_of};
use crate::support::Finish;

fn is_a_push(request: &str) -> bool {
    request.starts_with("POST") && request.contains("git-receive-pack")
}

#[test]
fn a_server_that_is_down_is_named() {
    each_of(&[&STORING, &[PRUNE, REVIEW, "report", "comment --dry-run"]], |trial| {
        let mut job =
            trial.command(&format!("--results http://127.0.0.1:{}/ops/r.git --git-timeout 5s", free_port()));
        trial.assert_failed(job.env("KEELWATCH_GIT_TOKEN", "token").ran(), "Connection refused");
    });
}

#[test]
#[ignore = "needs Gitea"]
fn a_push_that_is_refused_or_cut_changes_nothing_and_one_whose_answer_is_lost_lands_once() {
    let gitea = Gitea::start("127.0.0.1", None);
    let names = std::sync::Mutex::new(0..);
    each_of(&[&STORING, &[PRUNE, REVIEW]], |trial| {
        // One at a time, which spares Gitea's database.
        let (url, repo) = {
            let mut names = names.lock().unwrap();
            let name = format!("r{}", names.next().unwrap());
            let url = gitea.create_repo(&name);
            trial.user.git(REPO, &format!("push {} main", gitea.with_login(&url)));
            (url, gitea.repo_path(&name))
        };
        let upstream = gitea.url.trim_start_matches("http://");
        let proxy = FaultyProxy::start([127, 0, 0, 1].into(), upstream.parse().unwrap(), None);
        let flags = format!("--results {}", url.replace(upstream, &proxy.address.to_string()));
        let run = |token: &str| trial.command(&flags).env("KEELWATCH_GIT_TOKEN", token).ran();
        let before = trial.user.git(&repo, "show-ref");

        trial.assert_failed(run("an-expired-token"), "refused the credentials");

        let hook = repo.join("hooks/pre-receive.d/freeze");
        fs::write(&hook, "#!/bin/sh\necho 'change freeze' >&2\nexit 1\n").unwrap();
        fs::set_permissions(&hook, PermissionsExt::from_mode(0o755)).unwrap();
        trial.assert_failed(run(&gitea.token), "change freeze");
        fs::remove_file(hook).unwrap();

        proxy.set(|request| is_a_push(request).then_some(Fault::CutRequest));
        trial.assert_failed(run(&gitea.token), "/ops/r");
        assert!(proxy.stop_faults() > 1);
        assert_eq!(trial.user.git(&repo, "show-ref"), before);

        let mut faults = vec![Fault::Delay(Duration::from_secs(1)), Fault::LoseAnswer, Fault::CutRequest];
        proxy.set(move |request| faults.pop_if(|_| is_a_push(request)));
        trial.assert_landed(run(&gitea.token), &repo);
        assert!(proxy.stop_faults() >= 2);
    });
}
