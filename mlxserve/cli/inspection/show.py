"""The `show` command describes one model on this disk, without loading it."""

import json
from dataclasses import asdict

from mlxserve.catalog import ollama
from mlxserve.catalog.locate import locate_on_disk
from mlxserve.checkpoint.stamp import stamp_files
from mlxserve.cli.table import table
from mlxserve.core.units import format_size
from mlxserve.launcher.description import describe
from mlxserve.launcher.settings.flags import ServerFlags
from mlxserve.launcher.settings.request_defaults import request_defaults


def show_model(model: str, as_json: bool) -> None:
    path = locate_on_disk(model)
    description, text = describe(settings := ServerFlags().engine_settings(path), ServerFlags())
    defaults = request_defaults(text, ollama.modelfile(model, path), ServerFlags())
    sampling = defaults.shown() if "completion" in description.capabilities else {}
    files = {
        name: size_bytes
        for name, _, size_bytes, *_ in stamp_files(filter(None, (path, settings.mmproj_path)))
    }
    if as_json:
        own = {"sampling_defaults": sampling, "system_prompt": defaults.system_prompt, "path": str(path)}
        listed = [{"path": name, "size_bytes": size_bytes} for name, size_bytes in files.items()]
        print(json.dumps({"name": model, **asdict(description), **own, "files": listed}, indent=2))
        return
    rows = {
        "Model": model,
        "Architecture": f"{description.architecture}, {description.parameters / 1e6:,.0f} million parameters",
        "Runner": description.runner,
        "Quantisation": f"{description.quantization}, in {description.format}",
        "Context": f"{description.context_tokens:,} tokens" if description.context_tokens else "",
        "Capabilities": ", ".join(description.capabilities),
        "Sampling": ", ".join(
            f"{name.replace('_', '-')} {json.dumps(value)}" for name, value in sampling.items()
        ),
        "System": defaults.system_prompt,
    }
    print(table(row for row in rows.items() if row[1]))
    print(f"\n{table((format_size(size_bytes), name) for name, size_bytes in files.items())}")
