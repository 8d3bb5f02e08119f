//! The CA to change to: generated, or uploaded and checked.

use jiff::{SignedDuration, Timestamp, civil::Date, tz::TimeZone};
use keelwatch_rotation_driver::{Error, RotationStore};
use keelwatch_x509::{Bundle, Certificate, KeyType, PrivateKey, Subject, issue::Authority};
use serde::{Deserialize, Serialize};

use crate::hosts::Survey;

pub const LEAST_LIFE: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone)]
pub enum NewCa {
    Generate {
        expiry: Option<Date>,
        subject: Option<Subject>,
    },
    /// The file's name, and its certificate and key.
    File(String, Vec<u8>),
    /// Of type kubernetes.io/tls, in the rotation's namespace.
    Secret(String),
}

/// What the user wants of a CA that a host generates.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CaWishes {
    pub expiry: Option<Date>,
    pub subject: Option<Subject>,
}

impl NewCa {
    /// It is `None` for an upload.
    pub(crate) fn wishes(&self) -> Option<CaWishes> {
        let Self::Generate { expiry, subject } = self else { return None };
        Some(CaWishes { expiry: *expiry, subject: subject.clone() })
    }

    pub(crate) fn secret_name(&self) -> Option<String> {
        let Self::Secret(name) = self else { return None };
        Some(name.clone())
    }

    /// `None` for one that is to be generated. All that can be refused without a cluster's CA is refused here.
    pub(crate) async fn uploaded(
        &self,
        store: &RotationStore,
        now: Timestamp,
    ) -> Result<Option<Authority>, Error> {
        let (source, pem) = match self {
            Self::Generate { expiry, .. } => {
                return expiry.map(|day| end_of(day, now)).transpose().map(|_| None).map_err(Error::Refused);
            }
            Self::File(name, pem) => (name.clone(), pem.clone()),
            Self::Secret(name) => {
                (format!("the Secret {name}"), store.users_secret(name, &["tls.crt", "tls.key"]).await?)
            }
        };
        checked(&pem, now)
            .map(Some)
            .map_err(|cause| Error::Refused(format!("{source} cannot be the new CA: {cause}")))
    }

    /// It has the old CA's subject, unless OpenSSL would then mistake it for a CA that is `in_use`.
    pub(crate) fn generate(
        &self,
        old: &Certificate,
        in_use: &InUse,
        now: Timestamp,
    ) -> Result<Authority, String> {
        let Self::Generate { expiry, subject } = self else {
            return Err("the new CA is not to be generated".to_owned());
        };
        let same_life = now
            .saturating_add(old.not_after.duration_since(old.not_before).max(LEAST_LIFE))
            .unwrap_or(Timestamp::MAX);
        let until = expiry.map_or(Ok(same_life), |day| end_of(day, now))?;
        let key = PrivateKey::generate(old.key_type)?;
        let mut new = Authority::create(subject.as_ref().unwrap_or(&old.subject), key.clone(), now, until)?;
        if subject.is_none() && in_use.require_distinct(new.certificate()).is_err() {
            let name = old.subject.values("CN").next().unwrap_or("kubernetes");
            let undated = name
                .rsplit_once("-20")
                .filter(|(_, date)| date.ends_with('Z'))
                .map_or(name, |(stem, _)| stem);
            let dated =
                old.subject.with_common_name(&format!("{undated}-{}", now.strftime("%Y%m%dT%H%M%SZ")))?;
            new = Authority::create(&dated, key, now, until)?;
        }
        in_use.require_distinct(new.certificate()).map(|()| new)
    }
}

/// What a new CA will be trusted beside.
#[derive(Default)]
pub struct InUse {
    pub cas: Bundle,
    /// The certificates that the API servers and kubelets serve, if the hosts have been read.
    pub served: Vec<Certificate>,
}

impl InUse {
    pub fn of(cas: Bundle, survey: &Survey) -> Self {
        let chains = survey
            .values()
            .flat_map(|facts| &facts.inventory.served)
            .filter_map(|served| served.chain.as_ref().ok());
        Self { cas, served: chains.filter_map(|chain| chain.first().cloned()).collect() }
    }

    /// Python, curl and Node would reject the API server for as long as a bundle held two CAs that OpenSSL confuses.
    pub fn require_distinct(&self, new: &Certificate) -> Result<(), String> {
        let cause_with = |ca: &Certificate| {
            let lacks_identifier =
                |leaf: &Certificate| leaf.is_issued_by(ca) && !leaf.names_its_issuers_key();
            if new.is_mistaken_for(ca) {
                Some("one of the two has no Subject Key Identifier of its own")
            } else if ca != new
                && ca.subject.is_same_to_openssl(&new.subject)
                && self.served.iter().any(lacks_identifier)
            {
                Some("a server's certificate has no Authority Key Identifier")
            } else {
                None
            }
        };
        match self.cas.iter().find_map(|ca| Some((ca, cause_with(ca)?))) {
            Some((ca, cause)) => Err(format!(
                "the new CA has the subject of {}, and {cause}, so OpenSSL clients would try the wrong one: it needs another subject",
                ca.label()
            )),
            None => Ok(()),
        }
    }
}

/// The same key under a new certificate would leave every old credential working.
pub fn differs_from(new: &Certificate, cas: &Bundle) -> Result<(), String> {
    match cas.iter().find(|ca| ca.key_id == new.key_id && (*ca != new || cas.len() == 1)) {
        Some(same) => Err(format!("the new CA has the key of {}, which the cluster has now", same.label())),
        None => Ok(()),
    }
}

fn end_of(day: Date, now: Timestamp) -> Result<Timestamp, String> {
    let end = TimeZone::UTC
        .to_timestamp(day.at(23, 59, 59, 0))
        .ok()
        .filter(|end| end.duration_since(now) > LEAST_LIFE);
    end.ok_or(format!("--expiry-date {day} must be more than 24 hours away, and before the year 9999 ends"))
}

fn checked(pem: &[u8], now: Timestamp) -> Result<Authority, String> {
    let authority = Authority::read(pem)?;
    let ca = authority.certificate();
    let faults = [
        (!ca.may_sign, "it is not a CA that may sign certificates"),
        (ca.subject != ca.issuer || ca.is_signed_by(ca) != Some(true), "it is not self-signed"),
        (now < ca.not_before, "it is not valid yet"),
        (ca.not_after.duration_since(now) < LEAST_LIFE, "it has expired, or does within 24 hours"),
        (
            !matches!(ca.key_type, KeyType::Rsa(2048..) | KeyType::Ecdsa(256..)),
            "kubeadm needs RSA of at least 2048 bits, or ECDSA",
        ),
    ];
    faults
        .iter()
        .find(|(is_so, _)| *is_so)
        .map_or(Ok(authority.clone()), |(_, fault)| Err((*fault).to_owned()))
}

#[cfg(test)]
mod tests {
    use keelwatch_testkit::openssl::{EC, OpenSsl};

    use super::*;

    #[test]
    fn an_upload_must_be_a_valid_self_signed_ca_with_its_key() {
        let ssl = OpenSsl::new();
        ssl.ca("good", "/CN=good", 30, EC);
        ssl.ca("brief", "/CN=brief", 1, EC);
        ssl.ca("edwards", "/CN=edwards", 30, "-newkey ed25519");
        ssl.leaf("middle", "good", "/CN=middle", 20, "basicConstraints=CA:TRUE");
        ssl.leaf("leaf", "good", "/CN=leaf", 20, "basicConstraints=CA:FALSE");
        let check = |files: &str, now| {
            checked(&Vec::from_iter(files.split(' ').flat_map(|file| ssl.read(file))), now)
                .err()
                .unwrap_or_default()
        };
        let now = Timestamp::now();
        assert_eq!(check("good.key good.crt", now), "");
        assert_eq!(check("good.key good.crt", now - LEAST_LIFE), "it is not valid yet");
        for (files, fault) in [
            ("good.crt", "holds 1 and 0"),
            ("good.crt brief.crt good.key", "holds 2 and 1"),
            ("good.crt brief.key", "the key is not that of CN=good"),
            ("middle.crt middle.key", "not self-signed"),
            ("leaf.crt leaf.key", "not a CA"),
            ("brief.crt brief.key", "within 24 hours"),
            ("edwards.crt edwards.key", "kubeadm needs"),
        ] {
            assert!(check(files, now).contains(fault), "{files}: {}", check(files, now));
        }
    }

    #[test]
    fn openssl_accepts_both_cas_leaves_in_either_order_whatever_identifiers_the_old_ones_lack() {
        const NONE: &str = "subjectKeyIdentifier=none\nauthorityKeyIdentifier=none";
        let no_ca_identifier =
            format!("{EC} -addext subjectKeyIdentifier=none -addext authorityKeyIdentifier=none");
        for (ca_options, leaf_extensions, keeps_subject) in
            [(EC, "authorityKeyIdentifier=keyid", true), (EC, NONE, false), (&no_ca_identifier, NONE, false)]
        {
            let ssl = OpenSsl::new();
            ssl.ca("old", "/O=example/CN=kubernetes", 500, ca_options);
            ssl.leaf("before", "old", "/CN=kube-apiserver", 20, leaf_extensions);
            let [old, before] = ["old.crt", "before.crt"].map(|file| Bundle::read(&ssl.read(file)).unwrap());
            let in_use = InUse { cas: old.clone(), served: before.to_vec() };
            let generate = |subject: Option<&str>| {
                NewCa::Generate { expiry: None, subject: subject.map(|it| it.parse().unwrap()) }.generate(
                    &old[0],
                    &in_use,
                    Timestamp::now(),
                )
            };
            let new = generate(None).unwrap();
            assert_eq!(new.certificate().subject == old[0].subject, keeps_subject);
            assert!(new.certificate().subject.values("O").eq(["example"]));
            assert_eq!(generate(Some("O=Example CN=KUBERNETES")).is_ok(), keeps_subject);

            ssl.write("after.crt", new.reissue(&before[0], Timestamp::now()).unwrap().to_pem());
            for bundle in [old.with(&[new.certificate().clone()]), Bundle::from(new.certificate()).with(&old)]
            {
                ssl.write("bundle.pem", bundle.to_pem());
                ssl.run("verify -CAfile bundle.pem before.crt after.crt");
            }
        }
    }

    #[test]
    fn a_generated_ca_is_like_the_old_one_unless_told_otherwise() {
        let ssl = OpenSsl::new();
        ssl.ca("old", "/DC=a/DC=b/CN=old", 500, "-newkey ec -pkeyopt ec_paramgen_curve:P-384");
        let old = Bundle::read(&ssl.read("old.crt")).unwrap();
        let now = Timestamp::now();
        let like = NewCa::Generate { expiry: None, subject: None }
            .generate(&old[0], &InUse { cas: old.clone(), served: Vec::new() }, now)
            .unwrap()
            .certificate()
            .clone();
        assert_eq!(
            (like.subject.as_bytes(), like.key_type),
            (old[0].subject.as_bytes(), KeyType::Ecdsa(384))
        );
        assert_eq!(like.not_after.as_second() - now.as_second(), 500 * 86_400);
        assert!(differs_from(&like, &old).is_ok() && differs_from(&old[0], &old).is_err());

        let told = |day: &str| {
            NewCa::Generate { expiry: day.parse().ok(), subject: "O=x CN=new".parse().ok() }.generate(
                &old[0],
                &InUse::default(),
                now,
            )
        };
        let new = told("2070-01-31").unwrap().certificate().clone();
        assert_eq!(
            (new.subject.to_string(), new.not_after.to_string()),
            ("O=x, CN=new".to_owned(), "2070-01-31T23:59:59Z".to_owned())
        );
        assert!(told("2020-01-01").is_err());
    }
}
