"""Writing the problems of SOL-ExecBench and FlashInfer Trace as a config, with the files that it names."""
