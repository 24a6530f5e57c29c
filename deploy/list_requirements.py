"""Print the libraries that flowsieve needs, as a pip requirements file: list_requirements.py PYPROJECT [EXTRA,...]."""

import sys
import tomllib
from pathlib import Path


def main(pyproject_path: str, extra_names: str = "") -> None:
    project = tomllib.loads(Path(pyproject_path).read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = set(project["dependencies"])
    for name in extra_names.replace(",", " ").split():
        if name not in extras:
            sys.exit(f"flowsieve has no extra named {name!r}; the extras are {', '.join(extras)}")
        requirements.update(extras[name])
    print(*sorted(requirements), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
