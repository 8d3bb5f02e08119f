fn main() {
    // The chart is built in, and a file that is added to it must cause a rebuild too.
    println!("cargo::rerun-if-changed=../../manifests/keelwatch");
}
