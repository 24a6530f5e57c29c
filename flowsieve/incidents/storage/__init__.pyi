from .client import StoreClient as StoreClient
from .sink import RunMode as RunMode
from .sink import StoreLimits as StoreLimits
from .sink import StoreSink as StoreSink
from .sink import find_store_sink as find_store_sink
