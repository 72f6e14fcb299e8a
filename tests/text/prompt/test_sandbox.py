"""Templates give what transformers gives, stop when told to, and stay within their limits."""

import functools
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from mlxserve.core.errors import UserError
from mlxserve.text.cancellation import WorkCancelled
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt import sandbox
from mlxserve.text.prompt.sandbox import SandboxedTemplate, limited
from mlxserve.text.prompt.template import Conversation
from tests.text.families import QUESTION, TOOLS, codec_of
from tests.text.prompts import every_template, result, say
from tests.text.support import sentencepiece_assets, template, working

GO = Conversation([say("user", "go")])
OFF = "{% set n = namespace(on=false) %}{% for i in range(3) %}"
ENDLESS = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) if range(99999) | sum < a %}{% endfor %}",
    "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
]


def step(number, **fields):
    call_id = f"call{number:05}"
    function = {"name": "weather", "arguments": {"city": "Tromsø <b>", "days": number}}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return [say("assistant", "", tool_calls=calls, **fields), result(call_id, " Cold. ")]


compiled = functools.cache(SandboxedTemplate)


def outcome(render):
    try:
        return render()
    except Exception:
        return None


def assert_as_transformers(source, messages, continues=False, **variables):
    variables = {"tools": None, "add_generation_prompt": not continues, "bos_token": "<s>", **variables}
    theirs = outcome(
        lambda: render_jinja_template(
            [messages], chat_template=source, continue_final_message=continues, **variables
        )[0][0]
    )
    with limited():
        assert outcome(lambda: compiled(source).render(messages, variables, continues)) == theirs
    return theirs


def test_real_templates_give_what_transformers_gives():
    answer = say("assistant", "It is cold. ", reasoning_content="Hm.")
    loop = [say("system", "Be brief."), QUESTION, *step(0, reasoning_content="Ask."), *step(1)]
    for name in every_template():
        source, shown = template(name), []
        for messages, tools, thinks in itertools.product(
            ([QUESTION], loop, [*loop, answer], [*loop, answer, QUESTION], [QUESTION, answer, answer]),
            (None, TOOLS),
            (False, True),
        ):
            continues = messages[-1] is answer and thinks
            variables = {"tools": tools, "enable_thinking": thinks, "eos_token": "</s>"}
            shown.append(assert_as_transformers(source, messages, continues, **variables))
        # Gemma 3's template refuses every history with a tool's result.
        assert sum(map(bool, shown)) >= (4 if name == "gemma3" else 12), name


@pytest.mark.parametrize(
    "source",
    [
        "{% set x = 1 %}{% generation %}\n a{% set x = 2 %}{% endgeneration %}{{ x }}",
        "{{ messages | tojson(indent=2, sort_keys=true) }}{{ 'é' | tojson(ensure_ascii=true) }}",
        "{{ dict(a=1) }}{{ namespace({'a': 1}, self=2) }}{{ namespace().b }}",
        "{{ dict.fromkeys(['a'], 1) }}",
        "{% set n = namespace(on=false) %}{% set roles = (messages * 3) | map(attribute='role') %}"
        "{% for role in roles %}{% if n.on %}a{% endif %}{% endfor %}{{ roles | list }}",
        "{{ strftime_now('%Y') }}{{ documents }}",
        "{{ messages[0].items() | list }}{{ messages[0].nothing is defined }}{{ namespace(a=1)['a'] }}",
        # Loops that look like a search, but do not stay idle.
        OFF + "{% if n.on %}a{% else %}b{% endif %}{% endfor %}",
        OFF + "{% if n.on %}a{% elif i %}b{% endif %}{% endfor %}",
        "{% for i in range(3) %}{% if not loop.first %}a{% endif %}{% endfor %}",
        "{% for m in [{}, {'a': 1}] %}{% if m.a %}a{% endif %}{% endfor %}",
        OFF + "{% if n.on %}a{% endif %}{% else %}b{% endfor %}c",
    ],
)
def test_the_language_is_that_of_transformers(source):
    assert assert_as_transformers(source, [QUESTION])


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].__class__.__mro__",
        "messages[0].clear()",
        "messages.append(1)",
        "namespace().__class__.__mro__",
        "namespace().__dict__.keys()",
        "namespace(__class__=1)",
        "namespace.__globals__.keys()",
        "dict.clear(messages[0])",
        "dict.fromkeys.__self__.clear(messages[0])",
        "strftime_now.__globals__.keys()",
        "'{0.__class__.__mro__}'.format(1)",
    ],
)
def test_a_template_stays_in_the_sandbox(expression):
    with limited(), pytest.raises(Exception, match=r"unsafe|underscore|no attribute"):
        SandboxedTemplate("{{ " + expression + " }}").render([QUESTION], {}, False)


def codec_with(source):
    """Its template runs the source only if the user says "go"."""
    chat = (
        "{% if messages[0].content == 'go' %}"
        + source
        + "{% endif %}{{ messages | map(attribute='content') | join }}"
    )
    return TextCodec(replace(sentencepiece_assets(), chat_template=chat))


@pytest.mark.parametrize("source", ENDLESS)
def test_a_template_is_cancelled_in_the_middle_of_its_loops(source):
    checks = itertools.count()
    with working() as work:
        work.pause = lambda: setattr(work, "is_cancelled", next(checks) == 5)
        with pytest.raises(WorkCancelled):
            codec_with(source).prompt(GO)
    assert next(checks) == 6


def test_a_template_that_would_run_for_minutes_is_refused(monkeypatch):
    codec = codec_with(ENDLESS[0])
    codec.prompt(Conversation([QUESTION]))
    seconds = itertools.count()
    monkeypatch.setattr(
        sandbox, "time", SimpleNamespace(thread_time=seconds.__next__, monotonic=sandbox.time.monotonic)
    )
    with pytest.raises(UserError, match=r"for 20 s without finishing\. Send fewer messages"):
        codec.prompt(GO)
    assert next(seconds) == 22  # no other arrangement of the messages was tried


def test_gemmas_work_grows_only_in_step_with_the_history(monkeypatch):
    codec, steps = codec_of("gemma4"), itertools.count()
    codec.prompt(GO)
    monkeypatch.setattr(sandbox, "time", SimpleNamespace(thread_time=lambda: 0, monotonic=steps.__next__))
    prompt = codec.prompt(Conversation([QUESTION, *(m for number in range(1000) for m in step(number))]))
    assert prompt.text.count("Cold.") == 1000
    assert 2_000 < next(steps) < 50_000  # it was two million


def test_what_a_template_writes_is_charged_as_it_grows():
    def hold(size_bytes):
        if size_bytes > 1 << 20:
            raise MemoryError("No room.")

    nested = [0] * 1000
    for _ in range(100):
        nested = [nested]
    for source in (
        "{{ value | tojson(indent=4) | length }}",
        "{% for i in range(999) %}{{ value }}{% endfor %}",
    ):
        with working(hold=hold), pytest.raises(MemoryError, match="No room"):
            codec_with(source).prompt(replace(GO, variables={"value": nested}))
    with working(hold=hold), pytest.raises(MemoryError):
        codec_with("").prompt(Conversation([say("user", "<s>" * 3000)]))


def test_a_template_that_writes_without_end_is_refused(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDERED_CHARS", 100_000)
    with pytest.raises(UserError, match="over 100,000 characters"):
        codec_with("{% for a in range(99999) %}{{ 'a' * 99 }}{% endfor %}").prompt(GO)
