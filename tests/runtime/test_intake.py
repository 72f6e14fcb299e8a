"""Requests with grammars: their memory, their turns and their failures."""

import re
import threading
from collections import defaultdict
from dataclasses import replace

import pytest

from mlxserve.core import wire
from mlxserve.core.request import Failure, Origin, Request, Sampling
from mlxserve.core.settings import EngineSettings, MemorySettings
from mlxserve.core.units import GIB, MIB
from mlxserve.runtime.sampling import grammar
from mlxserve.runtime.startup import start_engine
from mlxserve.text.grammar.schema import ANSWER_SPACING, json_rule
from tests import tiny
from tests.runtime.support import UnwiredGpu
from tests.waiting import wait_for


class Rig:
    def __init__(self, folder, **limits):
        memory = MemorySettings(limit_bytes=4 * GIB)
        sizes = {"max_num_seqs": 8, "max_step_tokens": 8, "step_seconds": None, "speculative": "off"}
        settings = EngineSettings(folder, memory, attention="gather", dtype="float32", **sizes)
        self.engine, _, self.intake = start_engine(settings, UnwiredGpu())
        self.intake._limits = replace(self.intake._limits, **{"room_bytes": 4 * MIB} | limits)
        self.tenant = self.intake._tenant
        self.outputs, self.ended, self.count = defaultdict(list), [], 0

    def add(self, text, max_tokens=9, client=""):
        stops, greedy = frozenset({tiny.IM_END}), Sampling(temperature=0)
        request = Request((1,), max_tokens, greedy, stops, grammar=text, origin=Origin(client, self.count))
        self.count += 1
        return wire.Add(self.count - 1, request, 2e9)

    def advance(self, *messages):
        for id_, output in self.intake.advance(list(messages)):
            self.outputs[id_].append(output)
            if isinstance(output, Failure) or output.finish_reason:
                self.ended.append(id_)

    def until(self, is_done, check=lambda: None):
        def step():
            for _ in range(50):
                self.advance()
                check()
            return is_done()

        wait_for(step, "the engine")

    def tokens(self, id_):
        return [output.token for output in self.outputs[id_]]

    def refuse_reservations(self, monkeypatch):
        monkeypatch.setattr(self.tenant, "reserve", lambda size_bytes: False)
        monkeypatch.setattr(self.tenant, "ask_to_reserve", lambda size_bytes: False)


def long_string(length):
    return f"start: {json_rule({'type': 'string', 'minLength': length}, ANSWER_SPACING)}"


def test_large_grammars_that_compile_hold_up_nobody_and_copies_compile_once(tiny_qwen3, monkeypatch):
    rig, may_finish, compiled, build = Rig(tiny_qwen3), threading.Event(), [], grammar.LLMatcher

    def slow_build(tokenizer, text, **options):
        assert threading.current_thread() is not threading.main_thread()
        compiled.append(text)
        assert len(text) < 1000 or may_finish.wait(60)
        return build(tokenizer, text, **options)

    monkeypatch.setattr(grammar, "LLMatcher", slow_build)
    large = [f'start: "{number}" // {"x" * 20_000}' for number in (0, 0, 0, 1, 2, 3, 4)]
    rig.advance(*map(rig.add, [*large, 'start: "yes"', None]), wire.Cancel(1))
    rig.until(lambda: len(rig.ended) == 2)
    assert sorted(rig.ended) == [7, 8]
    assert rig.intake.stats().waiting == 6
    may_finish.set()
    rig.until(lambda: len(rig.ended) == 8)
    assert 1 not in rig.outputs
    assert len(compiled) == len(set(compiled)) == 6
    assert not rig.intake.busy


def test_grammars_are_booked_before_they_are_compiled_and_credited_afterwards(tiny_qwen3):
    rig, booked = Rig(tiny_qwen3), []
    fixed_bytes = rig.tenant.entry.fixed_bytes
    adds = [rig.add(long_string(8000 + number), max_tokens=6) for number in range(48)]
    grammars = [rig.intake._grammars.get(add.request.grammar) for add in adds]

    def check():
        booked.append(rig.tenant.entry.fixed_bytes - fixed_bytes + rig.intake._limits.room_bytes)
        compiled = [each for each in grammars if each.lexer]
        assert len(compiled) <= 16
        assert sum(each.size_bytes for each in compiled) <= booked[-1] + MIB

    rig.advance(*adds)
    rig.until(lambda: len(rig.ended) == 48, check)
    assert all(len(rig.tokens(id_)) == 6 for id_ in range(48))
    assert max(booked) > 10 * MIB
    rig.until(lambda: rig.tenant.entry.fixed_bytes == fixed_bytes)
    assert not any(each.lexer for each in grammars)


def test_where_one_grammar_fits_clients_take_turns(tiny_qwen3, monkeypatch):
    rig = Rig(tiny_qwen3, room_bytes=5 * MIB)
    rig.refuse_reservations(monkeypatch)
    rig.advance(*(rig.add(long_string(100 + number), 5 + 9 * number, "many") for number in range(6)))
    rig.advance(rig.add('start: "yes"', client="one"))
    rig.until(lambda: len(rig.ended) == 7)
    assert rig.ended.index(6) <= 2


def test_grammars_that_outgrow_their_room_take_turns_and_give_the_same_replies(tiny_qwen3, monkeypatch):
    monkeypatch.setattr(grammar, "_ROW_BYTES", MIB // 100)
    alone, crowded = Rig(tiny_qwen3), Rig(tiny_qwen3, room_bytes=7 * MIB)
    crowded.refuse_reservations(monkeypatch)
    clock = iter(range(10**9))
    crowded.intake._clock, crowded.intake._turned_at = lambda: next(clock) / 20, 0
    for rig in (alone, crowded):
        rig.advance(rig.add(long_string(500), 120), rig.add(long_string(501), 120))
        rig.until(lambda: len(rig.ended) == 2)  # noqa: B023
    assert crowded.engine.stats().prompt_tokens_total > alone.engine.stats().prompt_tokens_total
    assert [crowded.tokens(id_) for id_ in (0, 1)] == [alone.tokens(id_) for id_ in (0, 1)]


def test_an_index_that_is_too_large_to_keep_is_booked_while_it_is_used(tiny_qwen3):
    rig = Rig(tiny_qwen3, has_standing_index=False)
    rig.intake._grammars.index_bytes = 40 * MIB
    rig.advance(rig.add('start: "yes"'))
    rig.until(lambda: rig.ended)
    assert rig.tenant.entry.reserved_bytes >= 36 * MIB
    rig.intake._awake_seconds += 60
    rig.until(lambda: not rig.tenant.entry.reserved_bytes)
    assert rig.intake._grammars._index is None

    rig.intake._grammars.index_bytes = 3 * GIB
    rig.advance(rig.add('start: "yes"'))
    (failure,) = rig.outputs[1]
    assert failure.is_bad_request
    assert re.search(r"needs 3[.\d]* GiB.*--memory-limit", failure.message)


def test_a_grammar_that_gets_no_memory_times_out(tiny_qwen3, monkeypatch):
    rig = Rig(tiny_qwen3, room_bytes=0, queue_seconds=5)
    rig.refuse_reservations(monkeypatch)
    rig.advance(rig.add('start: "yes"'))
    assert not rig.ended
    rig.intake._awake_seconds += 6
    rig.advance()
    (failure,) = rig.outputs[0]
    assert failure.can_retry
    assert "--queue-timeout" in failure.message


@pytest.mark.parametrize("count", [501, 1024])
def test_many_optional_properties_get_a_reply(tiny_qwen3, count):
    properties = {f"p{number}": {"type": "boolean"} for number in range(count)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    rig = Rig(tiny_qwen3)
    rig.advance(rig.add(f"start: {json_rule(schema, {'whitespace_flexible': False})}", 25))
    rig.until(lambda: rig.ended)
    assert not isinstance(rig.outputs[0][-1], Failure)
