"""Runs a Jinja chat template as transformers does, but within limits, and so that it can be interrupted.

transformers compiles a template out of reach, where nothing can stop its loops.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mlxserve.core.errors import UserError
from mlxserve.text import cancellation

MAX_RENDER_SECONDS = 20
"""Of processor time, so that neither a busy machine nor a pause counts."""
MAX_RENDERED_CHARS = 1 << 26
_CHECK_SECONDS = 0.005
_RESERVED_CHARS = 1 << 13
# Three copies of a prompt exist at once, and one emoji makes each character of a string take four bytes.
_BYTES_PER_CHAR = 12
# No template can spell this name.
_STEP = "next step"
_END_OF_MESSAGE = "CONTINUE_FINAL_MESSAGE_TAG "
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_DICT_ATTRIBUTES = frozenset(dir(dict))
# What templates use most, of all that the sandbox allows.
_SAFE_ATTRIBUTES = {
    *((LoopContext, name) for name in ("first", "last", "index", "index0")),
    *((str, name) for name in ("startswith", "endswith", "split", "strip", "lstrip", "rstrip")),
    (dict, "get"),
    (dict, "items"),
}


class _Interruption(BaseException):
    """Carries an error that is not the template's past the handlers that would try other messages."""


class _Timer:
    """The processor time of one conversation's renderings."""

    def __init__(self) -> None:
        self.check_at = 0.0
        self._limit_seconds = time.thread_time() + MAX_RENDER_SECONDS

    def check(self) -> None:
        _outside_template(cancellation.check)
        if time.thread_time() > self._limit_seconds:
            _refuse(f"has worked on these messages for {MAX_RENDER_SECONDS} s without finishing")
        self.check_at = time.monotonic() + _CHECK_SECONDS


_timer: ContextVar[_Timer] = ContextVar("timer")


@contextlib.contextmanager
def limited() -> Iterator[None]:
    """Give all renderings in this block one limit of time. A template can only be rendered within one."""
    outer = _timer.set(_Timer())
    try:
        yield
    except _Interruption as interruption:
        raise interruption.args[0] from None
    finally:
        _timer.reset(outer)


class SandboxedTemplate:
    """A compiled template. Making one raises TemplateSyntaxError if the source is not valid."""

    def __init__(self, source: str) -> None:
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters |= {"tojson": _to_json, _STEP: _step}
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda layout: datetime.now().strftime(layout),
            # Functions, since a class has attributes that lead out of the sandbox.
            "dict": _dict,
            "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),
        }
        tree = environment.parse(source)
        for block in [*tree.find_all((nodes.For, nodes.Macro))]:
            if isinstance(block, nodes.For):
                _end_when_idle(block)
            _add_steps(block)  # type: ignore[arg-type]
        self._template = environment.from_string(tree.set_environment(environment))  # type: ignore[arg-type]

    def render(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], continues: bool
    ) -> str:
        """Return the prompt, which ends within the last message if it `continues`. May raise anything."""
        messages, begun = [*map(_with_reasoning_names, messages)], ""
        if continues:
            messages[-1], begun = _with_end_mark(messages[-1])
        text = _joined(self._template.generate({"documents": None, **variables, "messages": messages}))
        if not continues:
            return text
        if begun.strip() not in text or (end := text.rfind(_END_OF_MESSAGE.strip())) < 0:
            raise TemplateError("it does not show all of the final message, so that cannot be continued.")
        # A template that trims the mark would also have trimmed the message.
        return text[:end] if text.startswith(_END_OF_MESSAGE, end) else text[:end].rstrip()


class _Namespace(Namespace):
    """Keeps its values as plain attributes. Jinja's own class looks up each in Python code."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise TemplateError(f"A namespace cannot hold {name!r}, which begins with an underscore.")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {vars(self)!r}>"


class _Environment(ImmutableSandboxedEnvironment):
    """Reads the values of a message or a namespace directly. The sandbox's tests are most of a rendering."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is _Namespace and attribute in vars(obj):
            return vars(obj)[attribute]
        if (type(obj), attribute) in _SAFE_ATTRIBUTES:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training, and changes nothing in it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    return dict(*args, **kwargs)


vars(_dict)["fromkeys"] = dict.fromkeys


def _add_steps(block: nodes.For | nodes.Macro) -> None:
    """Call `_step` in each round of a loop and each call of a macro, as a filter, which costs least."""
    step = nodes.Filter(nodes.ContextReference(), _STEP, [], [], None, None, lineno=block.lineno)
    block.body.insert(0, nodes.ExprStmt(step, lineno=block.lineno))
    if isinstance(block, nodes.For) and block.test:
        block.test = nodes.And(step, block.test, lineno=block.lineno)


def _step(_: object) -> bool:
    if time.monotonic() >= (timer := _timer.get()).check_at:
        timer.check()
    return True


def _end_when_idle(loop: nodes.For) -> None:
    """Break out of a loop once a flag has turned off its whole body, since nothing can turn it on again.

    Templates that must run without `break` search in this way. In Gemma 4's, it made the time quadratic.
    Only a loop over a `range` is changed, since any other may use up a generator that is read again later.
    """
    if not isinstance(loop.iter, nodes.Call) or loop.iter.node != nodes.Name("range", "load"):
        return
    if loop.else_ or loop.test or loop.recursive or len(loop.body) != 1:
        return
    if not isinstance(guard := loop.body[0], nodes.If):
        return
    flag = guard.test.node if isinstance(guard.test, nodes.Not) else guard.test
    if not isinstance(flag, nodes.Getattr) or not isinstance(flag.node, nodes.Name):
        return
    if not isinstance(loop.target, nodes.Name) or flag.node.name in ("loop", loop.target.name):
        return
    if not guard.body:
        guard.body = [nodes.Break(lineno=guard.lineno)]
    elif not guard.elif_ and not guard.else_:
        guard.else_ = [nodes.Break(lineno=guard.lineno)]


def _joined(pieces: Iterable[str]) -> str:
    """Join text as its memory is reserved. A template may write many times as much as it was given."""
    parts: list[str] = []
    waiting: list[str] = []
    size_chars = reserved_chars = 0
    for piece in pieces:
        waiting.append(piece)
        if (size_chars := size_chars + len(piece)) > reserved_chars + _RESERVED_CHARS:
            if size_chars > MAX_RENDERED_CHARS:
                _refuse(f"makes over {MAX_RENDERED_CHARS:,} characters of these messages")
            _outside_template(cancellation.reserve, (size_chars - reserved_chars) * _BYTES_PER_CHAR)
            _step(None)
            parts.append("".join(waiting))
            waiting, reserved_chars = [], size_chars
    return "".join([*parts, *waiting])


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Write plain JSON. Jinja's own filter escapes it for HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    # Indentation makes a deeply nested value hundreds of times as long.
    return encoder.encode(value) if indent is None else _joined(encoder.iterencode(value))


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _refuse(fault: str) -> NoReturn:
    raise _Interruption(UserError(f"The model's chat template {fault}. Send fewer messages or tools."))


def _outside_template(call: Callable[..., None], *arguments: int) -> None:
    try:
        call(*arguments)
    except Exception as error:
        raise _Interruption(error) from None


def _with_reasoning_names(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return the message with its reasoning under both names that templates read."""
    for name in _REASONING_FIELDS:
        if (reasoning := message.get(name)) is not None:
            return {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return dict(message)


def _with_end_mark(message: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the message with a mark behind its last text, and that text."""
    if isinstance(content := message["content"], str):
        return {**message, "content": content + _END_OF_MESSAGE}, content
    *parts, last = content
    return {**message, "content": [*parts, {**last, "text": last["text"] + _END_OF_MESSAGE}]}, last["text"]
