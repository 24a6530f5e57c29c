"""What the backends for servers have in common."""

from flowsieve.common.http import has_loopback_host
from flowsieve.llm.base import Llm
from flowsieve.llm.client import ServerClient


class ServerLlm(Llm):
    """The model `name` on the server of `client`."""

    def __init__(self, client: ServerClient, name: str) -> None:
        self.name = name
        self.is_remote = not has_loopback_host(client.url)
        self.slot_count = client.slot_pool.policy.slot_count
        self._client = client

    @property
    def concurrency_limit(self) -> int:
        return self._client.slot_pool.concurrency_limit

    def close(self) -> None:
        self._client.close()
