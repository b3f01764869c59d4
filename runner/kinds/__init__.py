"""The built-in kinds of benchmark. Nothing else imports them: they are found by name, as an outside one is."""
