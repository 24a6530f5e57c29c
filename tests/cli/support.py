"""Running commands in this process with captured streams, which `call_cli` does not have."""

from typer.testing import CliRunner

from flowsieve.cli import create_app

_APP = create_app()


def invoke_command(*arguments, env=None):
    """Run the command line and return its result. The error of a command that fails propagates."""
    result = CliRunner().invoke(_APP, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result
