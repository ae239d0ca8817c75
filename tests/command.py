"""The `stepcheck` command, in this process."""

from click.testing import CliRunner

from stepcheck.cli.main import main


def stepcheck(*arguments):
    """A traceback is never a result."""
    runner = CliRunner(env={"COLUMNS": "200"})
    return runner.invoke(main, list(map(str, arguments)), catch_exceptions=False)
