//! `keelwatch image`, against a real registry, with skopeo as the judge.

use keelwatch_testkit::{process::free_port, registry::Registry};
use serde_json::{Value, json};

use crate::support::{Finish, User};

/// The password is `secret`.
const USERS: &str = "ops:$2b$04$xGyZHoLKsuaDEY2k2qYLDuZRbBbeQQ3YfUhQO68/PkUP3LsQMBDdy";

#[test]
#[ignore = "needs a registry, skopeo and root"]
fn as_root_both_images_are_pushed_with_dockers_login_and_run_with_nothing_from_this_machine() {
    let user = User::new();
    let registry = Registry::start(&format!("127.0.0.1:{}", free_port()), Some(USERS));
    let name = format!("{}/ops/keelwatch", registry.address);
    let program = user.stripped_keelwatch();
    let image = |arguments: &str| {
        user.command(&program).env("PATH", "").arg("image").args(arguments.split(' ')).ran()
    };
    image(&format!("push {name}:1")).exits(2).says("Docker has no login");

    user.write(
        ".docker/config.json",
        json!({"auths": {&registry.address: {"auth": "b3BzOnNlY3JldA=="}}}).to_string(),
    );
    let pushed =
        image(&format!("push {name}:1 --ci --ci-base {name}:1")).exits(0).never_shows("secret").stdout;
    image(&format!("join {name}:all 1")).exits(0);
    image(&format!("join {name}:all 1 1-ci")).exits(2).says("second image");

    let unpack = |tag: &str| {
        let copy = format!("--insecure-policy copy --src-tls-verify=false docker://{name}:{tag} dir:{tag}");
        user.command("skopeo").args(copy.split(' ')).ran().exits(0);
        let manifest: Value = serde_json::from_str(&user.read(&format!("{tag}/manifest.json"))).unwrap();
        let layer = manifest["layers"].as_array().unwrap().last().unwrap()["digest"]
            .as_str()
            .unwrap()
            .replace("sha256:", "");
        user.command("tar").current_dir(user.path(tag)).args(["-xzf", &layer]).ran().exits(0);
    };
    let run_in = |tag: &str, command: &str| {
        user.command("chroot")
            .arg(tag)
            .args(command.split(' '))
            .arg("--version")
            .ran()
            .exits(0)
            .prints("keelwatch 0.")
    };
    unpack("all");
    run_in("all", "/usr/local/bin/keelwatch");
    user.command("skopeo")
        .args(["manifest-digest", "all/manifest.json"])
        .ran()
        .prints(pushed.split(['@', '\n']).nth(1).unwrap());
    unpack("1-ci");
    let script = user.read("1-ci/usr/local/bin/keelwatch");
    run_in("1-ci", script.split_once("exec ").unwrap().1.split_once(" \"$@\"").unwrap().0);
}
