"""Cached states, stored as immutable Zarr shards. `docs/format.md` specifies them."""
