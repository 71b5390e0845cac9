"""The `tsplat` command: it parses arguments, calls `tsplat_jobs.api`, and prints the result."""
