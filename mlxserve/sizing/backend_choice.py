"""Decides which kind of back end runs a model, without MLX, so that `plan` and the engine cannot disagree."""

_CPU_HEAD_SIZE_UNIT = 16


def cpu_kernels_obstacle(head_size: int) -> str | None:
    """Return why the CPU kernels cannot run heads of this size, if they cannot."""
    if head_size % _CPU_HEAD_SIZE_UNIT:
        return (
            f"the CPU kernels need a head size that is a multiple of {_CPU_HEAD_SIZE_UNIT}, not {head_size}"
        )
    return None
