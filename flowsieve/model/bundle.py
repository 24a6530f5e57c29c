"""The bundle: a directory of inert data with a format version and checksums."""

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import polars as pl
from pydantic import Field, ValidationError, model_validator

from flowsieve.common import FlowsieveError, ImmutableModel, InputError
from flowsieve.flows.mapping import MIN_TRAINING_SHARE
from flowsieve.model import storage
from flowsieve.model.decision import DecisionThresholds
from flowsieve.model.plan import FeaturePlan
from flowsieve.model.storage import FORMAT_VERSION, MANIFEST_FILE, ONNX_FILE, REPORT_FILE

# The columns that SAMPLE_FILE and BORDERLINE_FILE add to the flow table.
SCORE = "@score"
"""The flow's out-of-fold attack score."""
COUNT = "@count"
"""The number of sampled training rows that the flow represents."""
FOLD = "@fold"
"""The fold in which the flow was held out."""

_ID_LENGTH = 12


class Manifest(ImmutableModel):
    """The content of manifest.json."""

    format_version: int = FORMAT_VERSION
    method: str
    classes: tuple[str, ...] = Field(min_length=2)
    """In the order of the model's probabilities."""
    benign: str
    plan: FeaturePlan
    decision: DecisionThresholds
    training: dict[str, Any] = Field(default_factory=dict)
    """Metadata such as the training time, row counts and library versions. Scoring reads none of it."""

    @model_validator(mode="after")
    def _check_benign_class(self) -> Self:
        if self.benign not in self.classes:
            raise ValueError(f"the benign class {self.benign!r} is not among the classes")
        return self


@dataclass(frozen=True)
class Bundle:
    """A bundle's files in memory, so that a later publication to its directory cannot mix two versions."""

    manifest: Manifest
    files: Mapping[str, bytes]
    """The content of every file but the manifest and the checksums, by name."""
    unreadable_files: tuple[Path, ...] = ()
    """Files with training rows that this user has no permission to read. They are absent from `files`."""

    @property
    def id(self) -> str:
        """A hash of everything that determines the verdicts. The training metadata does not affect it."""
        scoring_settings = self.manifest.model_dump_json(
            include={"classes", "benign", "plan", "decision"}, exclude={"plan": {"accepts_sampled"}}
        )
        return storage.compute_digest(self.files[ONNX_FILE] + scoring_settings.encode())[:_ID_LENGTH]

    def read_table(self, name: str) -> pl.DataFrame:
        """Return the bundle's Parquet file `name`, or raise InputError if it is absent or unreadable."""
        for path in self.unreadable_files:
            if path.name == name:
                raise InputError(
                    f"No permission to read {path}, which holds training rows; run this command as the file's owner "
                    "or in its group, or change the file's group with chgrp"
                )
        if name not in self.files:
            raise InputError(f"The bundle has no {name}; train it again")
        return pl.read_parquet(io.BytesIO(self.files[name]))

    @classmethod
    def read(cls, directory: str | os.PathLike[str]) -> Self:
        """Read and verify the bundle in `directory`, and migrate its manifest to the current format.

        Raises:
            InputError: The bundle is missing, damaged, unreadable or of a newer format.
        """
        directory = Path(directory)
        try:
            if not is_bundle(directory):
                raise InputError(
                    f"{directory} is not a model bundle (no {MANIFEST_FILE}); `flowsieve train --out DIR` makes one"
                )
            contents = storage.read_files(directory)
            files = {name: data for name, data in contents.items() if data is not None}
            unreadable_files = tuple(directory / name for name in contents if name not in files)
            manifest = Manifest.model_validate_json(files.pop(MANIFEST_FILE))
            return cls(_migrate_manifest(manifest, files), files, unreadable_files)
        except ValidationError as error:
            details = error.errors()[0]
            key = ".".join(map(str, details["loc"]))
            raise make_damaged_bundle_error(directory, f"{MANIFEST_FILE}: {key}: {details['msg']}") from error
        except PermissionError as error:
            raise InputError(f"No permission to read {error.filename}, which the bundle needs") from error
        except OSError as error:
            raise make_damaged_bundle_error(directory, f"{error.filename}: {error.strerror}") from error
        except ValueError as error:
            raise make_damaged_bundle_error(directory, str(error)) from error

    def publish(self, directory: str | os.PathLike[str]) -> None:
        """Write the bundle to `directory`. Readers see the old bundle or the new one; other files are untouched."""
        directory = storage.check_destination(directory)
        try:
            manifest_json = self.manifest.model_dump_json(indent=1).encode()
            storage.write_files(directory, {MANIFEST_FILE: manifest_json, **self.files})
        except OSError as error:
            raise FlowsieveError(f"Cannot write the bundle to {directory}: {error.strerror or error}") from error


def is_bundle(path: Path) -> bool:
    """Return whether `path` is a directory with a manifest."""
    return (path / MANIFEST_FILE).is_file()


def make_damaged_bundle_error(directory: Path, cause: str) -> InputError:
    """Return the error for the bundle in `directory`, with `cause` as its explanation."""
    return InputError(f"The bundle {directory} is damaged ({cause}); copy or train it again")


def _migrate_manifest(manifest: Manifest, files: Mapping[str, bytes]) -> Manifest:
    """Return `manifest` in the current format. Format 1 counts the sampled training records only in its report."""
    if manifest.format_version > 1:
        return manifest
    match = re.search(rb"(\d[\d,]*) records of sampled traffic", files.get(REPORT_FILE, b""))
    sampled_count = int(match[1].replace(b",", b"")) if match else 0
    accepts_sampled = sampled_count >= MIN_TRAINING_SHARE * manifest.training.get("rows", 1)
    plan = manifest.plan.model_copy(update={"accepts_sampled": accepts_sampled})
    return manifest.model_copy(update={"format_version": FORMAT_VERSION, "plan": plan})
