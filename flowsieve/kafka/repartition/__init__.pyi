from .alignment import PartitionAligner as PartitionAligner
from .barrier import Barrier as Barrier
from .forwarding import Repartitioner as Repartitioner
from .partitioner import PARTITIONER as PARTITIONER
from .partitioner import compute_partitions as compute_partitions
from .watermark import ForwardingWatermark as ForwardingWatermark
from .watermark import Watermark as Watermark
