"""Reports its crash through a hook of its own, as error trackers do."""

import sys

from rank import meet, say

sys.excepthook = lambda kind, error, frames: say(f"tracked {error!r} in {frames.tb_frame.f_code.co_name}")
meet()
raise KeyError("label")
