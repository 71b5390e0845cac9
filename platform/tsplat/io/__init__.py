"""Storage, heartbeats, hashing, provenance, hub access and threads."""
