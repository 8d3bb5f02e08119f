use std::{
    fs::{self, File},
    path::PathBuf,
    process::Command,
    time::{Duration, SystemTime},
};

use keelwatch_testkit::process::stdout_of;

use super::{PRUNE, REPO, STORING, Trial, each_of};
use crate::support::{Finish, User};

/// A file system of 1 MiB, until it is dropped.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(user: &User, folder: &str) -> Self {
        fs::create_dir(user.path(folder)).unwrap();
        stdout_of(user.command("mount").args(["-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]));
        Self(user.path(folder))
    }

    pub fn fill(&self) {
        fs::write(self.0.join("filler"), vec![0; 2 << 20]).unwrap_err();
    }

    pub fn remount(&self, options: &str) {
        stdout_of(Command::new("mount").args(["-o", &format!("remount,{options}")]).arg(&self.0));
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_a_full_or_read_only_disk_is_named_and_spoils_nothing() {
    each_of(&[&STORING, &[PRUNE, "report --out disk/site"]], |trial| {
        let user = &trial.user;
        let disk = SmallDisk::mount(&trial.user, "disk");
        user.git(".", &format!("clone {REPO} disk/repo"));
        let run = || trial.command("--results disk/repo").ran();
        let before = user.git("disk/repo", "show-ref");

        disk.fill();
        trial.assert_failed(run(), "No space left on device");
        disk.remount("ro,size=8m");
        trial.assert_failed(run(), "Read-only file system");
        disk.remount("rw");
        assert_eq!(user.git("disk/repo", "show-ref"), before);
        match trial.job.starts_with("report") {
            true => drop(run().exits(0)),
            false => trial.assert_landed(run(), "disk/repo"),
        }
    });
}

#[test]
fn output_that_cannot_be_written_is_exit_2_and_the_result_is_still_stored() {
    each_of(&[&STORING], |trial| {
        let before = trial.user.stored_runs(REPO, "main").len();
        trial.command("").stdout(File::create("/dev/full").unwrap()).ran().exits(2).says("No space left");
        assert_eq!(trial.user.stored_runs(REPO, "main").len(), before + 1);
    });
}

#[test]
fn damaged_files_in_the_repo_stop_no_run_and_let_no_gate_pass() {
    each_of(&[&STORING, &[PRUNE]], |trial| {
        for job in ["clock", "network", "certs", "mesh", "stages"] {
            trial.user.write(&format!("{REPO}/prod/{job}/latest.json"), "<<<<<<< HEAD\n{");
            trial.user.write(&format!("{REPO}/prod/{job}/2020/01/01/cut.json"), "{\"schema\": 1, ");
        }
        trial.user.commit("prod/baseline.json", "\0");
        trial.assert_landed(trial.command("").ran(), REPO);
        trial.user.git(REPO, "cat-file -e main:prod/clock/2020/01/01/cut.json");
        if trial.job.starts_with("audit") {
            trial.command("--fail-on new").ran().exits(2).says("prod/baseline.json");
        }
    });
}

#[test]
fn a_repo_that_has_lost_an_object_is_named_and_never_started_afresh() {
    each_of(&[&STORING, &[PRUNE, "report", "review --dry-run"]], |trial| {
        let before = trial.user.git(REPO, "rev-parse main");
        for revision in ["main:prod", "main^{tree}", "main"] {
            let object = object_file(&trial, revision);
            let kept = fs::read(&object).unwrap();
            fs::remove_file(&object).unwrap();
            trial.assert_failed(trial.command("").ran(), REPO);
            fs::write(&object, &kept[..kept.len() / 2]).unwrap();
            trial.assert_failed(trial.command("").ran(), REPO);
            fs::write(&object, kept).unwrap();
        }
        assert_eq!(trial.user.git(REPO, "rev-parse main"), before);
    });
}

#[test]
fn a_lock_that_a_killed_run_left_is_taken_away_and_a_fresh_one_is_respected() {
    each_of(&[&STORING, &[PRUNE]], |trial| {
        let lock = File::create(trial.user.path(&format!("{REPO}/.git/refs/heads/main.lock"))).unwrap();
        lock.set_modified(SystemTime::now() + Duration::from_secs(600)).unwrap();
        trial.assert_failed(trial.command("--git-timeout 3s").ran(), REPO);
        lock.set_modified(SystemTime::now() - Duration::from_secs(600)).unwrap();
        trial.assert_landed(trial.command("").ran(), REPO);
    });
}

fn object_file(trial: &Trial, revision: &str) -> PathBuf {
    let id = trial.user.git(REPO, &format!("rev-parse {revision}"));
    trial.user.path(&format!("{REPO}/.git/objects/{}/{}", &id[..2], &id[2..]))
}
