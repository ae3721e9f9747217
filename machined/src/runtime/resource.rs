use serde::Serialize;

/// How clients find and print one type of resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Definition {
    pub namespace: &'static str,
    /// The plural with its group: Talos's name where it has the type, else one in `corten.dev`.
    pub type_name: &'static str,
    pub singular: &'static str,
    /// Short names. Clients also accept the singular and the plural.
    pub aliases: &'static [&'static str],
    /// A heading and a JSONPath into the spec, such as `("Ready", "{.ready}")`.
    pub columns: &'static [(&'static str, &'static str)],
    /// Only `os:admin` may read it.
    pub sensitive: bool,
}

impl Definition {
    pub const fn new(namespace: &'static str, type_name: &'static str, singular: &'static str) -> Self {
        Self { namespace, type_name, singular, aliases: &[], columns: &[], sensitive: false }
    }

    pub const fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn columns(self, columns: &'static [(&'static str, &'static str)]) -> Self {
        Self { columns, ..self }
    }

    pub const fn sensitive(self) -> Self {
        Self { sensitive: true, ..self }
    }
}

/// A value that controllers exchange and that `osctl get` shows. Serialise fields in camelCase.
pub trait Resource: Serialize + PartialEq + Send + Sync + 'static {
    const DEFINITION: Definition;
}
