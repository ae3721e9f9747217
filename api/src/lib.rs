//! The node API: wire types and the role each method needs.
