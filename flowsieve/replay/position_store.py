"""Storage of `replay --follow` positions across restarts."""

import hashlib
import os
from pathlib import Path

import msgspec

from flowsieve.common import InputError, write_atomically
from flowsieve.flows.sources.follow import (
    FollowTarget,
    create_position,
    decode_position,
    encode_position,
    resolve_target_path,
)
from flowsieve.kafka import Broker

_MAX_NAME_PREFIX_LENGTH = 100
_DIGEST_LENGTH = 16


class PositionStore:
    """The position file of one followed argument and one destination.

    The file's name includes the brokers and the topic prefix, so another destination receives the log from its start.

    Args:
        argument: A file name, glob pattern or directory, as given to `replay --follow`.
        broker: The destination of the flows.
        state_directory: The directory of the position files. It is created if it is missing.

    Attributes:
        target: The resolved path and its stored position. `LogFollower` advances the position in place.

    Raises:
        InputError: The position file cannot be decoded.
    """

    def __init__(self, argument: str | os.PathLike[str], broker: Broker, state_directory: Path) -> None:
        target_path = resolve_target_path(argument)
        state_directory.mkdir(parents=True, exist_ok=True)
        self._path = state_directory / _get_file_name(target_path, broker)
        # Version 1 named the file after the argument as given.
        version_1_path = state_directory / _get_file_name(Path(argument).absolute(), broker)
        stored_path = next((path for path in (self._path, version_1_path) if path.exists()), None)
        self._saved_content = stored_path.read_bytes() if stored_path else b""
        try:
            position = decode_position(self._saved_content, target_path) if stored_path else create_position()
        except msgspec.DecodeError as error:
            raise InputError(
                f"The position file {stored_path} is damaged ({error}); delete it to resend {argument} from its start"
            ) from None
        self.target = FollowTarget(target_path, position)

    def save_position(self) -> None:
        """Write the position of `target` atomically, if it has changed since the last write."""
        content = encode_position(self.target.position)
        if content != self._saved_content:
            write_atomically(self._path, content)
            self._saved_content = content


def _get_file_name(target_path: Path, broker: Broker) -> str:
    digest = hashlib.sha256(repr((str(target_path), broker.bootstrap, broker.prefix)).encode()).hexdigest()
    return f"{target_path.name[:_MAX_NAME_PREFIX_LENGTH]}-{digest[:_DIGEST_LENGTH]}.json"
