"""Simulated attacks. Each scenario adds one to a small office's traffic, and returns the finding that it must cause."""

from tests.behavior.attacks import (  # noqa: F401 (importing a module registers its scenarios)
    beacon,
    brute_force,
    dns_tunnel,
    exfiltration,
    flood,
    indicator,
    long_connection,
    scan,
)
from tests.behavior.attacks.common import ATTACKS

__all__ = ["ATTACKS", "REPRESENTATIVE_ATTACKS"]

REPRESENTATIVE_ATTACKS = (
    "nmap_syn_scan",
    "smb_sweep",
    "hydra_ssh",
    "spoofed_syn_flood",
    "jittered_one_minute_beacon",
    "half_hour_beacon",
    "reverse_shell",
    "exfiltration_in_one_flow",
    "iodine_tunnel",
    "contact_with_listed_address",
)
"""At least one attack of each category. Together they span less than a day."""
