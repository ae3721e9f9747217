//! The config's registry settings, as containerd takes them.
//!
//! Mirrors and TLS go into `hosts.toml` files, which containerd reads at each pull. Credentials go into
//! its main file, where it looks them up by the host that asks for them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use corten_config::{ANY_REGISTRY, Registries, RegistryAuth, RegistryEndpoint};
use corten_pki::Certificate;
use serde_json::{Map, Value, json};

/// The folder that containerd reads for a registry that has none.
const DEFAULT_FOLDER: &str = "_default";
/// Stands for a registry that the config does not name.
const UNNAMED: &str = "unnamed.invalid";

/// Each registry that needs a folder, with the folder's name.
fn registry_folders(registries: &Registries) -> BTreeSet<(&str, &str)> {
    let hosts = registries.mirrors.keys().chain(registries.tls.keys()).chain(registries.auth.keys());
    let folders = hosts.flat_map(|host| [host.as_str(), host.trim_end_matches(":443")]);
    folders.map(|host| if host == ANY_REGISTRY { (UNNAMED, DEFAULT_FOLDER) } else { (host, host) }).collect()
}

/// The files of one registry's folder, by name.
fn host_files(endpoints: &[RegistryEndpoint]) -> anyhow::Result<BTreeMap<String, String>> {
    let (mut files, mut mirrors, mut server) = (BTreeMap::new(), String::new(), String::new());
    for (index, endpoint) in endpoints.iter().enumerate() {
        // Without a server, containerd falls back to whichever registry the image names.
        if endpoint.api.authority() == UNNAMED {
            continue;
        }
        let mut settings = json!({ "override_path": true, "capabilities": ["pull", "resolve"] });
        if let Some(tls) = endpoint.tls {
            settings["skip_verify"] = json!(tls.insecure_skip_verify);
            let ca = (!tls.cas.is_empty()).then(|| ("ca", tls.cas.iter().map(Certificate::pem).collect()));
            let client = tls.client_identity.as_ref().map(|it| ("client", it.certificate.pem() + &it.key.pem()));
            for (key, pem) in ca.into_iter().chain(client) {
                settings[key] = json!(format!("{key}-{index}.pem"));
                files.insert(format!("{key}-{index}.pem"), pem);
            }
        }
        // containerd tries the hosts in the file's order, and then the server.
        if index + 1 < endpoints.len() {
            mirrors += &toml::to_string(&json!({ "host": { endpoint.api.as_str(): settings } }))?;
        } else {
            settings["server"] = json!(endpoint.api.as_str());
            server = toml::to_string(&settings)?;
        }
    }
    files.insert("hosts.toml".to_owned(), server + &mirrors);
    Ok(files)
}

/// Makes `root` hold the folders for these settings and nothing else.
pub fn write_hosts(root: &Path, registries: &Registries) -> anyhow::Result<()> {
    fs::create_dir_all(root)?;
    let mut wanted = BTreeSet::new();
    for (registry, name) in registry_folders(registries) {
        let folder = root.join(name);
        fs::create_dir_all(&folder)?;
        // In order of name, so `hosts.toml` comes after the files that it refers to.
        for (name, content) in host_files(&registries.endpoints(registry))? {
            corten_node::fs::ensure(&folder.join(&name), content.as_bytes(), 0o400, None)?;
            wanted.insert(folder.join(name));
        }
        wanted.insert(folder);
    }
    for folder in fs::read_dir(root)? {
        let folder = folder?.path();
        for file in fs::read_dir(&folder)? {
            Some(file?.path()).filter(|file| !wanted.contains(file)).map_or(Ok(()), fs::remove_file)?;
        }
        if !wanted.contains(&folder) {
            fs::remove_dir(folder)?;
        }
    }
    Ok(())
}

/// The CRI's `registry.configs`.
pub fn credentials(registries: &Registries) -> Map<String, Value> {
    let own = registries.auth.keys().filter_map(|host| registries.endpoint_of(host));
    let mirrored = registry_folders(registries).into_iter().flat_map(|(registry, _)| registries.endpoints(registry));
    let entry = |endpoint: RegistryEndpoint| {
        let auth = match endpoint.auth? {
            RegistryAuth::Password { username, password } => {
                json!({ "username": username, "password": password.expose() })
            }
            RegistryAuth::IdentityToken(token) => json!({ "identitytoken": token.expose() }),
        };
        Some((endpoint.api.authority().to_owned(), json!({ "auth": auth })))
    };
    own.chain(mirrored).filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use corten_config::Mirror;
    use corten_pki::Secret;

    use super::*;

    fn mirrored(registry: &str, skip_fallback: bool) -> Registries {
        let endpoints = ["https://z.test/v2/", "http://a.test:5000/cache/"].map(|url| url.parse().unwrap()).into();
        Registries {
            mirrors: [(registry.to_owned(), Mirror { endpoints, skip_fallback })].into(),
            ..Default::default()
        }
    }

    #[test]
    fn mirrors_keep_their_order_and_the_last_resort_is_the_server() {
        let root = tempfile::tempdir().unwrap();
        let written = |registry, skip_fallback, folder| {
            write_hosts(root.path(), &mirrored(registry, skip_fallback)).unwrap();
            assert_eq!(fs::read_dir(root.path()).unwrap().count(), 1);
            let text = fs::read_to_string(root.path().join(folder).join("hosts.toml")).unwrap();
            let server = text.parse::<toml::Table>().unwrap().get("server").map(|url| url.as_str().unwrap().to_owned());
            (text.lines().filter(|line| line.starts_with("[host")).collect::<String>(), server)
        };
        let (first, second) = (r#"[host."https://z.test/v2/"]"#, r#"[host."http://a.test:5000/cache/"]"#);
        let both = format!("{first}{second}");
        assert_eq!(
            written("docker.io", false, "docker.io"),
            (both.clone(), Some("https://registry-1.docker.io/v2/".into()))
        );
        assert_eq!(written("*", false, "_default"), (both, None));
        assert_eq!(written("*", true, "_default"), (first.to_owned(), Some("http://a.test:5000/cache/".into())));
    }

    #[test]
    fn a_registry_keeps_its_password_from_its_mirrors() {
        let mut registries = mirrored("docker.io", true);
        let auth = RegistryAuth::Password { username: "me".to_owned(), password: Secret::new("secret") };
        registries.auth.insert("docker.io".to_owned(), auth);
        assert_eq!(credentials(&registries).keys().collect::<Vec<_>>(), ["registry-1.docker.io"]);
    }
}
