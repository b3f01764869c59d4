"""Reading problems in the formats of SOL-ExecBench and FlashInfer Trace. runner/draft writes them as a config."""
