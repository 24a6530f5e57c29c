"""The bounds on the work of the behavior stage."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BehaviorLimits:
    """The bounds of the behavior stage. Durations are in seconds.

    Attributes:
        max_buffered_lines: Input lines at which the buffer is forwarded without waiting for the next commit.
        max_message_bytes: The size above which a message for a shard is split.
        min_round_interval: The least time between two evaluation rounds.
        routine_round_interval: The time between two rounds while flows keep arriving without a surge.
        max_round_interval: The most time between two rounds, while there is input.
        max_cpu_share: The fraction of a core for rounds, which sets the interval between the least and the most.
            Collecting profiles between rounds may take as much again.
        max_deferral: How long a round waits for the group to catch up, before it evaluates what has arrived.
        max_unread_messages: This member's lag in `flows` above which it is far behind: it postpones its profiles,
            and a round keeps waiting.
        checkpoint_interval: The most time between two checkpoints of a shard that has input.
        min_replay_bytes: Input since a shard's checkpoint that is too little to cause another one.
        max_replay_bytes: Input since a shard's checkpoint that always causes another one. It must be less than the
            retention size of a partition, which is at least one segment of 50 MB.
    """

    max_buffered_lines: int = 32_768
    max_message_bytes: int = 768 << 10
    min_round_interval: float = 1.0
    routine_round_interval: float = 10.0
    max_round_interval: float = 20.0
    max_cpu_share: float = 0.03
    max_deferral: float = 60.0
    max_unread_messages: int = 20_000
    checkpoint_interval: float = 600.0
    min_replay_bytes: int = 16 << 20
    max_replay_bytes: int = 40 << 20


DEFAULT_BEHAVIOR_LIMITS = BehaviorLimits()
