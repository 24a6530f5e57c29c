"""The types of the detectors' thresholds. thresholds.toml holds and explains their values."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, IPvAnyAddress, PositiveFloat, PositiveInt, ValidationError

from flowsieve.common import ImmutableModel, InputError

DEFAULT_THRESHOLDS_PATH = Path(__file__).with_suffix(".toml")

Share = Annotated[float, Field(gt=0, le=1)]
Ports = tuple[Annotated[int, Field(ge=0, le=65535)], ...]
_Capacity = Annotated[int, Field(ge=1000, le=200_000_000)]


class WindowLimits(ImmutableModel):
    hours: Annotated[float, Field(ge=1, le=24 * 366)]
    max_pairs: _Capacity
    max_events: _Capacity
    max_names: _Capacity
    duplicate_records: _Capacity


class DetectorThresholds(ImmutableModel):
    enabled: bool = True


class ScanThresholds(DetectorThresholds):
    burst_seconds: PositiveFloat
    min_burst_targets: PositiveInt
    min_slow_targets: PositiveInt
    min_block_probes: PositiveInt
    min_failed_share: Share
    min_slow_failed_share: Share
    client_ports: Ports
    min_client_port_targets: PositiveInt
    min_subnet_targets: PositiveInt
    min_targeted_ports: PositiveInt
    high_probes: PositiveInt


class BruteForceThresholds(DetectorThresholds):
    login_ports: Ports
    service_ports: Ports
    ignored_ports: Ports
    burst_seconds: PositiveFloat
    min_login_sessions: Annotated[int, Field(ge=3)]
    min_other_sessions: Annotated[int, Field(ge=3)]
    min_slow_sessions: Annotated[int, Field(ge=3)]
    min_spray_targets: PositiveInt
    max_session_seconds: PositiveFloat
    max_session_bytes: PositiveInt
    max_size_deviation: Share
    success_factor: PositiveFloat


class FloodThresholds(DetectorThresholds):
    min_minute_flows: PositiveInt
    min_flows_per_second: PositiveFloat
    min_failed_share: Share
    min_past_minutes: PositiveInt
    min_rise: PositiveFloat
    min_one_way_packets: PositiveInt
    min_packets_per_second: PositiveFloat
    min_syn_packets: PositiveInt
    min_distributed_sources: PositiveInt
    min_distributed_flows: PositiveInt
    min_distributed_packets: PositiveInt
    min_distributed_packets_per_second: PositiveFloat
    high_flows_per_second: PositiveFloat
    high_packets_per_second: PositiveFloat


class BeaconThresholds(DetectorThresholds):
    min_check_ins: Annotated[int, Field(ge=6)]
    max_jitter: Share
    full_check_ins: Annotated[int, Field(ge=10)]
    full_hours: PositiveFloat
    common_hosts: Annotated[int, Field(ge=2)]
    min_fallback_servers: Annotated[int, Field(ge=2)]
    min_pool_check_ins: PositiveInt
    min_reconnections: PositiveInt
    min_polling_flows: PositiveInt
    low_score: Share
    medium_score: Share
    high_score: Share
    public_resolvers: tuple[IPvAnyAddress, ...]


class LongConnectionThresholds(DetectorThresholds):
    min_hours: PositiveFloat
    min_standard_hours: PositiveFloat
    standard_ports: Ports
    max_keepalive_packets_per_hour: PositiveFloat
    common_hosts: Annotated[int, Field(ge=2)]


class ExfiltrationThresholds(DetectorThresholds):
    hours: PositiveFloat
    min_bytes: PositiveInt
    high_bytes: PositiveInt
    min_ratio: PositiveFloat
    min_rise: PositiveFloat
    common_hosts: Annotated[int, Field(ge=2)]


class DnsTunnelThresholds(DetectorThresholds):
    max_repeats: PositiveInt
    min_names: PositiveInt
    min_long_characters: PositiveInt
    min_bytes: PositiveInt
    min_data_type_names: PositiveInt
    max_jitter: Share
    min_polling_names: PositiveInt
    low_bytes: PositiveInt
    high_bytes: PositiveInt


class IndicatorThresholds(DetectorThresholds):
    min_inbound_bytes: PositiveInt
    min_inbound_seconds: PositiveFloat
    common_hosts: Annotated[int, Field(ge=2)]


class Thresholds(ImmutableModel):
    """The sections of thresholds.toml."""

    window: WindowLimits
    scan: ScanThresholds
    brute_force: BruteForceThresholds
    flood: FloodThresholds
    beacon: BeaconThresholds
    long_connection: LongConnectionThresholds
    exfiltration: ExfiltrationThresholds
    dns_tunnel: DnsTunnelThresholds
    indicator: IndicatorThresholds


def load_thresholds(path: Path | None = None) -> Thresholds:
    """Return the default thresholds, overridden by the keys in the TOML file at `path`.

    Raises:
        InputError: The file is unreadable, or has an unknown key or an invalid value.
    """
    sections = _read_toml(DEFAULT_THRESHOLDS_PATH)
    for name, overrides in (_read_toml(Path(path)) if path else {}).items():
        sections[name] = sections.get(name, {}) | overrides if isinstance(overrides, dict) else overrides
    try:
        return Thresholds.model_validate(sections)
    except ValidationError as error:
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors())
        raise InputError(f"{path}: {problems}. {DEFAULT_THRESHOLDS_PATH} lists the keys") from None


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"The thresholds file {path} cannot be read: {error}") from None
