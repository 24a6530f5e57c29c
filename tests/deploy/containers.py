"""Building the Dockerfile's targets with buildah, and running them with podman, in the storage of .ci/deploy-tools."""

import json
import os
import ssl
import subprocess
import uuid
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PODMAN = ("podman", "--runtime", "runc", "--cgroup-manager", "cgroupfs", "--events-backend", "none")
_RUN_OPTIONS = (
    *("--rm", "--pull", "never", "--network", "host", "--ulimit", "nofile=4096:4096", "--ulimit", "nproc=4096:4096"),
    # As in docker-compose.yml.
    *("--read-only", "--read-only-tmpfs=false", "--tmpfs", "/tmp"),
    *("--cap-drop", "ALL", "--security-opt", "no-new-privileges"),
)


class ImageStorage:
    """The images in the storage that `config_path` describes. buildah keeps its cache mounts in TMPDIR, beside it."""

    def __init__(self, config_path):
        self._temporary_directory = temporary_directory = config_path.with_name("tmp")
        temporary_directory.mkdir(exist_ok=True)
        self._environment = os.environ | {
            "CONTAINERS_STORAGE_CONF": str(config_path),
            "TMPDIR": str(temporary_directory),
        }

    def build_target(self, target):
        """Build `target` as flowsieve-TARGET. pip trusts the same certificate authorities as this machine."""
        pip_config = self._temporary_directory / "pip.conf"
        pip_config.write_text("[global]\ncert = /run/ca-bundle.crt\n")
        self._run_program(
            *("buildah", "bud", "--layers", "--force-rm", "--isolation", "chroot", "--pull-never"),
            *("--volume", f"{ssl.get_default_verify_paths().cafile}:/run/ca-bundle.crt:ro"),
            *("--volume", f"{pip_config}:/etc/pip.conf:ro"),
            *("--file", ROOT / "deploy/Dockerfile", "--target", target, "--tag", f"flowsieve-{target}", ROOT),
        )

    def remove_unused(self):
        """Remove the containers of an interrupted run, and every layer that no tagged image uses."""
        self._run_program(*_PODMAN, "rm", "--all", "--force", "--time", "0")
        self._run_program("buildah", "rm", "--all")
        self._run_program(*_PODMAN, "image", "prune", "--force")

    def list_layers(self, image):
        return json.loads(self._run_program(*_PODMAN, "image", "inspect", image).stdout)[0]["RootFS"]["Layers"]

    def list_image_names(self):
        """Return the name of each image that is not the parent of another. An untagged one is `<none>`."""
        return self._run_program(*_PODMAN, "images", "--format", "{{.Repository}}").stdout.split()

    def run_container(self, target, *arguments, options=(), expected_exit_code=0):
        """Run `target` to completion, with `options` for podman, and return the finished process."""
        command = *_PODMAN, "run", *_RUN_OPTIONS, *options, f"flowsieve-{target}", *arguments
        return self._run_program(*command, expected_exit_code=expected_exit_code)

    def run_script(self, target, script):
        """Return the output of the shell `script` in `target`."""
        return self.run_container(target, "-ec", script, options=["--entrypoint", "sh"]).stdout

    @contextmanager
    def start_container(self, target, *arguments, options=()):
        """Run `target` for the duration of the block, then assert that SIGTERM ends it with exit code 0."""
        name = f"test-{uuid.uuid4().hex[:10]}"
        command = *_PODMAN, "run", *_RUN_OPTIONS, "--name", name, *options, f"flowsieve-{target}", *arguments
        with subprocess.Popen(list(map(str, command)), env=self._environment) as process:
            try:
                yield process
            finally:
                self._run_program(*_PODMAN, "stop", "--ignore", "--time", "60", name)
        assert process.returncode == 0

    def _run_program(self, *arguments, expected_exit_code=0):
        process = subprocess.run(list(map(str, arguments)), env=self._environment, capture_output=True, text=True)
        assert process.returncode == expected_exit_code, process.stdout[-3000:] + process.stderr
        return process
