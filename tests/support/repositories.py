"""Real git repositories for tests."""

import subprocess


def git(folder, *words):
    settings = ["-c", "user.name=kernrig", "-c", "user.email=", "-c", "protocol.file.allow=always"]
    return subprocess.check_output(["git", *settings, *words], cwd=folder, text=True, stderr=subprocess.STDOUT).strip()
