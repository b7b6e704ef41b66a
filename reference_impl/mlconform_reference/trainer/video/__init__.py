"""YouTube-8M: frame-level records, the Deep Bag of Frames model, and its loss."""
