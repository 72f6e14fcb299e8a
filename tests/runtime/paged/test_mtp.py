"""An MTP head is found in every published form, and computes what transformers' does."""

import json
import logging
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlxserve.checkpoint.families import parse_config
from mlxserve.checkpoint.mtp import described_head, find_head
from mlxserve.checkpoint.opening import open_checkpoint, open_draft, open_model
from mlxserve.core.errors import UserError
from mlxserve.core.request import Request, Sampling
from mlxserve.core.settings import EngineSettings, MemorySettings
from mlxserve.core.status import DeviceInfo
from mlxserve.core.units import GIB
from mlxserve.ops.base import Span
from mlxserve.runtime import startup
from mlxserve.runtime.device import CpuDevice
from mlxserve.runtime.paged import drafter
from mlxserve.runtime.paged.factory import PagedFactory
from mlxserve.sizing.footprint import estimate_footprint
from mlxserve.sizing.optional_parts import has_room_for_heads
from tests import mtp, tiny
from tests.runtime.support import IMPLEMENTATIONS, draft_whatever_it_costs, engine_on, generate, tokens_of
from tests.support import third_party_data

MODELS = {"dense": tiny.HYBRID, "moe": tiny.HYBRID_MOE, "next": tiny.NEXT}
REQUEST = Request(tiny.random_tokens(0, 70), 4, Sampling(temperature=0))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: mtp.write_model(tmp_path_factory.mktemp(name), **each) for name, each in MODELS.items()}


@pytest.fixture
def head_logits(monkeypatch):
    """Collects the logits of each round's first draft, by the number of tokens that were known."""
    seen, logits_of = {}, drafter.MtpDrafter._logits

    def noting(self, wanted, states):
        logits = logits_of(self, wanted, states)
        seen.setdefault(wanted[0].position + 1, np.array(logits[0]))
        return logits

    draft_whatever_it_costs(monkeypatch, lambda sequences: [2] * sequences)
    monkeypatch.setattr(drafter.MtpDrafter, "_logits", noting)
    return seen


def assert_equal_to_transformers(folder, request, reply, head_logits):
    assert head_logits
    for known, logits in head_logits.items():
        expected = mtp.reference_logits(folder, [*request.prompt, *tokens_of(reply)][:known])
        assert np.abs(logits - expected).max() < 0.01 < expected.std()


def published(form, original, folder):
    """Returns the model's path and that of its sidecar."""
    if form == "original":
        return original, None
    if form == "gguf":
        return mtp.write_gguf(original, folder / "model.gguf"), None
    headless = mtp.write_without_head(original, folder / "model")
    if form == "gguf sidecar":
        return headless, mtp.write_gguf(original, folder / "mtp-model.gguf", is_sidecar=True)
    return headless, mtp.write_sidecar(original, folder / "head", adds_one=form == "sidecar")


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *(("dense", "original"), ("dense", "sidecar"), ("moe", "gguf")),
        *(pytest.param("moe", form, marks=pytest.mark.slow) for form in ("original", "sidecar")),
        *(
            pytest.param("dense", form, marks=pytest.mark.slow)
            for form in ("gguf", "gguf sidecar", "sidecar with centred norms")
        ),
        pytest.param("next", "original", marks=pytest.mark.slow),
    ],
)
def test_its_logits_equal_transformers(originals, name, form, implementation, head_logits, tmp_path):
    model, sidecar = published(form, originals[name], tmp_path)
    with engine_on(implementation, model, speculative="mtp", draft_model_path=sidecar) as engine:
        [reply] = generate(engine, [REQUEST])
    assert_equal_to_transformers(originals[name], REQUEST, reply, head_logits)


def test_its_logits_still_equal_transformers_after_accepted_and_rejected_drafts(head_logits, tmp_path):
    folder = mtp.write_model(tmp_path, is_trained=True, **tiny.HYBRID)
    request = Request((*tiny.random_tokens(0, 20), 39), 12, Sampling(temperature=0))
    with engine_on("mlx", folder, speculative="mtp") as engine:
        [reply] = generate(engine, [request])
        assert 2 < engine.stats().accepted_tokens_total < engine.stats().guessed_tokens_total
    assert_equal_to_transformers(folder, request, reply, head_logits)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_it_drafts_among_common_tokens_until_a_reply_uses_others(
    implementation, head_logits, tmp_path, monkeypatch
):
    monkeypatch.setattr(drafter, "COMMON_TOKENS", 100)
    folder = mtp.write_model(tmp_path, is_trained=True, **tiny.HYBRID)
    with engine_on(implementation, folder, speculative="mtp", quantize_bits=8) as engine:
        generate(engine, [Request((87,), 24, Sampling(temperature=0))])
    (known, first), *_, (_, last) = head_logits.items()
    assert (len(first), first.argmax(), len(last)) == (100, 87 + known, tiny.VOCAB_SIZE)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS[:2])
def test_drafts_beside_the_pool_equal_drafts_in_it(originals, implementation, monkeypatch):
    seen, logits_of = [], drafter.MtpDrafter._logits
    draft_whatever_it_costs(monkeypatch, lambda sequences: [3, 1, 2][:sequences])
    monkeypatch.setattr(
        drafter.MtpDrafter, "_logits", lambda *each: seen.append(logits_of(*each)) or seen[-1]
    )
    requests = [Request(tiny.random_tokens(n, n), 6, Sampling(temperature=0)) for n in (1, 15, 30)]

    def all_logits():
        seen.clear()
        with engine_on(implementation, originals["dense"], speculative="mtp") as engine:
            generate(engine, requests)
            return np.concatenate(seen)

    beside = all_logits()
    assert [len(each) for each in seen[:3]] == [3, 2, 1]
    monkeypatch.setattr(drafter, "Span", lambda *fields, unstored, **more: Span(*fields, **more))
    np.testing.assert_allclose(beside, all_logits(), atol=1e-4)


@pytest.mark.parametrize("source", ["head", "model"])
def test_a_round_waits_once_and_copies_no_pool(originals, tiny_qwen3, source, monkeypatch):
    draft_whatever_it_costs(monkeypatch)
    settings = {"speculative": "mtp"} if source == "head" else {"draft_model_path": tiny_qwen3}
    with engine_on("mlx", originals["dense"] if source == "head" else tiny_qwen3, **settings) as engine:
        runner, waits = engine._engine._runner, []
        runner.store.reserve(2048)
        engine.add(0, Request(tiny.random_tokens(0, 9), 60, Sampling(temperature=0)))
        while not engine.stats().guessed_tokens_total:
            engine.advance()
        for name in ("synchronize", "eval"):
            real = getattr(mx, name)
            monkeypatch.setattr(mx, name, lambda *each, call=real: waits.append(call(*each)))
        drafts = engine.stats().guessed_tokens_total
        peak_bytes = runner.model.ops.peak_bytes(lambda: [engine.advance() for _ in range(10)])
        # Two of the waits are those of `peak_bytes`.
        assert (engine.stats().guessed_tokens_total - drafts, len(waits) - 2) == (15, 5)
        assert peak_bytes < runner._pool.caches[0].nbytes / 2


def loaded(model, **settings):
    factory = PagedFactory(open_checkpoint(model), EngineSettings(model, **settings), CpuDevice().info)
    return factory.footprint, factory.load(lambda progress: None)


@pytest.mark.parametrize("bits", [None, 8])
def test_it_is_on_by_default_and_its_weights_and_kv_are_in_the_budget(originals, bits):
    estimate, model = loaded(originals["dense"], quantize_bits=bits)
    plain_estimate, plain = loaded(originals["dense"], quantize_bits=bits, speculative="ngram")
    assert "speculation by n-grams and an MTP head" in model.notes
    added_bytes = model.weights_bytes - plain.weights_bytes
    assert estimate.weights_bytes - plain_estimate.weights_bytes == pytest.approx(added_bytes, rel=0.01)
    assert estimate.shape.bytes_per_token == 2 * plain_estimate.shape.bytes_per_token


def test_a_config_that_names_a_head_which_the_files_lack_loads_without_one(originals, tmp_path):
    folder = mtp.write_without_head(originals["dense"], tmp_path / "model")
    tiny.edit_json(folder / "config.json", mtp_num_hidden_layers=1)
    assert "speculation by n-grams" in loaded(folder)[1].notes
    with pytest.raises(UserError, match="has no MTP head"):
        loaded(folder, speculative="mtp")


def test_a_damaged_head_stops_the_model_only_if_it_was_asked_for(originals, tmp_path, caplog):
    folder = mtp.write_without_head(originals["dense"], tmp_path / "model")
    weights = mtp.read_weights(originals["dense"])
    del weights["mtp.fc.weight"]
    mtp.write_weights(folder, weights)
    with caplog.at_level(logging.WARNING):
        _, model = loaded(folder)
    assert "runs without its MTP head" in caplog.text
    assert "speculation by n-grams" in model.notes
    assert not model.footprint.limits.mtp
    with pytest.raises(UserError, match=r"mtp\.fc\.weight is missing"):
        loaded(folder, speculative="mtp")


@pytest.mark.parametrize("form", ["sidecar", "gguf sidecar"])
def test_a_sidecar_is_refused_alone_and_beside_another_model(originals, form, tiny_qwen3, tmp_path):
    _, sidecar = published(form, originals["dense"], tmp_path)
    with pytest.raises(UserError, match="Give it to its model as --draft-model"):
        open_model(sidecar)
    with pytest.raises(UserError, match="a qwen3 model has none"):
        open_draft(sidecar, open_checkpoint(tiny_qwen3))
    wider = tiny.write_model(tmp_path / "wider", **tiny.HYBRID, hidden_size=192)
    with pytest.raises(UserError, match="its hidden size is 128, and the model's 192"):
        open_draft(sidecar, open_checkpoint(wider))


def test_an_override_of_rope_reaches_the_head_of_a_gguf_file(originals, tmp_path):
    model = open_checkpoint(mtp.write_gguf(originals["dense"], tmp_path / "m.gguf"), '{"rope_theta": 5000}')
    assert find_head(model.config, model.tensors)[0].attentions[0].rope.theta == 5000


def sized(gib, **settings):
    """Returns Qwen3.6-35B-A3B at 4 bits with its head, on a GPU, and its settings."""
    config = parse_config(
        json.loads(third_party_data("configs/Qwen3.6-35B-A3B-4bit.json").read_text()), "35B"
    )
    settings, device = EngineSettings(Path("m"), **settings), DeviceInfo("GPU", True, int(gib * GIB))
    head = (described_head(config), None) if settings.wants_mtp else None
    return estimate_footprint(config, None, settings, device, head), settings


@pytest.mark.parametrize("gib", [24, 27, 36, 48])
def test_speculation_costs_a_hybrid_no_place_in_the_batch_but_for_the_heads_weights(gib):
    off, ngram, auto = (
        sized(gib, speculative=mode)[0].limits.max_num_seqs for mode in ("off", "ngram", "auto")
    )
    assert off == ngram >= auto


@pytest.mark.parametrize(("models", "roomy_gib", "tight_gib"), [(1, 27, 22), (2, 56, 46)])
def test_heads_that_nobody_asked_for_give_way_to_the_kv_cache_of_all_pinned_models(
    models, roomy_gib, tight_gib
):
    def keeps(gib, **settings):
        return has_room_for_heads([sized(gib, max_num_seqs=4, **settings)] * models, gib * GIB)

    assert keeps(roomy_gib)
    assert not keeps(tight_gib)
    assert not keeps(roomy_gib, max_model_len=262144, memory=MemorySettings(kv_bytes=roomy_gib * GIB // 2))
    assert keeps(tight_gib, speculative="mtp")


def test_a_server_leaves_out_a_head_that_the_asked_pool_has_no_room_for(originals, monkeypatch, caplog):
    monkeypatch.setattr(
        "mlxserve.sizing.optional_parts.has_room_for_heads", lambda models, limit_bytes: False
    )
    with caplog.at_level(logging.INFO):
        _, info, _ = startup.start_engine(EngineSettings(originals["dense"]), CpuDevice())
    assert "speculation by n-grams" in info.notes
    assert "The MTP head is left out" in caplog.text
