"""Compares a whole prompt with what a cache holds, and crops the cache to their common prefix."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from sfi_cuda._local.cache import LocalCache
from sfi_cuda._local.transcript import PADDING, UNKNOWN, Checkpoint
from sfi_cuda.integrations.transformers.reuse import checkpoints
from sfi_cuda.integrations.transformers.reuse.media import Media


class Prompt(NamedTuple):
    ids: Tensor
    mask: Tensor
    """Like `ids`, [batch, width]. False at padding."""
    media: str
    """A digest. It is empty for text alone."""

    def held_ids(self) -> Tensor:
        """The ids as a cache holds them."""
        return self.ids.masked_fill(~self.mask, PADDING)


def shared_width(held: Tensor, ids: Tensor) -> int:
    """The columns before the first in which some row's known token differs."""
    width = min(held.shape[1], ids.shape[1])
    differs = ((held[:, :width] != ids[:, :width]) & (held[:, :width] != UNKNOWN)).any(0)
    return int(differs.int().argmax()) if differs.any() else width


def rewind(
    model: Any, media: Media, kv: LocalCache, layers: list[Any], prompt: Prompt, most: int
) -> int:
    """Leaves the cache with a prefix of the prompt, of at most `most` columns.

    Returns the width that they had in common, which is more than it keeps if it went back to a
    checkpoint. Tokens that it does not know stay, since nothing could read them again.
    """
    held, width, transcript = kv.ids, kv.width, kv.transcript
    ids = prompt.held_ids()
    common = shared_width(held, ids)
    is_edited = common < min(width, ids.shape[1])
    if is_edited and _are_placeholders(ids, width):
        kv.forget_ids()
        return width
    common = min(common, most)

    unpaged = checkpoints.unpaged_tensors(layers, width)
    now = {width: Checkpoint(unpaged, list(range(kv.batch)))}
    kept, state = checkpoints.nearest(transcript.checkpoints | now, common)
    if prompt.media and transcript.media is not None:
        reads_media = bool(media.places(ids)[:, kept:].any())
        # Without an edit, media may be those of the new tokens alone, as stock takes them.
        if kept < width if reads_media else prompt.media != transcript.media:
            is_edited, common, kept, state = True, 0, 0, Checkpoint({}, [])
    if kept == width:
        return width
    if (held[:, kept:] == UNKNOWN).any():
        if is_edited:
            raise ValueError(
                f"the prompt differs from the cache at token {common}, and the cache cannot go "
                "back there, since some of its tokens have no known ids: start from an empty cache"
            )
        return width
    loses_media = transcript.media and media.places(held)[:, kept:].any()
    if loses_media and not prompt.media and media.places(ids).any():
        raise ValueError(
            f"the cache must go back to token {kept}, which is before the end of an image or "
            "another medium: pass all the prompt's media again"
        )

    new, size = prompt.ids[:, kept:], len(model.get_input_embeddings().weight)
    if (((new < 0) | (new >= size)) & ~(media.places(new) & bool(prompt.media))).any():
        raise ValueError(f"input_ids has a token outside the vocabulary of {size}")

    kv.require_capacity(ids.shape[1])

    kv.crop(kept, partial(checkpoints.restore, model, layers, state.by_row(), kept))
    if loses_media:
        kv.transcript = kv.transcript._replace(media="", shifts=None)
    return common


def _are_placeholders(ids: Tensor, width: int) -> bool:
    """Some programs pass one id over and over in place of the tokens that a cache holds."""
    cached, real = ids[:, :width], ids[:, :width] != PADDING
    is_repeated = ((cached == cached.amax(1, keepdim=True)) | ~real).all()
    return width < ids.shape[1] and bool(is_repeated and real.sum(1).max() > 1)
