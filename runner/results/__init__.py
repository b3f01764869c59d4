"""What a measurement gives, and the run folder that keeps it."""
