//! Opens new TLS connections. An existing connection does not show which certificate a server has now.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, ToSocketAddrs},
    sync::Arc,
    time::{Duration, Instant},
};

use keelwatch_x509::{AcceptedKeys, Bundle, Certificate, ChainRecorder};
use rustls::{
    ClientConfig, ClientConnection, ConfigBuilder, RootCertStore, StreamOwned, WantsVerifier,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Returns the chain that a server presents, trusted or not. Only the ClientHello is sent.
pub fn served_chain(host: &str, port: u16) -> Result<Vec<Certificate>, String> {
    chain_on(dial(host, port)?, host, port, AcceptedKeys::Any)
}

pub fn chain_on(
    stream: TcpStream,
    host: &str,
    port: u16,
    keys: AcceptedKeys,
) -> Result<Vec<Certificate>, String> {
    let recorder = Arc::new(ChainRecorder::accepting(keys));
    let (mut connection, mut socket) =
        client_on(recorder.config().map_err(|error| error.to_string())?, host, stream)?;
    let handshake = connection.complete_io(&mut socket);
    match (recorder.chain(), handshake) {
        (Some(chain), _) => chain.iter().map(|der| Certificate::from_der(der)).collect(),
        (None, Err(error)) if has_nothing_in_common(&error) => Err(format!(
            "{host}:{port} accepts none of the ciphers and versions that were offered: TLS 1.3, and TLS 1.2 with ECDHE and \
             AES-GCM or ChaCha20. It may have only CBC ciphers or RSA key exchange. Save its certificate with `openssl \
             s_client -showcerts`, and audit that file"
        )),
        (None, Err(error)) => Err(format!("no TLS handshake with {host}:{port}: {error}")),
        (None, Ok(_)) => Err(format!("{host}:{port} served no certificate")),
    }
}

fn has_nothing_in_common(error: &std::io::Error) -> bool {
    use rustls::AlertDescription::{HandshakeFailure, InsufficientSecurity, ProtocolVersion};
    matches!(
        error.get_ref().and_then(|inner| inner.downcast_ref()),
        Some(
            rustls::Error::AlertReceived(HandshakeFailure | InsufficientSecurity | ProtocolVersion)
                | rustls::Error::PeerIncompatible(_)
        )
    )
}

/// The HTTP status of a GET. `client` is the PEM of a certificate and its key.
pub fn status_of(
    (host, port): (&str, u16),
    path: &str,
    trusted: &Bundle,
    client: Option<&[u8]>,
) -> Result<u16, String> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(trusted.iter().map(|ca| CertificateDer::from(ca.der.as_slice())));
    let builder = builder()?.with_root_certificates(roots);
    let config = match client {
        Some(pem) => {
            let chain = CertificateDer::pem_slice_iter(pem).flatten().collect();
            let key = PrivateKeyDer::from_pem_slice(pem).map_err(|_| "the client's key cannot be read")?;
            builder.with_client_auth_cert(chain, key).map_err(|error| error.to_string())?
        }
        None => builder.with_no_client_auth(),
    };
    let (connection, socket) = client_on(config, host, dial(host, port)?)?;
    let mut stream = StreamOwned::new(connection, socket);
    let mut start = [0; "HTTP/1.1 200".len()];
    write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        .and_then(|()| stream.read_exact(&mut start))
        .map_err(|error| format!("{host}:{port}: {error}"))?;
    String::from_utf8_lossy(&start[9..]).parse().map_err(|_| format!("{host}:{port} does not speak HTTP"))
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, String> {
    let builder = ClientConfig::builder_with_provider(Arc::new(default_provider()));
    builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())
}

fn client_on(
    config: ClientConfig,
    host: &str,
    stream: TcpStream,
) -> Result<(ClientConnection, Socket), String> {
    let name = ServerName::try_from(host.to_owned()).map_err(|_| format!("{host:?} is not a host name"))?;
    let connection = ClientConnection::new(Arc::new(config), name).map_err(|error| error.to_string())?;
    Ok((connection, Socket { stream, deadline: Instant::now() + TIMEOUT }))
}

pub fn addresses_of(host: &str, port: u16) -> Result<Vec<SocketAddr>, String> {
    Ok((host, port).to_socket_addrs().map_err(|error| format!("cannot look up {host}: {error}"))?.collect())
}

pub fn connect_to(address: SocketAddr) -> Result<TcpStream, String> {
    TcpStream::connect_timeout(&address, TIMEOUT)
        .map_err(|error| format!("cannot connect to {address}: {error}"))
}

fn dial(host: &str, port: u16) -> Result<TcpStream, String> {
    let mut failure = format!("{host} has no address");
    for address in addresses_of(host, port)?.into_iter().take(3) {
        match connect_to(address) {
            Ok(stream) => return Ok(stream),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

/// A socket with one deadline for the whole exchange, so a server cannot extend it by sending bytes slowly.
struct Socket {
    stream: TcpStream,
    deadline: Instant,
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let timed_out = || std::io::Error::other(format!("no answer in {} s", TIMEOUT.as_secs()));
        self.stream.set_read_timeout(Some(
            self.deadline.checked_duration_since(Instant::now()).ok_or_else(timed_out)?,
        ))?;
        let result = self.stream.read(buffer);
        result
            .map_err(|error| if error.kind() == std::io::ErrorKind::WouldBlock { timed_out() } else { error })
    }
}

/// Everything written here fits in the socket's buffer, so a write cannot block.
impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        self.stream.flush()
    }
}
