/// The one place where machined writes YAML.
pub fn to_string(value: &serde_json::Value) -> anyhow::Result<String> {
    Ok(serde_saphyr::to_string(value)?)
}
