"""Optuna storage for `--storage`, which lets processes resume and share a search."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages import BaseStorage, InMemoryStorage, JournalStorage, RDBStorage
from optuna.storages.journal import JournalFileBackend
from sqlalchemy.exc import SQLAlchemyError

from flowsieve.common import InputError
from flowsieve.trainer.automl.search import TRIALS_PER_BATCH

_JOURNAL_PREFIX = b'{"op_code":'


@contextmanager
def open_study(location: str | None, study_name: str) -> Iterator[optuna.Study]:
    """Yield the study `study_name`, creating it if necessary. A database error in the block becomes an InputError.

    Args:
        location: The path of a journal file, an SQLAlchemy URL, or None for a study in memory.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield optuna.create_study(
            storage=_open_storage(location),
            study_name=study_name,
            pruner=optuna.pruners.MedianPruner(n_startup_trials=TRIALS_PER_BATCH),
            direction="maximize",
            load_if_exists=True,
        )
    except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
        # The original message would include the URL and any password in it.
        raise InputError(f"The --storage database cannot be used ({type(error).__name__}); check its URL") from error


def _open_storage(location: str | None) -> BaseStorage:
    if location is None:
        return InMemoryStorage()
    if "://" in location:
        try:
            return RDBStorage(location)
        except (ImportError, ValueError) as error:
            raise InputError("The --storage URL is malformed, or its database driver is not installed") from error
    path = Path(location)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:  # Optuna would append to any file without checking its format
            file.seek(0)
            if not _JOURNAL_PREFIX.startswith(file.read(len(_JOURNAL_PREFIX))):
                raise InputError(f"{path} is not a search journal; give --storage a new file")
        return JournalStorage(JournalFileBackend(location))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot use the --storage file {path}: {error}") from error
