"""Waits that end."""

import asyncio
import time


def wait_for(condition, what="a condition", seconds=120):
    deadline, pause = time.monotonic() + seconds, 0.002
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(pause := min(2 * pause, 0.02))
    return value


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.002)
