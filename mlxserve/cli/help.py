"""Lays out a command's flags in `--help` under headings, as the manual does."""

from typing import Any

from typer.core import TyperCommand

GROUPS = {
    "The chat": "temperature top_p top_k min_p max_tokens think format image",
    "Server": (
        "config host port api_key allowed_origins root_path library allow_pull log_file queue_timeout "
        "shutdown_timeout"
    ),
    "Model": (
        "served_model_name revision hf_overrides adapter_path dtype quantize max_model_len chat_template "
        "reasoning_parser tool_call_parser override_generation_config default_chat_template_kwargs "
        "system_prompt seed"
    ),
    "Images": "mmproj language_model_only image_max_tokens",
    "Memory": (
        "memory_limit gpu_memory_utilization idle_timeout kv_cache_memory kv_cache_memory_bytes pa_gpu_mem "
        "kv_cache_dtype kv_idle_timeout no_enable_prefix_caching swap_space block_size no_wire"
    ),
    "Speed": "max_num_seqs max_num_batched_tokens speculative draft_model attention threads",
    "Several Macs": "tensor_parallel_size enable_expert_parallel hostfile wait_for_workers rank_address",
}
_HEADINGS = {name: heading for heading, names in GROUPS.items() for name in names.split()}


class GroupedCommand(TyperCommand):
    """A command with so many flags that one list of them could not be read."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {each: [] for each in ("Arguments", "Options", *GROUPS)}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections[
                    "Arguments" if is_argument else _HEADINGS.get(parameter.name or "", "Options")
                ].append(record)
        for heading, records in sections.items():
            if records:
                with formatter.section(heading):
                    formatter.write_dl(records)
