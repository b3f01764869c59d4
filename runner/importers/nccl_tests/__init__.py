"""The importer for the text and the JSON that nccl-tests prints."""
