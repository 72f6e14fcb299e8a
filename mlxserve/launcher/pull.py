"""Downloads a model and checks it, for the `pull` command and for a server's clients.

A server runs `python -m mlxserve.launcher.pull MODEL`, so that neither the download nor the tokenizer that
the check builds takes the front's memory or time. That writes a line of JSON for each report.
"""

import asyncio
import contextlib
import json
import sys
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import asdict
from pathlib import Path

from mlxserve.catalog.aliases import alias_target
from mlxserve.catalog.hub_name import parse_hub_name
from mlxserve.catalog.listing import local_models
from mlxserve.catalog.locate import locate_with_head
from mlxserve.catalog.removal import delete_model
from mlxserve.checkpoint.mtp import is_sidecar
from mlxserve.checkpoint.opening import open_model
from mlxserve.core.child_process import module_command
from mlxserve.core.errors import UserError
from mlxserve.core.wire import Progress
from mlxserve.launcher.child import end_with_input

_REPORT_SECONDS = 0.25


def pull(model: str, report: Callable[[Progress], None]) -> Path:
    """Return the path of a model that can run. One that proves not to is deleted, if this fetched it."""
    before = {name for name, each in local_models().items() if not each.problem}
    path, _ = locate_with_head(model, report, refresh=True)
    try:
        if is_sidecar(path):
            return path
        checkpoint = open_model(path)
        _ = checkpoint.text
        return checkpoint.path
    except UserError as error:
        for name, each in local_models().items():
            if each.path == path and each.source == "hf" and name not in before:
                delete_model(each)
                raise UserError(f"{str(error).replace(str(path), name)} The download was deleted.") from None
        raise


async def pull_in_child(model: str) -> AsyncGenerator[Progress, None]:
    """Takes only names on the hub, so that no client can have a path of this machine read."""
    if (name := parse_hub_name(model.removesuffix(":latest"))) is None:
        raise UserError(f"{model!r:.200} is neither an alias nor a Hugging Face id such as Qwen/Qwen3-4B.")
    # An alias stays as it is, since it may bring an MTP head.
    wanted = f"hf:{model if alias_target(model) else name}"
    child = await asyncio.create_subprocess_exec(
        *module_command(__name__),
        wanted,
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        process_group=0,
    )
    try:
        assert child.stdout is not None
        async for line in child.stdout:
            if "error" in (report := json.loads(line)):
                raise UserError(report["error"])
            yield Progress(**report)
        if await child.wait():
            raise UserError(f"The download broke off. `mlxserve pull {name}` resumes it, and says why.")
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()


def main() -> None:
    end_with_input()
    next_at = 0.0

    def report(progress: Progress) -> None:
        nonlocal next_at
        if time.monotonic() >= next_at or progress.done_bytes == progress.total_bytes:
            next_at = time.monotonic() + _REPORT_SECONDS
            print(json.dumps(asdict(progress)), flush=True)

    try:
        pull(sys.argv[1], report)
    except UserError as error:
        print(json.dumps({"error": str(error)}), flush=True)


if __name__ == "__main__":
    main()
