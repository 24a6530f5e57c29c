"""The options that `dashboards write` and `dashboards push` share."""

from typing import Annotated

from typer import Option

ConsoleUrl = Annotated[
    str | None,
    Option(
        metavar="URL",
        envvar="FLOWSIEVE_CONSOLE_URL",
        help="The console's address in the viewer's browser, for links. [default: http://127.0.0.1:8080]",
    ),
]
