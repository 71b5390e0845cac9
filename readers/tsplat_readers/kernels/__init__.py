"""The LSTM's recurrence on CPUs and GPUs."""
