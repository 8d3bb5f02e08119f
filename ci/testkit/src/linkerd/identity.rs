//! As `pkg/identity/service.go`: it loads its anchors once, and takes a new issuer only if they verify it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, api::PostParams};
use rcgen::CertificateParams;
use rustls::{
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    pki_types::UnixTime,
};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use super::{
    Failure, ISSUER, MOUNTED_BUNDLE, NAMESPACE, POLL, certificates, end_of, pair_in, provider, root_store,
    sign,
};

pub const ADDRESS: &str = "127.0.0.1:8080";

pub async fn run() {
    let anchors = std::fs::read_to_string(MOUNTED_BUNDLE).unwrap();
    let client = Client::try_default().await.unwrap();
    let mut seen = pair_in(&client, ISSUER).await.unwrap();
    certify("probe", 1, &seen, &anchors).expect("the issuer must verify at the start");
    let loaded = Arc::new(Mutex::new(seen.clone()));
    tokio::spawn(serve(Arc::clone(&loaded), anchors.clone()));
    // The real one waits for its kubelet. This is faster, which leaves a wrong order less time to go unpunished.
    loop {
        tokio::time::sleep(POLL).await;
        let Some(changed) = pair_in(&client, ISSUER).await.ok().filter(|pair| *pair != seen) else {
            continue;
        };
        seen = changed;
        let (reason, message) = match certify("probe", 1, &seen, &anchors) {
            Ok(_) => {
                loaded.lock().unwrap().clone_from(&seen);
                ("IssuerUpdated", "Updated identity issuer".to_owned())
            }
            Err(cause) => ("IssuerUpdateSkipped", format!("Skipping issuer update: {cause}")),
        };
        let event = json!({
            "metadata": {"generateName": "identity."}, "reason": reason, "message": message, "type": "Normal",
            "involvedObject": {"kind": "Deployment", "namespace": NAMESPACE, "name": "linkerd-identity"},
            "lastTimestamp": jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string(),
        });
        let events = Api::<Event>::namespaced(client.clone(), NAMESPACE);
        drop(events.create(&PostParams::default(), &serde_json::from_value(event).unwrap()).await);
    }
}

async fn serve(loaded: Arc<Mutex<[String; 2]>>, anchors: String) {
    let listener = TcpListener::bind(ADDRESS).await.unwrap();
    while let Ok((stream, _)) = listener.accept().await {
        let issuer = loaded.lock().unwrap().clone();
        tokio::spawn(answer(stream, issuer, anchors.clone()));
    }
}

/// A request is a name and a lifetime in seconds. The answer is the chain and the key.
async fn answer(stream: TcpStream, issuer: [String; 2], anchors: String) -> Result<(), Failure> {
    let mut stream = BufReader::new(stream);
    let mut request = String::new();
    stream.read_line(&mut request).await?;
    let (name, seconds) = request.trim().split_once(' ').ok_or("a bad request")?;
    Ok(stream.write_all(certify(name, seconds.parse()?, &issuer, &anchors)?.as_bytes()).await?)
}

/// Go checks an anchor's dates too, and rustls does not.
fn certify(name: &str, seconds: u64, issuer: &[String; 2], anchors: &str) -> Result<String, Failure> {
    let [leaf, key] = sign(CertificateParams::new([name.to_owned()])?, Duration::from_secs(seconds), issuer)?;
    let is_current = |pem: &&str| end_of(pem).is_ok_and(|end| end > SystemTime::now());
    let current: String = anchors.split_inclusive("-----END CERTIFICATE-----").filter(is_current).collect();
    let verifier = WebPkiServerVerifier::builder_with_provider(root_store(&current), provider()).build()?;
    verifier.verify_server_cert(
        &certificates(&leaf)[0],
        &certificates(&issuer[0]),
        &name.try_into()?,
        &[],
        UnixTime::now(),
    )?;
    Ok(format!("{leaf}{}\n{key}", issuer[0].trim()))
}
