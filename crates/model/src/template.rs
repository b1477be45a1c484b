//! Text with placeholders such as `{id}` or `{task:4}`, which are filled in when a task starts.

use bstr::ByteSlice;

use crate::Bytes;

/// The placeholder for a `{` that starts none.
const BRACE: &str = "brace";
/// The most digits that a number is padded to.
const WIDEST: usize = 20;
/// Filling stops once a text has grown by more than any path can have, so that one too long stays too long.
const MOST_GROWTH: usize = 2 * crate::limits::PATH_BYTES;

/// `value` gives `None` for a name that it does not know, and that placeholder stays as it is.
pub fn fill(template: &[u8], mut value: impl FnMut(&str) -> Option<Bytes>) -> Bytes {
    let mut pieces = template.split_str("{");
    let mut filled = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let mut found = || {
            let (inside, rest) = piece.split_once_str("}")?;
            let inside = inside.to_str().ok()?;
            let (name, width) = inside.split_once(':').unwrap_or((inside, "0"));
            let width = width.parse().ok().filter(|width| *width <= WIDEST)?;
            Some((if name == BRACE { "{".into() } else { value(name)? }, width, rest))
        };
        match if filled.len() > template.len() + MOST_GROWTH { None } else { found() } {
            Some((text, width, rest)) => {
                let digits = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
                filled.extend(std::iter::repeat_n(
                    b'0',
                    if digits > 0 { usize::saturating_sub(width, digits) } else { 0 },
                ));
                filled.extend(text.iter().chain(rest));
            }
            None => filled.extend(b"{".iter().chain(piece)),
        }
    }
    Bytes(filled)
}

/// The template that gives exactly this text.
pub fn literal(text: impl AsRef<[u8]>) -> Vec<u8> {
    text.as_ref().replace("{", "{brace}")
}

/// Whether it has a placeholder that is not among `known`.
pub fn has_unknown(template: &[u8], known: &[&str]) -> bool {
    let rest = fill(&template.replace("{brace}", ""), |name| known.contains(&name).then(Bytes::default));
    rest.find_byte(b'{').is_some_and(|open| rest[open..].contains(&b'}'))
}

pub fn mentions(template: &[u8], names: &[&str]) -> bool {
    let mut is_found = false;
    fill(template, |name| {
        is_found |= names.contains(&name);
        None
    });
    is_found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_padded_and_values_are_not_filled_again() {
        let value =
            |name: &str| [("id", "12.far"), ("name", "{id}")].iter().find(|it| it.0 == name).map(|it| it.1.into());
        assert_eq!(fill(b"{id:4}-{name:9}-{other}-{{id}", value), "0012.far-{id}-{other}-{12.far".into());
    }

    proptest::proptest! {
        #[test]
        fn a_literal_comes_back_whole(text in "[{}idbrace:4]{0,12}") {
            assert_eq!(fill(&literal(&text), |_| Some("x".into())), text.as_str().into());
            assert!(!has_unknown(&literal(&text), &[]));
        }
    }
}
