"""Python runs this first in each process that a test starts.

The collector would go over all of TensorFlow's objects again and again, and once more as the process ends.
"""

import atexit
import gc

gc.set_threshold(100_000, 50, 50)
atexit.register(gc.freeze)
