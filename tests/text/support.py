"""Real tokenizers and templates for the text and server tests."""

import contextlib
import functools

from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

from mlxserve.checkpoint.text.assets import TextAssets, read_text_assets
from mlxserve.core.request import Sampling
from mlxserve.text.cancellation import RequestWork, current_work
from tests.support import SMOLLM_135M, hub_model, third_party_data


@functools.cache
def smollm_assets():
    return read_text_assets(hub_model(SMOLLM_135M))


def template(name):
    return third_party_data(f"templates/{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def qwen_assets():
    tokenizer = Tokenizer.from_file(str(third_party_data("tokenizers/qwen3/tokenizer.json")))
    stops = frozenset(map(tokenizer.token_to_id, ["<|im_end|>", "<|endoftext|>"]))
    sampling = Sampling(temperature=0.6, top_k=20, top_p=0.95)
    return TextAssets(tokenizer, template("qwen3"), {"eos_token": "<|im_end|>"}, stops, sampling)


@functools.cache
def sentencepiece_assets():
    """Laid out like Llama 2's: a BOS, a dummy space before the text, and a token for every byte."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.train_from_iterator(
        ["▁the", "▁hello", "▁world", "▁café"], trainers.BpeTrainer(show_progress=False)
    )
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *sorted(tokenizer.get_vocab()),
    ]
    merges = [(p[:i], p[i:]) for p in pieces[259:] for i in range(1, len(p)) if {p[:i], p[i:]} <= set(pieces)]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    chat = "{{ bos_token }}{% for message in messages %}{{ message.content }}{% endfor %}"
    return TextAssets(tokenizer, chat, {"bos_token": "<s>", "eos_token": "</s>"}, frozenset({2}), Sampling())


@contextlib.contextmanager
def working(**settings):
    """Do what follows as the work of one request."""
    outer = current_work.set(work := RequestWork(**settings))
    try:
        yield work
    finally:
        current_work.reset(outer)


def ids(assets, text):
    return assets.tokenizer.encode(text, add_special_tokens=False).ids


def random_split(rng, text):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
