"""The commit that a run was started from."""

import os
import subprocess

_SECONDS = 5


def current_commit() -> str:
    """Of the current folder's repository, with "-dirty" if a tracked file has changed."""
    commit = _git("rev-parse", "HEAD") or os.environ.get("GITHUB_SHA", "")
    changed = commit and _git("status", "--porcelain", "--untracked-files=no")
    return commit[:12] + ("-dirty" if changed else "")


def _git(*arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return done.stdout.decode(errors="replace").strip()
