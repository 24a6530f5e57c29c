"""The error that drives the repair loop."""


class ContractError(Exception):
    """An LLM's answer violates its contract.

    The message becomes part of the repair prompt, so it states what to change, and rewording it changes that prompt.
    """
