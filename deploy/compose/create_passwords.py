"""Generate those of the Compose stack's passwords that are missing: create_passwords.py POSTGRES STORE GRAFANA CONSOLE.

Each argument is a volume, which only the services that need that password mount.
"""

import os
import secrets
import sys
from pathlib import Path

OWNER_ONLY = 0o600
ANY_USER = 0o644
"""For a file that another image reads, as its own user."""


def write_file(path: Path, content: str, mode: int) -> None:
    """Replace `path` atomically, so that an interrupted start leaves no partial password."""
    temporary_path = path.with_suffix(".new")
    with temporary_path.open("w") as file:
        os.fchmod(file.fileno(), mode)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)


def ensure_password(directory: Path, mode: int, role: str | None = None) -> None:
    """Create `password` in `directory` if it is missing. For a database `role`, also write libpq's file `pgpass`."""
    path = directory / "password"
    if not path.exists():
        write_file(path, secrets.token_hex(16), mode)
    if role:
        write_file(directory / "pgpass", f"*:*:*:{role}:{path.read_text()}\n", OWNER_ONLY)


def main(postgres_directory: str, store_directory: str, grafana_directory: str, console_directory: str) -> None:
    ensure_password(Path(postgres_directory), ANY_USER, role="postgres")
    ensure_password(Path(store_directory), OWNER_ONLY, role="flowsieve")
    ensure_password(Path(grafana_directory), ANY_USER)
    ensure_password(Path(console_directory), OWNER_ONLY)
    print("The console is at http://127.0.0.1:8080. For its password, run:")
    print(f"  docker compose exec console cat {console_directory}/password")


if __name__ == "__main__":
    main(*sys.argv[1:])
