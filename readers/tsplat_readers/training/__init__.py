"""The parts of the trainer."""
