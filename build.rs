//! Loading a shared library costs every command a tenth of a millisecond, so the unwinder, which
//! is all that Rust wants from libgcc_s, is linked in. CI checks that only libc is left.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ENV").is_ok_and(|env| env == "gnu") {
        println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=gcc_eh");
    }
}
