//! The generated reference page.

#[test]
fn the_committed_page_is_current() {
    assert!(
        include_str!("../../../../docs/config-reference.md") == corten_config::schema::reference(),
        "run `cargo run --release --bin osctl -- gen schema --format markdown > docs/config-reference.md`"
    );
}
