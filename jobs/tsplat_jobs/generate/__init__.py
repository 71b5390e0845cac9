"""The `generate` job: samples a model's answers, grades them, and stores them as a dataset."""
