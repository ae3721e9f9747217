//! The disk layout: GPT, boot slots and dm-verity.
