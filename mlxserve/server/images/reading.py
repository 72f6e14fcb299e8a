"""Reads the images that a conversation's messages hold, or says in their place why it cannot.

Only one that the user has just sent is refused, since a client sends its whole history with every turn.
"""

import hashlib
import pickle
import re
from dataclasses import replace

from mlxserve.checkpoint.vision.image_format import ImageFormat
from mlxserve.core.errors import UserError
from mlxserve.core.request import Tile
from mlxserve.server.http.errors import ApiError, PromptTooLongError
from mlxserve.server.parsing.content import ATTACHED_IMAGE, unread_note
from mlxserve.text import cancellation
from mlxserve.text.codec import TextCodec
from mlxserve.text.prompt.images import ImagePieces, stand_in
from mlxserve.text.prompt.template import Conversation

MAX_IMAGES = 100
NO_TOWER = (
    "this model reads only text, or runs without its vision tower. Remove the image, or use a vision model."
)
# The oldest go so many at a time, since each change makes the prompt miss the prefix cache.
_DROPPED_TOGETHER = MAX_IMAGES // 2
_DROPPED = "[An earlier image stood here, which is left out to keep the conversation within the limit.]"


def unreadable_image(path: str, cause: object) -> ApiError:
    """Claude Code would send the image again in its next message. At these first words it takes it out."""
    return ApiError(f"Could not process image in {path}: {cause}", param=path)


def read_images(
    conversation: Conversation, codec: TextCodec, cache_salt: str, max_model_len: int
) -> tuple[Conversation, list[ImagePieces]]:
    """Return the conversation with a stand-in or a note for each image, and what the stand-ins stand for."""
    paths = [
        match["path"] for each in conversation.messages for match in ATTACHED_IMAGE.finditer(each["content"])
    ]
    if not paths:
        return conversation, []
    form = codec.assets.images if codec.has_tower() else None
    if form and len(new := [*filter(None, paths)]) > MAX_IMAGES:
        cause = f"the message has {len(new):,} images. Send at most {MAX_IMAGES}."
        raise unreadable_image(new[MAX_IMAGES], cause)
    surplus = max(len(paths) - MAX_IMAGES, 0)
    dropped = iter(range(surplus + -surplus % _DROPPED_TOGETHER))
    images: list[ImagePieces] = []
    sizes: list[int] = []

    def text_for(match: re.Match[str], role: str) -> str:
        is_dropped = next(dropped, None) is not None and not match["path"]
        try:
            if form is None or role not in ("user", "tool"):
                raise UserError(NO_TOWER)
            if is_dropped:
                return _DROPPED
            images.append(_cached_pieces(match["source"], form, codec, cache_salt, sizes))
        except UserError as error:
            if match["path"]:
                raise unreadable_image(match["path"], error) from None
            is_readable_here = form and role in ("user", "tool")
            note = (
                f"[An image could not be read: {error}]" if is_readable_here else unread_note(role == "tool")
            )
            return "\n" * (match.start() > 0) + note + "\n" * (match.end() < len(match.string))
        if (
            tokens := sum(each.tokens for image in images for each in image if isinstance(each, Tile))
        ) > max_model_len:
            raise PromptTooLongError(f"over {tokens}", max_model_len, "messages", tokens)
        return stand_in(len(images) - 1)

    def with_texts(content: str, role: str) -> str:
        return ATTACHED_IMAGE.sub(lambda match: text_for(match, role), content)

    messages = [
        {**each, "content": with_texts(each["content"], each["role"])} for each in conversation.messages
    ]
    placeholder = form.placeholder if form and images else ""
    return replace(conversation, messages=messages, image_placeholder=placeholder), images


def _cached_pieces(
    source: str, form: ImageFormat, codec: TextCodec, cache_salt: str, sizes: list[int]
) -> ImagePieces:
    """`sizes` grows by each image of a history. If they displaced each other, every turn would miss all."""
    # Pillow takes memory and time to import, which a server that gets only text can spare.
    from mlxserve.server.images.decoding import decode_image
    from mlxserve.server.images.tiling import image_pieces

    cancellation.check()
    work = cancellation.current_work.get()
    key = hashlib.sha256(ascii((work and work.cache_scope, cache_salt)).encode())
    key.update(source.encode(errors="replace"))
    if (kept := codec.image_cache.get(key.digest())) is None:
        with cancellation.scratch():
            kept = pickle.dumps(image_pieces(decode_image(source), form))
        codec.image_cache.put(key.digest(), kept, spared=sizes)
    sizes.append(len(kept))
    cancellation.reserve(2 * len(kept))
    pieces: ImagePieces = pickle.loads(kept)
    return pieces
