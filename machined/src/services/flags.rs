use std::collections::BTreeMap;

use corten_config::Args;

/// Lists that a config adds to. Replacing them would drop what keeps nodes from acting as each other.
const ADDITIVE: [&str; 2] = ["authorization-mode", "enable-admission-plugins"];

/// A service's `--name=value` arguments.
#[derive(Default)]
pub struct Flags(BTreeMap<String, String>);

impl Flags {
    pub fn set(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.0.insert(name.to_owned(), value.to_string());
        self
    }

    pub fn set_list(&mut self, name: &str, values: impl IntoIterator<Item = impl ToString>) -> &mut Self {
        self.set(name, values.into_iter().map(|value| value.to_string()).collect::<Vec<_>>().join(","))
    }

    /// The arguments, with the config's laid over ours.
    pub fn with_extra(mut self, extra: &Args) -> Vec<String> {
        for (name, value) in extra {
            match self.0.get_mut(name).filter(|_| ADDITIVE.contains(&name.as_str())) {
                Some(list) => {
                    for item in value.split(',') {
                        if !item.is_empty() && !list.split(',').any(|present| present == item) {
                            *list += &format!(",{item}");
                        }
                    }
                }
                None => _ = self.set(name, value),
            }
        }
        self.0.into_iter().map(|(name, value)| format!("--{name}={value}")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extra_arguments_replace_ours_but_add_to_the_guarding_lists() {
        let mut flags = Flags::default();
        flags.set("v", 0).set_list("authorization-mode", ["Node", "RBAC"]);
        let extra = [("v", "4 --x"), ("authorization-mode", "RBAC,Webhook")].map(|(k, v)| (k.to_owned(), v.to_owned()));
        assert_eq!(flags.with_extra(&extra.into()), ["--authorization-mode=Node,RBAC,Webhook", "--v=4 --x"]);
    }
}
