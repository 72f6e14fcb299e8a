"""Ends an engine whose front process has died.

An engine exits when its socket closes, unless it is stuck or suspended. A thread of its own could be kept
from Python's lock, and macOS has no signal for a parent's death. So a shell waits outside.
"""

import asyncio

# Its input ends with this process. The engine then has three seconds to finish writing its disk cache.
_SCRIPT = """
read _
for _ in 1 2 3 4 5 6 7 8 9 10 11 12; do kill -s 0 -- "-$1" || exit; command -p sleep 0.25; done
kill -s KILL -- "-$1"
"""


async def start_reaper(process_group: int) -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *("/bin/sh", "-c", _SCRIPT, "mlxserve-reaper", str(process_group)),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
