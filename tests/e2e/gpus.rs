use serde_json::json;

use crate::yard::{GATED, Yard, kill};

const SAY: &str = "printenv CUDA_VISIBLE_DEVICES";

fn with_cards(options: &str) -> Yard {
    let yard = Yard::new();
    yard.write("nvml.c", include_str!("nvml.c"));
    yard.ok("cc -shared -fPIC -o libnvidia-ml.so.1 nvml.c");
    serve(&yard, options);
    yard
}

fn serve(yard: &Yard, options: &str) {
    yard.serve(&format!("LD_LIBRARY_PATH=$PWD NVML_USERS=$PWD qyard serve --cpus 8 {options}"));
}

fn assigned(yard: &Yard, id: &str) -> String {
    yard.reaches(id, "running");
    yard.show(id)["assigned_gpus"].as_array().unwrap().iter().map(|gpu| gpu["uuid"].as_str().unwrap()).collect()
}

#[test]
fn cards_are_counted_by_their_bus_and_picked_by_model() {
    let yard = with_cards("");
    let report = "-c 'echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $QYARD_GPUS'";
    assert_eq!(yard.ok(&format!("CUDA_VISIBLE_DEVICES=7 qyard run --gpus t4:1 {report}")), "2 PCI_BUS_ID GPU-c");
    assert_eq!(yard.ok(&format!("qyard run --gpus A100:2 {report}")), "0,1 PCI_BUS_ID GPU-a,GPU-b");
    assert_eq!(yard.ok(&format!("qyard run --gpus 1 qyard run {report}")), "PCI_BUS_ID");
    yard.says("qyard submit --gpus a100:3 true", 1, "--gpus a100:2 or fewer");
    yard.says("qyard submit --gpus a10:1 true", 1, "Tesla T4");
    yard.says("qyard submit --gpus 1.5 true", 1, "whole number");
    assert!(yard.ok("qyard doctor").contains("2: Tesla T4 (GPU-c)") && yard.ok("qyard").contains("3 of 3 GPUs"));
}

#[test]
fn shares_are_packed_and_stay_booked_across_a_restart() {
    let yard = with_cards("--gpu-list 0,1");
    yard.ok(&format!("for share in 0.5 1 0.5 0.25; do qyard submit --gpus $share {GATED}; done"));
    assert_eq!([assigned(&yard, "1"), assigned(&yard, "2"), assigned(&yard, "3")], ["GPU-a", "GPU-b", "GPU-a"]);
    kill(yard.daemon_pid());
    serve(&yard, "--gpu-list 0,1");
    yard.ok("qyard run true");
    assert_eq!(yard.json("qyard why 4 --json")["blocker"], "gpus");
    yard.ok("qyard cancel 2");
    assert_eq!(assigned(&yard, "4"), "GPU-b");
}

#[test]
fn a_card_in_use_from_outside_is_passed_over_but_not_for_our_own_job() {
    let yard = with_cards("--gpu-list 0,1");
    yard.write("GPU-a", std::process::id().to_string());
    yard.ok("qyard submit --gpus 0.5 -c 'echo $$ > GPU-b; until [ -e gate ]; do sleep 0.01; done'");
    assert_eq!(assigned(&yard, "1"), "GPU-b");
    yard.pid_in("GPU-b");
    // A new daemon looks at the cards afresh.
    yard.ok("qyard daemon stop");
    serve(&yard, "--gpu-list 0,1");
    assert_eq!(yard.ok(&format!("qyard run --gpus 0.5 {SAY}")), "1");
    yard.ok(&format!("rm GPU-b; touch gate; qyard wait 1; qyard submit --gpus 2 {SAY}"));
    assert!(yard.ok("qyard why last").contains("outside the queue"));
    assert_eq!(yard.ok("rm GPU-a; qyard logs last -f"), "0,1");
}

#[test]
fn cards_can_be_declared_by_hand() {
    let yard = Yard::new();
    yard.serve("qyard serve --gpu-list none");
    yard.says("qyard submit --gpus 1 true", 1, "qyard config set host.gpus");
    yard.ok("qyard daemon stop");
    yard.serve("qyard serve --gpu-list 70:big,71:small");
    assert_eq!(yard.ok(&format!("qyard run --gpus small:1 {SAY}")), "71");
    assert_eq!(yard.show("last")["gpus"], json!(1.0));
}

#[test]
fn a_share_takes_another_card_than_the_one_that_is_waited_for() {
    let yard = with_cards("--gpu-list 0,2");
    yard.ok(&format!("qyard submit --gpus 0.5 {GATED}; qyard submit --gpus a100:1 true"));
    assert_eq!(yard.ok(&format!("qyard run --gpus 0.5 {SAY}")), "2");
}

#[test]
fn a_card_stays_booked_when_nvml_no_longer_answers() {
    let yard = with_cards("--gpu-list 0,1");
    yard.ok(&format!("qyard submit --gpus 1 {GATED}"));
    assert_eq!(assigned(&yard, "1"), "GPU-a");
    yard.ok("qyard daemon stop");
    assert_eq!(yard.ok(&format!("qyard run --gpus 1 {SAY}")), "1");
}
