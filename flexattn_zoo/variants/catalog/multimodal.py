"""Text with images or video."""

from torch import Tensor

from flexattn_zoo.variants.annotations import NonNegative, PerQuery, PerToken, Positive
from flexattn_zoo.variants.catalog.arguments import labels
from flexattn_zoo.variants.catalog.windows import within
from flexattn_zoo.variants.definition import entry


@entry("mask", "image_spans()")
def image_spans(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, image: PerToken) -> Tensor:
    """Causal text in which the tokens of one image see each other both ways, as in Gemma 3.

    `image` is `[batch, tokens]`: each image's own number, and a negative one for text.
    """
    image = labels("image_spans' image", image)
    return (k <= q) | ((image[b, q] == image[b, k]) & (image[b, q] >= 0))


@entry("mask", "flamingo(64)")
def flamingo(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    image_tokens: Positive,
    latest_image: PerQuery,
    all_previous: bool = False,
) -> Tensor:
    """Cross-attention from text to the image that precedes it, or to `all_previous` images.

    The keys are images of `image_tokens` each. `latest_image` is `[batch, queries]`, counted from
    0; text before the first image has -1 and outputs 0. Source: Flamingo, arXiv:2204.14198.
    """
    image, latest = k // image_tokens, labels("flamingo's latest_image", latest_image)[b, q]
    return image <= latest if all_previous else image == latest


@entry("mask", "video_spatial(30, 2, text=16)")
def video_spatial(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    frame_tokens: Positive,
    frames: Positive,
    text: NonNegative = 0,
    first_frame: bool = False,
) -> Tensor:
    """A spatial video head: a query sees the tokens less than `frames` frames' length away.

    Frames of `frame_tokens` follow `text` prompt tokens, which see and are seen by all. With
    `first_frame`, all see that frame too. attention-gym rounds the reach down to a multiple of
    128; this does not. Source: Sparse VideoGen, arXiv:2502.01776.
    """
    seen_by_all = text + frame_tokens if first_frame else text
    return (q < text) | (k < seen_by_all) | within(q, k, frames * frame_tokens - 1)


@entry("mask", "video_temporal(30, 4, text=16)")
def video_temporal(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    frame_tokens: Positive,
    radius: NonNegative,
    text: NonNegative = 0,
) -> Tensor:
    """A temporal video head: in every frame, the tokens within `radius` of the query's place.

    The layout is that of `video_spatial`. attention-gym's `width` is a radius of
    `width * frame_tokens // num_frames - 1`. Source: Sparse VideoGen, arXiv:2502.01776.
    """
    q_place, k_place = (q - text) % frame_tokens, (k - text) % frame_tokens
    return (q < text) | (k < text) | within(q_place, k_place, radius)
