"""Keep every test, and the processes that it starts, away from the user's own cache folder."""

import os
from pathlib import Path

os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.parent / ".pytest_cache" / "home")
