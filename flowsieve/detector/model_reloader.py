"""Hot reload of a bundle directory, so that a newly published model takes over without a restart."""

import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from flowsieve.common import InputError, Reloader
from flowsieve.detector.drift import TrainingProfile
from flowsieve.features import select_activity, select_context
from flowsieve.flows import DEFAULT_READ_OPTIONS, ReadOptions
from flowsieve.flows.sources import MessageReader
from flowsieve.model import Engine, Model, get_signature, load, make_damaged_bundle_error

log = logging.getLogger(__name__)

ReloadResult = Literal["swapped", "refused"]
"""The values of the `result` label of the metric `model_reloads`."""

_MODEL_DEPENDENT_CAUSES = ("missing_field", "sampled")


@dataclass(frozen=True)
class LoadedModel:
    """A model with everything that the detector derives from it.

    Attributes:
        reader: Reads the columns of the model and of the source's context.
        activity_reader: Also reads the columns of behavior detection.
    """

    model: Model
    reader: MessageReader
    activity_reader: MessageReader
    profile: TrainingProfile


@dataclass(frozen=True)
class ModelLoader:
    """The options with which the detector loads every bundle.

    Attributes:
        false_alarms: The false-alarm budget, or None for the bundle's default.
        engine: The inference engine.
        read_options: How the model's reader interprets messages.
    """

    false_alarms: float | None = None
    engine: Engine = "kernel"
    read_options: ReadOptions = DEFAULT_READ_OPTIONS

    def load_bundle(self, directory: Path) -> LoadedModel:
        """Load the bundle in `directory`, or raise InputError."""
        model = load(directory, self.false_alarms, self.engine)
        try:
            profile = TrainingProfile(model)
        except ValueError as error:
            raise make_damaged_bundle_error(directory, str(error)) from error
        selection = model.plan.column_selection
        reader = MessageReader(select_context(selection), self.read_options)
        return LoadedModel(
            model, reader, MessageReader(select_activity(selection, with_names=False), self.read_options), profile
        )


class ModelReloader:
    """The current model of a bundle directory.

    A change to any file of the bundle starts a load, which also retries a bundle that was partly copied. Loads run in
    a separate thread, so that scoring continues.

    Args:
        directory: The bundle.
        loader: Loads the bundle, now and after each change.
        poll_interval: Minimum seconds between checks for a change.
    """

    def __init__(self, directory: Path, loader: ModelLoader, poll_interval: float) -> None:
        self._directory = directory
        self._reloader = Reloader(
            partial(loader.load_bundle, directory),
            partial(get_signature, directory),
            poll_interval,
            in_background=True,
        )

    @property
    def current(self) -> LoadedModel:
        return self._reloader.current

    @property
    def is_loading(self) -> bool:
        return self._reloader.is_loading

    def poll_for_update(self, recent_lines: bytes) -> ReloadResult | None:
        """Return the result of a reload that finished during this call, or None.

        A bundle with the model that is already in use leaves `current` unchanged. It is reported only if it replaces
        a refused bundle, so that the caller can clear the failure.

        Args:
            recent_lines: The latest batch of flows. A new model must be able to score those that the current one can.
        """
        previous = self.current
        had_failed = self._reloader.error is not None
        if not self._reloader.poll_for_update(partial(self._select_model, recent_lines)):
            return None
        if error := self._reloader.error:
            log.error("Keeping model %s, since the new one in %s failed: %s", previous.model.id, self._directory, error)
            return "refused"
        if self.current is previous and not had_failed:
            return None
        log.info("Now using model %s from %s", self.current.model.id, self._directory)
        return "swapped"

    def _select_model(self, recent_lines: bytes, candidate: LoadedModel) -> LoadedModel:
        """Return `candidate`, or `current` if the two are equivalent. Raise InputError to refuse `candidate`."""
        self._check_compatibility(candidate, recent_lines)
        current_model = self.current.model
        is_equivalent = (
            candidate.model.id == current_model.id
            and candidate.model.plan.accepts_sampled == current_model.plan.accepts_sampled
        )
        return self.current if is_equivalent else candidate

    def _check_compatibility(self, candidate: LoadedModel, recent_lines: bytes) -> None:
        rejected_records = {rejection.record for rejection in self.current.reader.read_lines(recent_lines).rejections}
        for rejection in candidate.reader.read_lines(recent_lines).rejections:
            if rejection.cause in _MODEL_DEPENDENT_CAUSES and rejection.record not in rejected_records:
                raise InputError(f"model {candidate.model.id} cannot score the incoming flows ({rejection.detail})")
