"""A trained vision model, through every API and against transformers."""

import base64
import shutil

import ollama
import pytest
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from tests import tiny
from tests.product.support import running
from tests.runtime.paged.test_families import FASTEST
from tests.runtime.paged.test_images import request_with
from tests.runtime.support import engine_on, generate, tokens_of
from tests.server.agents import anthropic_client
from tests.support import hub_model
from tests.tiny_vision import encoded, part, user

pytestmark = pytest.mark.slow

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOUR, WORD = "What colour is the circle?", "What word is written in the image?"


def circle(colour):
    ImageDraw.Draw(image := Image.new("RGB", (640, 480), "white")).ellipse((200, 120, 440, 360), colour)
    return image


def printed(word):
    ImageDraw.Draw(image := Image.new("RGB", (640, 300), "white")).text(
        (100, 80), word, "black", ImageFont.load_default(120)
    )
    return image


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    words = ("serve", hub_model(SMOLVLM), "--served-model-name", "smol", "--image-max-tokens", 64)
    with running(
        tmp_path_factory.mktemp("home"), *words, "--override-generation-config", '{"temperature": 0}'
    ) as server:
        yield server


def by_chat(server, image, question):
    reply = server.client.chat.completions.create(
        model="smol", messages=[user(image, question)], max_tokens=12
    )
    return reply.choices[0].message.content


def by_responses(server, image, question):
    content = [
        {"type": "input_image", "image_url": part(image)["image_url"]["url"]},
        {"type": "input_text", "text": question},
    ]
    return server.client.responses.create(
        model="smol", input=[{"role": "user", "content": content}], max_output_tokens=16
    ).output_text


def _block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def _by_anthropic(server, *messages):
    with anthropic_client(server.url) as client:
        return client.messages.create(model="smol", max_tokens=24, messages=messages).content[0].text


def by_messages(server, image, question):
    return _by_anthropic(
        server, {"role": "user", "content": [_block(image), {"type": "text", "text": question}]}
    )


def by_ollama(server, image, question):
    with ollama.Client(server.url) as client:
        return client.generate(
            "smol", question, images=[base64.b64decode(encoded(image))], options={"num_predict": 12}
        ).response


def by_a_result(server, image, question):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [_block(image)]}
    return _by_anthropic(
        server,
        {"role": "user", "content": "Take a screenshot."},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "a", "name": "screenshot", "input": {}}],
        },
        {"role": "user", "content": [result, {"type": "text", "text": question}]},
    )


@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages, by_ollama, by_a_result])
def test_it_names_a_colour_and_reads_a_word(server, ask):
    assert "red" in ask(server, circle("red"), COLOUR).lower()
    assert "tiger" in ask(server, printed("TIGER"), WORD).lower()


def test_a_second_picture_has_its_own_answer_and_the_first_again_is_a_hit(server):
    answers = [by_chat(server, circle(colour), COLOUR).lower() for colour in ("green", "blue", "green")]
    assert ["green" in each for each in answers] == [True, False, True]
    assert "blue" in answers[1]
    again, other, _ = server.get("/status").json()["requests"]["finished"][:3]
    assert other["cached_tokens"] == 0 < again["prompt_tokens"] - again["cached_tokens"] <= 32


@pytest.mark.parametrize(
    "changes",
    [{"do_image_splitting": False, "size": {"longest_edge": 512}}, {"size": {"longest_edge": 1024}}],
    ids=["whole", "tiles"],
)
def test_tokens_and_logprobs_equal_transformers(tmp_path, changes):
    folder = tmp_path / "model"
    shutil.copytree(hub_model(SMOLVLM), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    (folder / "model.safetensors").symlink_to(hub_model(SMOLVLM) / "model.safetensors")
    tiny.edit_json(folder / "preprocessor_config.json", **changes)
    request = request_with(folder, (image := printed("TIGER"), WORD), 8, logit_bias={})
    with engine_on(FASTEST, folder) as engine:
        (outputs,) = generate(engine, [request])
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": WORD}]}
    inputs = processor(
        text=processor.apply_chat_template([message], add_generation_prompt=True),
        images=[image],
        return_tensors="pt",
    )
    assert list(request.prompt) == inputs.input_ids[0].tolist()
    assert len(request.tiles) == (3 if changes["size"]["longest_edge"] > 512 else 1)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(
            torch.tensor([[*request.prompt, *tokens_of(outputs)[:-1]]]), pixel_values=inputs.pixel_values
        ).logits
    for row, output in zip(logits[0, len(request.prompt) - 1 :].log_softmax(-1), outputs, strict=True):
        assert [value for _, value in output.logprob.top] == pytest.approx(
            [row[token].item() for token, _ in output.logprob.top], abs=0.005
        )
