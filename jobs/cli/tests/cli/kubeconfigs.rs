//! kubectl is the judge: whatever it connects with, keelwatch connects with, and as the same user.

use std::{
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use keelwatch_testkit::openssl::{EC, OpenSsl};
use serde_json::{Value, json};

use crate::support::{Finish, User};

/// Notes who sent each request, and answers 404. The arguments are its certificate and key, if it has TLS.
const SERVER: &str = r#"
import http.server, ssl, sys
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        peer = self.connection.getpeercert() if len(sys.argv) > 1 else None
        with open("requests", "a") as log:
            print(peer["subject"][0][0][1] if peer else "-", self.headers.get("Authorization", "-"), file=log)
        self.send_error(404)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if len(sys.argv) > 1:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*sys.argv[1:])
    tls.load_verify_locations("ca.crt")
    tls.verify_mode = ssl.CERT_OPTIONAL
    server.socket = tls.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
"#;

struct Server(Child, String);

impl Server {
    fn start(ssl: &OpenSsl, name: Option<&str>) -> Self {
        let files = name.into_iter().flat_map(|name| [format!("{name}.crt"), format!("{name}.key")]);
        let mut command = Command::new("python3");
        command.args(["-c", SERVER]).args(files).current_dir(ssl.path(""));
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let port = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, format!("127.0.0.1:{port}"))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

fn kubeconfig(cluster: Value, user: Value) -> Value {
    json!({"apiVersion": "v1", "kind": "Config", "current-context": "c", "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": user}], "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}]})
}

#[test]
#[ignore = "needs kubectl"]
fn keelwatch_connects_with_what_kubectl_connects_with_and_never_panics() {
    let ssl = OpenSsl::new();
    let san = "subjectAltName=IP:127.0.0.1,DNS:api.test";
    ssl.ca("ca", "/CN=ca", 400, EC);
    ssl.ca("other", "/CN=ca", 400, EC);
    ssl.ca("self", "/CN=self", 400, &format!("{EC} -addext {san}"));
    ssl.leaf("usual", "ca", "/CN=usual", 30, san);
    ssl.leaf("as-ca", "ca", "/CN=as-ca", 30, &format!("{san}\nbasicConstraints=CA:TRUE"));
    ssl.leaf("expired", "ca", "/CN=expired", -1, &format!("{san}\nbasicConstraints=CA:TRUE"));
    ssl.leaf("v1", "ca", "/CN=v1", 30, "");
    ssl.write("token", "from-file\n");
    let servers = [Some("usual"), Some("self"), Some("as-ca"), Some("expired"), None]
        .map(|name| Server::start(&ssl, name));
    let [usual, self_signed, as_ca, expired, plain] = &servers;
    let data = |file: &str| STANDARD.encode(ssl.read(file));
    let wrapped = |file: &str| {
        data(file)
            .as_bytes()
            .chunks(76)
            .map(|line| format!("{}\n", str::from_utf8(line).unwrap()))
            .collect::<String>()
    };
    let at = |server: &Server, ca: &str| json!({"server": format!("https://{}", server.1), "certificate-authority": ca});
    let with = |mut cluster: Value, key: &str, value: Value| {
        cluster[key] = value;
        cluster
    };
    let (good, token) = (at(usual, "ca.crt"), json!({"token": "t"}));
    let exec = |token: &str| {
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "kind": "ExecCredential", "status": {"token": token}});
        json!({"exec": {"apiVersion": credential["apiVersion"], "command": "printf", "args": ["%s", credential.to_string()], "env": null}})
    };
    let mut incomplete = kubeconfig(good.clone(), token.clone());
    for (list, item) in [
        ("contexts", json!({"name": "x", "context": {"namespace": "a"}})),
        ("users", json!({"name": "x", "user": {"auth-provider": {}}})),
        ("clusters", json!({"name": "x"})),
    ] {
        incomplete[list].as_array_mut().unwrap().push(item);
    }
    let accepted = [
        kubeconfig(good.clone(), token.clone()),
        kubeconfig(json!({"server": plain.1}), token.clone()),
        kubeconfig(good.clone(), json!({"client-certificate": "v1.crt", "client-key": "v1.key"})),
        kubeconfig(
            good.clone(),
            json!({"client-certificate-data": wrapped("v1.crt"), "client-key-data": wrapped("v1.key")}),
        ),
        kubeconfig(
            with(at(usual, ""), "certificate-authority-data", wrapped("ca.crt").into()),
            token.clone(),
        ),
        kubeconfig(at(self_signed, "self.crt"), token.clone()),
        kubeconfig(at(as_ca, "ca.crt"), token.clone()),
        kubeconfig(at(usual, "usual.crt"), token.clone()),
        kubeconfig(with(good.clone(), "tls-server-name", "".into()), token.clone()),
        kubeconfig(with(good.clone(), "tls-server-name", "api.test".into()), token.clone()),
        kubeconfig(
            with(good.clone(), "proxy-url", "".into()),
            json!({"token": "t", "client-certificate-data": "", "exec": null}),
        ),
        kubeconfig(with(at(usual, ""), "insecure-skip-tls-verify", true.into()), token.clone()),
        kubeconfig(good.clone(), json!({"tokenFile": "token"})),
        kubeconfig(good.clone(), json!({"username": "a", "password": "b"})),
        kubeconfig(good.clone(), exec("from-plugin")),
        with(kubeconfig(good.clone(), token.clone()), "preferences", Value::Null),
        incomplete,
    ];
    let refused = [
        kubeconfig(good.clone(), json!({"token": "SECRET\nb"})),
        kubeconfig(good.clone(), exec("SECRET\nb")),
        kubeconfig(good.clone(), json!({"token": ["SECRET"]})),
        kubeconfig(good.clone(), json!({"client-certificate": "v1.crt", "client-key": "usual.key"})),
        kubeconfig(good.clone(), json!({"client-certificate": "v1.crt"})),
        kubeconfig(at(usual, "other.crt"), token.clone()),
        kubeconfig(at(usual, "token"), token.clone()),
        kubeconfig(at(as_ca, "other.crt"), token.clone()),
        kubeconfig(at(self_signed, "ca.crt"), token.clone()),
        kubeconfig(at(expired, "ca.crt"), token.clone()),
        kubeconfig(at(expired, "expired.crt"), token.clone()),
        kubeconfig(with(at(self_signed, "self.crt"), "tls-server-name", "other.test".into()), token.clone()),
        kubeconfig(with(good.clone(), "server", "https://127.0.0.1:1/a b".into()), token.clone()),
        kubeconfig(with(good, "server", "/just/a/path".into()), token),
    ];
    let user = User::with_kubeconfig(ssl.path("config"));
    let first_request = |command: &mut Command| {
        ssl.write("requests", "");
        let ran = command.ran().never_shows("panicked");
        (ssl.text("requests").lines().next().map(str::to_owned), ran)
    };
    for (config, is_accepted) in
        accepted.iter().map(|it| (it, true)).chain(refused.iter().map(|it| (it, false)))
    {
        ssl.write("config", config.to_string());
        let (kubectls, _) =
            first_request(user.command("kubectl").args(["get", "--raw", "/version", "--request-timeout=5s"]));
        let (ours, ran) = first_request(&mut user.keelwatch("audit mesh --no-store"));
        assert_eq!((kubectls.is_some(), &ours), (is_accepted, &kubectls), "{config}\n{ran:?}");
        ran.never_shows("SECRET").exits(if is_accepted { 0 } else { 2 });
    }
}
