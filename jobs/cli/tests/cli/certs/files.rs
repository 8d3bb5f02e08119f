use std::{fs, os::unix::fs::symlink};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::{
    openssl::{EC, OpenSsl},
    secrets::secret,
};
use serde_json::{Value, json};

use super::assert_no_key_leaked;
use crate::support::{Finish, NONE, Ran, User};

pub fn audit(ssl: &OpenSsl, arguments: &str) -> Ran {
    User::new().keelwatch(&format!("audit certs -o json {arguments}")).current_dir(ssl.path("")).ran()
}

#[test]
fn dates_are_judged_by_their_limits_and_by_the_day_asked_about() {
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=ca", 400, EC);
    ssl.ca("old-ca", "/CN=old", 20, EC);
    for (name, days) in [("gone", -1), ("urgent", 6), ("soon", 29), ("fine", 100)] {
        ssl.leaf(name, "ca", &format!("/CN={name}"), days, "");
    }
    let expected = [
        "fail certs.expired file/gone.crt",
        "fail certs.expiring file/urgent.crt",
        "warn certs.expiring file/old-ca.crt",
        "warn certs.expiring file/soon.crt",
    ];
    assert_eq!(audit(&ssl, "-f .").exits(1).findings(), expected);
    assert_eq!(audit(&ssl, "-f soon.crt --warn-within 20d").exits(0).findings(), NONE);
    assert_eq!(
        audit(&ssl, "-f fine.crt --at 2020-01-01").exits(1).findings(),
        ["fail certs.not-yet-valid file/fine.crt"]
    );

    let later = audit(&ssl, "-f ca.crt -f fine.crt -f soon.crt --at 2099-01-01").exits(1);
    assert_eq!(later.findings(), ["fail certs.expired file/ca.crt"]);
    assert!(later.stdout.contains("It signs 2 certificates: file/fine.crt, file/soon.crt"));
    assert!(!ssl.path("keelwatch-results").exists());
    audit(&ssl, "-f . --at 1.6.2027").exits(2).says("is not a date");
}

#[test]
fn an_expired_ca_beside_a_good_one_is_a_note_unless_something_depends_on_it() {
    let ssl = OpenSsl::new();
    ssl.ca("root", "/CN=root", 4000, EC);
    ssl.leaf("old", "root", "/CN=old", -1, "basicConstraints=CA:TRUE");
    ssl.leaf("leaf", "old", "/CN=leaf", 100, "");
    ssl.write("bundle.pem", ssl.text("old.crt") + &ssl.text("root.crt"));
    assert_eq!(audit(&ssl, "-f bundle.pem").exits(0).findings(), ["info certs.expired file/bundle.pem"]);
    assert_eq!(
        audit(&ssl, "-f bundle.pem -f leaf.crt").exits(1).findings(),
        ["fail certs.expired file/bundle.pem"]
    );
}

#[test]
fn every_form_of_one_certificate_is_one_certificate_and_a_bad_file_stops_nothing() {
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=ca", 4000, EC);
    ssl.leaf("leaf", "ca", "/O=a+O=b/OU=c/OU=d/CN=leaf", 100, "");
    let [leaf, key, ca] = ["leaf.crt", "leaf.key", "ca.crt"].map(|name| ssl.text(name));
    ssl.write(
        "in/all.pem",
        format!("\u{feff}{ca}{key}{}", ssl.run("x509 -in leaf.crt -text")).replace('\n', "\r\n"),
    );
    ssl.run("x509 -in leaf.crt -outform DER -out in/no-ending");
    let user = json!({"client-certificate-data": STANDARD.encode(&leaf), "client-key": "../leaf.key"});
    ssl.write("in/config", json!({"kind": "Config", "users": [{"name": "me", "user": user}]}).to_string());
    ssl.write("in/cut.crt", &leaf[..200]);
    ssl.write("in/notes.txt", "nothing here");
    symlink("/gone/for/good.crt", ssl.path("in/dangling.crt")).unwrap();

    let ran = audit(&ssl, "-f in").exits(0);
    assert_eq!(
        ran.findings(),
        ["unknown certs.unreadable file/in/cut.crt", "unknown certs.unreadable file/in/dangling.crt"]
    );
    let listed = &ran.result()["data"]["certificates"];
    assert_eq!(
        (&listed[0]["subject"], &listed[0]["places"]),
        (&json!("O=a + O=b, OU=c, OU=d, CN=leaf"), &json!(3))
    );
    assert_eq!((&listed[0]["signed_by"], &listed[2]), (&listed[1]["sha256"], &Value::Null));
    audit(&ssl, "-f in/notes.txt").exits(2).says("no certificate could be read").says("in/notes.txt");
    audit(&ssl, "-f missing.pem").exits(2).says("cannot read missing.pem");
}

#[test]
fn weak_keys_and_signatures_are_warnings_and_no_fault_of_the_chain() {
    let ssl = OpenSsl::new();
    ssl.ca("small", "/CN=small", 4000, "-newkey rsa:1024");
    ssl.ca("root", "/CN=root", 4000, "-newkey rsa:2048 -sha1");
    ssl.leaf("good", "small", "/CN=good", 100, "");
    ssl.run("req -new -key good.key -subj /CN=good -out request");
    ssl.run("x509 -req -in request -CA root.crt -CAkey root.key -sha1 -days 100 -out sha1.crt");
    ssl.write("chain.pem", ssl.text("good.crt") + &ssl.text("small.crt"));
    assert_eq!(
        audit(&ssl, "-f small.crt -f root.crt -f sha1.crt").exits(0).findings(),
        ["warn certs.weak file/sha1.crt", "warn certs.weak file/small.crt"]
    );
    assert_eq!(audit(&ssl, "-f chain.pem").exits(0).findings(), ["warn certs.weak file/chain.pem"]);
}

#[test]
fn manifests_give_findings_with_their_line_and_no_key_leaks() {
    let ssl = OpenSsl::new();
    let user = User::new();
    ssl.ca("ca", "/CN=ca", 4000, EC);
    ssl.ca("twin", "/CN=ca", 4000, EC);
    ssl.leaf("leaf", "ca", "/CN=leaf", 100, "");
    let [leaf, key, twin, other_key] =
        ["leaf.crt", "leaf.key", "twin.crt", "ca.key"].map(|name| ssl.text(name));
    let documents = [
        secret("a", "wrong-key", &[("tls.crt", &leaf), ("tls.key", &other_key)]).to_string(),
        format!("kind: Secret\nstringData: {{tls.key: \"{}", key.replace('\n', " ")),
        json!({"kind": "List", "items": [secret("a", "wrong-ca", &[("tls.crt", &leaf), ("tls.key", &key), ("ca.crt", &twin)])]}).to_string(),
        secret("a", "placeholder", &[("tls.crt", ""), ("tls.key", "")]).to_string(),
        "kind: APIService\nspec: {caBundle: Cg==}".to_owned(),
    ];
    user.write("all.yaml", documents.join("\n---\n"));
    let mut command =
        user.keelwatch("audit certs -f - -o json --results keelwatch-results --log-level debug");
    let ran = command.stdin(fs::File::open(user.path("all.yaml")).unwrap()).ran().exits(1);
    assert_eq!(
        ran.findings(),
        [
            "fail certs.chain secret/a/wrong-ca",
            "fail certs.key-mismatch secret/a/wrong-key",
            "unknown certs.unreadable file/-"
        ]
    );
    assert_eq!(ran.result()["findings"][0]["location"], json!({"file": "-", "line": 6}));
    assert!(!user.path("keelwatch-results/files/certs/latest.json").exists());
    let formats = ["table", "markdown", "junit", "sarif", "prometheus"]
        .map(|format| user.run(&format!("audit certs -f all.yaml -o {format}")).exits(1).stdout);
    assert!(
        formats[4]
            .contains("keelwatch_certificate_expiry_timestamp_seconds{cluster=\"files\",subject=\"CN=leaf\"")
    );
    assert_no_key_leaked(&user, &[key, other_key], &[&ran.stdout, &ran.stderr, &formats.concat()]);
}

#[test]
fn a_secret_that_no_server_could_load_does_not_pass_even_with_no_audit_named() {
    let ssl = OpenSsl::new();
    ssl.ca("ca", "/CN=ca", 4000, EC);
    ssl.ca("other", "/CN=other", 4000, EC);
    ssl.leaf("leaf", "ca", "/CN=leaf", 100, "");
    let [leaf, key, ca, other] = ["leaf.crt", "leaf.key", "ca.crt", "other.crt"].map(|name| ssl.text(name));
    for (certificate, key, expected) in [
        (STANDARD.encode(&leaf), &*key, "unknown certs.unreadable"),
        (leaf.clone(), "", "unknown certs.unreadable"),
        (ca + &leaf, &key, "warn certs.chain"),
        (leaf.clone() + &other, &key, "warn certs.chain"),
    ] {
        ssl.write("in.json", secret("a", "b", &[("tls.crt", &certificate), ("tls.key", key)]).to_string());
        let ran = User::new().keelwatch("audit -f in.json -o json").current_dir(ssl.path("")).ran();
        let runs: Vec<Value> = serde_json::from_str(&ran.stdout).unwrap();
        assert_eq!(crate::support::findings(&runs[0]), [format!("{expected} secret/a/b")]);
    }
    ssl.run("x509 -in leaf.crt -trustout -addtrust serverAuth -out trusted.pem");
    ssl.run("crl2pkcs7 -nocrl -certfile leaf.crt -out p7.pem");
    assert_eq!(
        audit(&ssl, "-f trusted.pem -f p7.pem").exits(0).result()["data"]["certificates"][0]["places"],
        2
    );
    assert_eq!(audit(&ssl, "-f leaf.key").exits(2).findings(), ["unknown certs.unreadable source/files"]);
}

#[test]
fn every_public_sample_reads_as_openssl_reads_it() {
    let Some(samples) = keelwatch_testkit::samples::shared("samples") else { return };
    let ssl = OpenSsl::new();
    let mut compared = 0;
    let folders = ["certs/enix", "certs/starlingx", "linkerd/identity"]
        .map(|folder| fs::read_dir(samples.join(folder)).unwrap());
    for file in folders.into_iter().flatten().map(|entry| entry.unwrap().path()) {
        let result = audit(&ssl, &format!("-f {}", file.display())).result();
        let listed = result["data"]["certificates"].as_array().unwrap();
        let text = fs::read_to_string(&file).unwrap();
        let blocks: Vec<_> = text
            .split_inclusive("-----END CERTIFICATE-----")
            .filter(|block| block.contains("BEGIN"))
            .collect();
        assert_eq!(listed.len(), blocks.len(), "{file:?}");
        for block in blocks {
            ssl.write("one", format!("{block}\n"));
            let show = |what: &str| {
                ssl.run(&format!(
                    "x509 -in one -noout -nameopt sep_comma_plus_space,sname -dateopt iso_8601 {what}"
                ))
            };
            let value = |what: &str| show(what).split_once('=').unwrap().1.to_owned();
            let sha256 = value("-fingerprint -sha256").replace(':', "").to_lowercase();
            let ours = listed.iter().find(|own| own["sha256"] == sha256.as_str()).unwrap();
            assert_eq!(
                [&ours["subject"], &ours["issuer"]],
                [&json!(value("-subject")), &json!(value("-issuer"))]
            );
            assert_eq!(
                [&ours["not_before"], &ours["not_after"]],
                ["-startdate", "-enddate"].map(|date| json!(value(date).replace(' ', "T"))).each_ref()
            );
            let sans = show("-ext subjectAltName")
                .lines()
                .nth(1)
                .unwrap_or_default()
                .trim()
                .replace("IP Address", "IP");
            assert_eq!(ours["sans"], json!(Vec::from_iter(sans.split(", ").filter(|name| !name.is_empty()))));
            assert_eq!(ours["ca"], show("-text").contains("CA:TRUE"));
            if let Ok(serial) = u128::from_str_radix(&value("-serial"), 16) {
                assert!(ours["id"].as_str().unwrap().ends_with(&format!("-{serial}")));
            }
            compared += 1;
        }
    }
    assert!(compared >= 19);
}
