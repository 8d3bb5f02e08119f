//! OpenSSL makes the input and judges the output.

use jiff::{SignedDuration, Timestamp};
use keelwatch_testkit::openssl::{EC, OpenSsl};
use proptest::{prelude::*, test_runner::RngSeed};

use crate::{
    Bundle, Certificate, KeyType, Material, PrivateKey, Request, Subject,
    issue::{Authority, BACKDATE},
    seal::Recipient,
};

fn certificate(ssl: &OpenSsl, name: &str) -> Certificate {
    Material::read_whole(&ssl.read(&format!("{name}.crt"))).unwrap().certificates.remove(0)
}

fn authority(subject: &str, key_type: KeyType) -> Authority {
    let now = Timestamp::now();
    let key = PrivateKey::generate(key_type).unwrap();
    Authority::create(&subject.parse().unwrap(), key, now, now + SignedDuration::from_hours(24 * 9_500))
        .unwrap()
}

#[test]
fn ids_are_starlingx_s() {
    for (subject, hash) in [
        ("CN=kubernetes", "d70efa2daaee06f8"),
        ("C=CA ST=ON L=Ottawa O=company OU=sale CN=kubernetes", "66b4daf7bb4ca6dd"),
    ] {
        let ssl = OpenSsl::new();
        ssl.run(&format!(
            "req -x509 {EC} -nodes -keyout k -out a.crt -set_serial 300 -subj /{}",
            subject.replace(' ', "/")
        ));
        assert_eq!(certificate(&ssl, "a").id(), format!("{hash}-300"));
        assert!(authority(subject, KeyType::Ecdsa(256)).certificate().id().starts_with(hash));
    }
}

#[test]
fn keys_of_every_form_match_their_own_certificate_and_can_sign() {
    let ssl = OpenSsl::new();
    let stranger = authority("CN=other", KeyType::Ecdsa(256));
    for (new_key, name, forms) in [
        ("-newkey rsa:2048", "RSA-2048", &["", "-traditional", "-outform DER"][..]),
        (EC, "ECDSA-P256", &["", "-traditional", "-outform DER"]),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-384", "ECDSA-P384", &["", "-traditional"]),
        ("-newkey ec -pkeyopt ec_paramgen_curve:P-521", "ECDSA-P521", &["", "-traditional"]),
        ("-newkey ed25519", "Ed25519", &[""]),
    ] {
        ssl.ca("ca", "/DC=a/DC=b/OU=x/OU=y/CN=ca", 30, new_key);
        ssl.leaf("leaf", "ca", "/CN=leaf", 10, "");
        let ca = certificate(&ssl, "ca");
        assert_eq!((ca.key_type.to_string().as_str(), ca.is_signed_by(&ca)), (name, Some(true)));
        for form in forms {
            ssl.run(&format!("pkey -in ca.key {form} -out form"));
            let key = Material::read_whole(&ssl.read("form")).unwrap().keys.remove(0);
            assert!(Authority::new(stranger.certificate().clone(), key.clone()).is_err());
            let again = Authority::new(ca.clone(), key)
                .unwrap()
                .reissue(&certificate(&ssl, "leaf"), Timestamp::now());
            ssl.write("again.crt", again.unwrap().to_pem());
            ssl.run("verify -CAfile ca.crt again.crt");
        }
    }
}

#[test]
fn a_key_that_cannot_be_used_says_why() {
    let ssl = OpenSsl::new();
    ssl.run("genrsa -traditional -out plain 1024");
    ssl.run("pkey -in plain -aes128 -passout pass:secret -out locked");
    let relabelled = ssl.text("plain").replace("RSA PRIVATE", "PRIVATE");
    assert!(Material::read(relabelled.as_bytes()).problems[0].ends_with("write RSA PRIVATE KEY"));
    assert_eq!(Material::read(&ssl.read("locked")).problems, ["line 1: the private key is encrypted"]);
    assert!(Material::read(&ssl.read("plain")).keys[0].key_type.is_weak());
}

#[test]
fn bundles_read_the_same_however_they_are_saved() {
    let ssl = OpenSsl::new();
    ssl.ca("a", "/CN=a", 30, EC);
    ssl.ca("b", "/CN=b", 30, EC);
    let a = ssl.text("a.crt");
    let b = ssl.text("b.crt");
    let clean = format!("{a}{b}");
    for saved in [
        format!("\u{feff}{}", clean.replace('\n', "\r\n").trim_end()).into_bytes(),
        format!("\n\n{}\n# next\n{b}{a}{}", ssl.run("x509 -in a.crt -text"), ssl.text("a.key")).into_bytes(),
        [b"caf\xe9\n", clean.as_bytes()].concat(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        assert_eq!(Bundle::read(&saved).unwrap().to_pem(), clean);
    }
    let problem = |text: &str| Bundle::read(text.as_bytes()).unwrap_err();
    assert!(problem(&format!("{}{b}", a.trim_end())).contains("joined with no line break"));
    assert_eq!(
        problem(&clean[..clean.len() - 40]),
        format!("line {}: the block has no END line", a.lines().count() + 1)
    );
}

#[test]
fn a_reissue_keeps_its_subject_bytes_and_extensions_and_verifies_whichever_ca_comes_first() {
    let ssl = OpenSsl::new();
    ssl.ca("old", "/CN=kubernetes", 30, EC);
    let new = authority("CN=kubernetes", KeyType::Rsa(2048));
    let extensions = "subjectAltName=DNS:a,IP:10.0.0.1,IP:fd00::1,URI:spiffe://a/b,RID:1.2.3\nkeyUsage=critical,digitalSignature\nextendedKeyUsage=serverAuth,clientAuth";
    for subject in ["/O=one/O=two/CN=admin", "/O=one+O=two/CN=admin"] {
        ssl.leaf("leaf", "old", subject, 10, extensions);
        let old = certificate(&ssl, "leaf");
        let now = Timestamp::now();
        let request = Request::new(&old.subject, &PrivateKey::generate(old.key_type).unwrap()).unwrap();
        let same_key = new.reissue(&old, now).unwrap();
        let new_key = new.reissue_on_request(&old, &request, now).unwrap();
        assert!(same_key.key_id == old.key_id && new_key.key_id != old.key_id);
        for again in [same_key, new_key] {
            assert_eq!(again.subject.as_bytes(), old.subject.as_bytes());
            assert_eq!(again.not_before.as_second(), (now - BACKDATE).as_second());
            assert!(!again.is_issued_by(&certificate(&ssl, "old")));
            ssl.write("again.crt", again.to_pem());
            let shown = |file| {
                ssl.run(&format!(
                    "x509 -in {file}.crt -noout -subject -ext subjectAltName,keyUsage,extendedKeyUsage"
                ))
            };
            assert_eq!(shown("again"), shown("leaf"));
            let old_pem = ssl.text("old.crt");
            let new_pem = new.certificate().to_pem();
            for bundle in [format!("{old_pem}{new_pem}"), format!("{new_pem}{old_pem}")] {
                ssl.write("bundle", bundle);
                ssl.run("verify -x509_strict -CAfile bundle again.crt");
            }
        }
    }
}

#[test]
fn a_request_for_another_name_is_not_signed() {
    let ca = authority("CN=ca", KeyType::Ed25519);
    let key = PrivateKey::generate(KeyType::Ecdsa(256)).unwrap();
    let request = Request::new(&"O=system:masters CN=me".parse().unwrap(), &key).unwrap();
    let refusal = ca.reissue_on_request(ca.certificate(), &request, Timestamp::now()).unwrap_err();
    assert_eq!(refusal, "the request is for O=system:masters, CN=me, and not for CN=ca");
}

#[test]
fn a_chain_verifies_in_any_order_and_only_through_cas() {
    let ssl = OpenSsl::new();
    ssl.ca("root", "/CN=root", 30, "-newkey rsa:1024");
    ssl.ca("twin", "/CN=root", 30, EC);
    ssl.leaf("middle", "root", "/CN=middle", 20, "basicConstraints=CA:TRUE");
    ssl.leaf("leaf", "middle", "/CN=leaf", 10, "");
    ssl.leaf("below", "leaf", "/CN=below", 10, "");
    let [root, twin, middle, leaf, below] =
        ["root", "twin", "middle", "leaf", "below"].map(|name| certificate(&ssl, name));
    let others = [below.clone(), middle, leaf.clone()];
    assert!(Bundle::from_iter([twin.clone(), root.clone()]).verifies(&leaf, &others));
    assert!(!Bundle::from(&twin).verifies(&leaf, &others));
    assert!(!Bundle::from(&root).verifies(&leaf, &[]));
    assert!(!Bundle::from(&root).verifies(&below, &others));
}

#[test]
fn subjects_are_written_as_starlingx_takes_them() {
    let parsed = |text: &str| text.parse::<Subject>().map(|subject| subject.to_string());
    assert_eq!(parsed("CN=a L=New York CN=kubernetes").unwrap(), "L=New York, CN=kubernetes");
    for bad in ["", "O=x", "DC=x CN=a", "kubernetes", "C=Canada CN=a", "CN="] {
        assert!(parsed(bad).is_err(), "{bad}");
    }
}

#[test]
fn only_the_recipient_opens_what_is_sealed() {
    let recipient = Recipient::new().unwrap();
    let other = Recipient::new().unwrap();
    let seal = || recipient.address().unwrap().seal(b"key").unwrap();
    assert_eq!(recipient.open(seal()).unwrap(), b"key");
    assert!(other.open(seal()).is_err());
}

#[test]
fn a_damaged_certificate_never_panics_and_never_verifies() {
    let ca = authority("CN=ca", KeyType::Ecdsa(256));
    let good = ca.certificate();
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 2_000, ..Default::default() };
    let signed_part = 8..good.der.len() - 90;
    proptest!(config, |(at in signed_part, flip in 1..=255u8)| {
        let mut der = good.der.clone();
        der[at] ^= flip;
        prop_assert!(Material::read(&der).certificates.iter().all(|bad| bad.is_signed_by(good) != Some(true)));
    });
}
