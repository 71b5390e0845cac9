"""Items, splits and datasets, and the files that they come from."""
