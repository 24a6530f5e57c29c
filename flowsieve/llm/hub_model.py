"""Naming a model on Hugging Face. This module needs no extra."""

from typing import NamedTuple

from flowsieve.common import InputError


class HubModel(NamedTuple):
    """A GGUF file on Hugging Face.

    Attributes:
        repository: `OWNER/REPO`.
        filename: The path within the repository.
        license: Shown before the download, if known.
        is_recommended: Whether flowsieve chose the model. It then requires a SHA-256, and never replaces a cached
            file with a newer version, which would invalidate the user's calibration.
    """

    repository: str
    filename: str
    license: str = ""
    is_recommended: bool = False

    @property
    def spec(self) -> str:
        return f"hf:{self.repository}/{self.filename}"


RECOMMENDED_MODEL = HubModel("Qwen/Qwen3-1.7B-GGUF", "Qwen3-1.7B-Q8_0.gguf", "Apache-2.0", is_recommended=True)
"""docs/llm-setup.md gives the reasons for this choice. docker-compose.yml names the same file."""


def parse_hub_spec(spec: str) -> HubModel | None:
    """Return the model that `auto` or `hf:OWNER/REPO/FILE` names, or None for any other `spec`."""
    if spec == "auto":
        return RECOMMENDED_MODEL
    if not spec.startswith("hf:"):
        return None
    parts = spec.removeprefix("hf:").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{spec} should be hf:OWNER/REPO/FILE, where FILE is a .gguf file of that repository")
    owner, repository, filename = parts
    return HubModel(f"{owner}/{repository}", filename)
