"""What runs in a worker process, which is one rank of a case. Nothing else imports torch or CuPy."""
