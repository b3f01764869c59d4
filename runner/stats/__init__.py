"""Statistics: of samples, of paired rounds, of stored runs, and of a history."""
