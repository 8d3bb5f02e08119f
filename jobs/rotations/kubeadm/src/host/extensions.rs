//! Asks aggregated APIs. An APIService is Available once any one pod answers, so each pod is asked by itself too.

use super::{
    ThisHost,
    health::{admin_client, api_server_address},
    http::{Answer, Https},
    signer_health::{PROXIED_USER, front_proxy_subject, kept_cas},
};
use crate::task::{Extension, ExtensionAnswer};

pub fn ask(host: &ThisHost, extensions: &[Extension]) -> Result<Vec<ExtensionAnswer>, String> {
    let api_server = api_server_address(host)?.ok_or("this host has no API server")?;
    let admin = admin_client(host)?;
    let subject = front_proxy_subject(&host.files)?;
    let mut probes = Vec::new();
    for ca in kept_cas(&host.files)? {
        // The question is whom the pod trusts, and the request holds no secret, so its certificate is not checked.
        probes.push((Https::probing(None, &ca, &subject)?, ca.certificate().clone()));
    }
    let mut answers = Vec::new();
    for Extension { subject, path, pods } in extensions {
        let answer =
            |asked, answer| ExtensionAnswer { subject: subject.clone(), asked, is_served: is_served(answer) };
        answers.push(answer(None, admin.get(&format!("https://{api_server}{path}"), &[])));
        for (pod, address) in pods {
            for (client, ca) in &probes {
                let asked = Some((pod.clone(), ca.clone()));
                answers.push(answer(asked, client.get(&format!("https://{address}{path}"), &PROXIED_USER)));
            }
        }
    }
    Ok(answers)
}

fn is_served(answer: Result<Answer, String>) -> Result<bool, String> {
    match answer? {
        Answer::Status(200, _) => Ok(true),
        Answer::Rejected | Answer::Status(401 | 403, _) => Ok(false),
        Answer::Status(code, _) => Err(format!("the answer is {code}")),
    }
}
