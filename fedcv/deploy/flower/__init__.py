"""All that touches Flower. It uses Flower's own server, client and messages, some through modules that are not public,
so the extra holds Flower to one minor version."""

import logging
import os

from fedcv.errors import FedCVError

# Before Flower is imported: it must contact no one but the federation.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"

try:
    import flwr
except ImportError as error:
    raise FedCVError("Real sites need Flower: pip install 'fedcv[flower]'.") from error

_SUPPORTED = "1.42."
if not flwr.__version__.startswith(_SUPPORTED):
    raise FedCVError(f"Real sites need Flower {_SUPPORTED}x, not {flwr.__version__}: pip install 'fedcv[flower]'.")
if not os.environ.get("FEDCV_DEBUG"):
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    logging.getLogger("httpx").setLevel(logging.WARNING)
