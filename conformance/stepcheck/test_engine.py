"""What `pytest conformance` and `pytest --pyargs stepcheck` collect."""

from stepcheck.suite import *  # noqa: F403
