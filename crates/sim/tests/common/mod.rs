/// `QYARD_SIM_SEEDS=FIRST-LAST` runs other seeds, or replays one.
pub(crate) fn seeds(usual: u64) -> std::ops::RangeInclusive<u64> {
    let Ok(text) = std::env::var("QYARD_SIM_SEEDS") else { return 1..=usual };
    let (first, last) = text.split_once('-').unwrap_or((&text, &text));
    first.parse().unwrap()..=last.parse().unwrap()
}
