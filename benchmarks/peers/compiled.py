"""Times lleaves. usage: compiled.py LIGHTGBM_FILE NPZ_OF_MATRIX_AND_PROBABILITIES"""

import hashlib
import json
import sys
from functools import partial
from pathlib import Path

import lleaves
import numpy as np
from timing import BATCH_SIZES, measure_microseconds_per_flow

model_path = Path(sys.argv[1])
test_vectors = np.load(sys.argv[2])
model = lleaves.Model(model_path)
model.compile(cache=str(Path(sys.prefix, f"{hashlib.sha256(model_path.read_bytes()).hexdigest()}.o")))
predict = partial(model.predict, n_jobs=1)
matrix = test_vectors["matrix"].astype(np.float64)  # the native input type of lleaves
np.testing.assert_allclose(predict(matrix), test_vectors["probabilities"], atol=1e-4)
print(json.dumps([measure_microseconds_per_flow(predict, matrix, batch_size) for batch_size in BATCH_SIZES]))
