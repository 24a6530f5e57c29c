import numpy as np


def list_origins(batch):
    """Return the id, the sensor and the replay flag of each line of the LineBatch `batch`."""
    metadata = (batch.metadata.unique_values[code] for code in batch.metadata.codes)
    flow_ids = batch.build_ids(np.arange(len(batch)))
    return [(flow_id, value.sensor, value.replay) for flow_id, value in zip(flow_ids, metadata, strict=True)]
