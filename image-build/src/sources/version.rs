//! Debian's package versions: `[epoch:]upstream[-revision]`.

use std::cmp::Ordering;

pub fn compare(left: &str, right: &str) -> Ordering {
    let pairs = parts(left).into_iter().zip(parts(right));
    pairs.fold(Ordering::Equal, |order, (left, right)| order.then_with(|| compare_part(left, right)))
}

/// The project's own version, without what Debian appends to a repackaged source.
pub fn upstream(version: &str) -> &str {
    let [_, upstream, _] = parts(version);
    upstream.split_once('+').map_or(upstream, |(plain, _)| plain)
}

fn parts(version: &str) -> [&str; 3] {
    let (epoch, rest) = version.split_once(':').unwrap_or(("", version));
    let (upstream, revision) = rest.rsplit_once('-').unwrap_or((rest, ""));
    [epoch, upstream, revision]
}

/// Compares alternating runs of text and digits.
fn compare_part(mut left: &str, mut right: &str) -> Ordering {
    while !left.is_empty() || !right.is_empty() {
        let order = take_text(&mut left).cmp(&take_text(&mut right));
        let order = order.then(take_number(&mut left).cmp(&take_number(&mut right)));
        if order.is_ne() {
            return order;
        }
    }
    Ordering::Equal
}

/// A tilde sorts before the end of the text, and letters before other characters.
fn take_text(rest: &mut &str) -> Vec<i32> {
    let weight = |byte: u8| match byte {
        b'~' => -1,
        _ if byte.is_ascii_alphabetic() => byte.into(),
        _ => i32::from(byte) + 256,
    };
    take_while(rest, |c| !c.is_ascii_digit()).bytes().map(weight).chain([0]).collect()
}

/// Length, then digits: numbers may be of any size.
fn take_number<'a>(rest: &mut &'a str) -> (usize, &'a str) {
    let digits = take_while(rest, |c| c.is_ascii_digit()).trim_start_matches('0');
    (digits.len(), digits)
}

fn take_while<'a>(rest: &mut &'a str, wanted: impl Fn(char) -> bool) -> &'a str {
    let (taken, tail) = rest.split_at(rest.find(|c| !wanted(c)).unwrap_or(rest.len()));
    *rest = tail;
    taken
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const VERSION: &str = "([01]:)?[01][019.~+ab]{0,4}(-[019.~+a]{1,3})?";

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn orders_as_dpkg_does(left in VERSION, right in VERSION) {
            let relation = match compare(&left, &right) {
                Ordering::Less => "lt",
                Ordering::Equal => "eq",
                Ordering::Greater => "gt",
            };
            let dpkg = Command::new("dpkg").args(["--compare-versions", &left, relation, &right]).status()?;
            prop_assert!(dpkg.success(), "{left} {relation} {right}");
        }
    }

    #[test]
    fn upstream_drops_what_debian_adds() {
        assert_eq!(upstream("2.1.9+ds1-5"), "2.1.9");
        assert_eq!(upstream("1:1.37.0-6+b9"), "1.37.0");
    }
}
