"""Finding what the caller of `runner.bench` has set, by holding its process against a fresh one."""
