//! Adding a cluster to a kubeconfig while keeping every other entry, whatever keys it has.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::files::free_name;

pub struct Merged {
    pub text: String,
    /// The name under which the new context was stored. It is the current one.
    pub context: String,
}

#[derive(Default, Serialize, Deserialize)]
struct Kubeconfig {
    #[serde(flatten)]
    rest: Map<String, Value>,
    // kubectl writes an empty list as null.
    clusters: Option<Vec<Entry>>,
    users: Option<Vec<Entry>>,
    contexts: Option<Vec<Entry>>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: String,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

impl Entry {
    fn field(&self, section: &str, key: &str) -> Option<&Value> {
        self.rest.get(section)?.get(key)
    }
}

/// An entry of the same name is renewed if it is this cluster's. Another's is replaced only with `force`;
/// otherwise the new entry gets a numbered name.
pub fn merge(existing: &str, fetched: &str, force: bool) -> Result<Merged> {
    let mut config = parse(existing)?;
    let fetched = parse(fetched).context("reading the node's kubeconfig")?;
    let first =
        |entries: Option<Vec<Entry>>| entries.into_iter().flatten().next().context("the node's kubeconfig is empty");
    let (cluster, user, mut context) = (first(fetched.clusters)?, first(fetched.users)?, first(fetched.contexts)?);
    let (clusters, users) = (config.clusters.get_or_insert_default(), config.users.get_or_insert_default());
    let contexts = config.contexts.get_or_insert_default();

    let identity =
        |entry: &Entry| ["certificate-authority-data", "server"].map(|key| entry.field("cluster", key).cloned());
    let ours = identity(&cluster);
    let cluster = place(clusters, cluster, "cluster", force, |old| identity(old) == ours);

    let is_on_cluster = |context: &Entry| context.field("context", "cluster").is_some_and(|name| *name == *cluster);
    let user = place(users, user, "user", force, |old| {
        let uses_old = |context: &&Entry| context.field("context", "user").is_some_and(|name| *name == *old.name);
        let mut uses = contexts.iter().filter(uses_old).peekable();
        old.field("user", "client-certificate-data").is_some() && uses.peek().is_some() && uses.all(is_on_cluster)
    });

    let settings = context.rest.get_mut("context").and_then(Value::as_object_mut).context("the context is empty")?;
    settings.extend([("cluster".to_owned(), cluster.as_str().into()), ("user".to_owned(), user.as_str().into())]);
    let is_ours = |old: &Entry| is_on_cluster(old) && old.field("context", "user").is_some_and(|name| *name == *user);
    // The namespace is the user's choice, not the node's.
    if let Some(namespace) = contexts.iter().find(|old| is_ours(old)).and_then(|old| old.field("context", "namespace"))
    {
        settings.insert("namespace".into(), namespace.clone());
    }
    let context = place(contexts, context, "context", force, is_ours);

    config.rest.entry("apiVersion").or_insert("v1".into());
    config.rest.entry("kind").or_insert("Config".into());
    config.rest.insert("current-context".into(), context.as_str().into());
    Ok(Merged { text: serde_saphyr::to_string(&serde_json::to_value(config)?)?, context })
}

/// Stores `new` and returns its name. Renewing an entry keeps the keys that the user added to its `section`.
fn place(
    entries: &mut Vec<Entry>,
    mut new: Entry,
    section: &str,
    force: bool,
    is_ours: impl Fn(&Entry) -> bool,
) -> String {
    let name = free_name(&new.name, |name| force || entries.iter().filter(|old| old.name == name).all(&is_ours));
    new.name.clone_from(&name);
    match entries.iter_mut().find(|old| old.name == name) {
        Some(old) if is_ours(old) => {
            if let (Some(Value::Object(old)), Some(Value::Object(new))) =
                (old.rest.get_mut(section), new.rest.remove(section))
            {
                old.extend(new);
            }
        }
        Some(old) => *old = new,
        None => entries.push(new),
    }
    name
}

fn parse(text: &str) -> Result<Kubeconfig> {
    // A snippet could quote a key.
    let options = serde_saphyr::options! { with_snippet: false };
    let mut documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)?;
    ensure!(documents.len() <= 1, "it holds several YAML documents");
    let Some(document) = documents.pop() else { return Ok(Kubeconfig::default()) };
    ensure!(document.get("kind").is_none_or(|kind| kind == "Config"), "it is not a kubeconfig");
    serde_json::from_value(document).ok().context("it is not a kubeconfig")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn kubeconfig(ca: &str, certificate: &str) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{ "name": "demo", "cluster": { "server": "https://a:6443", "certificate-authority-data": ca } }],
            "users": [{ "name": "admin@demo", "user": { "client-certificate-data": certificate } }],
            "contexts": [{ "name": "admin@demo", "context": { "cluster": "demo", "user": "admin@demo", "namespace": "default" } }],
            "current-context": "admin@demo",
        })
    }

    fn merged(existing: &str, fetched: &Value, force: bool) -> Value {
        serde_saphyr::from_str(&merge(existing, &fetched.to_string(), force).unwrap().text).unwrap()
    }

    #[test]
    fn the_same_cluster_is_renewed_in_place_with_the_users_settings() {
        let customise = |mut config: Value| {
            config["contexts"][0]["context"]["namespace"] = "work".into();
            config["clusters"][0]["cluster"]["proxy-url"] = "socks5://b".into();
            config["extensions"] =
                json!([{ "name": "x", "extension": { "on": "yes", "id": "0123", "n": "1e3", "z": "null" } }]);
            config
        };
        let existing = customise(kubeconfig("ca", "old")).to_string();
        assert_eq!(merged(&existing, &kubeconfig("ca", "new"), false), customise(kubeconfig("ca", "new")));
    }

    #[test]
    fn another_cluster_of_the_same_name_is_kept_unless_forced() {
        let (theirs, ours) = (kubeconfig("theirs", "old"), kubeconfig("ours", "new"));
        let both = merged(&theirs.to_string(), &ours, false);
        for list in ["clusters", "users", "contexts"] {
            assert_eq!(both[list][0], theirs[list][0]);
        }
        assert_eq!(both["current-context"], "admin@demo-1");
        assert_eq!(
            both["contexts"][1]["context"],
            json!({ "cluster": "demo-1", "user": "admin@demo-1", "namespace": "default" })
        );
        assert_eq!(merged(&both.to_string(), &ours, false), both);
        assert_eq!(merged(&theirs.to_string(), &ours, true), ours);
    }

    #[test]
    fn blank_files_are_filled_and_other_files_are_refused() {
        let ours = kubeconfig("ca", "new");
        for blank in ["", "# later\n", "\u{feff}---\r\nclusters: null\r\nusers: []\r\n---\r\n"] {
            assert_eq!(merged(blank, &ours, false), ours, "{blank:?}");
        }
        for other in ["kind: Pod", "- 1", "clusters: SECRET", "a: 1\n---\nb: 2", "token: [SECRET"] {
            let error = merge(other, &ours.to_string(), true).err().unwrap();
            assert!(!format!("{error:#}").contains("SECRET"));
        }
    }
}
