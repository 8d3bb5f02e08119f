//! Keeps the runner's own access to the cluster working: in this process, and in `--kubeconfig-out`.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

use jiff::Timestamp;
use keelwatch_kube::Cluster;
use keelwatch_node_files::{Entry, Kubeconfig};
use keelwatch_rotation_driver::{Error, cannot};
use keelwatch_x509::{Bundle, Certificate, Material, PrivateKey, Request, issue::Authority};

#[derive(Clone)]
pub struct Access {
    cluster: Cluster,
    trusted: Bundle,
    certificate: Option<Certificate>,
    /// It is set once there is a new certificate.
    key: Option<PrivateKey>,
    out: Option<KubeconfigOut>,
}

#[derive(Clone)]
struct KubeconfigOut {
    path: PathBuf,
    context: Option<String>,
}

impl Access {
    pub fn new(cluster: &Cluster, out: Option<&Path>) -> Self {
        let certificate = cluster
            .expose_client_certificate()
            .and_then(|client| Entry::of("", client.certificate).with_key(client.key).leaf().cloned());
        let out = out.map(|path| KubeconfigOut {
            path: fs::canonicalize(path).unwrap_or(path.to_owned()),
            context: cluster.context().map(str::to_owned),
        });
        Self { cluster: cluster.clone(), trusted: cluster.trusted(), certificate, key: None, out }
    }

    /// Refuses if the user would have no working kubeconfig once the `old` CAs are dropped.
    pub fn require_access_without(&self, old: &Bundle) -> Result<(), Error> {
        match &self.out {
            Some(out) => drop(out.document(&self.cluster).map_err(Error::Refused)?),
            None if self.is_from(old) => {
                return Err(Error::Refused(
                    "your client certificate is from the CA that is to be dropped: give --kubeconfig-out FILE, which will always \
                     hold a kubeconfig that works. It may be the one that you are using"
                        .to_owned(),
                ));
            }
            None => {}
        }
        Ok(())
    }

    /// A kubeconfig that trusts none of `cas` goes through a proxy, which the rotation does not touch.
    pub async fn trust(&self, cas: &Bundle) -> Result<Self, Error> {
        let trusted = if self.trusted.overlaps(cas) { self.trusted.with(cas) } else { self.trusted.clone() };
        Self { trusted, ..self.clone() }.take_effect().await
    }

    pub async fn distrust(&self, old: &Bundle) -> Result<Self, Error> {
        Self { trusted: self.trusted.without(old), ..self.clone() }.take_effect().await
    }

    /// Call it only once every API server trusts `ca`.
    pub async fn reissue(&self, ca: &Authority, old: &Bundle, now: Timestamp) -> Result<Self, Error> {
        let Some(current) = self.certificate.as_ref().filter(|_| self.is_from(old)) else {
            return Ok(self.clone());
        };
        let key = PrivateKey::generate(current.key_type).map_err(Error::Failed)?;
        let request = Request::new(&current.subject, &key).map_err(Error::Failed)?;
        let certificate = ca.reissue_on_request(current, &request, now).map_err(Error::Failed)?;
        Self { certificate: Some(certificate), key: Some(key), ..self.clone() }.take_effect().await
    }

    /// The user's client certificate, if it is from one of `cas` and there is a file to keep a new one in.
    pub fn renewable(&self, cas: &Bundle) -> Option<&Certificate> {
        self.certificate.as_ref().filter(|_| self.out.is_some() && self.is_from(cas))
    }

    /// Writes `--kubeconfig-out`, with this later certificate for the same key if there is one.
    pub async fn renew(&self, certificate: Option<Certificate>) -> Result<Self, Error> {
        let Some(certificate) = certificate else { return self.clone().take_effect().await };
        let pem = self.cluster.expose_client_certificate().and_then(|client| client.key?.ok());
        let key = Material::read(&pem.unwrap_or_default()).keys.pop();
        let key = key
            .ok_or_else(|| Error::Refused("the key of your client certificate cannot be read".to_owned()))?;
        Self { certificate: Some(certificate), key: Some(key), ..self.clone() }.take_effect().await
    }

    fn is_from(&self, cas: &Bundle) -> bool {
        self.certificate.as_ref().is_some_and(|own| cas.iter().any(|ca| own.is_issued_by(ca)))
    }

    /// The file is written only once a new connection has shown that its content works.
    async fn take_effect(self) -> Result<Self, Error> {
        let client = self.certificate.as_ref().zip(self.key.as_ref());
        self.cluster
            .change_access(&self.trusted, client)
            .await
            .map_err(cannot("connect with the updated CAs and client certificate"))?;
        if let Some(out) = &self.out {
            let (mut kubeconfig, [cluster, user]) = out.document(&self.cluster).map_err(Error::Refused)?;
            if !self.trusted.is_empty() {
                kubeconfig.set_authority(&cluster, &self.trusted);
            }
            if let Some((certificate, key)) = client {
                kubeconfig.set_client(&user, certificate, key);
            }
            write_privately(&out.path, &kubeconfig.expose_yaml().map_err(Error::Failed)?)
                .map_err(|error| Error::Refused(format!("cannot write {}: {error}", out.path.display())))?;
        }
        Ok(self)
    }
}

impl KubeconfigOut {
    /// The file as it is now, so that its other contexts are kept; with the names of our cluster and user in it.
    fn document(&self, cluster: &Cluster) -> Result<(Kubeconfig, [String; 2]), String> {
        let own =
            Kubeconfig::of(cluster.expose_kubeconfig()).map_err(|_| "there is no kubeconfig to copy")?;
        let names = own.context(None).unwrap_or_default();
        let Some(bytes) = fs::read(&self.path).ok().filter(|bytes| !bytes.is_empty()) else {
            return Ok((own, names));
        };
        let server = |kubeconfig: &Kubeconfig, name: &str| {
            kubeconfig.server(name).map(|url| url.trim_end_matches('/').to_owned())
        };
        let is_ours =
            |(there, [name, _]): &(Kubeconfig, [String; 2])| server(there, name) == server(&own, &names[0]);
        let there = Kubeconfig::read(&bytes)
            .ok()
            .and_then(|there| there.context(self.context.as_deref()).map(|names| (there, names)));
        let (mut there, theirs) = there.filter(is_ours).ok_or(format!(
            "--kubeconfig-out {} exists and is not a kubeconfig with this context and server, so it will not be replaced",
            self.path.display()
        ))?;
        // A copy from before may hold credentials that no longer work.
        there.copy_user(&theirs[1], &own, &names[1]);
        Ok((there, theirs))
    }
}

/// Replaces the file in one step. Only its owner can read it.
pub fn write_privately(path: &Path, text: &str) -> std::io::Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(path).map_err(|failure| failure.error)?;
    File::open(folder)?.sync_all()
}
