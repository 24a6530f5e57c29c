from .group import ConsumerGroup as ConsumerGroup
from .group import PartitionOffsets as PartitionOffsets
from .loop import ConsumerLoop as ConsumerLoop
from .losses import format_loss_summary as format_loss_summary
from .partition_reader import StartOffset as StartOffset
from .service import DeliveryWait as DeliveryWait
from .service import Output as Output
from .service import Service as Service
