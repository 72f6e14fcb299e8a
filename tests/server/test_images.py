"""Images in every API, as far as the engine: their formats, their limits and their place in the prompt."""

import base64
import io
import random
import struct
import zlib
from dataclasses import replace

import numpy as np
import ollama
import pytest
import transformers
from PIL import Image, ImageOps

from mlxserve.checkpoint.fields import Fields
from mlxserve.checkpoint.vision import families
from mlxserve.core.request import Tile
from mlxserve.core.sequence import Sequence
from mlxserve.server.images import decoding, reading
from mlxserve.server.images.tiling import image_pieces
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.pieces import ByteCache
from tests.server import agents
from tests.server.support import INFO, MODEL, serve
from tests.text.support import qwen_assets, template
from tests.tiny_vision import encoded, part, picture, user

RED, BLUE = Image.new("RGB", (320, 256), "red"), Image.new("RGB", (320, 256), "blue")
WRAPPED = "<|vision_start|>" + "<|image_pad|>" * 80 + "<|vision_end|>"


def format_of(family, vision=None, processor=None, max_tokens=None, **config):
    fields = Fields(config | {"vision_config": vision or {}}, "config")
    return family(families.TowerSource(fields, Fields(processor or {}, "processor"), 64, max_tokens)).images


def seeing(source):
    return serve(TextCodec(replace(qwen_assets(), images=format_of(families.qwen_3_5)), source))


@pytest.fixture(scope="module")
def server():
    with seeing(template("qwen3.6")) as endpoint:
        yield endpoint


@pytest.fixture
def api(server):
    server.engine.reset()
    server.engine.info = replace(INFO, max_model_len=16384, images="a tower")
    return server


def url_part(data):
    text = data if isinstance(data, str) else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": text}}


def post(api, *messages, **fields):
    return api.http.post("/v1/chat/completions", json={"messages": messages} | fields)


def pixels_of(tile, side=32):
    return np.frombuffer(zlib.decompress(tile.pixels), np.uint8).reshape(tile.rows * side, -1, 3)


def colours(api):
    """The colour in the middle of each tile of the engine's latest request."""
    tiles = map(pixels_of, api.engine.requests[-1].tiles)
    return [tuple(each[len(each) // 2, each.shape[1] // 2].tolist()) for each in tiles]


def test_every_api_gives_the_same_prompt_and_counts_the_image(api):
    url, block = (
        part(RED)["image_url"]["url"],
        {"type": "base64", "media_type": "image/png", "data": encoded(RED)},
    )
    text, counts = {"type": "text", "text": "What?"}, []
    counts.append(api.chat([user(RED, "What?")], enable_thinking=False).usage.prompt_tokens)
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What?"}]
    reply = api.sdk.responses.create(
        model=MODEL, input=[{"role": "user", "content": content}], reasoning={"effort": "none"}
    )
    counts.append(reply.usage.input_tokens)
    with agents.anthropic_client(api.http.base_url) as client:
        fields = {
            "model": MODEL,
            "messages": [{"role": "user", "content": [{"type": "image", "source": block}, text]}],
        }
        counts.append(client.messages.create(max_tokens=9, **fields).usage.input_tokens)
        counts.append(client.messages.count_tokens(**fields).input_tokens)
    with ollama.Client(str(api.http.base_url)) as client:
        message = {"role": "user", "content": "What?", "images": [encoded(RED)]}
        counts.append(client.chat(MODEL, [message], think=False).prompt_eval_count)
        generated = client.generate(MODEL, "What?", images=[encoded(RED)], think=False)
    counts.append(
        api.http.post("/tokenize", json={"messages": [user(RED, "What?")], "enable_thinking": False}).json()[
            "count"
        ]
    )
    first, *others = api.engine.requests
    assert agents.prompt(api).startswith(f"<|im_start|>user\n{WRAPPED}What?<|im_end|>")
    assert [(each.prompt, each.tiles) for each in others] == [(first.prompt, first.tiles)] * 4
    assert counts == [len(first.prompt)] * 6
    assert (first.tiles[0].start, first.tiles[0].rows, first.tiles[0].columns) == (4, 8, 10)
    assert first.prompt[4] not in generated.context


@pytest.mark.parametrize(
    "name", ["qwen3.6", "qwen3", "qwen2.5"], ids=["its own", "text only", "refusing lists"]
)
def test_images_in_results_keep_their_places_with_any_template(name):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    block = {"type": "image", "source": {"type": "base64", "data": encoded(BLUE)}}
    bodies = {
        "/v1/chat/completions": {
            "messages": [
                user("See", RED),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "a", "content": [part(BLUE)]},
            ]
        },
        "/v1/responses": {
            "input": [
                user("See", RED),
                {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
                {
                    "type": "function_call_output",
                    "call_id": "a",
                    "output": [part(BLUE) | {"type": "input_image"}],
                },
            ]
        },
        "/v1/messages": {
            "max_tokens": 9,
            "messages": [
                user("See", RED),
                {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look"}]},
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": [block]}],
                },
            ],
        },
        "/api/chat": {
            "messages": [
                user("See", RED),
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "", "images": [encoded(BLUE)]},
            ]
        },
    }
    with seeing(template(name)) as api:
        api.engine.info = replace(INFO, max_model_len=4096, images="a tower")
        for path, body in bodies.items():
            assert api.http.post(path, json=body).status_code == 200
            assert f"See{WRAPPED}<|im_end|>" in agents.prompt(api)
            assert f"<tool_response>\n{WRAPPED}\n</tool_response>" in agents.prompt(api)
            assert colours(api) == [(255, 0, 0), (0, 0, 255)]


def test_a_typed_placeholder_stays_text(api):
    typed = "<|vision_start|><|image_pad|><|vision_end|>"
    api.chat([user(typed, RED, typed)])
    (request,) = api.engine.requests
    assert agents.prompt(api).startswith(f"<|im_start|>user\n{typed}{WRAPPED}{typed}<|im_end|>")
    assert request.prompt.count(request.prompt[request.tiles[0].start]) == 80


def _turned():
    """It is red above and blue below once it is upright."""
    image, exif = Image.new("RGB", (256, 320), "red"), Image.Exif()
    image.paste("blue", (128, 0, 256, 320))
    exif[0x0112] = 6
    return encoded(image, "JPEG", exif=exif, quality=95)


def _palette():
    image = Image.new("P", (320, 256))
    image.putpalette([0, 0, 0, 0, 0, 255])
    image.paste(1, (0, 128, 320, 256))
    return image


@pytest.mark.parametrize(
    ("write", "top", "bottom"),
    [
        (_turned, "red", "blue"),
        (lambda: encoded(Image.new("RGBA", RED.size, (0, 0, 0, 0))), "white", "white"),
        (lambda: encoded(Image.new("LA", RED.size, (0, 128))), "gray", "gray"),
        (lambda: encoded(_palette()), "black", "blue"),
        (lambda: encoded(_palette(), transparency=0), "white", "blue"),
        (lambda: encoded(_palette(), "GIF", transparency=0), "white", "blue"),
        (lambda: encoded(RED, "GIF", save_all=True, append_images=[BLUE]), "red", "red"),
        (lambda: encoded(Image.new("RGBA", RED.size, (255, 0, 0, 0)), "WEBP"), "white", "white"),
        (lambda: encoded(RED.convert("CMYK"), "JPEG"), "red", "red"),
        (lambda: encoded(RED, "MPO", save_all=True, append_images=[BLUE]), "red", "red"),
        (lambda: encoded(Image.fromarray(np.full((256, 320), 0x8080, np.uint16))), "gray", "gray"),
        (lambda: encoded(Image.new("1", RED.size, 1)), "white", "white"),
        (lambda: base64.encodebytes(base64.b64decode(encoded(RED))).decode(), "red", "red"),
    ],
    ids=[
        "exif",
        "alpha",
        "grey-alpha",
        "palette",
        "palette-alpha",
        "gif",
        "animated",
        "webp",
        "cmyk",
        "mpo",
        "16-bit",
        "1-bit",
        "wrapped",
    ],
)
def test_files_as_people_have_them(api, write, top, bottom):
    assert post(api, {"role": "user", "content": [url_part(write())]}).status_code == 200
    pixels = pixels_of(api.engine.requests[0].tiles[0])
    assert pixels.shape == (256, 320, 3)
    for row, colour in ((20, top), (-20, bottom)):
        np.testing.assert_allclose(
            pixels[row, 160], Image.new("RGB", (1, 1), colour).getpixel((0, 0)), atol=3
        )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_as_pillow_does_despite_a_mistyped_tag(orientation):
    def jpeg(tags):
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + b"".join(tags) + bytes(4)
        picture(0, 64, 32).save(file := io.BytesIO(), "JPEG", exif=exif)
        return file

    turn, resolution = (
        struct.pack("<HHII", 0x112, 3, 1, orientation),
        struct.pack("<HHI4s", 0x11A, 2, 3, b"72"),
    )
    expected = ImageOps.exif_transpose(Image.open(jpeg([turn])))
    decoded = decoding.decode_image(base64.b64encode(jpeg([turn, resolution]).getvalue()).decode())
    assert (decoded.size, decoded.tobytes()) == (expected.size, expected.tobytes())


def test_only_the_transparent_value_of_16_bits_becomes_white():
    Image.fromarray(np.array([[128, 32896]], np.uint16)).save(file := io.BytesIO(), "PNG", transparency=128)
    decoded = decoding.decode_image(base64.b64encode(file.getvalue()).decode())
    assert np.array(decoded)[0, :, 0].tolist() == [255, 128]


def test_a_history_that_overflows_the_cache_keeps_its_first_images():
    cache = ByteCache(limit_bytes=2900)
    for number in range(4):
        cache.put(bytes([number]), bytes(1000), spared=[1000] * number)
    assert [cache.get(bytes([number])) is not None for number in range(4)] == [True, True, False, False]


def test_a_5k_screenshot_is_shrunk_and_travels_small(api):
    api.chat([user(Image.new("RGB", (5120, 2880), "white"))])
    (tile,) = api.engine.requests[0].tiles
    assert (tile.rows, tile.columns) == (48, 85)
    assert len(tile.pixels) < 200_000


def _png_header(width, height):
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT", b"IEND")
    framed = (
        struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.invalid/cat.png", "fetches no URL"),
        ("/tmp/cat.png", "opens no path"),
        ("/tmp/cat", "not a PNG"),
        ("data:image/png;base64,", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "not valid base64"),
        (b"Not an image at all", "not a PNG, JPEG, WebP or GIF"),
        (encoded(RED, "BMP"), "not a PNG, JPEG, WebP or GIF"),
        (base64.b64decode(encoded(picture(0, 99, 99)))[:-999], "the PNG file is damaged"),
        (base64.b64decode(encoded(picture(0, 99, 99), "JPEG"))[:-999], "the JPEG file is damaged"),
        (_png_header(10_000, 10_000), "10,000 by 10,000"),
        (_png_header(60_000, 60_000), "the most is 64,000,000 pixels"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_refused_when_new_and_a_note_in_the_history(api, source, cause):
    message = {"role": "user", "content": [{"type": "text", "text": "Look"}, url_part(source)]}
    error = (response := post(api, message)).json()["error"]
    assert (response.status_code, error["param"]) == (400, "messages[0].content[1]")
    assert cause in error["message"]
    assert post(api, message, {"role": "assistant", "content": "No."}, user(RED)).status_code == 200
    assert "Look\n[An image could not be read: " in agents.prompt(api)
    assert colours(api) == [(255, 0, 0)]


def test_the_limits_of_bytes_count_and_context(api, monkeypatch):
    dot = Image.new("RGB", (8, 8), "red")
    assert "Send at most 100" in post(api, user(*[dot] * 101)).json()["error"]["message"]
    turns = [user(dot), {"role": "assistant", "content": "A dot."}]
    for count, kept in ((100, 100), (101, 51), (150, 100), (151, 51)):
        api.chat((turns * count)[:-1])
        assert len(api.engine.requests[-1].tiles) == kept
    api.engine.info = replace(api.engine.info, max_model_len=128)
    assert post(api, user(RED, BLUE)).json()["error"]["code"] == "context_length_exceeded"
    monkeypatch.setattr(decoding, "MAX_IMAGE_BYTES", 2048)
    assert "Send at most 2 KiB" in post(api, user(picture(5, 99, 99))).json()["error"]["message"]


def test_an_image_in_the_history_is_not_decoded_again(api, monkeypatch):
    decoded, decode = [], decoding.decode_image
    monkeypatch.setattr(decoding, "decode_image", lambda source: decoded.append(source) or decode(source))
    first = user(picture(7, 300, 300))
    api.chat([first])
    api.chat([first, {"role": "assistant", "content": "Hm."}, user(picture(8, 300, 300))])
    assert len(decoded) == 2
    assert api.engine.requests[1].tiles[0] == api.engine.requests[0].tiles[0]


def test_an_engine_that_left_its_tower_out_reads_only_text(api):
    api.engine.info = replace(api.engine.info, images="")
    assert reading.NO_TOWER in post(api, user(RED)).json()["error"]["message"]
    api.chat([user(RED), {"role": "assistant", "content": "Hm."}, user("And?")])
    assert "which this model cannot read" in agents.prompt(api)


def test_deleting_a_response_forgets_the_pages_of_its_image_only(api):
    kept, deleted = (
        api.sdk.responses.create(model=MODEL, input=[user("word " * 40, each)]) for each in (RED, BLUE)
    )
    api.sdk.responses.delete(deleted.id)
    ours, theirs = (
        {Sequence(0, each, 999).key(page, 16) for page in range(8)} for each in api.engine.requests[::-1]
    )
    assert len(ours & theirs) == 2
    assert api.engine.forgotten[0] & (ours | theirs) == ours - theirs
    assert api.sdk.responses.retrieve(kept.id).id == kept.id


_SMOL = {"size": {"longest_edge": 200}, "max_image_size": {"longest_edge": 64}}
_QWEN = {"size": {"shortest_edge": 4096, "longest_edge": 40960}, "patch_size": 16}
_UNCHANGED = {"do_rescale": False, "do_normalize": False, "return_tensors": "np"}


def _smol(image):
    return transformers.Idefics3ImageProcessorPil(**_SMOL)([image], **_UNCHANGED).pixel_values[0]


def _qwen(image):
    processor = transformers.Qwen2VLImageProcessorPil(**_QWEN)
    return [processor.resize(np.array(image).transpose(2, 0, 1), processor.size, processor.resample, 32)]


def _gemma_4(image):
    processor = transformers.Gemma4ImageProcessorPil()
    return [
        processor.aspect_ratio_preserving_resize(
            np.array(image).transpose(2, 0, 1), 4, 630, 3, processor.resample
        )
    ]


@pytest.mark.parametrize(
    ("form", "reference"),
    [
        (format_of(families.smolvlm, {"image_size": 64, "patch_size": 8}, _SMOL), _smol),
        (format_of(families.qwen_3_vl, processor=_QWEN), _qwen),
        (format_of(families.gemma_4, {"patch_size": 4}, max_tokens=70), _gemma_4),
    ],
    ids=["smolvlm", "qwen", "gemma4"],
)
def test_tiles_have_the_pixels_that_transformers_gives(form, reference):
    rng = random.Random(0)
    for seed in range(40):
        image = picture(seed, *(int(2 ** rng.uniform(4, 9)) for _ in "wh"))
        tiles = [each for each in image_pieces(image, form) if isinstance(each, Tile)]
        for tile, expected in zip(tiles, reference(image), strict=True):
            np.testing.assert_array_equal(pixels_of(tile, form.token_pixels), expected.transpose(1, 2, 0))


@pytest.mark.parametrize("size", [(1, 1), (9000, 1), (2, 5000), (300, 200)])
@pytest.mark.parametrize("family", [families.smolvlm, families.qwen_3_vl, families.gemma_4])
def test_no_shape_passes_the_limit_on_tokens(family, size):
    form = format_of(family, {"image_size": 64, "patch_size": 8}, max_tokens=100)
    tokens = [each.tokens for each in image_pieces(Image.new("RGB", size), form) if isinstance(each, Tile)]
    assert 0 < min(tokens) <= sum(tokens) <= form.most_tokens <= 100
