//! One part of the stand-in for Linkerd: `linkerd proxy|identity|injector|cert-manager|app`.

#[tokio::main(flavor = "current_thread")]
async fn main() {
    keelwatch_testkit::linkerd::run(&std::env::args().nth(1).unwrap_or_default()).await;
}
