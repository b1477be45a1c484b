use crate::yard::Yard;

#[test]
fn a_store_of_format_1_opens_whole() {
    let yard = Yard::new();
    yard.ok("mkdir -p state/store");
    let owner = rustix::process::geteuid().as_raw();
    yard.edit_store(&format!(
        "{} {} UPDATE jobs SET owner = {owner}; UPDATE blobs SET owner = {owner}; PRAGMA user_version = 1;",
        include_str!("../../crates/store/src/migrations/1.sql"),
        include_str!("format_1.sql")
    ));
    assert_eq!(
        yard.ok("qyard config export"),
        "host.cpus = 3\nhost.resource.licence = 2\nkeep = \"36500d\"\n\n[queues.batch]"
    );
    assert_eq!(["1", "2", "3"].map(|id| yard.standing(id)), ["succeeded", "held", "waiting dependency"]);
    yard.ok("qyard queue create other default.memory=1G; qyard move 2 other; qyard release --all; qyard wait --all");
    assert_eq!(yard.ok("qyard logs 2; qyard logs 3; qyard logs 4"), "hello 104857600 other 99\na\nb\nfrom a script");
    let job = yard.show("2");
    assert!(job["host"] == "old" && job["time_limit_seconds"] == 3600.0 && job["resources"]["licence"] == 1, "{job}");
    assert_eq!(yard.ok("qyard submit true"), "5");
}
