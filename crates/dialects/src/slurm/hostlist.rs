//! Lists of hosts such as `n[01-03,7],x`.

use qyard_model::limits;

use crate::values::{number, split_list};

/// `None` if it is malformed, or names more hosts than there can be.
pub(super) fn expand(text: &str) -> Option<Vec<String>> {
    let mut hosts = Vec::new();
    for item in split_list(text).flat_map(str::split_whitespace) {
        let (mut names, mut rest) = (vec![String::new()], item);
        while let Some((prefix, after)) = rest.split_once('[') {
            let (ranges, after) = after.split_once(']')?;
            let mut longer = Vec::new();
            for (name, range) in names.iter().flat_map(|name| ranges.split(',').map(move |range| (name, range))) {
                let (low, high) = range.split_once('-').unwrap_or((range, range));
                let numbers = Some(number::<u32>(low)?..=number(high)?).filter(|numbers| !numbers.is_empty())?;
                longer.extend(
                    numbers
                        .take(limits::HOSTS + 1)
                        .map(|number| format!("{name}{prefix}{number:0width$}", width = low.len().min(20))),
                );
                (longer.len() <= limits::HOSTS && name.len() <= limits::NAME_BYTES).then_some(())?;
            }
            (names, rest) = (longer, after);
        }
        hosts.extend(names.into_iter().map(|name| name + rest));
        (hosts.len() <= limits::HOSTS).then_some(())?;
    }
    Some(hosts)
}

/// Neighbours that differ only in a last number are put together.
pub(super) fn compress<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let split = |name: &'a str| name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let names: Vec<_> = names.into_iter().map(split).collect();
    let follows = |a: &(&str, &str), b: &(&str, &str)| {
        number::<u32>(a.1).is_some_and(|own| format!("{:01$}", u64::from(own) + 1, a.1.len().min(20)) == b.1)
    };
    let range = |run: &[(&str, &str)]| {
        if let [first, .., last] = run { format!("{}-{}", first.1, last.1) } else { run[0].1.into() }
    };
    let group = |group: &[(&str, &str)]| match group {
        [(prefix, digits)] => format!("{prefix}{digits}"),
        _ => format!("{}[{}]", group[0].0, group.chunk_by(follows).map(range).collect::<Vec<_>>().join(",")),
    };
    names.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty()).map(group).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_expands_and_compresses_again() {
        let hosts = expand("n[08-10,7],x,a9,a10").unwrap();
        assert_eq!(hosts, ["n08", "n09", "n10", "n7", "x", "a9", "a10"]);
        assert_eq!(compress(hosts.iter().map(String::as_str)), "n[08-10,7],x,a[9-10]");
        assert_eq!(expand("r[1-2]n[1-2]").unwrap(), ["r1n1", "r1n2", "r2n1", "r2n2"]);
        ["n[3-1]", "n[1", "n[a]", "n[1-999][1-999]"]
            .into_iter()
            .for_each(|text| assert_eq!(expand(text), None, "{text}"));
    }
}
