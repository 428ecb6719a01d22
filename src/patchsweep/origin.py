"""The process that imported the package. The kernels load later, perhaps in a fork of it."""

import os

PROCESS = os.getpid()
