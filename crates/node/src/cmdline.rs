//! Kernel arguments.

/// A sandbox has no kernel of its own, so its arguments come in this environment variable.
pub const SANDBOX_ENV: &str = "CORTEN_CMDLINE";

/// An address that is forwarded to this node from outside, for its certificates to name.
pub const EXTERNAL_ADDRESS: &str = "corten.external_address";

/// Marks the one boot that tries new arguments.
pub const TRIAL: &str = "corten.trial=arguments";
/// How long that boot has to bring up the API.
pub const TRIAL_TIMEOUT: std::time::Duration = std::time::Duration::from_mins(5);

pub fn is_on_trial() -> bool {
    read().is_ok_and(|arguments| arguments.split_whitespace().any(|word| word == TRIAL))
}

/// The arguments that this node was started with.
pub fn read() -> std::io::Result<String> {
    if crate::in_sandbox() {
        Ok(std::env::var(SANDBOX_ENV).unwrap_or_default())
    } else {
        std::fs::read_to_string("/proc/cmdline")
    }
}

/// Each value given for `key`, in order.
pub fn values<'a>(cmdline: &'a str, key: &'a str) -> impl Iterator<Item = &'a str> {
    cmdline.split_whitespace().filter_map(move |word| word.strip_prefix(key)?.strip_prefix('='))
}

#[cfg(test)]
mod tests {
    #[test]
    fn values_match_the_whole_key() {
        let found: Vec<_> = super::values("a=1 ab=2 a a=x=y\n", "a").collect();
        assert_eq!(found, ["1", "x=y"]);
    }
}
