use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(30);

/// The pause after this many failures in a row. `jitter` is between 0 and 1 and takes off up to a quarter.
pub fn backoff(failures: u32, jitter: f64) -> Duration {
    let doubled = FIRST.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
    doubled.min(LONGEST).mul_f64(1.0 - jitter / 4.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn doubles_up_to_a_cap() {
        assert_eq!(backoff(1, 0.0), FIRST);
        assert_eq!(backoff(3, 0.0), FIRST * 4);
        assert_eq!(backoff(u32::MAX, 0.0), LONGEST);
        assert_eq!(backoff(u32::MAX, 1.0), LONGEST * 3 / 4);
    }
}
