use crate::yard::Yard;

const MIGRATIONS: [&str; 3] = [
    include_str!("../../crates/store/src/migrations/1.sql"),
    include_str!("../../crates/store/src/migrations/2.sql"),
    include_str!("../../crates/store/src/migrations/3.sql"),
];

fn with_store(format: usize, rows: &str) -> Yard {
    let (yard, owner) = (Yard::new(), rustix::process::geteuid().as_raw());
    yard.ok("mkdir -p state/store");
    yard.edit_store(&format!(
        "{} {rows} UPDATE jobs SET owner = {owner}; UPDATE blobs SET owner = {owner}; PRAGMA user_version = {format};",
        MIGRATIONS[..format].concat()
    ));
    yard
}

#[test]
fn a_store_of_format_3_opens_whole() {
    let yard = with_store(3, include_str!("format_3.sql"));
    assert_eq!(["1", "2", "3"].map(|id| yard.standing(id)), ["failed", "held", "waiting dependency"]);
    assert_eq!(yard.show("2")["warning"]["signal"], 10);
    yard.ok("qyard modify 2 --tag era=old --requeue-on 99; qyard release 2; qyard wait 2 3");
    assert_eq!(yard.ok("qyard logs 2; qyard logs 3; qyard submit true"), "3\n4\nfrom a script\n4");
}

#[test]
fn a_store_of_format_2_opens_whole_and_can_head_a_cluster() {
    let yard = with_store(2, include_str!("format_2.sql"));
    assert_eq!(["1", "2", "3"].map(|id| yard.standing(id)), ["failed", "held", "waiting dependency"]);
    assert!(yard.ok("qyard show 1").contains("routed: from auto to small"));
    yard.ok(
        "qyard cluster init --name new --listen 127.0.0.1:0; qyard move 3 cluster; qyard release 2; qyard wait 2 3",
    );
    assert_eq!(yard.ok("qyard logs 2; qyard logs 3; qyard submit true"), "batch\na\nb\n4");
    assert_eq!(yard.show("1")["host"], "new");
}

#[test]
fn a_store_of_format_1_opens_whole() {
    let yard = with_store(1, include_str!("format_1.sql"));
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
