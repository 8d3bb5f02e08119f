//! Each distinct certificate, with where it is and who signed it.

use std::collections::HashMap;

use keelwatch_results::{
    Status,
    certs::CertificateRecord,
    text::{count, some_of},
};
use keelwatch_x509::Certificate;

use crate::observation::{CertLocation, CertSource};

const LISTED_PLACES: usize = 50;

pub struct Catalogue<'a>(pub Vec<CatalogueEntry<'a>>);

pub struct CatalogueEntry<'a> {
    pub certificate: &'a Certificate,
    /// This is never empty. A finding names the first source.
    pub cert_sources: Vec<&'a CertSource>,
    /// `signer` and `signs` are positions in the catalogue. A root CA is its own signer, but is not listed in
    /// its own `signs`.
    pub signer: Option<usize>,
    pub signs: Vec<usize>,
}

impl<'a> Catalogue<'a> {
    pub fn of(cert_sources: &'a [CertSource]) -> Self {
        let mut in_order: Vec<_> = cert_sources.iter().collect();
        in_order.sort_by_key(|cert_source| cert_source.place.order());
        let mut all = Vec::<CatalogueEntry>::new();
        let mut positions = HashMap::new();
        for cert_source in in_order {
            for certificate in &cert_source.certificates {
                let at = *positions.entry(certificate).or_insert(all.len());
                if at == all.len() {
                    all.push(CatalogueEntry {
                        certificate,
                        cert_sources: Vec::new(),
                        signer: None,
                        signs: Vec::new(),
                    });
                }
                all[at].cert_sources.push(cert_source);
            }
        }
        let mut catalogue = Self(all);
        catalogue.find_signers(&positions);
        catalogue
    }

    /// Tries the CAs stored with a certificate first. Otherwise thousands of CAs with the same name would
    /// each be tried for every certificate.
    fn find_signers(&mut self, positions: &HashMap<&Certificate, usize>) {
        let mut by_name: HashMap<_, Vec<_>> = HashMap::new();
        for CatalogueEntry { certificate, .. } in self.0.iter().filter(|known| known.certificate.is_ca) {
            by_name.entry(&certificate.subject).or_default().push(*certificate);
        }
        // A CA that was renewed with the same key has two certificates. The one that expires later is used.
        by_name.values_mut().for_each(|cas| cas.sort_by_key(|ca| std::cmp::Reverse(ca.not_after)));
        for at in 0..self.0.len() {
            let CatalogueEntry { certificate, cert_sources, .. } = &self.0[at];
            let same_name = by_name.get(&certificate.issuer).map_or(&[][..], Vec::as_slice);
            let near = cert_sources.iter().take(1).filter(|_| same_name.len() > 8).flat_map(|cert_source| {
                cert_source
                    .certificates
                    .iter()
                    .chain(cert_source.given_cas.iter().flat_map(|(cas, _)| cas.iter()))
            });
            let mut candidates =
                [*certificate].into_iter().chain(near).chain(same_name.iter().copied().take(100));
            let signer =
                candidates.find(|ca| certificate.is_issued_by(ca)).and_then(|ca| positions.get(ca)).copied();
            self.0[at].signer = signer;
            if let Some(signer) = signer.filter(|signer| *signer != at) {
                self.0[signer].signs.push(at);
            }
        }
    }

    /// Returns ". It signs 2 certificates: …", or an empty string.
    pub fn dependants(&self, ca: &CatalogueEntry) -> String {
        let places: Vec<_> = ca.signs.iter().map(|at| self.0[*at].place().subject.as_str()).collect();
        match places.len() {
            0 => String::new(),
            number => format!(". It signs {}: {}", count(number, "certificate"), some_of(&places)),
        }
    }

    pub fn records(&self, statuses: impl Iterator<Item = Status>) -> Vec<CertificateRecord> {
        let record = |(known, status): (&CatalogueEntry, Status)| {
            let own = known.certificate;
            let places = known.subjects();
            CertificateRecord {
                subject: own.subject.to_string(),
                issuer: own.issuer.to_string(),
                sha256: own.sha256.clone(),
                id: own.id(),
                not_before: own.not_before,
                not_after: own.not_after,
                sans: own.sans.clone(),
                key_type: own.key_type.to_string(),
                ca: own.is_ca,
                signed_by: known.signer.map(|at| self.0[at].certificate.sha256.clone()),
                status,
                found_in: places.iter().take(LISTED_PLACES).map(|place| (*place).to_owned()).collect(),
                places: places.len(),
            }
        };
        self.0.iter().zip(statuses).map(record).collect()
    }
}

impl CatalogueEntry<'_> {
    pub fn place(&self) -> &CertLocation {
        &self.cert_sources[0].place
    }

    /// Returns text such as "CN=a (1f2e3d4c), in X and 3 other places,".
    pub fn description(&self) -> String {
        let more = match self.subjects().len() - 1 {
            0 => String::new(),
            more => format!(" and {}", count(more, "other place")),
        };
        format!("{}, in {}{more},", self.certificate.label(), self.place())
    }

    fn subjects(&self) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        self.cert_sources
            .iter()
            .map(|cert_source| cert_source.place.subject.as_str())
            .filter(|subject| seen.insert(*subject))
            .collect()
    }
}
