import threading

from mlxserve.checkpoint.formats import open_checkpoint
from mlxserve.core import wire
from mlxserve.core.request import Request
from mlxserve.runtime import grammar
from mlxserve.runtime.intake import Intake
from tests import tiny
from tests.runtime.support import engine_on
from tests.waiting import wait_for


def test_others_finish_while_a_grammar_compiles(tiny_qwen3, monkeypatch):
    may_finish, compiled_on, build = threading.Event(), [], grammar.LLMatcher

    def slow_build(*arguments, **options):
        compiled_on.append(threading.current_thread())
        assert may_finish.wait(60)
        return build(*arguments, **options)

    monkeypatch.setattr(grammar, "LLMatcher", slow_build)
    bound = Request((1,), 9, stop_token_ids=frozenset({tiny.IM_END}), grammar='start: "yes"')
    with engine_on("mlx", tiny_qwen3) as engine:
        intake = Intake(engine, grammar.Grammars(open_checkpoint(tiny_qwen3).text))

        def finished(messages):
            ended = intake.take(messages)
            while engine.busy:
                ended += [
                    (id_, output.finish_reason) for id_, output in engine.advance() if output.finish_reason
                ]
            return ended

        adds = [wire.Add(id_, request, 2e9) for id_, request in enumerate([bound] * 3 + [Request((2,), 3)])]
        assert finished([*adds, wire.Cancel(1)]) == [(3, "length")]
        may_finish.set()
        assert wait_for(lambda: finished([]), "the grammar") == [(0, "stop"), (2, "stop")]
        assert not intake.busy
    assert len(compiled_on) == 1
    assert compiled_on != [threading.main_thread()]
