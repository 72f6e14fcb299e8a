class CompileError(RuntimeError):
    """The source is not Metal, or is Metal that Apple's compiler might refuse."""


class KernelError(RuntimeError):
    """A kernel did something whose result on a GPU is undefined."""
