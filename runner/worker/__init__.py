"""What runs in a rank. Nothing else imports torch or CuPy."""
